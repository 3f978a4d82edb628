"""Reading state dicts in common checkpoint layouts, and matching them strictly to a model."""

import argparse
import re
import types
from collections import OrderedDict
from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from uqcli.errors import InputError, format_count, format_list
from uqcli.io.staging import validate_regular_file
from uqcli.io.tensors.pt import load_torch_file
from uqcli.io.tensors.stored import wrap_read_errors
from uqcli.models.storage import load_tensors

type Weights = Mapping[str, Tensor]

_STATE_KEYS = (
    "state_dict",
    "model_state_dict",
    "model_state",
    "model",
    "net",
    "module",
    "weights",
)
# The prefixes that DataParallel, torch.compile and Lightning add.
_WRAPPER_PATTERN = r"^((module|model|_orig_mod)\.)+|(?<=\.)_orig_mod\."
_UNSAFE_PICKLE_FIX = (
    "If you trust it, load it once and save only its weights, as with "
    "torch.save(model.state_dict(), path) or torch.save(checkpoint['state_dict'], path)."
)


class _PickleStub:
    """Replaces a path, a date or a version that was saved beside the weights."""

    def __init__(self, *arguments: object) -> None:
        pass


_SAFE_GLOBALS: list[Any] = [
    argparse.Namespace,
    types.SimpleNamespace,
    (lambda *_: {}, "collections.defaultdict"),
    *((_PickleStub, f"builtins.{name}") for name in ("list", "int", "float")),
    *((_PickleStub, f"datetime.{name}") for name in ("datetime", "date", "timedelta", "timezone")),
    (_PickleStub, "torch.torch_version.TorchVersion"),
    *(
        (_PickleStub, f"{module}.{system}Path")
        for module in ("pathlib", "pathlib._local")
        for system in ("Posix", "Windows")
    ),
    *(
        (OrderedDict, f"{module}.AttributeDict")
        for module in (
            "lightning.fabric.utilities.data",
            "lightning_fabric.utilities.data",
            "pytorch_lightning.utilities.parsing",
        )
    ),
]


def read_weights(path: str, key: str | None) -> Weights:
    """Return the state dict in a file. `key` is its dotted path, or a prefix of its names."""
    validate_regular_file(path)
    if path.lower().endswith(".safetensors"):
        content: object = load_tensors(path)
    else:
        with wrap_read_errors(path):
            content = load_torch_file(path, _SAFE_GLOBALS, _UNSAFE_PICKLE_FIX)
    state = (
        _find_state_dict(content)
        if key is None
        else _select_key(content, key.strip(".").split("."))
    )
    if not _is_state_dict(state):
        keys = list(map(str, content)) if isinstance(content, Mapping) else ["no dictionary"]
        raise InputError(
            f"Cannot find {key or 'weights'} in {path}: it has {format_list(keys)}.",
            "Select them with --key. For saved outputs, omit --dataset.",
        )
    # `AveragedModel` stores its update count among the weights.
    return {
        n: value for n, value in state.items() if isinstance(value, Tensor) and n != "n_averaged"
    }


def strip_wrapper_prefixes(weights: Weights) -> Weights:
    """Remove wrapper prefixes from the names, unless two names would then collide."""
    stripped = {re.sub(_WRAPPER_PATTERN, "", name): tensor for name, tensor in weights.items()}
    return stripped if len(stripped) == len(weights) else weights


def load_weights(model: nn.Module, weights: Weights, path: str, model_name: str) -> None:
    """Load `weights` strictly: none may be missing or unexpected."""
    state_dict = match_weights(model.state_dict(keep_vars=True), weights, path, model_name)
    with wrap_read_errors(path):
        model.load_state_dict(state_dict)


def match_weights(parameters: Weights, weights: Weights, path: str, model_name: str) -> Weights:
    """Return a stored tensor for each name in `parameters`, or report every mismatch."""
    expected, actual = strip_wrapper_prefixes(parameters), strip_wrapper_prefixes(weights)
    # Old files lack the counters of batch norm, and safetensors stores tied weights once.
    by_id = {id(t): t for name, t in parameters.items() if name.endswith("num_batches_tracked")}
    by_id |= {id(tensor): actual[name] for name, tensor in expected.items() if name in actual}
    mismatches = {
        "missing": [name for name, tensor in expected.items() if id(tensor) not in by_id],
        "unexpected": [name for name in actual if name not in expected],
        "of another shape": [
            f"{name} {tuple(actual[name].shape)} for {tuple(tensor.shape)}"
            for name, tensor in expected.items()
            if name in actual and not is_lazy(tensor) and actual[name].shape != tensor.shape
        ],
    }
    details = [
        f"{format_count(len(names), 'key')} {problem} ({format_list(names, 4)})"
        for problem, names in mismatches.items()
        if names
    ]
    if details:
        raise InputError(
            f"The weights in {path} do not fit {model_name}: {'; '.join(details)}.",
            "Pass the --model and --model-arg that they were trained with. If all their names have "
            "a prefix, pass it as --key.",
        )
    return {name: by_id[id(tensor)] for name, tensor in parameters.items()}


def _find_state_dict(content: Any) -> Any:
    if not isinstance(content, Mapping):
        return None
    nested = {name: value for name, value in content.items() if _is_state_dict(value)}
    for name in _STATE_KEYS:
        if name in nested:
            return nested[name]
    if _is_state_dict(content):
        return content
    return next(iter(nested.values())) if len(nested) == 1 else None


def _select_key(content: Any, parts: list[str]) -> Any:
    if not parts or not isinstance(content, Mapping):
        return content
    if parts[0] in content:
        return _select_key(content[parts[0]], parts[1:])
    prefix, weights = ".".join(parts) + ".", _find_state_dict(content) or {}
    return {n.removeprefix(prefix): value for n, value in weights.items() if n.startswith(prefix)}


def _is_state_dict(content: Any) -> bool:
    if not isinstance(content, Mapping) or not all(isinstance(name, str) for name in content):
        return False
    return 2 * sum(isinstance(value, Tensor) for value in content.values()) > len(content)
