"""Alignment of the classes and rows of ensemble members."""

import math
from collections.abc import Iterator, Sequence

import numpy as np

from uqcli.errors import InputError, format_list
from uqcli.sources.ids import is_range_index, match_ids
from uqcli.sources.labels import factorize_labels, normalize_labels, parse_flags
from uqcli.sources.model_outputs import MemberArray
from uqcli.sources.stored_outputs import RowAnnotation, StoredOutputs


def align_classes(reference: StoredOutputs, file: StoredOutputs) -> StoredOutputs:
    """Return `file` with its columns in the order of `reference`, if both have class names."""
    actual, expected = list(file.class_names), list(reference.class_names)
    if sorted(actual) != sorted(expected):
        actual, expected = ([name.casefold() for name in names] for names in (actual, expected))
    if actual == expected or not actual or not expected or file.path == reference.path:
        return file
    if sorted(actual) == sorted(expected) and len(set(actual)) == file.values.shape[-1]:
        indices = {name: index for index, name in enumerate(actual)}
        order = [indices[name] for name in expected]
        columns = [file.columns[i] for i in order] if len(file.columns) > 1 else file.columns
        # The original dtype name also describes bfloat16 values.
        return file.replace_values(file.values[..., order])._replace(
            dtype=file.dtype, columns=columns, class_names=reference.class_names
        )
    if sorted(actual) != sorted(expected) and any(
        all(map(str.isdecimal, names)) for names in (actual, expected)
    ):
        return file
    raise InputError(
        f"The classes differ: {reference.path} has {format_list(reference.class_names)}, but "
        f"{file.path} has {format_list(file.class_names)}.",
        "Use the same class names in every file.",
    )


def align_by_id(
    members: Sequence[tuple[StoredOutputs, MemberArray]],
) -> list[tuple[StoredOutputs, MemberArray]]:
    """Return the members with their rows in the order of the first member that has ids."""
    aligned = list(members)
    ids = {index: ids for index, member in enumerate(members) if (ids := get_row_ids(*member))}
    if not all(member_ids.is_index for member_ids in ids.values()):
        ids = {index: values for index, values in ids.items() if not is_range_index(values)}
    for index in list(ids)[1:]:
        reference, (file, array) = members[min(ids)][0], members[index]
        if (order := _compute_row_order(reference, file)) is None:
            continue
        if unmatched_paths := [f.path for i, (f, _) in enumerate(members) if i not in ids]:
            raise InputError(
                f"{reference.path} and {file.path} have different row orders, and "
                f"{unmatched_paths[0]} has no ids to align its rows by.",
                "Save the ids in every file, or save the rows in the same order.",
            )
        annotations = {
            role: annotation._replace(values=annotation.values[order])
            for role, annotation in file.annotations.items()
            if annotation.values.shape[:1] == order.shape
        }
        rows_per_id = math.prod(array.row_shape[1:])
        row_indices = (order[:, None] * rows_per_id + np.arange(rows_per_id)).ravel()
        file = file._replace(annotations={**file.annotations, **annotations})
        aligned[index] = file, array.select_rows(row_indices)
    return aligned


def get_row_ids(file: StoredOutputs, array: MemberArray) -> RowAnnotation | None:
    """Return the stored ids, if there is one per entry of the first row axis."""
    ids = file.annotations.get("ids")
    return ids if ids is not None and ids.values.shape == array.row_shape[:1] != () else None


def validate_same_labels(files: Sequence[StoredOutputs], arrays: Sequence[MemberArray]) -> None:
    """Validate that all members or sides that store labels store the same labels."""
    stored_labels = _iterate_stored_labels(files, arrays)
    reference_name, reference = next(stored_labels, ("", np.empty(0)))
    for name, labels in stored_labels:
        if reference.size != labels.size:
            detail = f"there are {reference.size:,} and {labels.size:,} values"
        elif (differs := _find_differences(reference, labels)).any():
            detail = f"first at position {differs.argmax()}"
        else:
            continue
        hint = " For one model's sequences, pass --axes row,row,class." * (len(files) == 1)
        raise InputError(
            f"The labels stored in {reference_name} and {name} differ ({detail}), so their rows "
            "are not the same examples.",
            f"Run every model on the same data in the same order, without shuffling.{hint}",
        )


def validate_same_masks(files: Sequence[StoredOutputs]) -> None:
    """Validate that all members that store a mask store the same mask."""
    if len(files) == 1:
        return
    stored = [(f.path, mask) for f in files if (mask := f.get_annotation("mask")) is not None]
    masks = [
        (path, mask if (flags := parse_flags(mask)) is None else flags) for path, mask in stored
    ]
    for path, mask in masks[1:]:
        if not np.array_equal(mask, masks[0][1]):
            raise InputError(
                f"The masks stored in {masks[0][0]} and {path} differ.",
                "Run every model on the same padded batches, or pass one mask with --mask FILE.",
            )


def _find_differences(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """Return where labels differ. NaN equals NaN, and a name equals the index it first meets."""
    a, b = (v if v.dtype.kind in "biuf" else normalize_labels(v) for v in (a, b))
    if (a.dtype == object) != (b.dtype == object):
        a, b = map(_find_first_occurrences, (a, b))
    return np.asarray((a != b) & ((a == a) | (b == b)))


def _find_first_occurrences(labels: np.ndarray) -> np.ndarray:
    """Return, for each row, the index of the first row with the same label."""
    _, first_indices, inverse = np.unique(factorize_labels(labels)[1], True, True)
    return np.asarray(first_indices[inverse])


def _compute_row_order(reference: StoredOutputs, file: StoredOutputs) -> np.ndarray | None:
    """Return the row index in `file` of each id of `reference`, or None for the same order."""
    expected, actual = (f.annotations["ids"].values for f in (reference, file))
    order, has_duplicates = match_ids(expected, actual)
    if order is None:
        return None
    if (order < 0).any():
        detail = f"{file.path} lacks {expected[order.argmin()]}"
    elif has_duplicates:
        detail = "they are in different orders and contain duplicates"
    elif len(actual) > len(expected):
        detail = f"{reference.path} lacks {np.delete(actual, order)[0]}"
    else:
        return order
    raise InputError(
        f"The ids of {reference.path} and {file.path} differ: {detail}.",
        "Save the same unique ids in every file, or pass --ids none to match rows by position.",
    )


def _iterate_stored_labels(
    files: Sequence[StoredOutputs], arrays: Sequence[MemberArray]
) -> Iterator[tuple[str, np.ndarray]]:
    """Yield the name and flattened labels of each file, or of each member that has its labels."""
    for file, array in zip(files, arrays, strict=True):
        if (labels := file.get_annotation("labels")) is None or file.annotations["labels"].error:
            continue
        if labels.shape == array.values.shape[:-1]:
            for member_index, member_labels in enumerate(labels):
                yield f"{file.path} (member {member_index})", member_labels.ravel()
        else:
            yield file.path, labels.ravel()
