"""The read loop: from any source into any memory.

Lanes share a plan, and each takes its next chunk when it is ready. For a local source they are
workers that never go back to a loop. For a peer's they are tasks of a loop, which wait for bytes
first, and only then have a worker move those that are bound for a device.
"""

from collections import deque
from collections.abc import Awaitable, Callable
from functools import partial
from time import perf_counter

from .._core import ChecksumError, Ranges, blocked_since, gil_is_contended
from .._devices import Copy, DeviceBackend
from .._io import DIRECT_SLACK, RangeSource
from .._runtime import map_bounded, pace, together, wait_detached
from .cursor import Cursor
from .plan import Chunk, Plan
from .staging import Lease
from .transfer import Transfer

LANE_BYTES = 2 << 20
"""The least that is worth a lane of its own."""
_REMOTE_LANE_BYTES = 4 << 20
BULK_BYTES = 16 << 20
"""A lane with more to move than this leaves the workers to small calls."""


async def read_plan(
    transfer: Transfer,
    cursor: Cursor,
    plan: Plan,
    *,
    extend: Callable[[], Awaitable[None]] | None = None,
    counted: bool = True,
) -> None:
    """Read all of a plan. `extend` adds what is still coming to it, while the first lanes read.

    Copies to a device may still be running afterwards: see `Transfer.drain`. If the source ends
    early, this raises `EndOfDataError`.
    """
    read = _Read(transfer, cursor, plan, extend, counted)
    may_stage = plan.devices or extend is not None
    if cursor.source.local and (may_stage or plan.nbytes + plan.coming > LANE_BYTES):
        await transfer.proactor.on_lane(read.run)
    else:
        await read.run()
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


class _Read:
    def __init__(
        self,
        transfer: Transfer,
        cursor: Cursor,
        plan: Plan,
        extend: Callable[[], Awaitable[None]] | None,
        counted: bool,
    ) -> None:
        self._transfer = transfer
        self._cursor = cursor
        self._plan = plan
        self._extend = extend
        self._counted = counted
        source = self._source = cursor.source
        self._total = plan.nbytes + plan.coming
        least = LANE_BYTES if source.local else _REMOTE_LANE_BYTES
        self._lanes = max(1, min(source.lanes, self._total // least))
        self._verify_last = source.local and (bool(plan.devices) or self._total > LANE_BYTES)
        self._uncached = False
        if source.local and plan.devices:
            rings = [transfer.ring(device) for device in plan.devices]
            self._lanes = min(self._lanes, *(ring.share for ring in rings))
            self._uncached = transfer.pool.bypasses_page_cache(self._total) and all(
                ring.slot_bytes > 2 * DIRECT_SLACK for ring in rings
            )

    async def run(self) -> None:
        if self._total > BULK_BYTES and not self._plan.devices:
            await self._transfer.proactor.leave_workers()
        try:
            if self._lanes == 1:
                await self._share(0)
            else:
                await together([partial(self._share, n) for n in range(self._lanes)], helpers=True)
        except BaseException as error:
            self._plan.decodes.clear()
            if isinstance(error, ChecksumError):  # a change of the file would be the cause
                await self._verify_source()
            raise
        else:
            await self._verify_source()
        finally:
            self._extend = None

    async def _verify_source(self) -> None:
        if self._verify_last and isinstance(self._source, RangeSource):
            await self._transfer.proactor.offload(self._source.verify)

    def _room(self, device: DeviceBackend | None) -> int:
        if device is not None:
            return self._transfer.ring(device).slot_bytes - self._uncached * DIRECT_SLACK
        most = self._source.chunk_bytes
        if self._lanes == 1:
            return most
        if not self._source.local:  # equal requests, the same number for each lane
            share = -(-self._total // self._lanes)
            return -(-share // -(-share // most))
        # Ever smaller steps make the lanes end together, unless each must wait long for the GIL.
        left = self._plan.nbytes + self._plan.coming
        if gil_is_contended():
            return min(
                most, max(2 * BULK_BYTES, left // (2 * self._lanes)), self._total // self._lanes + 1
            )
        return min(most, max(LANE_BYTES, left // (2 * self._lanes)))

    def _stretch(self, device: DeviceBackend | None) -> int:
        """The kernel reads ahead of each lane, which pays only if the lane goes straight on."""
        return self._room(device) if device is not None else -(-self._total // self._lanes)

    async def _fill_directly(self, cursor: Cursor, chunk: Chunk) -> None:
        if not self._source.cold:
            await self._fill(cursor, chunk, chunk.buffers())
            return
        stretch, most = Plan(chunk.pieces), self._source.chunk_bytes
        while not self._plan.aborted and (step := stretch.take(lambda _: most)):
            await self._fill(cursor, step, step.buffers())
            await pace()

    async def _share(self, number: int) -> None:
        plan, local = self._plan, self._source.local
        cursor = self._cursor.fork(number) if number else self._cursor
        try:
            if not number and self._extend is not None:
                await self._extend()
            with Lease(self._transfer, self._lanes) as lease:
                while True:
                    room = self._stretch if self._source.cold else self._room
                    chunk = plan.take(room, gapless=self._uncached or not local)
                    if chunk is None:
                        if (more := plan.more()) is None:
                            return
                        lease.release()
                        await wait_detached(more)
                    elif chunk.device is None:
                        lease.release()
                        await self._fill_directly(cursor, chunk)
                    elif local:
                        await self._upload(cursor, lease, chunk)
                    else:
                        await self._upload_as_it_comes(cursor, chunk)
                    await pace()
        except BaseException:
            plan.abort()
            raise

    async def _fill(self, cursor: Cursor | None, chunk: Chunk, ranges: Ranges) -> None:
        """Read a chunk's bytes, unless there is no need of a cursor, and account for them."""
        if cursor is not None:
            await cursor.read_ranges(ranges, verified=not self._verify_last)
        if any(move.digest for move, _, _ in chunk.pieces):
            await self._transfer.proactor.offload(_verify, chunk, ranges)
        if self._counted:
            self._transfer.meter.add(chunk.payload)

    async def _upload(self, cursor: Cursor, lease: Lease, chunk: Chunk) -> None:
        assert chunk.device is not None
        slot, source, skip = await lease.next_slot(chunk.device), self._source, None
        if self._uncached and isinstance(source, RangeSource):
            began = perf_counter()
            skip = source.read_uncached(chunk.start, chunk.nbytes, slot.view)
            self._transfer.pool.add("source_wait", blocked_since(began))
        lay_out = partial(chunk.lay_out, slot, self._transfer.overflow, source.label)
        ranges, copies = lay_out() if skip is None else lay_out(skip, 1)
        await self._fill(cursor if skip is None else None, chunk, ranges)
        lease.copy(list(map(_screened, copies)) if chunk.device.staged else copies)

    async def _upload_as_it_comes(self, cursor: Cursor, chunk: Chunk) -> None:
        """A slot is taken only for bytes that are here, and never waits for this loop."""
        rest, end = Plan(chunk.pieces), chunk.start + chunk.nbytes

        async def upload(arrived: Chunk) -> None:
            with Lease(self._transfer) as lease:
                await self._upload(cursor, lease, arrived)

        while rest.pieces:
            here = await cursor.at_hand(end - rest.nbytes, end)
            if arrived := rest.take(self._room, before=here):
                await self._transfer.proactor.on_lane(upload, arrived)


def _screened(copy: Copy) -> Copy:
    """A cast is refused now, before it can fail a device's stream and the copies there."""
    return copy if len(copy) == 2 else (copy[0], copy[1], copy[2].screened(copy[1]))


def _verify(chunk: Chunk, ranges: Ranges) -> None:
    for (move, start, _), (_, view) in zip(chunk.pieces, ranges, strict=True):
        if move.digest is not None:
            move.digest(start, view)
