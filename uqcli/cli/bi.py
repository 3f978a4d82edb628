"""`uq bi`."""

from typing import Any

from uqcli.cli import options
from uqcli.cli.command import define_command
lazy from uqcli.api.scoring import score_ensemble
lazy from uqcli.report.report import Report


@define_command(options.FILES, options.SCORES, options.SCORING)
def run_command(**arguments: Any) -> Report:
    """Bregman Information: how much an ensemble's members differ, per row.

    It is 0 where the members agree exactly, and high where retraining could change the prediction.

    \b
    Examples:
      uq bi logits.safetensors
      uq bi runs/*.npy -o scores.csv
      uq bi tokens.pt --axes member,row,row,class --top 20
      uq bi runs/*.pt --model resnet20 --dataset cifar10 --normalize cifar10
      uq bi new.npz --baseline old.json --fail-if 'bi.mean>1.1*baseline'

    Give --key, --axes and --kind once for all files, or once per file.
    """
    return score_ensemble(**arguments, retain_rows=False)
