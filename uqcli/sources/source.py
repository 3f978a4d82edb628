"""The protocol through which the engine reads outputs, and its implementation for arrays."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Protocol

import numpy as np

from uqcli.config.execution import ExecutionConfig
from uqcli.errors import InputError
from uqcli.sources.batch import OutputBatch
from uqcli.sources.metadata import InputMetadata
from uqcli.sources.rows import RowIndex
lazy from uqcli.sources.invalid_rows import build_invalid_row_error
lazy from uqcli.sources.partitions import partition_batch

type Partition = Callable[[], OutputBatch]
"""A picklable function that loads some rows on a Dask worker."""


class OutputSource(Protocol):
    """Outputs in files or arrays, or outputs that models compute as they are read.

    Row indices count the scored rows only.
    """

    @property
    def metadata(self) -> InputMetadata: ...

    @property
    def execution(self) -> ExecutionConfig:
        """Where the outputs are scored."""

    @property
    def sample(self) -> OutputBatch:
        """At least the first row."""

    def iterate_batches(self) -> Iterator[OutputBatch]:
        """Yield all rows, in order."""

    def create_partitions(self, min_count: int) -> Iterator[Partition]:
        """Yield all rows, in order, in at least `min_count` parts if there are enough."""

    def materialize_outputs(self) -> ArraySource:
        """Return a source with random access, for analyses that take several passes."""

    def select_candidate(self, index: int) -> OutputSource:
        """Return the pair of the first model and of the candidate `index` after it."""

    def get_sequence_indices(self, start: int, stop: int) -> np.ndarray:
        """Return the index along the first row axis, for rows of the current batch."""

    def build_row_error(self, row_index: int) -> InputError:
        """Explain why a row of the current batch has no valid score."""


@dataclass(frozen=True)
class ArraySource:
    """Outputs in memory or in memory-mapped files."""

    sample: OutputBatch
    """All rows."""
    metadata: InputMetadata
    execution: ExecutionConfig

    def iterate_batches(self) -> Iterator[OutputBatch]:
        yield self.sample

    def create_partitions(self, min_count: int) -> Iterator[Partition]:
        return partition_batch(self.sample, min_count)

    def materialize_outputs(self) -> ArraySource:
        return self

    def select_candidate(self, index: int) -> ArraySource:
        reference, candidates = self.sample.models
        models = [reference, candidates._replace(arrays=[candidates.arrays[index]])]
        metadata = self.metadata.select_candidate(index)
        return ArraySource(self.sample._replace(models=models), metadata, self.execution)

    def get_sequence_indices(self, start: int, stop: int) -> np.ndarray:
        return compute_sequence_indices(self.metadata.row_index, start, stop)

    def build_row_error(self, row_index: int) -> InputError:
        return build_invalid_row_error(self.sample.models, row_index)

    def replace_batch(self, batch: OutputBatch) -> ArraySource:
        """Return a source of a few rows, or of derived values, which is scored on the CPU."""
        metadata = replace(self.metadata, row_count=batch.row_count)
        return ArraySource(batch, metadata, self.execution.restrict_to_cpu())


def compute_sequence_indices(row_index: RowIndex, start: int, stop: int) -> np.ndarray:
    """Return the index along the first row axis of the scored rows `start` to `stop`."""
    stored = np.arange(start, stop) if row_index.indices is None else row_index.indices[start:stop]
    return stored // math.prod(row_index.shape[1:])
