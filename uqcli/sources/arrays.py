"""Access to rows of stored values, indexed across the row axes in C order, with minimal copying."""

import contextlib
import math
from collections.abc import Sequence

import numpy as np

from uqcli.functional.arrays import Array, get_namespace, is_tensor


class ShardedArray:
    """A lazy concatenation of (members, *row axes, classes) arrays along the first row axis."""

    def __init__(self, arrays: Sequence[np.ndarray]) -> None:
        self.arrays, first = arrays, arrays[0]
        self.row_offsets = np.cumsum([0, *(math.prod(array.shape[1:-1]) for array in arrays)])
        # Batches that were padded to different lengths are flattened to one row axis.
        is_uniform = all(array.shape[2:] == first.shape[2:] for array in arrays)
        inner_shape = first.shape[2:-1] if is_uniform else ()
        length = int(self.row_offsets[-1]) // math.prod(inner_shape)
        self.shape = (len(first), length, *inner_shape, first.shape[-1])

    def __len__(self) -> int:
        return self.shape[0]

    def find_shard(self, row_index: int) -> int:
        """Return the index of the shard that contains a row."""
        return int(self.row_offsets.searchsorted(row_index, "right")) - 1


def read_row_range(values: Array, start: int, stop: int) -> Array:
    """Return (members, rows, classes): a view if the strides allow one, otherwise a copy."""
    chunks = []
    if isinstance(values, ShardedArray):
        for shard_index in range(values.find_shard(start), values.find_shard(stop - 1) + 1):
            shard_start, shard_stop = values.row_offsets[shard_index : shard_index + 2].tolist()
            span = max(start, shard_start) - shard_start, min(stop, shard_stop) - shard_start
            chunks.append(read_row_range(values.arrays[shard_index], *span))
        return concatenate_arrays(chunks, axis=1)
    if (flat := _flatten_row_axes(values)) is not None:
        return flat[:, start:stop]

    stride = math.prod(values.shape[2:-1])
    while start < stop:
        index, offset = divmod(start, stride)
        if offset or stop - start < stride:
            chunk = read_row_range(values[:, index], offset, min(stride, offset + stop - start))
        else:
            chunk = values[:, index : stop // stride].reshape(len(values), -1, values.shape[-1])
        chunks.append(chunk)
        start += chunk.shape[1]
    return concatenate_arrays(chunks, axis=1)


def gather_rows(values: Array, row_indices: np.ndarray) -> Array:
    """Return (members, rows, classes) of `values`, for `row_indices` in any order."""
    if (np.diff(row_indices) == 1).all():
        return read_row_range(values, int(row_indices[0]), int(row_indices[-1]) + 1)
    if isinstance(values, ShardedArray):
        result = np.empty((len(values), len(row_indices), values.shape[-1]), values.arrays[0].dtype)
        shard_indices = values.row_offsets.searchsorted(row_indices, "right") - 1
        for shard_index in np.unique(shard_indices):
            in_shard = shard_indices == shard_index
            local_indices = row_indices[in_shard] - values.row_offsets[shard_index]
            result[:, in_shard] = gather_rows(values.arrays[shard_index], local_indices)
        return result
    flat = _flatten_row_axes(values)
    if isinstance(flat, np.ndarray) and flat.flags.c_contiguous and flat.flags.aligned:
        return flat.take(row_indices, axis=1)
    return values[:, *np.unravel_index(row_indices, values.shape[1:-1])]


def concatenate_arrays(arrays: list[Array], axis: int = 0) -> Array:
    """Concatenate `arrays`, without copying if there is only one."""
    first = arrays[0]
    return first if len(arrays) == 1 else get_namespace(first).concatenate(arrays, axis=axis)


def _flatten_row_axes(values: Array) -> Array | None:
    """Return a (members, rows, classes) view, or None if that would require a copy."""
    shape = (len(values), math.prod(values.shape[1:-1]), values.shape[-1])
    with contextlib.suppress(ValueError, RuntimeError):
        return values.view(shape) if is_tensor(values) else values.reshape(shape, copy=False)
    return None
