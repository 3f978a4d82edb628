"""Storage dtypes, and their lossless promotion to float32 or float64."""

from functools import cache

import numpy as np
lazy import torch

from uqcli.functional.arrays import Array, cast_array, is_tensor

FLOAT_DTYPES = ("float16", "bfloat16", "float32", "float64")
INTEGER_DTYPES = tuple(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64))
_FLOAT32_EXACT_DTYPES = {"float16", "bfloat16", "float32", "int8", "uint8", "int16", "uint16"}


def get_dtype_name(dtype: object) -> str:
    """Return the name that NumPy, torch and `uq` have in common for `dtype`."""
    if isinstance(dtype, np.dtype):
        # NumPy has no bfloat16, and saves that of JAX or ml_dtypes as two opaque bytes.
        return "bfloat16" if dtype.name == "void16" and not dtype.names else dtype.name
    return str(dtype).removeprefix("torch.")


def to_numpy(tensor: Array) -> np.ndarray:
    """Return a tensor or array on the host, copied only from a GPU. Bfloat16 becomes uint16."""
    if not is_tensor(tensor):
        return np.asarray(tensor)
    if tensor.dtype == torch.bfloat16:
        tensor = tensor.detach().view(torch.uint16)
    return np.asarray(tensor.numpy(force=True))


def convert_to_numbers(tensor: Array) -> np.ndarray:
    """Return the values of a tensor on the host. Unlike `to_numpy`, bfloat16 becomes float32."""
    return to_numpy(tensor.float() if tensor.dtype == torch.bfloat16 else tensor)


def promote_to_float(values: Array, dtype: str) -> Array:
    """Return `values` as float32 if that represents `dtype` exactly, else as float64."""
    if not is_tensor(values):
        if dtype == "bfloat16":
            return np.left_shift(values.view(np.uint16), 16, dtype=np.uint32).view(np.float32)
        if dtype == "float16" and values.dtype.isnative:
            return _build_float16_table().take(values.view(np.uint16), mode="wrap")
    return cast_array(values, "float32" if dtype in _FLOAT32_EXACT_DTYPES else "float64")


@cache
def _build_float16_table() -> np.ndarray:
    """Return every float16 as float32. A lookup is twice as fast as NumPy's conversion."""
    with np.errstate(invalid="ignore"):
        return np.arange(1 << 16, dtype=np.uint16).view(np.float16).astype(np.float32)
