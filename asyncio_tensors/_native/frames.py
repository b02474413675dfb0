"""Npy records in a file or in memory: a scan lists them, and a fill reads their values."""

import ctypes
import errno
from array import array
from collections.abc import Sequence
from typing import TypeAlias

from .jobs import Job
from .library import INT64, POINTER, address, declare

_new_scan = declare("at_scan_new", POINTER, POINTER)
_new_fill = declare("at_fill_new", POINTER, POINTER, INT64)
_is_over = declare("at_fill_is_over", ctypes.c_bool, POINTER)

Origin: TypeAlias = int | memoryview
"""A file's descriptor, or memory."""
Framed: TypeAlias = tuple[int, bytes, int]
"""A run of records: how many, the header that each has, and the bytes of each one's values."""

_LEAST_HEADER_BYTES, _USUAL_HEADER_BYTES, _MOST_HEADER_BYTES = 64, 128, 524


def _place(origin: Origin) -> tuple[int, int]:
    return (origin, 0) if isinstance(origin, int) else (-1, address(origin))


class Scan(Job[list[Framed]]):
    """Lists the whole records that begin from `start` on and before `stop`, in up to `most` runs.

    It ends sooner at anything unusual. It validates nothing, so a parser must see each header.
    """

    def __init__(
        self, origin: Origin, start: int, stop: int, size: int, most: int, *, cold: bool = False
    ) -> None:
        assert isinstance(origin, int) or 0 <= start <= size <= len(origin)
        self._origin, most = origin, min(most, (size - start) // _LEAST_HEADER_BYTES + 1)
        self._headers = array("B", bytes(most * _USUAL_HEADER_BYTES + _MOST_HEADER_BYTES))
        head = (*_place(origin), start, stop, size, cold, *self._headers.buffer_info(), most, 0, 0)
        self._table = array("q", head) + array("q", bytes(most * 3 * 8))
        super().__init__(_new_scan(self._table.buffer_info()[0]))

    def result(self) -> list[Framed]:
        headers, end, runs = self._headers[: self._table[10]].tobytes(), 0, []
        rows = iter(self._table[11 : 11 + 3 * self._table[9]])
        for count, size, nbytes in zip(rows, rows, rows, strict=True):
            runs.append((count, headers[end : (end := end + size)], nbytes))
        return runs


class Fill(Job[bool]):
    """Reads the values of the records from `start` to `end`. Its result is whether all were there.

    `pieces` has four numbers for each run that a scan gave: the count, the bytes of one header
    and of one record's values, and the address for the values, which `memory` must keep valid.
    """

    def __init__(
        self,
        origin: Origin,
        start: int,
        end: int,
        pieces: Sequence[int],
        memory: object,
        width: int = 1,
    ) -> None:
        self._memory = origin, memory
        self._table = array("q", (*_place(origin), start, end, -1, 0, *pieces))
        super().__init__(_new_fill(self._table.buffer_info()[0], width))

    @property
    def over(self) -> bool:
        """Whether it has ended. This needs no other thread to have had the GIL."""
        ended: bool = _is_over(self.handle)
        return ended

    @property
    def version(self) -> tuple[int, int]:
        """The file's size, and when it last changed, just after the reads. Memory has (-1, 0)."""
        return self._table[4], self._table[5]

    def result(self) -> bool:
        if self.error == errno.ENODATA:
            return False
        self.check()
        return True
