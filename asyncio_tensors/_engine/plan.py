"""Plans: which bytes of a source or sink belong to which memory, cut into chunks for lanes."""

import threading
from collections import deque
from collections.abc import Awaitable, Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

from .._core import DType, Overflow, Ranges, Span, c_strides, native, swap_unit, view_of
from .._devices import HOST, Copy, DeviceBackend
from .._native import Cast
from .._runtime import Future, finished
from .codecs import Digest, Sum
from .cursor import Cursor

_DIRECT_PIECES, _STAGED_PIECES = 1024, 256
_RIDING_BYTES = 4096
"""Host memory of up to this size, such as a header, is moved with the slot's worth around it."""
SLOT_ALIGN = 64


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
        return Conversion(swap_unit(held))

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
        offset: int, span: Span, backend: DeviceBackend, conversion: Conversion = _NONE
    ) -> "Move":
        span = conversion.applied(span).merged()
        if backend.staged or not span.flat or conversion.cast:
            nbytes = span.nbytes * (conversion.granule if conversion.cast else 1)
            return Move(offset, nbytes, span, backend if backend.staged else HOST, conversion)
        return Move(offset, span.nbytes, span.view() if span.nbytes else view_of(b""))


Piece: TypeAlias = tuple[Move, int, int]
"""A move's bytes from a start to a stop."""


class Origins:
    """The piece of a plan that each row of a job's table is."""

    def __init__(self) -> None:
        self.nbytes = self.payload = 0
        self._pieces: list[Piece] = []

    def add(self, piece: Piece) -> None:
        move, start, stop = piece
        self._pieces.append(piece)
        self.nbytes += stop - start
        self.payload += (stop - start) * move.payload

    def within(self, row: int, start: int, nbytes: int) -> Piece:
        move, first, _ = self._pieces[row]
        return move, first + start, first + start + nbytes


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


class Chunk(NamedTuple):
    """What one step moves: through a slot of `device`, or else directly."""

    device: DeviceBackend | None
    pieces: list[Piece]

    @property
    def start(self) -> int:
        return self.pieces[0][0].offset + self.pieces[0][1]

    @property
    def nbytes(self) -> int:
        return sum(stop - start for _, start, stop in self.pieces)

    @property
    def payload(self) -> int:
        return sum([stop - start for move, start, stop in self.pieces if move.payload])

    def buffers(self) -> list[tuple[int, memoryview]]:
        """Each piece's offset and buffer, where they go through no slot."""
        return self.lay_out(view_of(b""))

    def lay_out(self, buffer: memoryview) -> list[tuple[int, memoryview]]:
        """Each piece's offset and buffer: its own if it has one, and else a part of this."""
        ranges, first = [], 0
        for move, start, stop in self.pieces:
            if isinstance(move.memory, memoryview):
                ranges.append((move.offset + start, move.memory[start:stop]))
            else:
                ranges.append((move.offset + start, buffer[first : first + stop - start]))
                first += stop - start + (start - stop) % SLOT_ALIGN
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
    """Pieces that are still to be moved, in order of their offsets. Lanes share it.

    Attributes:
        nbytes: Of the pieces.
        coming: Bytes that are yet to be added, while lanes already work on it.
        devices: Those that its moves go through.
        decodes: For tensors that are not plain ranges: each reads one, given a cursor of its own.
    """

    def __init__(self, pieces: Iterable[Piece] = ()) -> None:
        self.pieces = deque(pieces)
        self.nbytes = sum(stop - start for _, start, stop in self.pieces)
        self.coming = 0
        self.aborted = False
        self.devices = {move.device for move, _, _ in self.pieces if move.device is not None}
        self.decodes: list[Callable[[Cursor], Awaitable[None]]] = []
        self._lock = threading.Lock()
        self._grown: Future[None] | None = None

    def add(self, *moves: Move) -> None:
        with self._lock:
            for move in moves:
                if move.nbytes and not self.aborted:
                    self.pieces.append((move, 0, move.nbytes))
                    self.nbytes += move.nbytes
                    if move.device is not None:
                        self.devices.add(move.device)

    def put(self, pieces: Sequence[Piece]) -> None:
        """Add pieces that were taken from a plan."""
        with self._lock:
            self.pieces += pieces
            self.nbytes += sum([stop - start for _, start, stop in pieces])

    def take_some(self, room: int) -> list[Piece]:
        """The next pieces, wherever they go, of up to `room` bytes."""
        taken: list[Piece] = []
        with self._lock:
            while self.pieces and len(taken) < _DIRECT_PIECES:
                move, start, stop = self.pieces[0]
                if (size := min(stop - start, room - room % move.conversion.granule)) <= 0:
                    break
                taken.append((move, start, start + size))
                room, self.nbytes = room - size, self.nbytes - size
                if start + size < stop:
                    self.pieces[0] = move, start + size, stop
                    break
                self.pieces.popleft()
        return taken

    def expect(self, coming: int) -> None:
        """Say how much is still coming, and wake the lanes that wait for more."""
        with self._lock:
            self.coming, grown, self._grown = 0 if self.aborted else coming, self._grown, None
        if grown is not None:
            grown.finish(None)

    def more(self) -> Future[None] | None:
        """What to wait for before trying `take` again; None if there will be no more."""
        with self._lock:
            if self.pieces:
                return finished(None)
            self._grown = self._grown or (Future() if self.coming else None)
            return self._grown

    def abort(self) -> None:
        with self._lock:
            self.pieces.clear()
            self.nbytes, self.aborted = 0, True
        self.expect(0)

    def take(self, room: Callable[[DeviceBackend | None], int]) -> Chunk | None:
        """The next pieces that go one way, and fit the `room` for that way."""
        with self._lock:
            if not self.pieces:
                return None
            device = self.pieces[0][0].device
            taken: list[Piece] = []
            left, most = room(device), _DIRECT_PIECES if device is None else _STAGED_PIECES
            while self.pieces and len(taken) < most:
                move, start, stop = self.pieces[0]
                rides = move.device is None and move.nbytes <= _RIDING_BYTES
                if move.device is not device and not rides:
                    break
                size = min(stop - start, left)
                size -= size % move.conversion.granule
                if size <= 0:
                    break
                taken.append((move, start, start + size))
                self.nbytes -= size
                if start + size < stop:
                    self.pieces[0] = move, start + size, stop
                    break
                self.pieces.popleft()
                left -= size + (-size % SLOT_ALIGN if device else 0)
            return Chunk(device, taken)
