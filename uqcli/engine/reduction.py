"""Reducing the scores of tokens or pixels to one score per sequence or image."""

import numpy as np

from uqcli.config.types import Columns, Reduce
from uqcli.scores.registry import COMPLEMENTS
from uqcli.sources.rows import RowIndex


class SequenceReducer:
    """Reduces a stream of blocks over all row axes but the first."""

    def __init__(self, reduction: Reduce) -> None:
        self._reduction = reduction
        self._blocks: list[Columns] = []

    def add_block(self, sequence_indices: np.ndarray, block: Columns) -> None:
        """Add a block. Blocks must arrive in order."""
        index_columns = {"sequence": sequence_indices, "count": np.ones_like(sequence_indices)}
        self._blocks.append(self._reduce_block(block | index_columns))

    def finalize_columns(self, row_index: RowIndex, precision: str) -> tuple[Columns, RowIndex]:
        """Return the columns and the index of the sequences that have a scored row."""
        merged = {name: np.concatenate([b[name] for b in self._blocks]) for name in self._blocks[0]}
        columns = self._reduce_block(merged)
        indices, counts = columns.pop("sequence"), columns.pop("count")
        for name, values in columns.items():
            # A sum of confidences would grow with the length of even a certain sequence.
            is_probability = name in COMPLEMENTS or name in COMPLEMENTS.values()
            is_mean = self._reduction == "mean" or (self._reduction == "sum" and is_probability)
            if values.dtype.kind == "f":
                columns[name] = (values / counts if is_mean else values).astype(precision)
        ids, shape = row_index.ids, row_index.shape
        ids = None if ids is None else ids[:: len(ids) // shape[0]]
        return columns, row_index._replace(ids=ids, indices=indices, shape=shape[:1])

    def _reduce_block(self, block: Columns) -> Columns:
        starts = np.flatnonzero(np.diff(block["sequence"], prepend=-1))
        return {
            name: self._select_ufunc(name, values).reduceat(
                values, starts, dtype=np.float64 if values.dtype.kind == "f" else values.dtype
            )
            for name, values in block.items()
        }

    def _select_ufunc(self, name: str, values: np.ndarray) -> np.ufunc:
        if values.dtype == bool:
            return np.logical_and
        if name == "sequence":
            return np.maximum
        if name == "count" or self._reduction != "max":
            return np.add
        # The most uncertain row has the lowest confidence.
        return np.minimum if name in COMPLEMENTS else np.maximum
