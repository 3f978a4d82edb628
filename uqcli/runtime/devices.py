"""Device selection."""

import re
import sys
lazy import ctypes

lazy import torch

from uqcli.errors import InputError, format_count
from uqcli.runtime.threads import get_core_count

CLUSTER = "cluster"
"""The device that a report names when Dask workers choose their own."""

_CPU_CORE_SECONDS_PER_VALUE = 3.5e-9
# Importing torch and initializing CUDA; copying a value from a file to the device and scoring it.
_GPU_STARTUP_SECONDS = 5.0
_GPU_SECONDS_PER_VALUE = 0.6e-9


def parse_device(text: str) -> str:
    """Return `auto`, `cpu` or `cuda:N`."""
    match = re.fullmatch(r"auto|cpu|(cuda)(?::([0-9]{1,4}))?", text.strip().lower())
    if match is None:
        raise InputError(f"--device '{text}' is unknown.", "Use auto, cpu, cuda or cuda:N.")
    return f"cuda:{int(match[2] or 0)}" if match[1] else match[0]


def select_device(requested: str, *, prefer_gpu: bool = True) -> str:
    """Resolve the result of `parse_device` to a device that exists."""
    if requested == "auto":
        return "cuda:0" if prefer_gpu and _count_gpus() and _is_gpu_supported() else "cpu"
    if requested != "cpu" and int(requested.removeprefix("cuda:")) >= (count := _count_gpus()):
        raise InputError(
            f"--device '{requested}' is not available: torch finds "
            f"{format_count(count, 'CUDA device')}.",
            "Use --device cpu, or check the NVIDIA driver and that torch is a CUDA build.",
        )
    return requested


def is_gpu_faster(value_count: int, thread_count: int | None) -> bool:
    """Estimate whether a GPU would score `value_count` values sooner, start-up included."""
    core_count = min(thread_count or get_core_count(), get_core_count())
    saving = _CPU_CORE_SECONDS_PER_VALUE / core_count - _GPU_SECONDS_PER_VALUE
    return value_count * saving > _GPU_STARTUP_SECONDS


def _count_gpus() -> int:
    # Without the driver, importing torch would waste seconds.
    try:
        ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    except OSError:
        return 0
    return torch.cuda.device_count() if torch.cuda.is_available() else 0


def _is_gpu_supported() -> bool:
    """Return whether this build of torch has kernels for the first GPU, or for an older one."""
    names = (re.fullmatch(r"(?:sm|compute)_(\d+)\D?", name) for name in torch.cuda.get_arch_list())
    major, minor = torch.cuda.get_device_capability(0)
    # The names of a ROCm build state no capability.
    return 10 * major + minor >= min((int(name[1]) for name in names if name), default=0)
