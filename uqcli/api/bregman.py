"""Bregman Information and divergence, on NumPy arrays and torch tensors."""

from typing import Any, overload

import numpy as np
lazy from numpy.typing import ArrayLike, NDArray
lazy from torch import Tensor

from uqcli.api.arguments import convert_logits
from uqcli.engine.divergences import compute_mean_divergences
from uqcli.functional.arrays import Array, get_namespace, is_tensor


@overload
def bregman_information(z: Tensor, axis: int = 0, class_axis: int = -1) -> Tensor: ...
@overload
def bregman_information(z: ArrayLike, axis: int = 0, class_axis: int = -1) -> NDArray[Any]: ...
def bregman_information(z: Array, axis: int = 0, class_axis: int = -1) -> Array:
    """Compute the Bregman Information of an ensemble, in nats: mean LSE(z) - LSE(mean z).

    This is the variance term in the bias-variance decomposition of the negative log-likelihood
    (Gruber and Buettner, AISTATS 2023). It is never negative, and 0 for identical members.

    Parameters
    ----------
    z : array or tensor of shape (members, ..., classes), or a list with one per member
        Logits or log-probabilities. -inf masks a class.
    axis : int, default=0
        The axis of the members.
    class_axis : int, default=-1
        The axis of the classes.

    Returns
    -------
    ndarray or Tensor of shape (...)
        A tensor is differentiable, and on the device of `z`. The dtype is float64 for float64
        input, and otherwise float32. A row that holds NaN or +inf, or masks every class, is NaN.

    Examples
    --------
    >>> z = np.array([[[2.0, 0.0], [1.0, 0.0]], [[0.0, 2.0], [1.0, 0.0]]])
    >>> bregman_information(z).round(4)
    array([0.4338, 0.    ])
    """
    z = convert_logits(z)
    for name, value in (("axis", axis), ("class_axis", class_axis)):
        if not -z.ndim <= value < z.ndim:
            raise np.exceptions.AxisError(value, z.ndim, name)
    axes = axis % z.ndim, class_axis % z.ndim
    if axes[0] == axes[1]:
        raise ValueError(f"axis and class_axis are both axis {axes[0]} of shape {tuple(z.shape)}")
    z = get_namespace(z).moveaxis(z, axes, (0, -1))
    if not len(z):
        raise ValueError("the logits have no members")
    return _score_logits(z, None)


@overload
def bregman_divergence(a: Tensor, b: Tensor | ArrayLike) -> Tensor: ...
@overload
def bregman_divergence(a: ArrayLike, b: Tensor) -> Tensor: ...
@overload
def bregman_divergence(a: ArrayLike, b: ArrayLike) -> NDArray[Any]: ...
def bregman_divergence(a: Array, b: Array) -> Array:
    """Compute the Bregman divergence between logits, in nats: KL(softmax a || softmax b).

    It is never negative, 0 for identical logits, and infinite where `b` masks a class that `a`
    does not.

    Parameters
    ----------
    a, b : array or tensor of shape (..., classes)
        Logits or log-probabilities. -inf masks a class. The leading axes broadcast.

    Returns
    -------
    ndarray or Tensor of shape (...)
        With the device, dtype and NaN rows of `bregman_information`.

    Examples
    --------
    >>> bregman_divergence([[2.0, 0.0], [0.0, 0.0]], [0.0, 0.0]).round(4)
    array([0.3278, 0.    ])
    """
    a, b = convert_logits(a), convert_logits(b)
    if not a.ndim or a.shape[-1:] != b.shape[-1:]:
        raise ValueError(
            f"shapes {tuple(a.shape)} and {tuple(b.shape)} must end in the same number of classes"
        )
    if is_tensor(a) or is_tensor(b):
        a, b = _convert_to_tensor(a, b), _convert_to_tensor(b, a)
        if a.device != b.device:
            raise ValueError(f"a is on {a.device} and b on {b.device}: move them to one device")
    xp = get_namespace(a)
    shape = xp.broadcast_shapes(a.shape, b.shape)
    return _score_logits(xp.broadcast_to(b, shape)[None], xp.broadcast_to(a, shape))


def _score_logits(members: Array, reference: Array | None) -> Array:
    if not members.shape[-1]:
        raise ValueError("the logits have no classes")
    if is_tensor(members):
        # `torch.compile` cannot trace the first use of a lazy import.
        from uqcli.api.operators import score_tensors

        return score_tensors(members, reference)
    return compute_mean_divergences(members, reference)[()]


def _convert_to_tensor(values: Array, other: Array) -> Array:
    """Return `values` as a tensor. An array goes to the device of `other`."""
    return (
        values
        if is_tensor(values)
        else get_namespace(other).tensor(values.copy(), device=other.device)
    )
