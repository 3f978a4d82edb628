"""Validation of the quotes in delimited text, where one stray quote can absorb later rows."""

import codecs
import re
from io import BytesIO
from itertools import product

import numpy as np

from uqcli.errors import InputError
from uqcli.io.staging import copy_to_temporary_file, get_local_path
from uqcli.io.tensors.stored import map_file

_DOUBLED_QUOTE, _BACKSLASH_ESCAPE = '""', r"\\[\s\S]"
_CHUNK_BYTES = 1 << 20


def normalize_quotes(path: str, delimiter: str) -> tuple[str, bool]:
    """Return a local path whose quotes follow RFC 4180, and whether a cell spans lines.

    A file that escapes quotes with a backslash, as Spark does, is converted to a temporary copy.
    """
    content = map_file(path)
    if bytes(content[:3]) == codecs.BOM_UTF8:
        content = content[3:]
    if _has_only_simple_quotes(content, delimiter):
        return get_local_path(path), False

    # The strictest dialect that parses the whole file is the one that wrote it.
    has_backslash = re.search(rb'"(?<=\\")', content) is not None
    strictness = (True, False) if has_backslash else (False,)
    escapes = (_DOUBLED_QUOTE, _BACKSLASH_ESCAPE) if has_backslash else (_DOUBLED_QUOTE,)
    valid_length = 0
    for is_strict, is_multiline, escape in product(strictness, (False, True), escapes):
        pattern = _build_file_pattern(delimiter, escape, is_strict, is_multiline)
        match = re.match(pattern.encode(), content)
        valid_length = max(valid_length, match.end() if match else 0)
        if valid_length < len(content):
            continue
        if is_multiline and delimiter == "\t":
            _validate_multiline_cells(path)
        if escape == _DOUBLED_QUOTE:
            return get_local_path(path), is_multiline
        cell_pattern = _build_start_pattern(delimiter) + _build_body_pattern(escape, True)
        converted = re.sub(cell_pattern.encode(), _convert_escapes, content)
        return copy_to_temporary_file(BytesIO(converted), path), True
    line_number = len(bytes(content[: valid_length + 1]).splitlines())
    raise InputError(
        f"Line {line_number:,} of {path} opens a quote that is not closed at the end of a cell.",
        'Close the quote. Inside a quoted cell, write a quote as "".',
    )


def mask_quoted_cells(text: str, delimiter: str) -> str:
    """Return `text` with a placeholder for each quoted cell. The last cell may be truncated."""
    bodies = (_build_body_pattern(escape, True) for escape in (_DOUBLED_QUOTE, _BACKSLASH_ESCAPE))
    closed = rf"(?:{'|'.join(bodies)}) *+(?![^{delimiter}\r\n])"
    return re.sub(rf'{_build_start_pattern(delimiter)}(?:{closed}|(?:[^"]++|"")*+\Z)', "_", text)


def _has_only_simple_quotes(content: memoryview, delimiter: str) -> bool:
    """Return whether all quotes enclose whole cells on one line, much faster than a pattern can."""
    data, quote_count = np.frombuffer(content, np.uint8), 0
    is_boundary = np.isin(np.arange(256), list(f'{delimiter}\r\n"'.encode()))
    for start in range(0, len(data), _CHUNK_BYTES):
        chunk = data[start : start + _CHUNK_BYTES]
        quotes, parity = np.flatnonzero(chunk == ord('"')) + start, quote_count % 2
        if not (len(quotes) or parity):
            continue
        breaks = np.flatnonzero((chunk == ord("\n")) | (chunk == ord("\r"))) + start
        previous = data.take(quotes - 1, mode="clip")
        following = data.take(quotes[1 - parity :: 2] + 1, mode="clip")
        if (
            ((quotes.searchsorted(breaks) + parity) % 2).any()
            or (previous == ord("\\")).any()
            or not (is_boundary[previous[parity::2]].all() and is_boundary[following].all())
        ):
            return False
        quote_count += len(quotes)
    return quote_count % 2 == 0


def _build_start_pattern(delimiter: str) -> str:
    """Return a pattern for a quote that opens a cell. DuckDB allows one space before it."""
    return rf'"(?:(?<![^{delimiter}\r\n]")|(?<=[{delimiter}\r\n] "))'


def _build_body_pattern(escape: str, is_multiline: bool) -> str:
    """Return a pattern for the content of a quoted cell and its closing quote."""
    excluded = ("" if is_multiline else r"\r\n") + ("" if escape == _DOUBLED_QUOTE else r"\\")
    return f'(?:[^"{excluded}]++|{escape})*+"'


def _build_file_pattern(delimiter: str, escape: str, is_strict: bool, is_multiline: bool) -> str:
    """Return a pattern that matches up to the first quote that is invalid in a dialect."""
    start, end = _build_start_pattern(delimiter), rf"(?![^{delimiter}\r\n])"
    token = f"{start}{_build_body_pattern(escape, is_multiline)} *+{end}"
    if not is_strict:
        # Writers that never quote produce cells such as `"Yes" she said` and `5" disk`.
        text = rf'[^"{delimiter}\r\n]*+'
        token += f'|{start}{_build_body_pattern(escape, False)}{text}(?:"{text}"{text})*+{end}'
        token += f'|(?!{start})"'
    return f'[^"]*+(?:(?:{token})[^"]*+)*+'


def _convert_escapes(cell: re.Match[bytes]) -> bytes:
    return re.sub(rb'\\(["\\])', lambda match: match[1].replace(b'"', b'""'), cell[0])


def _validate_multiline_cells(path: str) -> None:
    """Raise `InputError` if the lines inside quotes are complete rows of a tab-separated file."""
    with open(get_local_path(path), "rb") as file:
        tab_counts = {line.count(b"\t") for line in file if line.strip()}
    if len(tab_counts) == 1 and tab_counts != {0}:
        raise InputError(
            f"A quoted cell of {path} spans several lines that are each a complete row.",
            'Enclose every cell that contains a quote in quotes, and write that quote as "".',
        )
