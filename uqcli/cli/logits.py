"""`uq logits`."""

from typing import Any

from uqcli.cli import options
from uqcli.cli.command import define_command
lazy from uqcli.api.logits import save_logits
lazy from uqcli.report.report import Report

_FILES = {
    "models": options.define_argument(list[str], "CHECKPOINT...", "One per member."),
    "output_path": options.define_option(
        "--output -o", str, "FILE", "Output", ".safetensors or .npz, with labels; or .npy.", ...
    ),
}


@define_command(
    _FILES,
    options.JSON | options.OVERWRITE | options.TENSOR,
    options.DATA | options.MODEL | options.EXECUTION,
)
def run_command(**arguments: Any) -> Report:
    """Run models over a dataset, and save their outputs for the other commands.

    It prints each member's accuracy, which shows at once whether the preprocessing is right.

    \b
    Examples:
      uq logits ensemble/*.safetensors --dataset mnist -o logits.safetensors
      uq logits runs/*.pt --model resnet20 --dataset cifar10 --normalize cifar10 -o z.safetensors
      uq logits net.pt --model nets.py:build --dataset x.npz --mc-dropout 20 -o z.safetensors
    """
    return save_logits(dataset=arguments.pop("dataset", None), **arguments)
