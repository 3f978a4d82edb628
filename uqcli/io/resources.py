"""Errors that are caused by exhausted system resources rather than by a file's content."""

import errno
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager

from uqcli.errors import InputError

_DISK_FIX = "Free disk space, or use another disk. TMPDIR sets the disk of temporary files."
_FIXES = {
    errno.ENFILE: "Close other programs, or raise the system's limit of open files.",
    errno.EMFILE: "Raise the limit of open files, as with ulimit -n 4096.",
    errno.ENOSPC: _DISK_FIX,
    errno.EDQUOT: _DISK_FIX,
    errno.EFBIG: "Raise the file size limit (ulimit -f), or use another file system.",
}


def validate_resources(error: Exception, action: str) -> None:
    """Raise "Cannot `action`: ..." if `error` is due to a full disk or a limit of the system."""
    for code, fix in _FIXES.items():
        # DuckDB, safetensors and torch report the system's error only in their message.
        if re.search(rf"[:\]] {re.escape(reason := os.strerror(code))}", str(error)):
            raise InputError(f"Cannot {action}: {reason}.", fix) from None


@contextmanager
def wrap_resource_errors(action: str) -> Iterator[None]:
    """Apply `validate_resources` to any exception of the block, except for an `InputError`."""
    try:
        yield
    except Exception as error:
        if not isinstance(error, InputError):
            validate_resources(error, action)
        raise
