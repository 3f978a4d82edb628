"""A progress bar that appears only on a terminal, and only for long operations."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial

lazy from rich.console import Console
lazy from rich.progress import Progress

_DISPLAY_DELAY_SECONDS = 0.5


@contextmanager
def track_progress(description: str, total: int | None) -> Iterator[Callable[..., None]]:
    """Yield a function that takes the completed count and, optionally, a new description."""
    display_time = time.monotonic() + _DISPLAY_DELAY_SECONDS
    update_bar: Callable[..., None] | None = None

    with ExitStack() as stack:

        def report_progress(completed: int, text: str = description) -> None:
            nonlocal update_bar
            if update_bar is None and time.monotonic() >= display_time and sys.stderr.isatty():
                bar = Progress(console=Console(stderr=True), transient=True, redirect_stdout=False)
                update_bar = partial(bar.update, bar.add_task(text, total=total))
                stack.enter_context(bar)
            if update_bar is not None:
                update_bar(completed=completed, description=text)

        yield report_progress
