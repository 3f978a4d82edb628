"""A quick check that another machine sees the same file."""

import zlib
from pathlib import Path
from typing import NamedTuple

from uqcli.errors import InputError, format_reason

_SAMPLE_BYTES = 1 << 16


class FileFingerprint(NamedTuple):
    """A file's absolute path, its size, and a checksum of its start, middle and end."""

    path: str
    size: int
    checksum: int


def compute_fingerprint(path: str) -> FileFingerprint:
    """Return the fingerprint of the file at `path`."""
    size, checksum = Path(path).stat().st_size, 0
    with open(path, "rb") as file:
        for offset in (0, size // 2, max(0, size - _SAMPLE_BYTES)):
            file.seek(offset)
            checksum = zlib.crc32(file.read(_SAMPLE_BYTES), checksum)
    return FileFingerprint(str(Path(path).resolve()), size, checksum)


def validate_fingerprint(expected: FileFingerprint) -> None:
    """Raise `InputError` if this machine lacks the file, or has a different one."""
    try:
        actual = compute_fingerprint(expected.path)
    except OSError as error:
        raise InputError(
            f"Cannot open {expected.path}: {format_reason(error)}.",
            "Put the input where every worker sees it under the same path.",
        ) from None
    if (actual.size, actual.checksum) != (expected.size, expected.checksum):
        raise InputError(
            f"{expected.path} differs from the file that uq was started on.",
            "Give every worker the same file, and leave it unchanged during the run.",
        )
