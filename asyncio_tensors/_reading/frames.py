"""Turns what the core's scans have listed into runs, with the memory that a fill will write to.

A scan only finds lengths. Each distinct header goes through the parser, which must agree, and the
first record that is in any way unusual is left for `RecordStream` to read or to refuse.
"""

import math
from collections import deque
from typing import NamedTuple

from .._core import MAX_RANK, DType, Layout, StoredTensor, address_of
from .._engine import Destination
from .._formats import npy_layout
from .._io import INLINE_BYTES, LocalSource
from .._native import Fill, Framed, Origin, Scan
from .._runtime import SHARED_BYTES, host_empty
from .records import RecordStream
from .runs import RUN_OVERHEAD_BYTES, Run

_RUNS_PER_BATCH = 256
_LARGEST_BYTES = 32 << 20
_MOST_DTYPES = 32
_ALIGNMENT = 16


class Batch(NamedTuple):
    """Runs whose memory is yet to be filled, and the pieces for a `Fill`."""

    runs: list[Run]
    pieces: list[int]
    cost: int


class Framer:
    """Frames one stream's records, for one destination."""

    def __init__(self, records: RecordStream, destination: Destination) -> None:
        self.records, self.destination = records, destination
        self._passed: dict[DType, int] = {}  # the largest record of each that may be loaded

    @property
    def applies(self) -> bool:
        return self.records.repeats and not self.records.singly

    @property
    def origin(self) -> Origin | None:
        """Where the core can find the rest of the records, if they are worth a hop."""
        source = self.records.source
        if not (self.applies and isinstance(source, LocalSource) and source.located):
            return None
        if source.size - self.records.boundary <= INLINE_BYTES:
            return None
        place = source.extents(0, source.size)[0].place
        if isinstance(place, int):
            return place
        return place.view() if place.flat and place.nbytes == source.size else None

    def suits(self, layout: Layout) -> bool:
        """Whether such a record may be loaded, and any number of them could be one array."""
        dtype, shape, nbytes, _ = layout
        extent = nbytes or math.prod(filter(None, shape)) * dtype.itemsize
        if dtype.names is not None or len(shape) == MAX_RANK or extent > _LARGEST_BYTES:
            return False
        if nbytes > self._passed.get(dtype, -1):
            if not self.records.passes(StoredTensor.at("arr_0", layout, 0), self.destination):
                return False
            if len(self._passed) == _MOST_DTYPES:
                self._passed.clear()
            self._passed[dtype] = nbytes
        return True

    def layout(self, header: bytes, nbytes: int) -> Layout | None:
        """What the parser makes of a header, if that `suits` and has the length that was framed."""
        layout = npy_layout(header, self.records.transfer.limits)
        return layout if layout and layout.nbytes == nbytes and self.suits(layout) else None

    def batch(self, listed: deque[Framed], number: int, start: int, most: int) -> Batch:
        """Take runs from `listed` until they cost `most`. An unusual one goes with all after it.

        The first is record `number`, at offset `start`. If memory is short, they all go, and it is
        for the general path to report that.
        """
        try:
            return self._batch(listed, number, start, most)
        except MemoryError:
            listed.clear()
            return Batch([], [], 0)

    def _batch(self, listed: deque[Framed], number: int, start: int, most: int) -> Batch:
        runs: list[Run] = []
        pieces: list[int] = []
        first = used = cost = 0  # the runs from the first on will share a block
        while listed and cost < most and len(runs) < _RUNS_PER_BATCH:
            count, header, nbytes = listed[0]
            if (layout := self.layout(header, nbytes)) is None:
                listed.clear()
                break
            if used and used + nbytes > SHARED_BYTES:
                _allocate(runs[first:], pieces, used)
                first, used = len(runs), 0
            stride, rows = len(header) + nbytes, count
            if count > 1:
                fitting = (SHARED_BYTES - used) // nbytes if nbytes else count
                rows = max(1, min(count, fitting, (most - cost) // stride + 1))
            if rows == count:
                listed.popleft()
            else:
                listed[0] = count - rows, header, nbytes
            runs.append(Run(f"arr_{number}", number, rows, layout, None, start, stride))
            pieces += rows, len(header), nbytes, used
            used += rows * nbytes + -rows * nbytes % _ALIGNMENT
            number, start = number + rows, start + rows * stride
            cost += rows * stride + RUN_OVERHEAD_BYTES
        if runs:
            _allocate(runs[first:], pieces, used)
        return Batch(runs, pieces, cost)

    def buffered(self, most: int) -> tuple[list[Run], Fill] | None:
        """The records that lie whole in the next `most` bytes of the cursor's buffer, if any."""
        records = self.records
        data = records.cursor.buffered[:most]
        if not data or not self.applies:
            return None
        listed = deque(Scan(data, 0, len(data), len(data), _RUNS_PER_BATCH).run_briefly())
        runs, pieces, _ = self.batch(listed, records.count, records.boundary, 1 << 62)
        return (runs, Fill(data, 0, runs[-1].end - runs[0].start, pieces, runs)) if runs else None

    async def list_ahead(self, most: int, least: int) -> None:
        """Add the records of the next `most` bytes to the pending one, while over `least` each."""
        records, source = self.records, self.records.source
        if len(records.pending) > 1 or (origin := self.origin) is None:
            return
        start, size = records.pending[0].end, source.size or 0
        scan = Scan(origin, start, start + most, size, _RUNS_PER_BATCH, cold=source.cold)
        for count, header, nbytes in await source.proactor.perform(scan):
            if nbytes <= least or (layout := self.layout(header, nbytes)) is None:
                break
            for _ in range(count):
                records.list_next(len(header), layout)


def _allocate(runs: list[Run], pieces: list[int], nbytes: int) -> None:
    """Give the last runs one block. Their pieces' offsets in it become addresses."""
    block = host_empty((nbytes,))
    base, place = address_of(block), len(pieces) - 4 * len(runs) + 3
    for run in runs:
        run.lie_in(block, pieces[place])
        pieces[place] += base
        place += 4
