"""Softmax that excludes the top class from its sum, so that saturated rows stay accurate."""

from typing import NamedTuple

from uqcli.config.types import Precision
from uqcli.functional.arrays import (
    Array,
    cast_array,
    find_top_class,
    get_namespace,
    log1p,
    sum_without_top,
)
from uqcli.functional.exponential import exp

MAX_FLOAT32_SUM_LENGTH = 16


class ShiftedLogits(NamedTuple):
    """Logits relative to the maximum of their row."""

    top_class: Array
    max_logit: Array
    """Finite unless the row contains NaN or +inf, or masks every class."""
    log_weights: Array
    """logits - max_logit, which is at most 0."""


class Softmax(NamedTuple):
    """Probabilities as unnormalized weights, with a weight of 1 for the top class."""

    top_class: Array
    max_logit: Array
    log_weights: Array
    weights: Array
    tail_sum: Array
    """The sum of the weights of all other classes: LSE = max_logit + ln(1 + tail_sum)."""

    @property
    def confidence(self) -> Array:
        """The probability of the top class."""
        return 1 / (1 + self.tail_sum)

    @property
    def confidence_complement(self) -> Array:
        """1 - confidence, which remains accurate where the confidence rounds to 1."""
        return self.tail_sum / (1 + self.tail_sum)

    @property
    def probabilities(self) -> Array:
        return self.weights * self.confidence[..., None]

    def apply_temperature(self, temperature: float) -> Softmax:
        """Return the softmax of the logits divided by `temperature`."""
        if temperature == 1:
            return self
        max_logit, log_weights = self.max_logit / temperature, self.log_weights / temperature
        return softmax(ShiftedLogits(self.top_class, max_logit, log_weights))


def shift_logits(logits: Array, precision: Precision) -> ShiftedLogits:
    """Subtract each row's maximum before rounding to `precision`, to preserve the differences."""
    top_class, max_logit = find_top_class(logits)
    if logits.itemsize < 8 and precision == "float64":
        logits, max_logit = cast_array(logits, precision), cast_array(max_logit, precision)
    return ShiftedLogits(top_class, max_logit, cast_array(logits - max_logit[..., None], precision))


def softmax(shifted: ShiftedLogits) -> Softmax:
    """Return the softmax of shifted logits."""
    weights = exp(shifted.log_weights)
    return Softmax(*shifted, weights, sum_without_top(weights, shifted.top_class))


def log_softmax(logits: Array) -> Array:
    """Return the log-probabilities in float64."""
    p = softmax(shift_logits(logits, "float64"))
    return p.log_weights - log1p(p.tail_sum)[..., None]


def average_members(block: Array) -> Array:
    """Average over the first axis, accumulating in float64 if that axis is long."""
    if len(block) == 1:
        return block[0]
    dtype = block.dtype if len(block) <= MAX_FLOAT32_SUM_LENGTH else get_namespace(block).float64
    total = block.sum(axis=0, dtype=dtype)
    total /= len(block)
    return total
