"""CSV, TSV, JSON Lines and Parquet files, and DataFrames, read with DuckDB."""

import fnmatch
from collections.abc import Collection

import numpy as np

from uqcli.errors import InputError, format_list
from uqcli.io.tables.dataframes import is_dataframe as is_dataframe
from uqcli.io.tables.dataframes import open_dataframe as open_dataframe
from uqcli.io.tables.delimited import open_delimited
from uqcli.io.tables.table import Cells, Table, is_number, wrap_table_errors
from uqcli.io.tables.typed import open_json, open_parquet
from uqcli.io.tensors import detect_format

_OPENERS = {"delimited": open_delimited, "json": open_json, "parquet": open_parquet}


def open_table(path: str) -> Table:
    """Detect the columns of a table file without reading all of its rows."""
    with wrap_table_errors(path):
        return _OPENERS[detect_format(path)](path)


def match_columns(names: Collection[str], pattern: str) -> list[str]:
    """Return the names that match `pattern`: exactly, else ignoring case, else as a glob."""
    folded = pattern.strip().casefold()
    return (
        [name for name in names if name == pattern]
        or [name for name in names if name.casefold() == folded]
        or [name for name in names if fnmatch.fnmatchcase(name.casefold(), folded)]
    )


def require_columns(names: Collection[str], pattern: str, path: str) -> list[str]:
    """Return the result of `match_columns`, or raise `InputError` if it is empty."""
    if matches := match_columns(names, pattern):
        return matches
    fix = f"Its columns are: {format_list(names, 40)}."
    raise InputError(f"{path} has no column '{pattern}'.", fix)


def get_complete_column(cells: Cells, name: str, path: str) -> np.ndarray:
    """Return the column `name`, or raise `InputError` if it has an empty cell."""
    if (is_empty := np.ma.getmask(cells[name])).any():
        raise InputError(
            f"{path} has an empty cell in row {np.argwhere(is_empty)[0, 0]}, column '{name}'.",
            "Fill in the cell, or remove the row, which may be truncated. Rows count from 0.",
        )
    return np.asarray(cells[name])


def validate_numeric_column(cells: Cells, name: str, path: str, fix: str) -> None:
    """Raise `InputError` for a text column, quoting its first cell that is not a number."""
    if cells[name].dtype.kind in "biuf":
        return
    texts = [(index[0], cell) for index, cell in np.ma.ndenumerate(cells[name]) if cell is not None]
    invalid = (entry for entry in texts if not is_number(entry[1]))
    ambiguous = (entry for entry in texts if "," in entry[1] or entry[1].count(".") > 1)
    if (entry := next(invalid, None) or next(ambiguous, None)) is None and cells[name].ndim > 1:
        cause = f"Column '{name}' of {path} contains lists of strings, and not of numbers."
        raise InputError(cause, "Save the numbers without quotes.")
    row, cell = entry or [*texts, (0, "")][0]
    cause = f"Column '{name}' of {path} contains '{cell[:40]}' in row {row}, which is not a number."
    raise InputError(cause, fix)
