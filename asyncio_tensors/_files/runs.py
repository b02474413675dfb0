"""Runs: tensors of one dtype and shape that follow one another, and are read together.

Small ones are copied out of the cursor's buffer in one NumPy operation. Larger ones are read in one
system call, on the guess that their header repeats; the headers are compared afterwards.
"""

import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from itertools import islice
from time import perf_counter

import numpy as np

from .._core import (
    MAX_RANK,
    SLICE_SECONDS,
    Array,
    CastError,
    DeviceError,
    DType,
    FormatError,
    HostArray,
    Layout,
    LimitError,
    StoredTensor,
    byte_view,
    gil_is_contended,
    view_of,
)
from .._engine import (
    ON_HOST,
    SMALL_BYTES,
    Cursor,
    Destination,
    EndOfDataError,
    Move,
    Plan,
    Planner,
    cut_short,
    place,
    read_plan,
)
from .._native import Cast
from .._runtime import SHARED_BYTES, Future, host_empty, together, wait_detached
from .records import RecordStream, count_headers

_RUNS_PER_BATCH = 128
_STEP_BYTES = 4 << 20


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

    def hold(self, block: Array, dtype: DType) -> None:
        """Take these values, which were cast to `dtype` if that is another."""
        self.block, layout = block, self.layout
        self.layout = Layout.of(dtype, layout.shape, layout.fortran)

    @property
    def is_message(self) -> bool:
        """Its `block` is then a `Message`, and its `layout` only tells that one's size."""
        return isinstance(self.block, dict)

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
    return stored.plain and stored.blob.checksum is None and stored.dense


def _passes(records: RecordStream, stored: StoredTensor, destination: Destination) -> bool:
    try:
        records.check(stored, destination)
    except (FormatError, LimitError, DeviceError, TypeError):
        return False  # it is raised when this tensor's turn comes
    return records.wants(stored)


def _take_run(records: RecordStream, count: int, block: Array, layout: Layout) -> Run:
    number, start, stride = records.count, records.boundary, records.stride
    return Run(records.take(count).name, number, count, layout, block, start, stride)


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


def take_buffered(records: RecordStream, destination: Destination) -> list[Run]:
    """Decode onto the host the small tensors that lie whole in the buffer."""
    cursor, passed, moved = records.cursor, None, 0
    runs: list[Run] = []
    deadline = perf_counter() + SLICE_SECONDS
    while records.pending and len(runs) < _RUNS_PER_BATCH:
        stored = records.pending[0]
        layout, at_hand = stored.layout, len(cursor.buffered)
        if stored.start != cursor.position or not is_small(stored) or layout.nbytes > at_hand:
            break
        like_last = layout is passed and not (stored.error or stored.packed or records.singly)
        if not (like_last or _passes(records, stored, destination)):
            break
        count, stride, passed = records.count_buffered(), records.stride, layout
        runs.append(
            _take_run(records, count, _decode(cursor.buffered, layout, count, stride), layout)
        )
        cursor.consume(layout.nbytes + (count - 1) * stride)
        moved += count * layout.nbytes
        if records.repeats and cursor.buffered and perf_counter() < deadline:
            records.take_cached_header(whole=True)
    records.transfer.meter.add(moved)
    return runs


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


class _Guess:
    """Records that are expected to repeat the current header, from the `skip`th after the next.

    Attributes:
        nbytes: Of their values.
    """

    def __init__(self, records: RecordStream, skip: int, count: int) -> None:
        self._records = records
        self._first, self._stride, self._header = records.pending[0], records.stride, records.header
        self._number, self._start = records.count + skip, records.boundary + skip * self._stride
        self._known = 0 if skip else 1  # the header that has been read already
        self.count, self.nbytes = count, count * self._first.layout.nbytes

    async def allocate(self, destination: Destination) -> None:
        layout, size, stride = self._first.layout, len(self._header), self._stride
        result = self._result = destination.layout(self._first)
        rows, shape = max(1, SHARED_BYTES // result.nbytes), layout.stored_shape
        layouts = [
            Layout.of(result.dtype, (min(rows, self.count - row), *shape))
            for row in range(0, self.count, rows)
        ]
        self._blocks = await destination.allocate(self._records.transfer, layouts)
        self._headers = view_of(bytearray(self._header * self.count))
        self._ranges: list[tuple[int, memoryview]] = []
        self._uploads: list[Move] = []
        number, row_layout = 0, Layout(layout.dtype, shape, layout.nbytes)
        for block in self._blocks:
            view = None if destination.backend.staged or result is not layout else byte_view(block)
            for row in range(len(block)):
                offset = self._start + number * stride
                if number >= self._known:
                    self._ranges.append((offset, self._headers[number * size :][:size]))
                if view is None:
                    self._uploads.append(
                        destination.move(offset + size, block[row, ...], row_layout)
                    )
                else:
                    self._ranges.append(
                        (offset + size, view[row * layout.nbytes :][: layout.nbytes])
                    )
                number += 1

    async def read(self, cursor: Cursor) -> list[Run]:
        """Read the records.

        Those before the first whose header differs. A stream is given the rest back.
        """
        transfer, header, layout = self._records.transfer, self._header, self._result
        if self._uploads:
            plan, headers = Plan(), (Move(at, len(view), view) for at, view in self._ranges)
            plan.add(*sorted([*headers, *self._uploads], key=lambda move: move.offset))
            await read_plan(transfer, cursor, plan, counted=False)
        else:
            await cursor.read_ranges(self._ranges)
        count = self.count
        if self._headers.obj != header * count:
            count = count_headers(header, self._headers, count, len(header))
            if cursor.source.size is None:
                cursor.unread([view for _, view in self._ranges[2 * count - self._known :]])
        runs, number, start = [], self._number, self._start
        for block in self._blocks:
            if (rows := min(len(block), self._number + count - number)) == 1:
                block = block[0, ...].T if layout.fortran else block[0, ...]
            else:
                block = block[:rows]  # the rest is no tensor's, and must not be cast
            if rows:
                runs.append(Run(f"arr_{number}", number, rows, layout, block, start, self._stride))
            number, start = number + rows, start + rows * self._stride
        return runs


def _alike_at_hand(records: RecordStream) -> int:
    """How many records like the next could be read without waiting, if more are likely."""
    first, cursor = records.pending[0], records.cursor
    if not (records.streak and records.header) or len(first.layout.shape) == MAX_RANK:
        return 0
    return 1 + (cursor.position + cursor.available() - first.end) // records.stride


def _may_refuse(records: RecordStream, destination: Destination) -> bool:
    """Whether the next record's cast checks its values, and so must not be made on a guess."""
    first = records.pending[0]
    into, out_of = destination.layout(first).dtype, first.layout.dtype
    return into != out_of and Cast(into, out_of, records.transfer.overflow).checks


class RunBatch:
    """The next tensor, which has been checked, and those that can be read with it without waiting.

    Attributes:
        nbytes: What they take in memory: no more than `most`, unless there is only one.
    """

    def __init__(self, records: RecordStream, destination: Destination, most: int) -> None:
        self._records = records
        self._destination = destination
        first = records.pending[0]
        self._tensors, self._guess, self.nbytes = [first], None, first.layout.nbytes
        if 2 * self.nbytes > most or not _is_bare(first):
            return
        if (count := min(_alike_at_hand(records), most // self.nbytes, records.streak)) > 1:
            self._guess = _Guess(records, 0, count)
            self.nbytes = self._guess.nbytes
        for stored in islice(records.pending, 1, _RUNS_PER_BATCH):
            end = records.cursor.position + records.cursor.available()
            if (
                self.nbytes + stored.layout.nbytes > most
                or not _is_bare(stored)
                or not self._tensors[-1].end <= stored.start <= stored.end <= end
                or not _passes(records, stored, destination)
            ):
                break
            self._tensors.append(stored)
            self.nbytes += stored.layout.nbytes

    async def allocate(self) -> None:
        """A failure here has taken nothing from the source."""
        records, destination = self._records, self._destination
        if self._guess is None:
            planner = Planner(records.transfer, records.source, destination)
            self._arrays, self._plan = await planner.add(self._tensors), planner.plan
        else:  # after a wrong guess, a stream needs its bytes back
            indirect = destination.backend.staged or destination.casts is not None
            stream = records.source.size is None
            self._via_host = (stream and indirect) or _may_refuse(records, destination)
            await self._guess.allocate(ON_HOST if self._via_host else destination)

    async def read(self) -> list[Run]:
        """Read the runs. On a device, they are complete once the transfer's copies are."""
        records = self._records
        try:
            if self._guess is None:
                await read_plan(records.transfer, records.cursor, self._plan)
                layouts = map(self._destination.layout, self._tensors)
                return [
                    _take_run(records, 1, *pair) for pair in zip(self._arrays, layouts, strict=True)
                ]
            runs = await self._guess.read(records.cursor)
        except EndOfDataError as end:
            raise cut_short(records.source.label, self._tensors, end.offset) from None
        count = sum(run.count for run in runs)
        records.transfer.meter.add(count * records.take(count).layout.nbytes)
        if self._via_host:
            await place_runs(records, self._destination, runs)
        return runs


class AlikeReader:
    """Reads on through like records of a local source, on several lanes, until one differs.

    Each lane reads the next guess for which there is `room`, and the runs go to `publish` in order.
    """

    def __init__(
        self,
        records: RecordStream,
        destination: Destination,
        room: Callable[[], int],
        publish: Callable[[list[Run]], None],
    ) -> None:
        self._records = records
        self._destination = destination
        self._room = room
        self._publish = publish
        self._each = records.pending[0].layout.nbytes
        self._left = _alike_at_hand(records) if records.source.local else 0
        self._lock = threading.Lock()
        self._claimed = self._done = 0
        self._guesses: dict[_Guess, list[Run] | None] = {}  # in order, with what they have given
        self._advanced: Future[None] = Future()

    async def run(self, budget: int) -> bool:
        """Whether it took any. It takes none that are larger than half of `budget`."""
        records = self._records
        lanes = min(records.source.lanes, budget // max(self._each, SHARED_BYTES))
        if self._left < 2 or 2 * self._each > budget or _may_refuse(records, self._destination):
            return False
        self._share = budget // max(2, lanes)
        try:
            await together([partial(self._lane, n) for n in range(max(1, lanes))], helpers=True)
        finally:
            self._guesses.clear()
            if self._done:
                records.take(self._done)
        return self._done > 0

    def _claim(self) -> _Guess | Future[None] | None:
        with self._lock:
            room = self._room() - (self._claimed - self._done) * self._each
            # A paused caller waits for a lane only if its steps are short.
            step = SHARED_BYTES if gil_is_contended() else min(self._share, _STEP_BYTES)
            # A wrong guess then wastes no more than has been right so far.
            count = min(
                max(1, min(step, room) // self._each), self._left, self._records.streak + self._done
            )
            if not self._left or room <= 0:
                if not self._guesses:  # all lanes end together, and start again together
                    self._left = 0
                return self._advanced if self._left else None
            guess = _Guess(self._records, self._claimed, count)
            self._guesses[guess] = None
            self._claimed, self._left = self._claimed + count, self._left - count
            return guess

    def _finish(self, guess: _Guess, runs: list[Run]) -> None:
        with self._lock:
            if guess in self._guesses:
                self._guesses[guess] = runs
            for first, ready in list(self._guesses.items()):
                if ready is None:
                    break
                del self._guesses[first]
                self._done += (count := sum([run.count for run in ready]))
                self._records.transfer.meter.add(count * self._each)
                self._publish(ready)
                if count < first.count:
                    self._left = 0
                    self._guesses.clear()
                    break
            advanced, self._advanced = self._advanced, Future()
        advanced.finish(None)

    async def _lane(self, number: int) -> None:
        cursor = self._records.cursor.fork(number)
        while (claim := self._claim()) is not None:
            if isinstance(claim, Future):
                await wait_detached(claim)
                continue
            runs: list[Run] = []
            try:
                with suppress(MemoryError, DeviceError):  # that is for the general path to report
                    await claim.allocate(self._destination)
                    runs = await claim.read(cursor)
            finally:
                self._finish(claim, runs)
            del claim, runs
