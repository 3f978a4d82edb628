"""Streaming of (members, rows, ...) model outputs to a file, one chunk of rows at a time.

The writers of NumPy and safetensors require all values in memory.
"""

import json
import math
import shutil
import zipfile
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import IO, NamedTuple

import numpy as np
from numpy.lib import format as npy_format

from uqcli.errors import InputError
from uqcli.io.atomic import write_atomically

_EXTENSIONS = (".safetensors", ".npz", ".npy")
_OUTPUT_DTYPE, _ANNOTATION_DTYPE = np.dtype("<f4"), np.dtype("<i8")


class OutputFileSpec(NamedTuple):
    """The contents of an output file, except for the output values."""

    name: str
    shape: tuple[int, ...]
    """(members, rows, ...). A single member is stored without the member axis."""
    annotations: Mapping[str, np.ndarray]
    """Per-row integer arrays, such as labels."""
    metadata: Mapping[str, str]

    @property
    def stored_shape(self) -> tuple[int, ...]:
        return self.shape[self.shape[0] == 1 :]

    @property
    def byte_count(self) -> int:
        return math.prod(self.shape) * _OUTPUT_DTYPE.itemsize


def validate_output_extension(path: str) -> None:
    """Raise `InputError` unless `write_outputs` supports the extension of `path`."""
    if not path.lower().endswith(_EXTENSIONS):
        raise InputError(
            f"Cannot infer the output format from the extension of {path}.",
            f"Use one of {', '.join(_EXTENSIONS)}.",
        )


def write_outputs(path: str, spec: OutputFileSpec, chunks: Iterable[np.ndarray]) -> None:
    """Write `chunks`, each of shape (members, chunk rows, ...), to `path` atomically."""
    extension = Path(path).suffix.lower()
    with write_atomically(path) as temporary:
        _validate_free_space(path, temporary, spec.byte_count * (2 if extension == ".npz" else 1))
        array_path = f"{temporary}.npy" if extension == ".npz" else temporary
        with open(array_path, "wb") as file:
            if extension == ".safetensors":
                _write_safetensors_prefix(file, spec)
            else:
                header = {"descr": _OUTPUT_DTYPE.str, "fortran_order": False}
                npy_format.write_array_header_1_0(file, header | {"shape": spec.stored_shape})
            _write_chunks(file, spec.shape, chunks)
        if extension == ".npz":
            with zipfile.ZipFile(temporary, "w") as archive:
                archive.write(array_path, f"{spec.name}.npy")
                for name, values in spec.annotations.items():
                    with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                        np.save(member, values)


def _validate_free_space(path: str, temporary: str, byte_count: int) -> None:
    if byte_count > (free := shutil.disk_usage(Path(temporary).parent).free):
        raise InputError(
            f"{path} needs {byte_count / 1e9:,.1f} GB, and its disk has {free / 1e9:,.1f} GB free.",
            "Choose another disk, use --limit, or score directly: uq bi takes the same options.",
        )


def _write_safetensors_prefix(file: IO[bytes], spec: OutputFileSpec) -> None:
    """Write the header length, the header padded to 8 bytes, and the annotations."""
    header: dict[str, object] = {"__metadata__": spec.metadata}
    data = b""
    for name, values in spec.annotations.items():
        offsets = [len(data), len(data := data + values.astype(_ANNOTATION_DTYPE).tobytes())]
        header[name] = {"dtype": "I64", "shape": values.shape, "data_offsets": offsets}
    offsets = [len(data), len(data) + spec.byte_count]
    header[spec.name] = {"dtype": "F32", "shape": spec.stored_shape, "data_offsets": offsets}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    file.write(len(text).to_bytes(8, "little") + text + data)


def _write_chunks(file: IO[bytes], shape: tuple[int, ...], chunks: Iterable[np.ndarray]) -> None:
    offset, row_bytes = file.tell(), math.prod(shape[2:]) * _OUTPUT_DTYPE.itemsize
    for chunk in chunks:
        for member_index, values in enumerate(chunk):
            file.seek(offset + member_index * shape[1] * row_bytes)
            file.write(np.ascontiguousarray(values, _OUTPUT_DTYPE).data)
        offset += chunk.shape[1] * row_bytes
