"""Bytes on this machine, which blocking calls read and write in place: memory, blocks or a file.

A public stream adds a position to one, and lends the engine the same bytes.
"""

import io
from abc import abstractmethod
from bisect import bisect_right
from collections.abc import Callable, Iterator, Sequence
from typing import Self

from .._core import Ranges, Span, view_of, yield_gil
from .._native import Extent, copy_bytes, gather_bytes
from .._runtime import Proactor
from .base import INLINE_BYTES, PIECE_BYTES, RangeSource

_INLINE_PIECES = 128


class LocalSource(RangeSource):
    """Its blocking methods work at once, and the awaited ones once it is `on` a proactor.

    Attributes:
        borrowed: It is a copy of a stream's, so closing it leaves that one's file open.
    """

    local = readable = writable = True
    borrowed = False
    _leave_at: Callable[[int], object] | None = None

    def __init__(self, label: str, size: int) -> None:
        self.label, self.size = label, size

    def on(
        self, proactor: Proactor, start: int = 0, leave_at: Callable[[int], object] | None = None
    ) -> Self:
        """`leave_at` is told, on closing, where a stream's next reader should go on."""
        self.proactor, self.start, self.size = proactor, start, max(self.size, start)
        self.whole, self._leave_at = leave_at is None, leave_at
        return self

    @property
    def lanes(self) -> int:
        # More copying threads than cores only take the CPU from the caller's loop.
        return self.proactor.workers.limit or 1 if self.cold else self.proactor.cores

    def is_quick(self, nbytes: int, pieces: int) -> bool:
        """Whether moving this much is better done on the loop than on a worker."""
        return nbytes <= INLINE_BYTES and pieces <= _INLINE_PIECES

    @abstractmethod
    def read(self, ranges: Ranges, lane: int = 0) -> None:
        """Fill ranges that lie within `size`. The caller must then `verify`."""

    def read_blocking(self, ranges: Ranges, lane: int = 0) -> None:
        self.read(ranges, lane)
        self.verify()

    async def read_ranges(self, ranges: Ranges, lane: int) -> None:
        if self.is_quick(sum([len(view) for _, view in ranges]), len(ranges)):
            self.read(ranges)
        else:
            await self.proactor.offload(self.read_blocking, ranges, lane)

    async def read_unverified(self, ranges: Ranges, lane: int) -> None:
        await self.proactor.offload(self.read, ranges, lane)

    def write(self, offset: int, views: Sequence[memoryview]) -> None:
        raise NotImplementedError

    def reserve(self, offset: int, nbytes: int) -> None:
        """Raise now if this many bytes cannot be written here."""
        if not self.writable:
            raise io.UnsupportedOperation(f"{self.label} is not writable")

    def reach(self, offset: int) -> None:
        """Prepare for the position to move past the end."""

    def close(self) -> None:
        if self._leave_at is not None and self.position is not None:
            self._leave_at(self.position)

    async def aclose(self) -> None:
        self.close()


class MemorySource(LocalSource):
    located = True

    def __init__(self, view: memoryview, label: str) -> None:
        super().__init__(label, len(view))
        self.writable = not view.readonly
        self._view = view

    def extents(self, offset: int, nbytes: int, lane: int = 0) -> list[Extent]:
        span = Span.of_bytes(self._view[offset : offset + nbytes])
        span.owner = self  # without the GIL a job is freed late, and closing must end the export
        return [Extent(span, 0, nbytes)]

    def read(self, ranges: Ranges, lane: int = 0) -> None:
        for offset, view in ranges:
            copy_bytes(view, self._view[offset : offset + len(view)])

    def write(self, offset: int, views: Sequence[memoryview]) -> None:
        self.reserve(offset, sum(map(len, views)))
        gather_bytes(self._view[offset:], views)

    def reserve(self, offset: int, nbytes: int) -> None:
        super().reserve(offset, nbytes)
        if offset + nbytes > self.size:
            raise ValueError(
                f"{self.label}: cannot write {nbytes:,} bytes at offset {offset:,}, "
                f"past the end at {self.size:,}"
            )

    def reach(self, offset: int) -> None:
        raise ValueError(f"{self.label}: cannot seek to {offset:,}, past the end at {self.size:,}")

    def close(self) -> None:
        self._view = view_of(b"")
        super().close()


class BlockSource(LocalSource):
    def __init__(self, blocks: Sequence[memoryview], block_size: int, label: str) -> None:
        self._block_size = block_size
        self._blocks: list[memoryview] = []
        self._starts = [0]  # of each block, then the capacity
        self._read_only: list[tuple[int, int]] = []
        for block in filter(None, blocks):
            self._append(block)
        super().__init__(label, self._starts[-1])

    def _append(self, block: memoryview) -> None:
        start = self._starts[-1]
        self._blocks.append(block)
        self._starts.append(start + len(block))
        if block.readonly:
            self._read_only.append((start, start + len(block)))

    def is_quick(self, nbytes: int, pieces: int) -> bool:
        typical = self._starts[-1] // len(self._blocks) if self._blocks else self._block_size
        crossed = nbytes // min(typical, self._block_size)
        return self._block_size <= PIECE_BYTES and super().is_quick(nbytes, pieces + crossed)

    def pieces(self, offset: int, nbytes: int) -> Iterator[memoryview]:
        index = bisect_right(self._starts, offset) - 1
        skip = offset - self._starts[index]
        while nbytes:
            piece = self._blocks[index][skip : skip + nbytes]
            yield piece
            nbytes -= len(piece)
            index, skip = index + 1, 0
            yield_gil()

    def read(self, ranges: Ranges, lane: int = 0) -> None:
        for offset, view in ranges:
            gather_bytes(view, self.pieces(offset, len(view)))

    def write(self, offset: int, views: Sequence[memoryview]) -> None:
        nbytes = sum(map(len, views))
        self.reserve(offset, nbytes)
        self.reach(offset + nbytes)
        for view in views:
            done = 0
            for piece in self.pieces(offset, len(view)):
                copy_bytes(piece, view[done : done + len(piece)])
                done += len(piece)
            offset += done

    def reserve(self, offset: int, nbytes: int) -> None:
        index = bisect_right(self._read_only, offset, key=lambda bounds: bounds[1])
        if nbytes and index < len(self._read_only) and self._read_only[index][0] < offset + nbytes:
            start = self._read_only[index][0]
            raise io.UnsupportedOperation(f"{self.label}: the block at {start:,} is not writable")

    def reach(self, offset: int) -> None:
        while self._starts[-1] < offset:
            self._append(view_of(bytearray(self._block_size)))
            yield_gil()
        self.size = max(self.size, offset)
