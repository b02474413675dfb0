"""Host memory that fills fast, for results and for buffers.

Fresh 4 KiB pages fill several times slower than huge pages, and those slower than pages that were
used a moment ago. So an array of ordinary size is a block, cut from an arena of huge pages, and a
block that is dropped goes to a cache of `CACHE_BYTES`, or else back to the system.

A block is reused only once its lease has been finalized. The lease is the base of the array, so
every view, memoryview and export keeps it alive, and no weak reference can bring it back.
"""

import _thread
import math
import mmap
import os
import sys
import threading
import weakref
from bisect import bisect_left, insort
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from .._core import DType, HostArray, Shape, address_of, view_of

HUGE_PAGE = 2 << 20
CACHE_BYTES = 64 << 20
SHARED_BYTES = 2 << 20
"""The most that results may share, since each of them keeps all of it alive."""
_LEAST_BLOCK, _MOST_BLOCK = 64 << 10, 32 << 20
_ARENA_BYTES = 64 << 20
_MADV_WIPEONFORK, _MADV_KEEPONFORK = 18, 19
_BYTE = np.dtype(np.uint8)
_MAX_MAPPINGS = 8192  # each takes three of the 65,530 areas that Linux allows a process
_mappings: weakref.WeakSet[mmap.mmap] = weakref.WeakSet()


def _advise(mapping: mmap.mmap, advice: str, start: int, nbytes: int) -> None:
    if hasattr(mmap, advice) and nbytes:
        with suppress(OSError):  # a kernel without huge pages, or memory that is locked
            mapping.madvise(getattr(mmap, advice), start, nbytes)


def _map(nbytes: int) -> tuple[mmap.mmap, int]:
    """A private mapping, and the offset of `nbytes` in it whose whole 2 MiB are huge pages."""
    align = HUGE_PAGE if nbytes >= HUGE_PAGE else mmap.PAGESIZE
    try:
        # Python's default mapping is shared, which is slow and lets a forked child write to it.
        mapping = mmap.mmap(-1, nbytes + align, access=mmap.ACCESS_COPY)
    except (OSError, OverflowError) as error:
        raise MemoryError(f"cannot allocate {nbytes:,} bytes: {error}") from None
    _mappings.add(mapping)
    start = -address_of(np.frombuffer(mapping, _BYTE)) % align
    _advise(mapping, "MADV_HUGEPAGE", start, nbytes - nbytes % HUGE_PAGE)
    return mapping, start


def mapped_bytes(nbytes: int, *, inherited: bool = True) -> HostArray:
    """Page-aligned bytes that share their pages with nothing else.

    Unless they are `inherited`, not even with a forked child, which sees zeros. Sharing moves a
    page at its next write, and an older kernel would leave a GPU reading the one that was pinned.
    """
    mapping, start = _map(nbytes)
    memory = np.frombuffer(mapping, _BYTE, nbytes, start)
    if not inherited:
        set_inherited(memory, False)
    return memory


def set_inherited(memory: HostArray, inherited: bool) -> None:
    """Change whether a forked child sees the values in what `mapped_bytes` gave."""
    base: Any = memory.base
    if sys.platform == "linux":
        with suppress(OSError):
            getattr(base, "obj", base).madvise(_MADV_KEEPONFORK if inherited else _MADV_WIPEONFORK)


def touch_pages(unused: HostArray | memoryview) -> None:
    """Fault in page-aligned bytes that hold nothing yet, before they are pinned. This blocks.

    The driver would do that under the process's mapping lock, which every `mmap` waits for.
    """
    np.frombuffer(unused, _BYTE)[:: mmap.PAGESIZE] = 0


class _Arena:
    """Blocks are cut from it front to back. It is unmapped with the last of them."""

    def __init__(self) -> None:
        self._mapping, self._start = _map(_ARENA_BYTES)
        self._origin = address_of(np.frombuffer(self._mapping, _BYTE))
        self.free = self._origin + self._start
        self.end = self.free + _ARENA_BYTES
        self.full = False

    def discard(self, address: int, nbytes: int) -> None:
        if self.full:  # or the kernel would in time fill the hole again, to make a huge page
            self.full = False
            _advise(self._mapping, "MADV_NOHUGEPAGE", self._start, _ARENA_BYTES)
        _advise(self._mapping, "MADV_DONTNEED", address - self._origin, nbytes)


class _Block(NamedTuple):
    """Whole pages of an arena. In their natural order, the smallest come first."""

    nbytes: int
    address: int
    arena: _Arena


class _Lease:
    __slots__ = ("__array_interface__", "_block", "_cache")

    def __init__(self, cache: "_BlockCache", block: _Block, nbytes: int) -> None:
        self._cache, self._block = cache, block
        data = (block.address, False)
        self.__array_interface__ = {
            "version": 3,
            "data": data,
            "shape": (nbytes,),
            "typestr": "|u1",
        }

    def __del__(self, exiting: Callable[[], bool] = sys.is_finalizing) -> None:
        if not exiting():  # a daemon thread may have been stopped with the cache's lock
            self._cache.put(self._block)


class _BlockCache:
    """Free blocks, merged with their neighbours, and split to fit.

    It never raises the peak: to cut fresh memory, it first gives as much back to the system. Blocks
    return in finalizers, on any thread and even in the middle of these methods. Nobody waits for
    the main thread to leave them, since a signal handler there may be waiting in turn.
    """

    def __init__(self) -> None:
        self.nbytes = 0
        self._process = os.getpid()
        self._lock = threading.RLock()
        self._busy = 0  # the id of the thread that is inside
        self._returned: deque[_Block] = deque()
        self._by_size: list[_Block] = []
        self._by_start: dict[int, _Block] = {}  # the oldest first
        self._by_end: dict[int, _Block] = {}
        self._arena: _Arena | None = None

    def _add(self, block: _Block) -> None:
        insort(self._by_size, block)
        self._by_start[block.address] = self._by_end[block.address + block.nbytes] = block
        self.nbytes += block.nbytes

    def _remove(self, block: _Block, most: int = _ARENA_BYTES) -> _Block:
        """Take a free block, or its first bytes."""
        nbytes, address, arena = block
        del self._by_size[bisect_left(self._by_size, (nbytes, address))]
        del self._by_start[address], self._by_end[address + nbytes]
        self.nbytes -= nbytes
        if nbytes <= most:
            return block
        self._add(_Block(nbytes - most, address + most, arena))
        return _Block(most, address, arena)

    def _shrink(self, most: int) -> None:
        while self._returned:
            nbytes, address, arena = self._returned.popleft()
            if after := self._by_start.get(address + nbytes):
                nbytes += self._remove(after).nbytes
            if before := self._by_end.get(address):
                nbytes, address = nbytes + self._remove(before).nbytes, before.address
            self._add(_Block(nbytes, address, arena))
        while self.nbytes > most:
            nbytes, address, arena = self._remove(next(iter(self._by_start.values())))
            arena.discard(address, nbytes)

    def _cut(self, nbytes: int) -> _Block:
        self._shrink(max(0, self.nbytes - nbytes))
        arena = self._arena
        if arena is None or arena.free + nbytes > arena.end:
            old, arena = arena, _Arena()
            self._arena = arena
            if old is not None:
                old.full = True
        arena.free += nbytes
        return _Block(nbytes, arena.free - nbytes, arena)

    def take(self, nbytes: int) -> HostArray:
        size, thread = nbytes + -nbytes % mmap.PAGESIZE, threading.get_ident()
        if self._busy and self._busy == threading.main_thread().ident:
            return np.empty(nbytes, _BYTE)
        with self._lock:
            if self._busy:  # a finalizer or a signal handler, inside another call
                return np.empty(nbytes, _BYTE)
            try:
                self._busy = thread
                index = bisect_left(self._by_size, (size,))
                fits = index < len(self._by_size)
                block = self._remove(self._by_size[index], size) if fits else self._cut(size)
            except BaseException:
                self._forget()
                raise
            finally:
                self._busy = 0
        return np.asarray(_Lease(self, block, nbytes))

    def put(self, block: _Block) -> None:
        # A forked child finalizes what other threads held before `_after_fork` renews the lock.
        if self._process == os.getpid():
            self._returned.append(block)
            self.trim(CACHE_BYTES)

    def trim(self, nbytes: int) -> None:
        """Give the oldest blocks back to the system, until no more than `nbytes` are left."""
        thread = threading.get_ident()
        if self._busy and self._busy == threading.main_thread().ident:
            return
        with self._lock:
            if self._busy:
                return
            try:
                self._busy = thread
                self._shrink(nbytes)
            except BaseException:
                self._forget()
                raise
            finally:
                self._busy = 0

    def _forget(self) -> None:
        """After an interruption the books may disagree. The blocks then go with their arenas."""
        self._by_size, self._by_start, self._by_end, self.nbytes = [], {}, {}, 0


block_cache = _BlockCache()


def host_empty(shape: Shape, dtype: DType = _BYTE) -> HostArray:
    nbytes = math.prod(shape) * dtype.itemsize
    if nbytes < _LEAST_BLOCK or len(_mappings) >= _MAX_MAPPINGS:
        return np.ndarray(shape, dtype)
    if nbytes <= _MOST_BLOCK and sys.platform == "linux":
        return np.ndarray(shape, dtype, block_cache.take(nbytes))
    return np.ndarray(shape, dtype, mapped_bytes(nbytes) if nbytes >= HUGE_PAGE else None)


def scratch(nbytes: int) -> memoryview:
    """A private buffer, not zeroed."""
    return view_of(host_empty((nbytes,)))


def release_later(owner: object, release: Callable[[], object]) -> "weakref.finalize[Any, Any]":
    """Once `owner` is gone, call `release`, which may block.

    A finalizer may run on the caller's loop, under any lock, so the call gets a bare thread.
    """
    finalizer = weakref.finalize(owner, _release, release, os.getpid())
    finalizer.atexit = False
    return finalizer


def _release(function: Callable[[], object], process: int) -> None:
    if process == os.getpid():
        start_bare_thread(function)


def start_bare_thread(function: Callable[[], object]) -> bool:
    """Whether it started. This takes no lock, so a finalizer may call it."""
    try:
        _thread.start_new_thread(function, ())
    except RuntimeError:
        return False
    return True


def _after_fork() -> None:
    _BlockCache.__init__(block_cache)  # another thread may have been changing it


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
