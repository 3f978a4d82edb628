"""`uq region`."""

from typing import Any

from uqcli.cli import options
from uqcli.cli.command import define_command
lazy from uqcli.api.regions import region
lazy from uqcli.report.report import Report

_REGION = options.define_options(
    "Region",
    ("--alpha", float, "X", "The probability that a region may miss a member. Default: 0.05."),
    (
        "--correction/--no-correction",
        bool,
        None,
        "Calibrate the radius (default), or use BI / alpha.",
    ),
    ("--contains", str, "FILE", "Test whether the regions hold this model's predictions."),
    ("--row", int, "N", "Show this row, and draw it with --plot."),
)


@define_command(options.FILES, _REGION, options.SCORING)
def run_command(**arguments: Any) -> Report:
    """Confidence regions: where the prediction of a retrained member would lie, per row.

    A region covers a prediction, not the label. For labels, see the sets of uq calibrate.

    \b
    Examples:
      uq region logits.safetensors --alpha 0.1
      uq region runs/*.npy --contains retrained.npy --fail-if 'contained_rate<0.95'
      uq region logits.safetensors --row 17 --plot row17.png
    """
    return region(**arguments, retain_rows=False)
