"""Gathers many small ranges of a cached file with one system call, on Linux. All of it blocks.

The kernel copies them from a mapping. So a file that has been cut short fails the call, where a
copy in user space would kill the process.
"""

import ctypes
import mmap
import os
from functools import cache
from typing import Any, TypeAlias

import numpy as np
import numpy.typing as npt

from .._core import address_of

Offsets: TypeAlias = npt.NDArray[np.int64]

_RANGES_PER_CALL = 1024


@cache
def _process_vm_writev() -> Any:
    function, vector = ctypes.CDLL(None).process_vm_writev, (ctypes.c_void_p, ctypes.c_ulong)
    function.argtypes = [ctypes.c_int, *vector, *vector, ctypes.c_ulong]
    function.restype = ctypes.c_ssize_t
    return function


class MappedFile:
    def __init__(self, fd: int, size: int) -> None:
        self._memory = mmap.mmap(fd, size, access=mmap.ACCESS_READ)
        self._memory.madvise(mmap.MADV_RANDOM)
        self._address = address_of(np.frombuffer(self._memory, np.uint8))
        self.close = self._memory.close

    def gather(self, offsets: Offsets, view: memoryview) -> bool:
        """Fill `view` with ranges of equal size. False if the kernel refuses, or some are gone."""
        width, start = len(view) // len(offsets), address_of(np.frombuffer(view, np.uint8))
        if offsets.min() < 0 or offsets.max() + width > len(self._memory):
            return False
        for first in range(0, len(offsets), _RANGES_PER_CALL):
            some = offsets[first : first + _RANGES_PER_CALL]
            sources = np.empty((len(some), 2), np.uintp)
            sources[:, 0], sources[:, 1] = self._address + some, width
            target = np.array([start + first * width, len(some) * width], np.uintp)
            vectors = address_of(sources), len(some), address_of(target), 1
            if _process_vm_writev()(os.getpid(), *vectors, 0) != len(some) * width:
                return False
        return True
