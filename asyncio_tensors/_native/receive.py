"""Npy records from a socket or a pipe. receive.c says how."""

import mmap
import os
from array import array
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from .._core import HostArray
from .blocks import Block
from .jobs import Job
from .library import INT64, POINTER, address, declare

_new = declare("at_receive_new", POINTER, POINTER)
_allow = declare("at_receive_allow", None, POINTER, INT64)
_over_for = declare("at_receive_over_for", INT64, POINTER)

WINDOW_BYTES = 256 << 10
_SMALL_BYTES, _MOST_RUNS, _HEADER_BYTES = 64 << 10, 2048, 256 << 10
_NBYTES, _STATE = 2, slice(9, 12)
_RUNS, _LISTED, _LACKING, _NEEDED, _FLOWING, _ERROR, _ROWS = range(12, 19)
_EMPTY_TABLE = array("q", bytes(8 * (_ROWS + 5 * _MOST_RUNS)))


class Received(NamedTuple):
    """Records with one header, which nothing has validated. Their values lie end to end."""

    number: int
    header: bytes
    nbytes: int
    block: HostArray
    offset: int


class Inlet:
    """A descriptor, and what has been read from it and is in no record yet: at first, `held`."""

    def __init__(self, fd: int, held: memoryview, buffer: memoryview, cache_bytes: int) -> None:
        assert len(buffer) >= max(len(held), WINDOW_BYTES)
        buffer[: len(held)] = held
        self._window, self.state = buffer, array("q", (0, len(held), False))
        self.headers = np.empty(_HEADER_BYTES, np.uint8)
        self.fd, self.cache_bytes = fd, cache_bytes - cache_bytes % mmap.PAGESIZE
        self.places = address(buffer), len(buffer), self.headers.ctypes.data, _HEADER_BYTES

    @property
    def held(self) -> memoryview:
        return self._window[self.state[0] : self.state[1]]


class Receive(Job[None]):
    """Receives records of up to `room` bytes in all, for a millisecond or so.

    `patience` is how many seconds its owner takes to respond, and makes it go on for longer. The
    inlet serves the next job once `runs` has given all of this one's.
    """

    queue = "streams"

    def __init__(self, inlet: Inlet, room: int, patience: float) -> None:
        self._inlet, self._table = inlet, _EMPTY_TABLE[:]
        head = inlet.fd, inlet.cache_bytes, 0, int(patience * 1e9), *inlet.places, _MOST_RUNS
        self._table[:_RUNS] = array("q", head) + inlet.state
        super().__init__(_new(self._table.buffer_info()[0]))
        self.allow(room)

    def allow(self, room: int) -> None:
        """Change its `room`, even while it runs."""
        _allow(self.handle, room)

    def result(self) -> None:
        self.check()

    @property
    def over_for(self) -> float:
        """The seconds since it ended, or 0. The rest is for then, and needs no other thread."""
        nanoseconds: int = _over_for(self.handle)
        return nanoseconds / 1e9

    @property
    def nbytes(self) -> int:
        return self._table[_NBYTES]

    @property
    def flowing(self) -> bool:
        """Whether it stopped between records, with nothing unusual in sight."""
        return bool(self._table[_FLOWING])

    @property
    def needed(self) -> int:
        """The size of the next record, if there was no room for it; else 0."""
        return self._table[_NEEDED]

    @property
    def failure(self) -> OSError | None:
        """The error of a read, which the descriptor will not give again."""
        code = self._table[_ERROR]
        return OSError(code, os.strerror(code)) if code else None

    def runs(self) -> Iterator[Received]:
        """The runs in order. If a record is unfinished, it is the last, with a `number` of 0."""
        table, inlet, listed = self._table, self._inlet, 0
        inlet.state = table[_STATE]
        headers, end = inlet.headers[: table[_LISTED]].tobytes(), _ROWS + 5 * table[_RUNS]
        for row in range(_ROWS, end, 5):
            number, size, nbytes, values, block_bytes = table[row : row + 5]
            if block_bytes:
                table[row + 4] = 0
                block, base = np.asarray(Block(block_bytes, inlet.cache_bytes, values)), values
                if nbytes <= _SMALL_BYTES:
                    shared = block, base
            else:
                block, base = shared
            if row + 5 == end and table[_LACKING]:
                number, nbytes = 0, nbytes - table[_LACKING]
            header = headers[listed : (listed := listed + size)]
            yield Received(number, header, nbytes, block, values - base)
