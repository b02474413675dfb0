"""Cuts tensors into lanes, and lanes into the chunks that one step moves."""

from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

from .._core.dtypes import DType, swap_unit
from .._core.spans import Span
from .._devices.base import Backend
from .._devices.host import HOST
from .._runtime.memory import HUGE_PAGE
from .._runtime.ring import Slot
from .digest import Digest

_PIECES_PER_CHUNK = 128
_SLOT_ALIGN = 64


@dataclass(slots=True)
class Part:
    """Memory whose bytes, in C order, are those at `offset` in a source or sink.

    Attributes:
        via: The device whose stream copies it to or from the ring, or None if it is one run of
            host memory that I/O uses directly.
        name: The tensor's, or None for bytes that are not payload.
        digest: Must be shown every byte that is read.
    """

    offset: int
    span: Span
    via: Backend | None
    name: str | None
    digest: Digest | None = None


def stored_order(span: Span, held: DType, stored: DType, *, fortran: bool) -> Span:
    """An array's memory, in the order of its bytes in a file."""
    if fortran:
        span = span.transposed()
    return span if held == stored else span.swapped(swap_unit(held))


def matched_order(target: Span, held: DType, source: Span, given: DType) -> tuple[Span, Span]:
    """Spans of one shape that pair up the bytes of dtypes which differ in byte order at most."""
    if held == given:
        return target, source
    target = target.swapped(swap_unit(held))
    return target, source.at(0, target.shape, (*source.strides[:-1], target.shape[-1], 1))


def part(offset: int, span: Span, backend: Backend, name: str | None) -> Part:
    span = span.merged()
    return Part(offset, span, backend if backend.staged else None if span.flat else HOST, name)


class Piece(NamedTuple):
    part: Part
    start: int
    stop: int

    @property
    def offset(self) -> int:
        return self.part.offset + self.start

    @property
    def nbytes(self) -> int:
        return self.stop - self.start

    def view(self) -> memoryview:
        return self.part.span.at(self.start, (self.nbytes,), (1,)).view()


def _aligned(nbytes: int) -> int:
    return nbytes + -nbytes % _SLOT_ALIGN


class Plan:
    """Pieces that are still to be moved, in order of their offsets."""

    def __init__(self) -> None:
        self.pieces: deque[Piece] = deque()
        self.nbytes = 0

    def add(self, part: Part) -> None:
        if part.span.nbytes:
            self.pieces.append(Piece(part, 0, part.span.nbytes))
            self.nbytes += part.span.nbytes

    def split(self, count: int) -> Iterator["Plan"]:
        """Hand the pieces to up to `count` plans of about equal size, each a contiguous range."""
        for remaining in range(count, 1, -1):
            lane = Plan()
            share = self.nbytes // remaining
            while self.pieces and lane.nbytes < share:
                first = self.pieces[0]
                size = share - lane.nbytes
                size += -(first.part.span.address + first.start + size) % HUGE_PAGE
                lane.pieces.append(self._take(size))
                lane.nbytes += lane.pieces[-1].nbytes
            yield lane
        yield self

    def give_away_half(self) -> "Plan":
        """Keep the first half, and return the second."""
        first, _ = self.split(2)
        second = Plan()
        second.pieces, second.nbytes = self.pieces, self.nbytes
        self.pieces, self.nbytes = first.pieces, first.nbytes
        return second

    def _take(self, most: int) -> Piece:
        piece = self.pieces.popleft()
        if piece.nbytes > most:
            self.pieces.appendleft(Piece(piece.part, piece.start + most, piece.stop))
            piece = Piece(piece.part, piece.start, piece.start + most)
        self.nbytes -= piece.nbytes
        return piece

    def run_end(self, most: int) -> int:
        """Where the next run of neighbouring pieces ends, within `most` bytes."""
        start = end = self.pieces[0].offset
        for piece, _ in zip(self.pieces, range(_PIECES_PER_CHUNK), strict=False):
            if piece.offset != end or end - start >= most:
                break
            end += piece.nbytes
        return min(end, start + most)

    def chunk(self, room: int, before: float = float("inf")) -> list[Piece]:
        """Take the next pieces that go one way, fit a slot of `room` bytes, and end by `before`."""
        via = self.pieces[0].part.via
        chunk: list[Piece] = []
        while self.pieces and room > 0 and len(chunk) < _PIECES_PER_CHUNK:
            first = self.pieces[0]
            if first.part.via is not via or first.offset >= before:
                break
            chunk.append(self._take(int(min(room, before - first.offset))))
            room -= _aligned(chunk[-1].nbytes)
        return chunk


def payload_bytes(chunk: Iterable[Piece]) -> int:
    return sum(piece.nbytes for piece in chunk if piece.part.name is not None)


def lay_out(chunk: Iterable[Piece], slot: Slot) -> tuple[list[memoryview], list[tuple[Span, Span]]]:
    """Each piece's place in the slot, and pairs of an array's block and its twin there."""
    views, pairs = [], []
    position = 0
    for piece in chunk:
        views.append(slot.view[position : position + piece.nbytes])
        offset = position
        for block in piece.part.span.blocks(piece.start, piece.stop):
            pairs.append((block, slot.span.packed(offset, block.shape)))
            offset += block.nbytes
        position += _aligned(piece.nbytes)
    return views, pairs
