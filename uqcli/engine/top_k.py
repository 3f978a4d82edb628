"""The most uncertain rows, selected from a stream of blocks."""

import math

import numpy as np

from uqcli.config.types import Columns
from uqcli.scores.registry import get_uncertainty


class TopRows:
    """Retains the columns of the `count` most uncertain rows, and the earliest among ties."""

    def __init__(self, score_name: str, count: int) -> None:
        self._score_name, self._count = score_name, count
        self._threshold = -math.inf
        self._candidates: list[Columns] = []
        self._candidate_count = 0

    def add_block(self, start: int, block: Columns) -> None:
        """Add a block whose first row is `start`. Blocks must arrive in order."""
        if not self._count:
            return
        indices = np.flatnonzero(get_uncertainty(block, self._score_name) > self._threshold)
        if len(indices):
            selected = {name: values[indices] for name, values in block.items()}
            self._candidates.append({"row": start + indices} | selected)
            self._candidate_count += len(indices)
        if self._candidate_count > 2 * self._count:
            self._threshold = get_uncertainty(self.select_columns(), self._score_name)[-1]

    def select_columns(self) -> Columns:
        """Return the top rows so far, highest first, with their indices in the column `row`."""
        if not (blocks := self._candidates):
            return {}
        merged = {name: np.concatenate([block[name] for block in blocks]) for name in blocks[0]}
        scores = get_uncertainty(merged, self._score_name)
        # A stable sort of a whole block would take as long as scoring it.
        indices = np.flatnonzero(scores >= np.sort(scores)[-self._count :][0])
        order = indices[np.argsort(-scores[indices], kind="stable")[: self._count]]
        self._candidates = [{name: values[order] for name, values in merged.items()}]
        self._candidate_count = len(order)
        return self._candidates[0]
