"""The write loop: from any memory into any sink. It runs the ring backwards."""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass

from .._core.buffers import gather_bytes
from .._runtime.futures import Future
from .._runtime.memory import HUGE_PAGE, scratch
from .._runtime.pacing import Pacer
from .._runtime.ring import Ring, Slot
from .._runtime.tasks import complete, join, spawn, stop
from .._streams.base import Sink
from .context import Route, Transfer
from .plan import Piece, Plan, lay_out, payload_bytes

_CHUNKS_AHEAD = 3


@dataclass(slots=True)
class _Chunk:
    """`views` may be written once `ready` is done. They lie in `held`, if that is set."""

    payload: int
    views: list[memoryview]
    ready: Future[None] | None = None
    held: tuple[Ring, Slot] | None = None

    def release(self) -> None:
        if self.held is not None:
            (ring, slot), self.held = self.held, None
            ring.release(slot)


def _download(route: Route, slot: Slot, pieces: list[Piece]) -> _Chunk:
    views, pairs = lay_out(pieces, slot)
    ready = route.stream.copy([(twin, block) for block, twin in pairs])
    return _Chunk(payload_bytes(pieces), views, ready, (route.ring, slot))


async def _download_into(
    transfer: Transfer, route: Route, pieces: list[Piece], private: memoryview
) -> None:
    chunk = _download(route, await transfer.slot(route), pieces)
    try:
        assert chunk.ready is not None
        await complete(chunk.ready)
        await join(transfer.proactor.workers.submit(gather_bytes, private, chunk.views))
    finally:
        chunk.release()


async def _next_chunk(
    transfer: Transfer, sink: Sink, plan: Plan, origin: int, *, patient: bool
) -> _Chunk | None:
    """Only a `patient` caller, who holds no slot, may wait for one.

    `origin` is where the plan's offset 0 lies in the sink.
    """
    via = plan.pieces[0].part.via
    if via is None:
        # The page cache fills faster, in huge pages, if no write ends inside one.
        end = plan.pieces[0].offset + sink.chunk_bytes
        end -= (origin + end) % min(HUGE_PAGE, sink.chunk_bytes)
        pieces = plan.chunk(2 * sink.chunk_bytes, end)
        return _Chunk(payload_bytes(pieces), [piece.view() for piece in pieces])
    route = await transfer.route(via)
    if not sink.local:  # a slot must not wait for a peer, so its bytes move on to private memory
        pieces = plan.chunk(route.ring.slot_bytes)
        private = scratch(sum(piece.nbytes for piece in pieces))
        ready = spawn(_download_into, transfer, route, pieces, private)
        return _Chunk(payload_bytes(pieces), [private], ready)
    slot = await transfer.slot(route) if patient else route.ring.try_acquire(via)
    return None if slot is None else _download(route, slot, plan.chunk(route.ring.slot_bytes))


async def write_plan(
    transfer: Transfer, sink: Sink, plan: Plan, moved: Callable[[int], object]
) -> None:
    """Write every piece, in order. While one chunk is written, the next ones download."""
    ahead: deque[_Chunk] = deque()
    pacer = Pacer()
    origin = sink.written - plan.pieces[0].offset if plan.pieces else 0
    try:
        while plan.pieces or ahead:
            while plan.pieces and len(ahead) < _CHUNKS_AHEAD:
                patient = not any(chunk.held for chunk in ahead)
                chunk = await _next_chunk(transfer, sink, plan, origin, patient=patient)
                if chunk is None:
                    break
                ahead.append(chunk)
            chunk = ahead[0]
            if chunk.ready is not None:
                await transfer.device(chunk.ready)
            await sink.write(chunk.views)
            ahead.popleft().release()
            moved(chunk.payload)
            if plan.pieces:
                await pacer.step()
    finally:
        if ahead:
            await _give_up(ahead)


async def _give_up(ahead: deque[_Chunk]) -> None:
    try:
        await stop(chunk.ready for chunk in ahead if chunk.ready is not None)
    finally:
        for chunk in ahead:
            chunk.release()
