"""Validation of output paths, and atomic replacement of files."""

import os
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
lazy import tempfile

from uqcli.errors import InputError, format_reason
from uqcli.io.resources import wrap_resource_errors
lazy from uqcli.io.checkpoints import is_checkpoint


def validate_output_path(path: str, inputs: Iterable[str], overwrite: bool = False) -> None:
    """Raise `InputError` if `path` is unwritable or in `inputs`.

    An existing checkpoint is also an error, unless `overwrite` is true.
    """
    directory, exists = Path(path).resolve().parent, os.path.exists(path)
    if not os.path.isdir(directory):
        raise InputError(f"The directory of {path} does not exist.", "Create the directory.")
    if exists and not os.path.isfile(path):
        raise InputError(f"{path} exists and is not a regular file.", "Choose another path.")
    if exists and any(os.path.exists(other) and os.path.samefile(path, other) for other in inputs):
        raise InputError(f"{path} is an input, and would be overwritten.", "Choose another path.")
    if not os.access(directory, os.W_OK) or (exists and not os.access(path, os.W_OK)):
        raise InputError(f"Cannot write {path}: permission denied.", "Choose another path.")
    if exists and not overwrite and os.access(path, os.R_OK) and is_checkpoint(path):
        raise InputError(
            f"{path} is a checkpoint, and would be overwritten.",
            "Choose another path, or pass --overwrite to replace it.",
        )


@contextmanager
def write_atomically(path: str) -> Iterator[str]:
    """Yield a temporary path, which replaces `path` if the block raises no exception."""
    target = Path(path).resolve()
    try:
        with (
            wrap_resource_errors(f"write {path}"),
            tempfile.TemporaryDirectory(prefix=".uq-", dir=target.parent) as directory,
        ):
            temporary, template = Path(directory, "partial"), Path(directory, "mode")
            yield str(temporary)
            # Some writers create private files. Keep the old file's mode, or apply the umask.
            template.touch()
            shutil.copymode(target if target.exists() else template, temporary)
            with temporary.open("rb+") as file:
                os.fsync(file.fileno())
            temporary.replace(target)
    except OSError as error:
        cause = f"Cannot write {path}: {format_reason(error)}."
        raise InputError(cause, "Choose another path.") from None
