"""Temporary changes to torch's global state, and the failures of a device."""

from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from typing import Any

import torch
from torch import nn

from uqcli.errors import InputError, format_reason


@contextmanager
def wrap_device_errors() -> Iterator[None]:
    """Report a failure of the GPU or its driver as an `InputError`."""
    try:
        yield
    except torch.AcceleratorError as error:
        raise InputError(
            f"The GPU failed ({format_reason(error)}).",
            "Run nvidia-smi, verify that this torch build supports the GPU, or pass --device cpu.",
        ) from error


@contextmanager
def isolate_torch_state(
    thread_count: int | None, modules: Iterable[nn.Module] = ()
) -> Iterator[None]:
    """Apply `thread_count`, and then restore it, the random state and the modes of `modules`."""
    # Reading the generator of a GPU would initialize CUDA.
    gpu_indices = range(torch.cuda.device_count() if torch.cuda.is_initialized() else 0)
    with wrap_device_errors(), torch.random.fork_rng(gpu_indices), ExitStack() as stack:
        for layer in (layer for module in modules for layer in module.modules()):
            stack.callback(setattr, layer, "training", layer.training)
        if thread_count is not None:
            stack.callback(torch.set_num_threads, torch.get_num_threads())
            torch.set_num_threads(thread_count)
        yield


def seed_generators(seed: int, device: str) -> None:
    """Seed the CPU generator and that of `device`. `torch.manual_seed` would seed every GPU."""
    torch.default_generator.manual_seed(seed)
    if device != "cpu":
        torch.cuda.init()
        torch.cuda.default_generators[torch.device(device).index].manual_seed(seed)


def use_deterministic_kernels() -> AbstractContextManager[object]:
    """Make cuDNN choose the same algorithms on every run."""
    cudnn = torch.backends.cudnn
    return _override_attributes([(cudnn, "deterministic", True), (cudnn, "benchmark", False)])


@contextmanager
def use_full_precision(device: str) -> Iterator[None]:
    """Disable TF32, which makes results depend on the device by far more than rounding."""
    backends: Any = torch.backends
    operations = [backends.mkldnn.matmul, backends.cuda.matmul]
    operations += [backends.cudnn.conv, backends.cudnn.rnn] if device.startswith("cuda") else []
    with ExitStack() as stack:
        for operation in operations:
            stack.callback(setattr, operation, "fp32_precision", operation.fp32_precision)
        # Reading an older flag raises an error if it disagrees with `fp32_precision`. A model may
        # read one, so they are set too, unless the caller has already made them disagree.
        with suppress(RuntimeError):
            stack.callback(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
            torch.set_float32_matmul_precision("highest")
        with suppress(RuntimeError):
            if device.startswith("cuda"):
                stack.enter_context(_override_attributes([(backends.cudnn, "allow_tf32", False)]))
        for operation in operations:
            operation.fp32_precision = "ieee"
        yield


@contextmanager
def _override_attributes(overrides: Iterable[tuple[object, str, object]]) -> Iterator[None]:
    with ExitStack() as stack:
        for target, name, value in overrides:
            stack.callback(setattr, target, name, getattr(target, name))
            setattr(target, name, value)
        yield
