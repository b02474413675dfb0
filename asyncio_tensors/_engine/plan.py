"""Plans: which bytes of a source or sink belong to which memory, cut into chunks for lanes."""

import threading
from collections import deque
from collections.abc import Awaitable, Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

from .._core import DType, Overflow, Ranges, Span, c_strides, native, view_of
from .._devices import HOST, Copy, DeviceBackend
from .._native import Cast
from .._runtime import scratch
from .codecs import Digest, Sum
from .cursor import Cursor

_DIRECT_PIECES, _STAGED_PIECES = 1024, 256
_RIDING_BYTES = 4096
"""Host memory of up to this size, such as a header, is moved with the slot's worth around it."""
_SLOT_ALIGN = 64


class Conversion(NamedTuple):
    """How stored values differ from those in memory: not at all, in byte order, or in dtype.

    Attributes:
        granule: The stored bytes that are converted together, which a chunk never cuts.
        cast: The dtype in memory and the stored one, if they differ in more than byte order.
        name: That of a tensor which is cast, for an error.
    """

    granule: int = 1
    cast: tuple[DType, DType] | None = None
    name: str | None = None

    @staticmethod
    def between(held: DType, stored: DType, name: str | None = None) -> "Conversion":
        if held == stored:
            return _NONE
        if native(held) != native(stored):
            return Conversion(stored.itemsize, (held, stored), name)
        return Conversion(
            held.itemsize // 2 if held.kind == "c" else held.itemsize
        )  # each part is reversed

    def applied(self, memory: Span) -> Span:
        """The same memory, with its bytes in the stored order; for a cast, its elements."""
        if self.cast is not None:
            return memory.elements()
        return memory if self.granule == 1 else memory.swapped(self.granule)


_NONE = Conversion()


@dataclass(slots=True)
class Move:
    """Memory whose values, in C order, are stored as the `nbytes` at `offset` in a source or sink.

    Attributes:
        memory: A buffer that I/O uses directly, or else a span that `device` copies through a slot.
        payload: The bytes are a tensor's, and count as progress.
        digest: Must be shown every byte that is read.
        sum: The same, for those that are written.
    """

    offset: int
    nbytes: int
    memory: memoryview | Span
    device: DeviceBackend | None = None
    conversion: Conversion = _NONE
    payload: bool = True
    digest: Digest | None = None
    sum: Sum | None = None

    @staticmethod
    def of(
        offset: int,
        span: Span,
        backend: DeviceBackend,
        conversion: Conversion = _NONE,
        *,
        guarded: bool = False,
    ) -> "Move":
        """Only the core touches memory that is `guarded`, since it survives SIGBUS."""
        span = conversion.applied(span).merged()
        if backend.staged or not span.flat or conversion.cast or guarded:
            nbytes = span.nbytes * (conversion.granule if conversion.cast else 1)
            return Move(offset, nbytes, span, backend if backend.staged else HOST, conversion)
        return Move(offset, span.nbytes, span.view() if span.nbytes else view_of(b""))


Piece: TypeAlias = tuple[Move, int, int]
"""A move's bytes from a start to a stop."""


def copies_of(piece: Piece, stored: Span, overflow: Overflow, label: str) -> list[Copy]:
    """The copies to a piece's array from its stored bytes, which begin at the start of `stored`."""
    move, start, stop = piece
    memory, (size, dtypes, name), first = move.memory, move.conversion, 0
    assert isinstance(memory, Span)
    copies: list[Copy] = []
    if dtypes is not None:
        cast = Cast(*dtypes, overflow, label, name)
        for block in memory.blocks(start // size, stop // size):
            twin = stored.at(first, block.shape, c_strides(block.shape, size))
            copies.append((block, twin, cast))
            first += block.nbytes * size
    else:
        for block in memory.blocks(start, stop):
            copies.append((block, stored.packed(first, block.shape)))
            first += block.nbytes
    return copies


class Chunk:
    """The pieces that one step or one job moves: through a slot of `device`, or else directly."""

    __slots__ = ("device", "nbytes", "pieces")

    def __init__(self, device: DeviceBackend | None) -> None:
        self.device, self.nbytes = device, 0
        self.pieces: list[Piece] = []

    def add(self, piece: Piece) -> None:
        self.pieces.append(piece)
        self.nbytes += piece[2] - piece[1]

    @property
    def payload(self) -> int:
        return sum([stop - start for move, start, stop in self.pieces if move.payload])

    def within(self, number: int, start: int, nbytes: int) -> Piece:
        """A part of one of its pieces."""
        move, first, _ = self.pieces[number]
        return move, first + start, first + start + nbytes

    def lay_out(self, slot: memoryview | None = None) -> list[tuple[int, memoryview]]:
        """Each piece's offset and buffer: its own, or else a part of a slot or of a new buffer."""
        ranges, first = [], 0
        for move, start, stop in self.pieces:
            if isinstance(move.memory, memoryview):
                ranges.append((move.offset + start, move.memory[start:stop]))
            else:
                slot = slot or scratch(self.nbytes + _SLOT_ALIGN * len(self.pieces))
                ranges.append((move.offset + start, slot[first : first + stop - start]))
                first += stop - start + (start - stop) % _SLOT_ALIGN
        return ranges

    def staged(self, ranges: Ranges) -> list[tuple[Piece, Span]]:
        """The pieces that have no buffer of their own, each with where `lay_out` put it."""
        return [
            (piece, Span.of_bytes(view))
            for piece, (_, view) in zip(self.pieces, ranges, strict=True)
            if isinstance(piece[0].memory, Span)
        ]

    def copies(self, ranges: Ranges, overflow: Overflow, label: str) -> list[Copy]:
        """From where `lay_out` put the pieces, to their arrays."""
        return [copy for each in self.staged(ranges) for copy in copies_of(*each, overflow, label)]


class Plan:
    """Pieces that are still to be moved, in order of their offsets.

    Once it is filled, lanes may share it.

    Attributes:
        nbytes: Of the pieces.
        coming: Bytes that are yet to be added, while the core already works on it.
        devices: Those that its moves go through.
        decodes: For tensors that are not plain ranges: each reads one, given a cursor of its own.
    """

    def __init__(self, *moves: Move) -> None:
        self.pieces: deque[Piece] = deque()
        self.nbytes = self.coming = 0
        self.devices: set[DeviceBackend] = set()
        self.decodes: list[Callable[[Cursor], Awaitable[None]]] = []
        self._lock = threading.Lock()
        self.add(*moves)

    def add(self, *moves: Move) -> None:
        for move in moves:
            if move.nbytes:
                self.put((move, 0, move.nbytes))

    def put(self, piece: Piece) -> None:
        move, start, stop = piece
        self.pieces.append(piece)
        self.nbytes += stop - start
        if move.device is not None:
            self.devices.add(move.device)

    def clear(self) -> None:
        """After a failure: let go of the arrays, and stop the other lanes."""
        with self._lock:
            self.pieces.clear()
            self.nbytes, self.decodes = 0, []

    def take(self, room: Callable[[DeviceBackend | None], int]) -> Chunk | None:
        """The next pieces that go one way, and fit the `room` for that way, if any do."""
        with self._lock:
            if not self.pieces:
                return None
            chunk = Chunk(device := self.pieces[0][0].device)
            left, most = room(device), _DIRECT_PIECES if device is None else _STAGED_PIECES
            while self.pieces and len(chunk.pieces) < most:
                move, start, stop = self.pieces[0]
                rides = move.device is None and move.nbytes <= _RIDING_BYTES
                size = min(stop - start, left - left % move.conversion.granule)
                if size <= 0 or (move.device is not device and not rides):
                    break
                chunk.add((move, start, start + size))
                if start + size < stop:
                    self.pieces[0] = move, start + size, stop
                    break
                self.pieces.popleft()
                left -= size + (-size % _SLOT_ALIGN if device else 0)
            self.nbytes -= chunk.nbytes
            return chunk if chunk.nbytes else None

    def chunks(self, room: Callable[[DeviceBackend | None], int]) -> Iterator[Chunk]:
        return iter(lambda: self.take(room), None)
