"""Running tasks on a Dask cluster, and reporting its failures within seconds."""

import logging
import re
import time
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import CancelledError
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from importlib.util import find_spec
from typing import Any

lazy from distributed import Client, KilledWorker, get_worker

from uqcli._version import __version__
from uqcli.errors import InputError, format_count, format_reason
from uqcli.io.staging import manage_temporary_files

CONNECT_TIMEOUT_SECONDS = 4.0
WORKER_TIMEOUT_SECONDS = 4.0
HEARTBEAT_TIMEOUT_SECONDS = 20.0
_TASKS_PER_THREAD = 4
# A worker's nanny needs a few seconds to start another, and a busy scheduler to answer.
_RUNNING_TIMEOUT_FACTOR = 3
_INSTALL_FIX = "Install the same release, as uqcli[cluster], for the scheduler and every worker."


def map_on_cluster[T, R](
    address: str, function: Callable[[T], R], create_items: Callable[[int], Iterable[T]]
) -> Generator[R]:
    """Yield `function(item)` in order, for the items of `create_items(min_count)`.

    Each call must be picklable, and give the same result however often and wherever it runs.
    """
    with _connect_client(address) as client:
        cluster = _Cluster(client, address)
        max_pending_count = _TASKS_PER_THREAD * cluster.wait_for_workers(timeout_factor=1)
        pending: deque[tuple[Callable[[], R], Any]] = deque()
        for item in create_items(max_pending_count):
            task = partial(function, item)
            pending.append((task, cluster.submit_task(task)))
            if len(pending) > max_pending_count:
                yield cluster.wait_for_result(*pending.popleft())
        while pending:
            yield cluster.wait_for_result(*pending.popleft())


class _Cluster:
    """A client, and the workers that are neither paused nor silent."""

    def __init__(self, client: Any, address: str) -> None:
        self._client, self._address = client, address
        self._heartbeats: dict[str, tuple[float, float]] = {}
        self._allowed_workers: list[str] | None = None

    def submit_task(self, task: Callable[[], object]) -> Any:
        return self._client.submit(
            _run_task, __version__, task, pure=False, workers=self._allowed_workers
        )

    def wait_for_workers(self, timeout_factor: int) -> int:
        """Return the thread count of the active workers, as soon as there is one."""
        deadline = time.monotonic() + timeout_factor * WORKER_TIMEOUT_SECONDS
        while self._client.status == "running":
            workers = self._client.sync(
                self._client.scheduler.identity,
                n_workers=-1,
                callback_timeout=timeout_factor * CONNECT_TIMEOUT_SECONDS,
            )["workers"]
            if active := [name for name, state in workers.items() if self._is_active(name, state)]:
                self._allowed_workers = active if len(active) < len(workers) else None
                return sum(workers[name]["nthreads"] for name in active)
            if time.monotonic() > deadline:
                inactive = f": {format_count(len(workers), 'worker')} paused or not responding"
                raise InputError(
                    f"The cluster at {self._address} has no workers{' left' * (timeout_factor > 1)}"
                    f"{inactive if workers else ''}.",
                    f"Start some with `dask worker {self._address} --memory-limit=0`, or see "
                    "their logs.",
                )
            time.sleep(0.1)
        raise ConnectionError

    def wait_for_result[R](self, task: Callable[[], R], future: Any) -> R:
        """Return the result, and submit `task` again whenever the active workers change."""
        submitted_workers = None
        while True:
            try:
                result: R | InputError = future.result(timeout=1)
            except TimeoutError:
                self.wait_for_workers(_RUNNING_TIMEOUT_FACTOR)
                if self._allowed_workers != submitted_workers:
                    submitted_workers, future = self._allowed_workers, self.submit_task(task)
                continue
            except (ImportError, AttributeError, RuntimeError) as error:
                if not re.search("No module named|Can't get attribute|deserializ", str(error)):
                    raise
                raise InputError(
                    f"The cluster at {self._address} cannot load this release of uq "
                    f"({format_reason(error)}).",
                    _INSTALL_FIX,
                ) from None
            if isinstance(result, InputError):
                raise result
            return result

    def _is_active(self, name: str, state: dict[str, Any]) -> bool:
        # `last_seen` is on the scheduler's clock, so only its changes are timed here.
        if self._heartbeats.get(name, (None,))[0] != state["last_seen"]:
            self._heartbeats[name] = state["last_seen"], time.monotonic()
        silence = time.monotonic() - self._heartbeats[name][1]
        return bool(state["status"] == "running" and silence < HEARTBEAT_TIMEOUT_SECONDS)


@contextmanager
def _connect_client(address: str) -> Iterator[Any]:
    if find_spec("distributed") is None:
        raise InputError("--scheduler needs Dask, which is missing.", "Install uqcli[cluster].")
    with ExitStack() as stack:
        # Dask's loggers would repeat, with tracebacks, what is reported here in one message.
        stack.callback(logging.disable, logging.root.manager.disable)
        logging.disable()
        try:
            client = Client(address, timeout=CONNECT_TIMEOUT_SECONDS, set_as_default=False)
        except Exception as error:
            # Each of Dask's protocols raises a different type.
            raise InputError(
                f"Cannot reach a scheduler at {address} ({format_reason(error)}).",
                "Check the address, such as tcp://host:8786, and that `dask scheduler` runs "
                "there. TLS takes its certificates from Dask's configuration.",
            ) from None
        try:
            yield client
        except KilledWorker:
            raise InputError(
                "The same rows killed one worker after another.",
                "See the workers' logs, and start them as `dask worker --memory-limit=0`.",
            ) from None
        except OSError, CancelledError:
            raise InputError(
                f"The connection to the scheduler at {address} was lost.",
                "Restart it, and run again.",
            ) from None
        finally:
            with suppress(OSError):
                client.close(timeout=CONNECT_TIMEOUT_SECONDS / 2)


def _run_task[R](version: str, task: Callable[[], R]) -> R | InputError:
    """Return an `InputError` instead of raising it, so that the worker logs no traceback."""
    try:
        if version != __version__:
            raise InputError(f"It has uq {__version__}, not {version}.", _INSTALL_FIX)
        with manage_temporary_files():
            return task()
    except InputError as error:
        cause, fix = error.cause, error.fix
    except OSError as error:
        cause, fix = f"{format_reason(error)}.", "Check that worker's disk and limits."
    return InputError(f"On the worker {get_worker().address}: {cause}", fix)
