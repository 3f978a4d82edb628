"""The outputs and annotations in one file, and the options that select them."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from uqcli.config.types import Kind, Role
from uqcli.errors import InputError
from uqcli.functional.arrays import Array

type Entries = dict[str, np.ndarray]
"""Columns or tensors by name. An empty cell is "" or NaN."""


class TensorSelection(NamedTuple):
    """The tensors or columns to read from a file."""

    key: str | None = None
    columns: Sequence[str] = ()
    preferred_names: Sequence[str] = ()
    """The kinds to prefer if the file holds several."""
    annotation_names: Mapping[Role, str] = frozendict()
    """Tensors or columns to read instead of those with the default names."""
    kind: Kind | None = None
    """The value of `--kind`."""
    class_names: Sequence[str] = ()
    """The value of `--classes`."""
    allow_top_class: bool = False
    """Whether the caller accepts predictions of the top class only."""


class RowAnnotation(NamedTuple):
    """The labels, ids or mask of the rows."""

    name: str
    values: np.ndarray
    is_index: bool = False
    """Whether the values are the index of a table, which may be positional."""
    error: InputError | None = None
    """The error to raise if the values are used, because their role is ambiguous."""


class TopClassColumns(NamedTuple):
    """The predicted classes and correctness flags that accompany top-class confidences."""

    predictions: RowAnnotation | None
    flags: RowAnnotation | None


class StoredOutputs(NamedTuple):
    """The selected tensor or columns of a file."""

    path: str
    key: str
    values: Array
    dtype: str
    declared_kind: Kind | None = None
    """The kind in the metadata that `uq` writes."""
    named_kind: Kind | None = None
    """The kind that the name of the tensor or columns implies."""
    declared_axes: str | None = None
    annotations: Mapping[Role, RowAnnotation] = frozendict()
    columns: Sequence[str] = ()
    """The selected column names, if the file is a table."""
    class_names: Sequence[str] = ()
    contents: Sequence[str] = ()
    """The names of all tensors or columns in the file."""
    is_stacked_list: bool = False
    """Whether the first axis comes from stacking a list of arrays, which may be batches."""
    is_converted: bool = False
    """Whether `values` differ from the stored values."""
    output_class: str | None = None
    """The class that a single output column describes, if known."""
    has_class_order: bool = True
    """Whether the file defines the order of `class_names`, so that labels may be indices."""
    class_order_error: InputError | None = None
    """The error to raise if labels are used, because the file contradicts the class order."""
    top_class: TopClassColumns | None = None
    """Set if `values` are the confidences of the predicted classes."""
    notes: Sequence[str] = ()
    label_notes: Sequence[str] = ()
    """Notes that apply only if the stored labels are used."""

    @property
    def name(self) -> str:
        return f"{self.path} (tensor '{self.key}')" if self.key and not self.columns else self.path

    def get_annotation(self, role: Role) -> np.ndarray | None:
        return self.annotations[role].values if role in self.annotations else None

    def replace_values(self, values: np.ndarray) -> StoredOutputs:
        return self._replace(values=values, dtype=values.dtype.name, is_converted=True)

    def add_note(self, note: str) -> StoredOutputs:
        return self._replace(notes=[*self.notes, note])
