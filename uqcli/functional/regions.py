"""The confidence region {q : KL(p || q) <= radius} around an ensemble's prediction p."""

import math

from uqcli.functional.arrays import Array, cast_array, get_namespace
from uqcli.functional.softmax import Softmax

MIN_MEMBER_COUNT = 3
_NEWTON_STEP_COUNT = 5
_MIN_MAGNITUDE, _MAX_MAGNITUDE = 1e-150, 1e100


def compute_radius_factor(alpha: float, member_count: int, *, corrected: bool) -> float:
    """Return the ratio of the radius to BI, from Markov's inequality.

    The correction accounts for a new member, which is not part of the mean and so farther from it.
    """
    return ((member_count + 1) / (member_count - 1) if corrected else 1) / alpha


def compute_distance_to_tie(p: Softmax, second_log_weight: Array) -> Array:
    """Return the minimum KL(p || q) at which q ties the top class with another, in float64."""
    log_ratio = cast_array(second_log_weight, "float64").clip(min=-_MAX_MAGNITUDE)
    xp = get_namespace(log_ratio)
    ratio = xp.exp(log_ratio)
    return p.confidence * (ratio * log_ratio - (1 + ratio) * xp.log1p(xp.expm1(log_ratio) / 2))


def compute_probability_intervals(p: Softmax, radius: Array) -> tuple[Array, Array]:
    """Return each class's minimum and maximum probability in the region, in float64."""
    xp, center = get_namespace(radius), cast_array(p.probabilities, "float64")
    is_top = xp.arange(center.shape[-1], device=center.device) == p.top_class[..., None]
    top_complement = cast_array(p.confidence_complement, "float64")[..., None]
    complement = xp.where(is_top, top_complement, 1 - center)
    radius = cast_array(radius, "float64")[..., None]
    lower = center * xp.exp(-_solve_log_ratio(center, complement, radius))
    upper = center - complement * xp.expm1(-_solve_log_ratio(complement, center, radius))
    is_unbounded = radius == math.inf
    return xp.where(is_unbounded, 0, lower), xp.where(is_unbounded, 1, upper.clip(max=1))


def _solve_log_ratio(p: Array, complement: Array, radius: Array) -> Array:
    """Solve the binary KL(p || p exp(-v)) = `radius` for v >= 0, where `complement` is 1 - p.

    The divergence is convex in v, so Newton's method converges from any initial value.
    """
    xp, target = get_namespace(p), radius.clip(_MIN_MAGNITUDE, _MAX_MAGNITUDE)
    p, complement = p.clip(min=_MIN_MAGNITUDE), complement.clip(min=_MIN_MAGNITUDE)
    v = xp.sqrt(2 * target * complement / p) + target / p
    for _ in range(_NEWTON_STEP_COUNT):
        decrease = -p * xp.expm1(-v)
        divergence = p * v - complement * xp.log1p(decrease / complement)
        v = (v - (divergence - target) * (complement + decrease) / decrease).clip(min=v / 2)
    return xp.where(radius > 0, v, 0)
