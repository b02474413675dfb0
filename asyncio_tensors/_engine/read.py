"""The read loop: from any source into any memory.

The core moves what lies in files or in memory. For other sources, lanes share the plan, and each
takes its next chunk when it is ready. For a local source they are workers that never go back to a
loop, and for a peer's they are tasks of a loop. What is bound for a device they read into a buffer,
which the core uploads.
"""

from collections import deque
from collections.abc import Awaitable, Callable
from functools import partial

from .._core import ChecksumError, Ranges
from .._devices import DeviceBackend, copy_all
from .._io import RangeSource
from .._native import Extent
from .._runtime import map_bounded, pace, scratch, together, wait_detached
from .core_read import LANE_BYTES, CoreRead
from .cursor import Cursor
from .plan import SLOT_ALIGN, Chunk, Plan
from .transfer import Transfer
from .upload import Route, Upload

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
        self._lanes = 1
        self.needs_lane = source.local and bool(plan.devices or extend or self._total > LANE_BYTES)

    async def _share_out(self) -> None:
        transfer, source, plan = self._transfer, self._source, self._plan
        self._total = plan.nbytes + plan.coming
        least = LANE_BYTES if source.local else _REMOTE_LANE_BYTES
        self._lanes = max(1, min(source.lanes, self._total // least))
        if self._total > BULK_BYTES:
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
            return self._transfer.ring(device).slot_bytes if device.staged else LANE_BYTES
        most = self._source.chunk_bytes
        if self._lanes == 1:
            return most
        share = -(-self._total // self._lanes)  # equal requests, the same number for each lane
        return -(-share // -(-share // most))

    async def _share(self, number: int) -> None:
        plan = self._plan
        cursor = self._cursor.fork(number) if number else self._cursor
        try:
            while not number and self._extend is not None and plan.coming:
                await self._extend()
            while True:
                if (chunk := plan.take(self._room)) is None:
                    if (more := plan.more()) is None:
                        return
                    await wait_detached(more)
                elif chunk.device is None:
                    await self._fill(cursor, chunk, chunk.buffers())
                else:
                    await self._through_buffer(cursor, chunk)
                await pace()
        except BaseException:
            plan.abort()
            raise

    async def _fill(self, cursor: Cursor, chunk: Chunk, ranges: Ranges) -> None:
        """Read a chunk's bytes, and account for them."""
        await cursor.read_ranges(ranges, verified=not self.needs_lane)
        if any(move.digest for move, _, _ in chunk.pieces):
            await self._transfer.proactor.offload(_verify, chunk, ranges)
        if self._counted:
            self._transfer.meter.add(chunk.payload)

    async def _through_buffer(self, cursor: Cursor, chunk: Chunk) -> None:
        """A slot is taken only for bytes that are here, and never waits for this loop."""
        transfer, label = self._transfer, self._source.label
        ranges = chunk.lay_out(scratch(chunk.nbytes + SLOT_ALIGN * len(chunk.pieces)))
        await self._fill(cursor, chunk, ranges)
        assert chunk.device is not None
        if not chunk.device.staged:
            copies = chunk.copies(ranges, transfer.overflow, label)
            await transfer.proactor.offload(copy_all, copies)
            return
        staged = chunk.staged(ranges)
        moves = [move for (move, _, _), _ in staged]
        upload = Upload(transfer, Route.of(chunk.device, *moves), label)
        for piece, span in staged:
            upload.add(piece, Extent(span, 0, span.nbytes))
        casts = any(move.conversion.cast for move in moves)  # their errors belong to this read
        await transfer.proactor.on_lane(upload.run if casts else upload.start)


def _verify(chunk: Chunk, ranges: Ranges) -> None:
    for (move, start, _), (_, view) in zip(chunk.pieces, ranges, strict=True):
        if move.digest is not None:
            move.digest(start, view)
