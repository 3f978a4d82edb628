"""BI and the divergence as torch operators, which `torch.compile` keeps in its graph.

`members` has shape (members, *row axes, classes). `reference` has shape (*row axes, classes), with
a single member, or is None for the mean of the members. The log-sum-exps of the forward kernel let
the backward kernel read the logits once, so no softmax is stored.
"""

from collections.abc import Sequence
from typing import Any, cast

import torch
from torch import Tensor

from uqcli.engine.divergences import compute_mean_divergences
from uqcli.functional.gradients import compute_gradients
from uqcli.kernels.availability import are_kernels_available
lazy from uqcli.kernels import launch

_FORWARD, _BACKWARD = "uqcli::mean_divergence", "uqcli::mean_divergence_backward"

# `torch.library.custom_op` would import the compiler at the first call, which takes a second.
torch.library.define(
    _FORWARD, "(Tensor members, Tensor? reference, bool with_lses) -> (Tensor, Tensor)"
)
torch.library.define(
    _BACKWARD,
    "(Tensor members, Tensor? reference, Tensor scores, Tensor lses, Tensor score_gradients, "
    "bool[] is_required) -> Tensor[]",
)


def score_tensors(members: Tensor, reference: Tensor | None) -> Tensor:
    """Return the differentiable mean of D(reference, member), of shape (*row axes)."""
    requires_grad = members.requires_grad or (reference is not None and reference.requires_grad)
    if not (requires_grad and torch.is_grad_enabled()):
        return cast(Tensor, torch.ops.uqcli.mean_divergence(members, reference, False)[0])
    return cast(Tensor, _MeanDivergence.apply(members, reference)[0])


class _MeanDivergence(torch.autograd.Function):
    """Unlike `torch.library.register_autograd`, this also works under `torch.func.grad`."""

    @staticmethod
    def forward(members: Tensor, reference: Tensor | None) -> Any:
        return torch.ops.uqcli.mean_divergence(members, reference, True)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
        ctx.mark_non_differentiable(output[1])
        # A copy, since the caller may scale or mask the scores in place.
        ctx.save_for_backward(*inputs, output[0].detach().clone(), output[1])

    @staticmethod
    def backward(ctx: Any, *output_gradients: Tensor) -> tuple[Tensor | None, ...]:
        members, reference, scores, lses = ctx.saved_tensors
        if torch.is_grad_enabled():
            # Only the array formulas can be differentiated again.
            return compute_gradients(members, reference, scores, output_gradients[0])
        is_required = [*ctx.needs_input_grad]
        gradients = torch.ops.uqcli.mean_divergence_backward(
            members, reference, scores, lses, output_gradients[0], is_required
        )
        return gradients[0] if is_required[0] else None, gradients[-1] if is_required[1] else None


@torch.library.register_fake(_FORWARD)
def _allocate_scores(
    members: Tensor, reference: Tensor | None, with_lses: bool
) -> tuple[Tensor, Tensor]:
    is_double = any(z is not None and z.dtype == torch.float64 for z in (members, reference))
    dtype = torch.float64 if is_double else torch.float32
    scores = members.new_empty(members.shape[1:-1], dtype=dtype)
    lse_shape = (members.shape[0] + 1, scores.numel() if with_lses else 0)
    return scores, members.new_empty(lse_shape, dtype=torch.float64)


@torch.library.impl(_FORWARD, "default")
def _compute_scores(
    members: Tensor, reference: Tensor | None, with_lses: bool
) -> tuple[Tensor, Tensor]:
    scores, lses = _allocate_scores(members, reference, with_lses)
    if not (scores.numel() and are_kernels_available(members, reference, with_lses=with_lses)):
        return scores.copy_(compute_mean_divergences(members, reference)), lses
    values, saved = launch.compute_scores(*_flatten_rows(members, reference), with_lses=with_lses)
    # An operator's result may not be a view.
    return scores.copy_(values.view(scores.shape)), lses if saved is None else saved


@torch.library.register_fake(_BACKWARD)
def _allocate_gradients(members: Tensor, reference: Tensor | None, *arguments: Any) -> list[Tensor]:
    inputs = zip((members, reference), arguments[-1], strict=True)
    return [z.new_empty(z.shape) for z, is_required in inputs if is_required and z is not None]


@torch.library.impl(_BACKWARD, "default")
def _compute_gradients(
    members: Tensor,
    reference: Tensor | None,
    scores: Tensor,
    lses: Tensor,
    score_gradients: Tensor,
    is_required: Sequence[bool],
) -> list[Tensor]:
    gradients: Sequence[Tensor | None]
    if scores.numel() and are_kernels_available(members, reference, with_lses=True):
        inputs = *_flatten_rows(members, reference), scores.flatten(), lses
        gradients = launch.compute_gradients(*inputs, score_gradients.flatten(), is_required)
    else:
        gradients = compute_gradients(members, reference, scores, score_gradients)
    results = zip(gradients, (members.shape, members.shape[1:]), is_required, strict=True)
    return [cast(Tensor, gradient).view(shape) for gradient, shape, keep in results if keep]


def _flatten_rows(members: Tensor, reference: Tensor | None) -> tuple[Tensor, Tensor | None]:
    shape = (-1, members.shape[-1])
    flat_reference = None if reference is None else reference.reshape(shape)
    return members.reshape(len(members), *shape), flat_reference
