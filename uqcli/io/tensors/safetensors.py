"""Safetensors files, memory-mapped."""

import json
import math
from functools import partial

import numpy as np
from safetensors import safe_open

from uqcli.io.staging import get_local_path
from uqcli.io.tensors.stored import StoredTensor, TensorFile, map_file

_LENGTH_BYTES = 8
_DTYPES = {"BF16": "bfloat16", "BOOL": "bool"} | {
    f"{letter}{bits}": f"{name}{bits}"
    for letter, name in (("F", "float"), ("I", "int"), ("U", "uint"))
    for bits in (8, 16, 32, 64)
}


def read_safetensors(path: str) -> TensorFile:
    """Return the tensors and the metadata of a safetensors file."""
    # Mapping first raises the true error, where the library reports any as a missing file.
    data = map_file(path)
    # The library validates the header, but its slices are copies and it has no NumPy bfloat16.
    with safe_open(get_local_path(path), framework="numpy") as file:
        metadata = file.metadata() or {}
    start = _LENGTH_BYTES + int.from_bytes(data[:_LENGTH_BYTES], "little")
    header = json.loads(bytes(data[_LENGTH_BYTES:start]))
    header.pop("__metadata__", None)

    tensors = {}
    for name, entry in header.items():
        dtype, shape = _DTYPES.get(entry["dtype"], entry["dtype"].lower()), tuple(entry["shape"])
        content = data[start + entry["data_offsets"][0] :]
        tensors[name] = StoredTensor(dtype, shape, partial(_load_array, content, dtype, shape))
    return TensorFile(tensors, metadata)


def _load_array(content: memoryview, dtype: str, shape: tuple[int, ...]) -> np.ndarray:
    storage_dtype = np.dtype("uint16" if dtype == "bfloat16" else dtype).newbyteorder("<")
    return np.frombuffer(content, storage_dtype, math.prod(shape)).reshape(shape)
