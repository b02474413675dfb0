"""Results in page-locked host memory.

torch's `non_blocking=True` keeps no reference to pinned memory that it did not allocate, and does
not say which stream reads it. So a dropped block is neither reused nor freed until every GPU that
is in use has finished all that was queued before the drop. One wait, on a thread of its own,
serves many blocks. Pinning is slow, so those blocks then go to a cache.
"""

import os
import threading
import warnings
import weakref
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any, NamedTuple

from .._core import DeviceError, DType, HostArray, Shape, Span
from .._runtime import HUGE_PAGE, mapped_bytes, set_inherited, start_bare_thread, touch_pages
from .base import Consumer, strided_bytes
from .cuda import Cuda
from .host import HOST, Allocation, Host

CACHE_BYTES = 512 << 20
_SWEEP_BYTES, _SWEEP_BLOCKS = 16 << 20, 64
"""Dropped blocks are worth a wait for the GPUs once there are this many."""


class _Block(NamedTuple):
    """Up to `HUGE_PAGE`, one of CuPy's pinned pool; else a mapping that was pinned here."""

    owner: Any
    address: int
    nbytes: int


def _size_class(nbytes: int) -> int:
    """Up to an eighth more, so that batches of about one size can use each other's blocks."""
    return nbytes if nbytes > CACHE_BYTES else nbytes + -nbytes % (1 << nbytes.bit_length() - 4)


class Pinned(Host):
    name = "pinned"
    pinned = True
    instant = False

    def __init__(self, cuda: Cuda, gpus_in_use: Callable[[], Iterable[int]]) -> None:
        """Memory is pinned for every GPU, but that takes the context of one."""
        self._cuda = cuda
        self._gpus_in_use = gpus_in_use
        self._process = os.getpid()
        self._dropped: list[_Block] = []  # finalizers append to it, and a sweep cuts its front
        self._sweeping = threading.Lock()
        self._idle: list[_Block] = []  # the oldest first
        self._lock = threading.Lock()

    def empty(
        self, shape: Shape, dtype: DType, consumer: Consumer, strides: Shape | None = None
    ) -> HostArray:
        nbytes = max(1, strided_bytes(shape, dtype, strides))
        try:
            block = self._take(nbytes)
        except DeviceError as error:
            message = f"could not pin memory, so it will be pageable, and slower to copy: {error}"
            warnings.warn(message, RuntimeWarning, stacklevel=1)
            return HOST.empty(shape, dtype, consumer, strides)
        allocation = Allocation(self, block.owner, block.address, nbytes)
        weakref.finalize(allocation, self._drop, block).atexit = False
        return allocation.array(shape, dtype, strides)

    def _take(self, nbytes: int) -> _Block:
        if self._dropped_bytes() > CACHE_BYTES:  # the GPUs are far behind: backpressure
            self._sweep()
        if nbytes <= HUGE_PAGE:  # CuPy's pool rounds up to a power of two, but is quick
            with self._cuda.selected():
                pooled = self._cuda.cupy.cuda.alloc_pinned_memory(nbytes)
            return _Block(pooled, pooled.ptr, nbytes)
        nbytes = _size_class(nbytes)
        with self._lock:
            for place in reversed(range(len(self._idle))):
                if self._idle[place].nbytes == nbytes:
                    set_inherited(self._idle[place].owner, True)
                    return self._idle.pop(place)
        touch_pages(memory := mapped_bytes(nbytes))
        self._cuda.register(span := Span.of(memory))
        return _Block(memory, span.address, nbytes)

    def _dropped_bytes(self) -> int:
        return sum([block.nbytes for block in self._dropped])

    def _due(self) -> bool:
        return len(self._dropped) >= _SWEEP_BLOCKS or self._dropped_bytes() >= _SWEEP_BYTES

    def _drop(self, block: _Block) -> None:
        """A finalizer, which may run on any thread and under any lock."""
        self._dropped.append(block)
        if self._process == os.getpid() and not self._sweeping.locked() and self._due():
            start_bare_thread(self._sweep_while_due)

    def _sweep_while_due(self) -> None:
        with suppress(DeviceError):  # the blocks then stay as they are, until the next drop
            while self._due():
                self._sweep()

    def _sweep(self) -> None:
        with self._sweeping:
            if self._due():
                count = len(self._dropped)
                self._cuda.synchronize(self._gpus_in_use())
                self._keep([block for block in self._dropped[:count] if block.nbytes > HUGE_PAGE])
                del self._dropped[:count]

    def _keep(self, blocks: list[_Block]) -> None:
        for block in blocks:  # or each fork would copy it, as Linux does with what is pinned
            set_inherited(block.owner, False)
        surplus = [block for block in blocks if block.nbytes > CACHE_BYTES]
        with self._lock:
            self._idle += [block for block in blocks if block.nbytes <= CACHE_BYTES]
            while sum(block.nbytes for block in self._idle) > CACHE_BYTES:
                surplus.append(self._idle.pop(0))
        for block in surplus:
            self._cuda.unregister(Span.of(block.owner))
