"""An evidential head for any encoder."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from uqcli.config.types import Evidence
from uqcli.errors import InputError
from uqcli.functional.dirichlet import Opinion

# exp(70) times two million classes still fits in float32.
_MAX_EXPONENT = 70


def _compute_bounded_exp(logits: Tensor) -> Tensor:
    """Shift whole rows, which unlike clipping preserves their probabilities and gradients."""
    excess = (logits.detach().amax(-1, keepdim=True) - _MAX_EXPONENT).clamp(min=0)
    return (logits - excess).exp()


ACTIVATIONS: dict[Evidence, Callable[[Tensor], Tensor]] = {
    "exp": _compute_bounded_exp,
    "softplus": nn.functional.softplus,
    "relu": nn.functional.relu,
}


class Prediction(NamedTuple):
    """The result of `EDLClassifier.predict`.

    Attributes
    ----------
    probabilities : Tensor of shape (..., classes)
        Mean of the Dirichlet distribution, ``alpha / S``.
    uncertainty : Tensor of shape (...)
        Vacuity, ``classes * prior / S``: an estimate of epistemic uncertainty in (0, 1].
    beliefs : Tensor of shape (..., classes)
        ``evidence / S``. An example's beliefs and uncertainty sum to 1.

    Examples
    --------
    >>> EDLClassifier(nn.Identity(), evidence="relu").predict(torch.tensor([[8.0, 0.0]])).beliefs
    tensor([[0.8000, 0.0000]])
    """

    probabilities: Tensor
    uncertainty: Tensor
    beliefs: Tensor


class EDLClassifier(nn.Module):
    """An evidential classifier: calling it returns evidence, and `predict` a `Prediction`.

    Parameters
    ----------
    encoder : torch.nn.Module
        Maps a batch of inputs to a tensor of shape (rows, ...).
    classes : int, optional
        Number of classes of a linear head on the encoder's flattened output. If None, there is no
        head, and the encoder returns logits of shape (..., classes).
    features : int, optional
        Size of the encoder's flattened output. If None, it is inferred in the first call.
    evidence : {"exp", "softplus", "relu"}, default="exp"
        Activation that maps logits to evidence.
    prior : float, default=1.0
        Dirichlet concentration of each class without evidence: ``alpha = evidence + prior``.
    bias : bool, default=True
        Whether the head has a bias.

    Examples
    --------
    >>> model = EDLClassifier(nn.Linear(4, 16), classes=3, features=16)
    >>> model(torch.randn(8, 4)).shape
    torch.Size([8, 3])
    """

    def __init__(
        self,
        encoder: nn.Module,
        classes: int | None = None,
        *,
        features: int | None = None,
        evidence: Evidence = "exp",
        prior: float = 1.0,
        bias: bool = True,
    ) -> None:
        super().__init__()
        if evidence not in ACTIVATIONS:
            raise ValueError(f"evidence must be one of {', '.join(ACTIVATIONS)}, got {evidence!r}")
        if not 0 < prior < torch.inf:
            raise ValueError(f"prior must be positive and finite, got {prior}")
        self.encoder, self.evidence, self.prior = encoder, evidence, prior
        self.head: nn.Module | None = None
        if classes is not None and features is None:
            self.head = nn.LazyLinear(classes, bias)
        elif classes is not None and features is not None:
            self.head = nn.Linear(features, classes, bias)

    def forward(self, *inputs: object, **named_inputs: object) -> Tensor:
        """Return evidence of shape (..., classes), in at least float32 under mixed precision."""
        logits = self.encoder(*inputs, **named_inputs)
        if self.head is not None:
            logits = self.head(logits.flatten(1))
        logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
        return ACTIVATIONS[self.evidence](logits)

    @torch.no_grad()
    def predict(self, *inputs: Any, **named_inputs: Any) -> Prediction:
        """Predict in eval mode and without gradients, and then restore each module's mode.

        Parameters
        ----------
        *inputs, **named_inputs
            Arguments of the encoder. NumPy arrays become tensors on the model's device.

        Returns
        -------
        Prediction
            Probabilities, uncertainty and beliefs.

        Raises
        ------
        InputError
            If an input or the evidence is NaN or infinite. Inputs after the first may hold
            ``-inf``, as additive attention masks do.

        Examples
        --------
        >>> model = EDLClassifier(nn.Identity(), evidence="relu")
        >>> model.predict(torch.tensor([[8.0, -3.0]])).uncertainty
        tensor([0.2000])
        """
        values = [*map(self._convert_array, (*inputs, *named_inputs.values()))]
        for index, value in enumerate(values):
            if isinstance(value, Tensor) and value.is_floating_point():
                value = value.clamp(min=0) if index else value
                _validate_finite(value, "The input", "Replace missing values, or drop the row.")
        named_values = dict(zip(named_inputs, values[len(inputs) :], strict=True))
        modes = {module: module.training for module in self.modules()}
        self.eval()
        try:
            evidence = self(*values[: len(inputs)], **named_values) / self.prior
        finally:
            for module, training in modes.items():
                module.training = training
        _validate_finite(evidence, "The evidence", "Check the weights, and the scale of the input.")
        opinion = Opinion(evidence)
        return Prediction(opinion.probabilities, opinion.vacuity, opinion.beliefs)

    def _convert_array(self, value: object) -> object:
        if not isinstance(value, np.ndarray):
            return value
        tensor = torch.from_numpy(np.array(value, value.dtype.newbyteorder("=")))
        parameter = next(self.parameters(), tensor)
        dtype = parameter.dtype if tensor.is_floating_point() else None
        return tensor.to(parameter.device, dtype)


def _validate_finite(values: Tensor, name: str, fix: str) -> None:
    # A finite sum is the fastest proof. It can also overflow, so the values then decide.
    if not values.sum().isfinite() and not (is_finite := values.isfinite()).all():
        value, row_index = values[~is_finite][0], torch.atleast_1d(~is_finite).nonzero()[0, 0]
        raise InputError(f"{name} must be finite, got {value} in row {row_index}.", fix)
