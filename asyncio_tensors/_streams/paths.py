"""Paths as users give them."""

import os
from typing import TypeAlias

PathLike: TypeAlias = str | os.PathLike[str] | os.PathLike[bytes]

_NONBLOCK = getattr(os, "O_NONBLOCK", 0)
_BINARY = getattr(os, "O_BINARY", 0)


def expand(path: str | bytes) -> str:
    """Expand a leading `~`, unless something here really has that name. This may block."""
    text = os.fsdecode(path)
    if text.startswith("~") and not os.path.lexists(text.partition(os.sep)[0]):
        return os.path.expanduser(text)
    return text


def open_without_waiting(path: str | bytes, flags: int) -> int:
    """`os.open`, but a FIFO with nobody at the other end does not hold the thread."""
    return os.open(path, flags | _NONBLOCK | _BINARY, 0o666)
