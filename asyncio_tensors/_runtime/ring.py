"""The staging ring: fixed, page-aligned slots that all devices share.

Invariants:
- A slot is released only when nothing reads or writes it any more, a device included.
- Nobody waits for a slot, a peer, a loop or user code while holding one, so one slot is enough.
- Grants are first come, first served. A device never holds more than its share, and its
  requests do not hold up those of other devices.
"""

import mmap
import threading
import warnings
from array import array
from collections import Counter
from collections.abc import Callable, Collection

from .._core import DeviceError, Span, view_of
from .._native import Lanes
from .limiters import WaitQueue
from .memory import mapped_bytes, release_later, touch_pages

_SLOT_BYTES, _MOST_SLOT_BYTES = 4 << 20, 16 << 20
_USUAL_SLOTS = 16


class Slot:
    __slots__ = ("holder", "span", "view")

    def __init__(self, view: memoryview) -> None:
        self.view = view
        self.span = Span.of_bytes(view)
        self.holder: object = None


class Ring(WaitQueue[object, Slot]):
    """The slots, and the queue for them.

    A request is for one slot, and names the device that will hold it.

    Attributes:
        lanes: For uploads. There is one for each slot, so a stalled device holds up no other.
        wanted: Shows the core whether anybody is in line.
    """

    strict = False

    def __init__(self, nbytes: int, cpus: Collection[int] = ()) -> None:
        super().__init__()
        # Small rings get small slots, so that there are enough of them to overlap; large rings
        # get large ones, since each slot costs a fixed time.
        count = min(
            max(4, round(nbytes / _SLOT_BYTES)), max(_USUAL_SLOTS, nbytes // _MOST_SLOT_BYTES)
        )
        pages = max(1, nbytes // mmap.PAGESIZE)
        self.count = min(count, pages)
        self.slot_bytes = pages // self.count * mmap.PAGESIZE
        self.share = max(1, self.count - max(1, self.count // 4))
        self.lanes, self.wanted = Lanes(self.count, cpus), array("i", [0])
        self.pinned = False
        self._memory = view_of(mapped_bytes(self.count * self.slot_bytes, inherited=False))
        self.nbytes = len(self._memory)
        self._free = [
            Slot(self._memory[start : start + self.slot_bytes])
            for start in range(0, self.nbytes, self.slot_bytes)
        ]
        self._held: Counter[object] = Counter()
        self._returned = threading.Condition(self._lock)
        self._pinning = threading.Lock()
        self.pin_tried = False
        self._unpin: Callable[[], None] | None = None

    @property
    def in_use(self) -> int:
        with self._lock:
            return self._held.total()

    def pin(self, register: Callable[[Span], Callable[[], None]]) -> None:
        """Page-lock the ring, once. This blocks.

        `register` gives the function that undoes it, which keeps the memory mapped until then.
        """
        with self._pinning:
            if self.pin_tried:
                return
            self._touch_free_slots()
            try:
                self._unpin = register(Span.of_bytes(self._memory))
                self._if_dropped = release_later(self, self._unpin)
                self.pinned = True
            except DeviceError as error:
                warnings.warn(
                    f"could not pin the {self.nbytes:,}-byte staging ring ({error}); "
                    "transfers will use pageable memory, which is slower",
                    RuntimeWarning,
                    stacklevel=1,
                )
            finally:
                self.pin_tried = True

    def _touch_free_slots(self) -> None:
        with self._lock:
            slots, self._free = self._free, []
        try:
            for slot in slots:
                touch_pages(slot.view)
        finally:
            with self._lock:
                self._free += slots
            self._serve()

    def _take(self, request: object) -> Slot | None:
        if not self._free or self._held[request] >= self.share:
            return None
        slot = self._free.pop()
        slot.holder = request
        self._held[request] += 1
        return slot

    def _serve(self) -> None:
        super()._serve()
        with self._lock:
            self.wanted[0] = bool(self.line)

    def _exhausted(self) -> bool:
        return not self._free

    def release(self, grant: Slot) -> None:
        with self._lock:
            self._held[grant.holder] -= 1
            if not self._held[grant.holder]:
                del self._held[grant.holder]
            grant.holder = None
            self._free.append(grant)
            if not self._held:
                self._returned.notify_all()
        if self.line:
            self._serve()

    def close(self) -> None:
        """Wait for the copies that still hold slots, then unpin and free the memory."""
        with self._lock:
            self._returned.wait_for(lambda: not self._held)
        self.lanes.close()
        if self._unpin is not None:
            self._if_dropped.detach()
            self._unpin()
        self._unpin, self.pinned = None, False
        self._free.clear()
        self._memory = view_of(b"")
