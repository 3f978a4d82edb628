"""Open files and loaded models that a Dask worker reuses between the tasks of a run."""

import threading
import time
from collections.abc import Callable
from typing import Any

IDLE_TIMEOUT_SECONDS = 30.0

_lock = threading.Lock()
_resources: dict[str, tuple[Any, float]] = {}


def get_cached_resource[T](key: str, create_resource: Callable[[], T]) -> T:
    """Return the resource of `key`, which is created once and evicted when idle."""
    with _lock:
        if key in _resources:
            resource: T = _resources[key][0]
        else:
            resource = create_resource()
            threading.Thread(target=_evict_when_idle, args=[key], daemon=True).start()
        _resources[key] = resource, time.monotonic()
        return resource


def _evict_when_idle(key: str) -> None:
    while True:
        time.sleep(IDLE_TIMEOUT_SECONDS)
        with _lock:
            if time.monotonic() - _resources[key][1] >= IDLE_TIMEOUT_SECONDS:
                del _resources[key]
                return
