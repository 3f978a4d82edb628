"""The IDX format of MNIST and related datasets, with or without gzip compression."""

import gzip
import math
import os
import re

import numpy as np

from uqcli.io.staging import validate_regular_file
from uqcli.io.tensors.stored import validate_uncompressed_size, wrap_read_errors

_NAME_PATTERN = r"[-.]idx\d?([-.]\w+)?(\.gz)?$"
_DTYPES = {0x08: "u1", 0x09: "i1", 0x0B: ">i2", 0x0C: ">i4", 0x0D: ">f4", 0x0E: ">f8"}
_SPLIT_PATTERNS = {"train": "train", "test": "t10k|test"}


def is_idx(path: str) -> bool:
    """Return whether `path` is named like `t10k-images-idx3-ubyte.gz`."""
    return re.search(_NAME_PATTERN, os.path.basename(path), re.IGNORECASE) is not None


def read_idx(path: str) -> np.ndarray:
    """Return the array in an IDX file."""
    validate_regular_file(path)
    open_file = gzip.open if path.lower().endswith(".gz") else open
    with wrap_read_errors(path), open_file(path, "rb") as file:
        *zeros, code, rank = file.read(4)
        if any(zeros) or code not in _DTYPES:
            raise ValueError("it has no idx header")
        shape, dtype = np.frombuffer(file.read(4 * rank), ">u4").tolist(), np.dtype(_DTYPES[code])
        byte_count = math.prod(shape) * dtype.itemsize
        validate_uncompressed_size(path, byte_count)
        # One more byte reaches the end of the stream, where gzip verifies its checksum.
        if len(content := file.read(byte_count + 1)) != byte_count:
            raise ValueError(f"shape {tuple(shape)} needs exactly {byte_count:,} bytes")
        return np.frombuffer(content, dtype).reshape(shape)


def find_image_files(directory: str, split: str) -> list[str]:
    """Return the IDX image files of `split`, omitting gzip copies of uncompressed files."""
    pattern = rf"\b({_SPLIT_PATTERNS[split]})-images"
    names = {name for name in os.listdir(directory) if is_idx(name) and re.search(pattern, name)}
    names -= {f"{name}.gz" for name in names}
    return [os.path.join(directory, name) for name in sorted(names) if not name.startswith(".")]


def find_label_file(image_path: str) -> str | None:
    """Return the label file that corresponds to `image_path` by naming convention, if any."""
    directory, name = os.path.split(image_path)
    stem, match_count = re.subn(r"images([-.])idx3", r"labels\1idx1", name.removesuffix(".gz"))
    candidates = (os.path.join(directory, stem + suffix) for suffix in ("", ".gz"))
    return next(filter(os.path.isfile, candidates), None) if match_count else None
