"""A strided part of a source, as a source of its own with no gaps."""

from collections.abc import Iterator

from .._core import Ranges, Span
from .._io import RangeSource
from .._native import copy_on_host
from .._runtime import pace, scratch
from .cursor import Cursor

_GAP_BYTES = 32 << 10
"""Reading and dropping this much costs less than making another read."""

_COVER_BYTES = 4 << 20
_READS_PER_CALL = 1024


def _reach(span: Span) -> int:
    low, high = span.bounds()
    return high - low


def _reads(block: Span) -> Iterator[Span]:
    """Cut a block, in order, into those that one read each should cover."""
    if len(block.shape) == 1 and block.flat:
        yield block
        return
    row, stride = block.at(0, block.shape[1:], block.strides[1:]), block.strides[0]
    reach, close = 1, True
    for size, step in zip(block.shape[::-1], block.strides[::-1], strict=True):
        close = close and (size == 1 or step - reach <= _GAP_BYTES)
        reach += (size - 1) * step
    rows = (_COVER_BYTES - _reach(row)) // max(1, stride) + 1 if close else 0
    if rows > 1:
        for first in range(0, block.shape[0], rows):
            shape = (min(rows, block.shape[0] - first), *row.shape)
            yield block.at(first * stride, shape, block.strides)
    else:
        for index in range(block.shape[0]):
            yield from _reads(row.at(index * stride, row.shape or (1,), row.strides or (1,)))


def _unpack(copies: list[tuple[Span, Span]]) -> None:
    for target, source in copies:
        copy_on_host(target, source)


class StridedSource(RangeSource):
    """The bytes of `span`, without the gaps between them.

    `span` is merged, has its longest strides first, and offsets in `outer` for addresses.
    """

    def __init__(self, outer: Cursor, span: Span) -> None:
        super().__init__(outer.source.label, outer.source.proactor)
        self.local = outer.source.local
        self.size = span.nbytes
        self._outer = outer
        self._span = span

    @property
    def lanes(self) -> int:
        return self._outer.source.lanes

    async def read_ranges(self, ranges: Ranges, lane: int) -> None:
        cursor = self._outer.fork(lane) if lane else self._outer
        reads: list[tuple[int, memoryview]] = []
        copies: list[tuple[Span, Span]] = []
        covers, used = scratch(min(_COVER_BYTES, _reach(self._span))), 0

        async def flush() -> None:
            await cursor.read_ranges(reads)
            if copies:
                await self.proactor.offload(_unpack, copies)
            reads.clear()
            copies.clear()

        for offset, view in ranges:
            rest = view
            for block in self._span.blocks(offset, offset + len(view)):
                for read in _reads(block):
                    reach = read.nbytes if read.flat else _reach(read)
                    direct = read.flat or (reach == read.nbytes and read.merged().flat)
                    if len(reads) == _READS_PER_CALL or (not direct and used + reach > len(covers)):
                        await flush()
                        used = 0
                    into, rest = rest[: read.nbytes], rest[read.nbytes :]
                    if not direct:
                        target = Span.of_bytes(into).packed(0, read.shape)
                        into, used = covers[used : used + reach], used + reach
                        copies.append((target, Span.of_bytes(into).at(0, read.shape, read.strides)))
                    reads.append((read.address, into))
                    await pace()
        await flush()
