"""`uq evaluate`."""

from typing import Any

from uqcli.cli import options
from uqcli.cli.command import define_command
lazy from uqcli.api.evaluation import evaluate
lazy from uqcli.report.report import Report

_EVALUATION = options.define_options(
    "Evaluation",
    (
        "--ood",
        list[str],
        "FILE",
        "The model's outputs on out-of-distribution inputs, or a dataset.",
    ),
    ("--reference", list[str], "FILE", "Validation outputs, for the rejection thresholds."),
    ("--bootstrap", int, "N", "Add 95% intervals, from N resamples."),
    ("--bins", int, "N", "The bins of the calibration error. Default: 15."),
)


@define_command(options.FILES, _EVALUATION, options.SCORES, options.PREDICTOR, options.SCORING)
def run_command(**arguments: Any) -> Report:
    """Accuracy and calibration, and which score best detects errors and out-of-distribution input.

    It needs --labels, --ood, or both. Labels stored beside the outputs are found automatically.

    \b
    Examples:
      uq evaluate logits.npy --labels labels.npy
      uq evaluate test.safetensors --ood ood.safetensors --plot evaluation.pdf
      uq evaluate corrupted.npz --reference validation.npz --predictor 0
      uq evaluate runs/*.npy --labels y.npy --bootstrap 1000 --fail-if 'ece>0.05'
    """
    return evaluate(**arguments, retain_rows=False)
