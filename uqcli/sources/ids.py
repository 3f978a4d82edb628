"""Matching of the rows of two files by id."""

from typing import NamedTuple

import numpy as np

from uqcli.sources.stored_outputs import RowAnnotation


class IdMatch(NamedTuple):
    """The result of looking up the ids of one file in another."""

    order: np.ndarray | None
    """The row index of each expected id, or -1. None if the ids are equal and in the same order."""
    has_duplicates: bool = False

    @property
    def is_complete(self) -> bool:
        return self.order is None or not (self.has_duplicates or (self.order < 0).any())


def match_ids(expected: np.ndarray, actual: np.ndarray) -> IdMatch:
    """Look up `expected` in `actual`. Ids of different types are compared as text."""
    if expected.dtype.kind != actual.dtype.kind:
        expected, actual = _format_ids(expected), _format_ids(actual)
    if np.array_equal(expected, actual):
        return IdMatch(None)
    indices = {value: index for index, value in enumerate(actual.tolist())}
    order = np.array([indices.get(value, -1) for value in expected.tolist()], int)
    return IdMatch(order, len(indices) < len(actual) or len(set(expected.tolist())) < len(expected))


def is_range_index(ids: RowAnnotation) -> bool:
    """Return whether `ids` is the default index of a table: 0, 1, 2 and so on."""
    is_integer_index = ids.is_index and ids.values.dtype.kind in "iu"
    return is_integer_index and np.array_equal(ids.values, np.arange(len(ids.values)))


def decode_bytes(values: np.ndarray) -> np.ndarray:
    """Return byte strings as UTF-8 text, with escapes that keep invalid bytes distinct."""
    is_bytes = values.dtype.kind == "S"
    return np.strings.decode(values, "utf-8", "backslashreplace") if is_bytes else values


def _format_ids(ids: np.ndarray) -> np.ndarray:
    are_integers = ids.dtype.kind == "f" and bool((ids == ids.round()).all())
    return decode_bytes(ids.astype(np.int64) if are_integers else ids).astype(str)
