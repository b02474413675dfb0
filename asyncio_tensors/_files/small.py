"""Opens, reads and closes small files in one job, since a hop costs more than such a file does.

This is a shortcut and decides nothing: for a file that is not plainly one record, or on any error,
it gives None, and the engine reads that file or says what is wrong with it.
"""

import os
import stat
from collections.abc import Sequence
from typing import Literal, TypeAlias

import numpy as np

from .._core import HostArray, Limits, Span
from .._devices import Operand
from .._formats import NPY, Format
from .._io import read_at
from .._runtime import Future, JobBatcher, Proactor, current_scheduler, host_empty

SmallFile: TypeAlias = tuple[str | bytes | None, Operand | None, Limits]
"""A path, or None to pass over; an array on the host to fill; and the limits."""

BATCH_FILES = 32
MAX_FILE_BYTES = 4 << 20
_FIRST_READ_BYTES = 32 << 10
_FLAGS = os.O_RDONLY | getattr(os, "O_NONBLOCK", 0) | getattr(os, "O_BINARY", 0)


def _open(path: str | bytes) -> tuple[int, os.stat_result] | None:
    try:
        status = os.stat(path)  # before opening: to open and close a FIFO would cut off its writer
        if stat.S_ISREG(status.st_mode) and status.st_size <= MAX_FILE_BYTES:
            return os.open(path, _FLAGS), status
    except (OSError, ValueError):
        pass
    return None


def _read(fd: int, status: os.stat_result, limits: Limits, out: Operand | None) -> HostArray | None:
    size = status.st_size
    data = memoryview(os.read(fd, size + 1 if size <= _FIRST_READ_BYTES else 1024))
    known = NPY.parse_cached(data, limits)
    if known is None:
        return None
    start, (dtype, shape, nbytes, fortran) = known
    allowed = limits.max_tensor_bytes
    if start + nbytes != size or not nbytes or (allowed is not None and nbytes > allowed):
        return None
    order: Literal["C", "F"] = "F" if fortran else "C"
    if len(data) == size and out is None and dtype.names is None:
        return np.ndarray(shape, dtype, data, start, None, order).copy(order)
    if out is None:
        array = host_empty(shape[::-1], dtype).T if fortran else host_empty(shape, dtype)
        span = Span.of(array)
    elif (out.dtype, out.shape) == (dtype, shape):
        array, span = out.array, out.span
    else:
        return None
    span = (span.transposed() if fortran else span).merged()
    if not span.flat or read_at(fd, [span.view()], start) != nbytes:
        return None
    now = os.fstat(fd)
    return array if (now.st_size, now.st_mtime_ns) == (size, status.st_mtime_ns) else None


def suits_one_job(format: Format | None, out: Operand | None) -> bool:
    return format in (None, NPY) and not (out and out.backend and out.backend.staged)


def read_small_files(wanted: Sequence[SmallFile]) -> list[HostArray | None]:
    """This blocks."""
    files: list[tuple[int, os.stat_result] | None] = []
    arrays: list[HostArray | None] = []
    try:
        files.extend(None if path is None else _open(path) for path, _, _ in wanted)
        if len(files) > 1 and hasattr(os, "posix_fadvise"):
            for fd, _ in filter(None, files):  # the disk then fetches them all at once
                os.posix_fadvise(fd, 0, 0, os.POSIX_FADV_WILLNEED)
        for file, (_, out, limits) in zip(files, wanted, strict=True):
            arrays.append(None if file is None else _read(*file, limits, out))
    except OSError:
        arrays += [None] * (len(wanted) - len(arrays))
    finally:
        for fd, _ in filter(None, files):
            os.close(fd)
    return arrays


def read_small_file(proactor: Proactor, wanted: SmallFile) -> Future[HostArray | None]:
    """Read it together with those that other tasks ask for at the same time."""
    batcher = proactor.batchers.get(read_small_files) or proactor.batchers.setdefault(
        read_small_files, JobBatcher(proactor.quick, read_small_files, BATCH_FILES)
    )
    return batcher.request(current_scheduler(), wanted)
