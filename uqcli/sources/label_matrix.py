"""Labels with one column per class, and booleans stored as text."""

import re
from collections.abc import Sequence

import numpy as np

from uqcli.sources import roles
lazy from uqcli.io.tables import get_complete_column


def build_label_matrix(
    cells: dict[str, np.ndarray], columns: Sequence[str], class_names: Sequence[str], path: str
) -> np.ndarray | None:
    """Return one-hot, multi-hot or soft labels, or None if `columns` hold other values.

    The result has the order of `class_names`, if the column names contain them.
    """
    matches = [_find_class_column(columns, class_name) for class_name in class_names]
    if matches and all(matches) and len(set(matches)) == len(columns):
        columns = list(filter(None, matches))
    arrays = [parse_booleans(get_complete_column(cells, name, path)) for name in columns]
    if any(array.dtype == object or array.ndim > 1 or (array > 1).any() for array in arrays):
        return None
    return np.column_stack(arrays)


def parse_booleans(values: np.ndarray, *, allow_yes_no: bool = False) -> np.ndarray:
    """Return text that is all True and False, in any letter case, as 1 and 0, or else `values`."""
    if values.dtype.kind not in "OU":
        return values
    false_words, true_words = zip(*roles.BINARY_CLASS_NAMES[: 2 + allow_yes_no], strict=True)
    words = {text: str(text).lower() for text in set(values.ravel().tolist())}
    if not set(words.values()) <= {*false_words, *true_words}:
        return values
    return np.isin(values, [text for text in words if words[text] in true_words]).astype(np.int64)


def _find_class_column(columns: Sequence[str], class_name: str) -> str | None:
    """Return the column whose name is `class_name`, or starts or ends with that word."""
    word = re.escape(roles.normalize_name(class_name))
    matches = roles.filter_names(columns, word) or roles.filter_names(
        columns, f".*_{word}|{word}_.*"
    )
    return min(matches, key=len, default=None)
