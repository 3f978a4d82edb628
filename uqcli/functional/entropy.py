"""Entropy, and its decomposition into expected entropy and mutual information for an ensemble."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from uqcli.config.types import Precision
from uqcli.functional.arrays import (
    Array,
    cast_array,
    dot,
    find_top_class,
    get_namespace,
    log1p,
    optimize_layout,
    sum_weighted_classes,
    sum_weighted_members,
    sum_without_top,
)
from uqcli.functional.bregman import RELATIVE_TOLERANCE
from uqcli.functional.ensemble import compute_log_mean_probabilities
from uqcli.functional.softmax import (
    MAX_FLOAT32_SUM_LENGTH,
    Softmax,
    log_softmax,
    shift_logits,
    softmax,
)

_ROUNDING_COUNT = 8
_MIN_EXPONENT = -700.0


class Entropies(NamedTuple):
    """Per row, the entropy of the members' mean probabilities, and the mean of their entropies."""

    total: Array
    expected: Array


def compute_entropy(p: Softmax) -> Array:
    """Return -sum p ln p, as a sum of two non-negative terms."""
    return log1p(p.tail_sum) - sum_weighted_classes(p.weights, p.log_weights) / (1 + p.tail_sum)


def compute_entropies(groups: Iterable[Softmax]) -> Entropies:
    """Return the total and the expected entropy, from the softmax of each group of members."""
    member_count, entropy_sum = 0, 0
    p_sum: Array = 0
    for p in groups:
        xp, confidence = get_namespace(p.tail_sum), p.confidence
        entropy_sum += compute_entropy(p).sum(axis=0, dtype=xp.float64)
        for start in range(0, len(confidence), MAX_FLOAT32_SUM_LENGTH):
            chunk = slice(start, start + MAX_FLOAT32_SUM_LENGTH)
            subtotal = sum_weighted_members(p.weights[chunk], confidence[chunk])
            p_sum = cast_array(p_sum, "float64") + subtotal if member_count or start else subtotal
        member_count += len(confidence)
    top_class, maximum = find_top_class(p_sum)
    weights = p_sum / maximum[..., None]
    tail_sum = sum_without_top(weights, top_class)
    mean = Softmax(top_class, maximum, xp.log(weights), weights, tail_sum)
    return Entropies(compute_entropy(mean), entropy_sum / member_count)


def compute_mutual_information(
    groups: Iterable[Array], entropies: Entropies, precision: Precision
) -> Array:
    """Return the difference of `entropies`, recomputing the rows in which it cancels."""

    def select_pending_rows() -> Iterable[Array]:
        return (optimize_layout(group[:, pending_rows]) for group in groups)

    tolerance = RELATIVE_TOLERANCE[precision]
    result, is_inexact = _subtract_entropies(entropies, precision, tolerance)
    pending_rows = get_namespace(result).where(is_inexact)[0]
    if len(pending_rows) and precision == "float32":
        shifted = (shift_logits(group, "float64") for group in select_pending_rows())
        entropies = compute_entropies(map(softmax, shifted))
        result[pending_rows], is_inexact = _subtract_entropies(entropies, "float64", tolerance)
        pending_rows = pending_rows[is_inexact]
    if len(pending_rows):
        log_mean = compute_log_mean_probabilities(select_pending_rows())
        result[pending_rows] = _compute_mean_kl(log_mean, select_pending_rows())
    return result


def _subtract_entropies(
    entropies: Entropies, precision: Precision, tolerance: float
) -> tuple[Array, Array]:
    """Return total - expected, and whether its relative error may exceed `tolerance`."""
    (total, expected), limits = entropies, np.finfo(precision)
    # The relative error of a weight is proportional to its log-weight, about ln(entropy).
    roundings = _ROUNDING_COUNT + abs(get_namespace(total).log(total + float(limits.tiny)))
    error_bound = float(limits.eps) / 2 * roundings * total + float(limits.tiny / limits.eps)
    difference = total - expected
    return difference, error_bound > tolerance * difference


def _compute_mean_kl(log_mean: Array, groups: Iterable[Array]) -> Array:
    """Return mean KL(member || mean) as a sum of non-negative terms.

    The formula is mean sum p (d exp(d) - expm1(d)), for p = mean and d = ln(member / mean).
    """
    xp = get_namespace(log_mean)
    total, member_count, mean = 0, 0, xp.exp(log_mean)
    # Differences within the rounding error of the logarithms are zeroed: identical members give 0.
    rounding_error = 32 * float(np.finfo("float64").eps) * (1 - log_mean)
    for group in groups:
        d = log_softmax(group) - log_mean
        d = xp.where(abs(d) > rounding_error, d, 0).clip(min=_MIN_EXPONENT)
        expm1_d = xp.expm1(d)
        total += dot(d * expm1_d - (expm1_d - d), mean).sum(axis=0)
        member_count += len(group)
    return total / member_count
