"""A downloading lane's lease on the staging ring: a stream of one device, and up to two slots.

While the device fills one slot, the lane empties the other. A lane keeps its slots from
one chunk to the next, and gives them back as soon as somebody waits for one.
"""

from functools import partial
from time import perf_counter
from typing import Any, Self

from .._core import blocked_since
from .._devices import Copies, DeviceBackend, Fence, Stream
from .._runtime import Ring, Slot, Workers, current_lane
from .transfer import Transfer


class Lease:
    """A lane's device stream and staging slots.

    Use it on a lane, with `with`. Call `release` before waiting for anything but the device.
    """

    _ring: Ring
    _stream: Stream
    _threads: Workers
    """The lane's own, which it goes back to."""

    def __init__(self, transfer: Transfer) -> None:
        self._transfer = transfer
        self._device: DeviceBackend | None = None
        self._slots: list[Slot] = []  # the one in hand is last
        self._fences: dict[Slot, tuple[Fence | None, Copies]] = {}  # the arrays must stay too
        self._waited = 0.0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, *_: object) -> None:
        if kind is not None and self._device is not None:
            self._stream.abandon()
        self.release()

    def settle(self, slot: Slot) -> None:
        """Wait until the device has finished with a slot."""
        if slot in self._fences and (fence := self._fences[slot][0]) is not None:
            began = perf_counter()
            fence()
            del self._fences[slot]
            self._waited += blocked_since(began)

    def spare_slot(self, device: DeviceBackend) -> Slot | None:
        """A slot other than the one in hand, if that takes no waiting in line."""
        if device is not self._device or self._ring.line:
            return None
        if len(self._slots) == 2:
            self._slots.reverse()
            self.settle(self._slots[-1])
        elif slot := self._ring.try_acquire(device):
            self._slots.append(slot)
        else:
            return None
        return self._slots[-1]

    async def next_slot(self, device: DeviceBackend) -> Slot:
        if (slot := self.spare_slot(device)) is not None:
            return slot
        if device is self._device and not self._ring.line:
            self.settle(self._slots[-1])
            return self._slots[-1]
        self.release()
        transfer, lane = self._transfer, current_lane()
        assert lane is not None
        transfer.check()
        ring, began = await transfer.pinned_ring(device), perf_counter()
        slot = await ring.acquire(device)
        try:
            self._waited += perf_counter() - began
            self._threads = lane.threads
            await lane.move_to(transfer.proactor.waiters)  # a device may stall
            self._stream = device.stream(transfer.proactor.waiters)
        except BaseException:
            ring.release(slot)
            raise
        self._device, self._ring, self._slots = device, ring, [slot]
        return slot

    def copy(self, copies: Copies) -> None:
        """Queue copies to the slot in hand."""
        self._fences[self._slots[-1]] = None, copies
        self._stream.copy(copies)
        self._fences[self._slots[-1]] = self._stream.record(), copies

    def release(self) -> None:
        """The slots go back to the ring once their copies are over. This does not wait for that."""
        if self._device is not None:
            finish = partial(_finish, self._stream, self._ring, self._slots, self._fences)
            self._device, self._slots, self._fences = None, [], {}
            self._transfer.finish_later(self._stream, finish)
            self._transfer.pool.add("device_wait", self._waited)
            self._waited = 0
            if (lane := current_lane()) is not None:
                lane.threads = self._threads


def _finish(stream: Stream, ring: Ring, slots: list[Slot], kept: dict[Slot, Any]) -> None:
    try:
        stream.close()
    finally:
        kept.clear()
        for slot in slots:
            ring.release(slot)
