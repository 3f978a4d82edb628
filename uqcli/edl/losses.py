"""The evidential losses, per example.

Each takes evidence of shape (..., classes), and labels as integers of shape (...) or one-hot.
With alpha = evidence + 1, S is the sum of alpha and p = alpha / S. All are computed in float64,
in forms without catastrophic cancellation, and returned in at least float32.
"""

import math
from collections.abc import Callable
from functools import wraps
from typing import cast

import torch
from torch import Tensor

# Above this, the asymptotic series of digamma and log-gamma are accurate to nine digits.
_MIN_ASYMPTOTIC_ARGUMENT = 1e4
# Below this total of wrong-class evidence, so is the Taylor series of the KL divergence.
_MAX_TAYLOR_ARGUMENT = 1e-3
_EPSILON = 1e-300


def _wrap_formula[Formula: Callable[..., Tensor]](formula: Formula) -> Formula:
    """Call `formula` with float64 evidence, and with its labels as a mask of the same shape."""

    @wraps(formula)
    def compute_loss(evidence: Tensor, labels: Tensor, *args: float, **kwargs: float) -> Tensor:
        value = formula(evidence.double(), _build_label_mask(evidence, labels), *args, **kwargs)
        return value.to(torch.promote_types(evidence.dtype, torch.float32))

    return cast(Formula, compute_loss)


@_wrap_formula
def type2_loss(evidence: Tensor, labels: Tensor) -> Tensor:
    """Compute the type-II maximum likelihood loss.

    It is ``ln S - ln alpha[label]``, where ``alpha = evidence + 1`` and ``S = sum(alpha)``
    (Sensoy, Kaplan and Kandemir, 2018, equation 3).

    Parameters
    ----------
    evidence : Tensor of shape (..., classes)
        Non-negative evidence.
    labels : Tensor of shape (...) or (..., classes)
        Integer class indices, or one-hot labels.

    Returns
    -------
    Tensor of shape (...)
        The loss of each example, in at least float32.

    Examples
    --------
    >>> type2_loss(torch.tensor([[8.0, 0.0]]), torch.tensor([0]))
    tensor([0.1054])
    """
    target, others = _split_target(evidence + 1, labels)
    return torch.log1p(others / target)


@_wrap_formula
def cross_entropy_risk(evidence: Tensor, labels: Tensor) -> Tensor:
    """Compute the expected cross-entropy under the Dirichlet distribution.

    It is ``digamma(S) - digamma(alpha[label])``, where ``alpha = evidence + 1`` and
    ``S = sum(alpha)`` (Sensoy, Kaplan and Kandemir, 2018, equation 4).

    Parameters
    ----------
    evidence : Tensor of shape (..., classes)
        Non-negative evidence.
    labels : Tensor of shape (...) or (..., classes)
        Integer class indices, or one-hot labels.

    Returns
    -------
    Tensor of shape (...)
        The loss of each example, in at least float32.

    Examples
    --------
    >>> cross_entropy_risk(torch.tensor([[8.0, 0.0]]), torch.tensor([0]))
    tensor([0.1111])
    """
    target, others = _split_target(evidence + 1, labels)
    strength = target + others
    series = torch.log1p(others / target) + others / strength / (2 * target)
    return series.where(target >= _MIN_ASYMPTOTIC_ARGUMENT, strength.digamma() - target.digamma())


@_wrap_formula
def squared_risk(evidence: Tensor, labels: Tensor) -> Tensor:
    """Compute the expected squared error under the Dirichlet distribution.

    It is ``sum((y - p)**2 + p * (1 - p) / (S + 1))``, where ``y`` is the one-hot label,
    ``S = sum(evidence + 1)`` and ``p = (evidence + 1) / S`` (Sensoy, Kaplan and Kandemir, 2018,
    equation 5).

    Parameters
    ----------
    evidence : Tensor of shape (..., classes)
        Non-negative evidence.
    labels : Tensor of shape (...) or (..., classes)
        Integer class indices, or one-hot labels.

    Returns
    -------
    Tensor of shape (...)
        The loss of each example, in at least float32.

    Examples
    --------
    >>> squared_risk(torch.tensor([[8.0, 0.0]]), torch.tensor([0]))
    tensor([0.0364])
    """
    alpha = evidence + 1
    p, complement = _compute_mean_and_complement(alpha)
    variance = (p * complement).sum(-1) / (alpha.sum(-1) + 1)
    return torch.where(labels, complement, p).square().sum(-1) + variance


@_wrap_formula
def re_edl_loss(evidence: Tensor, labels: Tensor, prior: float = 0.1) -> Tensor:
    """Compute the Re-EDL loss of Chen, Gao and Xu.

    It is ``sum((y - p)**2)``, where ``y`` is the one-hot label and ``p`` is ``evidence + prior``,
    normalized to sum to 1.

    Parameters
    ----------
    evidence : Tensor of shape (..., classes)
        Non-negative evidence.
    labels : Tensor of shape (...) or (..., classes)
        Integer class indices, or one-hot labels.
    prior : float, default=0.1
        Dirichlet concentration of each class without evidence. Use the model's ``prior``.

    Returns
    -------
    Tensor of shape (...)
        The loss of each example, in at least float32.

    Examples
    --------
    >>> re_edl_loss(torch.tensor([[0.8, 0.0]]), torch.tensor([0]))
    tensor([0.0200])
    """
    p, complement = _compute_mean_and_complement(evidence + prior)
    return torch.where(labels, complement, p).square().sum(-1)


@_wrap_formula
def belief_loss(evidence: Tensor, labels: Tensor) -> Tensor:
    """Compute the negative log belief of the true class.

    It is ``ln S - ln evidence[label]``, where ``S = sum(evidence + 1)``. With exponential evidence,
    its gradient does not vanish where the true class has no evidence, unlike the other losses.

    Parameters
    ----------
    evidence : Tensor of shape (..., classes)
        Non-negative evidence.
    labels : Tensor of shape (...) or (..., classes)
        Integer class indices, or one-hot labels.

    Returns
    -------
    Tensor of shape (...)
        The loss of each example, in at least float32.

    Examples
    --------
    >>> belief_loss(torch.tensor([[8.0, 0.0]]), torch.tensor([0]))
    tensor([0.2231])
    """
    target, others = _split_target(evidence, labels)
    return torch.log1p((others + evidence.shape[-1]) / (target + _EPSILON))


@_wrap_formula
def kl_regulariser(evidence: Tensor, labels: Tensor) -> Tensor:
    """Compute the KL penalty on evidence for the wrong classes.

    It is ``KL(Dir(y + (1 - y) * alpha) || Dir(1))``, where ``y`` is the one-hot label and
    ``alpha = evidence + 1``.

    Parameters
    ----------
    evidence : Tensor of shape (..., classes)
        Non-negative evidence.
    labels : Tensor of shape (...) or (..., classes)
        Integer class indices, or one-hot labels.

    Returns
    -------
    Tensor of shape (...)
        The loss of each example, in at least float32.

    Examples
    --------
    >>> kl_regulariser(torch.tensor([[8.0, 0.0], [8.0, 1.0]]), torch.tensor([0, 0]))
    tensor([0.0000, 0.1931])
    """
    class_count, misleading = evidence.shape[-1], evidence.masked_fill(labels, 0)
    total = misleading.sum(-1)
    strength = total + class_count
    closed_form = (
        _compute_gamma_entropy(strength)
        - _compute_gamma_entropy(misleading + 1).sum(-1)
        + (class_count - 1) * strength.digamma()
        - math.lgamma(class_count)
    )
    series = _compute_kl_series(misleading, 1).sum(-1) - _compute_kl_series(total, class_count)
    return torch.where(total < _MAX_TAYLOR_ARGUMENT, series, closed_form)


def annealed_weight(epoch: float, anneal_epochs: float, weight: float = 1.0) -> float:
    """Return the weight of the KL penalty under linear annealing.

    It is ``weight * min(1, epoch / anneal_epochs)``.

    Parameters
    ----------
    epoch : float
        Zero-based epoch, which may be fractional.
    anneal_epochs : float
        Epoch at which the full weight is reached. 0 disables annealing.
    weight : float, default=1.0
        Final weight.

    Returns
    -------
    float
        The weight for `epoch`.

    Examples
    --------
    >>> annealed_weight(epoch=2, anneal_epochs=10)
    0.2
    """
    return weight * min(1.0, epoch / anneal_epochs) if anneal_epochs else weight


def outlier_loss(evidence: Tensor) -> Tensor:
    """Compute the loss of out-of-distribution examples, which belong to no class.

    It is ``-ln vacuity``, where the vacuity is ``classes / sum(evidence + 1)``.

    Parameters
    ----------
    evidence : Tensor of shape (..., classes)
        Non-negative evidence.

    Returns
    -------
    Tensor of shape (...)
        The loss of each example, in at least float32.

    Examples
    --------
    >>> outlier_loss(torch.tensor([[6.0, 0.0]]))
    tensor([1.3863])
    """
    value = torch.log1p(evidence.double().mean(-1))
    return value.to(torch.promote_types(evidence.dtype, torch.float32))


def _build_label_mask(evidence: Tensor, labels: Tensor) -> Tensor:
    """Dispatch on shape, so that integer labels never broadcast against the class axis."""
    if labels.shape == evidence.shape:
        mask = labels == 1
        if (labels != mask).any() or (mask.sum(-1) != 1).any():
            raise ValueError("labels with the shape of the evidence must be one-hot")
        return mask
    if labels.shape != evidence.shape[:-1] or labels.is_floating_point():
        raise ValueError(
            f"for evidence of shape {tuple(evidence.shape)}, labels must be one-hot or integers of "
            f"shape {tuple(evidence.shape[:-1])}, not {labels.dtype} of shape {tuple(labels.shape)}"
        )
    return torch.nn.functional.one_hot(labels.long(), evidence.shape[-1]).bool()


def _split_target(values: Tensor, mask: Tensor) -> tuple[Tensor, Tensor]:
    return values.where(mask, 0).sum(-1), values.masked_fill(mask, 0).sum(-1)


def _compute_mean_and_complement(alpha: Tensor) -> tuple[Tensor, Tensor]:
    """Return p and 1 - p, with the top class separate so that its gradient does not saturate."""
    peak, peak_index = alpha.max(-1, keepdim=True)
    ratios = (alpha / peak).scatter(-1, peak_index, 0.0)
    tail = ratios.sum(-1, keepdim=True)
    p = ratios.scatter(-1, peak_index, 1.0) / (1 + tail)
    return p, (1 - p).scatter(-1, peak_index, tail / (1 + tail))


def _compute_gamma_entropy(shape: Tensor) -> Tensor:
    """Return the entropy of Gamma(shape, 1), without its canceling shape * ln(shape) terms."""
    clamped, inverse = shape.clamp(max=_MIN_ASYMPTOTIC_ARGUMENT), 1 / shape
    series = shape.log() / 2 + math.log(2 * math.pi * math.e) / 2 - inverse * (4 + inverse) / 12
    closed_form = clamped + clamped.lgamma() + (1 - clamped) * clamped.digamma()
    return torch.where(shape < _MIN_ASYMPTOTIC_ARGUMENT, closed_form, series)


def _compute_kl_series(x: Tensor, start: int) -> Tensor:
    """Return the integral of t trigamma(start + t) from 0 to a small x."""
    orders = torch.tensor([2.0, 3.0, 4.0], dtype=torch.float64)
    second, third, fourth = (torch.special.zeta(orders, start) * (orders - 1) / orders).tolist()
    x = x.clamp(max=_MAX_TAYLOR_ARGUMENT)
    return x.square().mul(second - x * (third - x * fourth))
