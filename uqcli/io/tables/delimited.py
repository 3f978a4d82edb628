"""Delimited text, split by DuckDB. Its dialect detection is off, since that drops rows silently."""

import re
from collections.abc import Mapping, Sequence
from itertools import islice

lazy from duckdb import DuckDBPyConnection

from uqcli.errors import InputError, format_list
from uqcli.io.staging import get_local_path
from uqcli.io.tables.database import open_connection, quote_literal, quote_path
from uqcli.io.tables.quoting import mask_quoted_cells, normalize_quotes
from uqcli.io.tables.table import (
    MAX_LINE_BYTES,
    SAMPLE_ROW_COUNT,
    Field,
    RowSource,
    Table,
    add_field,
    infer_content,
    is_number,
    validate_column_count,
)
from uqcli.io.tensors.stored import map_file

_ID_NAME_PATTERN = r"(?i)(.*[\W_])?(id|idx|index)|unnamed: 0|.*(?-i:[a-z]I)d"
_TAIL_BYTES = 1 << 16
type _Row = Sequence[str | None]


def open_delimited(path: str) -> Table:
    """Open a delimited text file. Without a header, the columns are `column0`, `column1`, ..."""
    with open(get_local_path(path), encoding="utf-8-sig", newline="") as file:
        lines = filter(str.strip, iter(lambda: file.readline(MAX_LINE_BYTES), ""))
        delimiter, widths = _detect_layout(list(islice(lines, SAMPLE_ROW_COUNT)))
    validate_column_count(widths[-1], path)
    if (width := widths[len(widths) // 2]) == widths[-1] == 1:
        _validate_single_column(path)
    # The extra column detects rows with too many cells.
    columns = [f"c{index}" for index in range(widths[-1] + 1)]
    connection = open_connection()
    source, has_row_width = _build_source(path, delimiter, columns, width)
    # Testing the first cell alone is much faster, and decides most rows.
    has_value = f"trim(concat({', '.join(columns)})) <> ''"
    is_filled = f"CASE WHEN trim(c0) <> '' THEN true ELSE {has_value} END"
    relation = f"{source} WHERE CASE WHEN {has_row_width} THEN true ELSE {is_filled} END"

    query = f"SELECT {', '.join(columns)} FROM {relation} LIMIT {SAMPLE_ROW_COUNT}"
    first_rows = connection.execute(query).fetchall()
    first_rows = [tuple((cell or "").strip() or None for cell in row) for row in first_rows]
    filled_indices = [index for index, row in enumerate(first_rows) if any(row)]
    sample = [first_rows[index] for index in filled_indices]
    header_count, header = _find_header(sample, path)
    skip_count = filled_indices[header_count - 1] + 1 if header_count else 0
    del sample[:header_count]

    fields: dict[str, Field] = {}
    unnamed_columns, has_ids = {}, False
    for index, name in enumerate(header):
        cells = [row[index] for row in sample]
        if name is None and (not any(cells) or (index and any(header))):
            unnamed_columns[index] = columns[index]
            continue
        field = Field(columns[index], infer_content(cells), is_parsed=True)
        add_field(fields, name or f"column{index}", field, path)
        is_id = re.fullmatch(_ID_NAME_PATTERN, name) if name else any(header)
        has_ids |= bool(is_id) and field.content in ("integer", "text") and all(cells)

    has_decimal_comma = delimiter == ";" or _has_decimal_commas(sample)
    rows = RowSource(relation, skip_count, has_decimal_comma, unnamed_columns=unnamed_columns)
    # A row of only delimiters is how pandas writes NaN. But such a row would still have its id.
    if has_ids or _has_only_trailing_padding(connection, path, rows, fields, is_filled):
        rows = rows._replace(relation=f"{source} WHERE {is_filled}", skip_count=header_count)
    return Table(path, connection, rows, fields)


def _detect_layout(lines: Sequence[str]) -> tuple[str, list[int]]:
    """Return the delimiter that splits the most lines into equal widths, and the sorted widths."""
    candidates = []
    # The comma loses ties, since it may be a decimal separator.
    for delimiter in "\t;|,":
        records = re.split(r"[\r\n]+", mask_quoted_cells("".join(lines), delimiter))
        widths = sorted(row.count(delimiter) + 1 for row in records if row.strip(f"{delimiter} "))
        if widths and (median := widths[len(widths) // 2]) > 1:
            candidates.append((widths.count(median) / len(widths), delimiter, widths))
    if candidates:
        return max(candidates, key=lambda candidate: candidate[0])[1:]
    rows = [line.split() for line in lines]
    if 2 * sum(sum(map(is_number, row)) > 1 for row in rows) >= len(lines) > 0:
        return " ", sorted(map(len, rows))
    return ",", widths or [1]


def _build_source(path: str, delimiter: str, columns: Sequence[str], width: int) -> tuple[str, str]:
    """Return the SQL relation of all rows as text, and the condition that a row has `width` cells.

    An empty cell is '', and a cell that a short row lacks is null.
    """
    # Runs of spaces align numbers, so such lines are read as one cell and split below.
    is_aligned = delimiter == " "
    separator = "\x1f" if is_aligned else delimiter
    types = dict.fromkeys(columns[:1] if is_aligned else columns, "VARCHAR")
    local_path, is_multiline = normalize_quotes(path, separator)
    # DuckDB pads short rows in parallel only if no cell spans lines.
    source = (
        f"read_csv({quote_path(local_path)}, delim = {quote_literal(separator)}, "
        f"columns = {types}, auto_detect = false, header = false, quote = '\"', escape = '\"', "
        "nullstr = '\x1e', strict_mode = false, null_padding = true, hive_partitioning = false, "
        f"compression = 'none', max_line_size = {MAX_LINE_BYTES}, parallel = {not is_multiline})"
    )
    if not is_aligned:
        has_last_cell = "c0 = ''" if width == 1 else f"c{width - 1} IS NOT NULL"
        return source, f"{has_last_cell} AND c{width} IS NULL"
    words = "list_filter(string_split(ltrim(c0, '# '), ' '), lambda word: word <> '')"
    selection = ", ".join(f"words[{i + 1}] AS {column}" for i, column in enumerate(columns))
    source = f"(SELECT {selection}, line FROM (SELECT {words} AS words, c0 AS line FROM {source}))"
    return source, f"line = repeat(' ', {width - 1})"


def _validate_single_column(path: str) -> None:
    """Raise `InputError` for an empty line between values, which is how Polars writes null."""
    content = map_file(path)
    first_value = re.search(rb"[^\s\xef\xbb\xbf]", content)
    gap = first_value and re.compile(rb"\n *\r?\n\s*+\S").search(content, first_value.start())
    # In a double-spaced file, no value directly follows another.
    if gap and re.search(rb"\S *\r?\n *\S", content):
        line_number = bytes(content[: gap.start()]).count(b"\n") + 2
        raise InputError(
            f"Line {line_number:,} of {path} is empty, which is a missing value in one column.",
            "Fill in the value, or remove the line if it is not a row.",
        )


def _has_only_trailing_padding(
    connection: DuckDBPyConnection,
    path: str,
    rows: RowSource,
    fields: Mapping[str, Field],
    is_filled: str,
) -> bool:
    """Return whether all rows of only delimiters are the padding that ends a spreadsheet export.

    A row whose numbers are NaN keeps its label, so this requires both kinds of columns.
    """
    contents = {field.content for field in fields.values()}
    if not (contents & {"number", "list"} and contents & {"integer", "text"}):
        return False
    last_line = bytes(map_file(path)[-_TAIL_BYTES:]).rstrip(b"\r\n ").splitlines()[-1:]
    if b"".join(last_line).strip(b'\t;|," '):
        return False
    query = f"SELECT {is_filled} AS is_filled FROM {rows.relation}"
    mask = connection.sql(query).fetchnumpy()["is_filled"][rows.skip_count :]
    return bool((mask[:-1] >= mask[1:]).all())


def _find_header(rows: Sequence[_Row], path: str) -> tuple[int, _Row]:
    """Return the index of the first data row, and the column names."""
    if not rows:
        return 0, ()
    index = 0
    while index + 1 < len(rows) and _is_title(rows[index], rows[index + 1 :]):
        index += 1
    if not _is_header(rows[index], rows[index + 1 :] or rows[index:], path):
        return index, [None] * len(rows[index])
    # `np.savetxt` writes its header as a comment.
    return index + 1, [name and name.removeprefix("# ") for name in rows[index]]


def _is_title(row: _Row, later_rows: Sequence[_Row]) -> bool:
    """Return whether `row` is one text above wider rows, or mismatches a header below it."""
    cells, *later = (list(filter(None, other)) for other in (row, *later_rows))
    if row[0] is not None and is_number(row[0]):
        return False
    if len(cells) == 1 and row[0] is not None:
        return any(len(other) > 1 for other in later)
    if not any(is_number(cell) for other in later[1:] for cell in other):
        return False
    if len(later[0]) == len(cells) or any(map(is_number, later[0])):
        return False
    width = max(map(len, later[-10:]))
    return len(cells) != width and (len(cells) < len(later[0]) or len(later[0]) >= width - 1)


def _is_header(row: _Row, later_rows: Sequence[_Row], path: str) -> bool:
    cells = list(filter(None, row))
    if not (numbers := list(filter(is_number, cells))):
        return not any(infer_content([cell]) == "list" for cell in cells)
    # Numeric names are distinct integers: years, class labels, or the 0, 1, 2 of pandas.
    if not all(map(_is_integer, numbers)) or len({*numbers}) < len(numbers):
        return False
    values = list(map(int, numbers))
    is_ascending = values == sorted(values)
    pairs = zip(row, later_rows[0], strict=True)
    if is_ascending and any(is_number(c or "") and not is_number(name or "") for name, c in pairs):
        return True
    is_range = values == list(range(len(values)))
    if is_range and len(values) > 2:
        return True

    # Otherwise only the contrast with fractions in the same columns indicates a header.
    columns = [
        [_is_integer(cell) for cell in column if cell]
        for name, *column in zip(row, *later_rows, strict=True)
        if is_number(name or "")
    ]
    if len(values) == 1:
        return is_range and not any(columns[0])
    if values == [1, 0] or all(map(all, columns)):
        return False
    if not any(any(column) and not all(column) for column in columns):
        return True
    if values != [0, 1] and any(2 * sum(column) > len(column) for column in columns):
        return False
    raise InputError(
        f"Cannot tell whether the first row of {path} ({format_list(cells)}) is a header or data.",
        "Start the file with a header of names, such as logit_0,logit_1 or prob_0,prob_1.",
    )


def _is_integer(cell: str) -> bool:
    return re.fullmatch(r"-?[0-9]{1,18}", cell) is not None


def _has_decimal_commas(rows: Sequence[_Row]) -> bool:
    """Return whether some number has a comma that cannot be a thousands separator."""
    numbers = [cell for row in rows for cell in row if cell and "," in cell and is_number(cell)]
    return not all(re.fullmatch(r"[-+]?[1-9]\d{0,2}(,\d{3})+(\.\d*)?", cell) for cell in numbers)
