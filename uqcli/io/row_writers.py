"""Writers of per-row results, to files and to streams."""

import json
import os
import re
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Literal
lazy import tempfile

import numpy as np
lazy import duckdb
lazy from safetensors import SafetensorError
lazy from safetensors.numpy import save_file

from uqcli.config.types import NO_PREDICTION, PREDICTION_COLUMNS, Columns
from uqcli.errors import InputError
from uqcli.io.atomic import write_atomically
from uqcli.io.metadata import FORMAT_KEY, FORMAT_VERSION, JSON_COLUMN_SUFFIX
from uqcli.io.resources import wrap_resource_errors
lazy from uqcli.io.tables.database import open_connection, propagate_signals

TextFormat = Literal["csv", "jsonl"]

MAX_TABLE_CLASS_COUNT = 5_000
_TABLE_EXTENSIONS = (".csv", ".jsonl", ".parquet")
_CHUNK_CELL_COUNT = 1 << 21
# NumPy pads every text to the longest, which is accepted up to this length or this overhead.
_MAX_PADDED_LENGTH, _MAX_PADDING_RATIO = 256, 4
# Text that a spreadsheet evaluates as a formula, unless it is a plain number.
_FORMULA_PATTERN, _NUMBER_PATTERN = r"^\s*[-=+@]", r"^[-+]?[0-9.]+$"


def get_row_writer(path: str) -> Callable[[Columns], None]:
    """Return a function that saves per-row results to `path`, in the format of its extension."""
    if (write_file := WRITERS.get(Path(path).suffix.lower())) is None:
        raise InputError(
            f"Cannot infer the format of the per-row results from the extension of {path}.",
            f"Use one of {', '.join(WRITERS)}. To save the report, use --json > FILE.",
        )

    def save_columns(columns: Columns) -> None:
        with write_atomically(path) as temporary:
            write_file(columns, temporary)

    return save_columns


def validate_table_width(path: str | None, output_format: str, class_count: int) -> None:
    """Raise `InputError` if per-class columns would be too slow to write as a table."""
    is_table = output_format in ("csv", "jsonl") or (path or "").lower().endswith(_TABLE_EXTENSIONS)
    if is_table and class_count > MAX_TABLE_CLASS_COUNT:
        raise InputError(
            f"There are {class_count:,} classes, past the limit of {MAX_TABLE_CLASS_COUNT:,} for "
            "CSV, JSON Lines and Parquet.",
            "Save the per-row results as .npz or .safetensors.",
        )


def iterate_text_chunks(columns: Columns, text_format: TextFormat) -> Iterator[bytes]:
    """Yield one line per row, in chunks of bounded size."""
    with (
        wrap_resource_errors("write a temporary file"),
        tempfile.TemporaryDirectory(prefix="uq-") as directory,
    ):
        yield from _format_chunks(columns, text_format, Path(directory, "chunk"))


def _format_chunks(columns: Columns, text_format: TextFormat, scratch: Path) -> Iterator[bytes]:
    """Yield each chunk of text by way of the file `scratch`, since DuckDB writes only to paths."""
    row_count = len(columns["row"])
    step = max(1, _CHUNK_CELL_COUNT * row_count // sum(cells.size for cells in columns.values()))
    for start in range(0, row_count, step):
        chunk = {name: cells[start : start + step] for name, cells in columns.items()}
        options = f"FORMAT csv, HEADER {start == 0}" if text_format == "csv" else "FORMAT json"
        _write_table(chunk, str(scratch), text_format, options)
        yield scratch.read_bytes()


def _write_text(text_format: TextFormat, columns: Columns, path: str) -> None:
    # `path` is in a temporary directory on the destination's disk.
    with open(path, "wb") as file:
        file.writelines(_format_chunks(columns, text_format, Path(f"{path}.chunk")))


def _write_parquet(columns: Columns, path: str) -> None:
    metadata = f"KV_METADATA {{'{FORMAT_KEY}': '{FORMAT_VERSION}'}}"
    _write_table(columns, path, "parquet", f"FORMAT parquet, {metadata}")


def _write_npz(columns: Columns, path: str) -> None:
    arrays = dict(_encode_npz_column(name, cells) for name, cells in columns.items())
    with open(path, "wb") as file:
        np.savez(file, allow_pickle=False, **arrays)


def _encode_npz_column(name: str, cells: np.ndarray) -> tuple[str, np.ndarray]:
    """Return the key and the array that store a column without a pickle or excessive padding."""
    if cells.dtype != object:
        return name, cells
    texts = list(map(str, cells.tolist()))
    lengths = np.fromiter(map(len, texts), int, len(texts))
    if not texts or lengths.max() <= max(_MAX_PADDED_LENGTH, _MAX_PADDING_RATIO * lengths.mean()):
        return name, np.array(texts, str)
    return name + JSON_COLUMN_SUFFIX, np.array(json.dumps(texts).encode())


def _write_safetensors(columns: Columns, path: str) -> None:
    arrays = {name: np.ascontiguousarray(c) for name, c in columns.items() if c.dtype != object}
    try:
        save_file(arrays, path, metadata={FORMAT_KEY: str(FORMAT_VERSION)})
    except SafetensorError as error:
        raise OSError(str(error)) from error


WRITERS: dict[str, Callable[[Columns, str], None]] = {
    ".csv": partial(_write_text, "csv"),
    ".jsonl": partial(_write_text, "jsonl"),
    ".parquet": _write_parquet,
    ".npz": _write_npz,
    ".safetensors": _write_safetensors,
}


def _encode_column(name: str, cells: np.ndarray, table_format: str) -> tuple[Columns, str]:
    """Return a column as one-dimensional arrays, and the SQL that selects it from them."""
    is_csv, sql = table_format == "csv", f'"{name}"'
    if name == "prediction_set":
        cells, sql = _format_sets(cells), f"{sql}::VARCHAR{'' if is_csv else '::INTEGER[]'}"
    elif cells.ndim == 2:
        arrays = {f"{name}_{k}": values for k, values in enumerate(np.ascontiguousarray(cells.T))}
        return arrays, ", ".join(arrays) if is_csv else f"[{', '.join(arrays)}] AS {name}"
    elif name in PREDICTION_COLUMNS:
        sql = f"nullif({sql}, {NO_PREDICTION})"
    elif table_format == "jsonl" and cells.dtype.kind == "f":
        sql = f"CASE WHEN isfinite({sql}) THEN {sql} END"
    elif is_csv and cells.dtype == object:
        is_formula = f"regexp_matches({sql}, '{_FORMULA_PATTERN}')"
        is_number = f"regexp_matches({sql}, '{_NUMBER_PATTERN}')"
        sql = f"CASE WHEN {is_formula} AND NOT {is_number} THEN chr(39) || {sql} ELSE {sql} END"
    return {name: cells}, f'{sql} AS "{name}"'


def _format_sets(sets: np.ndarray) -> np.ndarray:
    """Return text such as '[3, 5]' for each row, formatting each distinct set only once."""
    packed = np.ascontiguousarray(np.packbits(sets, axis=1))
    keys = packed.view(f"V{packed.shape[1]}").ravel()
    _, row_indices, inverse = np.unique(keys, return_index=True, return_inverse=True)
    texts = np.array([str(np.flatnonzero(row).tolist()) for row in sets[row_indices]], object)
    return np.asarray(texts[inverse])


def _write_table(columns: Columns, path: str, table_format: str, options: str) -> None:
    """Write `columns` with DuckDB, which converts NaN to null."""
    encoded = [_encode_column(name, cells, table_format) for name, cells in columns.items()]
    query = f"COPY (SELECT {', '.join(sql for _, sql in encoded)} FROM results) TO ? ({options})"
    with propagate_signals():
        connection = open_connection()
        connection.register("results", {**arrays for arrays, _ in encoded})
        try:
            connection.execute(query, [path])
        except duckdb.IOException as error:
            # The message may embed a JSON document, which has the system's error number.
            if match := re.search(r'"errno":"(\d+)"', str(error)):
                raise OSError(int(match[1]), os.strerror(int(match[1]))) from error
            raise OSError(str(error)) from error
