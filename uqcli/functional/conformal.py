"""Conformal prediction sets: the classes whose nonconformity is at most a fitted threshold."""

from typing import NamedTuple

from uqcli.config.types import ConformalMethod
from uqcli.functional.arrays import Array, dot, get_namespace, log1p, sort_classes
from uqcli.functional.losses import compute_nll, gather_labels
from uqcli.functional.softmax import Softmax

# A class that ties with the threshold must be in the set, regardless of rounding.
_THRESHOLD_TOLERANCE = 1e-5
# Classes this close to the top are in every set: float32 evidence may predict any one of them.
_TIE_TOLERANCE = 1e-6


class ConformalRule(NamedTuple):
    """A nonconformity score and its threshold.

    LAC scores a class by -ln p(class), and APS by -ln of the total probability of the classes that
    are no more probable. The logarithm separates confident rows, whose cumulative mass rounds to 1.
    With both methods the predicted class scores 0, the minimum, so every set contains it.
    """

    method: ConformalMethod
    threshold: float


def compute_nonconformity(p: Softmax, labels: Array, method: ConformalMethod) -> Array:
    """Return, per row, the lowest threshold at which the prediction set contains the label."""
    xp, label_weight = get_namespace(p.tail_sum), gather_labels(p.weights, labels)
    if method == "lac":
        return xp.where(label_weight == 1, 0, compute_nll(p, labels))
    mass = dot(p.weights, p.weights <= label_weight[..., None])
    return xp.where(label_weight == 1, 0, log1p(p.tail_sum) - xp.log(mass))


def compute_prediction_sets(p: Softmax, rule: ConformalRule) -> Array:
    """Return the (rows, classes) membership mask of the prediction sets."""
    xp = get_namespace(p.tail_sum)
    log_cutoff = (log1p(p.tail_sum) - rule.threshold * (1 + _THRESHOLD_TOLERANCE))[..., None]
    if rule.method == "lac":
        return p.log_weights >= log_cutoff.clip(max=-_TIE_TOLERANCE)
    sorted_weights = sort_classes(p.weights)
    is_included = xp.cumsum(sorted_weights, -1, dtype=xp.float64) >= xp.exp(log_cutoff)
    cutoff = xp.amin(xp.where(is_included, sorted_weights, 1), -1)[..., None]
    return p.weights >= cutoff.clip(max=1 - _TIE_TOLERANCE)
