"""The kernel for the mean of D(reference, member), which reads each logit from memory once.

With d = b - a relative to the top class of a, m = <p, d> and r = <p, exp(d) - 1 - d>, a chunk has
D = ln(1 + m + r) - m. By the chain rule of the KL divergence, a row's D is the p-weighted mean of
its chunks' D, plus the D between the chunks' log-sum-exps. So the same kernel merges the chunks,
and no term of that sum is negative.
"""

from typing import Any

import triton
import triton.language as tl

from uqcli.kernels.tiles import (
    INFINITY,
    compute_exp,
    compute_exp_remainder,
    compute_log_remainder,
    load_logits,
    load_reference,
    locate_tile,
)

# Each of these limits one source of error in float32 to about 3e-5 of the result.
_MAX_CANCELLATION_RATIO = tl.constexpr(20.0)
_MAX_MAGNITUDE = tl.constexpr(64.0)
_MAX_OFFSET = tl.constexpr(160.0)
_MIN_SCORE_PER_SQUARED_OFFSET = tl.constexpr(3.2e-5)
_MAX_REMAINDER_PER_SCORE = tl.constexpr(1e30)
_NEGLIGIBLE_SCORE = tl.constexpr(1e-30)


@triton.jit(do_not_specialize=range(6, 12))
def score_chunks(
    members: tl.tensor,
    reference: tl.tensor,
    class_scores: tl.tensor,
    scores: tl.tensor,
    member_lses: tl.tensor,
    reference_lses: tl.tensor,
    member_count: tl.tensor,
    row_count: tl.tensor,
    member_stride: tl.tensor,
    row_stride: tl.tensor,
    reference_stride: tl.tensor,
    empty_score: tl.tensor,
    class_count: tl.constexpr,
    chunk_size: tl.constexpr,
    tile_size: tl.constexpr,
    is_mean: tl.constexpr,
) -> None:
    """Store the score and the log-sum-exps of each chunk, unless the pointers of those are None.

    Strides are in units of `class_count`. If `is_mean`, `reference` is the first member.
    `class_scores` are those of the previous pass, whose chunks are the classes of this one.
    `empty_score` is the result where the reference masks every class.
    """
    chunks, rows, classes = locate_tile(row_count, class_count, chunk_size, tile_size)
    members += rows * row_stride * class_count
    reference += rows * reference_stride * class_count
    member_stride = member_stride.to(tl.int64) * class_count
    chunk_count = row_count.to(tl.int64) * tl.cdiv(class_count, chunk_size)
    inputs = members, reference, member_count, member_stride, classes, chunks, chunk_count

    if class_scores is None:
        score, is_exact = _score_in_float32(
            *inputs, member_lses, reference_lses, class_count, is_mean
        )
        if tl.min(is_exact.to(tl.int32)) == 1:
            tl.store(scores + chunks, score)
            return
        # The stores of the second attempt must come after those of the first.
        tl.debug_barrier()
        within = tl.zeros(classes.shape, tl.float64)
    else:
        within = load_logits(class_scores + rows * class_count, classes, class_count, tl.float64)
    exact_score = _score_in_float64(
        *inputs, member_lses, reference_lses, within, empty_score, class_count, is_mean
    )
    tl.store(scores + chunks, exact_score)


@triton.jit
def _score_in_float32(
    members: tl.tensor,
    reference: tl.tensor,
    member_count: tl.tensor,
    member_stride: tl.tensor,
    classes: tl.tensor,
    chunks: tl.tensor,
    chunk_count: tl.tensor,
    member_lses: tl.tensor,
    reference_lses: tl.tensor,
    class_count: tl.constexpr,
    is_mean: tl.constexpr,
) -> Any:
    """Return the scores, and whether each is within the tolerance. NaN and inf never are."""
    base = load_logits(reference, classes, class_count, tl.float32)
    log_weights = base - tl.max(base, 1)[:, None]
    # The mean is kept relative to the first member, since close logits subtract exactly.
    shift = tl.zeros_like(base)
    if is_mean:
        for index in range(1, member_count):
            member = members + index * member_stride
            shift += load_logits(member, classes, class_count, tl.float32) - base
        shift = tl.where(base == -INFINITY, 0, shift * (1 / member_count.to(tl.float32)))
        log_weights += shift
        log_weights -= tl.max(log_weights, 1)[:, None]
    top_class = _find_top_class(log_weights, classes)
    is_top = classes == top_class[:, None]
    weights = tl.where(is_top, 0, compute_exp(log_weights))
    tail_sum, top_base = tl.sum(weights, 1), tl.load(reference + top_class).to(tl.float32)
    confidence, log_total = 1 / (1 + tail_sum), tl.log(1 + tail_sum).to(tl.float64)
    top_shift, max_shift = tl.zeros_like(tail_sum), tl.zeros_like(tail_sum)
    if is_mean:
        top_shift, max_shift = tl.sum(tl.where(is_top, shift, 0), 1), tl.max(tl.abs(shift), 1)
        shift -= top_shift[:, None]
    if reference_lses is not None:
        tl.store(reference_lses + chunks, top_base.to(tl.float64) + top_shift + log_total)

    score, magnitude = tl.zeros_like(log_total), tl.zeros_like(tail_sum)
    max_offset, remainder_sums = tl.zeros_like(tail_sum), tl.zeros_like(base)
    # A constant count lets the compiler issue the loads of both sides together.
    for index in range(member_count if is_mean else 1):
        member = members + index * member_stride
        logits = load_logits(member, classes, class_count, tl.float32)
        top_logit = tl.load(member + top_class).to(tl.float32)
        offset = top_logit - top_base
        d = tl.where(logits == base, 0, logits - base) - offset[:, None]
        if is_mean:
            d -= shift
        remainders = tl.where(tl.abs(d) < 0.5, compute_exp_remainder(d), compute_exp(d) - 1 - d)
        m, r = tl.sum(weights * d, 1) * confidence, tl.sum(weights * remainders, 1) * confidence
        s = m + r
        is_small, log_remainder = tl.abs(s) < 0.25, compute_log_remainder(s)
        log_ratio = tl.where(is_small, s - log_remainder, tl.log(1 + s))
        score += tl.where(is_small, r - log_remainder, log_ratio - m)
        magnitude += (r + tl.abs(s * m)) / tl.abs(1 + s) + tl.where(is_small, 0, tl.abs(log_ratio))
        max_offset = tl.maximum(max_offset, tl.abs(offset))
        remainder_sums += remainders
        if member_lses is not None:
            lse = top_logit.to(tl.float64) + log_total + log_ratio
            tl.store(member_lses + index * chunk_count + chunks, lse)

    score, magnitude = score.to(tl.float32) / member_count, magnitude / member_count
    bound, offset_variance = score + _NEGLIGIBLE_SCORE / 100, max_offset * max_offset * tail_sum
    is_exact = magnitude <= tl.minimum(_MAX_CANCELLATION_RATIO * bound, _MAX_MAGNITUDE)
    # The difference of two logits is rounded in proportion to their common offset.
    is_exact &= max_offset + max_shift <= _MAX_OFFSET
    is_exact &= _MIN_SCORE_PER_SQUARED_OFFSET * offset_variance * confidence <= bound
    # A weight that underflowed is significant if its remainder is huge.
    max_remainder = _MAX_REMAINDER_PER_SCORE * tl.minimum(score, 1) + 1e7
    is_exact &= tl.sum(remainder_sums, 1) <= max_remainder * member_count
    return tl.maximum(score, 0), is_exact & (score < INFINITY)


@triton.jit
def _score_in_float64(
    members: tl.tensor,
    reference: tl.tensor,
    member_count: tl.tensor,
    member_stride: tl.tensor,
    classes: tl.tensor,
    chunks: tl.tensor,
    chunk_count: tl.tensor,
    member_lses: tl.tensor,
    reference_lses: tl.tensor,
    class_scores: tl.tensor,
    empty_score: tl.tensor,
    class_count: tl.constexpr,
    is_mean: tl.constexpr,
) -> Any:
    """Return the scores of any logits, including masks that differ and invalid values."""
    a = load_reference(
        members, reference, member_count, member_stride, classes, class_count, is_mean
    )
    max_a, is_masked = tl.max(a, 1), a == -INFINITY
    log_weights = tl.where(is_masked, -INFINITY, a - max_a[:, None])
    top_class, weights = _find_top_class(log_weights, classes), tl.exp(log_weights)
    total = tl.sum(weights, 1)
    p, log_total = weights / total[:, None], tl.log(total)
    if reference_lses is not None:
        tl.store(reference_lses + chunks, max_a + log_total)

    score, is_valid = tl.zeros_like(total), total >= 0
    is_infinite = class_scores == INFINITY
    for index in range(member_count):
        member = members + index * member_stride
        b = load_logits(member, classes, class_count, tl.float64)
        max_b, top_b = tl.max(b, 1), tl.load(member + top_class).to(tl.float64)
        member_weights = tl.where(b == -INFINITY, 0, tl.exp(b - max_b[:, None]))
        member_total = tl.sum(member_weights, 1)
        d = tl.where(is_masked, 0, (b - top_b[:, None]) - log_weights)
        # p exp(d) is computed from the member's logits, since p may be 0 where exp(d) is infinite.
        p_exp_d = member_weights * (tl.exp(max_b - top_b) / total)[:, None]
        has_series = (tl.abs(d) < 1 / 16) & ~is_masked
        remainders = tl.where(has_series, p * compute_exp_remainder(d), p_exp_d - p * (1 + d))
        m, r = tl.sum(p * d, 1), tl.sum(remainders, 1)
        is_small, log_remainder = (tl.abs(m + r) < 0.25) & (r < 1), compute_log_remainder(m + r)
        log_member_total = tl.log(member_total)
        direct_score = (max_b - top_b) + (log_member_total - log_total) - m
        score += tl.where(is_small, r - log_remainder, direct_score)
        is_valid &= member_total > 0
        is_infinite |= b == -INFINITY
        if member_lses is not None:
            centered_lse = top_b + log_total + (m + r - log_remainder)
            lse = tl.where(is_small, centered_lse, max_b + log_member_total)
            tl.store(member_lses + index * chunk_count + chunks, lse)

    score = score / member_count + tl.sum(tl.where(is_masked, 0, p * class_scores), 1)
    has_infinity = tl.max((is_infinite & ~is_masked).to(tl.int32), 1) == 1
    score = tl.where(has_infinity, INFINITY, tl.maximum(score, 0))
    score = tl.where(max_a == -INFINITY, empty_score, score)
    return tl.where(is_valid, score, INFINITY - INFINITY)


@triton.jit
def _find_top_class(log_weights: tl.tensor, classes: tl.tensor) -> Any:
    """Return a class whose log-weight is 0, or class 0 if the logits are invalid or all masked."""
    return tl.max(tl.where(log_weights == 0, classes, 0), 1)
