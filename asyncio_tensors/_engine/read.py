"""The read loop: from any source into any memory.

The core moves the bytes. Where they lie in files or in memory, it is told where, and a plan is a
few jobs. Any other source only Python can read, a chunk at a time: straight into a flat host array,
or else into a buffer, which the core then moves. Lanes share those chunks. For a local source they
are workers that never go back to a loop, and for a peer's they are tasks of a loop.

The core hands back, to be read in the second way, the casts on the host that only NumPy makes or
must look at again, and those of a value that lies in two files.
"""

from collections import defaultdict, deque
from collections.abc import Awaitable, Callable
from dataclasses import replace
from functools import partial
from time import perf_counter
from typing import TypeAlias

from .._core import ChecksumError, Ranges, SourceChangedError
from .._devices import DeviceBackend, copy_all
from .._io import UNCACHED, RangeSource
from .._native import CutShortError, Extent, MoveJob, Part, Pieces, kernel
from .._runtime import (
    Future,
    Proactor,
    cancel_and_wait,
    map_bounded,
    pace,
    scratch,
    together,
    wait_detached,
    wait_or_cancel,
)
from .cursor import Cursor
from .plan import Chunk, Piece, Plan
from .transfer import Transfer
from .upload import Route, Upload

LANE_BYTES = 2 << 20
"""The least that is worth a lane of its own."""
_REMOTE_LANE_BYTES = 4 << 20
_WIDEST_VALUE = 32
_JOB_BYTES = 1 << 30
_UPLOAD_BYTES = 64 << 30
_UNCACHED_SLOT_BYTES = 16 << 10
"""A slot must be larger than this to be worth filling in whole sectors."""

Extend: TypeAlias = Callable[[], Awaitable[None]]


async def read_plan(
    transfer: Transfer,
    cursor: Cursor,
    plan: Plan,
    *,
    extend: Extend | None = None,
    counted: bool = True,
) -> None:
    """Read all of a plan. `extend` adds some of what is still coming, while the core reads.

    Copies to a device may still be running afterwards: see `Transfer.drain`. If the source ends
    early, this raises `EndOfDataError`.
    """
    read = _Read(transfer, cursor, plan, counted)
    await (transfer.proactor.on_lane(read.run, extend) if read.on_lane else read.run(extend))
    if plan.decodes:
        await _decode_all(transfer, cursor, plan)


async def _decode_all(transfer: Transfer, cursor: Cursor, plan: Plan) -> None:
    source, decodes, plan.decodes = cursor.source, plan.decodes, []
    width = min(len(decodes), max(source.lanes, transfer.proactor.cores))
    cursors = deque([cursor, *map(cursor.fork, range(1, width))])

    async def decode(read: Callable[[Cursor], Awaitable[None]]) -> None:
        await read(own := cursors.popleft())
        cursors.append(own)

    work = partial(map_bounded, decode, decodes, width)
    await (transfer.proactor.on_lane(work) if source.local else work())


class _HostMove:
    """As an `Upload`, for the host: pieces that up to `width` of the core's lanes move."""

    def __init__(self, proactor: Proactor, width: int) -> None:
        self.chunk = Chunk(None)
        self._proactor, self._width, self._table = proactor, width, Pieces()

    def add(self, piece: Piece, source: Extent) -> None:
        move, start, _ = piece
        target, (granule, dtypes, _), cast = move.memory, move.conversion, None
        if dtypes is not None:
            assert not isinstance(target, memoryview)
            cast, start = kernel(*dtypes), start // granule * dtypes[0].itemsize
            target = target.with_bytes(dtypes[0].itemsize).merged()
        self._table.add(source, target, start, cast, move.digest is not None)
        self.chunk.add(piece)

    def start(self) -> Future[list[Part]]:
        return self._proactor.submit(MoveJob(self._table, self._width))

    async def run(self) -> list[Part]:
        if self.chunk.nbytes > LANE_BYTES:
            return await wait_or_cancel(self.start())
        return await self._proactor.offload(MoveJob(self._table).run)


class _Read:
    def __init__(self, transfer: Transfer, cursor: Cursor, plan: Plan, counted: bool) -> None:
        self._transfer, self._cursor, self._plan, self._counted = transfer, cursor, plan, counted
        self._source, self._total = cursor.source, plan.nbytes + plan.coming
        quick = self._total <= LANE_BYTES and not plan.devices and not plan.coming
        self.on_lane = self._source.local and not quick
        self._running: deque[tuple[Future[list[Part]], _HostMove | Upload]] = deque()
        self._handed_back: list[Piece] = []

    async def run(self, extend: Extend | None) -> None:
        source, plan = self._source, self._plan
        # On a lane, it is checked for changes once, at the end.
        unverified = source if self.on_lane and isinstance(source, RangeSource) else None
        try:
            if unverified is not None and unverified.located:
                await self._by_the_core(unverified, extend)
            while extend is not None and plan.coming:
                await extend()
            if plan.nbytes:
                await self._by_chunks()
        except BaseException as error:
            plan.clear()
            if unverified is not None and isinstance(error, ChecksumError):
                await source.proactor.offload(unverified.verify)  # a change would be the cause
            raise
        if unverified is not None:
            await source.proactor.offload(unverified.verify)

    async def _by_the_core(self, source: RangeSource, extend: Extend | None) -> None:
        plan, waiting = self._plan, defaultdict[Route | None, Plan](Plan)  # None for the host
        try:
            while True:
                await self._sort(waiting)
                if not plan.coming or all(job.done for job, _ in self._running):
                    await self._collect()
                    for route, own in waiting.items():
                        if own.nbytes:
                            await self._start(source, route, own, alone=len(waiting) == 1)
                if plan.coming and extend is not None:
                    await extend()
                elif not (self._running or any(own.nbytes for own in waiting.values())):
                    break
        finally:
            await cancel_and_wait(job for job, _ in self._running)
        for piece in sorted(self._handed_back, key=lambda piece: piece[0].offset + piece[1]):
            plan.put(piece)

    async def _sort(self, waiting: defaultdict[Route | None, Plan]) -> None:
        while chunk := self._plan.take(lambda _: self._total):
            for piece in chunk.pieces:
                device, dtypes = piece[0].device, piece[0].conversion.cast
                if device is not None and device.staged:
                    waiting[Route.of(device, piece[0])].put(piece)
                elif dtypes is None or kernel(*dtypes):
                    waiting[None].put(piece)
                else:
                    self._handed_back.append(piece)
            await pace()

    async def _start(
        self, source: RangeSource, route: Route | None, own: Plan, *, alone: bool
    ) -> None:
        """Have the core begin on what waits for one route.

        The kernel reads ahead of each descriptor, which pays only if that goes straight on. So
        a cold source has a job for each stretch, and a warm one a job that all lanes share.
        """
        transfer, lanes = self._transfer, source.lanes
        nbytes = min(own.nbytes, transfer.meter.at_once(_UPLOAD_BYTES if route else _JOB_BYTES))
        ring = None if route is None else transfer.ring(route.device)
        lanes = max(1, min(lanes, nbytes // LANE_BYTES, ring.share if ring else lanes))
        jobs, width = (lanes, 1) if source.cold else (1, lanes)
        for lane in range(jobs):
            job: _HostMove | Upload
            if route is None or ring is None:
                job = _HostMove(transfer.proactor, width)
            else:
                uncached = source.cold and ring.slot_bytes > _UNCACHED_SLOT_BYTES
                uncached = uncached and transfer.pool.bypasses_page_cache(self._total)
                direct = partial(source.extents, lane=UNCACHED) if uncached else None
                job = Upload(transfer, route, source.label, width, ring.share // jobs, direct)
            await self._locate(source, own, nbytes // jobs + _WIDEST_VALUE, lane, job)
            if job.chunk.nbytes and alone and jobs == 1 and not self._plan.coming:
                await self._account(job.run(), job)
            elif job.chunk.nbytes:
                self._running.append((job.start(), job))

    async def _locate(
        self, source: RangeSource, own: Plan, room: int, lane: int, job: _HostMove | Upload
    ) -> None:
        """Give a job about `room` bytes of a plan, as pieces that each lie in one place."""
        goal = own.nbytes - room
        while chunk := own.take(lambda _: own.nbytes - goal):
            for move, start, stop in chunk.pieces:
                extents = source.extents(move.offset + start, stop - start, lane)
                granule, dtypes, _ = move.conversion
                if dtypes is not None and any(extent.nbytes % granule for extent in extents):
                    self._handed_back.append((move, start, stop))
                    continue
                for extent in extents:
                    job.add((move, start, start := start + extent.nbytes), extent)
            await pace()

    async def _collect(self) -> None:
        while self._running:
            future, job = self._running[0]
            await self._account(wait_detached(future), job)
            self._running.popleft()

    async def _account(self, outcome: Awaitable[list[Part]], job: _HostMove | Upload) -> None:
        transfer, began = self._transfer, perf_counter()
        try:
            parts = await outcome
        except CutShortError as error:
            move, _, stop = job.chunk.within(*error.part[:3])
            last = [(move.offset + stop - 1, scratch(1))]
            await self._cursor.fork(0).read_ranges(last)  # which says where
            raise SourceChangedError(
                f"{self._source.label}: the file was modified while it was being read"
            ) from None
        if isinstance(job, _HostMove):  # an upload tells this wait from that for the device
            transfer.pool.add("source_wait", perf_counter() - began)
        for part in parts:
            move, start, stop = job.chunk.within(*part[:3])
            if move.digest is not None:
                move.digest.join(start, part.nbytes, part.crc)
            if part.suspect and transfer.overflow != "allow":
                self._handed_back.append((replace(move, digest=None, payload=False), start, stop))
            await pace()
        if self._counted:
            transfer.meter.add(job.chunk.payload)

    async def _by_chunks(self) -> None:
        source, plan = self._source, self._plan
        least, most = LANE_BYTES if source.local else _REMOTE_LANE_BYTES, source.chunk_bytes
        if (lanes := max(1, min(source.lanes, plan.nbytes // least))) > 1:
            share = -(-plan.nbytes // lanes)  # equal requests, the same number for each lane
            most = -(-share // -(-share // most))

        def room(device: DeviceBackend | None) -> int:
            if device is None:
                return most
            return self._transfer.ring(device).slot_bytes if device.staged else LANE_BYTES

        async def read(number: int) -> None:
            cursor = self._cursor.fork(number) if number else self._cursor
            try:
                while chunk := plan.take(room):
                    await self._read_chunk(cursor, chunk)
                    await pace()
            except BaseException:
                plan.clear()
                raise

        await together([partial(read, number) for number in range(lanes)], helpers=True)

    async def _read_chunk(self, cursor: Cursor, chunk: Chunk) -> None:
        """A slot is taken only for bytes that are here, and never waits for this loop."""
        transfer, label, ranges = self._transfer, self._source.label, chunk.lay_out()
        await cursor.read_ranges(ranges, verified=not self.on_lane)
        if any(move.digest for move, _, _ in chunk.pieces):
            await transfer.proactor.offload(_verify, chunk, ranges)
        if self._counted:
            transfer.meter.add(chunk.payload)
        if chunk.device is not None and chunk.device.staged:
            staged = chunk.staged(ranges)
            moves = [move for (move, _, _), _ in staged]
            upload = Upload(transfer, Route.of(chunk.device, *moves), label, summed=False)
            for piece, span in staged:
                upload.add(piece, Extent(span, 0, span.nbytes))
            casts = any(move.conversion.cast for move in moves)  # their errors belong to this read
            await transfer.proactor.on_lane(upload.run if casts else upload.leave_running)
        elif chunk.device is not None:
            copies = chunk.copies(ranges, transfer.overflow, label)
            await transfer.proactor.offload(copy_all, copies)


def _verify(chunk: Chunk, ranges: Ranges) -> None:
    for (move, start, _), (_, view) in zip(chunk.pieces, ranges, strict=True):
        if move.digest is not None:
            move.digest(start, view)
