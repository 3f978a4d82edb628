"""The outputs of one model or of an ensemble, decoded in blocks."""

import math
from collections.abc import Callable, Iterator, Sequence
from itertools import groupby
from typing import NamedTuple

import numpy as np

from uqcli.config.types import Kind, Precision
from uqcli.functional.arrays import Array, optimize_layout
from uqcli.functional.kinds import convert_to_evidence, convert_to_logits, expand_binary_outputs
from uqcli.io.dtypes import promote_to_float, to_numpy
from uqcli.sources.arrays import concatenate_arrays, gather_rows, read_row_range


class Origin(NamedTuple):
    """The location of stored values, for error messages and for reopening in another process."""

    paths: Sequence[str] = ()
    """One file, or its shards."""
    key: str = ""
    axes: tuple[str, ...] = ()
    columns: Sequence[str] = ()
    """The table columns or converted tensor, whose values exist only in this process."""


class MemberArray(NamedTuple):
    """The undecoded values of the members in one file or array."""

    values: Array
    """Shape (members, *row axes, classes). A tensor stays on its device until it is read."""
    dtype: str
    kind: Kind = "logits"
    name: str = ""
    origin: Origin = Origin()
    row_indices: np.ndarray | None = None
    """The indices of the selected rows, in order, or None for all rows."""

    @property
    def row_shape(self) -> tuple[int, ...]:
        """The shape of the stored row axes, regardless of `row_indices`."""
        return tuple(self.values.shape[1:-1])

    @property
    def row_count(self) -> int:
        return math.prod(self.row_shape) if self.row_indices is None else len(self.row_indices)

    def get_stored_index(self, row_index: int) -> int:
        """Return the index of a selected row among all stored rows."""
        return int(row_index if self.row_indices is None else self.row_indices[row_index])

    def select_rows(self, row_indices: np.ndarray) -> MemberArray:
        """Return a subset of the rows, without copying values."""
        current = self.row_indices
        return self._replace(row_indices=row_indices if current is None else current[row_indices])

    def read_rows(self, start: int, stop: int, *, to_host: bool = True) -> MemberArray:
        """Return a range of the selected rows, with shape (members, rows, classes)."""
        if self.row_indices is None:
            values = read_row_range(self.values, start, stop)
        else:
            values = gather_rows(self.values, self.row_indices[start:stop])
        return self._replace(values=to_numpy(values) if to_host else values, row_indices=None)

    def select_members(self, start: int, stop: int) -> MemberArray:
        return self._replace(values=self.values[start:stop])

    def load_values(self) -> np.ndarray:
        """Return all stored rows as float64, with shape (members, rows, classes)."""
        values = to_numpy(read_row_range(self.values, 0, math.prod(self.row_shape)))
        return np.asarray(promote_to_float(values, self.dtype), np.float64)

    def replace_values(self, values: np.ndarray) -> MemberArray:
        """Return the array with `values` that were converted in memory."""
        origin = self.origin._replace(columns=self.origin.columns or [self.origin.key or self.name])
        return self._replace(values=values, dtype=values.dtype.name, origin=origin)

    def to_float(self) -> Array:
        """Return the values of a row range as float32 or float64."""
        return optimize_layout(promote_to_float(self.values, self.dtype))


class ModelOutputs(NamedTuple):
    """Arrays with the same rows and classes, whose members form one model or ensemble."""

    arrays: Sequence[MemberArray]
    floor: float | None = None
    is_binary: bool = False
    """Whether each stored column is the output of a binary classifier."""

    @property
    def member_count(self) -> int:
        return sum(len(array.values) for array in self.arrays)

    @property
    def row_shape(self) -> tuple[int, ...]:
        return self.arrays[0].row_shape

    @property
    def row_count(self) -> int:
        return self.arrays[0].row_count

    @property
    def column_count(self) -> int:
        return int(self.arrays[0].values.shape[-1])

    @property
    def is_multilabel(self) -> bool:
        return self.is_binary and self.column_count > 1

    @property
    def class_count(self) -> int:
        """The number of classes, or of outputs for a multi-label model."""
        return max(2, self.column_count) if self.is_binary else self.column_count

    @property
    def logit_count(self) -> int:
        """The number of decoded logits per row and member."""
        return 2 * self.column_count if self.is_binary else self.column_count

    @property
    def kinds(self) -> list[Kind]:
        return list(dict.fromkeys(array.kind for array in self.arrays))

    def select_rows(self, row_indices: np.ndarray | None) -> ModelOutputs:
        """Return a subset of the rows, or all rows for None."""
        if row_indices is None:
            return self
        return self._replace(arrays=[array.select_rows(row_indices) for array in self.arrays])

    def read_block(
        self, start: int, stop: int, group_size: int | None = None, *, to_host: bool = True
    ) -> Block:
        """Return rows `start` to `stop`, to be decoded at most `group_size` members at a time."""
        arrays = [array.read_rows(start, stop, to_host=to_host) for array in self.arrays]
        if group_size is None or group_size >= self.member_count:
            return Block(self, [arrays])
        return Block(self, list(_group_members(arrays, group_size)))


class Block:
    """A range of rows. Iteration yields the logits of one group of members at a time."""

    def __init__(self, model: ModelOutputs, groups: list[list[MemberArray]]) -> None:
        self._model, self._groups = model, groups
        self.member_count = model.member_count

    def __len__(self) -> int:
        return len(self._groups)

    def __iter__(self) -> Iterator[Array]:
        return self._decode_groups(self._decode_logits)

    def iterate_evidence(self) -> Iterator[Array]:
        """Yield the evidence of one group of members at a time."""
        return self._decode_groups(lambda array: convert_to_evidence(array.to_float(), array.kind))

    def map_values(self, function: Callable[[MemberArray], Array]) -> Block:
        """Return the block with the values of each array replaced by `function(array)`."""
        groups = [[a._replace(values=function(a)) for a in group] for group in self._groups]
        return Block(self._model, groups)

    def _decode_groups(self, decode: Callable[[MemberArray], Array]) -> Iterator[Array]:
        for group in self._groups:
            yield optimize_layout(concatenate_arrays(list(map(decode, _merge_arrays(group)))))

    def _decode_logits(self, array: MemberArray) -> Array:
        values = array.to_float()
        if self._model.is_binary:
            values = expand_binary_outputs(values, array.kind)
        return convert_to_logits(values, array.kind, self._model.floor)


def get_result_precision(models: Sequence[ModelOutputs]) -> Precision:
    """Return float64 if any input is float64, otherwise float32."""
    dtypes = {array.dtype for model in models for array in model.arrays}
    return "float64" if "float64" in dtypes else "float32"


def _group_members(arrays: list[MemberArray], group_size: int) -> Iterator[list[MemberArray]]:
    """Yield the members of `arrays` in groups of at most `group_size`."""
    group: list[MemberArray] = []
    member_count = 0
    for array in arrays:
        for start in range(0, len(array.values), group_size):
            members = array.select_members(start, start + group_size)
            if member_count + len(members.values) > group_size:
                yield group
                group, member_count = [], 0
            group.append(members)
            member_count += len(members.values)
    yield group


def _merge_arrays(arrays: list[MemberArray]) -> Iterator[MemberArray]:
    """Concatenate adjacent arrays of the same dtype and kind, to decode them in one step."""
    for _, (first, *rest) in groupby(arrays, lambda a: (a.values.dtype, a.dtype, a.kind)):
        yield first._replace(values=concatenate_arrays([a.values for a in (first, *rest)]))
