"""Plans: which bytes of a source or sink belong to which memory, cut into chunks for lanes."""

import math
import threading
from collections import deque
from collections.abc import Awaitable, Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

from .._core import DType, Overflow, Span, c_strides, native, swap_unit, view_of
from .._devices import HOST, Copy, DeviceBackend
from .._native import Cast
from .._runtime import Future, Slot, finished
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
        ranges = []
        for move, start, stop in self.pieces:
            assert isinstance(move.memory, memoryview)
            ranges.append((move.offset + start, move.memory[start:stop]))
        return ranges

    def lay_out(
        self, slot: Slot, overflow: Overflow, label: str, first: int = 0, align: int = _SLOT_ALIGN
    ) -> tuple[list[tuple[int, memoryview]], list[Copy]]:
        """Each piece's offset and buffer, and the copies from the slot to the arrays."""
        ranges: list[tuple[int, memoryview]] = []
        pairs: list[Copy] = []
        for move, start, stop in self.pieces:
            memory = move.memory
            if isinstance(memory, memoryview):
                ranges.append((move.offset + start, memory[start:stop]))
                continue
            ranges.append((move.offset + start, slot.view[first : first + stop - start]))
            size, dtypes, name = move.conversion
            if dtypes is not None:
                cast = Cast(*dtypes, overflow, label, name)
                for block in memory.blocks(start // size, stop // size):
                    twin = slot.span.at(first, block.shape, c_strides(block.shape, size))
                    pairs.append((block, twin, cast))
                    first += block.nbytes * size
            elif memory.flat:
                shape = (stop - start,)
                pairs.append((memory.at(start, shape, (1,)), slot.span.at(first, shape, (1,))))
                first += stop - start
            else:
                for block in memory.blocks(start, stop):
                    pairs.append((block, slot.span.packed(first, block.shape)))
                    first += block.nbytes
            first += -first % align
        return ranges, pairs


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

    def take(
        self,
        room: Callable[[DeviceBackend | None], int],
        *,
        before: float = math.inf,
        gapless: bool = False,
    ) -> Chunk | None:
        """The next pieces that go one way, fit the `room` for that way, and end by `before`."""
        with self._lock:
            if not self.pieces:
                return None
            move, start, _ = self.pieces[0]
            device, end = move.device, move.offset + start
            taken: list[Piece] = []
            left, most = room(device), _DIRECT_PIECES if device is None else _STAGED_PIECES
            while self.pieces and len(taken) < most:
                move, start, stop = self.pieces[0]
                offset = move.offset + start
                rides = move.device is None and move.nbytes <= _RIDING_BYTES and not gapless
                if (move.device is not device and not rides) or (
                    gapless and device is not None and offset != end
                ):
                    break
                size = int(min(stop - start, left, before - offset))
                size -= size % move.conversion.granule
                if size <= 0:
                    break
                taken.append((move, start, start + size))
                self.nbytes -= size
                if start + size < stop:
                    self.pieces[0] = move, start + size, stop
                    break
                self.pieces.popleft()
                left, end = left - size - (-size % _SLOT_ALIGN if device else 0), offset + size
            return Chunk(device, taken)
