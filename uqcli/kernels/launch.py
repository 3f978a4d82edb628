"""Launching the kernels on tensors. Nothing here waits for the device.

`members` has shape (members, rows, classes). `reference` has shape (rows, classes), with a single
member, or is None for the mean of the members.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import triton
from torch import Tensor

from uqcli.kernels.backward import differentiate_chunks
from uqcli.kernels.forward import score_chunks


class Tiling(NamedTuple):
    """How a kernel divides its input among programs."""

    max_chunk_size: int
    value_count: int
    """Of one member in a program."""
    warp_count: int
    max_register_count: int | None = None

    def build_arguments(self, class_count: int, is_mean: bool) -> dict[str, Any]:
        """Return the compile-time arguments and options of a kernel."""
        chunk_size = min(triton.next_power_of_2(class_count), self.max_chunk_size)
        return {
            "class_count": class_count,
            "chunk_size": chunk_size,
            "tile_size": self.value_count // chunk_size,
            "is_mean": is_mean,
            "num_warps": self.warp_count,
            "enable_fp_fusion": True,
            "maxnreg": self.max_register_count,
        }


# A single warp reduces without barriers. The register limits are what the float32 branch needs,
# so only the rare float64 branch spills. For BI, the tiles of all members must stay in the cache
# between taking their mean and scoring them.
BI_TILING = Tiling(256, 256, 1, 96)
DIVERGENCE_TILING = Tiling(512, 512, 1, 80)
MERGE_TILING = Tiling(256, 256, 2)
GRADIENT_TILING = Tiling(1024, 1024, 4)


def compute_scores(
    members: Tensor, reference: Tensor | None, *, with_lses: bool
) -> tuple[Tensor, Tensor | None]:
    """Return the mean of D(reference, member), and the float64 log-sum-exps if `with_lses`.

    Those have shape (members + 1, rows), with the reference last.
    """
    member_count, row_count, _ = members.shape
    tiling = BI_TILING if reference is None else DIVERGENCE_TILING
    class_scores, empty_score = None, math.inf if reference is None else math.nan
    while True:
        chunk_count = triton.cdiv(members.shape[-1], tiling.max_chunk_size)
        is_final, shape = chunk_count == 1, (row_count, chunk_count)
        scores = members.new_empty(shape, dtype=torch.float32 if is_final else torch.float64)
        lse_shape = (member_count + 1, *shape) if with_lses or not is_final else (0,)
        lses = members.new_empty(lse_shape, dtype=torch.float64)
        pointers = class_scores, scores, *((lses, lses[-1]) if len(lses) else (None, None))
        _launch_kernel(score_chunks, tiling, members, reference, pointers, empty_score)
        if is_final:
            return scores[:, 0], lses[..., 0] if with_lses else None
        members, reference, class_scores, tiling = lses[:-1], lses[-1], scores, MERGE_TILING


def compute_gradients(
    members: Tensor,
    reference: Tensor | None,
    scores: Tensor,
    lses: Tensor,
    score_gradients: Tensor,
    is_required: Sequence[bool],
) -> list[Tensor | None]:
    """Return the gradients of `members` and of `reference`, or None where not `is_required`."""
    member_count, row_count, class_count = members.shape
    gradients = [
        logits.new_empty(logits.shape) if logits is not None and requires_gradient else None
        for logits, requires_gradient in zip((members, reference), is_required, strict=True)
    ]
    chunk_count = triton.cdiv(class_count, GRADIENT_TILING.max_chunk_size)
    chunk_sums = scores.new_empty(member_count + 1, row_count, chunk_count)
    dominant_classes = scores.new_full((row_count, 1), -1, dtype=torch.long)
    inputs = scores, score_gradients.contiguous(), lses, lses[-1]
    pointers = *inputs, *gradients, chunk_sums, dominant_classes
    _launch_kernel(differentiate_chunks, GRADIENT_TILING, members, reference, pointers)

    corrections = torch.where(dominant_classes >= 0, -chunk_sums.sum(-1, keepdim=True), 0)
    for gradient, values in zip(gradients, (corrections[:-1], corrections[-1]), strict=True):
        if gradient is not None:
            indices = dominant_classes.clamp(min=0).expand_as(values)
            gradient.scatter_add_(-1, indices, values.to(gradient.dtype))
    return gradients


def _launch_kernel(
    kernel: Any,
    tiling: Tiling,
    members: Tensor,
    reference: Tensor | None,
    pointers: Sequence[Tensor | None],
    *scalars: float,
) -> None:
    member_count, row_count, class_count = members.shape
    arguments = tiling.build_arguments(class_count, reference is None)
    members = _align_rows(members)
    reference = members[0] if reference is None else _align_rows(reference)
    strides = (stride // class_count for stride in (*members.stride()[:2], reference.stride(0)))
    chunk_count = row_count * triton.cdiv(class_count, arguments["chunk_size"])
    grid = (triton.cdiv(chunk_count, arguments["tile_size"]),)
    with torch.cuda.device_of(members):
        kernel[grid](
            members, reference, *pointers, member_count, row_count, *strides, *scalars, **arguments
        )


def _align_rows(logits: Tensor) -> Tensor:
    """Make all rows contiguous and a whole number of rows apart, so that loads are vectorized."""
    *strides, class_stride = logits.stride()
    is_aligned = class_stride == 1 and not any(stride % logits.shape[-1] for stride in strides)
    return logits if is_aligned else logits.contiguous()
