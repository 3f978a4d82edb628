"""The kernel for the gradients of `functional.gradients`, from the rows' log-sum-exps."""

import triton
import triton.language as tl

from uqcli.kernels.tiles import (
    INFINITY,
    compute_exp,
    compute_exp_remainder,
    load_logits,
    load_reference,
    locate_tile,
)

_MIN_DOMINANT_PROBABILITY = tl.constexpr(0.75)


@triton.jit(do_not_specialize=range(10, 15))
def differentiate_chunks(
    members: tl.tensor,
    reference: tl.tensor,
    scores: tl.tensor,
    score_gradients: tl.tensor,
    member_lses: tl.tensor,
    reference_lses: tl.tensor,
    member_gradients: tl.tensor,
    reference_gradients: tl.tensor,
    chunk_sums: tl.tensor,
    dominant_classes: tl.tensor,
    member_count: tl.tensor,
    row_count: tl.tensor,
    member_stride: tl.tensor,
    row_stride: tl.tensor,
    reference_stride: tl.tensor,
    class_count: tl.constexpr,
    chunk_size: tl.constexpr,
    tile_size: tl.constexpr,
    is_mean: tl.constexpr,
) -> None:
    """Store the gradients whose pointers are not None. Inputs are as for `score_chunks`.

    The gradient of a dominant class cancels, so it is left 0 for the caller to replace by minus
    the row's sum. `chunk_sums` has shape (members + 1, chunks), with the reference last.
    """
    chunks, rows, classes = locate_tile(row_count, class_count, chunk_size, tile_size)
    members += rows * row_stride * class_count
    reference += rows * reference_stride * class_count
    member_stride, row_count = member_stride.to(tl.int64) * class_count, row_count.to(tl.int64)
    chunk_count = row_count * tl.cdiv(class_count, chunk_size)
    offsets, is_class = rows[:, None] * class_count + classes, classes < class_count

    # Only the subtractions are in float64, which keeps the digits of near-identical logits.
    a = load_reference(
        members, reference, member_count, member_stride, classes, class_count, is_mean
    )
    log_p = a - tl.load(reference_lses + rows)[:, None]
    p, score = compute_exp(log_p.to(tl.float32)), tl.load(scores + rows)[:, None]
    is_dominant = p > _MIN_DOMINANT_PROBABILITY
    dominant_class = tl.max(tl.where(is_dominant, classes, -1), 1)
    tl.store(dominant_classes + rows, dominant_class, dominant_class >= 0)
    is_zero = is_dominant | (score == INFINITY) | ~is_class
    # An invalid row has a score of NaN, and so gradients of NaN.
    factor = tl.load(score_gradients + rows)[:, None] / member_count + 0 * score

    for index in range(member_count if is_mean else 1):
        b = load_logits(members + index * member_stride, classes, class_count, tl.float64)
        log_q = b - tl.load(member_lses + index * row_count + rows)[:, None]
        d = (log_q - log_p).to(tl.float32)
        if member_gradients is not None:
            q, series = compute_exp(log_q.to(tl.float32)), p * (d + compute_exp_remainder(d))
            gradient = tl.where(is_zero, 0, factor * tl.where(tl.abs(d) < 0.5, series, q - p))
            tl.store(
                member_gradients + index * row_count * class_count + offsets, gradient, is_class
            )
            tl.store(chunk_sums + index * chunk_count + chunks, tl.sum(gradient, 1))
        if reference_gradients is not None:
            gradient = tl.where(is_zero | (p == 0), 0, -factor * p * (d + score))
            tl.store(reference_gradients + offsets, gradient, is_class)
            tl.store(chunk_sums + member_count * chunk_count + chunks, tl.sum(gradient, 1))
