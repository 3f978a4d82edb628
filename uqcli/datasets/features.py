"""Tabular datasets: a row per example and a column per feature."""

import math
from collections.abc import Sequence

import numpy as np

from uqcli.config.dataset import DatasetConfig
from uqcli.config.types import DISABLED
from uqcli.datasets.dataset import Dataset, validate_inputs
from uqcli.datasets.labels import attach_external_labels, attach_labels
from uqcli.errors import InputError, format_list
from uqcli.io.tables import get_complete_column, require_columns, validate_numeric_column
from uqcli.io.tables.table import Cells, Table
from uqcli.sources import roles
from uqcli.sources.annotations import find_label_column
from uqcli.sources.ids import is_range_index
from uqcli.sources.label_matrix import parse_booleans
from uqcli.sources.rows import validate_ids
from uqcli.sources.stored_outputs import RowAnnotation

_MIN_COUNTER_ROW_COUNT = 10


def read_table_dataset(table: Table, config: DatasetConfig) -> Dataset:
    """Read a table. Without `config.columns`, every column but labels and ids is a feature."""
    path, names = config.name, list(table.contents)
    selected = [name for item in config.columns for name in require_columns(names, item, path)]
    label_column = find_column(
        names, config.default_label_column if config.labels is None else config.labels
    )
    if config.labels is None and label_column is None:
        label_column = find_label_column([name for name in names if name not in selected], path)
    explicit_id = find_column(names, config.ids)
    # In a sorted table, ids would leak the labels.
    excluded = [*roles.find_index_columns(names), *roles.filter_names(names, "(.*_)?id")]
    id_candidates = [
        name
        for name in [*roles.find_id_columns(names), *roles.find_index_columns(names)]
        if name not in (*selected, label_column) and table.contents[name] != "list"
        if selected or name in excluded or table.contents[name] == "text"
    ]
    if config.ids is not None:
        id_candidates = [explicit_id] if explicit_id and config.ids != DISABLED else []
    required = filter(None, [*(selected or names), label_column, *id_candidates])
    text_columns = [name for name in id_candidates if name not in selected]
    cells = table.read_columns(list(dict.fromkeys(required)), id_names=text_columns)
    id_name = explicit_id if config.ids else select_id_column(cells, id_candidates)

    features = list(dict.fromkeys(selected)) or [
        name for name in names if name not in (*excluded, id_name) and not _is_counter(cells[name])
    ]
    features = [name for name in features if name != label_column]
    if not features or not len(cells[features[0]]):
        raise InputError(
            f"{path} has no rows of features. Its columns are: {format_list(names)}.",
            "Check the step that saved it, and --columns.",
        )
    x = np.column_stack([_read_feature(cells, name, path) for name in features])
    dataset = Dataset(
        path, validate_inputs(x, path), feature_names=features, label_column=label_column
    )
    if id_name in id_candidates:
        ids = validate_ids(get_complete_column(cells, id_name, path), (len(x),), path)
        dataset = dataset._replace(ids=ids, id_name=id_name)
    if label_column is None:
        return attach_external_labels(dataset, config, names)
    return attach_labels(dataset, get_complete_column(cells, label_column, path), config)


def find_column(names: Sequence[str], query: object) -> str | None:
    if not isinstance(query, str):
        return None
    return query if query in names else {n.casefold(): n for n in names}.get(query.casefold())


def select_id_column(cells: Cells, candidates: Sequence[str]) -> str | None:
    """Return the first complete column that is named `id` or is unique, except a range index."""
    index_columns = roles.find_index_columns(cells)
    for name in candidates:
        values = np.asarray(cells[name])
        is_range = is_range_index(RowAnnotation(name, values, is_index=name in index_columns))
        if np.ma.is_masked(cells[name]) or is_range:
            continue
        if roles.filter_names([name], "ids?") or len(set(values.tolist())) == len(values):
            return name
    return None


def _is_counter(column: np.ndarray) -> bool:
    is_numeric = column.dtype.kind in "iuf" and column.ndim == 1
    return is_numeric and len(column) >= _MIN_COUNTER_ROW_COUNT and bool(all(np.diff(column) == 1))


def _read_feature(cells: Cells, name: str, path: str) -> np.ndarray:
    """Return a numeric or list column as a float64 matrix."""
    column = parse_booleans(get_complete_column(cells, name, path))
    fix = "Select the features with --columns, or name the label column with --labels."
    validate_numeric_column({name: column}, name, path, fix)
    return column.astype(np.float64).reshape(len(column), math.prod(column.shape[1:]))
