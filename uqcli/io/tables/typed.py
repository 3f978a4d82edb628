"""Parquet and JSON tables, whose columns are typed and may contain lists or records."""

import codecs
import json
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from io import BytesIO
from typing import Any

lazy import duckdb
lazy from duckdb import DuckDBPyConnection

from uqcli.errors import InputError
from uqcli.io.staging import copy_to_temporary_file, get_local_path
from uqcli.io.tables.database import open_connection, quote_identifier, quote_literal, quote_path
from uqcli.io.tables.table import (
    SAMPLE_ROW_COUNT,
    Content,
    Field,
    RowSource,
    Table,
    add_field,
    build_trim_sql,
    infer_content,
    validate_column_count,
)
from uqcli.io.tensors.stored import map_file, validate_uncompressed_size

_INTEGER_TYPES = r"u?(tiny|small|big)int|u?integer|boolean"
_NUMERIC_TYPES = rf"{_INTEGER_TYPES}|u?hugeint|float|double|decimal"
_BYTES_PER_VALUE = 8
_MAX_SCANNED_KEY_COUNT = 64
_JSON_STRING_PATTERN = rb'("(?:[^"\\]++|\\.)*+")(\s*:)?'

type NameResolver = Callable[[list[str]], list[str]]
"""Maps DuckDB's names for the columns of a table, or the keys of a record, to the true names.

DuckDB ignores letter case, and so renames `A` to `A_1` if there is also an `a`.
"""


def open_parquet(path: str, name: str | None = None) -> Table:
    """Open a Parquet file, which messages call `name` if it is set."""
    connection, file, name = open_connection(), quote_path(get_local_path(path)), name or path
    # The footer has the decompressed size, so that the limit applies before any value is read.
    sizes = connection.execute(
        f"SELECT greatest({_BYTES_PER_VALUE} * sum(num_values), sum(total_uncompressed_size), 0) "
        f"FROM parquet_metadata({file}) GROUP BY column_id"
    ).fetchall()
    validate_column_count(len(sizes), name)
    validate_uncompressed_size(name, sum(size for (size,) in sizes))
    rows = RowSource(f"read_parquet({file}, hive_partitioning = false)", is_text=False)
    table = build_table(connection, name, rows, _read_parquet_names(connection, file))
    query = f"SELECT decode(value) FROM parquet_kv_metadata({file}) WHERE key = 'pandas'"
    for (text,) in connection.execute(query).fetchall():
        with suppress(ValueError, LookupError, TypeError):
            (index,) = json.loads(text)["index_columns"]
            table.unstored_index = range(index["start"], index["stop"], index["step"])
    return table


def _read_parquet_names(connection: DuckDBPyConnection, file: str) -> NameResolver:
    query = f"SELECT name, coalesce(num_children, 0) FROM parquet_schema({file})"
    siblings: list[list[str]] = []
    # In reverse depth-first order, the children of a node are on top of the stack.
    stack: list[str] = []
    for name, child_count in reversed(connection.execute(query).fetchall()):
        if child_count:
            siblings.append(stack[: -child_count - 1 : -1])
            del stack[-child_count:]
        stack.append(name)
    renamed = [names for names in siblings if len({*map(str.lower, names)}) < len(names)]

    def resolve_names(keys: list[str]) -> list[str]:
        for names in [] if keys in siblings else renamed:
            if len(names) == len(keys) and all(map(str.startswith, keys, names, strict=True)):
                return names
        return keys

    return resolve_names


def open_json(path: str) -> Table:
    """Open a file with one JSON object or array per line, or with one array of them."""
    connection, local_path = open_connection(), get_local_path(path)
    with open(local_path, "rb") as file:
        if file.read(3) == codecs.BOM_UTF8:
            local_path = copy_to_temporary_file(file, path)
    resolve_names: NameResolver = list
    try:
        arguments, inferred = _infer_json_schema(connection, local_path)
        has_case_conflict = _has_renamed_column(inferred.columns)
    except duckdb.NotImplementedException:
        has_case_conflict = True
    if has_case_conflict:
        local_path, resolve_names = _alias_json_keys(local_path, path)
        arguments, inferred = _infer_json_schema(connection, local_path)

    validate_column_count(len(inferred.columns), path)
    is_nested = any(str(dtype).endswith((")", "[][]", ")[]")) for dtype in inferred.types)
    are_containers = all(dtype.id in ("struct", "list") for dtype in inferred.types)
    # A file of one conversation is a table of one row.
    is_nested &= "messages" not in inferred.columns
    if is_nested and are_containers and len(inferred.limit(2).project("1").fetchall()) == 1:
        raise InputError(
            f"{path} contains one JSON object, and not an object per row.",
            "Save a row per line, as pandas does with to_json(path, orient='records', lines=True).",
        )
    arguments += f", records = '{str(inferred.columns != ['json']).lower()}'"

    def build_json_table(float_type: str) -> Table:
        types = ", ".join(
            f"{quote_literal(name)}: {quote_literal(_widen_type(dtype, float_type))}"
            for name, dtype in zip(inferred.columns, inferred.types, strict=True)
        )
        rows = RowSource(f"read_json({arguments}, columns = {{{types}}})")
        return build_table(connection, path, rows, resolve_names)

    table = build_json_table("DOUBLE")
    table.reopen_as_text = partial(build_json_table, "VARCHAR")
    return table


def _infer_json_schema(connection: DuckDBPyConnection, local_path: str) -> tuple[str, Any]:
    """Return the arguments of `read_json`, and a relation with the keys and types of all rows."""
    with open(local_path, "rb") as file:
        has_array_lines = re.match(rb"\s*\[[^][{}]*\]\s*\[", file.read(1 << 22))
    arguments = (
        f"{quote_path(local_path)}, format = '{'newline_delimited' if has_array_lines else 'auto'}'"
        ", compression = 'uncompressed', hive_partitioning = false"
    )
    options = "map_inference_threshold = -1, field_appearance_threshold = 0"
    inferred = connection.sql(f"FROM read_json({arguments}, {options})")
    # By default, only the first 20,480 rows are inspected. Inspecting all is slower than reading.
    if not _is_schema_complete(inferred, local_path):
        inferred = connection.sql(f"FROM read_json({arguments}, {options}, sample_size = -1)")
    return arguments, inferred


def _is_schema_complete(schema: Any, local_path: str) -> bool:
    """Return whether a fast scan proves that `schema` has every key of a JSON file."""
    has_records_or_nulls = any(re.search("STRUCT|JSON", str(dtype)) for dtype in schema.types)
    if has_records_or_nulls or len(schema.columns) > _MAX_SCANNED_KEY_COUNT:
        return False
    keys = (json.dumps(name, ensure_ascii=False) for name in schema.columns)
    unknown_key_pattern = r':(?<=["\s]:)' + "".join(f"(?<!{re.escape(key)}:)" for key in keys)
    return re.search(unknown_key_pattern.encode(), map_file(local_path)) is None


def _has_renamed_column(names: list[str]) -> bool:
    """Return whether a name such as `A_1` accompanies one that differs from `A` only in case."""
    spellings = {name.lower(): name for name in names}
    stems = (re.sub(r"_\d+$", "", name) for name in names)
    return any(spellings.get(stem.lower(), stem) != stem for stem in stems)


def _alias_json_keys(local_path: str, path: str) -> tuple[str, NameResolver]:
    """Return a copy of a JSON file with numbers as keys, and the resolver of those numbers."""
    key_indices: dict[str, int] = {}

    def alias_key(match: re.Match[bytes]) -> bytes:
        if match[2] is None:
            return match[0]
        return b'"%d":' % key_indices.setdefault(json.loads(match[1]), len(key_indices))

    content = re.sub(_JSON_STRING_PATTERN, alias_key, map_file(local_path))
    names = {str(index): key for key, index in key_indices.items()}
    local_path = copy_to_temporary_file(BytesIO(content), path)
    return local_path, lambda keys: [names.get(key, key) for key in keys]


def _widen_type(dtype: Any, float_type: str, is_in_list: bool = False) -> str:
    """Return the SQL type to read for an inferred type, such that no value is rounded to fit."""
    if dtype.id == "list":
        # Elements of the type JSON are nulls, or numbers mixed with text such as "-inf".
        element = dtype.children[0][1]
        return "DOUBLE[]" if str(element) == "JSON" else f"{_widen_type(element, 'DOUBLE', True)}[]"
    if dtype.id == "struct":
        fields = (
            f"{quote_identifier(key)} {_widen_type(child, float_type, is_in_list)}"
            for key, child in dtype.children
        )
        return f"STRUCT({', '.join(fields)})"
    is_float = dtype.id == "double" or (is_in_list and re.fullmatch(_NUMERIC_TYPES, dtype.id))
    return float_type if is_float else "VARCHAR"


def build_table(
    connection: DuckDBPyConnection, path: str, rows: RowSource, resolve_names: NameResolver
) -> Table:
    """Return the table of a typed relation."""
    schema = connection.sql(f"FROM {rows.relation}")
    fields: dict[str, Field] = {}
    labels = resolve_names(schema.columns)
    for label, column, dtype in zip(labels, schema.columns, schema.types, strict=True):
        for keys, field in _flatten_column(quote_identifier(column), dtype, resolve_names):
            add_field(fields, ".".join([label.strip(), *keys]), field, path)
    validate_column_count(len(fields), path)
    if parsed_names := [name for name, field in fields.items() if field.is_parsed]:
        selection = ", ".join(build_trim_sql(fields[name].sql) for name in parsed_names)
        query = f"SELECT {selection} FROM {rows.relation} LIMIT {SAMPLE_ROW_COUNT}"
        sample = connection.execute(query).fetchall()
        for index, name in enumerate(parsed_names):
            content = infer_content([row[index] for row in sample])
            fields[name] = fields[name]._replace(content=content)
    return Table(path, connection, rows, fields)


def _flatten_column(
    sql: str, dtype: Any, resolve_names: NameResolver, depth: int = 0
) -> Iterator[tuple[list[str], Field]]:
    """Yield the key path and the field of each leaf. A list of records yields a list per key."""
    if dtype.id in ("list", "array"):
        yield from _flatten_column(sql, dtype.children[0][1], resolve_names, depth + 1)
    elif dtype.id == "struct":
        labels = resolve_names([key for key, _ in dtype.children])
        for label, (key, child) in zip(labels, dtype.children, strict=True):
            for keys, field in _flatten_column(
                _build_key_sql(sql, key, depth), child, resolve_names, depth
            ):
                yield [label, *keys], field
    else:
        yield [], _build_field(sql, dtype, depth)


def _build_key_sql(sql: str, key: str, depth: int) -> str:
    """Return the SQL that selects `key` from records inside `depth` levels of lists."""
    if not depth:
        return f"({sql}).{quote_identifier(key)}"
    element = f"element{depth}"
    return f"list_transform({sql}, lambda {element}: {_build_key_sql(element, key, depth - 1)})"


def _build_field(sql: str, dtype: Any, depth: int) -> Field:
    if not depth and re.fullmatch(r"U?HUGEINT|DECIMAL\(\d+,0\)", str(dtype)):
        # NumPy has no such integers. As text, they are parsed to int64 where they fit.
        return Field(f"{sql}::VARCHAR", "text", is_parsed=True)
    if not re.fullmatch(f"{_NUMERIC_TYPES}|null", dtype.id):
        return Field(sql, "text", is_parsed=dtype.id == "varchar" and not depth, depth=depth)
    is_integer = re.fullmatch(f"{_INTEGER_TYPES}|null", dtype.id)
    cast = "" if is_integer or dtype.id == "float" else f"DOUBLE{'[]' * depth}"
    content: Content = "list" if depth else "integer" if is_integer else "number"
    return Field(sql, content, depth=depth, cast=cast)
