"""The read loop: from any source into any memory.

The core moves what goes from files or memory to the host. For the rest, lanes share the plan, and
each takes its next chunk when it is ready. For a local source they are workers that never go back
to a loop. For a peer's they are tasks of a loop, which wait for bytes first, and only then have a
worker move those that are bound for a device.
"""

from collections import deque
from collections.abc import Awaitable, Callable
from functools import partial
from time import perf_counter

from .._core import ChecksumError, Ranges, blocked_since
from .._devices import Copy, DeviceBackend
from .._io import DIRECT_SLACK, RangeSource
from .._runtime import map_bounded, pace, together, wait_detached
from .core_read import LANE_BYTES, CoreRead
from .cursor import Cursor
from .plan import Chunk, Plan
from .staging import Lease
from .transfer import Transfer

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
    """Read all of a plan. `extend` adds some of what is still coming, while lanes read.

    Copies to a device may still be running afterwards: see `Transfer.drain`. If the source ends
    early, this raises `EndOfDataError`.
    """
    read = _Read(transfer, cursor, plan, extend, counted)
    if read.needs_lane:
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
        self._source = source = cursor.source
        self._total = plan.nbytes + plan.coming
        self._lanes, self._uncached = 1, False
        self.needs_lane = source.local and bool(plan.devices or extend or self._total > LANE_BYTES)

    async def _share_out(self) -> None:
        transfer, source, plan = self._transfer, self._source, self._plan
        self._total = plan.nbytes + plan.coming
        least = LANE_BYTES if source.local else _REMOTE_LANE_BYTES
        self._lanes = max(1, min(source.lanes, self._total // least))
        if source.local and plan.devices:
            rings = [transfer.ring(device) for device in plan.devices]
            self._lanes = min(self._lanes, *(ring.share for ring in rings))
            self._uncached = transfer.pool.bypasses_page_cache(self._total) and all(
                ring.slot_bytes > 2 * DIRECT_SLACK for ring in rings
            )
        elif self._total > BULK_BYTES:
            await transfer.proactor.leave_workers()
        await together([partial(self._share, n) for n in range(self._lanes)], helpers=True)

    async def run(self) -> None:
        source, plan = self._source, self._plan
        try:
            if self.needs_lane and isinstance(source, RangeSource) and source.located:
                await CoreRead(self._transfer, source, plan, self._counted).run(self._extend)
            if plan.nbytes or plan.coming:
                await self._share_out()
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
        if self.needs_lane and isinstance(self._source, RangeSource):
            await self._transfer.proactor.offload(self._source.verify)

    def _room(self, device: DeviceBackend | None) -> int:
        if device is not None:
            return self._transfer.ring(device).slot_bytes - self._uncached * DIRECT_SLACK
        most = self._source.chunk_bytes
        if self._lanes == 1:
            return most
        share = -(-self._total // self._lanes)  # equal requests, the same number for each lane
        return -(-share // -(-share // most))

    async def _share(self, number: int) -> None:
        plan, local = self._plan, self._source.local
        cursor = self._cursor.fork(number) if number else self._cursor
        try:
            while not number and self._extend is not None and plan.coming:
                await self._extend()
            with Lease(self._transfer, self._lanes) as lease:
                while True:
                    chunk = plan.take(self._room, gapless=self._uncached or not local)
                    if chunk is None:
                        if (more := plan.more()) is None:
                            return
                        lease.release()
                        await wait_detached(more)
                    elif chunk.device is None:
                        lease.release()
                        await self._fill(cursor, chunk, chunk.buffers())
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
            await cursor.read_ranges(ranges, verified=not self.needs_lane)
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
