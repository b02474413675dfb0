"""The write loop: from any memory into any sink. It runs the ring backwards."""

from contextlib import aclosing
from dataclasses import replace
from functools import partial
from itertools import accumulate, pairwise

from .._core import Ranges
from .._devices import Copy, DeviceBackend
from .._io import PIECE_BYTES, MemoryStore, Sink, StoreSink
from .._native import crc_join
from .._runtime import HUGE_PAGE, Future, Prefetcher, Slot, finished, pace, scratch
from .plan import Chunk, Plan
from .read import BULK_BYTES
from .staging import Lease
from .transfer import Transfer

_CHUNKS_AHEAD = 3


async def write_plan(transfer: Transfer, sink: Sink, plan: Plan, *, counted: bool = True) -> None:
    """Write all of a plan, in order, and leave it empty. Its offsets may have any origin."""
    if not plan.pieces:
        return
    write = _Write(transfer, sink, plan, counted)
    if not sink.local:
        await write.to_peer()
    elif plan.devices or plan.nbytes > PIECE_BYTES:
        await transfer.proactor.on_lane(write.to_local)
    else:
        await write.to_local()


def _reversed(copy: Copy) -> Copy:
    if len(copy) == 2:
        return copy[1], copy[0]
    array, slot, cast = copy
    return slot, array, cast._replace(into=cast.out_of, out_of=cast.into)


class _Write:
    def __init__(self, transfer: Transfer, sink: Sink, plan: Plan, counted: bool) -> None:
        self._transfer = transfer
        self._sink = sink
        self._plan = plan
        self._counted = counted
        self._origin = sink.written - self._next_offset()

    def _next_offset(self) -> int:
        move, start, _ = self._plan.pieces[0]
        return move.offset + start

    def _room(self, device: DeviceBackend | None) -> int:
        if device is not None:
            return self._transfer.ring(device).slot_bytes
        # The page cache fills faster, in huge pages, if no write ends inside one.
        most = self._transfer.meter.at_once(self._sink.chunk_bytes)
        return most - (self._origin + self._next_offset() + most) % min(HUGE_PAGE, most)

    async def _write(self, chunk: Chunk, ranges: Ranges) -> None:
        views = [view for _, view in ranges]
        if any(move.sum for move, _, _ in chunk.pieces):
            crcs = await self._sink.write_summed(views)
            for (move, start, stop), crc in zip(chunk.pieces, crcs, strict=True):
                if move.sum is not None:
                    move.sum.crc = crc_join(move.sum.crc, crc, stop - start)
        else:
            await self._sink.write(views)
        if self._counted:
            self._transfer.meter.add(chunk.payload)
        if self._plan.pieces:
            await pace()

    async def to_local(self) -> None:
        """While one slot is written, the device fills the next."""
        if self._plan.nbytes > BULK_BYTES and not self._plan.devices:
            await self._transfer.proactor.leave_workers()
        waiting: list[tuple[Slot, Chunk, Ranges]] = []

        async def flush() -> None:
            if waiting:
                slot, chunk, ranges = waiting.pop()
                lease.settle(slot)
                await self._write(chunk, ranges)

        with Lease(self._transfer) as lease:
            while chunk := self._plan.take(self._room):
                if chunk.device is None:
                    await flush()
                    lease.release()
                    await self._write(chunk, chunk.buffers())
                    continue
                if not waiting or (slot := lease.spare_slot(chunk.device)) is None:
                    await flush()
                    slot = await lease.next_slot(chunk.device)
                ranges = chunk.lay_out(slot.view)
                pairs = chunk.copies(ranges, self._transfer.overflow, self._sink.label)
                lease.copy(list(map(_reversed, pairs)))
                await flush()
                waiting.append((slot, chunk, ranges))
            await flush()

    async def _download(self, chunk: Chunk) -> tuple[Chunk, Ranges]:
        private = MemoryStore(view := scratch(chunk.nbytes), self._sink.label)
        sink = StoreSink(private, self._transfer.proactor)
        plan = Plan((replace(move, sum=None), start, stop) for move, start, stop in chunk.pieces)
        await _Write(self._transfer, sink, plan, False).to_local()
        ends = accumulate((stop - start for _, start, stop in chunk.pieces), initial=0)
        return chunk, [(chunk.start + start, view[start:stop]) for start, stop in pairwise(ends)]

    def _start_next(self) -> Future[tuple[Chunk, Ranges]] | None:
        if (chunk := self._plan.take(self._room)) is None:
            return None
        if chunk.device is None:
            return finished((chunk, chunk.buffers()))
        return self._transfer.proactor.start_lane(partial(self._download, chunk))

    async def to_peer(self) -> None:
        """A slot must not wait for a peer, so lanes download ahead, into private memory."""
        async with aclosing(Prefetcher(self._start_next, _CHUNKS_AHEAD)) as chunks:
            async for chunk, ranges in chunks:
                await self._write(chunk, ranges)
