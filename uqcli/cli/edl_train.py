"""`uq edl-train`."""

from typing import Any

from uqcli.cli import options
from uqcli.cli.command import define_command
from uqcli.cli.training_log import print_training_log
from uqcli.config import types
lazy from uqcli.api.training import train_evidential_model
lazy from uqcli.report.report import Report

_RECIPE = options.define_options(
    "Recipe",
    ("--recipe", types.RecipeName, "NAME", "default or classic. The other options change either."),
    ("--loss", types.Loss, "NAME", "belief, type2, cross-entropy, squared or re-edl."),
    ("--evidence", types.Evidence, "NAME", "exp, softplus or relu."),
    ("--kl-weight", float, "X", "The full weight of the KL regularizer."),
    ("--anneal-epochs", int, "N", "Epochs over which that weight rises. Default: all."),
    ("--prior", float, "X", "alpha = evidence + X."),
    ("--outliers", float, "X", "Synthetic outliers per real row."),
)
_OUTPUT = options.define_options(
    "Output", ("--output -o", str, "FILE", "The .safetensors checkpoint. Default: a free name.")
)


@define_command(_RECIPE, options.TRAINING, _OUTPUT, options.OVERWRITE)
def run_command(**arguments: Any) -> Report:
    """Train an evidential classifier, which can say "I don't know".

    It saves a checkpoint for uq edl-predict, and reports on test rows that it has not trained on.

    \b
    Examples:
      uq edl-train --dataset digits
      uq edl-train --dataset mnist -o mnist.safetensors --fail-if 'accuracy<0.99'
      uq edl-train --dataset patients.csv --labels diagnosis
      uq edl-train --dataset photos/ --encoder nets.py:resnet --epochs 30 --lr 0.001
    """
    with print_training_log():
        return train_evidential_model(
            arguments.pop("dataset", None), arguments.pop("output", True), **arguments
        ).report
