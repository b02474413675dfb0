"""Host memory that fills fast.

Fresh 4 KiB pages fill several times slower than huge pages, so a large array gets a private
mapping of its own. Its whole 2 MiB blocks are huge pages. Its tail is in small ones, which waste
nothing, unless `worth_rounding` picks it.
"""

import math
import mmap
import sys
import weakref
from collections.abc import Sequence
from contextlib import suppress

import numpy as np

from .._core.dtypes import DType, HostArray, Shape
from .._core.spans import address_of

HUGE_PAGE = 2 << 20
_LEAST_TAIL = HUGE_PAGE // 4  # below this, small pages are ready sooner than a huge one
_WASTE = 0.05
_MADV_WIPEONFORK = 18
_BYTE = np.dtype(np.uint8)
_MAX_MAPPINGS = 8192  # each takes three of the 65,530 areas that Linux allows a process

_mappings: weakref.WeakSet[mmap.mmap] = weakref.WeakSet()


def mapped_bytes(nbytes: int, *, inherited: bool = True) -> HostArray:
    """Page-aligned bytes that share their pages with nothing else.

    Unless they are `inherited`, not even with a forked child, which sees zeros. Sharing moves a
    page at its next write, and an older kernel would leave a GPU reading the one that was pinned.
    """
    align = HUGE_PAGE if nbytes >= HUGE_PAGE else mmap.PAGESIZE
    try:
        # Python's default mapping is shared, which is slow and lets a forked child write to it.
        mapping = mmap.mmap(-1, nbytes + align, access=mmap.ACCESS_COPY)
    except (OSError, OverflowError) as error:
        raise MemoryError(f"cannot allocate {nbytes:,} bytes: {error}") from None
    _mappings.add(mapping)
    if not inherited and sys.platform == "linux":
        with suppress(OSError):
            mapping.madvise(_MADV_WIPEONFORK)
    start = -address_of(np.frombuffer(mapping, _BYTE)) % align
    if nbytes >= HUGE_PAGE and hasattr(mmap, "MADV_HUGEPAGE"):
        with suppress(OSError):  # a kernel without huge pages
            mapping.madvise(mmap.MADV_HUGEPAGE, start, nbytes - nbytes % HUGE_PAGE)
    return np.frombuffer(mapping, _BYTE, nbytes, start)


def worth_rounding(sizes: Sequence[int]) -> set[int]:
    """Which of these arrays should end in a huge page, if together they may take 5% more."""
    tails = [(size % HUGE_PAGE, index) for index, size in enumerate(sizes) if size > HUGE_PAGE]
    spare, chosen = _WASTE * sum(sizes), set()
    for tail, index in sorted(tails, reverse=True):
        spare -= HUGE_PAGE - tail
        if spare < 0 or tail < _LEAST_TAIL:
            break
        chosen.add(index)
    return chosen


def host_empty(shape: Shape, dtype: DType = _BYTE, *, rounded: bool = False) -> HostArray:
    """A `rounded` array takes whole huge pages."""
    nbytes = math.prod(shape) * dtype.itemsize
    if rounded:
        nbytes += -nbytes % HUGE_PAGE
    if nbytes < HUGE_PAGE or len(_mappings) >= _MAX_MAPPINGS:
        return np.ndarray(shape, dtype)
    return np.ndarray(shape, dtype, mapped_bytes(nbytes))


def scratch(nbytes: int) -> memoryview:
    """A private buffer, not zeroed."""
    return host_empty((nbytes,)).data
