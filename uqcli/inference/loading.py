"""Checkpoints and live modules as networks on a device."""

import copy
import os
import zlib
from collections.abc import Sequence
from itertools import chain
from typing import NamedTuple

import torch
from torch import nn

from uqcli.config.inference import InferenceConfig
from uqcli.config.types import ComputeDtype, Kind
from uqcli.edl.checkpoint import SPEC_ATTRIBUTE, attach_spec
from uqcli.edl.classifier import EDLClassifier
from uqcli.errors import InputError
from uqcli.io.dtypes import get_dtype_name
from uqcli.models.checkpoint import CHECKPOINT, ModelSpec, open_checkpoint
from uqcli.models.encoders import parse_encoder, wrap_user_errors
from uqcli.models.external import load_external_model, validate_batch_norm
from uqcli.models.precision import cast_network, get_parameter_dtype
from uqcli.pretrained.preprocessors import Preprocessor
from uqcli.runtime.devices import select_device
from uqcli.sources.files import validate_distinct_files
from uqcli.sources.read_options import broadcast_option


class Model(NamedTuple):
    """A network in eval mode, from a batch of inputs to its outputs."""

    name: str
    network: nn.Module
    device: str
    spec: ModelSpec | None = None
    """Set if `uq` trained the network, which then standardizes its input itself."""
    prior: float | None = None
    """Set if the outputs are evidence, which is scored in units of this prior."""
    size: int | None = None
    """The bytes of the files of its weights."""
    class_names: Sequence[str] = ()
    preprocessor: Preprocessor | None = None
    """Set for a Transformers model, which takes texts or images as they are stored."""

    @property
    def kind(self) -> Kind | None:
        return "evidence" if self.prior else "logits" if self.spec or self.preprocessor else None


def load_models(
    items: Sequence[str | nn.Module], config: InferenceConfig, keys: Sequence[str], device: str
) -> list[Model]:
    """Load checkpoints onto `device`. For "auto", a live module stays on its own device."""
    if config.context is not None or config.skip_tokens is not None:
        raise InputError(
            "--context and --skip-tokens apply only to the text of a Transformers model.",
            "Omit them, or give a model directory, an hf:// name or a .gguf file.",
        )
    factories = broadcast_option(config.model, len(items), "--model")
    item_keys = broadcast_option(keys, len(items), "--key")
    models, parameter_ids = [], set[int]()
    dtypes = broadcast_option(config.dtype, len(items), "--dtype")
    options = zip(items, factories, item_keys, dtypes, strict=True)
    for index, (item, factory, key, dtype) in enumerate(options):
        if not isinstance(item, str):
            name = f"model {index} ({type(item).__name__})"
            models.append(_wrap_live_module(name, item, device, dtype))
            continue
        encoder = parse_encoder(factory, config.model_arg) if factory else None
        if CHECKPOINT.matches_file(item):
            network = attach_spec(*open_checkpoint(item, encoder))
        else:
            network = load_external_model(item, encoder, key)
        if parameter_ids & (new_ids := set(map(id, network.parameters()))):
            raise InputError(
                f"{factory} returned the same layers twice, so {item} replaced other weights.",
                "Have it build a new model on each call.",
            )
        parameter_ids |= new_ids
        model = create_model(item, cast_network(network, dtype), select_device(device))
        models.append(model._replace(size=os.path.getsize(item)))
    variants = zip(items, item_keys, dtypes, strict=True)
    files = [(path, f"{key} {dtype}") for path, key, dtype in variants if isinstance(path, str)]
    validate_distinct_files([path for path, _ in files], [key for _, key in files])
    return models


def create_model(name: str, network: nn.Module, device: str | None) -> Model:
    """Put `network` in eval mode, and move it to `device` unless that is None."""
    if device is not None:
        with wrap_user_errors(f"Cannot move {name} to {device}"):
            network.to(device)
    with wrap_user_errors(f"Cannot put {name} in eval mode"):
        network.eval()
    spec = getattr(network, SPEC_ATTRIBUTE, None)
    prior = network.prior if isinstance(network, EDLClassifier) else None
    device, class_names = device or _get_device(network), spec.class_names if spec else ()
    return Model(name, network, device, spec, prior, class_names=class_names)


def compute_weights_checksum(models: Sequence[Model], count: int | None = None) -> str:
    """Return a checksum of the weights of `models[:count]`, whatever their names and order."""
    values = (value for model in models[:count] for value in model.network.state_dict().values())
    tensors = (value.cpu().contiguous().view(-1) for value in values if torch.is_tensor(value))
    total = sum(
        zlib.crc32(t.view(torch.uint8).numpy().data) for t in tensors if t.is_floating_point()
    )
    return f"{total % (1 << 32):08x}"


def _wrap_live_module(
    name: str, module: nn.Module, device: str, dtype: ComputeDtype | None
) -> Model:
    """Leave the caller's module as it is, and copy it for another device or dtype."""
    validate_batch_norm(module, name)
    target = None if device in ("auto", _get_device(module)) else select_device(device)
    if target is None and dtype in (None, get_dtype_name(get_parameter_dtype(module))):
        return create_model(name, module, None)
    return create_model(name, cast_network(copy.deepcopy(module), dtype), target)


def _get_device(module: nn.Module) -> str:
    return next((str(t.device) for t in chain(module.parameters(), module.buffers())), "cpu")
