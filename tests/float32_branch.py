"""A kernel that runs only the float32 branch, and reports the rows that it accepts."""

import torch
import triton
import triton.language as tl
from executors import KERNEL_DEVICE

from uqcli.kernels.forward import _score_in_float32
from uqcli.kernels.tiles import locate_tile


@triton.jit(do_not_specialize=["member_count", "row_count"])
def _store_scores(
    members,
    reference,
    scores,
    flags,
    member_count,
    row_count,
    class_count: tl.constexpr,
    chunk_size: tl.constexpr,
    is_mean: tl.constexpr,
):
    _, rows, classes = locate_tile(row_count, class_count, chunk_size, 128)
    pointers = members + rows * class_count, reference + rows * class_count
    inputs = member_count, row_count * class_count, classes, rows, row_count
    score, is_exact = _score_in_float32(*pointers, *inputs, None, None, class_count, is_mean)
    tl.store(scores + rows, score)
    tl.store(flags + rows, is_exact)


def compute_scores(members, reference, is_mean):
    """Return the scores and flags of at most 128 rows, each of which is a single chunk."""
    member_count, row_count, class_count = members.shape
    inputs = members.to(KERNEL_DEVICE), reference.to(KERNEL_DEVICE)
    scores, flags = torch.empty(2, row_count, device=KERNEL_DEVICE)
    sizes = member_count, row_count, class_count, triton.next_power_of_2(class_count)
    _store_scores[1,](*inputs, scores, flags, *sizes, is_mean, enable_fp_fusion=True)
    return scores.cpu().numpy(), flags.bool().cpu().numpy()
