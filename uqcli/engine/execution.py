"""Selecting an executor, and gathering the blocks that it yields."""

from collections.abc import Generator, Iterable
from functools import partial

import numpy as np

from uqcli.config.types import Columns
from uqcli.engine.threads import Scorer, score_on_threads
from uqcli.functional.arrays import get_namespace
from uqcli.runtime.devices import select_device
from uqcli.sources.batch import OutputBatch
from uqcli.sources.source import OutputSource, Partition
lazy from uqcli.engine.cluster import map_on_cluster
lazy from uqcli.engine.device import score_on_device


def iterate_blocks(source: OutputSource, scorer: Scorer) -> Generator[Columns]:
    """Yield the columns of all rows of `source`, block by block and in order."""
    execution = source.execution
    if execution.scheduler is not None:
        function = partial(_score_partition, scorer=scorer, device=execution.device)
        yield from map_on_cluster(execution.scheduler, function, source.create_partitions)
        return
    for batch in source.iterate_batches():
        yield from _score_batch(batch, scorer, execution.device, execution.thread_count)
        # One batch of a language model's outputs can take gigabytes.
        del batch


def gather_columns(blocks: Iterable[Columns], row_count: int | None) -> Columns:
    """Concatenate `blocks`. With a known `row_count`, no block outlives its iteration."""
    if row_count is None:
        blocks = list(blocks)
        return {name: np.concatenate([block[name] for block in blocks]) for name in blocks[0]}
    columns: Columns = {}
    start = stop = 0
    for block in blocks:
        for name, values in block.items():
            if name not in columns:
                shape, xp = (row_count, *values.shape[1:]), get_namespace(values)
                columns[name] = xp.empty(shape, dtype=values.dtype, device=values.device)
            stop = start + len(values)
            columns[name][start:stop] = values
        start = stop
    return columns


def _score_batch(
    batch: OutputBatch, scorer: Scorer, device: str, thread_count: int | None
) -> Generator[Columns]:
    if device == "cpu":
        return score_on_threads(batch, scorer, thread_count)
    return score_on_device(batch, scorer, device)


def _score_partition(load_batch: Partition, scorer: Scorer, device: str) -> Columns:
    batch = load_batch()
    return gather_columns(_score_batch(batch, scorer, select_device(device), 1), batch.row_count)
