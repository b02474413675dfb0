"""Has the core fill host memory from a source whose bytes lie in files or in memory."""

from collections.abc import Awaitable, Callable
from dataclasses import replace
from time import perf_counter

from .._core import SourceChangedError
from .._io import RangeSource
from .._native import CutShortError, MoveJob, Part, Pieces, kernel
from .._runtime import Future, cancel_and_wait, pace, scratch, wait_detached
from .plan import Piece, Plan
from .transfer import Transfer

LANE_BYTES = 2 << 20
"""The least that is worth a lane of its own."""
_WIDEST_VALUE = 32
_JOB_BYTES = 1 << 30


class _Table(Pieces):
    """A job's pieces, each with the piece of the plan that it is."""

    def __init__(self) -> None:
        super().__init__()
        self.origins: list[Piece] = []
        self.nbytes = self.payload = 0

    def piece_of(self, part: Part) -> Piece:
        move, start, _ = self.origins[part.piece]
        return move, start + part.start, start + part.start + part.nbytes


class CoreRead:
    """One plan's read, on a lane. It leaves in the plan what is bound for a device, and casts that
    only NumPy makes or must look at again."""

    def __init__(self, transfer: Transfer, source: RangeSource, plan: Plan, counted: bool) -> None:
        self._transfer, self._source, self._plan, self._counted = transfer, source, plan, counted
        self._waiting = Plan()
        self._left: list[Piece] = []
        self._running: list[tuple[Future[list[Part]], _Table]] = []

    async def run(self, extend: Callable[[], Awaitable[None]] | None) -> None:
        """While the core reads, `extend` adds more to the plan, unless a device is waiting."""
        plan = self._plan
        try:
            while True:
                await self._sort()
                more = plan.coming and not any(device.staged for device in plan.devices)
                if not more or all(job.done for job, _ in self._running):
                    await self._collect()
                    await self._start()
                if more and extend is not None:
                    await extend()
                elif not (self._running or self._waiting.nbytes):
                    break
        finally:
            await cancel_and_wait(job for job, _ in self._running)
        plan.put(sorted(self._left, key=lambda piece: piece[0].offset + piece[1]))

    async def _sort(self) -> None:
        while pieces := self._plan.take_some(self._plan.nbytes):
            own: list[Piece] = []
            for piece in pieces:
                move = piece[0]
                dtypes = move.conversion.cast
                staged = move.device is not None and move.device.staged
                (self._left if staged or (dtypes and not kernel(*dtypes)) else own).append(piece)
            self._waiting.put(own)
            await pace()

    async def _start(self) -> None:
        """The kernel reads ahead of each descriptor, which pays only if that goes straight on. So
        a cold source has a job for each stretch, and a warm one a job that all lanes share."""
        source = self._source
        nbytes = min(self._waiting.nbytes, self._transfer.meter.at_once(_JOB_BYTES))
        lanes = max(1, min(source.lanes, nbytes // LANE_BYTES))
        jobs, width = (lanes, 1) if source.cold else (1, lanes)
        for lane in range(jobs):
            table = await self._table(nbytes // jobs + _WIDEST_VALUE, lane)
            if table.nbytes and nbytes > LANE_BYTES:
                self._running.append((self._transfer.proactor.submit(MoveJob(table, width)), table))
            elif table.nbytes:
                await self._account(self._transfer.proactor.offload(MoveJob(table).run), table)

    async def _table(self, room: int, lane: int) -> _Table:
        table = _Table()
        while pieces := self._waiting.take_some(room):
            for piece in pieces:
                room -= piece[2] - piece[1]
                self._add(table, piece, lane)
            await pace()
        return table

    def _add(self, table: _Table, piece: Piece, lane: int) -> None:
        move, start, stop = piece
        extents = self._source.extents(move.offset + start, stop - start, lane)
        target, (granule, dtypes, _) = move.memory, move.conversion
        cast, wide, narrow = None, 1, 1
        if dtypes is not None:
            if any(extent.nbytes % granule for extent in extents):
                self._left.append(piece)
                return
            assert not isinstance(target, memoryview)
            cast, wide, narrow = kernel(*dtypes), granule, dtypes[0].itemsize
            target = target.with_bytes(narrow).merged()
        table.nbytes += stop - start
        table.payload += (stop - start) * move.payload
        for extent in extents:
            table.add(extent, target, start // wide * narrow, cast, move.digest is not None)
            table.origins.append((move, start, start := start + extent.nbytes))

    async def _collect(self) -> None:
        while self._running:
            job, table = self._running[0]
            await self._account(wait_detached(job), table)
            del self._running[0]

    async def _account(self, job: Awaitable[list[Part]], table: _Table) -> None:
        began = perf_counter()
        try:
            parts = await job
        except CutShortError as error:
            move, _, stop = table.piece_of(error.part)
            await self._source.read_ranges([(move.offset + stop - 1, scratch(1))], 0)  # says where
            raise SourceChangedError(
                f"{self._source.label}: the file was modified while it was being read"
            ) from None
        self._transfer.pool.add("source_wait", perf_counter() - began)
        for part in parts:
            move, start, stop = table.piece_of(part)
            if move.digest is not None:
                move.digest.join(start, part.nbytes, part.crc)
            if part.suspect and self._transfer.overflow != "allow":
                self._left.append((replace(move, digest=None, payload=False), start, stop))
            await pace()
        if self._counted:
            self._transfer.meter.add(table.payload)
