"""Connections to DuckDB, restricted to local files, and SQL quoting."""

import glob
import os
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from types import FrameType
from weakref import WeakSet

lazy import duckdb
lazy from duckdb import DuckDBPyConnection

type _Connections = WeakSet[DuckDBPyConnection]
_main_thread_connections: _Connections = WeakSet()


def open_connection() -> DuckDBPyConnection:
    """Return a new connection, which never installs extensions, prints or spills to disk."""
    connection = _get_database(os.getpid()).cursor()
    if threading.current_thread() is threading.main_thread():
        _main_thread_connections.add(connection)
    return connection.execute("SET enable_progress_bar = false")


@contextmanager
def propagate_signals() -> Iterator[None]:
    """Raise the exception of a SIGINT or SIGTERM handler, which DuckDB would discard.

    DuckDB runs the handler during a query, raises `RuntimeError`, and leaves the query running.
    """
    is_main_thread = threading.current_thread() is threading.main_thread()
    numbers = (signal.SIGINT, signal.SIGTERM) if is_main_thread else ()
    handlers = {int(n): handler for n in numbers if callable(handler := signal.getsignal(n))}
    exceptions: list[BaseException] = []

    def handle_signal(number: int, frame: FrameType | None) -> None:
        try:
            handlers[number](number, frame)
        except BaseException as error:
            exceptions.append(error)
            raise

    try:
        for number in handlers:
            signal.signal(number, handle_signal)
        yield
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
        if exceptions:
            for connection in list(_main_thread_connections):
                with suppress(duckdb.ConnectionException):
                    connection.interrupt()
            raise exceptions[0] from None


@cache
def _get_database(process_id: int) -> DuckDBPyConnection:
    """Return one database per process: start-up takes 25 ms, and a fork cannot use its parent's."""
    # That optimizer takes quadratic time in the column count, and these queries repeat little.
    config = {"temp_directory": "", "disabled_optimizers": "common_subexpressions"}
    return duckdb.connect(config={**config, "autoinstall_known_extensions": False})


def quote_literal(text: str) -> str:
    """Return `text` as an SQL string literal."""
    return "'" + text.replace("'", "''") + "'"


def quote_identifier(name: str) -> str:
    """Return `name` as an SQL identifier."""
    return '"' + name.replace('"', '""') + '"'


def quote_path(path: str) -> str:
    """Return `path` as an SQL literal that DuckDB interprets as neither a glob nor a URL."""
    return quote_literal(glob.escape(os.path.abspath(path)))
