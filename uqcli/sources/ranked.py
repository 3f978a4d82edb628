"""Scores that are stored with their classes in each row, such as top-k lists."""

from collections.abc import Mapping

import numpy as np

from uqcli.errors import InputError
from uqcli.functional.kinds import SUM_TOLERANCE
from uqcli.io.dtypes import promote_to_float
from uqcli.sources import roles
from uqcli.sources.labels import factorize_labels, normalize_labels
from uqcli.sources.stored_outputs import (
    RowAnnotation,
    StoredOutputs,
    TensorSelection,
    TopClassColumns,
)

_MAX_DENSE_VALUE_COUNT, _SAMPLE_ROW_COUNT = 1 << 27, 200


def find_class_lists(entries: Mapping[str, np.ndarray], scores: np.ndarray) -> str | None:
    """Return the name of the entry that holds the class of each score, or None."""
    for name, classes in entries.items():
        is_field = "." in name
        if scores.ndim < 2 or classes.shape != scores.shape or not classes.size:
            continue
        if classes.shape[-1] == 1 and not is_field:
            continue
        if classes.dtype.kind in "OSU":
            return name
        rows = np.sort(classes.reshape(-1, classes.shape[-1])[:_SAMPLE_ROW_COUNT], axis=1)
        if classes.dtype == bool or not ((rows == rows.round()).all() and np.diff(rows).all()):
            continue
        # One-hot labels, thresholded predictions and vote counts may also be distinct in each row.
        is_permutation = rows.shape[1] > 2 and (rows == np.arange(rows.shape[1])).all()
        is_label = roles.is_match(name, roles.GENERIC_LABEL, roles.TRUE_LABEL, roles.PREDICTION)
        if is_field or is_permutation or not is_label:
            return name
    return None


def expand_ranked_scores(
    outputs: StoredOutputs, classes: np.ndarray, selection: TensorSelection
) -> StoredOutputs:
    """Return `outputs` with one column per class or, for truncated lists, the top class only."""
    if classes.ndim > 2:
        raise InputError(
            f"{outputs.name} holds the scores of the top classes, with shape {classes.shape}.",
            "Save the scores of all classes, or reshape both arrays to (rows, k).",
        )
    scores = promote_to_float(outputs.values, outputs.dtype)
    values, indices = factorize_labels(normalize_labels(classes.ravel()))
    names, indices = list(map(str, values)), indices.reshape(classes.shape)
    is_complete = len(names) == classes.shape[1] > 1 and np.diff(np.sort(indices, axis=1)).all()
    is_ordered = is_complete and (indices == indices[0]).all()
    if sorted(selection.class_names) == sorted(names):
        order = [names.index(name) for name in selection.class_names]
    elif is_ordered and isinstance(values[0], str):
        order = indices[0].tolist()
    else:
        order = sorted(range(len(names)), key=values.__getitem__)
    names, indices = [names[index] for index in order], np.argsort(order)[indices]
    outputs = outputs._replace(class_names=names, has_class_order=bool(is_ordered))

    stem = roles.split_name(roles.get_base_name(outputs.key.partition(",")[0]))[0]
    is_log = roles.is_match(stem, roles.LOG_PROBABILITY) and selection.kind in (None, "logits")
    probabilities = np.exp(scores.astype(float)) if is_log else scores.astype(float)
    if not is_log and 50 < np.nanmax(probabilities.sum(axis=1), initial=0) <= 101:
        probabilities /= 100
    masses = probabilities.sum(axis=1)
    if is_complete:
        dense = np.empty_like(scores)
        np.put_along_axis(dense, indices, scores, axis=1)
        if is_log and (masses < 1 - SUM_TOLERANCE).any():
            outputs = outputs.add_note(
                f"The probabilities are normalized over {len(names):,} classes."
            )
        return outputs.replace_values(dense)

    is_logit = not is_log and (selection.kind or outputs.named_kind) not in (None, "probs")
    if is_logit or not (probabilities.min() >= 0 and masses.max() <= 1 + SUM_TOLERANCE):
        raise InputError(
            f"{outputs.name} lists different classes in each row, and their scores are not "
            "probabilities of one distribution.",
            "Save the scores of all classes, or the probabilities of the top classes.",
        )
    is_dense = (
        masses.min() >= 1 - SUM_TOLERANCE and len(scores) * len(names) <= _MAX_DENSE_VALUE_COUNT
    )
    row_indices = np.arange(len(scores))
    if selection.allow_top_class or not is_dense or selection.kind == "logits":
        top_indices = probabilities.argmax(axis=1)
        top_class = TopClassColumns(
            RowAnnotation("top class", classes[row_indices, top_indices]), None
        )
        outputs = outputs.replace_values(probabilities[row_indices, top_indices, None])
        return outputs._replace(top_class=top_class, class_names=(), named_kind="probs")
    dense = np.zeros((len(scores), len(names)))
    np.add.at(dense, (row_indices[:, None], indices), probabilities)
    outputs = outputs.add_note("A class that a row does not list has probability 0.")
    return outputs.replace_values(dense)._replace(named_kind="probs")
