"""What a read wants of a segment that the core cannot reach: ranges of bytes, and where they go.

Rows and values are picked alike. They are read straight into place, or else the core gathers them
from a piece of memory that was fetched, verified or decoded.
"""

from collections.abc import Awaitable, Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, chain
from operator import attrgetter, itemgetter

import numpy as np

from .._core import (
    HostArray,
    Ranges,
    SourceChangedError,
    Span,
    address_of,
    byte_view,
    offsets_of,
    yield_gil,
)
from .._native import Gather, RowColumn, RowFile, RowFiles, RowOrder, RowSegment, RowTarget
from .._runtime import Proactor, scratch
from .table import Column, Indices, Segment

_NEAR_BYTES = 2048
"""Ranges that begin this close together cost less to read in one piece than one by one."""
WASTE = 2
"""Columns that lie among each other are read in one piece, of up to this many times their size."""


@dataclass
class Pick:
    """Range i has `sizes[i]` bytes from `offsets[i]` on. Offsets do not fall, and no size is 0.

    It goes to `addresses[i]`, which is in the block `blocks[numbers[i]]`.
    """

    segment: Segment
    offsets: Indices
    sizes: Indices
    addresses: Indices
    numbers: Indices
    blocks: Sequence[HostArray]

    def __post_init__(self) -> None:
        self._reach = np.maximum.accumulate(self.offsets + self.sizes)
        self.start, self.stop = int(self.offsets[0]), int(self._reach[-1])

    def meets(self, starts: Indices, nbytes: int) -> Indices:
        """How many ranges reach into the `nbytes` from each of `starts` on."""
        first = self._reach.searchsorted(starts, "right")
        return self.offsets.searchsorted(starts + nbytes) - first

    def next_range(self, offset: int) -> range:
        """The first bytes that it wants from `offset` on, which must be before its `stop`."""
        index = self._reach.searchsorted(offset, "right")
        return range(max(offset, int(self.offsets[index])), int(self._reach[index]))

    @cached_property
    def runs(self) -> Indices:
        """The ranges that do not just continue the one before."""
        apart = np.ones(len(self.sizes), bool)
        apart[1:] = self.numbers[1:] != self.numbers[:-1]
        for starts in self.offsets, self.addresses:
            apart[1:] |= starts[1:] != starts[:-1] + self.sizes[:-1]
        return apart.nonzero()[0]

    def ranges(self) -> Iterator[tuple[int, memoryview]]:
        """Each run's offset, and its memory."""
        numbers = self.numbers[self.runs].tolist()
        views = {n: (address_of(self.blocks[n]), byte_view(self.blocks[n])) for n in set(numbers)}
        offsets, addresses = self.offsets[self.runs].tolist(), self.addresses[self.runs].tolist()
        sizes = np.add.reduceat(self.sizes, self.runs).tolist()
        for number, offset, address, size in zip(numbers, offsets, addresses, sizes, strict=True):
            base, view = views[number]
            yield offset, view[address - base : address - base + size]
            yield_gil()

    def take(self, piece: bytes | memoryview, start: int) -> None:
        """Copy what it wants of `piece`, which has the bytes from `start` on. This blocks."""
        stop = start + len(piece)
        offsets, sizes, addresses = self.offsets, self.sizes, self.addresses
        if start > self.start or stop < self.stop:
            part = slice(self._reach.searchsorted(start, "right"), offsets.searchsorted(stop))
            skipped: Indices = np.maximum(start - offsets[part], 0)
            offsets, addresses = offsets[part] + skipped, addresses[part] + skipped
            sizes = np.maximum(np.minimum(sizes[part] - skipped, stop - offsets), 0)
        memory = RowFile(Span.of(np.frombuffer(piece, np.uint8)), len(piece))
        files = RowFiles([memory], lambda _, how: SourceChangedError(how))
        column = RowColumn(1, [RowSegment(start, stop, 0, 0, 1)])
        target = RowTarget(column, self.blocks, offsets_of(sizes), addresses)
        order = RowOrder(len(offsets), len(offsets), [0], ids=offsets)
        Gather(files, order, [target], lambda: None, mmap=False).run()


def picks(
    column: Column, rows: Indices, blocks: Sequence[HostArray], bounds: Indices | None
) -> Iterator[Pick]:
    """Those of each segment that has any of `rows`. The other arguments are a `RowTarget`'s."""
    order = rows.argsort(kind="stable")
    if bounds is None:
        places, sizes = order * column.width, np.full(len(order), column.width)
    else:
        order = order[(bounds[1:] > bounds[:-1])[order]]
        places = bounds[order] * column.width
        sizes = bounds[order + 1] * column.width - places
    rows, starts = rows[order], [0, *accumulate(block.nbytes for block in blocks[:-1])]
    numbers = np.array(starts[1:], np.int64).searchsorted(places, "right")
    shifts = [address_of(block) - start for block, start in zip(blocks, starts, strict=True)]
    addresses = np.array(shifts)[numbers] + places
    cuts = rows.searchsorted(column.starts)
    for index in (cuts[1:] > cuts[:-1]).nonzero()[0].tolist():
        each, part = column.segments[index], slice(cuts[index], cuts[index + 1])
        offsets = each.offset + (rows[part] + (each.first - column.starts[index])) * each.stride
        yield Pick(each, offsets, sizes[part], addresses[part], numbers[part], blocks)
        yield_gil()


def extent(picks: Sequence[Pick]) -> tuple[int, int, bool]:
    """Where they start and stop, and whether they want most of what is between."""
    start, stop = min(pick.start for pick in picks), max(pick.stop for pick in picks)
    return start, stop, stop - start <= WASTE * sum(int(pick.sizes.sum()) for pick in picks)


def take_all(pieces: Sequence[tuple[Pick, memoryview, int]]) -> None:
    for pick, piece, start in pieces:
        pick.take(piece, start)


def _interleaved(picks: Sequence[Pick]) -> list[list[Pick]]:
    """Groups of those that lie among each other."""
    groups: list[list[Pick]] = []
    reach = 0
    for pick in sorted(picks, key=attrgetter("start")):
        if pick.start >= reach:
            groups.append([])
        groups[-1].append(pick)
        reach = max(reach, pick.stop)
    return groups


def _are_near(picks: Sequence[Pick], nbytes: int) -> bool:
    runs = sum(len(pick.runs) for pick in picks)
    return runs > 4 and nbytes <= runs * _NEAR_BYTES


async def fetch(
    proactor: Proactor, picks: Sequence[Pick], fill: Callable[[Ranges], Awaitable[None]]
) -> Ranges:
    """Read the picks of one file, which are not coded. Gives the ranges that were filled."""
    ranges, pieces, in_place = [], [], []
    for group in _interleaved(picks):
        start, stop, dense = extent(group)
        if (dense and len(group) > 1) or _are_near(group, stop - start):
            ranges.append((start, piece := scratch(stop - start)))
            pieces += [(pick, piece, start) for pick in group]
        else:
            in_place += [pick.ranges() for pick in group]
    if in_place:
        ranges = await proactor.offload(lambda: sorted(chain(ranges, *in_place), key=itemgetter(0)))
    await fill(ranges)
    if pieces:
        await proactor.offload(take_all, pieces)
    return ranges
