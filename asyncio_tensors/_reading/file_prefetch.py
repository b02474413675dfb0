"""Reads ahead through the npy records of a file or of memory, on the core's lanes.

A scan lists the records well ahead, so that each gets exactly the memory that it needs, and several
fills run at once. The stream's own position moves only as runs are given.
"""

import os
from collections import deque
from collections.abc import Callable
from time import perf_counter
from typing import Any, TypeVar

from .._core import SLICE_SECONDS, SourceChangedError
from .._io import INLINE_BYTES, LocalSource
from .._native import Fill, Framed, Origin, Scan
from .._runtime import Future, cancel_and_wait, current_scheduler
from .frames import Batch, Framer
from .prefetch import Prefetch
from .runs import Run

T = TypeVar("T")

_BATCH_BYTES = 4 << 20
_RUNS_PER_SCAN = 1024


class FilePrefetch(Prefetch):
    """`watch` is given the future of each job that it starts."""

    _framer: Framer
    _source: LocalSource

    def __init__(self, budget: int, watch: Callable[[Future[Any]], None] | None = None) -> None:
        self._budget, self._watch = budget, watch
        self._step = min(budget // 4, _BATCH_BYTES)
        self._more = False
        self._origin: Origin = -1
        self._version = (-1, 0)
        self._listed: deque[Framed] = deque()
        self._number = self._start = self._listed_to = 0  # of the first listed, and the last's end
        self._scan: Future[list[Framed]] | None = None
        self._check: Future[None] | None = None
        self._fills: deque[tuple[Batch, Fill, Future[bool]]] = deque()
        self._running: list[Future[Any]] = []
        self._cost = 0

    async def begin_pending(self, framer: Framer) -> bool:
        records, source = framer.records, framer.records.source
        origin = framer.origin if framer.destination.takes_as_stored else None
        layout = records.pending[0].layout
        if origin is None or self._budget < INLINE_BYTES or not framer.suits(layout):
            return False
        assert isinstance(source, LocalSource)
        self._framer, self._source, self._origin, self._more = framer, source, origin, True
        self._number, self._start = records.count, records.boundary
        self._listed_to = self._start
        if source.status is not None:
            self._version = source.status.st_size, source.status.st_mtime_ns
        self._note(await source.proactor.offload(self._next_scan(self._step).run))
        self._submit_fill(self._step)
        if not self._fills:
            self._end()
        self.active = bool(self._fills)
        return self.active

    @property
    def busy(self) -> bool:
        return bool(self._fills) or self._scan is not None

    def due(self, freed: int) -> bool:
        return freed >= self._step

    def turn(self, room: int, *, onward: bool = True) -> list[Run]:
        runs: list[Run] = []
        room -= self._cost
        try:
            while self._fills and (batch := self._take_complete()):
                runs += batch.runs
        except Exception:
            if not runs:
                raise
            return runs  # the next turn raises it again
        if self._scan is not None and self._scan.done:
            scan, self._scan = self._scan, None
            self._note(scan.result())
        if onward:
            self._read_ahead(room)
        if not self.busy and not (onward and self._listed):
            self._end()
        return runs

    async def wait(self) -> None:
        future = self._check or (self._fills[0][2] if self._fills else self._scan)
        if future is not None and not future.done:
            await current_scheduler().wait(future)

    async def aclose(self) -> None:
        try:
            await cancel_and_wait(self._running)
        finally:
            self._fills.clear()
            self._end()

    def _end(self) -> None:
        self.active, self._origin = False, -1
        self._listed.clear()

    def _started(self, future: Future[T]) -> Future[T]:
        self._running = [*(each for each in self._running if not each.done), future]
        if self._watch is not None:
            self._watch(future)
        return future

    def _verify(self, fd: int) -> None:
        """Raise if the file has changed, and else note the version that passed. This blocks."""
        status = os.fstat(fd)
        self._source.verify()
        self._version = status.st_size, status.st_mtime_ns

    def _next_scan(self, nbytes: int) -> Scan:
        start, source = self._listed_to, self._source
        stop = min(start + nbytes, source.size)
        return Scan(self._origin, start, stop, source.size, _RUNS_PER_SCAN, cold=source.cold)

    def _note(self, listed: list[Framed]) -> None:
        if self._more:
            self._listed += listed
            self._listed_to += sum([count * (len(header) + size) for count, header, size in listed])
            self._more = bool(listed) and self._listed_to < self._source.size

    def _read_ahead(self, room: int) -> None:
        deadline = perf_counter() + SLICE_SECONDS
        while self._listed and room >= (self._step if self._fills else 1):
            room -= self._submit_fill(min(room, self._step))
            if perf_counter() > deadline:
                break
        short = self._listed_to - self._start < 2 * self._budget
        if self._more and self._scan is None and short and len(self._listed) < _RUNS_PER_SCAN:
            scan = self._next_scan(2 * self._budget)
            self._scan = self._started(self._source.proactor.submit_here(scan))

    def _submit_fill(self, most: int) -> int:
        """Start on listed records that cost about `most`, and give what they do cost."""
        batch = self._framer.batch(self._listed, self._number, self._start, most)
        if batch.runs:
            source, last = self._source, batch.runs[-1]
            job = Fill(self._origin, self._start, last.end, batch.pieces, batch.runs, source.lanes)
            self._fills.append((batch, job, self._started(source.proactor.submit_here(job))))
            self._number, self._start = last.index + last.count, last.end
            self._cost += batch.cost
        if not self._listed and self._start < self._listed_to:  # at an unusual record
            self._more = False
        return batch.cost

    def _take_complete(self) -> Batch | None:
        (batch, job, future), source = self._fills[0], self._source
        if not job.over and future.error is None:
            return None
        source.extents(0, 1)  # raises if a stream's file was closed: its number may be another's
        if future.error is not None:
            raise future.error
        if not job.result():
            raise SourceChangedError(
                f"{source.label}: the file had {source.size:,} bytes, "
                f"and now ends at or before offset {batch.runs[-1].end - 1:,}"
            )
        if self._check is None and job.version != self._version:
            assert isinstance(self._origin, int)
            self._check = self._started(source.proactor.workers.submit(self._verify, self._origin))
        if self._check is not None:
            if not self._check.done:
                return None
            self._check.result()
            self._check = None
        self._fills.popleft()
        self._cost -= batch.cost
        self._framer.records.take_read(batch.runs)
        return batch
