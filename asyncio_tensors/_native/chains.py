"""Chains: short lists of file calls, which take one turn at the GIL and end at the first error."""

import os
from array import array
from collections.abc import Sequence
from time import perf_counter
from typing import NamedTuple

from .._core import blocked_since
from .jobs import Job
from .library import INT64, POINTER, address, declare

_new = declare("at_chain_new", POINTER, POINTER, INT64)
_done = declare("at_chain_done", INT64, POINTER)
_WRITE, _SYNC, _LOCK, _UNLOCK, _CHECK = range(5)


class Call(NamedTuple):
    """One call on an open file: a row of the core's table, and the owner of its bytes."""

    kind: int
    fd: int
    address: int = 0
    length: int = 0
    number: int = 0
    owner: object = None

    @staticmethod
    def write(fd: int, offset: int, data: bytes | memoryview) -> "Call":
        """All of a flat buffer of bytes."""
        if isinstance(data, bytes):  # to copy a line is quicker than to find where it is
            return Call(_WRITE, fd, *(copy := array("B", data)).buffer_info(), offset, copy)
        return Call(_WRITE, fd, address(data), len(data), offset, data)

    @staticmethod
    def sync(fd: int) -> "Call":
        """Wait until the disk has its bytes and its size."""
        return Call(_SYNC, fd)

    @staticmethod
    def lock(fd: int) -> "Call":
        """An exclusive `flock`, or `BlockingIOError`."""
        return Call(_LOCK, fd)

    @staticmethod
    def unlock(fd: int) -> "Call":
        return Call(_UNLOCK, fd)

    @staticmethod
    def check(fd: int, path: str, size: int = -1) -> "Call":
        """`FileNotFoundError` unless `path` leads to it; `ESTALE` unless it has a given `size`."""
        name = array("B", os.fsencode(path) + b"\0")
        return Call(_CHECK, fd, *name.buffer_info(), size, name)


class Chain(Job[None]):
    """Makes `calls` in order, and raises the first one's `OSError`."""

    def __init__(self, calls: Sequence[Call]) -> None:
        self._calls = tuple(calls)
        self._table = array("q", [field for call in calls for field in call[:5]])
        super().__init__(_new(self._table.buffer_info()[0], len(calls)))

    @property
    def done(self) -> int:
        """Once it has ended: how many calls succeeded."""
        count: int = _done(self.handle)
        return count

    def result(self) -> None:
        if code := self.error:  # each is a system call's, ENOMEM too
            raise OSError(code, os.strerror(code))

    def run(self) -> None:
        began = perf_counter()
        super().run()
        blocked_since(began)
