"""The way to a device: the core fills slots from files or memory, and has the device copy them.

An upload runs in rounds. Each takes slots and streams, is one job of the core, and gives them back
once the device has stopped. A round ends early when somebody waits for a slot.
"""

from bisect import bisect_right
from collections.abc import Callable
from functools import partial
from time import perf_counter
from typing import NamedTuple

from .._core import Span
from .._devices import Copies, DeviceBackend, Stream
from .._native import (
    MOST_SEATS,
    DriverError,
    Extent,
    Part,
    Slots,
    Uploaded,
    UploadJob,
    Uploads,
)
from .._runtime import Future, Ring, Slot, current_lane, release_frames, wait_or_cancel
from .callbacks import CALLBACK_DRIVER, Callbacks
from .plan import Chunk, Move, Piece, copies_of
from .transfer import Transfer

_SHORT_ROUND = 16
"""How often a round fills each slot, if it got fewer than it could use, before it asks again."""


class Route(NamedTuple):
    """A device, and whether its own driver will do. That neither rearranges nor casts."""

    device: DeviceBackend
    driven: bool

    @staticmethod
    def of(device: DeviceBackend, *moves: Move) -> "Route":
        plain = all(
            isinstance(move.memory, Span) and move.memory.flat and move.conversion.cast is None
            for move in moves
        )
        return Route(device, plain and device.driver is not None)


class Upload:
    """Pieces for one route, which up to `width` lanes move through up to `slots` slots.

    Args:
        uncached: Gives the extents of a source's range that bypass the page cache, if those are
            to be read.
        summed: Pieces that have a digest are yet to be shown to it.
    """

    def __init__(
        self,
        transfer: Transfer,
        route: Route,
        label: str,
        width: int = 1,
        slots: int = 1,
        uncached: Callable[[int, int], list[Extent]] | None = None,
        *,
        summed: bool = True,
    ) -> None:
        self.chunk = Chunk(route.device)
        self._transfer, self._route, self._label = transfer, route, label
        self._uncached, self._summed = uncached, summed
        self._width = min(width, MOST_SEATS)
        self._most_slots = min(slots, 2 * self._width)
        self._table = Uploads()
        self._starts: list[int] = []
        self._done = 0

    def add(self, piece: Piece, source: Extent) -> None:
        move, start, stop = piece
        assert isinstance(move.memory, Span)
        # For callbacks, a target is an offset among all the pieces' bytes.
        self._starts.append(self.chunk.nbytes)
        target = move.memory.address + start if self._route.driven else self.chunk.nbytes
        granule = move.conversion.granule if move.conversion.cast else 1
        direct = self._uncached and self._uncached(move.offset + start, stop - start)
        fd = direct[0].place if direct and isinstance(direct[0].place, int) else -1
        self._table.add(source, target, granule, self._summed and move.digest is not None, fd)
        self.chunk.add(piece)

    def start(self) -> Future[list[Part]]:
        return self._transfer.proactor.start_lane(self.run)

    async def run(self) -> list[Part]:
        """On a lane: upload it all, and give the parts that were summed."""
        parts = []
        while self._done < self.chunk.nbytes:
            done = await wait_or_cancel(await self._begin())
            self._done += done.nbytes
            parts += done.parts
            self._transfer.pool.add("source_wait", done.filling)
        return parts

    async def leave_running(self) -> None:
        """On a lane: begin an upload that fits one slot, and leave the transfer to wait for it."""
        self._transfer.track(await self._begin(awaited=False))

    async def _begin(self, *, awaited: bool = True) -> Future[Uploaded]:
        transfer, device = self._transfer, self._route.device
        transfer.check()
        ring, began = await transfer.pinned_ring(device), perf_counter()
        needed = min(self._most_slots, (self.chunk.nbytes - self._done) // ring.slot_bytes + 1)
        held = _Round(transfer, device, ring, await ring.acquire(device))
        lane, waiters = current_lane(), transfer.proactor.waiters
        assert lane is not None
        threads = lane.threads
        try:
            transfer.pool.add("device_wait", perf_counter() - began)
            while len(held.slots) < needed and (slot := ring.try_acquire(device)):
                held.slots.append(slot)
            while len(held.streams) < min(self._width, len(held.slots)):
                if (stream := device.spare_stream(waiters)) is None:
                    await lane.move_to(waiters)  # a device may stall
                held.streams.append(stream or device.stream(waiters))
            if not self._route.driven:
                held.callbacks = [Callbacks(stream, self._copies) for stream in held.streams]
            short = len(held.slots) < needed
            steps = _SHORT_ROUND * len(held.slots) if short else self.chunk.nbytes
            job = held.job(self._table, self._done, steps)
            assert awaited or job.steps == 1
            if awaited and job.steps == 1:
                if device.gpu is not None or not self._route.driven:
                    await lane.move_to(waiters)
                held.run_here(job)
            else:
                held.start(job, self.chunk)
        except BaseException:
            held.give_back()
            raise
        finally:
            lane.threads = threads
        return held

    def _copies(self, target: int, address: int, nbytes: int) -> Copies:
        index = bisect_right(self._starts, target) - 1
        piece = self.chunk.within(index, target - self._starts[index], nbytes)
        slot = Span(address, (nbytes,), (1,), None)
        # A cast is refused now, before it can fail a device's stream and the copies there.
        return [
            copy if len(copy) == 2 else (copy[0], copy[1], copy[2].screened(copy[1]))
            for copy in copies_of(piece, slot, self._transfer.overflow, self._label)
        ]


class _Round(Future[Uploaded]):
    """It is done only once the device has stopped, and its slots have gone back."""

    def __init__(self, transfer: Transfer, device: DeviceBackend, ring: Ring, slot: Slot) -> None:
        super().__init__()
        self.slots = [slot]
        self.streams: list[Stream] = []
        self.callbacks: list[Callbacks] = []
        self._transfer, self._device, self._ring = transfer, device, ring
        self._job: Future[Uploaded] | None = None

    def job(self, table: Uploads, skip: int, steps: int) -> UploadJob:
        ring, driver = self._ring, CALLBACK_DRIVER if self.callbacks else self._device.driver
        assert driver is not None
        seats = [each.handles for each in self.callbacks or self.streams]
        rows = []
        for number, slot in enumerate(self.slots):
            stream, *events = seats[number % len(seats)]
            rows.append((slot.span.address, stream, events[number // len(seats)]))
        slots = Slots(rows, ring.slot_bytes, len(seats), ring.wanted)
        return UploadJob(driver, table, skip, steps, slots)

    def start(self, upload: UploadJob, kept: object) -> None:
        """`kept` has the arrays, which must stay until the device has stopped."""
        self._job = job = self._transfer.proactor.submit(upload, self._ring.lanes)
        job.on_done(partial(self._ended, job, kept))

    def run_here(self, upload: UploadJob) -> None:
        """Instead of `start`: do it on this thread, which is quicker for one slot."""
        job = Future[Uploaded]()
        try:
            job.finish(upload.run())
        except Exception as error:
            job.fail(error)
        self._ended(job, None)

    def cancel(self) -> None:
        if (job := self._job) is not None:
            job.cancel()
            for each in self.callbacks:
                each.abandon()

    def give_back(self) -> None:
        """With nothing queued on its streams."""
        callbacks, self.callbacks, self._job = self.callbacks, [], None
        for each in callbacks:
            each.close()
        while self.streams:
            self.streams.pop().put_back()
        while self.slots:
            self._ring.release(self.slots.pop())

    def _ended(self, job: Future[Uploaded], kept: object) -> None:
        if job.error is None:
            self._transfer.pool.add("device_wait", job.result().waiting)
            self.give_back()
            self.finish(job.result())
        else:
            self._transfer.proactor.waiters.submit_or_run(self._stop, job.error, kept)

    def _stop(self, error: BaseException, kept: object) -> None:
        """Wait for the copies that a failed job has left."""
        if isinstance(error, DriverError):
            raised = [each.error for each in self.callbacks if each.error is not None]
            error = raised[0] if raised else self._device.driver_error(error.code)
        while self.streams:
            try:
                self.streams.pop().close()
            except Exception as later:
                release_frames(later)
        self.give_back()
        self.fail(error)
