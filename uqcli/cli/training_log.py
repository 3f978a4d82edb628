"""The library's training log, on standard error."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from typing import override

from uqcli.cli.streams import print_message


class _MessageHandler(logging.Handler):
    @override
    def emit(self, record: logging.LogRecord) -> None:
        label, _, message = record.getMessage().partition(": ")
        print_message(label, message, color="red" if record.levelno > logging.INFO else None)


@contextmanager
def print_training_log() -> Iterator[None]:
    """Print the messages of the training package, which have the form "Label: text"."""
    logger, handler = logging.getLogger("uqcli.training"), _MessageHandler()
    logger.setLevel(logging.INFO)
    logger.addHandler(handler)
    try:
        yield
    finally:
        logger.removeHandler(handler)
