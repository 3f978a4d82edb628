"""Garbage collector settings for a short-lived process."""

import atexit
import gc
import sys


def reduce_garbage_collection() -> None:
    """Collect rarely, and skip the collection at exit, which takes 0.3 s with torch loaded."""
    # Imports allocate many objects and little garbage: collecting costs a fifth of a short run.
    gc.set_threshold(200_000)
    atexit.register(_skip_final_collection)


def require_final_collection() -> None:
    """Restore the collection at exit, so that the finalizers of user code run."""
    atexit.unregister(_skip_final_collection)


def _skip_final_collection() -> None:
    # Triton's nanobind module reports every object that is not collected as a leak.
    if "triton" not in sys.modules:
        gc.freeze()
