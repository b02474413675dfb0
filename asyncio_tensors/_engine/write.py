"""The write loop: from any memory into any sink, in order, a chunk at a time.

Files are not written through a mapping, though that is faster: a full disk could kill the process.
"""

from contextlib import aclosing
from functools import partial

from .._devices import DeviceBackend
from .._io import PIECE_BYTES, Sink
from .._native import copy_bytes, crc_join
from .._runtime import HUGE_PAGE, Future, Prefetcher, finished, pace
from .download import download
from .plan import Chunk, Plan
from .transfer import Transfer

_CHUNKS_AHEAD = 3


async def write_plan(transfer: Transfer, sink: Sink, plan: Plan) -> None:
    """Write all of a plan, in order, and leave it empty. Its offsets may have any origin."""
    total, written, proactor = plan.nbytes, sink.written, transfer.proactor

    def room(device: DeviceBackend | None) -> int:
        if device is not None:
            return transfer.ring(device).slot_bytes
        # The page cache fills faster, in huge pages, if no write ends inside one.
        most = transfer.meter.at_once(sink.chunk_bytes)
        return most - (written + total - plan.nbytes + most) % min(HUGE_PAGE, most)

    async def write(chunk: Chunk, views: list[memoryview]) -> None:
        if any(move.sum for move, _, _ in chunk.pieces):
            crcs = await sink.write_summed(views)
            for (move, start, stop), crc in zip(chunk.pieces, crcs, strict=True):
                if move.sum is not None:
                    move.sum.crc = crc_join(move.sum.crc, crc, stop - start)
        else:
            await sink.write(views)
        transfer.meter.add(chunk.payload)
        if plan.pieces:
            await pace()

    def start_next() -> Future[tuple[Chunk, list[memoryview]]] | None:
        if (chunk := plan.take(room)) is None:
            return None
        if chunk.device is None:
            return finished((chunk, [view for _, view in chunk.lay_out()]))
        return proactor.start_lane(partial(_in_private, transfer, chunk, sink.label))

    if sink.local and total and (plan.devices or total > PIECE_BYTES):
        await proactor.on_lane(download, transfer, plan.chunks(room), sink.label, write)
    elif plan.devices:
        async with aclosing(Prefetcher(start_next, _CHUNKS_AHEAD)) as chunks:
            async for chunk, views in chunks:
                await write(chunk, views)
    else:
        for chunk in plan.chunks(room):
            await write(chunk, [view for _, view in chunk.lay_out()])


async def _in_private(
    transfer: Transfer, chunk: Chunk, label: str
) -> tuple[Chunk, list[memoryview]]:
    """A slot must not wait for a peer, so lanes download ahead, into private memory."""
    private = [view for _, view in chunk.lay_out()]

    async def keep(arrived: Chunk, views: list[memoryview]) -> None:
        for (move, _, _), target, view in zip(arrived.pieces, private, views, strict=True):
            if move.device is not None:
                copy_bytes(target, view)

    await download(transfer, [chunk], label, keep)
    return chunk, private
