"""A table of any format, whose columns are read on demand."""

import math
import re
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, Literal, NamedTuple

import numpy as np
lazy import duckdb
lazy from duckdb import DuckDBPyConnection

from uqcli.errors import InputError, format_reason
from uqcli.io.metadata import INTEGER_PATTERN
from uqcli.io.resources import wrap_resource_errors
from uqcli.io.tables.database import propagate_signals

SAMPLE_ROW_COUNT = 200
MAX_COLUMN_COUNT = 5_000
MAX_LINE_BYTES = 2_000_000
_NUMBER_PATTERN = r"(?i)[-+]?([\d.,]*\d[\d.,]*(e[-+]?\d+)?|nan|inf|infinity)"

Content = Literal["integer", "number", "text", "list"]
type Cells = dict[str, np.ndarray]
"""Columns by name. Text has dtype object, lists add axes, and empty cells are masked."""


class Field(NamedTuple):
    """The SQL expression of a column, and its inferred content."""

    sql: str
    content: Content
    is_parsed: bool = False
    """Whether values are parsed from text, so that later rows may contradict `content`."""
    depth: int = 0
    """The nesting depth of a typed list, whose content is "list" for numbers or else "text"."""
    cast: str = ""
    """The SQL type of the numbers, if the conversion may be inexact and so is omitted for ids."""

    @property
    def list_depth(self) -> int:
        return self.depth or int(self.content == "list")


class RowSource(NamedTuple):
    """The SQL relation that provides the rows of a table."""

    relation: str
    skip_count: int = 0
    """The number of title and header rows."""
    has_decimal_comma: bool = False
    is_text: bool = True
    unnamed_columns: Mapping[int, str] = frozendict()
    """The SQL of each column without a header, by column index. Their cells must be empty."""


class Table:
    """Columns by name, in file order."""

    def __init__(
        self, path: str, connection: DuckDBPyConnection, rows: RowSource, fields: dict[str, Field]
    ) -> None:
        self.path, self._connection, self._rows, self._fields = path, connection, rows, fields
        self.contents = {name: field.content for name, field in fields.items()}
        self.unstored_index: range | None = None
        """A pandas `RangeIndex`, which Parquet stores as metadata rather than as a column."""
        self.reopen_as_text: Callable[[], Table] | None = None
        """Set if the relation converts to floats itself, which would merge long integer ids."""

    def read_columns(
        self, names: Sequence[str], id_names: Collection[str] = (), max_row_count: int = 0
    ) -> Cells:
        """Return the columns `names`, each as integers or floats if all of its cells parse.

        Columns in `id_names` are integers or text, never floats. A `max_row_count` of 0 reads all.
        A list of text adds an axis if all lengths are equal, and otherwise becomes one string.
        """
        id_fields = [self._fields[name] for name in names if name in id_names]
        if self.reopen_as_text and any(field.cast and not field.depth for field in id_fields):
            with wrap_table_errors(self.path):
                return self.reopen_as_text().read_columns(names, id_names, max_row_count)
        guards = {
            f"\0{index}": Field(f"{build_trim_sql(sql)} IS NOT NULL", "integer")
            for index, sql in self._rows.unnamed_columns.items()
        }
        fields = {name: self._fields[name] for name in names} | guards
        cells: Cells = {}
        with wrap_table_errors(self.path):
            while fields:
                for name, field in fields.items():
                    if name in id_names and field.content == "number":
                        fields[name] = field._replace(content="text")
                cells |= self._read_fields(fields, max_row_count)
                fields = self._widen_unparsed_types(fields, cells, max_row_count)
        for name, column_index in zip(guards, self._rows.unnamed_columns, strict=True):
            if len(row_indices := np.flatnonzero(cells.pop(name))):
                raise InputError(
                    f"Row {row_indices[0]} of {self.path} has a cell in column {column_index + 1}, "
                    "which has no header.",
                    "Give every row as many cells as the header. Rows count from 0, below it.",
                )
        return cells

    def read_values(self, names: Sequence[str]) -> dict[str, list[Any]]:
        """Return the columns `names` as Python values: unparsed text, and lists of any length."""
        fields = [self._fields[name] for name in names]
        query = self._build_query([f.sql if f.depth else f"{f.sql}::VARCHAR" for f in fields], 0)
        with wrap_table_errors(self.path):
            rows = self._connection.sql(query).fetchall()[self._rows.skip_count :]
        return {name: [row[index] for row in rows] for index, name in enumerate(names)}

    def get_list_depth(self, name: str) -> int:
        """Return the nesting depth of the lists in a typed column, which is 0 for scalars."""
        return self._fields[name].depth

    def _read_fields(self, fields: Mapping[str, Field], max_row_count: int) -> Cells:
        query = self._build_query(
            [self._build_cast(field) for field in fields.values()], max_row_count
        )
        list_indices = [i for i, field in enumerate(fields.values()) if field.list_depth]
        if not list_indices:
            columns = [column[self._rows.skip_count :] for column in self._fetch_columns(query)]
            return dict(zip(fields, columns, strict=True))

        if self._rows.skip_count:
            query = f"FROM ({query}) OFFSET {self._rows.skip_count}"
        if self._rows.is_text:
            # Lists take two queries, and parsing text twice is slow.
            self._connection.execute(f"CREATE OR REPLACE TEMP TABLE parsed AS {query}")
            query = "FROM parsed"
        flat = (f"len(c{i})" if i in list_indices else f"c{i}" for i in range(len(fields)))
        columns = self._fetch_columns(f"SELECT {', '.join(flat)} FROM ({query})")
        for i, (name, field) in enumerate(fields.items()):
            if i not in list_indices:
                continue
            list_query = f"SELECT c{i} AS item FROM ({query})"
            try:
                columns[i] = self._read_lists(name, list_query, columns[i], field.list_depth)
            except InputError:
                if field.content != "text":
                    raise
                (columns[i],) = self._fetch_columns(f"SELECT item::VARCHAR FROM ({list_query})")
        return dict(zip(fields, columns, strict=True))

    def _read_lists(self, name: str, query: str, lengths: np.ndarray, depth: int) -> np.ndarray:
        """Return the lists in the column `item` of `query` as an array with `depth` more axes."""
        shape = [len(lengths)]
        for level in range(1, depth + 1):
            lengths = np.ma.filled(lengths, 0)
            if (is_invalid := (lengths != lengths[:1]) | (lengths == 0)).any():
                index = int(is_invalid.argmax())
                mismatch = f"a list of {lengths[index]:,} values, not {lengths[0]:,},"
                raise InputError(
                    f"{self.path} has {mismatch if lengths[index] else 'an empty cell'} in row "
                    f"{index // math.prod(shape[1:])}, column '{name}'.",
                    "Give every row a list of the same length. Rows count from 0.",
                )
            shape.append(int(lengths.max(initial=0)))
            query = f"SELECT unnest(item) AS item FROM ({query})"
            selection = "item" if level == depth else "len(item)"
            (lengths,) = self._fetch_columns(f"SELECT {selection} FROM ({query})")
        return lengths.reshape(shape)

    def _widen_unparsed_types(
        self, fields: Mapping[str, Field], cells: Cells, max_row_count: int
    ) -> dict[str, Field]:
        """Return the fields with a non-empty cell that did not parse, with a wider content."""
        candidates = {
            name: field
            for name, field in fields.items()
            if field.is_parsed and field.content in ("integer", "number")
            if np.ma.is_masked(cells[name])
        }
        if not candidates:
            return {}
        conditions = [f"{build_trim_sql(field.sql)} IS NULL" for field in candidates.values()]
        empty_masks = self._fetch_columns(self._build_query(conditions, max_row_count))
        return {
            name: field._replace(content="number" if field.content == "integer" else "text")
            for (name, field), is_empty in zip(candidates.items(), empty_masks, strict=True)
            if is_empty[self._rows.skip_count :].sum() < np.ma.count_masked(cells[name])
        }

    def _build_cast(self, field: Field) -> str:
        """Return the SQL that converts `field` to its content, with null for an invalid cell."""
        sql = field.sql
        if field.content == "text":
            # Spaces are significant in lists of tokens.
            sql = f"{sql}::VARCHAR{'[]' * field.depth}"
            return sql if field.depth else build_trim_sql(sql)
        if not field.is_parsed:
            return f"{sql}::{field.cast}" if field.cast else sql
        if field.content == "integer":
            # A cast alone would round 0.5, and strip the zeros of 007.
            integer = f"try_cast({sql} AS BIGINT)"
            return f"CASE WHEN {integer}::VARCHAR = trim({sql}) THEN {integer} END"
        if field.content == "list":
            return rf"try_cast(regexp_extract_all({sql}, '[^][,\s]+') AS DOUBLE[])"
        if self._rows.has_decimal_comma:
            sql = f"replace({sql}, ',', '.')"
        return f"try_cast({sql} AS DOUBLE)"

    def _build_query(self, expressions: Sequence[str], max_row_count: int) -> str:
        """Return a query that selects `expressions` as the columns c0, c1 and so on."""
        selection = ", ".join(f"{sql} AS c{index}" for index, sql in enumerate(expressions))
        query = f"SELECT {selection} FROM {self._rows.relation}"
        return f"{query} LIMIT {max_row_count + self._rows.skip_count}" if max_row_count else query

    def _fetch_columns(self, query: str) -> list[np.ndarray]:
        return list(map(np.ma.asarray, self._connection.sql(query).fetchnumpy().values()))


def build_trim_sql(sql: str) -> str:
    """Return the SQL that strips spaces from a text cell, and yields null for a blank one."""
    return f"nullif(trim({sql}), '')"


def is_number(cell: str) -> bool:
    """Return whether `cell` is a number, with either a decimal point or a decimal comma."""
    return re.fullmatch(_NUMBER_PATTERN, cell) is not None


def infer_content(sample: Sequence[str | None]) -> Content:
    """Return the predominant content of a sample of text cells."""
    cells = [cell for cell in sample if cell is not None]
    if cells and all(re.fullmatch(INTEGER_PATTERN, cell) for cell in cells):
        return "integer"
    if 2 * sum(map(is_number, cells)) >= len(cells):
        return "number"
    matches = (re.match(r"\[\s*([^][,\s]+)[^][]*\]$", cell) for cell in cells)
    return "list" if all(match and is_number(match[1]) for match in matches) else "text"


def add_field(fields: dict[str, Field], name: str, field: Field, path: str) -> None:
    """Add `field` to `fields`, or raise `InputError` if `name` is a duplicate."""
    if fields.setdefault(name, field) is not field:
        raise InputError(f"{path} has two columns called '{name}'.", "Rename one of them.")


def validate_column_count(column_count: int, path: str) -> None:
    """Enforce `MAX_COLUMN_COUNT`, since query planning is superlinear in the column count."""
    if column_count > MAX_COLUMN_COUNT:
        raise InputError(
            f"{path} has {column_count:,} columns, past the limit of {MAX_COLUMN_COUNT:,}.",
            "Save the classes as one list column, or as .npy or .safetensors.",
        )


@contextmanager
def wrap_table_errors(path: str) -> Iterator[None]:
    """Convert a parser's exception to an `InputError` that names `path`."""
    try:
        with wrap_resource_errors(f"read {path}"), propagate_signals():
            yield
    except duckdb.OutOfMemoryException:
        raise MemoryError from None
    except (duckdb.Error, UnicodeError, RecursionError) as error:
        if "Maximum line size" in str(error):
            raise InputError(
                f"A row of {path} is past the limit of {MAX_LINE_BYTES:,} bytes.",
                "Remove the long cells, or save the table as Parquet.",
            ) from None
        if isinstance(error, UnicodeError) or "not utf-8 encoded" in str(error):
            raise InputError(f"{path} is not valid UTF-8.", "Save it again as UTF-8.") from None
        reason = format_reason(re.sub(r'^[\w ]*Error: | in file ".*?"', "", str(error)))
        raise InputError(
            f"Cannot read {path} as a table ({reason}).",
            "Save it again: as UTF-8 with the same columns in every row, if it is text.",
        ) from None
