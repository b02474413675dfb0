"""One epoch's batches, which are prefetched on the pool and delivered in order."""

import operator
import threading
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import AsyncExitStack, suppress
from dataclasses import dataclass
from functools import partial
from time import perf_counter
from typing import Any, Self

import numpy as np

from .._api import BlockingHandle, DeviceChoice, Handle, Operation
from .._core import (
    SLICE_SECONDS,
    Array,
    Casts,
    DeviceError,
    HostArray,
    TensorSpec,
    gil_is_contended,
    is_text,
    listing,
    quote,
    this_thread,
)
from .._devices import Operand, operand
from .._engine import ON_HOST, Overlaps, await_producers, copy_values, mismatch, place_columns
from .._runtime import (
    Cancelled,
    FifoLock,
    Future,
    Place,
    Prefetcher,
    block_on,
    pace,
    wait_detached,
    wait_or_cancel,
)
from .access import FileAccess
from .checksums import Coverage
from .gather import Batch, Gatherer
from .passes import Pass, Passes
from .table import Column
from .transforms import Transforms

_READ_BYTES = 5 << 20
"""A read takes much longer than handing it to a worker, and a few still fit the CPU's cache."""
_READ_BATCHES = 64
_READ_ROWS = 1 << 15
_READ_ARRAYS = 256
"""The caller's thread makes no more than this many arrays for one read."""
_LEAST_READS = 4


@dataclass(frozen=True, slots=True)
class EpochSettings:
    """The checked arguments of `Dataset.batches`. Each pass needs a `new_operation`."""

    coverage: Coverage
    passes: Passes
    access: FileAccess
    choice: DeviceChoice
    new_operation: Callable[[], Operation]
    mmap: bool
    cache_bytes: int
    read_ahead: int
    casts: Casts | None
    transforms: Transforms


class _Resumable(ABC):
    _passes: Passes

    @abstractmethod
    def _place_in_pass(self) -> tuple[Pass, int]:
        """The pass, and the number of the next batch that its consumer gets."""

    @property
    def position(self) -> int:
        """How many of the epoch's rows all ranks have been given. To resume, use `state_dict`.

        Raises:
            ValueError: The pass is shuffled or has a `random_transform`, and its epoch is neither 0
                nor one that was passed.
        """
        return self._passes.position(*self._place_in_pass())

    def state_dict(self) -> dict[str, int]:
        """Plain values to pass as `resume`, which goes on after the last batch that was given.

        They are the same on all ranks. After an epoch's last batch, they begin the next epoch. The
        keys are `shuffle`, `seed`, `epoch`, `position` and the dataset's `length`. Where loops over
        one `iter_batches` object overlap, the pass that last gave a batch counts.
        """
        return self._passes.state(*self._place_in_pass())


class Batches(Handle, _Resumable):
    """An async iterator over one epoch of a dataset. Concurrent calls are serialized.

    A cancelled step loses nothing: the next goes on with that batch. After an error, every step
    raises it again; resume from `state_dict`.
    """

    _kind = "batch reader"

    def __init__(self, _settings: EpochSettings) -> None:
        super().__init__(_settings.new_operation())
        self._settings = _settings
        self._columns, self._passes = _settings.coverage.columns, _settings.passes
        self._choice = _settings.choice
        self._row_bytes = sum(column.row_bytes for column in self._columns)
        self._plan()
        self._gets: set[Future[Any]] = set()
        self._ready: deque[Batch] = deque()
        self._mutex = FifoLock()
        self._stride, self._counted, self._start_until = 1, 0, 0.0

    def _plan(self) -> None:
        """Until it is opened, other passes may change which epoch this one is."""
        self._pass = self._passes.upcoming()
        self._schedule = self._pass.schedule
        self._next = self._given = self._pass.numbers.start

    def _place_in_pass(self, unclaimed: int = 0) -> tuple[Pass, int]:
        if self._scheduler is None:
            one = self._passes.upcoming()
            return one, one.numbers.start
        return self._pass, self._given - unclaimed

    def __len__(self) -> int:
        """How many batches the epoch has, with those before `start_batch`."""
        return self._pass.numbers.stop

    def _spec(self, column: Column) -> TensorSpec:
        """The spec of one row of its results, after any cast."""
        casts = self._settings.casts
        return column.spec if casts is None else casts.spec_of(column.spec)

    async def _open(self) -> None:
        operation, settings = self._operation, self._settings
        operation.pool.check_open()
        if self._passes.in_a_worker:
            await wait_detached(operation.proactor.waiters.submit(self._passes.follow_workers))
        self._plan()
        self._destination = await self._choice.open(operation, settings.casts)
        for column in () if settings.transforms else self._columns:
            try:
                if not is_text(column.spec.dtype):
                    self._destination.backend.device_dtype(self._spec(column).dtype)
            except DeviceError as error:
                raise DeviceError(f"column {quote(column.spec.name)}: {error}") from None
        size, budget = self._schedule.size, settings.read_ahead
        nbytes = max(1, min(size, self._schedule.rows) * self._row_bytes)
        room = min(_READ_BYTES, budget // _LEAST_READS) // nbytes
        most = 1 if settings.transforms else _READ_BATCHES  # so that several run at once
        self._widest = max(
            1, min(room, most, _READ_ROWS // size, _READ_ARRAYS // len(self._columns))
        )
        self._most_reads = max(1, budget // (self._widest * nbytes))
        self._usual_reads = min(self._most_reads, max(_LEAST_READS, 2 * operation.proactor.cores))
        self._reads = Prefetcher(self._start_next, self._usual_reads)
        make = operation.proactor.waiters.submit(
            Gatherer,
            settings.coverage,
            self._pass,
            self._passes.seed if self._passes.shuffle else None,
            settings.access,
            operation.pool,
            operation.proactor,
            settings.mmap,
            settings.cache_bytes,
        )
        self._gatherer = await wait_detached(make)
        operation.meter.total = self._schedule.count(self._pass.numbers) * self._row_bytes
        try:
            await self._gatherer.open()
            self._passes.begin(self._pass)
        except BaseException:
            await self._gatherer.aclose([])
            raise

    async def _close(self, error: BaseException | None) -> None:
        async with AsyncExitStack() as steps:  # each is taken even if one before it is interrupted
            steps.push_async_callback(self._operation.finish_report, complete=error is None)
            steps.callback(self._passes.end, self._counted)
            steps.callback(self._ready.clear)
            steps.callback(self._reads.running.clear)
            await self._gatherer.aclose([*self._reads.running, *self._gets])

    async def _read(self, numbers: range, outs: Mapping[Column, Operand] | None) -> list[Batch]:
        """Read, transform and upload these batches. `outs` is None except for `get`."""
        overlaps = Overlaps(outs or {}, lambda column: f"out[{quote(column.spec.name)}]")
        await overlaps.find()
        operation, targets = self._operation, {**(outs or {}), **overlaps.private}
        direct = {column: _rows_of(column, out) for column, out in targets.items()}
        given = {column: rows for column, rows in direct.items() if rows is not None}
        label = self._gatherer.label
        # Progress counts rows, and not what is decoded around them.
        async with operation.transfer().counting("bytes_decoded") as transfer:
            await await_producers(transfer, list(targets.values()))
            batches = await self._gatherer.read(transfer, numbers, None if outs is None else given)
            for column, out in targets.items():
                values = batches[0].pop(column.spec.name)
                if column not in given:
                    own = ON_HOST.own(values)
                    await copy_values(transfer, out, own, label=label, name=column.spec.name)
            if overlaps.private:
                await overlaps.deliver(transfer)
            if transforms := self._settings.transforms:
                job = operation.proactor.waiters.submit(
                    transforms.apply,
                    batches.pop(),
                    self._passes.seed or 0,
                    self._pass.epoch,
                    self._schedule.batch(numbers.start).start,
                    not self._destination.takes_as_stored,
                )
                batches, label = [await wait_or_cancel(job)], f"the transform's result for {label}"
                if (casts := self._settings.casts) is not None:
                    casts.check_names(batches[0], "the transform's result")
            return await place_columns(transfer, self._destination, batches, label)

    def _start(self, numbers: range, outs: Mapping[Column, Operand] | None) -> Future[list[Batch]]:
        as_read = self._destination.takes_as_stored and not self._settings.transforms
        one_job = self._gatherer.one_job
        if outs is None and one_job and as_read and len(self._columns) <= _READ_ARRAYS:
            self._operation.pool.check_open()
            with suppress(MemoryError):  # a lane tries again, and its error comes in its turn
                return self._gatherer.submit(numbers)
        place = Place.LANE if self._gatherer.simple else Place.POOL_LOOP
        return self._operation.start(place, partial(self._read, numbers, outs), background=True)

    def _start_next(self) -> Future[list[Batch]] | None:
        """The first reads are short, so that the first batches come soon."""
        if not (numbers := range(self._next, min(self._next + self._stride, len(self)))):
            return None
        if len(self._reads.running) >= _LEAST_READS and perf_counter() > self._start_until:
            return None  # the caller's loop is due a turn
        if len(numbers) > 1 and len(self._schedule.batch(numbers[-2])) < self._schedule.size:
            numbers = numbers[:-1]
        read = self._start(numbers, None)
        self._next, self._stride = numbers.stop, min(2 * self._stride, self._widest)
        return read

    async def _refill(self) -> None:
        self._start_until = perf_counter() + SLICE_SECONDS
        try:
            batches = await anext(self._reads)
        except Cancelled:
            self._check_usable()
            raise
        self._check_usable()
        self._ready.extend(batches)
        batches.clear()
        # A consumer that has to wait for its loop or for the GIL comes back seldom, and finds the
        # lanes idle. More must then be ready each time.
        running, transforms = self._reads.running, self._settings.transforms
        idle = len(running) > 1 and all(each.done for each in running) and not transforms
        if idle or gil_is_contended():
            self._reads.depth = min(self._most_reads, 4 * self._usual_reads)

    def _take_done(self) -> None:
        """Make more batches ready, but leave half of the reads to cover those that start next."""
        running = self._reads.running
        while 2 * len(running) > self._reads.depth and running[0].done and not running[0].error:
            self._ready.extend(batches := running.popleft().result())
            batches.clear()

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Batch:
        self._check_usable()
        if not self._ready or self._mutex.line or perf_counter() > this_thread.checkpoint_at:
            async with self._mutex:
                await pace()
                self._check_usable()
                if not self._ready:
                    await self._refill()
                return self._hand_out()
        return self._hand_out()

    async def _offer(self, offers: deque[Batch]) -> None:
        """Queue batches for a blocking caller, who claims each with one atomic `popleft`."""
        self._check_usable()
        async with self._mutex:
            self._check_usable()
            if not offers:
                if not self._ready:
                    await self._refill()
                offers.append(self._hand_out())
                if self._reads.depth > self._usual_reads and self._counted > 1:
                    self._take_done()
                while len(self._ready) > 1 and self._operation.reporter is None:
                    offers.append(self._ready.popleft())
                    self._given += 1

    def _hand_out(self) -> Batch:
        if self._operation.reporter is not None:
            self._operation.meter.done += len(self._schedule.batch(self._given)) * self._row_bytes
            self._operation.report()
        batch = self._ready.popleft()
        self._given += 1
        if (given := self._given - self._pass.numbers.start) <= 2:
            self._counted = given
            self._passes.count(self._pass, given)
        if self._settings.read_ahead and not self._ready:
            with suppress(RuntimeError):  # a closed pool is reported when its work is needed
                self._start_until = perf_counter() + SLICE_SECONDS
                self._reads.fill()
        return batch

    def _targets(self, out: Mapping[str, Array], rows: int, cast: bool) -> dict[Column, Operand]:
        if not isinstance(out, Mapping):
            raise TypeError(f"out must map names to arrays, not be a {type(out).__name__}")
        if self._settings.transforms:
            raise ValueError("a transform makes its own arrays, so its batches cannot fill an out")
        columns = {column.spec.name: column for column in self._columns}
        targets = {}
        for name, array in out.items():
            if name not in columns:
                raise KeyError(f"there is no column {quote(name)}; there are {listing(columns)}")
            if columns[name].values is not None:
                raise ValueError(f"column {quote(name)} varies in length, and cannot fill an out")
            spec = columns[name].spec if cast else self._spec(columns[name])
            role = f"out[{quote(name)}]"
            target = operand(array, role, writable=True, cast=cast)
            if rows < self._schedule.size and target.shape[:1] == (self._schedule.size,):
                target = operand(array[:rows], role, writable=True, cast=cast)
            if fault := mismatch(target, name, spec.dtype, (rows, *spec.shape)):
                raise ValueError(fault)
            targets[columns[name]] = target
        return targets

    async def get(
        self, k: int, out: Mapping[str, Array] | None = None, *, cast: bool = False
    ) -> Batch:
        """Batch `k` of the epoch. This does not move the iteration.

        Once a cancelled call has returned, nothing touches `out`.

        Args:
            out: Arrays to fill and return, by column; other columns get new arrays. A short last
                batch may be given arrays of the full size, and returns their first rows. It cannot
                be used with a transform.
            cast: Let them have other dtypes, to which the values are cast.
        """
        self._check_usable()
        if not -len(self) <= operator.index(k) < len(self):
            raise IndexError(f"there is no batch {k:,} among {len(self):,}")
        numbers = range(len(self))[k:][:1]
        outs = {} if out is None else self._targets(out, self._schedule.count(numbers), cast)
        proactor = self._operation.proactor
        try:
            await self._operation.locate(
                outs.values(), self._destination if self._choice.given else None
            )
        finally:
            self._operation.proactor = proactor  # the open files belong to its loop
        self._check_usable()
        task = self._start(numbers, outs)
        self._gets.add(task)
        try:
            [batch] = await wait_or_cancel(task)
        except Cancelled:
            self._check_usable()
            raise
        finally:
            self._gets.discard(task)
        if not outs:
            return batch
        return {
            column.spec.name: outs[column].array if column in outs else batch[column.spec.name]
            for column in self._columns
        }


def _rows_of(column: Column, out: Operand) -> HostArray | None:
    """The memory of `out`, if rows can be read straight into it."""
    assert out.backend is not None
    span = out.span.merged()
    if out.backend.staged or not span.flat or not span.nbytes or out.dtype != column.spec.dtype:
        return None
    return np.frombuffer(span.view(), np.uint8).reshape(-1, column.width)


class BlockingBatches(BlockingHandle[Batches], _Resumable):
    """The blocking form of `Batches`. `with` makes one pass; without it, each `for` loop does."""

    def __init__(self, _handle: Batches) -> None:
        super().__init__(_handle)
        self._passes = _handle._passes
        self._offers: deque[Batch] = deque()
        self._in_loops = False  # whether `for` opens its passes, and `_handle` gave the last batch
        self._loop: tuple[int, int] | None = None  # the last `iter`: its thread, and first batch
        self._exhausted = False

    def _place_in_pass(self) -> tuple[Pass, int]:
        return self._handle._place_in_pass(len(self._offers))

    def __len__(self) -> int:
        """How many batches the epoch has, with those before `start_batch`."""
        if self._in_loops and self._handle._closed is not None:
            return self._passes.upcoming().numbers.stop
        return len(self._handle)

    async def _close(self, error: BaseException | None) -> None:
        try:
            await super()._close(error)
        finally:
            self._handle._given -= len(self._offers)
            self._offers.clear()

    def __iter__(self) -> Iterator[Batch]:
        handle = self._handle
        if self._in_loops or (handle._scheduler is None and handle._closed is None):
            return self._new_pass()
        one, step = self._place_in_pass()
        thread = threading.get_ident()
        # A loop that took the whole pass and begins again wants another epoch, and would get none.
        again = self._exhausted and one.numbers and self._loop == (thread, one.numbers.start)
        if again or handle._closed is not None:
            raise ValueError(
                "this pass is over; call iter_batches for each epoch, or loop over one without "
                "`with`"
            )
        self._loop = thread, step
        return self

    def _new_pass(self) -> Iterator[Batch]:
        one = BlockingBatches(Batches(self._handle._settings) if self._in_loops else self._handle)
        outer, given = (self._handle, self._offers), 0
        self._handle, self._offers, self._in_loops = one._handle, one._offers, True
        try:
            with one:
                while (batch := next(one, None)) is not None:
                    self._handle, self._offers, given = one._handle, one._offers, given + 1
                    yield batch
        finally:
            if given <= 1 and self._handle is one._handle and outer[0]._closed is None:
                self._handle, self._offers = outer  # it was a look, from inside another loop

    def __next__(self) -> Batch:
        while True:
            try:
                return self._offers.popleft()
            except IndexError:
                pass
            try:
                self._call(self._handle._offer, self._offers)
            except StopAsyncIteration:
                self._exhausted = True
                raise StopIteration from None

    def get(self, k: int, out: Mapping[str, Array] | None = None, *, cast: bool = False) -> Batch:
        """Batch `k` of the epoch. This does not move the iteration."""
        return block_on(partial(self._handle.get, k, out, cast=cast))
