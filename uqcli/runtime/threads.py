"""CPU thread pools and allocator settings."""

import os
from collections.abc import Callable, Sequence
lazy from concurrent.futures import ThreadPoolExecutor

import numpy as np

_MIN_PARALLEL_ROW_COUNT = 1 << 17


def get_core_count() -> int:
    """Return the number of cores that this process may run on."""
    return os.process_cpu_count() or 1


def map_columns[T](
    names: Sequence[str], function: Callable[[str], T], row_count: int, thread_count: int | None
) -> dict[str, T]:
    """Apply `function` to each column name, on threads if `row_count` justifies their overhead."""
    worker_count = min(thread_count or get_core_count(), len(names))
    if worker_count == 1 or row_count < _MIN_PARALLEL_ROW_COUNT:
        return {name: function(name) for name in names}
    with ThreadPoolExecutor(worker_count) as pool:
        return dict(zip(names, pool.map(function, names), strict=True))


def retain_freed_memory() -> None:
    """Let each block reuse the memory of the previous one, rather than fault in new pages.

    Glibc returns freed memory to the system above a threshold, which it raises to twice the size
    of the largest mapping freed so far (mallopt(3), M_MMAP_THRESHOLD). This one is never written.
    """
    np.empty(30 << 20, np.uint8)
