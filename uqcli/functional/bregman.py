"""Bregman Information (BI) and divergence, with a bounded relative error on every row.

Both are the mean of D(reference, member) over the members: BI uses the mean logits as the
reference, and a divergence has one member. Each row uses the cheapest formula and precision whose
error bound is within the tolerance. The direct formula is fast and suits members that differ; the
centered formula has no negative term and suits near-identical members. See docs/accuracy.md.
"""

import math
from collections.abc import Callable

import numpy as np

from uqcli.config.types import Precision
from uqcli.functional.arrays import (
    MAX_CLASS_MAJOR_CLASS_COUNT,
    Array,
    cast_array,
    dot,
    gather_class,
    get_namespace,
    log1p,
)
from uqcli.functional.comparison import Comparison
from uqcli.functional.softmax import MAX_FLOAT32_SUM_LENGTH, average_members

RELATIVE_TOLERANCE: dict[Precision, float] = {"float32": 4e-5, "float64": 1e-11}
"""The largest accepted relative error bound of a row, by the precision of the result."""

# For larger |d|, exp(d) - 1 - d does not cancel, and its series would cost more than `exp`.
_MAX_SERIES_ARGUMENT = 2.0

type _Formula = Callable[[Comparison], tuple[Array, Array]]
"""Returns, per row, the mean divergence and a bound on its absolute rounding error."""


def compute_mean_divergence(comparison: Comparison) -> Array:
    """Return, per row, the mean of D(reference, member) over the members.

    The result is NaN where the logits contain NaN or +inf or mask every class, and +inf only where
    masks make it infinite. The caller must suppress NumPy's floating-point warnings.
    """
    xp, precision = get_namespace(comparison.members), comparison.precision
    (formula, _), *fallbacks = _list_attempts(comparison)
    result, is_final = _apply_formula(formula, comparison, precision)
    if not comparison.valid_mask.all():
        result[~comparison.valid_mask] = math.nan
    pending_rows = xp.where(comparison.valid_mask & ~is_final)[0]

    for formula, working_precision in fallbacks:
        if not len(pending_rows):
            break
        subset = comparison.select_rows(pending_rows, working_precision)
        value, is_final = _apply_formula(formula, subset, precision)
        # Where the centered formula overflows, the direct one's value is large and so accurate.
        result[pending_rows] = xp.where(is_final | xp.isfinite(value), value, result[pending_rows])
        pending_rows = pending_rows[~is_final]
    return result


def _list_attempts(comparison: Comparison) -> list[tuple[_Formula, Precision]]:
    """Return the formulas and working precisions to try, in order of increasing cost."""
    formulas: list[_Formula] = [_compute_direct_divergence, _compute_centered_divergence]
    if comparison.precision == "float64":
        return [(formula, "float64") for formula in formulas]
    precisions: list[Precision] = ["float32", "float64"]
    attempts = [(formula, precision) for precision in precisions for formula in formulas]
    return attempts[1:] if _are_nearly_identical(comparison) else attempts


def _are_nearly_identical(comparison: Comparison) -> bool:
    """Predict from a sample whether the direct formula would cancel. This affects only speed."""
    member_sample = comparison.shifted_members.log_weights[-1, :32, :32]
    distances = abs(member_sample - comparison.p.log_weights[:32, :32])
    return bool(10 * (distances > 0.5).sum() < (distances >= 0).sum())


def _apply_formula(
    formula: _Formula, comparison: Comparison, precision: Precision
) -> tuple[Array, Array]:
    """Return, per row, the value of `formula` cast to `precision`, and whether it is final."""
    xp = get_namespace(comparison.members)
    value, error_bound = formula(comparison)
    is_final = error_bound <= RELATIVE_TOLERANCE[precision] * value
    if not (is_finite := xp.isfinite(value)).all():
        value[~is_finite] = math.inf
        is_final = xp.where(is_finite, is_final, _is_infinite_by_masks(comparison))
    return cast_array(value, precision), is_final


def _is_infinite_by_masks(comparison: Comparison) -> Array:
    is_masked = (comparison.members == -math.inf).any(axis=0)
    if comparison.reference is None:
        return is_masked.all(axis=-1)
    return (is_masked & (comparison.reference > -math.inf)).any(axis=-1)


def _compute_direct_divergence(comparison: Comparison) -> tuple[Array, Array]:
    """Evaluate mean LSE(b) - LSE(a) - <softmax a, b - a>, with each row's maximum shifted to 0."""
    p, xp = comparison.p, get_namespace(comparison.members)
    member_count, _, class_count = comparison.members.shape
    limits, member_tail_sums = np.finfo(comparison.precision), comparison.member_softmax.tail_sum
    underflow_error = class_count * float(limits.tiny)

    if comparison.reference is None:
        linear_term = -p.max_logit
    else:
        difference = p.log_weights - comparison.mean_log_weights
        if not xp.isfinite(difference.min()):
            difference = xp.where(p.log_weights == -math.inf, 0, difference)
        linear_term = dot(p.weights, difference) / (1 + p.tail_sum)
        # An underflowed probability is significant if the other logit is at the dtype's minimum.
        underflow_error *= 1 + abs(difference.max())
    # ln(1 + member tail) - ln(1 + reference tail), as a single logarithm without cancellation.
    tail_difference = member_tail_sums - p.tail_sum
    log_ratios = log1p(abs(tail_difference) / (1 + xp.minimum(member_tail_sums, p.tail_sum)))
    value = average_members(xp.copysign(log_ratios, tail_difference)) + linear_term

    # The error of a log-weight, and so the relative error of its weight, is proportional to its
    # magnitude, whose probability-weighted mean is at most ln(class_count / tail_sum).
    tail_sum = xp.maximum(average_members(member_tail_sums), p.tail_sum) + float(limits.tiny)
    mean_magnitude = math.log(class_count) - xp.log(tail_sum)
    mean_roundings = 1 + math.sqrt(min(member_count, MAX_FLOAT32_SUM_LENGTH)) / 2
    # Equal weights round in the same direction at each step of a sequential sum.
    sum_roundings = 6 + min(class_count, MAX_CLASS_MAJOR_CLASS_COUNT) / 4
    weight_error = tail_sum / (1 + tail_sum) * (sum_roundings + mean_roundings * mean_magnitude)
    term_error = (2 + mean_roundings) * (abs(linear_term) + average_members(log_ratios))
    return value, float(limits.eps) / 2 * (weight_error + term_error) + underflow_error


def _compute_centered_divergence(comparison: Comparison) -> tuple[Array, Array]:
    """Evaluate mean ln(1 + sum p (exp(d) - 1 - d)), for p = softmax a and d = b - a centered."""
    p, xp, precision = comparison.p, get_namespace(comparison.members), comparison.precision
    log_weights = comparison.shifted_members.log_weights
    d, is_masked = _compute_logit_differences(comparison), p.log_weights == -math.inf
    if has_masks := bool(is_masked.any()):
        d = xp.where(is_masked, 0, d)
    d_error = float(np.finfo(precision).eps) * xp.amax(xp.amax(abs(d), axis=0), axis=-1)
    if comparison.reference is None and len(d) > 1:
        d -= average_members(d)

    # Centering in two steps keeps d exact for the top class, whose weight may dominate the sum.
    d -= gather_class(d, p.top_class)[..., None]
    mean_d = dot(d, p.weights) / (1 + p.tail_sum)
    d -= mean_d[..., None]

    max_d = float(xp.maximum(d.max(), -d.min()))
    # The constant comes first, so that `min` also returns it if `max_d` is NaN.
    terms = _compute_exp_remainder(d, min(_MAX_SERIES_ARGUMENT, max_d), precision)
    needs_exp = None if max_d <= _MAX_SERIES_ARGUMENT else abs(d) > _MAX_SERIES_ARGUMENT
    if has_masks and (is_mask_mismatch := is_masked & (log_weights > -math.inf)).any():
        needs_exp = is_mask_mismatch if needs_exp is None else needs_exp | is_mask_mismatch
    if needs_exp is None:
        total = dot(terms, p.weights)
    else:
        # p exp(d) is computed from the member's logits, since p may be 0 where exp(d) is infinite.
        p_exp_d = xp.exp(log_weights - (gather_class(log_weights, p.top_class) + mean_d)[..., None])
        total = xp.where(needs_exp, p_exp_d - p.weights * (1 + d), p.weights * terms).sum(axis=-1)

    value = average_members(log1p(total / (1 + p.tail_sum)))
    # The value is about half the variance of d, in which only the non-top classes have an error.
    std_error = xp.sqrt(p.confidence_complement) * d_error
    return value, std_error * (2 * xp.sqrt(value) + std_error) + d_error * value


def _compute_logit_differences(comparison: Comparison) -> Array:
    """Subtract the reference, or the first member. Close logits subtract exactly if unshifted."""
    baseline = comparison.members[0] if comparison.reference is None else comparison.reference
    if comparison.precision == "float64":
        baseline = cast_array(baseline, "float64")
    return cast_array(comparison.members - baseline, comparison.precision)


def _compute_exp_remainder(d: Array, max_d: float, precision: Precision) -> Array:
    """Return exp(d) - 1 - d for |d| <= `max_d`, from the shortest series that suits `precision`."""
    degree, tolerance = 3, 4 * float(np.finfo(precision).eps)
    while max_d ** (degree - 1) / math.factorial(degree + 1) > tolerance:
        degree += 1
    total = d * (1 / math.factorial(degree))
    for power in range(degree - 1, 1, -1):
        total += 1 / math.factorial(power)
        total *= d
    total *= d
    return total
