"""The optional Transformers library: its presence, its global state and its exceptions."""

import logging
import os
import sys
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, redirect_stdout
from importlib.util import find_spec
lazy from unittest.mock import patch

import torch
lazy from huggingface_hub import constants as hub_constants
lazy from transformers.utils import logging as transformers_logging

from uqcli.errors import InputError, format_reason
from uqcli.io.resources import validate_resources

_LOGGER_NAMES = ("transformers", "huggingface_hub", "accelerate", "gguf")
_EXTRA_FIX = "Install the extra: pip install 'uqcli[transformers]'."


def require_packages(model_name: str, *packages: str) -> None:
    """Raise `InputError` unless each of `packages` is installed."""
    for package in packages:
        if find_spec(package) is None:
            raise InputError(f"{model_name} needs the package {package}.", _EXTRA_FIX)


@contextmanager
def silence_libraries() -> Iterator[None]:
    """Suppress the log messages and the progress bars of Transformers and its dependencies."""
    with ExitStack() as stack:
        # This imports Transformers, which sets the level of its logger.
        hook = transformers_logging.set_tqdm_hook(
            lambda factory, arguments, keywords: factory(*arguments, **keywords | {"disable": True})
        )
        stack.callback(transformers_logging.set_tqdm_hook, hook)
        for logger in map(logging.getLogger, _LOGGER_NAMES):
            stack.callback(logger.setLevel, logger.level)
            logger.setLevel(logging.CRITICAL)
        stack.enter_context(warnings.catch_warnings(action="ignore"))
        yield


@contextmanager
def disable_hub_access() -> Iterator[None]:
    """Keep Transformers off the network. By default, it downloads kernels and runs their code."""
    with (
        patch.object(hub_constants, "HF_HUB_OFFLINE", True),
        patch.dict(os.environ, USE_HUB_KERNELS="NO"),
    ):
        yield


@contextmanager
def wrap_model_errors(action: str, fix: str) -> Iterator[None]:
    """Convert an exception to the `InputError` "Cannot `action`", and send stdout to stderr."""
    try:
        with redirect_stdout(sys.stderr):
            yield
    except InputError, MemoryError:
        raise
    except torch.OutOfMemoryError:
        raise InputError(
            f"Cannot {action}: the GPU is out of memory.",
            "Lower --batch-size or --context, or use --dtype bfloat16 or --device cpu.",
        ) from None
    except Exception as error:
        validate_resources(error, action)
        if "trust_remote_code" in str(error):
            raise build_remote_code_error(action) from None
        if isinstance(error, ImportError):
            fix = "Install the package that this model or its quantization needs."
        reason = format_reason(str(error).strip() or error)
        raise InputError(f"Cannot {action} ({type(error).__name__}: {reason}).", fix) from error


def build_remote_code_error(action: str) -> InputError:
    """Return the error for a model whose repository defines its classes."""
    return InputError(
        f"Cannot {action}: it needs remote code from its repository, which uq never runs.",
        "Upgrade transformers, which may include it by now. If you trust the code, load the model "
        "in Python, and pass the module and a DataLoader.",
    )
