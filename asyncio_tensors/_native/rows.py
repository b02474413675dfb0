"""Gathers: rows by their numbers, from the segments of many files."""

import ctypes
import os
import struct
from array import array
from collections.abc import Callable, Iterable, Sequence
from itertools import chain
from typing import NamedTuple, TypeAlias, TypeVar

import numpy as np
import numpy.typing as npt

from .._core import HostArray, Span, address_of
from .jobs import Job, Owned
from .library import INT64, POINTER, declare

T = TypeVar("T")
Numbers: TypeAlias = npt.NDArray[np.int64]
"""They are contiguous."""

_new_files = declare("at_files_new", POINTER, POINTER, INT64)
_cold = declare("at_files_cold", ctypes.c_bool, POINTER)
_leave = declare("at_files_leave", None, POINTER, blocks=True)
_new = declare("at_gather_new", POINTER, *[POINTER] * 3, INT64, INT64, ctypes.c_bool, INT64)
_fault = declare("at_gather_fault", POINTER, POINTER)

_FAULT = struct.Struct("3q")
_CHANGES = (
    "",
    "it is gone, or is not on this machine",
    "it was removed or replaced",
    "expected {:,} bytes, found {:,}",
    "its time of modification differs",
    "its bytes differ",
)


class RowFile(NamedTuple):
    """A file or flat memory. One that is given by its path is checked after each read.

    Attributes:
        mtime: None for a file that may grow past `size`. Without a `sample`, it must be `inode`.
        start: No row lies before this offset.
        sample: If the file is not `inode`, which is a number and a ctime, or if it may grow: the
            CRC of the first and the last 4 KiB of its bytes from `start` to `size`.
    """

    place: str | int | Span
    size: int
    mtime: int | None = None
    inode: tuple[int, int] = (0, 0)
    start: int = 0
    sample: int | None = None


class RowFiles(Owned):
    """Maps each file when it is first read, until `close`. `changed(number, how)` is the error."""

    _free = declare("at_files_free", None, POINTER)

    def __init__(self, files: Iterable[RowFile], changed: Callable[[int, str], Exception]) -> None:
        self.files: list[RowFile] = []
        self.changed = changed
        self._table, self._paths, self._open = array("Q"), [], [True]
        for file in files:
            place, size, mtime, inode, start, sample = file
            if isinstance(place, str):
                self._paths.append(array("B", os.fsencode(place) + b"\0"))
                where = self._paths[-1].buffer_info()[0], -1, 0
            else:
                where = (0, place, 0) if isinstance(place, int) else (0, -1, place.address)
            known = mtime is None, sample is not None, mtime or 0, *inode, start, sample or 0
            self._table.extend(value % 2**64 for value in (*where, size, *known))
            self.files.append(file)
        super().__init__(_new_files(self._table.buffer_info()[0], len(self.files)))

    @property
    def cold(self) -> bool:
        """False while the last rows that were read came from the page cache."""
        cold: bool = _cold(self.handle)
        return cold

    def close(self) -> None:
        """This blocks. A gather that is still running fails."""
        if self._open and self._open.pop() and not self.inherited:
            _leave(self.handle)


class RowSegment(NamedTuple):
    """Rows `start` to `stop` of a column, which lie `stride` apart from `offset` on."""

    start: int
    stop: int
    file: int
    offset: int
    stride: int


class RowColumn:
    """Rows of `width` bytes. The segments ascend, and rows that lie in none are not read."""

    def __init__(self, width: int, segments: Iterable[RowSegment]) -> None:
        self.width, self.table = width, array("q", chain.from_iterable(segments))

    def narrowed(self, width: int) -> "RowColumn":
        """The first bytes of each row."""
        column = RowColumn(width, ())
        column.table = self.table
        return column

    def __len__(self) -> int:
        """How many segments it has."""
        return len(self.table) // len(RowSegment._fields)


class RowOrder(NamedTuple):
    """Which `length` rows to take: runs of `size` positions, from each of `starts` on.

    Attributes:
        shuffle: The number of positions, and the keys of their permutation, a row to a round.
        ids: The row at each position, after any shuffle.
    """

    length: int
    size: int
    starts: Sequence[int]
    shuffle: tuple[int, Numbers] | None = None
    ids: Numbers | None = None


class RowTarget(NamedTuple):
    """Contiguous blocks for a column's rows. Only the last may be shorter than the first.

    Attributes:
        bounds: If there are any, place i takes `bounds[i + 1] - bounds[i]` rows, which lie end to
            end in one segment, and each block takes the order's `size` places.
        addresses: If there are any, with `bounds`, place i lies at that address in some block.
    """

    column: RowColumn
    blocks: Sequence[HostArray]
    bounds: Numbers | None = None
    addresses: Numbers | None = None


def _address(values: HostArray | None) -> int:
    return 0 if values is None else address_of(values)


class Gather(Job[T]):
    """Fills `targets`, and `chosen` with the rows' numbers. Its result is that of `done`.

    Up to `width` lanes share it.
    """

    def __init__(
        self,
        files: RowFiles,
        order: RowOrder,
        targets: Sequence[RowTarget],
        done: Callable[[], T],
        *,
        mmap: bool,
        chosen: Numbers | None = None,
        width: int = 1,
    ) -> None:
        rows, keys = order.shuffle or (0, None)
        starts, blocks, columns = array("q", order.starts), [], array("q")
        side = 0 if keys is None else keys.shape[1]
        addresses = map(_address, (keys, order.ids, chosen))
        by = array("q", (order.length, order.size, starts.buffer_info()[0], rows, side, *addresses))
        self._done, self.nbytes = done, 0
        for column, own, bounds, scattered in targets:
            if scattered is None:
                blocks.append(array("q", map(address_of, own)))
                table = blocks[-1].buffer_info()[0], len(own[0]) if bounds is None else order.size
            else:
                table = address_of(scattered), 1
            columns.extend((column.width, column.table.buffer_info()[0], len(column)))
            columns.extend((*table, _address(bounds)))
            self.nbytes += column.width * (order.length if bounds is None else int(bounds[-1]))
        self._files, self._memory = files, (order, targets, chosen, starts, blocks, columns, by)
        tables = by.buffer_info()[0], columns.buffer_info()[0], len(targets)
        super().__init__(_new(files.handle, *tables, self.nbytes, mmap, width))

    def result(self) -> T:
        number, change, size = _FAULT.unpack(ctypes.string_at(_fault(self.handle), _FAULT.size))
        if change:
            how = _CHANGES[change].format(self._files.files[number].size, size)
            raise self._files.changed(number, how)
        try:
            self.check()
        except OSError as error:
            if number >= 0 and isinstance(path := self._files.files[number].place, str):
                error.filename = path
            raise
        return self._done()
