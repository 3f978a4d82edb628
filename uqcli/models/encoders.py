"""Building encoders and models: built-in ones, factories and live modules."""

import ast
import copy
import os
import runpy
import signal
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, redirect_stdout
from functools import partial
from importlib import import_module
from operator import attrgetter
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch import nn

from uqcli.errors import InputError, format_reason
from uqcli.models.networks import NETWORKS, Shape
from uqcli.runtime.garbage_collection import require_final_collection
from uqcli.runtime.torch_state import wrap_device_errors

type Encoder = str | nn.Module | Callable[..., nn.Module]

_added_import_paths: list[str] = []


class EncoderSpec(NamedTuple):
    """An encoder's name, and the keyword arguments of its factory."""

    name: str
    arguments: Mapping[str, Any] = frozendict()
    source: Callable[..., Any] | None = None
    """The live module or factory, if the encoder was not passed by name."""

    @property
    def is_built_in(self) -> bool:
        return self.name in NETWORKS

    def to_dict(self) -> dict[str, Any]:
        """Serialize to the keys that checkpoints store."""
        return {"name": self.name, "arguments": dict(self.arguments)}

    def build_module(self, shape: Shape) -> nn.Module:
        """Return a new encoder. Unless it is built in, this runs the user's code."""
        with wrap_user_errors(f"Cannot build {self.name}"):
            if self.is_built_in:
                return NETWORKS[self.name](shape, **self.arguments)
            if isinstance(self.source, nn.Module):
                return copy.deepcopy(self.source).cpu()
            module = (self.source or _import_factory(self.name))(**self.arguments)
            if not isinstance(module, nn.Module):
                raise TypeError(f"it returned {type(module).__name__}, not a torch.nn.Module")
            # A function such as `lambda: model` returns a module that is the caller's.
            return module if self.source is None else copy.deepcopy(module)


def parse_encoder(name: Encoder, arguments: Sequence[str] | Mapping[str, Any]) -> EncoderSpec:
    """Parse `--encoder` and each `--model-arg key=value`, or their Python equivalents."""
    keywords = dict(arguments if isinstance(arguments, Mapping) else map(_parse_keyword, arguments))
    if isinstance(name, nn.Module) and keywords:
        raise InputError(
            "--model-arg applies to a factory, but the encoder is an instantiated module.",
            "Omit --model-arg, or pass the module's class or factory.",
        )
    if callable(name):
        target = name.func if isinstance(name, partial) else name
        target = target if hasattr(target, "__qualname__") else type(target)
        return EncoderSpec(f"{target.__module__}:{target.__qualname__}", keywords, name)
    if isinstance(name, str) and (":" in name or name.lower() in NETWORKS):
        return EncoderSpec(name if ":" in name else name.lower(), keywords)
    raise InputError(
        f"The model {name} is unknown.",
        f"Use one of {', '.join(NETWORKS)}, or a factory as module:factory or file.py:factory.",
    )


@contextmanager
def wrap_user_errors(context: str) -> Iterator[None]:
    """Convert the exceptions of user code to `InputError`, and send its stdout to stderr."""
    try:
        with wrap_device_errors(), redirect_stdout(sys.stderr):
            yield
    except SystemExit as error:
        if error.code == 128 + signal.SIGTERM:
            raise
        raise InputError(
            f"{context}: its code exited ({error.code}).",
            'If it is a script, put its commands under if __name__ == "__main__".',
        ) from None
    except InputError, MemoryError:
        raise
    except torch.OutOfMemoryError:
        raise InputError(
            f"{context}: the GPU is out of memory.", "Lower --batch-size, or pass --device cpu."
        ) from None
    except Exception as error:
        raise InputError(
            f"{context} ({type(error).__name__}: {format_reason(error)}).",
            "Check --model or --encoder, --model-arg, and that the model accepts the input.",
        ) from error


def unload_modules(directory: str) -> None:
    """Remove the modules of `directory` from `sys.modules`, so that the next import reads them."""
    for name, module in list(sys.modules.items()):
        package = name.partition(".")[0]
        root = os.path.join(directory, package)
        file = getattr(module, "__dict__", {}).get("__file__") or ""
        if package != "uqcli" and file.startswith((f"{root}.py", root + os.sep)):
            del sys.modules[name]


def _parse_keyword(text: str) -> tuple[str, Any]:
    key, separator, value = text.partition("=")
    if not separator:
        raise InputError(f"--model-arg {text} has no value.", "Write it as key=value.")
    try:
        return key, ast.literal_eval(value.title() if value in ("true", "false") else value)
    except ValueError, SyntaxError:
        return key, value


def _import_factory(name: str) -> Any:
    require_final_collection()
    location, _, attribute = name.rpartition(":")
    is_file = location.endswith(".py")
    _set_import_path(os.path.dirname(os.path.abspath(location)) if is_file else os.getcwd())
    module = SimpleNamespace(**runpy.run_path(location)) if is_file else import_module(location)
    return attrgetter(attribute)(module)


def _set_import_path(directory: str) -> None:
    """Replace the previous model's directory, whose modules may have the same names."""
    while _added_import_paths:
        previous = _added_import_paths.pop()
        sys.path.remove(previous)
        if previous != directory:
            unload_modules(previous)
    # Appended, so that no file in the directory shadows an installed module.
    if directory not in sys.path:
        sys.path.append(directory)
        _added_import_paths.append(directory)
