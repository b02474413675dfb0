"""The library's log records, as the command's warnings and errors."""

import asyncio
import logging
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from . import terminal
from .process import explain


class _Lines(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        text, error = record.getMessage().strip(), record.exc_info and record.exc_info[1]
        if isinstance(error, asyncio.CancelledError):  # uvicorn has said how many it cut off
            return
        if error:
            text += f": {explain(error)}"
        terminal.tell("error" if record.levelno >= logging.ERROR else "warning", text)


@contextmanager
def logged(levels: Mapping[str, int]) -> Iterator[None]:
    """Show the records of these loggers, from these levels on."""
    handler = _Lines()
    before = {logger: logger.level for logger in map(logging.getLogger, levels)}
    for logger in before:
        logger.addHandler(handler)
        logger.setLevel(levels[logger.name])
    try:
        yield
    finally:
        for logger, level in before.items():
            logger.removeHandler(handler)
            logger.setLevel(level)
