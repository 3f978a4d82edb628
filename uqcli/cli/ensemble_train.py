"""`uq ensemble-train`."""

from typing import Any

from uqcli.cli import options
from uqcli.cli.command import define_command
from uqcli.cli.training_log import print_training_log
from uqcli.config.types import SoftmaxRecipeName
lazy from uqcli.api.training import train_ensemble
lazy from uqcli.report.report import Report

_RECIPE = options.define_options(
    "Recipe",
    (
        "--recipe",
        SoftmaxRecipeName,
        "NAME",
        "default, or paper: ResNet-20 with SGD for 180 epochs.",
    ),
    ("--bootstrap", bool, None, "Train each member on its own resample of the rows."),
) | {"member_count": options.define_option("--members", int, "M", "Recipe", "Default: 5 networks.")}
_OUTPUT = options.define_options(
    "Output", ("--output -o", str, "DIR", "For the checkpoints. Default: named after the dataset.")
)


@define_command(_RECIPE, options.TRAINING, _OUTPUT)
def run_command(**arguments: Any) -> Report:
    """Train an ordinary softmax ensemble, for uq bi.

    The members differ in their seeds and, with --bootstrap, in their data.

    \b
    Examples:
      uq ensemble-train --dataset digits --members 5 -o ensemble
      uq ensemble-train --dataset patients.csv --labels diagnosis --bootstrap
      uq ensemble-train --dataset cifar10 --recipe paper --members 10 -o resnets
    """
    with print_training_log():
        return train_ensemble(
            arguments.pop("dataset", None), arguments.pop("output", True), **arguments
        ).report
