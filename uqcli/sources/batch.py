"""A batch: the same rows of one model, or of two that are compared, with their labels."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from uqcli.functional.arrays import is_tensor
from uqcli.sources.model_outputs import Block, ModelOutputs


class OutputBatch(NamedTuple):
    """Views of stored values, which the thread or device that scores them decodes."""

    models: Sequence[ModelOutputs]
    labels: np.ndarray | None = None

    @property
    def row_count(self) -> int:
        return self.models[0].row_count

    @property
    def values_per_row(self) -> int:
        return self.models[0].logit_count * sum(model.member_count for model in self.models)

    @property
    def has_tensors(self) -> bool:
        """Whether all values are torch tensors, which are scored without a copy to the host."""
        return all(is_tensor(array.values) for model in self.models for array in model.arrays)

    def count_rows(self, value_count: int) -> int:
        """Return the number of rows that hold about `value_count` values."""
        return max(1, value_count // self.values_per_row)

    def select_rows(self, indices: np.ndarray) -> OutputBatch:
        """Return the rows at `indices`, without reading them."""
        labels = None if self.labels is None else self.labels[indices]
        return OutputBatch([model.select_rows(indices) for model in self.models], labels)

    def read_blocks(
        self, start: int, stop: int, group_size: int | None = None, *, to_host: bool = True
    ) -> list[Block]:
        """Return a block per model. `stop` may exceed `row_count`."""
        stop = min(stop, self.row_count)
        return [model.read_block(start, stop, group_size, to_host=to_host) for model in self.models]

    def get_labels(self, start: int, stop: int) -> np.ndarray | None:
        return None if self.labels is None else self.labels[start:stop]
