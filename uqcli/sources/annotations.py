"""Labels, ids and masks in a separate file or table."""

import os
import re
from collections.abc import Callable, Iterable, Sequence

import numpy as np

from uqcli.config.types import Role
from uqcli.errors import InputError, format_list
from uqcli.io.tables import get_complete_column, open_table
from uqcli.io.tables.table import Cells, Table
from uqcli.io.tensors import TABLE_FORMATS, detect_format, open_tensor_file
from uqcli.io.tensors.idx import is_idx, read_idx
from uqcli.io.tensors.lookup import find_tensor, load_tensor
from uqcli.sources import roles
from uqcli.sources.ids import is_range_index, match_ids
from uqcli.sources.label_matrix import build_label_matrix
from uqcli.sources.shards import list_shards
from uqcli.sources.stored_outputs import RowAnnotation

_DEFAULT_NAMES: dict[Role, Sequence[str]] = {
    "labels": (*roles.LABEL_NAMES, "y_true", "true_label", "ground_truth", "actual", "truth"),
    "ids": ("id", "ids"),
    "mask": ("mask", "attention_mask", "keep"),
}
_HEADER_PATTERNS = (roles.ID, roles.POSSIBLE_ID, roles.GENERIC_LABEL, roles.TRUE_LABEL, "class")
_MAX_CHANCE_DEFICIT = 2


def read_annotation(
    source: str | Table,
    role: Role,
    row_count: int,
    ids: RowAnnotation | None = None,
    class_names: Sequence[str] = (),
    predict: Callable[[], np.ndarray] | None = None,
) -> np.ndarray:
    """Return the values in a file, its shards or a table, aligned to `ids` if it has ids too.

    A table with a column per class yields a matrix, ordered by `class_names` if it uses them.
    `predict` returns the predicted classes of the first rows, to resolve an ambiguous header.
    """
    if isinstance(source, Table):
        cells = _read_columns(source, role)
        if len(cells) == 1:
            values = get_complete_column(cells, next(iter(cells)), source.path)
            if ids is None or not ids.is_index or source.unstored_index is None:
                return values
            _, order = _find_join_key({"index": np.array(source.unstored_index)}, ids, source.path)
            return values if order is None else values[order]
        return _select_annotation(cells, source.path, role, ids, class_names)
    paths = list_shards(source)
    if is_idx(paths[0]):
        return read_idx(paths[0])
    is_table = detect_format(paths[0]) in TABLE_FORMATS
    shards = [
        _read_columns(open_table(p), role) if is_table else _read_tensors(p, role) for p in paths
    ]
    if any(list(shard) != list(shards[0]) for shard in shards):
        raise InputError(
            f"The shards of {source} have different columns or tensors.", "Save the same in each."
        )
    if is_table and len(shards[0]) == 1:
        return _read_single_column(shards, source, role, row_count, class_names, predict)
    cells = {name: _concatenate_shards([shard[name] for shard in shards]) for name in shards[0]}
    return _select_annotation(cells, source, role, ids, class_names)


def read_named_labels(
    name: str,
    dataset_path: str,
    row_count: int,
    files: np.ndarray | None = None,
    columns: Sequence[str] = (),
) -> np.ndarray:
    """Return the labels that `--labels` names: a file, or else a tensor of `dataset_path`.

    A label table is aligned to the image `files`.
    """
    if os.path.exists(name):
        ids = None if files is None else RowAnnotation("", files)
        return read_annotation(name, "labels", row_count, ids)
    if os.path.isfile(dataset_path) and not is_idx(dataset_path) and not columns:
        file = open_tensor_file(dataset_path)
        if name in file.tensors:
            return load_tensor(dataset_path, file, name)
        columns = list(filter(None, file.tensors))
    raise build_missing_annotation_error("labels", name, dataset_path, columns)


def build_missing_annotation_error(
    role: Role, name: str, input_name: str, available_names: Sequence[str]
) -> InputError:
    """Return the error for a `name` that is neither a file nor a tensor or column of the input."""
    hint = f", or use one of: {format_list(available_names)}" if available_names else ""
    return InputError(
        f"--{role} {name} is not a file, and {input_name} holds nothing of that name.",
        f"Check the path{hint}.",
    )


def find_label_column(columns: Iterable[str], path: str) -> str | None:
    """Return the only column of a feature table that has a label name, or None."""
    candidates = [name for name in columns if name.casefold() in roles.LABEL_NAMES]
    if len(candidates) > 1:
        raise InputError(
            f"Cannot tell which column of {path} holds the labels: {format_list(candidates)}.",
            "Select one with --labels NAME.",
        )
    return next(iter(candidates), None)


def _read_tensors(path: str, role: Role) -> Cells:
    """Return the annotation under the key `role`, and its ids, if any, under `id`."""
    file = open_tensor_file(path)
    names = list(file.tensors)
    name = names[0] if len(names) == 1 else find_tensor(file, _DEFAULT_NAMES[role])
    if name is None:
        raise _build_ambiguity_error(path, role, names)
    cells = {str(role): load_tensor(path, file, name)}
    if (id_name := find_tensor(file, _DEFAULT_NAMES["ids"])) not in (None, name):
        ids = load_tensor(path, file, str(id_name))
        cells |= {"id": ids} if ids.shape == cells[role].shape[:1] else {}
    return cells


def _concatenate_shards(arrays: list[np.ndarray]) -> np.ndarray:
    if len(arrays) == 1:
        return arrays[0]
    if len({array.shape[1:] for array in arrays}) > 1:
        arrays = [array.ravel() for array in arrays]
    return np.ma.asarray(np.ma.concatenate(list(map(np.atleast_1d, arrays))))


def _read_columns(table: Table, role: Role) -> Cells:
    names = list(table.contents)
    default_names = roles.filter_names(names, *_DEFAULT_NAMES[role]) if len(names) > 1 else names
    # Other list columns may be long or ragged.
    required = [name for name in names if table.contents[name] != "list" or name in default_names]
    return table.read_columns(
        required, id_names=names if role == "ids" else roles.find_id_columns(names)
    )


def _read_single_column(
    shards: Sequence[Cells],
    path: str,
    role: Role,
    row_count: int,
    class_names: Sequence[str],
    predict: Callable[[], np.ndarray] | None,
) -> np.ndarray:
    """Return the only column, whose first line may be a header or a value.

    The row count alone cannot decide, because the input or the file may lack a row.
    """
    (name,) = shards[0]
    columns = [get_complete_column(shard, name, path) for shard in shards]
    values = np.concatenate(columns)
    if name == "column0":
        # pandas writes the header 0 for an unnamed column.
        if len(values) != row_count + len(columns) or any(c[:1].tolist() != [0] for c in columns):
            return values
        if role == "ids" or len(columns) > 1 or (predict and _is_shifted(values, predict())):
            return np.concatenate([column[1:] for column in columns])
        name = "0"
    elif values.dtype != object or values.ndim > 1:
        return values
    elif name.casefold() in {str(value).casefold() for value in {*values, *class_names}}:
        return np.insert(values, 0, name)
    elif len(values) != row_count - 1 or roles.is_match(name, *_HEADER_PATTERNS):
        return values
    elif role == "ids":
        return np.insert(values, 0, name)
    raise InputError(
        f"Cannot tell whether '{name}', the first line of {path}, is a header or a value, so "
        "a row may be missing.",
        f"Start the file with the header '{role}', followed by one line per row.",
    )


def _is_shifted(labels: np.ndarray, predictions: np.ndarray) -> bool:
    """Return whether row r matches label r + 1 from the start, and not only after a missing row."""
    count = len(predictions)
    lead = np.cumsum((predictions == labels[1 : count + 1]) * 1 - (predictions == labels[:count]))
    return bool(count and lead[-1] > 0 and lead.min() >= -_MAX_CHANCE_DEFICIT)


def _select_annotation(
    cells: Cells, path: str, role: Role, ids: RowAnnotation | None, class_names: Sequence[str]
) -> np.ndarray:
    key, order = (None, None) if ids is None else _find_join_key(cells, ids, path)
    default_names = roles.filter_names(cells, *_DEFAULT_NAMES[role])
    keys = [key, *roles.find_index_columns(cells), *roles.filter_names(cells, roles.ID, r".*_id")]
    names = default_names or [name for name in cells if name not in keys]
    values = get_complete_column(cells, names[0], path) if len(names) == 1 else None
    if len(names) > 1 and role == "labels" and not default_names:
        values = build_label_matrix(cells, names, class_names, path)
    if values is None:
        raise _build_ambiguity_error(path, role, cells)
    return values if order is None else values[order]


def _find_join_key(
    cells: Cells, ids: RowAnnotation, path: str
) -> tuple[str | None, np.ndarray | None]:
    """Return the column that holds `ids`, and their row indices. Unnamed ids are image paths."""
    are_paths, index_columns = not ids.name, roles.find_index_columns(cells)
    same_name = roles.filter_names(cells, re.escape(roles.normalize_name(ids.name)))
    keys = cells if are_paths else [*same_name, *roles.find_id_columns(cells), *index_columns]
    is_match_required = are_paths
    for key in dict.fromkeys(keys):
        column = RowAnnotation(key, np.asarray(cells[key]), is_index=key in index_columns)
        if column.values.ndim > 1:
            continue
        pair = ids.values, column.values
        match = match_ids(*(map(_strip_extensions, pair) if are_paths else pair))
        is_positional = not are_paths and (is_range_index(ids) or is_range_index(column))
        if match.order is None or (match.is_complete and not is_positional):
            return key, match.order
        if match.is_complete and len(column.values) == len(ids.values):
            raise InputError(
                f"Cannot tell whether {path} matches the outputs by position or by id: one has a "
                "range index, and the other has the same numbers as ids in another order.",
                "Add an id column to both, or pass --ids none to match rows by position.",
            )
        if not is_positional and (key in same_name or (match.order >= 0).mean() > 0.5):
            is_match_required = True
    if not is_match_required:
        return None, None
    raise InputError(
        f"No column of {path} lists every row id, such as {ids.values[0]}, exactly once.",
        "List each image by its path relative to the directory, with its label."
        if are_paths
        else "List every id once, or pass --ids none to match rows by position.",
    )


def _strip_extensions(paths: np.ndarray) -> np.ndarray:
    pairs = (os.path.splitext(str(path).replace("\\", "/")) for path in paths.tolist())
    return np.array([stem + suffix * (not suffix[1:].isalpha()) for stem, suffix in pairs], object)


def _build_ambiguity_error(path: str, role: Role, candidates: Iterable[str]) -> InputError:
    return InputError(
        f"Cannot tell which entry of {path} holds the {role}: {format_list(candidates)}.",
        f"Name it '{role}', or save it in a separate file.",
    )
