"""Writes: buffers, end to end, to a range of a file, with a CRC-32 of each."""

from array import array
from collections.abc import Sequence
from ctypes import c_bool

from .jobs import Job
from .library import INT, INT64, POINTER, address, declare

_new = declare("at_write_new", POINTER, INT, POINTER, INT64, c_bool, c_bool, c_bool)
_sums = declare("at_write_sums", None, POINTER)


class WriteJob(Job[list[int]]):
    """There is a buffer at least, and none is empty.

    Args:
        summed: The result is each one's CRC, of the very bytes that were written.
        hasten: The disk begins on them at once, so that a later sync has little left to do.
        any_order: Nobody will read the file if this is cut short, so it may have holes meanwhile.
    """

    queue = "writes"

    def __init__(
        self,
        fd: int,
        offset: int,
        views: Sequence[memoryview],
        *,
        summed: bool = False,
        hasten: bool = False,
        any_order: bool = False,
    ) -> None:
        self._views, self._table = tuple(views), array("q")
        for view in views:
            self._table.extend((address(view), len(view), offset, 0))
            offset += len(view)
        super().__init__(
            _new(fd, self._table.buffer_info()[0], len(views), summed, hasten, any_order)
        )

    def result(self) -> list[int]:
        self.check()
        _sums(self.handle)
        return self._table[3::4].tolist()
