"""Whether the kernels can score some logits. Each variant is tested when it is first needed."""

import logging
from functools import cache

import torch
from torch import Tensor

from uqcli.functional.bregman import compute_mean_divergence
from uqcli.functional.comparison import Comparison
from uqcli.functional.gradients import compute_gradients
lazy from uqcli.kernels import launch

DEVICE_TYPE = "cuda"
_DTYPES = (torch.float32, torch.float16, torch.bfloat16)
# Near-identical members, ordinary ones, and ones that need the float64 branch.
_NOISE_SCALES = (1e-2, 1.0, 50.0)
_TOLERANCE = 1e-4
_logger = logging.getLogger(__name__)


def are_kernels_available(members: Tensor, reference: Tensor | None, *, with_lses: bool) -> bool:
    """Return whether `launch` can score these logits and, if `with_lses`, differentiate them."""
    dtypes = (members.dtype, *(() if reference is None else (reference.dtype,)))
    if members.device.type != DEVICE_TYPE or not all(dtype in _DTYPES for dtype in dtypes):
        return False
    return _verify_kernels(members.device, dtypes, members.shape[-1], with_lses)


@cache
def _verify_kernels(
    device: torch.device, dtypes: tuple[torch.dtype, ...], class_count: int, with_lses: bool
) -> bool:
    generator = torch.Generator().manual_seed(0)
    noise = torch.randn(3, len(_NOISE_SCALES), class_count, generator=generator, device="cpu")
    logits = (3 * noise[0] + noise[1:] * noise.new_tensor(_NOISE_SCALES)[:, None]).to(device)
    members = (logits if len(dtypes) == 1 else logits[1:]).to(dtypes[0]).clone()
    reference = None if len(dtypes) == 1 else logits[0].to(dtypes[1])
    try:
        _compare_with_formulas(members, reference, with_lses)
    except torch.OutOfMemoryError:
        raise
    except Exception as error:
        # Triton may be missing, lack a C compiler, or not support this GPU.
        _logger.info("The Triton kernels are unavailable, so the array formulas run: %s", error)
        return False
    return True


def _compare_with_formulas(members: Tensor, reference: Tensor | None, with_lses: bool) -> None:
    scores, lses = launch.compute_scores(members, reference, with_lses=with_lses)
    exact_reference = None if reference is None else reference.double()
    expected = compute_mean_divergence(Comparison(members.double(), exact_reference, "float64"))
    if not torch.allclose(scores.double(), expected, rtol=_TOLERANCE, atol=1e-30):
        raise ArithmeticError(f"the scores are {scores.tolist()}, not {expected.tolist()}")
    if lses is None:
        return
    weights = torch.ones_like(scores)
    actual_gradients = launch.compute_gradients(
        members, reference, scores, lses, weights, [True] * 2
    )
    expected_gradients = compute_gradients(members, reference, scores, weights)
    for actual, gradient in zip(actual_gradients, expected_gradients, strict=True):
        if actual is not None and gradient is not None:
            limits = torch.finfo(gradient.dtype)
            bound = (_TOLERANCE + 2 * limits.eps) * gradient.abs().amax(dim=-1, keepdim=True)
            if not ((actual - gradient).abs() <= bound + max(limits.tiny, 1e-30)).all():
                raise ArithmeticError("the gradients differ from those of the formulas")
