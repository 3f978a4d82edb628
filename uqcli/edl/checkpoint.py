"""Loading evidential models from the checkpoints of `uq edl-train`."""

import os
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from uqcli.edl.classifier import EDLClassifier, Prediction
from uqcli.errors import InputError
from uqcli.io.dtypes import get_dtype_name
from uqcli.models.checkpoint import ModelSpec, open_checkpoint
from uqcli.models.encoders import Encoder, parse_encoder
from uqcli.models.precision import get_input_dtype

SPEC_ATTRIBUTE = "uq_spec"
"""The attribute of a trained model that holds its `ModelSpec`."""


class CheckpointClassifier(EDLClassifier):
    """A trained model, which converts and validates its input as the command line does."""

    def __init__(self, network: nn.Module, spec: ModelSpec) -> None:
        super().__init__(network, evidence=spec.head["evidence"], prior=spec.head["prior"])
        self.preprocessing = spec.preprocessing

    def forward(self, x: Tensor) -> Tensor:  # type: ignore[override]
        """Return evidence. Only the shape and dtype are inspected, which needs no device sync."""
        shape = self.preprocessing.shape
        if not isinstance(x, Tensor) or x.shape[1:] != shape:
            raise InputError(
                f"The model takes inputs of shape (rows, {', '.join(map(str, shape))}), got "
                f"{tuple(x.shape) if isinstance(x, Tensor) else type(x).__name__}.",
                "Pass a tensor of that shape. Images are channels-first.",
            )
        inputs = x.to(get_input_dtype(self))
        return super().forward(inputs / 255 if x.ndim == 4 and x.dtype == torch.uint8 else inputs)

    def predict(self, x: Tensor | np.ndarray) -> Prediction:
        """Predict as `EDLClassifier.predict` does, and also validate the range of pixels."""
        prediction = super().predict(x)
        if x.ndim == 4 and len(x):
            is_uint8 = get_dtype_name(x.dtype) == "uint8"
            peak = 1.0 if is_uint8 else max(x.max().item(), -x.min().item())
            self.preprocessing.validate_peak(peak, is_uint8, "The model", "the input")
        return prediction


def attach_spec(network: nn.Module, spec: ModelSpec) -> nn.Module:
    """Return a trained network as callers receive it: with its spec and any evidence activation."""
    model = CheckpointClassifier(network, spec) if spec.is_evidential else network
    # Without the caller's module or factory, which would be copied and pickled with the model.
    setattr(model, SPEC_ATTRIBUTE, spec._replace(encoder=spec.encoder._replace(source=None)))
    return model


def load_checkpoint(
    path: str | os.PathLike[str], encoder: Encoder | None = None, **arguments: Any
) -> tuple[EDLClassifier, list[str]]:
    """Load an evidential model that `uq edl-train` or `uqcli.train_evidential_model` saved.

    Parameters
    ----------
    path : str or path-like
        Checkpoint file.
    encoder : str, torch.nn.Module or callable, optional
        Required if the model was trained with a custom encoder, because a checkpoint never selects
        code to run: ``"module:factory"``, ``"file.py:factory"``, a factory, or a module, which is
        copied.
    **arguments
        Keyword arguments of the factory. They default to the stored ones if those are all numbers.

    Returns
    -------
    model : EDLClassifier
        The model, on the CPU and in eval mode. It takes a batch of shape (rows, features) or
        (rows, channels, height, width), as `uqcli.load_dataset` returns it, divides uint8 pixels
        by 255, and standardizes the result. Any other shape raises `InputError`.
    class_names : list of str
        The class of each output.

    Raises
    ------
    InputError
        If the file is not an evidential checkpoint, or `encoder` is missing or does not fit it.

    Examples
    --------
    >>> import tempfile, uqcli
    >>> with tempfile.TemporaryDirectory() as directory:
    ...     path = f"{directory}/digits.safetensors"
    ...     _ = uqcli.train_evidential_model("digits", path, epochs=1)
    ...     model, class_names = load_checkpoint(path)
    >>> x, _ = uqcli.load_dataset("digits", limit=5)
    >>> model.predict(x).probabilities.shape
    torch.Size([5, 10])
    """
    encoder_spec = None if encoder is None else parse_encoder(encoder, arguments)
    # Building the network draws initial weights from the caller's generator.
    with torch.random.fork_rng(devices=[]):
        network, spec = open_checkpoint(os.fspath(path), encoder_spec)
    if not isinstance(model := attach_spec(network, spec), EDLClassifier):
        raise InputError(f"{path} is a softmax model.", "Pass a checkpoint of uq edl-train.")
    return model.eval(), list(spec.class_names)
