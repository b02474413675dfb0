"""Decodes ahead of a reader's consumer, up to a budget of bytes.

`fill` runs as a task of its own, often on another thread, and puts what it decodes in `ready`.
The consumer only ever waits for `signal`, so cancelling it loses nothing. Each attribute has one
writer at a time: the consumer touches `records` only while no task is running.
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
from .placement import Destination, await_producers
from .records import Records, is_small
from .runs import Run, place_runs
from .tensors import fill_tensors

_RUN_OVERHEAD_BYTES = 1024


def cost(run: Run) -> int:
    return run.count * max(run.stride, run.layout.nbytes) + _RUN_OVERHEAD_BYTES


class ReadAhead:
    """What a reader's two sides share.

    Attributes:
        upcoming: The tensor after those in `ready`, once its header has been read.
        eager: Whether to go past a header whose values have not arrived, or are large. The
            consumer turns this off when it may want to say where they go.
        failure: What made the source unreadable from here on.
    """

    def __init__(
        self, records: Records, destination: Destination, budget: int, signal: Signal
    ) -> None:
        self.records = records
        self.destination = destination
        self.budget = budget
        self.ready: deque[Run] = deque()
        self.signal = signal
        self.upcoming: Extent | None = None
        self.eager = False
        self.ended = False
        self.failure: BaseException | None = None
        self.produced = self.consumed = 0

    async def fill(self) -> None:
        """An error that leaves the source intact, such as a limit, does not set `failure`."""
        records, destination = self.records, self.destination
        backend = destination.backend
        while not self.ready or self.produced - self.consumed < self.budget:
            with self.guard():
                first = records.format is None
                extent = self.upcoming = await records.upcoming()
            if first:
                self._estimate()
            if extent is None:
                self.ended = True
                return
            self.signal.fire()
            records.check(extent, backend)
            small = is_small(extent)
            if small and self.eager:
                await self.buffer(extent, extent.layout.nbytes)
            if small and (runs := records.take_buffered(backend)):
                if backend is not HOST:
                    with self.guard():
                        await place_runs(records.transfer, destination, runs)
                self._publish(runs)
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
            label = self.records.source.label
            self.failure = TensorIOError(
                f"{label}: the reader is broken, because {what} was cancelled part-way"
            )
            raise

    async def buffer(self, extent: Extent, nbytes: int) -> None:
        with self.guard():
            await self.records.buffer(extent, nbytes)

    async def _read_large(self, extent: Extent) -> None:
        records = self.records
        [array] = await self.destination.allocate(records.transfer, [extent.layout])
        start = records.boundary
        with self.guard():
            targets = [self.destination.own(array)]
            await fill_tensors(records.transfer, records.cursor, [records.drop()], targets)
        self._publish(
            [Run(extent.name, 0, 1, extent.layout, array, start, records.boundary - start)]
        )

    def _publish(self, runs: list[Run]) -> None:
        backend = self.destination.backend
        for run in runs:
            run.ready = self.records.transfer.stream(backend).last if backend.staged else None
        self.upcoming = None
        self.produced += sum(map(cost, runs))
        self.ready.extend(runs)
        self.signal.fire()

    async def read_into(self, extent: Extent, out: Operand) -> None:
        """Read the upcoming tensor into the caller's array."""
        transfer = self.records.transfer
        try:
            await await_producers(transfer, [out])
            self.upcoming = None
            with self.guard(f"reading tensor {quote(extent.name)} into an array"):
                await fill_tensors(transfer, self.records.cursor, [self.records.drop()], [out])
                await transfer.drain()
        finally:
            await transfer.aclose()
