"""Validation of labels, and their mapping to the classes of a model."""

import math
import re
from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np

from uqcli.errors import InputError, format_count, format_list
from uqcli.functional.kinds import SUM_TOLERANCE
from uqcli.io.metadata import INTEGER_PATTERN
from uqcli.sources.ids import decode_bytes
from uqcli.sources.label_matrix import parse_booleans

IGNORE_INDEX = -100
_MIN_CASED_LETTER_COUNT = 5


def are_class_indices(class_names: Sequence[str]) -> bool:
    """Return whether `class_names` are 0, 1, 2 and so on."""
    return all(name == str(index) for index, name in enumerate(class_names))


def reshape_labels(labels: np.ndarray, row_shape: tuple[int, ...], input_name: str) -> np.ndarray:
    """Return `labels` as (rows,) or (rows, columns). Text that is all integers is parsed."""
    row_count, is_numeric = math.prod(row_shape), labels.dtype.kind in "biuf"
    if is_numeric and labels.shape[:-1] == row_shape and labels.size > row_count:
        return labels.reshape(row_count, -1)
    if labels.size != row_count or (
        labels.ndim > 1 and labels.shape[: len(row_shape)] != row_shape
    ):
        shape = f" {row_shape}" if len(row_shape) > 1 else ""
        raise InputError(
            f"{input_name} has {format_count(row_count, 'row')}{shape}, but its labels have shape "
            f"{labels.shape}.",
            "For one model's sequences, pass --axes row,row,class."
            if labels.shape[1:] == row_shape
            else "Provide one label per row, in the same order.",
        )
    return labels.ravel() if is_numeric else normalize_labels(labels.ravel())


def validate_labels(labels: np.ndarray, row_shape: tuple[int, ...], input_name: str) -> np.ndarray:
    """Return one integer or string per row, from `labels` that may be one-hot, floats or bytes."""
    labels = reshape_labels(labels, row_shape, input_name)
    if labels.ndim > 1:
        if not (is_one_hot := _is_one_hot(labels)).all():
            raise InputError(
                f"The labels of {input_name} have {labels.shape[1]} columns, but row "
                f"{is_one_hot.argmin()} is not one-hot.",
                "Provide one class per row.",
            )
        labels = labels.argmax(axis=1)
    return labels if labels.dtype == object else _convert_to_integers(labels, input_name)


def encode_labels(
    labels: np.ndarray,
    class_count: int,
    class_names: Sequence[str],
    input_name: str,
    row_indices: np.ndarray | None,
) -> np.ndarray:
    """Return `labels` as class indices or distributions. Errors cite `row_indices`."""
    if labels.ndim > 1:
        return _encode_distributions(labels, class_count, input_name, row_indices)
    if (
        class_count == 2
        and labels.dtype.kind in "bO"
        and (flags := parse_booleans(labels)).dtype != object
    ):
        name_flags = parse_booleans(np.array(class_names, object))
        return np.asarray(flags != (name_flags.tolist() == [1, 0]), np.int64)
    if labels.dtype != object:
        labels = _convert_to_integers(labels, input_name, row_indices)
        # The columns p1, p2, p3 may have the labels 0, 1, 2 as well as 1, 2, 3.
        if "0" not in class_names and (labels == 0).any():
            class_names = ()
    class_names = class_names or [str(index) for index in range(class_count)]
    indices, unknown_labels = map_to_class_indices(labels, (), class_names)
    if not unknown_labels:
        return indices
    cause = f"{input_name} has {class_count:,} classes, but its labels include "
    cause += format_list(unknown_labels)
    if not are_class_indices(class_names):
        fix = f"Use: {format_list(class_names)}."
    elif labels.dtype == object:
        fix = "Name the classes, in the order of the outputs: --classes a,b,c."
    elif labels.min() >= 1 and labels.max() == class_count:
        cause, fix = f"{cause}: they seem to count from 1", "Subtract 1 from every label."
    else:
        fix = f"Use labels from 0 to {class_count - 1}, or -100 to exclude a row."
    raise InputError(f"{cause}.", fix)


def validate_multi_hot(labels: np.ndarray, output_count: int, input_name: str) -> np.ndarray:
    """Return the labels of a multi-label model as a (rows, outputs) matrix of 0 and 1."""
    if labels.shape[1:] != (output_count,) or not ((labels == 0) | (labels == 1)).all():
        raise InputError(
            f"{input_name} has {output_count:,} outputs per row, but its labels are not multi-hot.",
            f"With --multilabel, provide labels of 0 and 1 with shape (rows, {output_count}).",
        )
    return labels.astype(np.int64)


def list_class_names(labels: np.ndarray) -> list[str]:
    """Return sorted class names. Integers are indices, unless most indices would be unused.

    Names that differ only in letter case are one class, with the most frequent spelling, except
    in an alphabet that has both cases.
    """
    if labels.dtype.kind in "OU":
        spellings = [str(name) for name, _ in Counter(labels.ravel().tolist()).most_common()]
        names = {name.casefold(): name for name in reversed(spellings)}
        variants = set(spellings) - set(names.values())
        is_alphabet = sum(len(name) == 1 for name in variants) >= _MIN_CASED_LETTER_COUNT
        return sorted(spellings if is_alphabet else names.values())
    classes = np.unique(labels)
    if labels.dtype.kind == "i" and classes[0] >= 0 and classes[-1] < 2 * len(classes):
        classes = np.arange(classes[-1] + 1)
    return [str(label) for label in classes.tolist()]


def resolve_class_names(
    labels: np.ndarray | None, class_names: Sequence[str], columns: Sequence[str]
) -> Sequence[str]:
    """Return `columns` if the labels are column names, such as `Class1`, else `class_names`."""
    if labels is None or labels.dtype != object or not 1 < len(columns) == len(class_names):
        return class_names
    return (
        columns
        if set(map(str.casefold, set(labels))) & {*map(str.casefold, columns)}
        else class_names
    )


def map_to_class_indices(
    labels: np.ndarray, label_names: Sequence[str], class_names: Sequence[str]
) -> tuple[np.ndarray, list[str]]:
    """Return the index of each label in `class_names`, and the labels that are not in it.

    Labels match by name. Integers without `label_names` are indices, unless the names are numbers.
    """
    is_numbered = not are_class_indices(class_names) and all(map(is_integer, class_names))
    if labels.dtype.kind == "i" and not label_names and not is_numbered:
        is_unknown = ((labels < 0) | (labels >= len(class_names))) & (labels != IGNORE_INDEX)
        return labels, [str(label) for label in np.unique(labels[is_unknown])]
    distinct_labels, inverse = factorize_labels(labels)
    names = [label_names[label] if label_names else str(label) for label in distinct_labels]
    lookup = {name.casefold(): index for index, name in enumerate(class_names)}
    lookup |= {str(IGNORE_INDEX): IGNORE_INDEX} | {name: i for i, name in enumerate(class_names)}
    indices = [lookup.get(name, lookup.get(name.casefold(), IGNORE_INDEX)) for name in names]
    unknown_labels = [name for name in names if lookup.keys().isdisjoint({name, name.casefold()})]
    return np.array(indices)[inverse], unknown_labels


def normalize_labels(labels: np.ndarray) -> np.ndarray:
    """Return a label vector as integers if all labels are integers, and text as strings."""
    if labels.dtype.kind in "biu":
        return labels
    distinct_labels, inverse = factorize_labels(labels)
    texts = format_labels(np.array(distinct_labels, labels.dtype))
    if all(map(is_integer, texts)):
        return np.asarray(np.array(texts, np.int64)[inverse])
    return labels if labels.dtype.kind == "f" else np.asarray(np.array(texts, object)[inverse])


def format_labels(labels: np.ndarray) -> list[str]:
    """Return a vector of labels as stripped strings, with 1.0 as "1"."""
    distinct_labels, inverse = factorize_labels(decode_bytes(labels))
    texts = [
        label.decode(errors="backslashreplace")
        if isinstance(label, bytes)
        else str(int(label) if isinstance(label, float) and label.is_integer() else label)
        for label in distinct_labels
    ]
    return list(np.array([text.strip() for text in texts], object)[inverse])


def list_distinct_labels(labels: np.ndarray) -> list[str]:
    """Return the distinct values of a label vector as strings, except missing and ignored ones."""
    distinct_labels = np.array(factorize_labels(labels)[0], labels.dtype)
    names = format_labels(distinct_labels[~find_missing_values(distinct_labels)])
    return [name for name in names if name != str(IGNORE_INDEX)]


def find_missing_values(values: np.ndarray) -> np.ndarray:
    """Return where `values` come from empty cells."""
    return np.asarray(values == "" if values.dtype == object else values != values)


def is_discrete(values: np.ndarray) -> bool:
    """Return whether `values` are text or integers, which may be stored as floats."""
    return values.dtype.kind != "f" or not (np.isfinite(values) & (values != values.round())).any()


def is_flag(values: np.ndarray) -> bool:
    """Return whether all of `values` that are not missing are true or false."""
    return parse_flags(values[~find_missing_values(values)]) is not None


def parse_flags(values: np.ndarray) -> np.ndarray | None:
    """Return numbers or text as booleans, or None if a value is neither true nor false."""
    values = parse_booleans(decode_bytes(values), allow_yes_no=True)
    is_valid = values.dtype.kind in "biuf" and ((values == 0) | (values == 1)).all()
    return np.asarray(values != 0) if is_valid else None


def factorize_labels(labels: np.ndarray) -> tuple[list[Any], np.ndarray]:
    """Return the distinct labels and the index of each row's label, without sorting objects."""
    if labels.dtype != object:
        distinct_labels, inverse = np.unique(labels, return_inverse=True)
        return distinct_labels.tolist(), inverse
    indices = {label: index for index, label in enumerate(dict.fromkeys(labels))}
    return list(indices), np.fromiter(map(indices.get, labels), np.intp, len(labels))


def is_integer(text: str) -> bool:
    return re.fullmatch(INTEGER_PATTERN, text) is not None


def _is_one_hot(labels: np.ndarray) -> np.ndarray:
    return np.asarray((np.count_nonzero(labels, axis=1) == 1) & (labels.max(axis=1) == 1))


def _encode_distributions(
    labels: np.ndarray, class_count: int, input_name: str, row_indices: np.ndarray | None
) -> np.ndarray:
    if labels.shape[1] != class_count:
        raise InputError(
            f"{input_name} has {class_count:,} classes, but its labels have "
            f"{labels.shape[1]:,} columns.",
            "Provide one class per row, or one probability per class.",
        )
    if _is_one_hot(labels).all():
        return np.asarray(labels.argmax(axis=1))
    sums = labels.sum(axis=1, dtype=np.float64)
    if not (is_valid := (abs(sums - 1) <= SUM_TOLERANCE) & (labels.min(axis=1) >= 0)).all():
        index = is_valid.argmin()
        raise InputError(
            f"The labels of row {index if row_indices is None else row_indices[index]} of "
            f"{input_name} are not a distribution: their sum is {sums[index]:.4g}, and their "
            f"minimum is {labels[index].min():.4g}.",
            "Divide counts by their sum, or pass --multilabel if a row can have several classes.",
        )
    return np.asarray(labels / sums[:, None])


@np.errstate(invalid="ignore")
def _convert_to_integers(
    labels: np.ndarray, input_name: str, row_indices: np.ndarray | None = None
) -> np.ndarray:
    integers = labels.astype(np.int64, copy=False)
    if integers is not labels and (is_invalid := integers != labels).any():
        index = is_invalid.argmax()
        raise InputError(
            f"The label of row {index if row_indices is None else row_indices[index]} of "
            f"{input_name} is {labels[index]}, which is not a class.",
            "Use integers or class names as labels.",
        )
    return integers
