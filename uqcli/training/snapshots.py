"""Periodic snapshots beside the output path, from which an interrupted run resumes."""

import glob
import itertools
import json
import os
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from uqcli.errors import InputError, format_reason
from uqcli.io.tensors.stored import wrap_read_errors
from uqcli.models.storage import FileFormat, load_tensors
from uqcli.training.trainer import DivergedError, Trainer

SNAPSHOT_SUFFIX = ".resume"
SNAPSHOT = FileFormat("uq.snapshot", 1, "a training snapshot", "Delete it, and omit --resume.")
_MIN_INTERVAL_SECONDS = 3.0
_MAX_OVERHEAD_FRACTION = 0.02
_RESERVATION_TIMEOUT_SECONDS = 0.2


class Snapshots:
    """The snapshots of the training run that `run` identifies."""

    def __init__(self, run: Mapping[str, Any], output: str | None, stem: str, resume: bool) -> None:
        """If `output` is None, the checkpoint takes the first unused name that has `stem`."""
        self._run, self._next_save_time = run, 0.0
        resumed_path = _find_run(run, output, stem) if resume else None
        self.output_path = resumed_path or _reserve_path(run, output, stem)
        self._path = self.output_path + SNAPSHOT_SUFFIX

    @contextmanager
    def track_run(self, trainer: Trainer) -> Iterator[None]:
        """Restore `trainer` when resuming. On exit, keep the snapshot only if it can be resumed."""
        # A snapshot without tensors is the reservation of a run that has made no step.
        if state := load_tensors(self._path):
            with wrap_read_errors(self._path):
                trainer.restore_state(state)
            del state
        try:
            self.save_if_due(trainer)
            yield
        except InputError as error:
            if isinstance(error, DivergedError) or not trainer.step:
                os.remove(self._path)
            raise
        Path(self._path).unlink(missing_ok=True)

    def save_if_due(self, trainer: Trainer) -> None:
        start = time.monotonic()
        if start >= self._next_save_time:
            SNAPSHOT.save(self._path, {"run": self._run}, trainer.get_state())
            interval = (time.monotonic() - start) / _MAX_OVERHEAD_FRACTION
            self._next_save_time = start + max(_MIN_INTERVAL_SECONDS, interval)


def find_config_mismatch(
    path: str, stored: Mapping[str, Any], run: Mapping[str, Any]
) -> InputError | None:
    """Return the error to raise if the run `stored` in `path` differs from `run`."""
    for key, value in json.loads(json.dumps(run, default=repr)).items():
        if stored.get(key) != value:
            return InputError(
                f"{path} is from another run: its {key} was {stored.get(key)}, not {value}.",
                "Resume with the same data and options, or start a new run with another -o.",
            )
    return None


def _find_run(run: Mapping[str, Any], output: str | None, stem: str) -> str | None:
    """Return the output path of the interrupted `run`, or None if it left an empty snapshot."""
    pattern = glob.escape(output) if output else f"{glob.escape(stem)}*.safetensors"
    error = InputError(
        f"There is no interrupted run to resume: no file matches {pattern}{SNAPSHOT_SUFFIX}.",
        "Pass the same -o as before, or omit --resume to start a new run.",
    )
    paths = sorted(glob.glob(pattern + SNAPSHOT_SUFFIX))
    for path in filter(os.path.getsize, paths):
        mismatch = find_config_mismatch(path, SNAPSHOT.read_description(path).get("run", {}), run)
        if mismatch is None:
            return path.removesuffix(SNAPSHOT_SUFFIX)
        error = mismatch
    if not all(map(os.path.getsize, paths)):
        return None
    raise error


def _reserve_path(run: Mapping[str, Any], output: str | None, stem: str) -> str:
    """Reserve an output path against concurrent runs, by creating its snapshot exclusively."""
    content = SNAPSHOT.serialize_description({"run": run})
    names = (f"{stem}{f'-{n}' if n > 1 else ''}.safetensors" for n in itertools.count(1))
    for path in [output] if output else itertools.filterfalse(os.path.lexists, names):
        try:
            _remove_if_abandoned(Path(path + SNAPSHOT_SUFFIX))
            with open(path + SNAPSHOT_SUFFIX, "xb") as file:
                file.write(content)
        except FileExistsError:
            continue
        except OSError as error:
            cause = f"Cannot write {path}: {format_reason(error)}."
            raise InputError(cause, "Pass another -o.") from None
        return path
    raise InputError(
        f"{output}{SNAPSHOT_SUFFIX} holds a run that was interrupted, or is still running.",
        "Pass --resume to continue it, or delete that file to start a new run.",
    )


def _remove_if_abandoned(path: Path) -> None:
    """Remove a snapshot that stays empty: its run was killed between creating and writing it."""
    with suppress(FileNotFoundError):
        if not path.stat().st_size:
            time.sleep(_RESERVATION_TIMEOUT_SECONDS)
            if not path.stat().st_size:
                path.unlink()
