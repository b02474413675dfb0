"""What the machine can do at best, with no format and no checks."""

import mmap
import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from .harness import MIB


def parallel_read(path: Path) -> mmap.mmap:
    """A file's bytes in fresh huge pages, read by a thread for each core."""
    size, cores = path.stat().st_size, len(os.sched_getaffinity(0))
    memory = mmap.mmap(-1, size + -size % (2 * MIB), access=mmap.ACCESS_COPY)
    memory.madvise(mmap.MADV_HUGEPAGE)
    share = (size // cores // (2 * MIB) + 1) * 2 * MIB

    def read(start: int) -> None:
        with path.open("rb", buffering=0) as file:
            file.seek(start)
            view = memoryview(memory)[start : min(start + share, size)]
            while view:
                view = view[file.readinto(view) :]

    with ThreadPoolExecutor(cores) as threads:
        list(threads.map(read, range(0, size, share)))
    return memory
