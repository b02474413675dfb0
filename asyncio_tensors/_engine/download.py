"""The way from a device: it copies each chunk into a slot of the ring, which a lane then empties.

Host arrays that are strided, or are cast, are packed in the same way.
"""

from collections import deque
from collections.abc import Awaitable, Callable, Iterable
from time import perf_counter

from .._core import blocked_since
from .._devices import Copy, Stream
from .._runtime import Ring, Slot, current_lane
from .plan import Chunk
from .transfer import Transfer


def _reversed(copy: Copy) -> Copy:
    if len(copy) == 2:
        return copy[1], copy[0]
    array, slot, cast = copy
    return slot, array, cast._replace(into=cast.out_of, out_of=cast.into)


class Download:
    """A chunk that holds a slot, and until it has arrived there, a stream of its device."""

    def __init__(self, transfer: Transfer, chunk: Chunk, ring: Ring, slot: Slot) -> None:
        self.chunk, self.ring = chunk, ring
        self._transfer, self._slot = transfer, slot
        self._ranges = chunk.lay_out(slot.view)
        self._stream: Stream | None = None

    def begin(self, label: str) -> None:
        assert self.chunk.device is not None
        copies = self.chunk.copies(self._ranges, self._transfer.overflow, label)
        self._stream = self.chunk.device.stream(self._transfer.proactor.waiters)
        self._stream.copy(list(map(_reversed, copies)))
        self._fence = self._stream.record()

    def wait(self) -> list[memoryview]:
        """Block until it has arrived, and give each piece's bytes."""
        assert self._stream is not None
        began = perf_counter()
        self._fence()
        self._transfer.pool.add("device_wait", blocked_since(began))
        self._stream.put_back()
        self._stream = None
        return [view for _, view in self._ranges]

    def release(self) -> None:
        """The slot goes back to the ring once the device has stopped. This does not wait."""
        if (stream := self._stream) is None:
            self.ring.release(self._slot)
            return

        def finish() -> None:
            try:
                stream.close()
            finally:
                self.ring.release(self._slot)

        stream.abandon()
        self._transfer.finish_later(stream, finish)


async def download(
    transfer: Transfer,
    chunks: Iterable[Chunk],
    label: str,
    consume: Callable[[Chunk, list[memoryview]], Awaitable[None]],
) -> None:
    """On a lane: give `consume` each chunk's bytes, in order. It must not wait for a peer.

    Meanwhile the device fills a second slot with the next, unless somebody waits for one.
    """
    lane, held = current_lane(), deque[Download]()
    assert lane is not None
    threads = lane.threads

    async def flush(keep: int = 0) -> None:
        while len(held) > keep:
            await consume(held[0].chunk, held[0].wait())
            held.popleft().release()

    try:
        for chunk in chunks:
            device, slot = chunk.device, None
            if held and held[0].chunk.device is device and not (ring := held[0].ring).line:
                slot = ring.try_acquire(device)
            if slot is None:
                await flush()
                if device is None:
                    lane.threads = threads
                    await consume(chunk, [view for _, view in chunk.lay_out()])
                    continue
                transfer.check()
                ring, began = await transfer.pinned_ring(device), perf_counter()
                if (slot := ring.try_acquire(device)) is None:
                    lane.threads = threads
                    slot = await ring.acquire(device)
                    transfer.pool.add("device_wait", perf_counter() - began)
            held.append(Download(transfer, chunk, ring, slot))
            await lane.move_to(transfer.proactor.waiters)  # a device may stall
            held[-1].begin(label)
            await flush(keep=1)
        await flush()
    finally:
        lane.threads = threads
        while held:
            held.pop().release()
