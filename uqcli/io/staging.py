"""Temporary copies of inputs without random access: standard input, pipes and gzip files."""

import os
import stat
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from io import Reader
from pathlib import Path
lazy import gzip
lazy import tempfile
lazy import zlib

from uqcli.errors import InputError, format_reason
from uqcli.io.resources import validate_resources, wrap_resource_errors

STANDARD_INPUT = "-"
MAX_PIPE_BYTES = 64 << 30
MAX_UNCOMPRESSED_BYTES = 16 << 30
# Model outputs compress by a factor of 2 to 20, and a decompression bomb by about 1,000.
MAX_GZIP_RATIO, _MIN_GZIP_LIMIT_BYTES = 100, 256 << 20
_CHUNK_BYTES = 1 << 20

_scope: ContextVar[tuple[ExitStack, dict[str, str]]] = ContextVar("temporary_files")


@contextmanager
def manage_temporary_files() -> Iterator[None]:
    """Keep temporary copies of inputs until the block exits."""
    with ExitStack() as stack, _scope.set((stack, {})):
        yield


def get_local_path(path: str) -> str:
    """Return the path of a regular file that has the decompressed content of `path`."""
    local_paths = _scope.get((None, {}))[1]
    if path not in local_paths:
        is_pipe = path == STANDARD_INPUT or Path(path).is_fifo()
        with wrap_resource_errors(f"read {path}"):
            local_paths[path] = _decompress_file(_copy_pipe(path) if is_pipe else path, path)
    return local_paths[path]


def validate_regular_file(path: str) -> None:
    """Raise `InputError` unless `path` is a readable, non-empty regular file."""
    try:
        status = os.stat(path)
    except FileNotFoundError:
        fix = f"Check the {'pattern' if {*path} & {*'*?'} else 'path'} and the working directory."
        raise InputError(f"{path} does not exist.", fix) from None
    except (OSError, ValueError) as error:
        cause = f"Cannot open {path}: {format_reason(error)}."
        raise InputError(cause, "Check the path.") from None
    if stat.S_ISDIR(status.st_mode):
        pattern = os.path.join(path, "*.safetensors")
        raise InputError(f"{path} is a directory.", f"Pass the files in it, as in {pattern}.")
    if not stat.S_ISREG(status.st_mode):
        raise InputError(f"{path} is a pipe or a device.", "Save its content to a file first.")
    if not os.access(path, os.R_OK):
        raise InputError(f"Cannot open {path}: permission denied.", "Make the file readable.")
    if status.st_size == 0:
        raise InputError(f"{path} is empty.", "Save or download it again.")


def copy_to_temporary_file(
    stream: Reader[bytes], name: str, max_bytes: int = MAX_PIPE_BYTES
) -> str:
    """Copy the remainder of `stream` to a temporary file, and return its path."""
    try:
        directory = _scope.get()[0].enter_context(tempfile.TemporaryDirectory(prefix="uq-"))
        with open(os.path.join(directory, "input"), "wb") as file:
            while chunk := stream.read(_CHUNK_BYTES):
                if file.tell() + len(chunk) > max_bytes:
                    raise InputError(
                        f"The content of {name} is past the limit of {max_bytes >> 20:,} MiB.",
                        "If it is valid, save it as a regular file without compression.",
                    )
                file.write(chunk)
    except OSError as error:
        if error.errno is None:
            raise
        action = f"copy {name} to a temporary file"
        validate_resources(error, action)
        cause = f"Cannot {action}: {format_reason(error)}."
        raise InputError(cause, "Set TMPDIR to a writable directory.") from None
    return file.name


def _copy_pipe(path: str) -> str:
    if path != STANDARD_INPUT:
        with open(path, "rb") as pipe:
            local_path = copy_to_temporary_file(pipe, path)
    elif sys.stdin is None or sys.stdin.isatty():
        raise InputError("Nothing is piped to standard input (-).", "Pipe a file, or pass a path.")
    else:
        local_path = copy_to_temporary_file(sys.stdin.buffer, "standard input")
    if not os.path.getsize(local_path):
        raise InputError(f"The pipe {path} is empty.", "Check the command that writes to it.")
    return local_path


def _decompress_file(path: str, name: str) -> str:
    """Return the path of a decompressed copy of a gzip file, or else `path`."""
    validate_regular_file(path)
    with open(path, "rb") as file:
        # The header length of a safetensors file can equal the magic number of gzip.
        if file.read(3) != b"\x1f\x8b\x08" or name.lower().endswith(".safetensors"):
            return path
    max_bytes = max(_MIN_GZIP_LIMIT_BYTES, MAX_GZIP_RATIO * os.path.getsize(path))
    try:
        with gzip.open(path) as stream:
            return copy_to_temporary_file(stream, name, min(max_bytes, MAX_UNCOMPRESSED_BYTES))
    except (OSError, EOFError, zlib.error) as error:
        validate_resources(error, f"read {name}")
        cause = f"{name} is truncated or damaged ({format_reason(error)})."
        raise InputError(cause, "Save or download it again.") from None
