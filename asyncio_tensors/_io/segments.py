"""Segments: the shared memory through which values pass between two processes of one host.

The sender's `Outbox` makes a segment, passes its descriptor once, and uses it again and again. On
the socket, a *reference* precedes the record's ordinary header, and no values follow that. The
receiver's `Inbox` lends the segment to an array, and frees it once that array is gone.

Each segment is a memfd of its own, so the kernel frees it with its last holder, however that ends,
and an array that is kept keeps no other segment alive. A word in it says whose turn it is:

    FREE ─sender▶ SENT ─receiver▶ TAKEN ─receiver▶ FREE, RETIRED or REFUSED ─sender▶ DROPPED

A segment that is *detached* is never used again, and its array is private memory from then on. That
happens at a fork, and to an array that is kept for long.
"""

import ctypes
import os
import struct
import weakref
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from .._core import HostArray
from .._native import SharedMemory
from .._runtime import SHARED_BYTES, start_bare_thread

FREE, SENT, TAKEN, RETIRED, REFUSED, DROPPED = range(6)

MAGIC = b"\x93SHARED\x01"
REFERENCE = struct.Struct("<8sQ")
"""The magic, and how many parts follow. The values are theirs, end to end."""
PART = struct.Struct("<QQ")
"""A segment's number, and how many of its first bytes are values."""
NOTICE = struct.Struct("<Q")
"""On an outbox's own socket: a new segment's number, with its descriptor; or `FAREWELL`."""
FAREWELL = 0

MOST_PARTS = 32
MOST_BYTES = 256 << 20
"""Of one record's values."""
_MOST_IN_PROCESS = 4096  # each takes up to four of the 65,530 areas that Linux allows a process

_segments: "set[weakref.ref[Segment]]" = set()
_forks: list[None] = []  # those in progress


def too_many_segments() -> bool:
    return len(_segments) >= _MOST_IN_PROCESS


def _unmap(unpin: Callable[[], None] | None, unmap: Callable[[], None]) -> None:
    if unpin is not None:
        unpin()
    unmap()


class Segment(SharedMemory):
    """One end's view of a segment.

    Attributes:
        when_returned: The state that it gets once the array from `lend` is gone, if any.
        unpin: If a GPU has pinned it, what undoes that.
    """

    def __init__(self, number: int, when_returned: int | None = None) -> None:
        super().__init__()
        self.number, self.when_returned = number, when_returned
        self.unpin: Callable[[], None] | None = None
        self.detached, self.loans = False, 0
        self._loan: Callable[[], HostArray | None] = type(None)
        _segments.add(weakref.ref(self, _segments.discard))

    def values(self, nbytes: int) -> HostArray:
        """Its first bytes. They keep it mapped, but not from being used again."""
        where = self.address, False
        self.__array_interface__ = {
            "version": 3,
            "data": where,
            "shape": (nbytes,),
            "typestr": "|u1",
        }
        return np.asarray(self)

    def lend(self, nbytes: int) -> HostArray:
        """As `values`, for as long as anything refers to them: every view and export does."""
        memory, self.loans = self.values(nbytes), self.loans + 1
        self._loan = weakref.ref(memory, self._returned)
        return memory

    @property
    def lent(self) -> bool:
        return self._loan is not type(None)

    def _returned(self, _: object) -> None:
        """A finalizer, which may run on any thread and under any lock."""
        if _forks:  # the child may have the array
            self._detach()
        self.drop_aside()
        self._loan = type(None)
        if self.when_returned is not None and not self.detached:
            self.mark(self.when_returned)

    def detach(self) -> None:
        """If an array has it, leave it to that array for good."""
        if (kept := self._loan()) is not None:
            self._detach()
            del kept

    def _detach(self) -> None:
        if not self.detached and self.when_returned is not None:
            self.mark(RETIRED)
        self.detached = True
        self.make_private()

    def __del__(self, start: Callable[[Any], bool] = start_bare_thread) -> None:
        """To free its pages takes a millisecond for some megabytes, and to unpin them longer."""
        if vars(self).get("nbytes"):
            release = partial(_unmap, self.unpin, self.unmap)
            if not ((self.nbytes > SHARED_BYTES or self.unpin) and start(release)):
                self.unmap()


def _live() -> list[Segment]:
    return [segment for each in list(_segments) if (segment := each()) and segment.nbytes]


def _before_fork() -> None:
    _forks.append(None)
    for segment in _live():
        segment.detach()


def _after_fork() -> None:
    for segment in _live():  # another thread may have lent one since
        segment.detach()
    _forks.pop()


def _in_child() -> None:
    """It has no use for its parent's connections, and must not keep their memory alive."""
    for segment in _live():
        segment.when_returned = segment.unpin = None
        segment.detach()
        if not segment.lent:
            segment.state, segment.detached = ctypes.c_int(DROPPED), True
            segment.unmap()
    _forks.clear()


os.register_at_fork(before=_before_fork, after_in_parent=_after_fork, after_in_child=_in_child)
