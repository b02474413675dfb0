"""Waits for a change in a folder: through inotify where there is that, and else by polling."""

import ctypes
import os
import sys
from contextlib import suppress
from functools import cache
from typing import Any

import anyio

_CHANGES = 0x2 | 0x80 | 0x400 | 0x800  # a write, a rename into it, and its own removal or move
_POLL_SECONDS = 0.004, 0.1
_WATCHED_SECONDS = 0.1, 1.0
"""The first and the longest pause. Another host's writes to a shared folder give no event."""


@cache
def _libc() -> Any:
    return ctypes.CDLL(None) if sys.platform == "linux" else None


class FolderWatch:
    """Call `arm`, look at the folder, and then `wait`. No change in between is missed."""

    def __init__(self, path: str) -> None:
        self._path = os.fsencode(path)
        self._fd = -1
        self._watching = False

    def arm(self) -> None:
        """This blocks."""
        if self._fd < 0 and (libc := _libc()) is not None:
            self._fd = libc.inotify_init1(os.O_NONBLOCK | os.O_CLOEXEC)
        if self._fd >= 0:
            with suppress(BlockingIOError):
                while len(os.read(self._fd, 1 << 16)) > 1 << 15:
                    pass
            self._watching = (
                self._watching or _libc().inotify_add_watch(self._fd, self._path, _CHANGES) >= 0
            )

    async def wait(self, last: float) -> float:
        """Wait for a change, or for a pause that is longer than the `last`. Gives that pause."""
        first, longest = _WATCHED_SECONDS if self._watching else _POLL_SECONDS
        with anyio.move_on_after(pause := min(max(first, 2 * last), longest)):
            await (anyio.wait_readable(self._fd) if self._watching else anyio.sleep_forever())
        return pause

    def close(self) -> None:
        """This blocks."""
        fd, self._fd, self._watching = self._fd, -1, False
        if fd >= 0:
            os.close(fd)
