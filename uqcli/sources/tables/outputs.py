"""Loading of the outputs in a table, with the annotations in its other columns."""

from collections.abc import Sequence
from contextlib import suppress

import numpy as np

from uqcli.config.types import DISABLED, Role
from uqcli.errors import InputError
from uqcli.io.tables import get_complete_column, match_columns, open_table, validate_numeric_column
from uqcli.io.tables.table import SAMPLE_ROW_COUNT, Cells, Table
from uqcli.sources import roles
from uqcli.sources.interpretation import CONTEXT_PATTERNS, MAX_SAMPLE_ROW_COUNT, interpret_entries
from uqcli.sources.label_matrix import build_label_matrix
from uqcli.sources.labels import factorize_labels
from uqcli.sources.stored_outputs import RowAnnotation, StoredOutputs, TensorSelection
from uqcli.sources.tables import classes

_MIN_TOTAL_ROW_COUNT = 6


def load_table_outputs(source: str | Table, selection: TensorSelection) -> StoredOutputs:
    """Return the outputs in a table. An empty cell is an error only in a row that is scored."""
    table = open_table(source) if isinstance(source, str) else source
    requested = {
        role: columns
        for role, name in selection.annotation_names.items()
        if name != DISABLED and (columns := _match_annotation_columns(table, role, name))
    }
    reserved = [*columns for columns in requested.values()]
    patterns = selection.columns or list(filter(None, [selection.key]))
    columns = classes.select_requested_columns(table, patterns, reserved) if patterns else []
    annotation_columns = _find_default_columns(table, selection, [*reserved, *columns]) | requested
    reserved = [*names for names in annotation_columns.values()]
    class_columns, score_columns = classes.find_ranked_columns(table)
    columns = columns or classes.infer_output_columns(
        table, [*reserved, *class_columns], selection.preferred_names, score_columns
    )
    class_columns = [c for c, s in zip(class_columns, score_columns, strict=True) if s in columns]

    others = [name for name in table.contents if name not in {*columns, *reserved, *class_columns}]
    context = [n for n in roles.filter_names(others, *CONTEXT_PATTERNS) if _is_context(table, n)]
    id_columns = annotation_columns.get("ids", [])
    cells = table.read_columns([*columns, *reserved, *class_columns, *context], id_names=id_columns)
    values = _stack_columns(cells, columns, table.path)
    _validate_no_total_row(values, table.path)
    entries = {name: _fill_empty_cells(cells[name]) for name in context}
    if class_columns:
        ranked = [get_complete_column(cells, name, table.path) for name in class_columns]
        entries["top.classes"] = np.column_stack(ranked)
    elif len(columns) == 1 and values.ndim == 2:
        entries |= _read_class_lists(table, [name for name in others if name not in context])
    class_names = [] if class_columns else classes.extract_class_names(columns)

    annotations: dict[Role, RowAnnotation] = {}
    if label_columns := requested.get("labels"):
        name = label_columns[0] if len(label_columns) == 1 else selection.annotation_names["labels"]
        labels = _read_labels(cells, label_columns, class_names, table.path)
        annotations["labels"] = RowAnnotation(name, labels)
    for name in annotation_columns.get("mask", []):
        annotations["mask"] = RowAnnotation(name, get_complete_column(cells, name, table.path))
    outputs = StoredOutputs(
        table.path,
        ",".join(columns),
        values,
        values.dtype.name,
        named_kind=classes.get_column_kind(table, columns[0]),
        annotations=annotations,
        columns=columns,
        class_names=class_names,
        contents=list(table.contents),
    )

    def read_unassigned_columns() -> Cells:
        names = [n for n in others if n not in entries and table.contents[n] != "list"]
        samples: Cells = {}
        with suppress(InputError):
            samples = table.read_columns(names, max_row_count=MAX_SAMPLE_ROW_COUNT) if names else {}
        return {name: _fill_empty_cells(column) for name, column in samples.items()}

    outputs = interpret_entries(outputs, entries, read_unassigned_columns, selection)
    if "ids" not in annotation_columns:
        return outputs
    ids = _select_ids(table, cells, id_columns, len(values), is_requested="ids" in requested)
    if (ensemble := _pivot_members(outputs, table, cells, id_columns)) is not None:
        return ensemble
    return outputs._replace(annotations={**outputs.annotations, **({"ids": ids} if ids else {})})


def _match_annotation_columns(table: Table, role: Role, name: str) -> list[str]:
    """Return the columns that an option names. Only labels may have several."""
    columns = match_columns(table.contents, name)
    if not columns and role == "labels":
        matches = [match_columns(table.contents, pattern) for pattern in name.split(",")]
        columns = [*names for names in matches] if all(matches) else []
    return columns if role == "labels" or len(columns) == 1 else []


def _find_default_columns(
    table: Table, selection: TensorSelection, excluded: Sequence[str]
) -> dict[Role, list[str]]:
    """Return the candidates for the ids and the mask, for each role that is not disabled."""
    names = [name for name in table.contents if name not in excluded]
    scalars = [name for name in names if table.contents[name] != "list"]
    id_columns = [
        n for n in roles.find_id_columns(scalars) if not classes.is_output_column(table, n)
    ]
    columns: dict[Role, list[str]] = {
        "ids": [*id_columns, *roles.find_index_columns(scalars)],
        "mask": roles.filter_names(names, "attention_mask", "held_out")[:1],
    }
    return {k: v for k, v in columns.items() if selection.annotation_names.get(k) != DISABLED}


def _is_context(table: Table, name: str) -> bool:
    """Return whether to read a column in full. Unrelated lists may be long or ragged."""
    return table.contents[name] != "list" or roles.is_match(name, roles.STRICT_LABEL)


def _read_class_lists(table: Table, names: Sequence[str]) -> Cells:
    """Return the list columns among `names` that may hold the class of each score."""
    cells: Cells = {}
    for name in roles.filter_names(names, roles.CLASS_LIST, roles.CLASS_NAMES, r".*probs?_id"):
        # A ragged list, such as the tokens of a text, does not match the scores.
        with suppress(InputError):
            if table.read_columns([name], max_row_count=SAMPLE_ROW_COUNT)[name].ndim == 2:
                cells[name] = _fill_empty_cells(table.read_columns([name])[name])
    return cells


def _fill_empty_cells(column: np.ndarray) -> np.ndarray:
    """Return `column` with "" for an empty text cell, and NaN for an empty numeric cell."""
    if not np.ma.is_masked(column):
        return np.asarray(column)
    is_text = column.dtype == object
    return np.ma.filled(column, "") if is_text else np.ma.filled(column.astype(float), np.nan)


def _read_labels(
    cells: Cells, columns: Sequence[str], class_names: Sequence[str], path: str
) -> np.ndarray:
    if len(columns) == 1:
        return _fill_empty_cells(cells[columns[0]])
    if (matrix := build_label_matrix(cells, columns, class_names, path)) is None:
        raise InputError(
            f"--labels selects columns of {path} with values outside [0, 1].",
            "Select one column of classes, or one column of flags or fractions per class.",
        )
    return matrix


def _select_ids(
    table: Table, cells: Cells, columns: Sequence[str], row_count: int, *, is_requested: bool
) -> RowAnnotation | None:
    """Return the first of `columns` that identifies the rows. A `model_id` may be constant."""
    for name in columns:
        is_explicit = is_requested or roles.is_match(name, roles.ID)
        if is_explicit or (
            not np.ma.is_masked(cells[name]) and _are_unique(np.asarray(cells[name]))
        ):
            is_index = not is_requested and name in roles.find_index_columns(table.contents)
            return RowAnnotation(name, get_complete_column(cells, name, table.path), is_index)
    if (index := table.unstored_index) is not None and len(index) == row_count:
        return RowAnnotation("index", np.arange(index.start, index.stop, index.step), is_index=True)
    return None


def _are_unique(ids: np.ndarray) -> bool:
    is_increasing = ids.dtype != object and bool((ids[1:] > ids[:-1]).all())
    return is_increasing or len(set(ids.tolist())) == len(ids)


def _pivot_members(
    outputs: StoredOutputs, table: Table, cells: Cells, id_columns: Sequence[str]
) -> StoredOutputs | None:
    """Return a long table, which has one row per id and member, as (members, rows, classes)."""
    member_columns = [
        n for n in roles.filter_names(table.contents, roles.MEMBER) if n not in outputs.columns
    ]
    id_columns = [name for name in id_columns if name not in member_columns]
    if not member_columns or outputs.values.ndim > 2 or outputs.top_class is not None:
        return None
    for id_column in id_columns:
        if np.ma.is_masked(cells[id_column]) or _are_unique(ids := np.asarray(cells[id_column])):
            continue
        distinct_ids, id_indices = factorize_labels(ids.astype(object))
        for column in member_columns:
            members = _fill_empty_cells(table.read_columns([column])[column]).ravel()
            member_names, member_indices = factorize_labels(members)
            shape = len(member_names), len(distinct_ids)
            if len(members) != len(ids) or not _are_unique(member_indices * shape[1] + id_indices):
                continue
            # Rows that merely share ids leave most of the grid empty.
            if 2 * len(ids) <= shape[0] * shape[1] or shape[1] == 1:
                continue
            order = np.full(shape, -1)
            order[member_indices, id_indices] = np.arange(len(ids))
            if (order < 0).any():
                member_index, row_index = np.argwhere(order < 0)[0]
                raise InputError(
                    f"{table.path} has one row per {id_column} and {column}, but none for "
                    f"{id_column} {distinct_ids[row_index]} and {column} "
                    f"{member_names[member_index]}.",
                    "Save the same rows for every member, or pass --ids none to score each table "
                    "row separately.",
                )
            return _gather_members(outputs, order, RowAnnotation(id_column, ids[order[0]]), column)
    return None


def _gather_members(
    outputs: StoredOutputs, order: np.ndarray, ids: RowAnnotation, member_column: str
) -> StoredOutputs:
    """Return `outputs` indexed by `order`, which has the table row of each member and id."""
    annotations: dict[Role, RowAnnotation] = {"ids": ids}
    for role, annotation in outputs.annotations.items():
        values = annotation.values[order]
        if annotation.error is None and ((values != values[0]) & (values == values)).any():
            raise InputError(
                f"{outputs.path} has several values of {annotation.name} for one {ids.name}.",
                "Use each id for one example, or pass --ids none to score each row separately.",
            )
        annotations[role] = annotation._replace(values=values[0])
    note = f"Rows with the same {ids.name} are {len(order):,} members, one per {member_column}."
    return outputs.add_note(f"{note} --ids none scores them separately.")._replace(
        values=outputs.values[order].reshape(*order.shape, -1),
        declared_axes="member,row,class",
        annotations=annotations,
    )


@np.errstate(all="ignore")
def _validate_no_total_row(values: np.ndarray, path: str) -> None:
    """Reject the row of column totals that a spreadsheet may end with."""
    if len(values) < _MIN_TOTAL_ROW_COUNT or values.ndim != 2:
        return
    last = values[-1]
    is_distinct = np.isfinite(last).all() and not (values[:-1, 0] == last[0]).any()
    # Most tables fail on the first column, which saves summing the others.
    if is_distinct and all(
        np.isclose(last[i], values[:-1, i].sum(), 1e-6, 0) for i in range(len(last))
    ):
        raise InputError(
            f"Row {len(values) - 1}, the last of {path}, is the sum of all other rows.",
            "Remove the row of totals.",
        )


def _stack_columns(cells: Cells, columns: Sequence[str], path: str) -> np.ndarray:
    fix = "Correct the cell, or select the classes with --columns."
    for name in columns:
        validate_numeric_column(cells, name, path, fix)
    arrays = [cells[name] for name in columns]
    if len(arrays) > 1 and any(array.ndim > 1 for array in arrays):
        raise InputError(
            f"The selected columns of {path} include both a list and other columns.",
            "Select one list column, or one column per class.",
        )
    dtype = "float32" if all(array.dtype == np.float32 for array in arrays) else "float64"
    arrays = [np.ma.filled(array.astype(dtype, copy=False), np.nan) for array in arrays]
    return arrays[0] if arrays[0].ndim > 1 else np.stack(arrays).T
