"""NumPy's .npy and .npz files: memory-mapped, or decompressed into memory if compressed."""

import json
import math
import os
import warnings
from collections.abc import Callable
from functools import partial
from io import BytesIO
from typing import IO
lazy import shutil
lazy import zipfile

import numpy as np
from numpy.lib.format import read_array_header_1_0, read_array_header_2_0, read_magic

from uqcli.errors import InputError
from uqcli.io.dtypes import get_dtype_name
from uqcli.io.metadata import JSON_COLUMN_SUFFIX
from uqcli.io.staging import get_local_path
from uqcli.io.tensors.stored import (
    StoredTensor,
    TensorFile,
    map_file,
    slice_zip_member,
    validate_uncompressed_size,
)


def read_npy(path: str) -> TensorFile:
    """Return the single, unnamed array of an .npy file."""
    with open(get_local_path(path), "rb") as file:
        tensor = _read_header(file, os.path.getsize(file.name), partial(map_file, path), path)
    return TensorFile({"": tensor})


def read_npz(path: str) -> TensorFile:
    """Return the arrays of an .npz archive."""
    tensors = {}
    with zipfile.ZipFile(get_local_path(path)) as archive:
        for member in archive.infolist():
            if (name := member.filename.removesuffix(".npy")) == member.filename:
                continue
            with archive.open(member) as file:
                get_bytes = partial(_read_member, path, member)
                tensor = _read_header(file, member.file_size, get_bytes, path)
            if name.endswith(JSON_COLUMN_SUFFIX) and "row.npy" in archive.namelist():
                texts = np.array(json.loads(tensor.load_array().item()), object)
                tensor = StoredTensor("str", texts.shape, texts.copy)
                name = name.removesuffix(JSON_COLUMN_SUFFIX)
            tensors[name] = tensor
    return TensorFile(tensors)


def _read_header(
    file: IO[bytes], size: int, get_bytes: Callable[[], memoryview], path: str
) -> StoredTensor:
    """Describe the array in an .npy stream of `size` bytes, which `get_bytes` returns in full."""
    # Version 3 differs from 2 only in the encoding of structured field names.
    parse_header = read_array_header_1_0 if read_magic(file)[0] == 1 else read_array_header_2_0
    with warnings.catch_warnings(action="ignore"):
        shape, is_fortran, dtype = parse_header(file)
    start = file.tell()
    end = start + math.prod(shape) * dtype.itemsize
    if min(shape, default=0) < 0 or (end > size and not dtype.hasobject):
        raise ValueError(f"shape {shape} needs {end:,} bytes, and there are {size:,}")
    if end < size and not dtype.hasobject:
        raise InputError(
            f"{path} has {size - end:,} trailing bytes after an array of shape {shape}: it "
            "contains several arrays, or is damaged.",
            "Call np.save once, on np.concatenate of the batches or np.stack of the members.",
        )

    def load_array() -> np.ndarray:
        storage_dtype = np.dtype("uint16") if get_dtype_name(dtype) == "bfloat16" else dtype
        values = np.frombuffer(get_bytes(), storage_dtype, math.prod(shape), start)
        return values.reshape(shape, order="F" if is_fortran else "C")

    return StoredTensor(get_dtype_name(dtype), shape, load_array)


def _read_member(path: str, member: zipfile.ZipInfo) -> memoryview:
    """Return the bytes of an archive member, after verifying their checksum."""
    if member.compress_type == zipfile.ZIP_STORED:
        return slice_zip_member(map_file(path), member)
    validate_uncompressed_size(path, member.file_size)
    with zipfile.ZipFile(get_local_path(path)) as archive, archive.open(member) as file:
        shutil.copyfileobj(file, buffer := BytesIO())
    return buffer.getbuffer()
