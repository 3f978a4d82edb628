"""Training hyperparameters that do not depend on the loss."""

import math
from typing import Literal, NamedTuple

_MIN_EPOCH_COUNT, _MAX_EPOCH_COUNT, _MIN_STEP_COUNT = 4, 60, 1500
_WARMUP_FRACTION = 0.15
_MILESTONES = (100, 150)
"""The epochs, out of 180, at which the step schedule decays."""


class Schedule(NamedTuple):
    """The settings of the trainer."""

    epoch_count: int | None
    """None until `resolve_epoch_count` is called."""
    batch_size: int
    learning_rate: float
    weight_decay: float
    optimizer: Literal["adam", "adamw", "sgd"]
    rate_schedule: Literal["constant", "one-cycle", "steps"]
    """One-cycle is a linear warmup and a linear decay to 0. Steps divides by 10, twice."""
    warp: float = 0.0
    """The strength of the random affine maps on images."""
    use_random_crops: bool = False
    """Whether images are randomly cropped and flipped."""
    easy_row_probability: float = 1.0
    """The probability that a pass includes a row whose last loss was near 0."""

    def to_dict(self) -> dict[str, object]:
        """Return the settings under the keys that checkpoints and snapshots store."""
        return {
            "epochs": self.epoch_count,
            "batch_size": self.batch_size,
            "learning_rate": self.learning_rate,
            "weight_decay": self.weight_decay,
            "optimiser": self.optimizer,
            "rates": self.rate_schedule,
            "warp": self.warp,
            "crops": self.use_random_crops,
            "easy_share": self.easy_row_probability,
        }

    def resolve_epoch_count(self, row_count: int) -> Schedule:
        """Fill in the default epoch count, which is higher for small datasets."""
        required = math.ceil(_MIN_STEP_COUNT / self.count_epoch_steps(row_count))
        default = min(max(required, _MIN_EPOCH_COUNT), _MAX_EPOCH_COUNT)
        return self._replace(epoch_count=self.epoch_count or default)

    def count_epoch_steps(self, row_count: int) -> int:
        """Count an epoch's batches, except a last one of one row, which batch norm rejects."""
        return math.ceil((row_count - 1) / self.batch_size)

    def compute_learning_rate(self, step: int, step_count: int) -> float:
        """Return the learning rate of the zero-based `step`."""
        if self.rate_schedule == "constant":
            return self.learning_rate
        if self.rate_schedule == "steps":
            decay_count = sum(180 * step >= epoch * step_count for epoch in _MILESTONES)
            return self.learning_rate / 10.0**decay_count
        warmup = (step + 1) / step_count / _WARMUP_FRACTION
        return self.learning_rate * min(warmup, (1 - step / step_count) / (1 - _WARMUP_FRACTION), 1)


DEFAULT_SCHEDULE = Schedule(
    epoch_count=None,
    batch_size=128,
    learning_rate=0.01,
    weight_decay=0.05,
    optimizer="adamw",
    rate_schedule="one-cycle",
    warp=0.1,
    easy_row_probability=0.2,
)
"""The schedule of the default recipes."""
