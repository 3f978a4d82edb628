"""Readers of CIFAR-10: the binary version, archived or extracted, and the Python version."""

import gzip
import os
import pickle
import tarfile
from collections.abc import Sequence
from typing import Any

import numpy as np

from uqcli.datasets.catalog import CIFAR_ARCHIVE
from uqcli.io.tensors.stored import validate_uncompressed_size, wrap_read_errors

_BATCH_NAMES = {"train": [f"data_batch_{n}" for n in range(1, 6)], "test": ["test_batch"]}
_IMAGE_SHAPE = (3, 32, 32)
_RECORD_SIZE = 1 + 3 * 32 * 32
"""A label byte, followed by the pixels."""


def find_cifar_files(directory: str, split: str) -> list[str]:
    """Return the files of `split` in `directory`, or an empty list."""
    layouts = (
        [os.path.join(directory, "cifar-10-batches-bin", f"{n}.bin") for n in _BATCH_NAMES[split]],
        [os.path.join(directory, "cifar-10-batches-py", name) for name in _BATCH_NAMES[split]],
        [os.path.join(directory, CIFAR_ARCHIVE)],
    )
    return next((paths for paths in layouts if all(map(os.path.isfile, paths))), [])


def read_cifar(paths: Sequence[str], split: str) -> tuple[np.ndarray, np.ndarray]:
    """Return channels-first images and their labels."""
    batches = []
    for path in paths:
        with wrap_read_errors(path):
            if path.endswith(CIFAR_ARCHIVE):
                arrays = _read_archive(path, split)
            else:
                arrays = [np.fromfile(path, "u1") if path.endswith(".bin") else _read_pickle(path)]
            batches += [array.reshape(-1, _RECORD_SIZE) for array in arrays]
    records = np.concatenate(batches)
    return records[:, 1:].reshape(-1, *_IMAGE_SHAPE), records[:, 0]


def _read_archive(path: str, split: str) -> list[np.ndarray]:
    names, contents = [f"{name}.bin" for name in _BATCH_NAMES[split]], {}
    with gzip.open(path) as stream, tarfile.open(fileobj=stream, mode="r|") as archive:
        for member in archive:
            validate_uncompressed_size(path, member.offset_data + member.size)
            name = os.path.basename(member.name)
            if name in names and (file := archive.extractfile(member)):
                contents[name] = np.frombuffer(file.read(), np.uint8)
        # Gzip verifies its checksum at the end of the stream, which tarfile never reaches.
        while stream.read(1 << 20):
            validate_uncompressed_size(path, stream.tell())
    return [contents[name] for name in names]


class _PickleStub:
    """Replaces every class that a pickle names, and only stores its state."""

    def __init__(self, *arguments: object) -> None:
        self.state: Any = None

    def __setstate__(self, state: object) -> None:
        self.state = state


class _StubUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> type:
        return type(name, (_PickleStub,), {})


def _read_pickle(path: str) -> np.ndarray:
    with open(path, "rb") as file:
        batch = _StubUnpickler(file, encoding="bytes").load()
    labels = np.array(batch[b"labels"], np.uint8)
    # The last item in the state of a pickled NumPy array is its buffer.
    pixels = np.frombuffer(batch[b"data"].state[-1], np.uint8).reshape(len(labels), -1)
    return np.column_stack([labels, pixels])
