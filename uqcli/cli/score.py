"""`uq score`."""

from typing import Any

from uqcli.cli import options
from uqcli.cli.command import define_command
lazy from uqcli.api.scoring import score
lazy from uqcli.report.report import Report


@define_command(options.FILES, options.SCORES, options.PREDICTOR, options.SCORING)
def run_command(**arguments: Any) -> Report:
    """Every uncertainty score that applies to a model, an ensemble or evidence, per row.

    \b
    Examples:
      uq score logits.npy
      uq score predictions.csv --columns 'prob_*' -o scores.parquet
      uq score runs/*.npy --scores bi,entropy --plot scores.png
      uq score tokens.pt --axes row,row,class --shift 1 --reduce mean
      uq score today.npy --calibration cal.json --fail-if 'rejected_rate>0.2'
    """
    return score(**arguments, retain_rows=False)
