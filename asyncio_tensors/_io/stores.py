"""Bytes with random access and blocking methods: memory, a list of blocks, or a file.

The public streams add a position to a store, and the engine reads and writes the same stores.
"""

import io
from abc import ABC, abstractmethod
from bisect import bisect_right
from collections.abc import Iterator, Sequence

from .._core import Ranges, Span, copy_bytes, gather_bytes, view_of, yield_gil
from .._native import Extent
from .base import INLINE_BYTES, PIECE_BYTES

_INLINE_PIECES = 128


class Store(ABC):
    label: str
    size: int
    name = ""
    readable = True
    writable = True
    in_memory = True
    located = False

    def extents(self, offset: int, nbytes: int, lane: int = 0) -> list[Extent]:
        """As for a `RangeSource`."""
        raise NotImplementedError

    def is_quick(self, nbytes: int, pieces: int) -> bool:
        """Whether moving this much is better done on the loop than on a worker."""
        return nbytes <= INLINE_BYTES and pieces <= _INLINE_PIECES

    @abstractmethod
    def read(self, ranges: Ranges, lane: int = 0) -> None:
        """Fill ranges that lie within `size`."""

    @abstractmethod
    def write(self, offset: int, views: Sequence[memoryview]) -> None: ...

    def verify(self) -> None:  # noqa: B027
        """Raise if somebody has changed what was read."""

    def reserve(self, offset: int, nbytes: int) -> None:
        """Raise now if this many bytes cannot be written here."""
        if not self.writable:
            raise io.UnsupportedOperation(f"{self.label} is not writable")

    def reach(self, offset: int) -> None:  # noqa: B027
        """Prepare for the position to move past the end."""

    def close(self) -> None:  # noqa: B027
        pass


class MemoryStore(Store):
    located = True

    def __init__(self, view: memoryview, label: str) -> None:
        self.label = label
        self.size = len(view)
        self.writable = not view.readonly
        self._view = view

    def extents(self, offset: int, nbytes: int, lane: int = 0) -> list[Extent]:
        return [Extent(Span.of_bytes(self._view[offset : offset + nbytes]), 0, nbytes)]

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


class BlockStore(Store):
    def __init__(self, blocks: Sequence[memoryview], block_size: int, label: str) -> None:
        self.label = label
        self._block_size = block_size
        self._blocks: list[memoryview] = []
        self._starts = [0]  # of each block, then the capacity
        self._read_only: list[tuple[int, int]] = []
        for block in filter(None, blocks):
            self._append(block)
        self.size = self._starts[-1]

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
