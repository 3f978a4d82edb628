"""Saved outputs as Dask partitions. Workers receive paths and row indices, and read the files."""

import math
import uuid
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from uqcli.config.types import DISABLED, Axes
from uqcli.functional.arrays import Array
from uqcli.io.fingerprint import FileFingerprint, compute_fingerprint, validate_fingerprint
from uqcli.io.staging import get_local_path
from uqcli.runtime.cache import get_cached_resource
from uqcli.sources.arrays import ShardedArray
from uqcli.sources.batch import OutputBatch
from uqcli.sources.files import build_member_array
from uqcli.sources.model_outputs import MemberArray
from uqcli.sources.selection import load_outputs
from uqcli.sources.stored_outputs import TensorSelection

# About half a second of one core: long beside a message, and short to repeat if a worker dies.
_PARTITION_VALUE_COUNT, _INLINE_PARTITION_VALUE_COUNT = 1 << 27, 1 << 21


class _FileReference(NamedTuple):
    """Replaces the values of a `MemberArray` on their way to a worker."""

    cache_key: str
    files: Sequence[FileFingerprint]
    key: str
    axes: Axes


def partition_batch(batch: OutputBatch, min_count: int) -> Iterator[Callable[[], OutputBatch]]:
    """Yield a loader per row range. Values from a table, a pipe or memory are sent inline."""
    references = {id(a): _create_reference(a) for model in batch.models for a in model.arrays}
    is_inline = not all(references.values())
    step = batch.count_rows(_INLINE_PARTITION_VALUE_COUNT if is_inline else _PARTITION_VALUE_COUNT)
    step = min(step, math.ceil(batch.row_count / min_count))
    for start in range(0, batch.row_count, step):
        stop = min(start + step, batch.row_count)
        models = [
            model._replace(
                arrays=[_pack_array(a, references[id(a)], start, stop) for a in model.arrays]
            )
            for model in batch.models
        ]
        yield partial(_load_batch, OutputBatch(models, batch.get_labels(start, stop)), start, stop)


def _create_reference(array: MemberArray) -> _FileReference | None:
    origin = array.origin
    are_files = all(Path(p).resolve().is_file() and get_local_path(p) == p for p in origin.paths)
    if origin.columns or not origin.paths or not are_files:
        return None
    files = list(map(compute_fingerprint, origin.paths))
    return _FileReference(uuid.uuid4().hex, files, origin.key, origin.axes)


def _pack_array(
    array: MemberArray, reference: _FileReference | None, start: int, stop: int
) -> MemberArray:
    if reference is None:
        values = np.ascontiguousarray(array.read_rows(start, stop).values)
        return MemberArray(values, array.dtype, array.kind)
    indices = None if array.row_indices is None else array.row_indices[start:stop]
    return array._replace(values=reference, row_indices=indices)


def _load_batch(batch: OutputBatch, start: int, stop: int) -> OutputBatch:
    def unpack_array(array: MemberArray) -> MemberArray:
        if not isinstance(reference := array.values, _FileReference):
            return array
        values = get_cached_resource(reference.cache_key, partial(_open_files, reference))
        indices = np.arange(start, stop) if array.row_indices is None else array.row_indices
        return array._replace(values=values, row_indices=indices)

    models = [model._replace(arrays=[*map(unpack_array, model.arrays)]) for model in batch.models]
    return batch._replace(models=models)


def _open_files(reference: _FileReference) -> Array:
    selection = TensorSelection(
        reference.key, annotation_names={"labels": DISABLED, "ids": DISABLED, "mask": DISABLED}
    )
    arrays = []
    for file in reference.files:
        validate_fingerprint(file)
        arrays.append(build_member_array(load_outputs(file.path, selection), reference.axes).values)
    return arrays[0] if len(arrays) == 1 else ShardedArray(arrays)
