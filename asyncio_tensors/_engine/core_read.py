"""Has the core fill any memory from a source whose bytes lie in files or in memory."""

from collections import defaultdict
from collections.abc import Awaitable, Callable
from dataclasses import replace
from functools import partial
from time import perf_counter

from .._core import SourceChangedError
from .._io import UNCACHED, RangeSource
from .._native import CutShortError, Extent, MoveJob, Part, Pieces, kernel
from .._runtime import Future, cancel_and_wait, pace, scratch, wait_detached
from .plan import Origins, Piece, Plan
from .transfer import Transfer
from .upload import Route, Upload

LANE_BYTES = 2 << 20
"""The least that is worth a lane of its own."""
_WIDEST_VALUE = 32
_JOB_BYTES = 1 << 30
_UPLOAD_BYTES = 64 << 30
_UNCACHED_SLOT_BYTES = 16 << 10
"""A slot must be larger than this to be worth filling in whole sectors."""


class CoreRead:
    """One plan's read, on a lane.

    It leaves in the plan the casts on the host that only NumPy makes or must look at again, and
    those of a value that lies in two files.
    """

    def __init__(self, transfer: Transfer, source: RangeSource, plan: Plan, counted: bool) -> None:
        self._transfer, self._source, self._plan, self._counted = transfer, source, plan, counted
        self._waiting: defaultdict[Route | None, Plan] = defaultdict(Plan)  # None for the host
        self._left: list[Piece] = []
        self._running: list[tuple[Future[list[Part]], Origins, Route | None]] = []
        self._uncached = transfer.pool.bypasses_page_cache(plan.nbytes + plan.coming)

    async def run(self, extend: Callable[[], Awaitable[None]] | None) -> None:
        """While the core reads, `extend` adds more to the plan."""
        plan = self._plan
        try:
            while True:
                await self._sort()
                if not plan.coming or all(job.done for job, _, _ in self._running):
                    await self._collect()
                    for route, waiting in self._waiting.items():
                        if waiting.nbytes:
                            await (self._upload(route) if route else self._move())
                if plan.coming and extend is not None:
                    await extend()
                elif not (self._running or any(each.nbytes for each in self._waiting.values())):
                    break
        finally:
            await cancel_and_wait(job for job, _, _ in self._running)
        plan.put(sorted(self._left, key=lambda piece: piece[0].offset + piece[1]))

    async def _sort(self) -> None:
        while pieces := self._plan.take_some(self._plan.nbytes):
            own = defaultdict[Route | None, list[Piece]](list)
            for piece in pieces:
                device, dtypes = piece[0].device, piece[0].conversion.cast
                if device is not None and device.staged:
                    own[Route.of(device, piece[0])].append(piece)
                else:
                    (self._left if dtypes and not kernel(*dtypes) else own[None]).append(piece)
            for route, its in own.items():
                self._waiting[route].put(its)
            await pace()

    def _share_out(self, route: Route | None, most: int, lanes: int) -> tuple[int, int, int]:
        """The bytes to move now, how many jobs move them, and the lanes for each.

        The kernel reads ahead of each descriptor, which pays only if that goes straight on. So
        a cold source has a job for each stretch, and a warm one a job that all lanes share.
        """
        nbytes = min(self._waiting[route].nbytes, self._transfer.meter.at_once(most))
        lanes = max(1, min(lanes, nbytes // LANE_BYTES))
        return (nbytes, lanes, 1) if self._source.cold else (nbytes, 1, lanes)

    async def _take(
        self, route: Route | None, room: int, lane: int, add: Callable[[Piece, Extent], None]
    ) -> None:
        """Give `add` about `room` bytes of what waits, as pieces that each lie in one place."""
        room += _WIDEST_VALUE
        while pieces := self._waiting[route].take_some(room):
            for move, start, stop in pieces:
                room -= stop - start
                extents = self._source.extents(move.offset + start, stop - start, lane)
                granule, dtypes, _ = move.conversion
                if dtypes is not None and any(extent.nbytes % granule for extent in extents):
                    self._left.append((move, start, stop))
                    continue
                for extent in extents:
                    add((move, start, start := start + extent.nbytes), extent)
            await pace()

    async def _move(self) -> None:
        proactor = self._transfer.proactor
        nbytes, jobs, width = self._share_out(None, _JOB_BYTES, self._source.lanes)
        for lane in range(jobs):
            table, origins = Pieces(), Origins()
            await self._take(None, nbytes // jobs, lane, partial(_add_move, table, origins))
            if table.count and nbytes > LANE_BYTES:
                self._running.append((proactor.submit(MoveJob(table, width)), origins, None))
            elif table.count:
                await self._account(proactor.offload(MoveJob(table).run), origins, None)

    async def _upload(self, route: Route) -> None:
        transfer, source, ring = self._transfer, self._source, self._transfer.ring(route.device)
        nbytes, jobs, width = self._share_out(route, _UPLOAD_BYTES, min(source.lanes, ring.share))
        uncached = self._uncached and source.cold and ring.slot_bytes > _UNCACHED_SLOT_BYTES
        alone = jobs == 1 and not self._plan.coming
        for lane in range(jobs):
            upload = Upload(transfer, route, source.label, width, ring.share // jobs)
            await self._take(route, nbytes // jobs, lane, partial(self._add, upload, uncached))
            if alone:
                await self._account(upload.run(), upload.origins, route)
            else:
                job = transfer.proactor.start_lane(upload.run)
                self._running.append((job, upload.origins, route))

    def _add(self, upload: Upload, uncached: bool, piece: Piece, extent: Extent) -> None:
        move, start, stop = piece
        direct = uncached and self._source.extents(move.offset + start, stop - start, UNCACHED)
        fd = direct[0].place if direct and isinstance(direct[0].place, int) else -1
        upload.add(piece, extent, fd, move.digest is not None)

    async def _collect(self) -> None:
        while self._running:
            job, origins, route = self._running[0]
            await self._account(wait_detached(job), origins, route)
            del self._running[0]

    async def _account(
        self, job: Awaitable[list[Part]], origins: Origins, route: Route | None
    ) -> None:
        began = perf_counter()
        try:
            parts = await job
        except CutShortError as error:
            move, _, stop = origins.within(*error.part[:3])
            await self._source.read_ranges([(move.offset + stop - 1, scratch(1))], 0)  # says where
            raise SourceChangedError(
                f"{self._source.label}: the file was modified while it was being read"
            ) from None
        if route is None:  # an upload tells its wait for the source from that for the device
            self._transfer.pool.add("source_wait", perf_counter() - began)
        for part in parts:
            move, start, stop = origins.within(*part[:3])
            if move.digest is not None:
                move.digest.join(start, part.nbytes, part.crc)
            if part.suspect and self._transfer.overflow != "allow":
                self._left.append((replace(move, digest=None, payload=False), start, stop))
            await pace()
        if self._counted:
            self._transfer.meter.add(origins.payload)


def _add_move(table: Pieces, origins: Origins, piece: Piece, extent: Extent) -> None:
    move, start, _ = piece
    target, (granule, dtypes, _), cast = move.memory, move.conversion, None
    if dtypes is not None:
        assert not isinstance(target, memoryview)
        cast, start = kernel(*dtypes), start // granule * dtypes[0].itemsize
        target = target.with_bytes(dtypes[0].itemsize).merged()
    table.add(extent, target, start, cast, move.digest is not None)
    origins.add(piece)
