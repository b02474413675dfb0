"""Host memory that fills fast.

Fresh 4 KiB pages fill several times slower than huge pages, so a large array gets a private
mapping of its own. Only its whole 2 MiB blocks are huge pages; no memory is wasted on the tail.
"""

import math
import mmap
import weakref
from contextlib import suppress

import numpy as np

from .._core.dtypes import DType, HostArray, Shape
from .._core.spans import address_of

HUGE_PAGE = 2 << 20
_BYTE = np.dtype(np.uint8)
_MAX_MAPPINGS = 8192  # each takes three of the 65,530 areas that Linux allows a process

_mappings: weakref.WeakSet[mmap.mmap] = weakref.WeakSet()


def mapped_bytes(nbytes: int) -> HostArray:
    """Page-aligned bytes that share their pages with nothing else."""
    align = HUGE_PAGE if nbytes >= HUGE_PAGE else mmap.PAGESIZE
    try:
        # Python's default mapping is shared, which is slow and lets a forked child write to it.
        mapping = mmap.mmap(-1, nbytes + align, access=mmap.ACCESS_COPY)
    except (OSError, OverflowError) as error:
        raise MemoryError(f"cannot allocate {nbytes:,} bytes: {error}") from None
    _mappings.add(mapping)
    start = -address_of(np.frombuffer(mapping, _BYTE)) % align
    if nbytes >= HUGE_PAGE and hasattr(mmap, "MADV_HUGEPAGE"):
        with suppress(OSError):  # a kernel without huge pages
            mapping.madvise(mmap.MADV_HUGEPAGE, start, nbytes - nbytes % HUGE_PAGE)
    return np.frombuffer(mapping, _BYTE, nbytes, start)


def host_empty(shape: Shape, dtype: DType = _BYTE) -> HostArray:
    nbytes = math.prod(shape) * dtype.itemsize
    if nbytes < HUGE_PAGE or len(_mappings) >= _MAX_MAPPINGS:
        return np.ndarray(shape, dtype)
    return np.ndarray(shape, dtype, mapped_bytes(nbytes))


def scratch(nbytes: int) -> memoryview:
    """A private buffer, not zeroed."""
    return host_empty((nbytes,)).data
