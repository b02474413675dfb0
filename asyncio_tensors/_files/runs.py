"""Runs: tensors of one dtype and shape that follow one another, and are read together.

Small ones are copied out of the cursor's buffer in one NumPy operation. Larger ones are read in one
system call, on the guess that their header repeats; the headers are compared afterwards.
"""

from collections.abc import Sequence
from itertools import islice
from time import perf_counter

import numpy as np

from .._core import (
    MAX_RANK,
    SLICE_SECONDS,
    Array,
    DeviceError,
    FormatError,
    HostArray,
    Layout,
    LimitError,
    StoredTensor,
)
from .._devices import HOST, DeviceBackend
from .._engine import (
    ON_HOST,
    SMALL_BYTES,
    Destination,
    EndOfDataError,
    Move,
    Plan,
    Planner,
    Transfer,
    cut_short,
    place,
    read_plan,
)
from .._runtime import SHARED_BYTES, Future, host_empty
from .records import RecordStream, count_headers

_RUNS_PER_BATCH = 128


class Run:
    """Tensors that follow one another in a source, and share a dtype and a shape.

    Attributes:
        name: The first one's. The others are named by number, from `index` on.
        block: The tensor itself if there is one; else all of them, along a first axis.
        start, stride: Where the first record starts in the source, and how long each is.
        taken: How many have been handed out.
        ready: Done when the device has the values.
        borrowed: `block` is part of a large array, which a tensor must not keep alive.
    """

    __slots__ = (
        "block", "borrowed", "count", "index", "layout", "name", "ready", "start", "stride",
        "taken",
    )  # fmt: skip

    def __init__(
        self,
        name: str,
        index: int,
        count: int,
        layout: Layout,
        block: Array,
        start: int,
        stride: int,
    ) -> None:
        self.name = name
        self.index = index
        self.count = count
        self.layout = layout
        self.block = block
        self.start = start
        self.stride = stride
        self.taken = 0
        self.ready: Future[None] | None = None
        self.borrowed = False

    @property
    def next_name(self) -> str:
        return f"arr_{self.index + self.taken}" if self.taken else self.name

    def item(self, row: int) -> tuple[str, Array]:
        if self.count == 1:
            return self.name, self.block
        array = self.block[row, ...]
        return f"arr_{self.index + row}", array.T if self.layout.fortran else array

    def rows(self, count: int) -> Array:
        """The next `count` tensors along a first axis."""
        if self.count == 1:
            return self.block[None]
        rows = self.block[self.taken : self.taken + count]
        return rows.transpose(0, *range(rows.ndim - 1, 0, -1)) if self.layout.fortran else rows

    def without_values(self, count: int) -> "Run":
        """A run for the next `count` tensors, whose block, in C order, is yet to be given."""
        start = self.start + self.taken * self.stride
        layout = self.layout._replace(fortran=False)
        return Run(self.next_name, self.index + self.taken, count, layout, None, start, self.stride)


def is_small(stored: StoredTensor) -> bool:
    """Whether it is decoded straight from a cursor's buffer."""
    return stored.layout.nbytes <= SMALL_BYTES and _is_bare(stored)


def _is_bare(stored: StoredTensor) -> bool:
    return stored.plain and stored.blob.checksum is None and stored.strides is None


def _passes(records: RecordStream, stored: StoredTensor, backend: DeviceBackend) -> bool:
    try:
        records.check(stored, backend)
    except (FormatError, LimitError, DeviceError):
        return False  # it is raised when this tensor's turn comes
    return True


def _take_run(records: RecordStream, count: int, block: Array) -> Run:
    number, start, stride = records.count, records.boundary, records.stride
    stored = records.take(count)
    return Run(stored.name, number, count, stored.layout, block, start, stride)


def _decode(data: memoryview, layout: Layout, count: int, stride: int) -> HostArray:
    """A copy of the values of `count` records, as `Run.block` holds them."""
    if count == 1 and layout.nbytes:
        tensor = np.ndarray(layout.stored_shape, layout.dtype, bytearray(data[: layout.nbytes]))
        return tensor.T if layout.fortran else tensor
    block = host_empty(layout.shape if count == 1 else (count, *layout.stored_shape), layout.dtype)
    if layout.nbytes:
        rows = (count, layout.nbytes)
        np.ndarray(rows, np.uint8, block)[...] = np.ndarray(rows, np.uint8, data, 0, (stride, 1))
    return block


def take_buffered(records: RecordStream, backend: DeviceBackend) -> list[Run]:
    """Decode onto the host the small tensors that lie whole in the buffer."""
    cursor, passed, moved = records.cursor, None, 0
    runs: list[Run] = []
    deadline = perf_counter() + SLICE_SECONDS
    while records.pending and len(runs) < _RUNS_PER_BATCH:
        stored = records.pending[0]
        layout, at_hand = stored.layout, len(cursor.buffered)
        if stored.start != cursor.position or not is_small(stored) or layout.nbytes > at_hand:
            break
        if (layout is not passed or stored.error) and not _passes(records, stored, backend):
            break
        count, stride, passed = records.count_buffered(), records.stride, layout
        runs.append(_take_run(records, count, _decode(cursor.buffered, layout, count, stride)))
        cursor.consume(layout.nbytes + (count - 1) * stride)
        moved += count * layout.nbytes
        if records.repeats and cursor.buffered and perf_counter() < deadline:
            records.take_cached_header(whole=True)
    records.transfer.meter.add(moved)
    return runs


async def place_runs(transfer: Transfer, destination: Destination, runs: Sequence[Run]) -> None:
    """Move runs from the host to their device."""
    if destination.backend is not HOST:
        blocks = await place(transfer, destination, [run.block for run in runs])
        for run, block in zip(runs, blocks, strict=True):
            run.block = block


class RunBatch:
    """The next tensor, which has been checked, and those that can be read with it without waiting.

    Attributes:
        nbytes: What they take in memory: no more than `most`, unless there is only one.
    """

    def __init__(self, records: RecordStream, destination: Destination, most: int) -> None:
        self._records = records
        self._destination = self._first_stop = destination
        first = records.pending[0]
        self._tensors, self._count, self.nbytes = [first], 1, first.layout.nbytes
        if 2 * self.nbytes > most or not _is_bare(first):
            return
        end = records.cursor.position + records.cursor.available()
        if records.header and len(first.layout.shape) < MAX_RANK:
            arrived = 1 + (end - first.end) // records.stride
            self._count = max(1, min(arrived, most // self.nbytes, records.streak))
            self.nbytes *= self._count
        for stored in islice(records.pending, 1, _RUNS_PER_BATCH):
            if (
                self.nbytes + stored.layout.nbytes > most
                or not (
                    _is_bare(stored) and self._tensors[-1].end <= stored.start <= stored.end <= end
                )
                or not _passes(records, stored, destination.backend)
            ):
                break
            self._tensors.append(stored)
            self.nbytes += stored.layout.nbytes

    async def allocate(self) -> None:
        """A failure here has taken nothing from the source."""
        records = self._records
        if self._count == 1:
            planner = Planner(records.transfer, records.source.label, self._destination)
            self._blocks, self._plan = await planner.add(self._tensors), planner.plan
            return
        if records.source.size is None and self._destination.backend.staged:
            self._first_stop = ON_HOST  # after a wrong guess, the bytes must be given back
        first, stride, size = self._tensors[0], records.stride, len(records.header)
        dtype, _, nbytes, _ = first.layout
        self._rows = max(1, SHARED_BYTES // nbytes)
        layouts = [
            Layout.of(dtype, (min(self._rows, self._count - row), *first.layout.stored_shape))
            for row in range(0, self._count, self._rows)
        ]
        self._blocks = await self._first_stop.allocate(records.transfer, layouts)
        self._headers = memoryview(bytearray((self._count - 1) * size))
        self._moves: list[Move] = []
        offset = first.start
        for block, layout in zip(self._blocks, layouts, strict=True):
            for values in self._first_stop.row_moves(offset, stride, block, layout):
                at = len(self._moves) // 2 * size
                header = self._headers[at : at + size]
                self._moves += values, Move(values.offset + nbytes, len(header), header)
            offset += len(block) * stride
        self._plan = Plan()
        self._plan.add(*self._moves)

    async def read(self) -> list[Run]:
        """On a device, they are complete once the transfer's copies are."""
        records = self._records
        try:
            await read_plan(records.transfer, records.cursor, self._plan, counted=self._count == 1)
        except EndOfDataError as end:
            raise cut_short(records.source.label, self._tensors, end.offset) from None
        if self._count == 1:
            return [_take_run(records, 1, block) for block in self._blocks]
        size = len(records.header)
        count = 1 + count_headers(records.header, self._headers, self._count - 1, size)
        if count < self._count and records.source.size is None:
            wrong = (move.memory for move in self._moves[2 * count - 1 :])
            records.cursor.unread([view for view in wrong if isinstance(view, memoryview)])
        all_of, runs = _take_run(records, count, None), []
        for block, row in zip(self._blocks, range(0, count, self._rows), strict=False):
            all_of.taken = row
            runs.append(run := all_of.without_values(min(self._rows, count - row)))
            run.layout, run.block = all_of.layout, block
            if run.count == 1:
                run.block = block[0, ...].T if run.layout.fortran else block[0, ...]
        records.transfer.meter.add(count * all_of.layout.nbytes)
        if self._first_stop is not self._destination:
            await place_runs(records.transfer, self._destination, runs)
        return runs
