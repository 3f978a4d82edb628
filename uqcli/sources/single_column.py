"""Whether a single column is a binary model's output or the confidence of the predicted class."""

import numpy as np

from uqcli.io.dtypes import promote_to_float
from uqcli.sources import roles
from uqcli.sources.binary import (
    are_like_confidences,
    find_decision_threshold,
    get_output_class_index,
)
from uqcli.sources.labels import (
    format_labels,
    is_discrete,
    is_flag,
    list_distinct_labels,
    parse_flags,
)
from uqcli.sources.stored_outputs import (
    Entries,
    RowAnnotation,
    StoredOutputs,
    TensorSelection,
    TopClassColumns,
)

_MIN_ROW_COUNT = 10


def interpret_single_column(
    outputs: StoredOutputs, entries: Entries, selection: TensorSelection
) -> StoredOutputs:
    """Return `outputs` with `output_class` or `top_class`, if the name or `entries` imply one."""
    name = outputs.key if outputs.columns else roles.get_base_name(outputs.key)
    stem, suffix = roles.split_name(name)
    if roles.is_match(stem, roles.LOG_PROBABILITY) and selection.kind is None:
        # A single log-probability is not the logit of a binary model.
        with np.errstate(over="ignore"):
            values = np.exp(promote_to_float(outputs.values, outputs.dtype).astype(float))
        outputs = outputs.replace_values(values)._replace(named_kind="probs")
    is_confidence = roles.is_match(name, roles.CONFIDENCE) or roles.is_match(
        suffix, roles.STATISTIC
    )
    if suffix and not is_confidence and not roles.is_match(suffix, roles.SPLIT):
        return outputs._replace(output_class=suffix)
    if (selection.kind or outputs.named_kind) == "logits" or not outputs.values.size:
        return outputs

    scores = promote_to_float(outputs.values, outputs.dtype).ravel()
    may_predict_in_label = (
        is_confidence or roles.is_match(name, "score") or are_like_confidences(scores)
    )
    labels, predictions, flags = _classify_entries(outputs, entries, may_predict_in_label)
    classes = set() if labels is None else set(list_distinct_labels(labels))
    # A column called 0 is a class only if there is also a column called 1.
    if (name in classes and not name.isdecimal()) or (name == "0" and "1" in outputs.contents):
        return outputs._replace(output_class=name)
    if not predictions and flags is None:
        return outputs
    # Of a predicted index and a predicted name, prefer the one that is coded like the labels.
    prediction = min(
        predictions, key=lambda p: classes.isdisjoint(list_distinct_labels(p.values)), default=None
    )
    # The name of a confidence is overruled only by enough values.
    if len(set(map(str.casefold, classes))) <= 2 and (
        not is_confidence or len(scores) >= _MIN_ROW_COUNT
    ):
        if prediction and (output_class := _find_output_class(scores, prediction.values)):
            note = (
                f"'{name}' is a binary model's output, because it determines '{prediction.name}'."
            )
            outputs = outputs.add_note(note) if is_confidence else outputs
            return outputs._replace(output_class=output_class)
        if (
            flags
            and not prediction
            and not is_confidence
            and _is_binary(scores, labels, flags.values)
        ):
            return outputs
    for entry in predictions:
        del entries[entry.name]
    return outputs._replace(top_class=TopClassColumns(prediction, flags))


def _classify_entries(
    outputs: StoredOutputs, entries: Entries, may_predict_in_label: bool
) -> tuple[np.ndarray | None, list[RowAnnotation], RowAnnotation | None]:
    """Return the labels, the predicted classes and the correctness flags among `entries`."""
    rows = {
        name: RowAnnotation(name, values.ravel())
        for name, values in entries.items()
        if values.size == len(outputs.values) and is_discrete(values)
    }
    requested = outputs.annotations.get("labels")
    true_labels = (
        [requested] if requested else [rows[n] for n in roles.filter_names(rows, roles.TRUE_LABEL)]
    )
    names = roles.filter_names(rows, roles.PREDICTION) or roles.filter_names(rows, "class")
    if not names and true_labels and may_predict_in_label:
        names = roles.filter_names(rows, "label")
    labels = true_labels or [rows[name] for name in roles.filter_names(rows, roles.GENERIC_LABEL)]
    flags = [rows[n] for n in roles.filter_names(rows, roles.CORRECT) if is_flag(rows[n].values)]
    if requested and roles.is_match(requested.name, roles.CORRECT) and is_flag(requested.values):
        labels, flags = [], [requested]
    return (
        labels[0].values.ravel() if labels else None,
        [rows[n] for n in names],
        next(iter(flags), None),
    )


def _find_output_class(scores: np.ndarray, predictions: np.ndarray) -> str | None:
    """Return the class that high `scores` predict, if they are the outputs of a binary model.

    A binary model's confidence is never below 0.5, and does not determine the prediction.
    """
    is_present = ~np.isnan(scores)
    scores, names = scores[is_present], np.array(format_labels(predictions[is_present]), object)
    if not 0 < len(set(names)) <= 2:
        return None
    name, threshold = str(names[scores.argmax()]), find_decision_threshold(scores, None)
    if (names != name).any():
        is_separable = scores[names != name].max() <= scores[names == name].min()
        return name if is_separable and scores.min() < threshold else None
    # A constant prediction shows only whether the scores are those of class 1.
    is_positive = get_output_class_index(name, (), default=0) == 1
    is_consistent = scores.min() >= threshold if is_positive else scores.max() <= threshold
    return "1" if is_consistent and get_output_class_index(name, (), default=-1) >= 0 else None


def _is_binary(scores: np.ndarray, labels: np.ndarray | None, flags: np.ndarray) -> bool:
    """Return whether `scores` are too low for confidences, or explain the correctness `flags`."""
    if labels is None:
        return False
    if (scores < find_decision_threshold(scores, None)).any():
        return True
    is_positive, is_correct = parse_flags(labels), parse_flags(flags)
    return is_positive is not None and bool((is_positive == is_correct).all())
