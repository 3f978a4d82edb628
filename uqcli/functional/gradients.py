"""Closed-form gradients, which make the scores differentiable in torch.

The forward formulas select a method per row and work in place, so autograd cannot trace them. The
gradients are plain torch operations and support higher-order derivatives. All logits have the
shape (members, *row_axes, classes).
"""

from typing import Any

from torch import Tensor

# Gradients are computed in float64, in chunks that fit a CPU cache or a fraction of GPU memory.
_CPU_CHUNK_SIZE, _GPU_CHUNK_SIZE = 1 << 18, 1 << 24


def _compute_bi_gradient(z: Tensor) -> tuple[Tensor]:
    """Return d BI / d z = (softmax z - softmax mean z) / member count."""
    p = z.mean(dim=0).softmax(-1)
    return (_enforce_zero_sum(z.softmax(-1) - p, p) / len(z),)


def _compute_divergence_gradient(a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    """Return dD/da = p (ln p - ln q - D) and dD/db = q - p, for p = softmax a, q = softmax b."""
    p = a.softmax(-1)
    # b - a differs from ln q - ln p by a constant, which centering under p removes.
    d = (b - a).nan_to_num(nan=0.0, posinf=0.0)
    gradient_a = p * ((p * d).sum(-1, keepdim=True) - d)
    return _enforce_zero_sum(gradient_a, p), _enforce_zero_sum(b.softmax(-1) - p, p)


def compute_gradients(
    members: Tensor, reference: Tensor | None, scores: Tensor, score_gradients: Tensor
) -> tuple[Tensor, Tensor | None]:
    """Return the gradients of `members` and of `reference`, which is None for BI."""
    logits = [members] if reference is None else [reference[None], members]
    compute_gradient: Any = (
        _compute_bi_gradient if reference is None else _compute_divergence_gradient
    )
    weights, is_infinite = score_gradients.reshape(-1, 1), scores.isinf().reshape(-1, 1)
    blocks = [z.reshape(len(z), len(weights), z.shape[-1]) for z in logits]
    chunk_size = _CPU_CHUNK_SIZE if weights.is_cpu else _GPU_CHUNK_SIZE
    step = max(1, chunk_size // (len(members) * members.shape[-1]))
    # Reading the flags would make the host wait for a GPU.
    if not weights.is_cpu or is_infinite.any():
        # The gradient of an infinite score is NaN; uniform logits make it 0.
        blocks = [z.masked_fill(is_infinite, 0) for z in blocks]
    results = [weights.new_empty(z.shape, dtype=z.dtype) for z in blocks]
    for start in range(0, len(weights), step):
        rows = slice(start, start + step)
        gradients = compute_gradient(*(z[:, rows].double() for z in blocks))
        for result, gradient in zip(results, gradients, strict=True):
            result[:, rows] = weights[rows] * gradient
    reference_gradient = None if reference is None else results[0].reshape(reference.shape)
    return results[-1].reshape(members.shape), reference_gradient


def _enforce_zero_sum(gradient: Tensor, p: Tensor) -> Tensor:
    """Replace the entry where p > 0.5, which may have canceled, by minus the sum of the others."""
    saturation_mask = (p > 0.5).to(p.dtype)
    others = gradient * (1 - saturation_mask)
    return others.addcmul(saturation_mask, others.sum(-1, keepdim=True), value=-1)
