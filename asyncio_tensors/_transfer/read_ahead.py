"""Decodes ahead of a reader's consumer, up to a budget of bytes.

`fill` runs as a task of its own, often on another thread, and puts what it decodes in `ready`.
The consumer only ever waits for `signal`, so cancelling it loses nothing. Each attribute has one
writer at a time: the consumer touches `records` only while no task is running.

A peer that waits for a reply to each small record would pay for two hops between threads each
time. So while records come whole and one by one, the task is `follow`, on the consumer's loop.
"""

from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager

from .._core.errors import TensorIOError
from .._core.text import quote
from .._devices.host import HOST
from .._devices.operands import Operand
from .._formats.base import Extent
from .._runtime.futures import Signal
from .gate import Gate
from .placement import Destination, await_producers
from .records import Records, is_small
from .runs import Run, place_runs
from .tensors import fill_tensors

_RUN_OVERHEAD_BYTES = 1024


def cost(run: Run) -> int:
    return run.count * max(run.stride, run.layout.nbytes) + _RUN_OVERHEAD_BYTES


def reading_into(extent: Extent) -> str:
    return f"reading tensor {quote(extent.name)} into an array"


class ReadAhead:
    """What a reader's two sides share.

    Attributes:
        upcoming: The tensor after those in `ready`, once its header has been read.
        eager: Whether to go past a header whose values have not arrived, or are large. The
            consumer turns this off when it may want to say where they go.
        failure: What made the source unreadable from here on.
        following: The next task is to be `follow`, rather than `fill`.
    """

    def __init__(
        self, records: Records, destination: Destination, budget: int, signal: Signal, gate: Gate
    ) -> None:
        self.records = records
        self.destination = destination
        self.gate = gate
        self.budget = budget
        self.ready: deque[Run] = deque()
        self.signal = signal
        self.upcoming: Extent | None = None
        self.eager = False
        self.ended = False
        self.failure: BaseException | None = None
        self.produced = self.consumed = 0
        self.following = self._may_follow = gate.watchable and destination.backend is HOST
        records.cursor.widest, records.pacer = gate.window, gate.pacer

    def _has_room(self) -> bool:
        return not self.ready or self.produced - self.consumed < self.budget

    def _at_rest(self) -> bool:
        return not self.records.pending and not self.records.cursor.buffered

    async def follow(self) -> None:
        """Decode small records as they arrive. Anything else is left to `fill`."""
        self.following = False
        await self.gate.watch(self._take_arrived)

    def _take_arrived(self) -> bool:
        if not self._has_room():
            return False
        records = self.records
        try:
            more = records.cursor.refill(self.gate.receive_now)
            if not records.cursor.buffered:
                self.ended = True
            elif runs := records.take_arrived(HOST):
                self._publish(runs)
                return not more and self._at_rest()
        except BlockingIOError:
            return True
        except Exception as error:
            self.failure = error
        return False

    async def _next_extent(self) -> Extent | None:
        records = self.records
        if not records.pending:
            await records.finish_record()
            if not await self.gate.next_record(records.cursor):
                return None
        return await records.upcoming()

    async def fill(self) -> None:
        """An error that leaves the source intact, such as a limit, does not set `failure`."""
        records, destination = self.records, self.destination
        backend = destination.backend
        while self._has_room():
            with self.guard():
                first = records.format is None
                extent = self.upcoming = await self._next_extent()
            if first:
                self._estimate()
            if extent is None:
                self.ended = True
                return
            self.signal.fire()
            records.check(extent, backend)
            small = is_small(extent)
            came_whole = records.recalled and extent.layout.nbytes <= len(records.cursor.buffered)
            if small and self.eager:
                await self.buffer(extent, extent.layout.nbytes)
            if small and (runs := records.take_buffered(backend)):
                if backend is not HOST:
                    with self.guard():
                        await place_runs(records.transfer, destination, runs)
                self._publish(runs)
                if self._may_follow and came_whole and self._at_rest():
                    self.following = True
                    return
            elif not self.eager:
                return
            elif not small:
                await self._read_large(extent)

    def _estimate(self) -> None:
        records = self.records
        header = records.header
        if records.format and (not records.format.repeats or header.end == records.source.size):
            records.transfer.meter.expect(sum(extent.layout.nbytes for extent in header.stored))

    @contextmanager
    def guard(self, what: str = "its read-ahead") -> Iterator[None]:
        """Around steps after whose failure the position in the source is unknown."""
        try:
            yield
        except Exception as error:
            self.failure = error
            raise
        except BaseException:
            self.interrupted(what)
            raise

    def interrupted(self, what: str) -> None:
        label = self.records.source.label
        self.failure = TensorIOError(
            f"{label}: the reader is broken, because {what} was cancelled part-way"
        )

    async def buffer(self, extent: Extent, nbytes: int) -> None:
        with self.guard():
            await self.records.buffer(extent, nbytes)

    async def _read_large(self, extent: Extent) -> None:
        records = self.records
        if self.gate.earnest:
            await self.buffer(extent, self.gate.earnest)
        start = records.boundary
        async with self.gate.admit(extent.layout.nbytes, self.produced + 1):
            on_host = self.destination.backend is HOST
            if not on_host or (array := self.gate.host_array(extent.layout)) is None:
                [array] = await self.destination.allocate(records.transfer, [extent.layout])
            with self.guard():
                targets = [self.destination.own(array)]
                await fill_tensors(records.transfer, records.cursor, [records.drop()], targets)
        self._publish(
            [Run(extent.name, 0, 1, extent.layout, array, start, records.boundary - start)]
        )

    def _publish(self, runs: list[Run]) -> None:
        backend = self.destination.backend
        tensors = nbytes = produced = 0
        for run in runs:
            run.ready = self.records.transfer.stream(backend).last if backend.staged else None
            tensors += run.count
            nbytes += run.count * run.layout.nbytes
            produced += cost(run)
        self.gate.count(tensors, nbytes)
        self.upcoming = None
        self.produced += produced
        self.ready.extend(runs)
        self.signal.fire()

    async def read_into(self, extent: Extent, out: Operand) -> None:
        """Read the upcoming tensor into the caller's array."""
        transfer = self.records.transfer
        try:
            await await_producers(transfer, [out])
            self.upcoming = None
            with self.guard(reading_into(extent)):
                await fill_tensors(transfer, self.records.cursor, [self.records.drop()], [out])
                await transfer.drain()
            self.gate.count(1, extent.layout.nbytes)
        finally:
            await transfer.aclose()
