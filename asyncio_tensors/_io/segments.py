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
import socket
import struct
import threading
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import partial
from typing import Any

import anyio
import numpy as np

from .._core import HostArray
from .._native import SharedMemory
from .._runtime import Future, Proactor, start_bare_thread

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
MOST_SEGMENTS = 256
"""That a sender has at once."""
IDLE_SECONDS = 3.0
"""A free segment that is not used for so long, or up to twice that, is dropped."""
_QUICK_BYTES = 8 << 20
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
        idle: The sender has not used it since its last sweep.
        unpin: If a GPU has pinned it, what undoes that.
    """

    def __init__(self, number: int, when_returned: int | None = None) -> None:
        super().__init__()
        self.number, self.when_returned = number, when_returned
        self.unpin: Callable[[], None] | None = None
        self.detached = self.idle = False
        self.loans = 0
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
        if (unmap := self.take_aside()) and not (
            self.nbytes > _QUICK_BYTES and start_bare_thread(unmap)
        ):
            unmap()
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
        if vars(self).get("nbytes") and not start(partial(_unmap, self.unpin, self.unmap)):
            self.unmap()


class Holder(ABC):
    """An outbox or an inbox. While it has segments, the pool's loop lets go of the idle ones.

    It owns `channel`. `budget` is asked for the bytes of each segment that stays mapped, and is
    given them back as a negative number.
    """

    def __init__(
        self, channel: socket.socket, budget: Callable[[int], bool], proactor: Proactor
    ) -> None:
        self._channel, self._budget, self._proactor = channel, budget, proactor
        self._lock = threading.Lock()
        self._nbytes = 0
        self._sweeper: Future[None] | None = None

    def _charge(self, nbytes: int) -> bool:
        """Under the lock."""
        if fits := self._budget(nbytes):
            self._nbytes += nbytes
            if self._nbytes and self._sweeper is None:
                self._sweeper = self._proactor.spawn(self._sweep_while_needed)
        return fits

    async def _sweep_while_needed(self) -> None:
        while True:
            await anyio.sleep(IDLE_SECONDS)
            with self._lock:
                self._sweep()
                if not self._nbytes:
                    self._sweeper = None
                    return

    @abstractmethod
    def _sweep(self) -> None:
        """Under the lock: let go of the segments that are not needed."""

    @abstractmethod
    def _take_all(self) -> list[Segment]: ...

    def close(self) -> None:
        """Segments that arrays hold stay mapped for them."""
        with self._lock:
            self._channel.close()
            segments = self._take_all()
            self._charge(-self._nbytes)
            if self._sweeper is not None:
                self._sweeper.cancel()
        if segments:  # each starts a thread as it goes
            self._proactor.waiters.submit_or_run(segments.clear)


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
