"""Moves: ranges of files or of memory into spans of memory, with a cast and a CRC-32."""

import ctypes
import struct
from array import array
from collections.abc import Iterable
from typing import NamedTuple

from .._core import Span, simplify
from .casts import Kernel
from .jobs import Job, fault
from .library import INT64, POINTER, SIZE, address, declare

_new = declare("at_move_new", POINTER, POINTER, INT64, POINTER, INT64)
_report = declare("at_move_report", INT64, POINTER)
_parts = declare("at_move_parts", POINTER, POINTER)
_copy_briefly = declare("at_copy", ctypes.c_bool, POINTER, POINTER, SIZE)
_copy = declare("at_copy", ctypes.c_bool, POINTER, POINTER, SIZE, blocks=True)

_HOLD_GIL_BYTES = 64 << 10
_PART = struct.Struct("5q")
_SUSPECT, _CUT_SHORT = 1, 2


class Extent(NamedTuple):
    """Bytes from `start` on: of a file, given by its descriptor, or of a host span in C order."""

    place: int | Span
    start: int
    nbytes: int


class Part(NamedTuple):
    """Some of a piece's source bytes, from `start` on.

    Attributes:
        piece: Its number, in the order of `Pieces.add`.
        suspect: Its cast may have met a value that is out of range.
    """

    piece: int
    start: int
    nbytes: int
    crc: int
    suspect: bool


class CutShortError(Exception):
    """A file ended inside this part."""

    def __init__(self, part: Part) -> None:
        self.part = part


class Table:
    """Rows for the core, with the spans and the memory that they refer to."""

    def __init__(self) -> None:
        self.count = 0
        self.rows, self.spans = array("q"), array("q", [0])
        self._memory: list[object] = []

    def _side(self, memory: memoryview | Span, start: int) -> tuple[int, int, int]:
        self._memory.append(memory)
        if isinstance(memory, memoryview):
            return address(memory), 0, start
        assert memory.gpu is None
        if memory.flat:
            return memory.address, 0, start
        index = len(self.spans)
        self.spans.append(len(memory.shape))
        for axis in zip(memory.shape, memory.strides, strict=True):
            self.spans.extend(axis)
        return memory.address, index, start

    def _origin(self, source: Extent) -> tuple[int, int, int, int]:
        place, offset, nbytes = source
        assert isinstance(place, int) or offset + nbytes <= place.nbytes
        return (place, 0, 0, offset) if isinstance(place, int) else (-1, *self._side(place, offset))


class Pieces(Table):
    """The table of a move."""

    def add(
        self,
        source: Extent,
        target: memoryview | Span,
        start: int = 0,
        cast: Kernel | None = None,
        summed: bool = False,
    ) -> None:
        """Move some bytes, which are not none, to those of `target` from `start` on."""
        how = (source.nbytes, 0 if cast is None else cast.handle, summed)
        self.rows.extend((*self._origin(source), *self._side(target, start), *how))
        self.count += 1


def read_parts(address: int, count: int) -> list[Part]:
    """Those that a job reports. Raises `CutShortError` for one that it could not read."""
    parts = []
    for *numbers, outcome in _PART.iter_unpack(ctypes.string_at(address, count * _PART.size)):
        parts.append(Part._make((*numbers, outcome == _SUSPECT)))
        if outcome == _CUT_SHORT:
            raise CutShortError(parts[-1])
    return parts


class MoveJob(Job[list[Part]]):
    """Up to `width` lanes share it. Its result is the parts that were summed or are suspect."""

    def __init__(self, pieces: Pieces, width: int = 1) -> None:
        self._pieces = pieces
        rows, spans = pieces.rows.buffer_info()[0], pieces.spans.buffer_info()[0]
        super().__init__(_new(rows, pieces.count, spans, width))

    def result(self) -> list[Part]:
        count = _report(self.handle)
        parts = read_parts(_parts(self.handle), count) if count else []
        self.check()
        return parts


def copy_bytes(target: memoryview, source: memoryview) -> None:
    """Copy between flat buffers of one length; a long copy releases the GIL."""
    assert (len(target), target.readonly) == (len(source), False)
    copy = _copy_briefly if len(source) <= _HOLD_GIL_BYTES else _copy
    if source and not copy(address(target), address(source), len(source)):
        raise fault()


def gather_bytes(target: memoryview, sources: Iterable[memoryview]) -> None:
    """Copy `sources` end to end into the start of `target`."""
    offset = 0
    for source in sources:
        copy_bytes(target[offset : offset + len(source)], source)
        offset += len(source)


def copy_on_host(target: Span, source: Span) -> None:
    """Copy between host spans of one shape, with the GIL released. They must not overlap."""
    if target.nbytes:
        target, source = simplify(target, source)
        pieces = Pieces()
        pieces.add(Extent(source.merged(), 0, source.nbytes), target.merged())
        MoveJob(pieces).run()
