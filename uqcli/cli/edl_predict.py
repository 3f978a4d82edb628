"""`uq edl-predict`."""

from typing import Any

from uqcli.cli import options
from uqcli.cli.command import define_command
lazy from uqcli.api.scoring import score_evidence
lazy from uqcli.report.report import Report

_FILE = options.define_argument(
    str,
    "FILE",
    "Evidence of shape (rows, classes) or, with --dataset, a checkpoint.",
)
_SCORING = {name: item for name, item in options.SCORING.items() if name not in options.DECODING}


@define_command({"outputs": _FILE}, options.SCORES, _SCORING)
def run_command(**arguments: Any) -> Report:
    """Probabilities, beliefs and uncertainty, from an evidential model or its saved evidence.

    Vacuity is near 0 for input like the training data, and near 1 where the model has no evidence.

    \b
    Examples:
      uq edl-predict digits-edl.safetensors --dataset digits --plot digits.png
      uq edl-predict model.safetensors --dataset photos/ -o predictions.csv
      uq edl-predict evidence.npy --scores dissonance --fail-if 'vacuity.mean>0.1'
    """
    return score_evidence(**arguments, retain_rows=False)
