"""Assignment of roles to the columns or tensors that accompany the outputs.

Tables and tensor files share this procedure. A name proposes a role, and the values must confirm
it. Values that contradict the resulting interpretation produce an error or a note.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from uqcli.config.types import DISABLED
from uqcli.errors import InputError, format_count, format_list
from uqcli.io.dtypes import promote_to_float
from uqcli.sources import roles
from uqcli.sources.agreement import are_equivalent, is_agreement_significant
from uqcli.sources.binary import (
    find_decision_threshold,
    get_output_class_index,
    infer_binary_class_names,
)
from uqcli.sources.labels import (
    IGNORE_INDEX,
    encode_labels,
    factorize_labels,
    find_missing_values,
    format_labels,
    is_discrete,
    is_flag,
    normalize_labels,
    resolve_class_names,
)
from uqcli.sources.ranked import expand_ranked_scores, find_class_lists
from uqcli.sources.stored_outputs import Entries, RowAnnotation, StoredOutputs, TensorSelection
lazy from uqcli.sources.single_column import interpret_single_column

CONTEXT_PATTERNS = (roles.GENERIC_LABEL, roles.TRUE_LABEL, roles.PREDICTION, roles.CORRECT, "class")
"""The names of the entries that `interpret_entries` examines, besides class names and lists."""
MAX_SAMPLE_ROW_COUNT = 10_000
_MIN_SAMPLE_ROW_COUNT, _MAX_SAMPLE_VALUE_COUNT = 20, 1 << 18
_MIN_CONTRADICTION_ROW_COUNT, _SORTED_SAMPLE_ROW_COUNT = 10, 200


class _Comparison(NamedTuple):
    """Class indices of the first rows, from an entry and from the outputs."""

    classes: np.ndarray
    predictions: np.ndarray
    is_match: np.ndarray
    """Whether the class has the highest score, including ties."""


def interpret_entries(
    outputs: StoredOutputs,
    entries: Entries,
    read_unassigned: Callable[[], Entries],
    selection: TensorSelection,
) -> StoredOutputs:
    """Return `outputs` with the class names, predictions and labels among `entries`.

    Each step removes the entries that it assigns. `read_unassigned` returns the first rows of the
    entries whose names imply no role, and is called only if the labels equal the predictions.
    """
    if (name := find_class_lists(entries, outputs.values)) is not None:
        outputs = expand_ranked_scores(outputs, entries.pop(name), selection)
    elif not outputs.class_names:
        outputs = _assign_class_names(outputs, entries)
    if name is None and not selection.class_names and _are_rows_sorted(outputs):
        cause = f"Every row of {outputs.name} is in descending order, like top-k scores."
        fix = "Save the class of each score too. If the columns are classes, pass --classes."
        outputs = outputs.add_note(cause)._replace(class_order_error=InputError(cause, fix))
    if outputs.top_class is None and outputs.values.shape[1:] in ((), (1,)) and outputs.values.ndim:
        outputs = interpret_single_column(outputs, entries, selection)
    outputs = _validate_predictions(outputs, entries, selection)
    if "labels" in outputs.annotations or selection.annotation_names.get("labels") == DISABLED:
        return outputs
    return _assign_labels(outputs, entries, read_unassigned, selection)


def _assign_class_names(outputs: StoredOutputs, entries: Entries) -> StoredOutputs:
    """Assign a vector of distinct names. Under an ambiguous name, it must fit only the classes."""
    *row_shape, class_count = outputs.values.shape or (1,)
    for name in roles.filter_names(entries, roles.CLASS_NAMES):
        values = entries[name]
        fits_only_classes = values.size == class_count and values.size not in row_shape
        if roles.is_match(name, "labels") and values.dtype.kind not in "SU":
            continue
        if roles.is_match(name, roles.AMBIGUOUS_CLASS_NAMES) and not fits_only_classes:
            continue
        if values.ndim == 1 and 1 < len(set(names := format_labels(values))) == len(values):
            del entries[name]
            return outputs._replace(class_names=names)
    return outputs


@np.errstate(invalid="ignore")
def _are_rows_sorted(outputs: StoredOutputs) -> bool:
    """Return whether the scores of each row were sorted, which loses their classes."""
    if outputs.values.ndim != 2 or min(outputs.values.shape) < 2:
        return False
    gaps = -np.diff(promote_to_float(outputs.values[:_SORTED_SAMPLE_ROW_COUNT, :8], outputs.dtype))
    if not (gaps >= 0).all():
        return False
    if roles.is_match(outputs.key, r"(.*_)?(top|rank|ranked|sorted)[\dk_].*"):
        return True
    # Sorted scores come arbitrarily close without changing places. With two classes, so may those
    # of a model that never predicts a rare class.
    is_sample_large = gaps.shape[1] > 1 and len(np.unique(gaps[:, 0])) >= _MIN_SAMPLE_ROW_COUNT
    return is_sample_large and bool((gaps.min(axis=0) < np.median(gaps, axis=0) / 10)[:2].all())


def _validate_predictions(
    outputs: StoredOutputs, entries: Entries, selection: TensorSelection
) -> StoredOutputs:
    """Compare stored predictions with the highest scores, which exposes a wrong class order."""
    for name in roles.filter_names(entries, roles.PREDICTION):
        comparison = _compare_entry(outputs, entries[name], selection, allow_any_integer=True)
        if comparison is None or comparison.is_match.all():
            continue
        classes, predictions, is_match = comparison
        cause = (
            f"'{name}' differs from the class with the highest score in {(~is_match).sum():,} of "
            f"the first {format_count(len(is_match), 'row')}"
        )
        outputs = outputs.add_note(f"{cause}. The predictions are computed from the outputs.")
        is_permuted = np.ptp(predictions) > 0 and are_equivalent(classes, predictions)
        # A binary model may have any threshold, and --columns may select another model.
        is_multiclass = outputs.values.ndim > 1 and outputs.values.shape[-1] > 2
        is_unrelated = is_match.mean() < 0.5 and is_multiclass and not selection.columns
        if len(is_match) >= _MIN_CONTRADICTION_ROW_COUNT and (is_permuted or is_unrelated):
            error = InputError(
                f"In {outputs.path}, {cause}, so the outputs have another class order, or are "
                "sorted.",
                "Pass the label of each output, in order, with --classes. If the predictions are "
                f"another model's, remove '{name}'.",
            )
            outputs = outputs._replace(class_order_error=error)
    return outputs


def _assign_labels(
    outputs: StoredOutputs,
    entries: Entries,
    read_unassigned: Callable[[], Entries],
    selection: TensorSelection,
) -> StoredOutputs:
    """Assign the entry with the true labels, with an error if different ones qualify equally."""
    names = roles.filter_names(entries, roles.GENERIC_LABEL, roles.TRUE_LABEL, roles.CORRECT)
    if not (names := [name for name in names if _is_label_candidate(outputs, name, entries[name])]):
        return outputs
    comparisons = {name: _compare_entry(outputs, entries[name], selection) for name in names}

    def are_same(a: str, b: str) -> bool:
        first, second = comparisons[a], comparisons[b]
        is_recoded = first and second and not np.array_equal(first.classes, second.classes)
        return a == b or (not is_recoded and are_equivalent(entries[a], entries[b]))

    # A name that says "true" takes precedence, and then values that are classes of the model.
    explicit = [name for name in names if not roles.is_match(name, roles.GENERIC_LABEL)]
    valid = [name for name in names if comparisons[name] is not None]
    best = [name for name in explicit if name in valid] or explicit or valid or names
    name = next(
        (name for name in [*best, *valid] if name in valid and are_same(name, best[0])), best[0]
    )
    different = [other for other in names if not are_same(other, name)]
    rivals = [other for other in different if other in best]
    notes = (
        [f"The labels are '{name}', which differs from: {format_list(different)}."]
        if different
        else []
    )

    comparison = comparisons[name]
    if not explicit and comparison is not None and comparison.is_match.all():
        unnamed = {key: entries[key] for key in roles.filter_names(entries, "class(es)?")}
        rivals = different + _find_true_labels(outputs, unnamed | read_unassigned(), selection)
        if len(comparison.is_match) >= _MIN_SAMPLE_ROW_COUNT:
            notes = [f"'{name}' always equals the prediction. Check that it holds the true labels."]
    error = InputError(
        f"Cannot tell which of {format_list([name, *rivals])} holds the true labels of "
        f"{outputs.path}, and their values differ.",
        "Select one with --labels NAME.",
    )
    labels = RowAnnotation(name, entries[name], error=error if rivals else None)
    return outputs._replace(
        annotations={**outputs.annotations, "labels": labels}, label_notes=notes
    )


def _is_label_candidate(outputs: StoredOutputs, name: str, values: np.ndarray) -> bool:
    """Return whether an entry with a label name may hold labels. `obs` may be a row number."""
    if (
        values.size == 1
        and name != "labels"
        and not (values.ndim and 1 in outputs.values.shape[:2])
    ):
        return False
    if roles.is_match(name, roles.STRICT_LABEL):
        return True
    if not values.size or outputs.values.size % values.size or not is_discrete(values):
        return False
    if roles.is_match(name, roles.CORRECT) and is_flag(values):
        return False
    # One value more than there are classes allows for an ignore index.
    max_count = max((2, *outputs.values.shape[1:])) + 1
    return outputs.top_class is not None or len(factorize_labels(values.ravel())[0]) <= max_count


def _find_true_labels(
    outputs: StoredOutputs, entries: Entries, selection: TensorSelection
) -> list[str]:
    """Return the entries that hold classes which the model predicts well, but not perfectly."""
    names = []
    for name, values in entries.items():
        comparison = _compare_entry(outputs, values, selection)
        if comparison is None or comparison.is_match.all():
            continue
        has_class_names = values.dtype.kind in "OSU" and not is_flag(values)
        if (has_class_names and comparison.is_match.mean() >= 0.5) or is_agreement_significant(
            comparison.classes, comparison.predictions, p_value=1e-5
        ):
            names.append(name)
    return names


def _compare_entry(
    outputs: StoredOutputs,
    values: np.ndarray,
    selection: TensorSelection,
    *,
    allow_any_integer: bool = False,
) -> _Comparison | None:
    """Compare `values` with one model's outputs, or return None if they are not its classes."""
    scores = outputs.values
    if outputs.top_class is not None or values.ndim != 1 or scores.ndim not in (1, 2):
        return None
    if not scores.size or len(values) not in (len(scores), min(len(scores), MAX_SAMPLE_ROW_COUNT)):
        return None
    row_count = _MAX_SAMPLE_VALUE_COUNT * len(scores) // scores.size
    row_count = min(max(row_count, _MIN_SAMPLE_ROW_COUNT), MAX_SAMPLE_ROW_COUNT, len(scores))
    scores = promote_to_float(scores[:row_count], outputs.dtype).reshape(row_count, -1)
    is_present = ~find_missing_values(values[:row_count]) & ~np.isnan(scores).any(axis=1)
    if not is_present.any():
        return None
    scores, classes = scores[is_present], normalize_labels(values[:row_count][is_present])

    class_names: Sequence[str] = selection.class_names or resolve_class_names(
        classes, outputs.class_names, outputs.columns
    )
    if scores.shape[1] == 1:
        class_names = class_names or infer_binary_class_names([outputs.output_class], classes)
        margins = scores - find_decision_threshold(scores, selection.kind or outputs.named_kind)
        sign = 1 if get_output_class_index(outputs.output_class, class_names) else -1
        scores = sign * np.hstack([-margins, margins])
    if len(class_names) not in (0, class_count := scores.shape[1]):
        return None
    try:
        classes = encode_labels(classes, class_count, class_names, outputs.path, None)
    except InputError:
        if not allow_any_integer or classes.dtype.kind not in "iu" or class_names:
            return None
    if not (is_labeled := classes != IGNORE_INDEX).any():
        return None
    classes, scores = classes[is_labeled], scores[is_labeled]
    is_highest = scores == scores.max(axis=1, keepdims=True)
    is_match = (is_highest & (classes[:, None] == np.arange(class_count))).any(axis=1)
    return _Comparison(classes, scores.argmax(axis=1), is_match)
