"""Array operations that differ between NumPy and torch, or that depend on the memory layout.

The class axis is always last. A NumPy block with few classes may store each class as a contiguous
vector of rows ("class-major"), because NumPy reductions are slow along short axes.
"""

import sys
from typing import Any

import numpy as np

type Array = Any
"""A NumPy array or a torch tensor."""


MAX_CLASS_MAJOR_CLASS_COUNT = 32
_TRANSPOSE_CHUNK_SIZE = 1 << 16
_SUM_CHUNK_SIZE = 256


def is_tensor(value: object) -> bool:
    """Return whether `value` is a torch tensor, without importing torch."""
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.Tensor)


def get_namespace(array: Array) -> Any:
    """Return the array library of `array`: `numpy` or `torch`."""
    return np if isinstance(array, (np.ndarray, np.generic)) else sys.modules["torch"]


def cast_array(array: Array, dtype: str) -> Array:
    """Cast `array` to `dtype`, copying only if its dtype differs."""
    xp = get_namespace(array)
    return array.astype(dtype, copy=False) if xp is np else array.to(getattr(xp, dtype))


def optimize_layout(block: Array) -> Array:
    """Return a (members, rows, classes) block in the fastest memory layout for its shape."""
    if get_namespace(block) is not np:
        return block
    _, row_count, class_count = block.shape
    if class_count <= min(row_count, MAX_CLASS_MAJOR_CLASS_COUNT):
        return block if block.swapaxes(1, 2).flags.c_contiguous else _copy_class_major(block)
    # NumPy uses pairwise summation, which is accurate, only along the contiguous axis.
    return block if block.flags.aligned and not _is_class_major(block) else block.copy()


def find_top_class(array: Array) -> tuple[Array, Array]:
    """Return the index of each row's first maximum, and that maximum (NaN if any value is NaN)."""
    if get_namespace(array) is not np:
        maximum, top_class = array.max(dim=-1)
        return top_class, maximum
    if not _is_class_major(array):
        top_class = array.argmax(axis=-1)
        return top_class, array[*np.indices(top_class.shape, sparse=True), top_class]
    # `argmax` would copy the block to row-major order. The first match has the highest rank.
    class_count, maximum = array.shape[-1], array.max(axis=-1)
    ranks = np.arange(class_count - 1, -1, -1, dtype=np.min_scalar_type(class_count))
    matches = (array == maximum[..., None]).view(np.uint8)
    return class_count - 1 - (matches * ranks).max(axis=-1), maximum


def gather_class(block: Array, class_indices: Array) -> Array:
    """Select one class per row: (members, rows, classes) to (members, rows)."""
    xp = get_namespace(block)
    row_indices = xp.arange(len(class_indices), device=block.device)
    if xp is np and block.swapaxes(1, 2).flags.c_contiguous:
        flattened = block.swapaxes(1, 2).reshape(len(block), -1)
        return flattened.take(class_indices.astype(np.intp) * len(row_indices) + row_indices, 1)
    return block[:, row_indices, class_indices]


def sum_without_top(weights: Array, top_class: Array) -> Array:
    """Sum each row of `weights`, excluding `top_class`, whose weight must be 1."""
    if get_namespace(weights) is not np:
        return weights.scatter(-1, top_class[..., None], 0.0).sum(dim=-1)
    if _is_class_major(weights):
        class_indices = np.arange(weights.shape[-1], dtype=top_class.dtype)
        return dot(weights, (class_indices[:, None] != top_class[..., None, :]).swapaxes(-1, -2))
    top_indices = (*np.indices(top_class.shape, sparse=True), top_class)
    weights[top_indices] = 0
    total = sum_classes(weights)
    weights[top_indices] = 1
    return total


def find_second_maximum(log_weights: Array, top_class: Array) -> Array:
    """Return each row's maximum, excluding `top_class`, whose log-weight must be 0."""
    if get_namespace(log_weights) is not np:
        return log_weights.scatter(-1, top_class[..., None], -np.inf).amax(dim=-1)
    top_indices = (np.arange(len(top_class)), top_class)
    log_weights[top_indices] = -np.inf
    maximum = log_weights.max(axis=-1)
    log_weights[top_indices] = 0
    return maximum


def sum_weighted_members(block: Array, weights: Array) -> Array:
    """Sum a (members, rows, classes) block over the members, with (members, rows) `weights`."""
    if get_namespace(block) is np:
        return np.einsum("mrk,mr->rk", block, weights)
    return (block * weights[..., None]).sum(dim=0)


def sort_classes(array: Array) -> Array:
    """Sort each row in ascending order."""
    return np.sort(array, axis=-1) if get_namespace(array) is np else array.sort(dim=-1).values


def sum_classes(array: Array) -> Array:
    """Sum over the class axis."""
    return _sum_products(array) if get_namespace(array) is np else array.sum(dim=-1)


def sum_weighted_classes(weights: Array, values: Array) -> Array:
    """Return `dot(weights, values)`, with 0 * inf defined as 0."""
    total, xp = dot(weights, values), get_namespace(weights)
    return dot(weights, xp.where(weights == 0, 0, values)) if xp.isnan(total).any() else total


def dot(left: Array, right: Array) -> Array:
    """Sum `left * right` over the class axis.

    This avoids matrix products: BLAS sums a long row sequentially, and a GPU may round to TF32.
    """
    return _sum_products(left, right) if get_namespace(left) is np else (left * right).sum(dim=-1)


def log1p(array: Array) -> Array:
    """Return ln(1 + x), for x >= 0."""
    if get_namespace(array) is not np:
        return array.log1p()
    # `np.log1p` is not vectorized on most CPUs. The second term corrects the rounding of 1 + x.
    rounded = 1 + array
    return np.log(rounded) + (array - (rounded - 1)) / rounded


def _sum_products(*factors: np.ndarray) -> Array:
    """Sum in short chunks with `einsum`, which is twice as fast as `sum` but not pairwise."""
    subscripts = f"{','.join(['...k'] * len(factors))}->..."
    chunk_count = factors[0].shape[-1] // _SUM_CHUNK_SIZE
    end = chunk_count * _SUM_CHUNK_SIZE
    total = np.einsum(subscripts, *(factor[..., end:] for factor in factors))
    if chunk_count:
        shape = (chunk_count, _SUM_CHUNK_SIZE)
        chunks = (factor[..., :end].reshape(factor.shape[:-1] + shape) for factor in factors)
        total += np.einsum(subscripts, *chunks).sum(axis=-1)
    return total


def _copy_class_major(block: np.ndarray) -> np.ndarray:
    member_count, row_count, class_count = block.shape
    copy = np.empty((member_count, class_count, row_count), block.dtype).swapaxes(1, 2)
    # NumPy reads the source once per class, so each chunk must fit in the CPU cache.
    step = _TRANSPOSE_CHUNK_SIZE // class_count
    for start in range(0, row_count, step):
        copy[:, start : start + step] = block[:, start : start + step]
    return copy


def _is_class_major(array: Array) -> bool:
    return bool(array.ndim > 1 and array.strides[-1] != array.itemsize)
