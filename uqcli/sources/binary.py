"""Binary models with one output column, which may describe either of the two classes."""

from collections.abc import Sequence

import numpy as np

from uqcli.config.types import Kind
from uqcli.functional.kinds import expand_binary_outputs
from uqcli.sources.labels import is_integer, list_distinct_labels
from uqcli.sources.model_outputs import MemberArray, ModelOutputs
from uqcli.sources.roles import BINARY_CLASS_NAMES

_MIN_CONFIDENCE_COUNT = 20


def infer_binary_class_names(
    output_classes: Sequence[str | None], labels: np.ndarray | None
) -> list[str]:
    """Return the two class names that the column names and the labels imply, or an empty list."""
    if not (named := list(filter(None, output_classes))):
        return []
    has_names = labels is not None and labels.ndim == 1 and labels.dtype != bool
    present = list_distinct_labels(labels) if labels is not None and has_names else []
    names = list({name.casefold(): name for name in [*named, *present]}.values())
    if len(names) == 2 and all(map(is_integer, names)):
        return sorted(names, key=int)
    if len(names) == 2 and not any(map(is_integer, names)):
        # The class of the column is class 1, unless the names have a conventional order.
        first, second = (get_output_class_index(name, ()) for name in names)
        return names if first < second else names[::-1]
    if named[0].casefold() in map(str.casefold, present) and not is_integer(named[0]):
        names = [f"not {named[0]}", named[0]]
        return names if get_output_class_index(named[0], ()) else names[::-1]
    return []


def find_decision_threshold(scores: np.ndarray, kind: Kind | None) -> float:
    """Return the threshold of a binary model's logits, percentages or probabilities."""
    if kind == "logits" or (scores < 0).any():
        return 0
    return 50 if (scores > 50).any() else 0.5


def are_like_confidences(probabilities: np.ndarray) -> bool:
    """Return whether many values span [0.5, 1], as a binary model's top-class confidences do."""
    has_many_values = len(probabilities) >= _MIN_CONFIDENCE_COUNT
    return bool(
        has_many_values and 0.5 <= probabilities.min() < 0.6 and 0.8 < probabilities.max() <= 1
    )


def get_output_class_index(name: str | None, class_names: Sequence[str], default: int = 1) -> int:
    """Return the index of the class `name` in `class_names`, or else by convention."""
    for names in (class_names, *BINARY_CLASS_NAMES):
        if name is not None and name.casefold() in (folded := [n.casefold() for n in names]):
            return folded.index(name.casefold())
    return default


def orient_binary_outputs(
    models: Sequence[ModelOutputs], class_indices: Sequence[int]
) -> list[ModelOutputs]:
    """Return `models` with a column per class, if any array's column describes class 0.

    `class_indices` has the class of each array's column, for all `models` in order.
    """

    def expand_array(array: MemberArray) -> MemberArray:
        values = expand_binary_outputs(array.load_values(), array.kind)
        values = values if next(indices) else values[..., ::-1]
        return array.replace_values(values.reshape(len(values), *array.row_shape, 2))

    if all(class_indices):
        return list(models)
    indices = iter(class_indices)
    return [m._replace(arrays=list(map(expand_array, m.arrays)), is_binary=False) for m in models]
