"""Encoding of the labels of saved outputs, validated against the model's predictions."""

from collections.abc import Sequence

import numpy as np

from uqcli.config.read import ReadConfig
from uqcli.errors import InputError, format_list
from uqcli.sources.agreement import is_better_coding
from uqcli.sources.binary import are_like_confidences, get_output_class_index
from uqcli.sources.labels import encode_labels, find_missing_values, is_integer, validate_multi_hot
from uqcli.sources.model_outputs import ModelOutputs
from uqcli.sources.rows import RowIndex
from uqcli.sources.stored_outputs import RowAnnotation, StoredOutputs

SEGMENTATION_IGNORE_INDEX = 255


def has_segmentation_ignore_index(
    labels: np.ndarray, class_count: int, class_names: Sequence[str]
) -> bool:
    """Return whether 255 occurs among valid class indices, and is not a class itself."""
    is_class = class_count >= SEGMENTATION_IGNORE_INDEX or "255" in class_names
    if is_class or labels.ndim > 1 or labels.dtype.kind not in "iuf":
        return False
    is_ignored = labels == SEGMENTATION_IGNORE_INDEX
    return bool(0 < is_ignored.sum() < len(labels) and (is_ignored | (labels < class_count)).all())


def encode_targets(
    annotation: RowAnnotation,
    model: ModelOutputs,
    files: Sequence[StoredOutputs],
    row_index: RowIndex,
    config: ReadConfig,
) -> np.ndarray:
    """Return the labels of the scored rows as class indices, distributions or multi-hot rows."""
    input_name, class_names = files[0].path, row_index.class_names
    if annotation.error is not None:
        raise annotation.error
    indices = None if row_index.indices is None else row_index.indices + config.shift
    labels = annotation.values if indices is None else annotation.values[indices]
    if (is_empty := find_missing_values(labels)).any():
        index = np.argwhere(is_empty)[0, 0]
        raise InputError(
            f"The labels of {input_name} have an empty cell in row "
            f"{index if indices is None else indices[index]}, column '{annotation.name}'.",
            "Add the label, or use -100 to exclude the row.",
        )
    if model.is_multilabel:
        return validate_multi_hot(labels, model.class_count, input_name)
    if error := next(filter(None, (file.class_order_error for file in files)), None):
        raise error
    targets = encode_labels(labels, model.class_count, class_names, input_name, indices)
    if labels.dtype != object and not config.class_names:
        _validate_label_coding(targets, model, files[0], class_names)
    return targets


def validate_label_offset(labels: np.ndarray, model: ModelOutputs, input_name: str) -> None:
    """Reject class indices that match the predictions far better with an offset of 1."""
    # Labels with an offset are within range if the first or the last class does not occur.
    if labels.min() > 0 and is_better_coding(model, labels, labels - 1):
        raise InputError(
            f"The labels of {input_name} seem to count from 1: none is 0, and most predictions are "
            "the label minus 1.",
            "Subtract 1 from every label. If they are correct, name the classes with --classes.",
        )
    if labels.max() < model.class_count - 1 and is_better_coding(model, labels, labels + 1):
        raise InputError(
            f"The labels of {input_name} seem to be offset: none is the last class, and most "
            "predictions are the next class.",
            "Add 1 to every label. If they are correct, name the classes with --classes.",
        )


def _validate_label_coding(
    labels: np.ndarray, model: ModelOutputs, file: StoredOutputs, class_names: Sequence[str]
) -> None:
    """Reject numeric labels whose correspondence to the classes is unknown or contradicted."""
    if not file.has_class_order and not all(map(is_integer, class_names)):
        raise InputError(
            f"The labels of {file.path} are indices, but its classes have no fixed order.",
            f"Pass {format_list(class_names)} to --classes, in the order of the indices.",
        )
    if labels.ndim > 1:
        return
    validate_label_offset(labels, model, file.path)
    name, array = file.output_class, model.arrays[0]
    is_unnamed_probability = name is None and model.is_binary and array.kind == "probs"
    if (
        is_unnamed_probability
        and (labels == 0).mean() > 0.2
        and are_like_confidences(array.load_values()[0])
    ):
        raise InputError(
            f"No probability in {file.name} is below 0.5, so they seem to be confidences of the "
            "predicted class rather than probabilities of class 1.",
            "Name the column of predicted classes 'prediction'. If they are probabilities of class "
            "1, pass --classes 0,1.",
        )
    is_assumed = name is not None and get_output_class_index(name, class_names, default=-1) < 0
    if is_assumed and is_better_coding(model, labels, 1 - labels):
        raise InputError(
            f"'{file.key}' of {file.path} is high for label 0, so {name} seems to be class 0.",
            f"Name the two classes in the order of the labels, as in --classes {name},other.",
        )
