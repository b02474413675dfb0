"""Reads a stream's next tensor through its cursor, with those that can follow without waiting."""

from collections.abc import Sequence
from itertools import islice
from time import perf_counter

import numpy as np

from .._core import SLICE_SECONDS, Array, CastError, Layout, StoredTensor, byte_view
from .._engine import (
    BUFFER_BYTES,
    ON_HOST,
    SMALL_BYTES,
    Destination,
    EndOfDataError,
    Planner,
    cut_short,
    place,
    read_plan,
)
from .._io import Inbox
from .._runtime import host_empty
from .frames import Framer
from .records import RecordStream
from .runs import Run

_RUNS_PER_BATCH = 128
_HEADER_BYTES = 1024
_WINDOW_BYTES = 8 << 20
_LEAST_TOGETHER = 4
"""So many records in one read, and a copy, cost less than a read for each."""


def is_small(stored: StoredTensor) -> bool:
    """Whether it is decoded straight from a cursor's buffer."""
    return stored.layout.nbytes <= SMALL_BYTES and _is_bare(stored)


def _is_bare(stored: StoredTensor) -> bool:
    return stored.plain and stored.blob.checksum is None and stored.dense


def _take_run(records: RecordStream, block: Array, layout: Layout) -> Run:
    number, start, stride = records.count, records.boundary, records.stride
    return Run(records.take().name, number, 1, layout, block, start, stride)


def take_buffered(framer: Framer) -> list[Run]:
    """Decode onto the host the small tensors that lie whole in the buffer."""
    records, cursor, passed, moved = framer.records, framer.records.cursor, None, 0
    runs: list[Run] = []
    deadline = perf_counter() + SLICE_SECONDS
    while records.pending and len(runs) < _RUNS_PER_BATCH:
        stored = records.pending[0]
        dtype, shape, nbytes, fortran = layout = stored.layout
        if stored.start != cursor.position or not is_small(stored) or nbytes > len(cursor.buffered):
            break
        like_last = layout is passed and not (stored.error or stored.packed or records.singly)
        if not (like_last or records.passes(stored, framer.destination)):
            break
        values = bytearray(cursor.buffered[:nbytes]) if nbytes else None
        array = np.ndarray(shape, dtype, values, 0, None, "F" if fortran else "C")
        runs.append(_take_run(records, array, layout))
        cursor.consume(nbytes)
        passed, moved = layout, moved + nbytes
        if cursor.buffered and not records.pending:
            if framed := framer.buffered(BUFFER_BYTES):
                framed[1].run_briefly()
                runs += records.take_read(framed[0])
                break
            if records.repeats and perf_counter() < deadline:
                records.take_cached_header(whole=True)
    records.transfer.meter.add(moved)
    return runs


def take_shared(framer: Framer, inbox: Inbox) -> list[Run]:
    """Ordinary npy records in shared memory, whose references and headers are buffered."""
    records, runs = framer.records, []
    data, number, start = records.cursor.buffered, records.count, records.cursor.position
    while records.repeats and (size := inbox.reference_bytes(data)) and len(data) >= size + 10:
        end = size + 10 + data[size + 8] + (data[size + 9] << 8)
        parts = inbox.parts(data[:size])
        layout = len(parts) == 1 and framer.layout(data[size:end].tobytes(), parts[0][1])
        if not layout or (memory := inbox.lend(*parts[0])) is None:
            break
        runs.append(run := Run(f"arr_{number}", number, 1, layout, None, start, end))
        run.lie_in(memory, 0)
        data, number, start = data[end:], number + 1, start + end
    if runs:
        inbox.ring()
        records.take_read(runs)
    return runs


async def read_shared(records: RecordStream, destination: Destination) -> Run:
    """The pending record, whose values lie in shared memory. A failure leaves it next."""
    stored = records.pending[0]
    [array] = await records.read_values([stored], destination, {})
    return _take_run(records, array, destination.layout(stored))


async def place_runs(records: RecordStream, destination: Destination, runs: Sequence[Run]) -> None:
    """Move runs from the host to their device, and cast them."""
    if not destination.takes_as_stored:
        transfer, label, names = records.transfer, records.source.label, [run.name for run in runs]
        try:
            blocks = await place(transfer, destination, [run.block for run in runs], names, label)
        except CastError:  # which names the first of a run
            host = Destination(ON_HOST.backend, casts=destination.casts)
            for name, array in (run.item(row) for run in runs for row in range(run.count)):
                async with transfer.counting("") as quiet:
                    await place(quiet, host, [array], [name], label)
            raise
        for run, block in zip(runs, blocks, strict=True):
            casts, dtype = destination.casts, run.layout.dtype
            run.hold(block, dtype if casts is None else casts.dtype_of(run.name, dtype))


class PlannedBatch:
    """The pending tensors, by way of a plan. This serves any format, device and cast.

    Attributes:
        nbytes: What they take in memory: no more than `most`, unless there is only one.
    """

    def __init__(self, records: RecordStream, destination: Destination, most: int) -> None:
        self._records, self._destination = records, destination
        first = records.pending[0]
        self._tensors, self.nbytes = [first], first.layout.nbytes
        if 2 * self.nbytes > most or not _is_bare(first):
            return
        for stored in islice(records.pending, 1, _RUNS_PER_BATCH):
            end = records.cursor.position + records.cursor.available()
            if (
                self.nbytes + stored.layout.nbytes > most
                or not _is_bare(stored)
                or not self._tensors[-1].end <= stored.start <= stored.end <= end
                or not records.passes(stored, destination)
            ):
                break
            self._tensors.append(stored)
            self.nbytes += stored.layout.nbytes

    async def allocate(self) -> None:
        """A failure here has taken nothing from the source."""
        planner = Planner(self._records.transfer, self._records.source, self._destination)
        self._arrays, self._plan = await planner.add(self._tensors), planner.plan

    async def read(self) -> list[Run]:
        """Read the runs. On a device, they are complete once the transfer's copies are."""
        records = self._records
        try:
            await read_plan(records.transfer, records.cursor, self._plan)
        except EndOfDataError as end:
            raise cut_short(records.source.label, self._tensors, end.offset) from None
        layouts = map(self._destination.layout, self._tensors)
        return [_take_run(records, *pair) for pair in zip(self._arrays, layouts, strict=True)]


class StreamedBatch:
    """Npy records that the core cannot reach. One read takes a record's values and what follows.

    Attributes:
        nbytes: The most that they take in memory.
    """

    def __init__(self, framer: Framer, nbytes: int) -> None:
        self._framer, self._records, self.nbytes = framer, framer.records, nbytes

    async def allocate(self) -> None:
        layout = self._records.pending[0].layout
        self._array = host_empty(layout.stored_shape, layout.dtype)

    async def read(self) -> list[Run]:
        framer, records, cursor = self._framer, self._records, self._records.cursor
        end = cursor.position + self.nbytes
        runs = [await self._read_pending(end)]
        while cursor.position < end:
            if not cursor.buffered:  # the source says that there is more at hand
                await cursor.need(1)
            stored = records.cached_record()
            if stored is None or stored.end > end or len(runs) >= _RUNS_PER_BATCH:
                break
            if stored.end - cursor.position <= len(cursor.buffered):
                if (framed := framer.buffered(end - cursor.position)) is None:
                    break
                if framed[0][-1].end - cursor.position <= BUFFER_BYTES:
                    framed[1].run_briefly()
                else:
                    await records.source.proactor.perform(framed[1])
                runs += records.take_read(framed[0])
            elif self._take_header(stored):
                runs.append(await self._read_pending(end))
            else:
                break
        await place_runs(records, framer.destination, runs)
        return runs

    def _take_header(self, stored: StoredTensor) -> bool:
        """Go on to the next record, if it is another large one."""
        if not _is_streamed(self._framer, stored):
            return False
        try:
            self._array = host_empty(stored.layout.stored_shape, stored.layout.dtype)
        except MemoryError:  # the next batch reports that
            return False
        self._records.take_header(stored)
        return True

    async def _read_pending(self, end: int) -> Run:
        records, source, array = self._records, self._records.source, self._array
        stored = records.pending[0]
        layout, cursor = stored.layout, records.cursor
        ahead, least = min(end - stored.end, _WINDOW_BYTES), _LEAST_TOGETHER * layout.nbytes
        if source.size is None:  # offering less would keep the kernel's buffer from growing
            ahead = cursor.widest
        elif not source.local:  # a request costs far more than a copy
            least = _HEADER_BYTES
        if ahead < least:
            ahead = _HEADER_BYTES
        try:
            await cursor.read_on(byte_view(array), ahead)
        except EndOfDataError as cut:
            raise cut_short(source.label, [stored], cut.offset) from None
        records.transfer.meter.add(layout.nbytes)
        return _take_run(records, array.T if layout.fortran else array, layout)


def _is_streamed(framer: Framer, stored: StoredTensor) -> bool:
    most = framer.records.source.chunk_bytes - _HEADER_BYTES
    return SMALL_BYTES < stored.layout.nbytes <= most and framer.suits(stored.layout)


async def next_batch(
    framer: Framer, destination: Destination, most: int
) -> PlannedBatch | StreamedBatch:
    """For the next tensor, which is large and has been checked."""
    records = framer.records
    stored, cursor = records.pending[0], records.cursor
    if framer.applies and not destination.lazy and stored.start == cursor.position:
        nbytes = stored.layout.nbytes
        if framer.origin is not None:
            if 2 * nbytes <= most:
                await framer.list_ahead(most - nbytes, SMALL_BYTES)
        elif len(records.pending) == 1 and _is_streamed(framer, stored):
            at_hand = min(most, cursor.available())
            if destination.takes_as_stored or at_hand >= _LEAST_TOGETHER * nbytes:
                return StreamedBatch(framer, max(nbytes, at_hand))
    return PlannedBatch(records, destination, most)
