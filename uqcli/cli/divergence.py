"""`uq divergence`."""

from typing import Any

from uqcli.cli import options
from uqcli.cli.command import define_command
lazy from uqcli.api.scoring import score_divergence
lazy from uqcli.report.report import Report

_ARGUMENTS = {
    "outputs_a": options.define_argument(
        str, "A", "The reference model's outputs or, with --dataset, its checkpoint."
    ),
    "outputs_b": options.define_argument(list[str], "B...", "One or more candidates to compare."),
}


@define_command(_ARGUMENTS, options.SCORING)
def run_command(**arguments: Any) -> Report:
    """Bregman divergence: how far B's predictions are from A's, per row.

    This is KL(softmax A || softmax B). A side with one axis more is an ensemble, and is averaged.

    \b
    Examples:
      uq divergence model.npy quantized.npy
      uq divergence ensemble.safetensors student.pt --format markdown
      uq divergence old.npy new.npy --fail-if 'flip_rate>0.01'
      uq divergence old.safetensors new.safetensors --dataset mnist
      uq divergence model/ model-int4/ model-Q4_0.gguf --dataset wiki.txt
      uq divergence run.npz run.npz --key teacher --key student

    Give --key, --axes, --kind and --dtype once for all files, or once per file.
    """
    return score_divergence(**arguments, retain_rows=False)
