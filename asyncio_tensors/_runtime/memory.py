"""Host memory that fills fast, for results and for buffers.

Fresh 4 KiB pages fill several times slower than huge pages, and those slower than pages that were
used a moment ago. So an array of ordinary size is a block, cut from an arena of huge pages, and a
block that is dropped goes to a cache of `CACHE_BYTES`, or else back to the system.
"""

import _thread
import math
import mmap
import os
import sys
import weakref
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numpy as np

from .._core import DType, HostArray, Shape, address_of, view_of
from .._native import Block, trim_blocks
from .topology import MACHINE

HUGE_PAGE = 2 << 20
CACHE_BYTES = min(64 << 20, MACHINE.memory // 16 or 64 << 20)
SHARED_BYTES = 2 << 20
"""The most that results may share, since each of them keeps all of it alive."""
_LEAST_BLOCK, _MOST_BLOCK = 64 << 10, 32 << 20
_MADV_WIPEONFORK, _MADV_KEEPONFORK = 18, 19
_BYTE = np.dtype(np.uint8)
_MAX_MAPPINGS = 4096  # each takes three of the 65,530 areas that Linux allows a process
_mappings: weakref.WeakSet[mmap.mmap] = weakref.WeakSet()


class _Anonymous(mmap.mmap):
    """One of the library's own, which no file is behind."""


def may_be_cut_short(array: object) -> bool:
    """Whether it lies in the caller's mapping, where Python would die of a truncated file."""
    while isinstance(array, (np.ndarray, memoryview)):
        array = array.obj if isinstance(array, memoryview) else array.base
    return isinstance(array, mmap.mmap) and type(array) is not _Anonymous


def mapped_bytes(nbytes: int, *, inherited: bool = True) -> HostArray:
    """Page-aligned bytes that share their pages with nothing else. Whole 2 MiB are huge pages.

    Unless they are `inherited`, not even with a forked child, which sees zeros. Sharing moves a
    page at its next write, and an older kernel would leave a GPU reading the one that was pinned.
    """
    align = HUGE_PAGE if nbytes >= HUGE_PAGE else mmap.PAGESIZE
    try:
        # Python's default mapping is shared, which is slow and lets a forked child write to it.
        mapping = _Anonymous(-1, nbytes + align, access=mmap.ACCESS_COPY)
    except (OSError, OverflowError) as error:
        if trim_blocks():
            return mapped_bytes(nbytes, inherited=inherited)
        raise MemoryError(f"cannot allocate {nbytes:,} bytes: {error}") from None
    _mappings.add(mapping)
    start = -address_of(np.frombuffer(mapping, _BYTE)) % align
    if sys.platform == "linux" and nbytes >= HUGE_PAGE:
        with suppress(OSError):  # a kernel without huge pages
            mapping.madvise(mmap.MADV_HUGEPAGE, start, nbytes - nbytes % HUGE_PAGE)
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


def host_empty(shape: Shape, dtype: DType = _BYTE) -> HostArray:
    nbytes = math.prod(shape) * dtype.itemsize
    if nbytes < _LEAST_BLOCK or len(_mappings) >= _MAX_MAPPINGS:
        return np.ndarray(shape, dtype)
    if nbytes <= _MOST_BLOCK and sys.platform == "linux":
        if (block := Block(nbytes, CACHE_BYTES)).address:
            return np.ndarray(shape, dtype, np.asarray(block))
        trim_blocks()
        return np.ndarray(shape, dtype)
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
