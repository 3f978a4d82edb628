"""The training recipes of softmax ensembles."""

from typing import NamedTuple

from uqcli.config.types import SoftmaxRecipeName
from uqcli.datasets.dataset import PAPER_VALIDATION_FRACTION
from uqcli.training.schedule import DEFAULT_SCHEDULE, Schedule


class SoftmaxRecipe(NamedTuple):
    """Every training setting of a member, except the data and the seed."""

    schedule: Schedule
    encoder: str | None = None
    """None selects one from the input shape."""
    validation_fraction: float = 0.0
    """The fraction of the training rows that no member is trained on."""


SOFTMAX_RECIPES: dict[SoftmaxRecipeName, SoftmaxRecipe] = {
    "default": SoftmaxRecipe(DEFAULT_SCHEDULE),
    # Gruber and Buettner's CIFAR-10 ensemble.
    "paper": SoftmaxRecipe(
        Schedule(
            epoch_count=180,
            batch_size=128,
            learning_rate=0.1,
            weight_decay=1e-4,
            optimizer="sgd",
            rate_schedule="steps",
            use_random_crops=True,
        ),
        encoder="resnet20",
        validation_fraction=PAPER_VALIDATION_FRACTION,
    ),
}
