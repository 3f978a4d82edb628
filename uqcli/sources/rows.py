"""Selection of the rows to score, and their indices and ids in the output."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from uqcli.config.types import Columns
from uqcli.errors import InputError, format_count
from uqcli.sources.ids import decode_bytes
from uqcli.sources.labels import IGNORE_INDEX, are_class_indices, parse_flags


class RowIndex(NamedTuple):
    """The class names, ids and stored indices that identify the scored rows."""

    class_names: Sequence[str] = ()
    ids: np.ndarray | None = None
    """One id per stored row, or per entry of the first row axis."""
    indices: np.ndarray | None = None
    """The stored index of each scored row, or None if all rows are scored."""
    shape: tuple[int, ...] = ()
    """The shape of the stored row axes."""

    def annotate_columns(self, columns: Columns, rows: np.ndarray | None = None) -> Columns:
        """Add `row`, `class` and `id` to the `columns` of `rows`, by default all scored rows.

        Scalar columns come first, then the text columns, then the array columns.
        """
        if rows is None:
            rows = np.arange(len(next(iter(columns.values()))))
        stored_indices = rows if self.indices is None else self.indices[rows]
        leading = {"row": stored_indices}
        leading |= {k: v for k, v in columns.items() if v.ndim == 1 or k == "prediction"}
        if np.ndim(columns.get("prediction", 0)) == 1 and not are_class_indices(self.class_names):
            # `NO_PREDICTION` indexes the last entry.
            leading["class"] = np.array([*self.class_names, ""], object)[columns["prediction"]]
        if self.ids is not None:
            leading["id"] = self.ids[stored_indices // (math.prod(self.shape) // len(self.ids))]
        return leading | columns | {"row": stored_indices}

    def find_sequence_starts(self) -> np.ndarray | None:
        """Return the first scored row of each sequence or image, or None for one row axis."""
        if len(self.shape) < 2:
            return None
        starts = np.arange(self.shape[0]) * math.prod(self.shape[1:])
        if self.indices is None:
            return starts
        starts = np.unique(self.indices.searchsorted(starts))
        return starts[starts < len(self.indices)]


def validate_ids(ids: np.ndarray, row_shape: tuple[int, ...], input_name: str) -> np.ndarray:
    """Return `ids` as integers or strings, one per row or per entry of the first row axis."""
    if ids.size not in (math.prod(row_shape), *row_shape[:1]):
        raise InputError(
            f"{input_name} has {format_count(math.prod(row_shape), 'row')}, but its ids have shape "
            f"{ids.shape}.",
            "Provide one id per row, or per sequence or image.",
        )
    ids = decode_bytes(ids)
    is_supported = ids.dtype.kind in "iuO" and ids.dtype.isnative
    return ids.ravel() if is_supported else ids.ravel().astype(str).astype(object)


def validate_mask(mask: np.ndarray, row_shape: tuple[int, ...], input_name: str) -> np.ndarray:
    """Return `mask` as booleans of `row_shape`. A value per sequence or image is broadcast."""
    if mask.shape == row_shape[:1]:
        mask = np.broadcast_to(mask.reshape(-1, *[1] * (len(row_shape) - 1)), row_shape)
    if mask.shape not in (row_shape, (*row_shape, 1), (math.prod(row_shape),)):
        hint = " For one model's sequences, pass --axes row,row,class."
        raise InputError(
            f"{input_name} has rows of shape {row_shape}, but its mask has shape {mask.shape}.",
            f"Provide one value per row.{hint if mask.shape[1:] == row_shape else ''}",
        )
    if (flags := parse_flags(mask)) is None:
        raise InputError(
            f"The mask of {input_name} holds values other than 0 and 1.",
            "Use 1 or True to score a row, and 0 or False to exclude it.",
        )
    return flags.reshape(row_shape)


def select_scored_rows(
    row_shape: tuple[int, ...], labels: np.ndarray | None, mask: np.ndarray | None, shift: int
) -> np.ndarray | None:
    """Return the indices of the rows to score, or None for all. Row r has label r + `shift`."""
    length = row_shape[-1] if row_shape else 1
    if shift >= length:
        raise InputError(
            f"--shift {shift} must be less than the sequence length, {length}.", "Check --axes."
        )
    is_target = mask
    if labels is not None and labels.ndim == 1:
        is_labeled = labels != (str(IGNORE_INDEX) if labels.dtype == object else IGNORE_INDEX)
        is_target = is_labeled.reshape(row_shape) & (True if mask is None else mask)
    if not shift and (is_target is None or is_target.all()):
        return None
    is_scored = np.zeros(row_shape or 1, bool)
    is_scored[..., : length - shift] = is_target is None or np.atleast_1d(is_target)[..., shift:]
    row_indices = np.flatnonzero(is_scored if mask is None else is_scored & mask)
    if not len(row_indices):
        raise InputError(
            "The mask and the labels of -100 leave no row to score.",
            "In a mask, 1 keeps a row. --labels none and --mask none ignore stored annotations.",
        )
    return row_indices
