"""The result types, validation and error handling that all tensor readers have in common."""

import mmap
import struct
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import NamedTuple
lazy import zipfile
lazy import zlib

import numpy as np

from uqcli.errors import InputError, format_reason
from uqcli.io.resources import validate_resources
from uqcli.io.staging import MAX_UNCOMPRESSED_BYTES, get_local_path

_MEMORY_FIX = "Save it as .safetensors or .npy, which are memory-mapped."
# A member's data follows its 30-byte local header, its name and its extra field (APPNOTE 4.3.7).
_ZIP_LOCAL_HEADER = struct.Struct("<26xHH")


class StoredTensor(NamedTuple):
    """The dtype and shape of a tensor in a file, and a function that loads its values."""

    dtype: str
    shape: tuple[int, ...]
    load_array: Callable[[], np.ndarray]


class TensorFile(NamedTuple):
    """The tensors of a file by name. An unnamed tensor has the key ''."""

    tensors: Mapping[str, StoredTensor]
    metadata: Mapping[str, str] = frozendict()


@contextmanager
def wrap_read_errors(path: str) -> Iterator[None]:
    """Convert a parser's exception to an `InputError` that reports `path` as damaged.

    Parsers of zip archives, pickles and headers raise exceptions of every type on invalid bytes.
    """
    try:
        yield
    except InputError:
        raise
    except MemoryError:
        raise InputError(f"{path} does not fit in memory.", _MEMORY_FIX) from None
    except Exception as error:
        validate_resources(error, f"read {path}")
        cause = f"{path} is truncated, damaged or in another format ({format_reason(error)})."
        raise InputError(cause, "Save or download it again.") from None


def validate_not_pickled(path: str, tensor: StoredTensor) -> None:
    """Raise `InputError` if `tensor` is a NumPy array of Python objects."""
    if tensor.dtype == "object":
        raise InputError(
            f"{path} contains pickled Python objects, and loading them could run code.",
            "Save an array of numbers, as from np.stack, or of text, as from .astype(str).",
        )


def validate_uncompressed_size(path: str, byte_count: int) -> None:
    """Raise `InputError` if `byte_count` exceeds `MAX_UNCOMPRESSED_BYTES`."""
    if byte_count > MAX_UNCOMPRESSED_BYTES:
        raise InputError(
            f"{path} decompresses to {byte_count / (1 << 30):,.1f} GiB, past the limit of "
            f"{MAX_UNCOMPRESSED_BYTES >> 30} GiB.",
            _MEMORY_FIX,
        )


def map_file(path: str) -> memoryview:
    """Return a read-only memory map of the decompressed content of `path`."""
    with open(get_local_path(path), "rb") as file:
        return memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ, trackfd=False))


def slice_zip_member(archive: memoryview, member: zipfile.ZipInfo) -> memoryview:
    """Return the bytes of an uncompressed member of `archive`, after verifying their checksum."""
    data = archive[member.header_offset :]
    start = _ZIP_LOCAL_HEADER.size + sum(_ZIP_LOCAL_HEADER.unpack_from(data))
    if zlib.crc32(content := data[start : start + member.file_size]) != member.CRC:
        raise zipfile.BadZipFile(f"wrong checksum for {member.filename}")
    return content
