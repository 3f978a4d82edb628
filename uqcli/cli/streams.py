"""Standard output and standard error, either of which may be closed early or full."""

import os
import sys
from collections.abc import Iterable
from typing import TextIO

import typer

from uqcli.errors import InputError, format_reason
lazy from uqcli.report.formatting import escape_control_characters


def write_results(chunks: Iterable[bytes]) -> None:
    """Write to standard output. A reader that exits early, as `head` does, changes no status."""
    try:
        sys.stdout.buffer.writelines(chunks)
        sys.stdout.buffer.flush()
    except OSError as error:
        _redirect_to_null(sys.stdout)
        if not isinstance(error, BrokenPipeError):
            raise InputError(
                f"Cannot write the results: {format_reason(error)}.",
                "Free some space, or send them elsewhere.",
            ) from None


def print_message(
    label: str, message: str, fix: str | None = None, color: str | None = "red"
) -> None:
    """Write to standard error, in lines that are never wrapped and so are easy to search for."""
    text = f"{typer.style(f'{label}:', fg=color, bold=True)} {escape_control_characters(message)}"
    if fix is not None:
        text += f"\n{typer.style('Fix:', bold=True)} {escape_control_characters(fix)}"
    try:
        typer.echo(text, err=True, color=False if os.environ.get("NO_COLOR") else None)
    except OSError:
        _redirect_to_null(sys.stderr)


def _redirect_to_null(stream: TextIO) -> None:
    """Python flushes its streams at exit, and would fail on this one again."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
