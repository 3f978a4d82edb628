"""The checkpoint format: weights, and the specification that rebuilds their network."""

from collections import OrderedDict
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from uqcli.datasets.dataset import Dataset
from uqcli.errors import InputError
from uqcli.io.metadata import CHECKPOINT_KEY
from uqcli.io.tensors.stored import wrap_read_errors
from uqcli.models.encoders import EncoderSpec, wrap_user_errors
from uqcli.models.preprocessing import (
    Preprocessing,
    Standardize,
    convert_to_input_tensor,
    fit_preprocessing,
)
from uqcli.models.state_dicts import load_weights, match_weights
from uqcli.models.storage import FileFormat, load_tensors

CHECKPOINT = FileFormat(
    CHECKPOINT_KEY, 1, "a checkpoint of uq", "Pass a file from uq edl-train or uq ensemble-train."
)
_RECORD_KEYS = ("recipe", "dataset", "rows", "training_rows", "preprocessing")


class ModelSpec(NamedTuple):
    """Everything that defines a network, except its weights."""

    encoder: EncoderSpec
    head: Mapping[str, Any]
    """The last layer's `features` and `bias`, and `evidence` and `prior` if it is evidential."""
    preprocessing: Preprocessing
    class_names: Sequence[str]
    training_record: Mapping[str, Any] = frozendict()
    """The stored description of the training run, as `find_training_rows` takes it."""

    @property
    def is_evidential(self) -> bool:
        return "evidence" in self.head

    def build_network(self, encoder: nn.Module) -> nn.Module:
        """Wrap `encoder` in the layers that map unstandardized input to one logit per class."""
        # It is faster for convolutions, but would break a user's encoder that calls `view`.
        channels_last = self.encoder.is_built_in and len(self.preprocessing.shape) == 3
        layers = OrderedDict(
            standardize=Standardize(self.preprocessing, channels_last=channels_last),
            encoder=encoder,
            flatten=nn.Flatten(),
            head=nn.Linear(self.head["features"], len(self.class_names), self.head["bias"]),
        )
        network = nn.Sequential(layers)
        if channels_last:
            network.to(memory_format=torch.channels_last)
        return network


def create_network(
    encoder: EncoderSpec, head: Mapping[str, Any], dataset: Dataset, *, standardize: bool
) -> tuple[nn.Module, ModelSpec]:
    """Return an untrained network, with a head sized for the encoder's output on `dataset`."""
    module = encoder.build_module(dataset.row_shape)
    context = f"The encoder {encoder.name} cannot take inputs of shape {dataset.row_shape}"
    with wrap_user_errors(context), torch.no_grad():
        features = module.eval()(convert_to_input_tensor(dataset.x[:2], "cpu"))
        if not isinstance(features, Tensor) or features.ndim < 2 or len(features) != 2:
            raise TypeError("it must return one tensor, with a row of features per input")
    preprocessing = fit_preprocessing(dataset, standardize=standardize)
    head = {"features": features[0].numel(), **head}
    spec = ModelSpec(encoder, head, preprocessing, dataset.class_names)
    return spec.build_network(module), spec


def save_checkpoint(
    path: str, network: nn.Module, spec: ModelSpec, record: Mapping[str, Any]
) -> None:
    """Save `network` atomically, with the `record` of its training run."""
    description = {
        "architecture": {"encoder": spec.encoder.to_dict(), "head": spec.head},
        "preprocessing": spec.preprocessing.to_dict(),
        "class_names": spec.class_names,
        **record,
    }
    CHECKPOINT.save(path, description, network.state_dict())


def open_checkpoint(path: str, encoder: EncoderSpec | None) -> tuple[nn.Module, ModelSpec]:
    """Load the network in eval mode. No code runs but that of the `encoder` argument."""
    description = CHECKPOINT.read_description(path)
    with wrap_read_errors(path):
        architecture = description["architecture"]
        stored = EncoderSpec(architecture["encoder"]["name"], architecture["encoder"]["arguments"])
        encoder = _resolve_encoder(stored, encoder, path)
        spec = ModelSpec(
            encoder,
            architecture["head"],
            Preprocessing.from_dict(description["preprocessing"]),
            [str(name) for name in description["class_names"]],
            {key: description[key] for key in _RECORD_KEYS if key in description},
        )
    weights, shape = load_tensors(path), spec.preprocessing.shape
    user_module = None if encoder.is_built_in else encoder.build_module(shape)

    def build_network() -> nn.Module:
        with wrap_read_errors(path):
            return spec.build_network(
                encoder.build_module(shape) if user_module is None else user_module
            )

    # The meta device allocates nothing, whatever sizes the description states.
    with torch.device("meta"):
        expected = build_network().state_dict(keep_vars=True)
    match_weights(expected, weights, path, encoder.name)
    network = build_network()
    load_weights(network, weights, path, encoder.name)
    return network.eval(), spec


def _resolve_encoder(stored: EncoderSpec, requested: EncoderSpec | None, path: str) -> EncoderSpec:
    if stored.is_built_in:
        return stored
    if requested is not None:
        is_module = isinstance(requested.source, nn.Module)
        if is_module or stored.arguments.keys() <= requested.arguments.keys():
            return requested
        # Numbers are harmless, but a string could tell the user's factory what to import.
        are_numbers = all(isinstance(value, int | float) for value in stored.arguments.values())
        if are_numbers and not requested.arguments:
            return requested._replace(arguments=stored.arguments)
    options = "".join(f" --model-arg {key}={value}" for key, value in stored.arguments.items())
    raise InputError(
        f"{path} was trained with the encoder {stored.name}, and a checkpoint alone never "
        "decides what code runs.",
        f"If you trust that code, pass: --encoder {stored.name}{options}. The Python functions "
        "that score take that name, or a module with the same layers, as `model`.",
    )
