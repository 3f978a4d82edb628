"""The CPU executor: NumPy on cache-sized blocks, with a thread per core."""

import math
from collections.abc import Callable, Generator
from itertools import batched, chain
from typing import NamedTuple
lazy from concurrent.futures import ThreadPoolExecutor

import numpy as np

from uqcli.config.types import Columns
from uqcli.runtime.threads import get_core_count, retain_freed_memory
from uqcli.sources.batch import OutputBatch

type Scorer = Callable[..., Columns]
"""Takes a block per model, and `labels`."""

# Larger blocks leave the cache; with smaller ones, threads contend for the GIL.
_MIN_BLOCK_VALUE_COUNT, _MAX_BLOCK_VALUE_COUNT = 1 << 17, 1 << 20
_MAX_BLOCKS_PER_TASK = 4
# At the worst case of about 100 bytes a value, this keeps the process under 300 MB.
_MAX_CONCURRENT_VALUE_COUNT = 1 << 21


class BlockPlan(NamedTuple):
    """How a batch is divided."""

    row_count: int
    group_size: int
    """The number of members that are decoded at once."""
    worker_count: int


def plan_blocks(batch: OutputBatch, thread_count: int) -> BlockPlan:
    """Size blocks for the cache, and use as many threads as the memory bound allows."""
    budget = max(_MAX_CONCURRENT_VALUE_COUNT // max(thread_count, 2), _MIN_BLOCK_VALUE_COUNT)
    row_count = batch.count_rows(min(budget, _MAX_BLOCK_VALUE_COUNT))
    logit_count = batch.models[0].logit_count
    group_size = max(1, budget // logit_count)
    block_size = min(row_count * batch.values_per_row, group_size * logit_count * len(batch.models))
    block_count = math.ceil(batch.row_count / row_count)
    worker_count = min(thread_count, _MAX_CONCURRENT_VALUE_COUNT // block_size, block_count)
    return BlockPlan(row_count, group_size, max(1, worker_count))


def score_on_threads(
    batch: OutputBatch, scorer: Scorer, thread_count: int | None = None
) -> Generator[Columns]:
    """Yield the columns of a batch of NumPy values, block by block."""
    row_count, group_size, worker_count = plan_blocks(batch, thread_count or get_core_count())
    starts = range(0, batch.row_count, row_count)
    if len(starts) > 1:
        retain_freed_memory()

    def score_rows(start: int) -> Columns:
        # Masks and invalid rows propagate as inf and NaN by design.
        with np.errstate(all="ignore"):
            # NumPy copies a broadcast operand into its buffer if several rows fit there.
            np.setbufsize(512)
            blocks = batch.read_blocks(start, start + row_count, group_size)
            return scorer(*blocks, labels=batch.get_labels(start, start + row_count))

    if worker_count == 1:
        yield from map(score_rows, starts)
        return
    # Waking this thread for every block would make the workers contend for the GIL.
    task_size = max(1, min(_MAX_BLOCKS_PER_TASK, len(starts) // (16 * worker_count)))
    tasks = (map(score_rows, task) for task in batched(starts, task_size, strict=False))
    with ThreadPoolExecutor(worker_count) as pool:
        yield from chain.from_iterable(pool.map(list, tasks, buffersize=2 * worker_count))
