"""Positional scatter and gather on a descriptor, and syncing it. These block."""

import os
import sys
import threading
from collections.abc import Sequence
from contextlib import suppress

from .._core.buffers import drop_bytes

IOV_MAX = 1024

_seeking = threading.Lock()


def _read_once(fd: int, views: list[memoryview], offset: int) -> int:
    if hasattr(os, "preadv"):
        return os.preadv(fd, views, offset)
    with _seeking, open(fd, "rb", buffering=0, closefd=False) as file:
        file.seek(offset)
        return file.readinto(views[0])


def _write_once(fd: int, views: list[memoryview], offset: int) -> int:
    if hasattr(os, "pwritev"):
        return os.pwritev(fd, views, offset)
    with _seeking:
        os.lseek(fd, offset, os.SEEK_SET)
        return os.write(fd, views[0])


def read_at(fd: int, buffers: Sequence[memoryview], offset: int) -> int:
    """Fill `buffers` from `offset` on. The count is short only at the end of the file."""
    position = offset
    for first in range(0, len(buffers), IOV_MAX):
        views = [view for view in buffers[first : first + IOV_MAX] if view]
        while views:
            count = _read_once(fd, views, position)
            if not count:
                return position - offset
            position += count
            drop_bytes(views, count)
    return position - offset


def write_at(fd: int, buffers: Sequence[memoryview], offset: int) -> None:
    for first in range(0, len(buffers), IOV_MAX):
        views = [view for view in buffers[first : first + IOV_MAX] if view]
        while views:
            count = _write_once(fd, views, offset)
            offset += count
            drop_bytes(views, count)


def sync_file(fd: int, *, times: bool = True) -> None:
    """Wait until the disk has the file. It is quicker without the `times` of its changes."""
    if sys.platform == "darwin":  # its fsync stops at the drive's cache
        import fcntl

        with suppress(OSError):  # a file system that cannot ask for more
            fcntl.fcntl(fd, fcntl.F_FULLFSYNC)
            return
    (os.fsync if times else getattr(os, "fdatasync", os.fsync))(fd)
