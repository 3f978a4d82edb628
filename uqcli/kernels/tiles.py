"""Triton functions that the forward and the backward kernels share.

The classes of each row are split into chunks, and a program handles a tile of consecutive chunks.
"""

import math
from typing import Any

import triton
import triton.language as tl

INFINITY = tl.constexpr(math.inf)
_LOG2_E = tl.constexpr(math.log2(math.e))


@triton.jit
def locate_tile(
    row_count: tl.tensor,
    class_count: tl.constexpr,
    chunk_size: tl.constexpr,
    tile_size: tl.constexpr,
) -> Any:
    """Return the chunk indices, their rows, and their (chunks, chunk_size) class indices."""
    row_chunk_count: tl.constexpr = (class_count + chunk_size - 1) // chunk_size
    chunks = tl.program_id(0).to(tl.int64) * tile_size + tl.arange(0, tile_size)
    # The last tile repeats the last chunk, so that no load or store needs a mask for it.
    chunks = tl.minimum(chunks, row_count.to(tl.int64) * row_chunk_count - 1)
    first_classes = (chunks % row_chunk_count).to(tl.int32) * chunk_size
    classes = first_classes[:, None] + tl.arange(0, chunk_size)[None, :]
    return chunks, chunks // row_chunk_count, classes


@triton.jit
def load_logits(
    rows: tl.tensor, classes: tl.tensor, class_count: tl.constexpr, dtype: tl.constexpr
) -> Any:
    """Load `classes` from the row pointers `rows`. Classes past the end are masked."""
    return tl.load(rows[:, None] + classes, classes < class_count, -INFINITY).to(dtype)


@triton.jit
def load_reference(
    members: tl.tensor,
    reference: tl.tensor,
    member_count: tl.tensor,
    member_stride: tl.tensor,
    classes: tl.tensor,
    class_count: tl.constexpr,
    is_mean: tl.constexpr,
) -> Any:
    """Load the reference logits, or the mean of the members, in float64."""
    logits = load_logits(reference, classes, class_count, tl.float64)
    if is_mean:
        for index in range(1, member_count):
            logits += load_logits(members + index * member_stride, classes, class_count, tl.float64)
        logits /= member_count.to(tl.float64)
    return logits


@triton.jit
def compute_exp(x: tl.tensor) -> Any:
    """Return exp(x) in float32. Unlike `tl.exp`, it spends no time on subnormal results."""
    return tl.exp2(x * _LOG2_E)


@triton.jit
def compute_exp_remainder(d: tl.tensor) -> Any:
    """Return exp(d) - 1 - d for |d| <= 0.5, within 1e-6."""
    return (
        d
        * d
        * (1 / 2 + d * (1 / 6 + d * (1 / 24 + d * (1 / 120 + d * (1 / 720 + d * (1 / 5040))))))
    )


@triton.jit
def compute_log_remainder(s: tl.tensor) -> Any:
    """Return s - ln(1 + s) for |s| <= 0.25, from the series of 2 atanh(s / (2 + s))."""
    t = s / (2 + s)
    square = t * t
    return t * (s - 2 * square * (1 / 3 + square * (1 / 5 + square * (1 / 7 + square * (1 / 9)))))
