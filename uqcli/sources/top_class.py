"""Predictions that hold only the confidence of the top class."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from uqcli.config.read import ReadConfig
from uqcli.errors import InputError
from uqcli.functional.kinds import SUM_TOLERANCE
from uqcli.sources.invalid_rows import format_row_location
from uqcli.sources.kind import infer_independent_scale
from uqcli.sources.labels import (
    find_missing_values,
    format_labels,
    list_class_names,
    map_to_class_indices,
    parse_flags,
)
from uqcli.sources.model_outputs import MemberArray
from uqcli.sources.rows import RowIndex
from uqcli.sources.stored_outputs import RowAnnotation, StoredOutputs


class TopClassPredictions(NamedTuple):
    """The confidence and the correctness of the predicted class of each scored row."""

    confidences: np.ndarray
    """Float64 values in [0, 1]."""
    correct: np.ndarray | None
    """Booleans, or None if the input has neither true labels nor a flag."""
    row_index: RowIndex
    columns: Sequence[str]
    """The names of the columns that were read."""
    notes: Sequence[str] = ()


def build_top_class_predictions(
    shards: Sequence[StoredOutputs],
    array: MemberArray,
    labels: RowAnnotation | None,
    row_index: RowIndex,
    config: ReadConfig,
) -> TopClassPredictions:
    """Return the predictions in the selected rows of `array`. `labels` has all stored rows."""
    if config.shift or config.multilabel or set(config.kinds) - {"probs"}:
        raise InputError(
            f"--kind, --multilabel and --shift do not apply to the confidences in {array.name}.",
            "Remove the option, or save the scores of all classes.",
        )
    if labels is not None and labels.error is not None:
        raise labels.error
    confidences = array.read_rows(0, array.row_count).to_float().astype(float).ravel()
    scale = infer_independent_scale(confidences, array.dtype)
    confidences = confidences / scale
    if (is_invalid := ~((confidences >= 0) & (confidences <= 1 + SUM_TOLERANCE))).any():
        index = int(is_invalid.argmax())
        raise InputError(
            f"The confidence '{shards[0].key}' of {array.name} must be in [0, 1], but is "
            f"{confidences[index] * scale:.4g} in {format_row_location(array, 0, index)}.",
            "Save the probability of the predicted class in every row.",
        )

    rows = slice(None) if row_index.indices is None else row_index.indices
    predictions, flags = (
        _concatenate_shards([shard.top_class and shard.top_class[index] for shard in shards], rows)
        for index in range(2)
    )
    if labels is not None:
        is_flag = flags is not None and flags.name == labels.name
        labels = None if is_flag else labels._replace(values=labels.values[rows])
    correct = None if flags is None else _validate_flags(flags, array)
    if labels is not None and predictions is not None:
        is_equal = _compare_classes(predictions, labels, row_index.class_names, array)
        if flags and "labels" not in config.annotations and (is_equal != correct).any():
            location = format_row_location(array, 0, int((is_equal != correct).argmax()))
            raise InputError(
                f"In {location} of {array.name}, '{flags.name}' contradicts the comparison of "
                f"'{predictions.name}' with '{labels.name}'.",
                f"Pass --labels {flags.name} or --labels {labels.name}.",
            )
        correct, flags = is_equal, None
    columns = [shards[0].key, *(entry.name for entry in (predictions, flags or labels) if entry)]
    notes = [f"The confidences are divided by {scale:g}."] * (scale != 1)
    return TopClassPredictions(confidences.clip(max=1), correct, row_index, columns, notes)


def _concatenate_shards(
    entries: Sequence[RowAnnotation | None], rows: slice | np.ndarray
) -> RowAnnotation | None:
    if not all(entries) or entries[0] is None:
        return None
    arrays = [entry.values for entry in entries if entry]
    if len({array.dtype.kind for array in arrays}) > 1:
        arrays = [np.array(format_labels(array), object) for array in arrays]
    return entries[0]._replace(values=np.concatenate(arrays)[rows])


def _validate_flags(flags: RowAnnotation, array: MemberArray) -> np.ndarray:
    if (values := parse_flags(flags.values)) is None:
        raise InputError(
            f"'{flags.name}' of {array.name} has an empty cell, or a value other than 0 and 1.",
            "Use 1 or True for a correct prediction, and 0 or False for an incorrect one.",
        )
    return values


def _compare_classes(
    predictions: RowAnnotation,
    labels: RowAnnotation,
    class_names: Sequence[str],
    array: MemberArray,
) -> np.ndarray:
    """Return whether each prediction equals its label. Integers may index `class_names`."""
    if labels.values.ndim > 1:
        raise InputError(
            f"The labels of {array.name} have shape {labels.values.shape}.",
            "Provide one class per row for predictions of the top class.",
        )
    texts, lookup = [], {str(index): name for index, name in enumerate(class_names)}
    for name, values, *_ in (predictions, labels):
        if (is_empty := find_missing_values(values)).any():
            raise InputError(
                f"{array.name} has an empty cell in "
                f"{format_row_location(array, 0, int(is_empty.argmax()))}, column '{name}'.",
                "Fill in the cell, or exclude the row with --mask.",
            )
        text = format_labels(values)
        are_names = set(text) <= set(class_names)
        texts.append(np.array(text if are_names else [lookup.get(t, t) for t in text], object))
    parsed = [parse_flags(text) for text in texts]
    if parsed[0] is not None and parsed[1] is not None:
        return np.asarray(parsed[0] == parsed[1])
    are_numbers = [all(label.lstrip("-").isdecimal() for label in set(text)) for text in texts]
    if are_numbers[0] != are_numbers[1] and set(texts[0]).isdisjoint(texts[1]):
        raise InputError(
            f"Of '{predictions.name}' and '{labels.name}' in {array.name}, one holds class indices "
            "and the other class names.",
            "Name the classes, in the order of their indices: --classes a,b,c.",
        )
    values = np.concatenate(texts)
    predicted, actual = np.split(map_to_class_indices(values, (), list_class_names(values))[0], 2)
    return np.asarray(predicted == actual)
