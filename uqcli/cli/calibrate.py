"""`uq calibrate`."""

from typing import Any

from uqcli.cli import options
from uqcli.cli.command import define_command
from uqcli.config.types import ConformalMethod
lazy from uqcli.api.calibration import calibrate
lazy from uqcli.report.report import Report

_CALIBRATION = options.define_options(
    "Calibration",
    ("--keep", float, "X", "The fraction of these rows that a threshold accepts. Default: 0.9."),
    ("--alpha", float, "X", "The fraction of labels that prediction sets may miss. Default: 0.1."),
    ("--method", ConformalMethod, "NAME", "lac (default) for the smallest sets, aps for adaptive."),
) | {
    "output": options.define_option(
        "--output -o", str, "FILE", "Calibration", "The JSON file.", ...
    )
}


@define_command(
    options.FILES,
    _CALIBRATION,
    options.SCORES,
    options.PREDICTOR,
    options.INPUT | options.FORMAT | options.PLOT | options.GATES | options.EXECUTION,
)
def run_command(**arguments: Any) -> Report:
    """Fit rejection thresholds and, given labels, temperature scaling and conformal prediction.

    Use validation data that the model was not trained on. Apply the file with --calibration.

    \b
    Examples:
      uq calibrate validation.npy -o cal.json --keep 0.95
      uq calibrate validation.npy --labels labels.npy -o cal.json --alpha 0.05
      uq score today.npy --calibration cal.json --fail-if 'rejected_rate>0.2'
    """
    report: Report = calibrate(**arguments).report
    return report
