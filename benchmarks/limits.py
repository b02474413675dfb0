"""What the machine can do at best, with no format and no checks."""

import mmap
import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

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


def parallel_take(path: Path, size: int) -> None:
    """All rows of a mapped npy file, shuffled. A thread for each core reuses one batch for them."""
    table, cores = np.asarray(np.load(path, mmap_mode="r")), len(os.sched_getaffinity(0))
    order = np.random.default_rng(0).permutation(len(table)).reshape(-1, size)

    def take(first: int) -> None:
        batch = np.empty_like(table[:size])
        for rows in order[first::cores]:
            table.take(rows, 0, batch, "clip")

    with ThreadPoolExecutor(cores) as threads:
        list(threads.map(take, range(cores)))


def direct_write(path: Path, array: np.ndarray) -> None:
    """An array's bytes on the disk, past the page cache where that is allowed, four at a time."""
    data, block = array.reshape(-1).view(np.uint8), 4 * MIB
    try:
        fd = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_DIRECT)
    except OSError:
        fd = os.open(path, os.O_WRONLY | os.O_CREAT)

    def write(first: int) -> None:
        aligned = np.frombuffer(mmap.mmap(-1, block, access=mmap.ACCESS_COPY), np.uint8)
        for start in range(first, len(data), 4 * block):
            piece = data[start : start + block]
            aligned[: len(piece)] = piece
            os.pwrite(fd, aligned, start)

    try:
        os.posix_fallocate(fd, 0, len(data) + block)
        with ThreadPoolExecutor(4) as threads:
            list(threads.map(write, range(0, 4 * block, block)))
        os.fsync(fd)
    finally:
        os.close(fd)
