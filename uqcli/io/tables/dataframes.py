"""DataFrames in memory, read as the same frame saved to Parquet would be."""

import sys
import weakref
from typing import Any
lazy import tempfile

import numpy as np
lazy from pyarrow import parquet  # type: ignore[import-untyped, import-not-found, unused-ignore]

from uqcli.errors import InputError, format_reason
from uqcli.io.resources import validate_resources
from uqcli.io.tables.database import open_connection
from uqcli.io.tables.table import RowSource, Table, wrap_table_errors
from uqcli.io.tables.typed import build_table, open_parquet

_FRAME_CLASSES = {"pandas": "DataFrame", "polars": "DataFrame", "pyarrow": "Table"}


def is_dataframe(value: object) -> bool:
    """Return whether `value` is a pandas or Polars DataFrame or an Arrow table."""
    return _detect_library(value) is not None


def open_dataframe(frame: Any, name: str) -> Table:
    """Return `frame` as a table whose `path` is `name`."""
    library = _detect_library(frame)
    with wrap_table_errors(name):
        if library == "pandas":
            return _open_pandas_frame(frame, name)
        directory = tempfile.TemporaryDirectory(prefix="uq-")
        local_path = f"{directory.name}/frame.parquet"
        try:
            _write_parquet(frame, library, local_path)
            table = open_parquet(local_path, name)
        except BaseException:
            directory.cleanup()
            raise
    weakref.finalize(table, directory.cleanup)
    return table


def _detect_library(value: object) -> str | None:
    # An instance can exist only if its library is already imported.
    for library, class_name in _FRAME_CLASSES.items():
        if isinstance(value, getattr(sys.modules.get(library), class_name, ())):
            return library
    return None


def _write_parquet(frame: Any, library: str | None, path: str) -> None:
    try:
        if library == "polars":
            frame.write_parquet(path, compression="uncompressed")
        else:
            parquet.write_table(frame, path, compression="none")
    except Exception as error:
        validate_resources(error, "copy the DataFrame to a temporary file")
        raise InputError(
            f"Cannot convert the DataFrame to Parquet: {format_reason(error)}.",
            "Pass only columns of numbers, text, lists and records.",
        ) from None


def _open_pandas_frame(frame: Any, name: str) -> Table:
    """Scan the frame directly, since `to_parquet` requires the optional PyArrow."""
    columns = [(str(label), column) for label, column in frame.items()]
    index = frame.index
    has_range_index = isinstance(index, sys.modules["pandas"].RangeIndex)
    for level, label in enumerate([] if has_range_index else index.names):
        is_anonymous = label is None or label in frame.columns
        column_name = f"__index_level_{level}__" if is_anonymous else str(label)
        columns.append((column_name, index.get_level_values(level).to_series()))
    if not columns:
        raise InputError(f"{name} has no columns.", "Pass a DataFrame with at least one column.")

    # Aliases replace all names, since DuckDB ignores letter case.
    aliases: dict[str, str] = {}
    arrays = {}
    for label, column in columns:
        if (alias := _get_alias(label, aliases)) in arrays:
            raise InputError(f"{name} has two columns called '{label}'.", "Rename one of them.")
        arrays[alias] = _convert_column(column, aliases)
    labels = {alias: label for label, alias in aliases.items()}
    connection = open_connection()
    # By default, the type of an object column is inferred from 1,000 of its cells.
    connection.execute(f"SET pandas_analyze_sample = {sys.maxsize}")
    connection.register("frame", sys.modules["pandas"].DataFrame(arrays, copy=False))
    rows = RowSource("frame", is_text=False)
    table = build_table(connection, name, rows, lambda keys: [labels.get(k, k) for k in keys])
    if has_range_index:
        table.unstored_index = range(index.start, index.stop, index.step)
    return table


def _get_alias(label: object, aliases: dict[str, str]) -> str:
    return aliases.setdefault(str(label), f"alias{len(aliases)}")


def _convert_column(column: Any, aliases: dict[str, str]) -> Any:
    """Return the values of a pandas column in a representation that DuckDB scans."""
    if column.dtype.name == "category":
        dtype = column.cat.categories.dtype
        column = column.astype(dtype if dtype.kind == "f" else object)
    # DuckDB cannot scan a view with negative strides, such as a reversed frame.
    column = column.reset_index(drop=True).copy()
    if column.dtype != object:
        return column
    return type(column)([_convert_cell(cell, aliases) for cell in column], dtype=object)


def _convert_cell(cell: Any, aliases: dict[str, str]) -> Any:
    if isinstance(cell, np.ndarray) and cell.dtype.kind == "f" and cell.ndim:
        # DuckDB preserves the precision of one-dimensional arrays only.
        return cell if cell.ndim == 1 else [_convert_cell(row, aliases) for row in cell]
    if hasattr(cell, "tolist"):
        cell = cell.tolist()
    if isinstance(cell, dict):
        return {
            _get_alias(key, aliases): _convert_cell(item, aliases) for key, item in cell.items()
        }
    is_list = isinstance(cell, list | tuple)
    return [_convert_cell(item, aliases) for item in cell] if is_list else cell
