"""The format of `torch.save` before torch 1.6, which `weights_only=True` does not accept.

A file is five pickles (magic number, version, system information, the object, the storage keys),
followed for each key by an 8-byte element count and the little-endian values.
"""

import io
import os
import pickle
from typing import Any, override

import torch
from torch._weights_only_unpickler import Unpickler
from torch.serialization import MAGIC_NUMBER, PROTOCOL_VERSION

_ELEMENT_COUNT_BYTES = 8


def load_legacy_file(path: str) -> object:
    """Return the saved object, restricted to the same globals as `weights_only=True`."""
    with open(path, "rb") as file:
        unpickler: Any = _StorageUnpickler(file)
        if unpickler.load() != MAGIC_NUMBER or unpickler.load() != PROTOCOL_VERSION:
            raise ValueError("it does not start with the header of torch.save")
        try:
            _system_information, content, keys = (unpickler.load() for _ in range(3))
        except pickle.UnpicklingError:
            if file.peek(1):
                raise
            # A truncated name would otherwise be reported as a forbidden global.
            raise ValueError("it ends inside a pickle") from None
        if sorted(keys) != sorted(unpickler.buffers):
            raise ValueError("its storage keys do not match its tensors")
        for key in keys:
            buffer = unpickler.buffers[key]
            element_count = int.from_bytes(file.read(_ELEMENT_COUNT_BYTES), "little")
            byte_count = file.readinto(buffer.view(torch.uint8).numpy().data)
            if element_count != len(buffer) or byte_count != buffer.nbytes:
                raise ValueError(f"storage {key} is incomplete")
    return content


class _StorageUnpickler(Unpickler):
    """Allocates a zeroed buffer per storage, to be filled once the storage keys are known."""

    def __init__(self, file: io.BufferedReader) -> None:
        # NumPy values that Python 2 pickled decode only as Latin-1.
        super().__init__(file, encoding="latin1")
        self.buffers: dict[str, torch.Tensor] = {}
        self._remaining_bytes = os.fstat(file.fileno()).st_size

    @override
    def persistent_load(self, pid: Any) -> torch.TypedStorage:
        _, storage_type, key, _location, element_count, view = pid
        dtype = torch.uint8 if storage_type is torch.UntypedStorage else storage_type.dtype
        if key not in self.buffers:
            self._remaining_bytes -= element_count * dtype.itemsize
            if self._remaining_bytes < 0:
                raise ValueError("its tensors are larger than the file")
            self.buffers[key] = torch.zeros(element_count, dtype=dtype, device="cpu")
        storage = self.buffers[key].untyped_storage()
        if view is not None:
            _, offset, size = view
            storage = storage[offset * dtype.itemsize : (offset + size) * dtype.itemsize]
        return torch.TypedStorage(wrap_storage=storage, dtype=dtype, _internal=True)
