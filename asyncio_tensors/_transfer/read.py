"""The read loop: from any source into any memory."""

from collections.abc import Callable
from functools import partial

from .._core.errors import TruncatedError
from .._core.text import quote
from .._runtime.pacing import Pacer
from .._runtime.tasks import join, together
from .context import Route, Transfer
from .cursor import Cursor, EndOfDataError
from .plan import Piece, Plan, lay_out, payload_bytes

LANE_BYTES = 4 << 20
"""The least that is worth a lane of its own."""
_LEAST_SHARED_BYTES = 16 << 20


def cut_short(label: str, name: str | None, offset: int, nbytes: int, end: int) -> TruncatedError:
    return TruncatedError(
        f"{label}: the data ends at offset {end:,}, but tensor {quote(name)} takes {nbytes:,} "
        f"bytes from offset {offset:,}: expected {offset + nbytes:,} bytes, found {end:,}"
    )


async def read_plan(
    transfer: Transfer, cursor: Cursor, plan: Plan, moved: Callable[[int], object]
) -> None:
    """Read every piece. Copies from the ring may still be on the transfer's streams afterwards."""
    count = max(1, min(cursor.source.lanes, plan.nbytes // LANE_BYTES))
    lanes = list(plan.split(count))

    async def work(index: int) -> None:
        own = cursor.fork(index) if index else cursor
        while True:
            await _read_lane(transfer, own, lanes[index], moved, shared=count > 1)
            longest = max(lanes, key=lambda lane: lane.nbytes)
            if longest.nbytes < LANE_BYTES or not cursor.source.local:
                return
            lanes[index] = longest.give_away_half()

    await together([partial(work, index) for index in range(count)])


async def _read_lane(
    transfer: Transfer, cursor: Cursor, plan: Plan, moved: Callable[[int], object], *, shared: bool
) -> None:
    pacer = Pacer()
    while plan.pieces:
        chunk: list[Piece] = []
        via = plan.pieces[0].part.via
        try:
            if via is None:
                room = cursor.source.chunk_bytes
                if shared and cursor.source.local:  # leave some for a lane that finishes early
                    room = min(room, max(_LEAST_SHARED_BYTES, plan.nbytes // 2))
                chunk += plan.chunk(room)
                await _fill(cursor, chunk, [piece.view() for piece in chunk])
            else:
                route = await transfer.route(via)
                if not plan.pieces:  # another lane has taken the rest
                    return
                room = route.ring.slot_bytes
                if cursor.source.local:
                    chunk += plan.chunk(room)
                else:  # wait for the peer first, and take a slot only for what has come
                    end = await cursor.at_hand(plan.pieces[0].offset, plan.run_end(room))
                    chunk += plan.chunk(room, end)
                await _upload(transfer, route, cursor, chunk)
        except EndOfDataError as end:
            part = next(
                piece.part
                for piece in (*chunk, *plan.pieces)
                if piece.offset + piece.nbytes > end.offset
            )
            label = cursor.source.label
            raise cut_short(label, part.name, part.offset, part.span.nbytes, end.offset) from None
        moved(payload_bytes(chunk))
        await pacer.step()


def _verify(filled: list[tuple[Piece, memoryview]]) -> None:
    for piece, view in filled:
        if piece.part.digest is not None:
            piece.part.digest.add(piece.start, view)


async def _fill(cursor: Cursor, chunk: list[Piece], views: list[memoryview]) -> None:
    filled = list(zip(chunk, views, strict=True))
    await cursor.read_ranges([(piece.offset, view) for piece, view in filled])
    if any(piece.part.digest for piece in chunk):
        await join(cursor.source.proactor.workers.submit(_verify, filled))


async def _upload(transfer: Transfer, route: Route, cursor: Cursor, chunk: list[Piece]) -> None:
    route.stream.check()
    slot = await transfer.slot(route)
    try:
        views, copies = lay_out(chunk, slot)
        await _fill(cursor, chunk, views)
    except BaseException:
        route.ring.release(slot)
        raise
    route.stream.copy(copies, then=partial(route.ring.release, slot))
