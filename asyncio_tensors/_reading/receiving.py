"""Reads ahead through the npy records of a socket or a pipe, on the core's lanes.

It takes a stream over while records come back to back, and the consumer's loop drives it, as with
a `FilePrefetch`. At anything unusual, or a pause, it gives the cursor back every byte that is in
no run. Timeouts, limits and errors are so all left to the general path.
"""

from collections.abc import Callable, Iterator
from itertools import chain
from time import perf_counter
from typing import Any

from .._core import SLICE_SECONDS, view_of
from .._io import StreamSource
from .._native import WINDOW_BYTES, Inlet, Receive, Received
from .._runtime import CACHE_BYTES, Future, cancel_and_wait, current_scheduler, scratch
from .flow import FlowControl
from .frames import Framer
from .prefetch import Prefetch
from .runs import Run

_LEAST_PROOF_BYTES, _MOST_PROOF_BYTES = 64 << 10, 64 << 20
_MOST_PATIENCE_SECONDS, _MOST_JOB_BYTES = 0.01, 32 << 20


class StreamPrefetch(Prefetch):
    """`watch` is given the future of each job that it starts, and `mark` the cost of all runs yet.

    The reader has `own` bytes for runs. Its `budget` may grow, and any more are lent by the flow.
    """

    _framer: Framer
    _inlet: Inlet

    def __init__(
        self,
        source: StreamSource,
        flow: FlowControl,
        watch: Callable[[Future[Any]], None],
        mark: Callable[[], int],
        own: int,
        budget: Callable[[], int],
    ) -> None:
        self._own, self._reader_budget = own, budget
        self._source, self._flow, self._watch, self._mark = source, flow, watch, mark
        self._job: Receive | None = None
        self._running: list[Future[None]] = []
        self._received: Iterator[Received] | None = None
        self._budget = self._needed = self._began = self._most = 0
        self._patience = 0.0
        self._proof = _LEAST_PROOF_BYTES  # it grows while taking over does not pay

    def begin_between(self, framer: Framer, since: int) -> bool:
        budget = self._reader_budget()
        records, cursor, fd = framer.records, framer.records.cursor, self._source.fd
        if fd is None or not framer.applies or budget < 2 * WINDOW_BYTES or cursor.has_returned:
            return False
        if cursor.position != records.boundary or cursor.position - since < self._proof:
            return False
        stored = records.cached_record()
        if stored is None or stored.layout.nbytes >= budget or not framer.suits(stored.layout):
            return False
        held = cursor.hand_over()
        self._inlet = Inlet(fd, held, scratch(max(len(held), WINDOW_BYTES)), CACHE_BYTES)
        self._framer, self._began, self.active = framer, cursor.position, True
        self._needed = self._budget = 0
        return True

    @property
    def busy(self) -> bool:
        return self._job is not None

    def due(self, freed: int) -> bool:
        return freed >= self._budget // 4 or bool(self._job and self._job.over_for)

    def turn(self, room: int, *, onward: bool = True) -> list[Run]:
        most = self._budget = min(self._reader_budget(), _MOST_JOB_BYTES)
        runs = self._take_complete(self._job) if self._job else []
        room = min(room - sum([run.cost for run in runs]), most)
        if self._job is not None:
            self._job.allow(min(room, self._most))
        elif self.active and (not onward or self._needed > most):
            self._end()
        elif self.active and room >= max(self._needed, most // 4):
            self._submit(room)
        return runs

    async def wait(self) -> None:
        if self._job is not None and not self._job.over_for:
            await current_scheduler().wait(self._running[-1])

    async def aclose(self) -> None:
        try:
            await cancel_and_wait(self._running)
        finally:
            if self._job is not None:
                self._flow.repay(None)
            self._job = self._received = None
            self.active = False
            vars(self).pop("_inlet", None)

    def _submit(self, room: int) -> None:
        job, self._most = Receive(self._inlet, room, self._patience), self._budget
        if not self._flow.lend(max(0, self._most - self._own)):  # its room may yet grow so far
            self._end()
            return
        self._job, self._running = job, [each for each in self._running if not each.done]
        self._running.append(future := self._source.proactor.submit_here(job))
        self._watch(future)

    def _take_complete(self, job: Receive) -> list[Run]:
        if self._received is None:
            if not (lag := job.over_for):
                if (error := self._running[-1].error) is not None:  # it never began
                    raise error
                return []
            self._patience = min(max(lag, 0.75 * self._patience), _MOST_PATIENCE_SECONDS)
            self._received = job.runs()
        runs, refused = self._validate(self._received)
        if cost := sum([run.cost for run in runs]):
            self._flow.keep(self._mark() + cost, cost)
        if self.unfinished:
            return runs
        left, self._job, self._received = self._received, None, None
        self._flow.repay(None)
        self._needed = job.needed
        self.was_full |= job.needed > 0
        if refused is not None or not job.flowing:
            self._end(_as_sent(chain([refused] if refused else [], left)), job.failure)
        return runs

    def _validate(self, received: Iterator[Received]) -> tuple[list[Run], Received | None]:
        """Make runs for a millisecond, or up to one that is unusual or unfinished."""
        framer, records, deadline = (
            self._framer,
            self._framer.records,
            perf_counter() + SLICE_SECONDS,
        )
        runs: list[Run] = []
        index, start, refused = records.count, records.boundary, None
        self.unfinished = False
        for each in received:
            number, header, nbytes, block, offset = each
            if not number or (layout := framer.layout(header, nbytes)) is None:
                refused = each
                break
            stride = len(header) + nbytes
            runs.append(run := Run(f"arr_{index}", index, number, layout, None, start, stride))
            run.lie_in(block, offset)
            index, start = index + number, start + number * stride
            if perf_counter() > deadline:
                self.unfinished = True
                break
        return records.take_read(runs) if runs else runs, refused

    def _end(
        self, left: Iterator[memoryview] | None = None, failure: OSError | None = None
    ) -> None:
        records, inlet = self._framer.records, self._inlet
        rest = chain(left or (), [inlet.held])
        error = failure and self._source.own_error(failure)
        records.cursor.take_back(records.boundary, rest, error)
        paid = records.boundary - self._began >= WINDOW_BYTES
        self._proof = _LEAST_PROOF_BYTES if paid else min(2 * self._proof, _MOST_PROOF_BYTES)
        self.active = False
        del self._inlet


def _as_sent(received: Iterator[Received]) -> Iterator[memoryview]:
    for number, header, nbytes, block, offset in received:
        for row in range(number or 1):
            yield view_of(header)
            yield view_of(block)[offset + row * nbytes :][:nbytes]
