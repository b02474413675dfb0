"""A regular file as a store."""

import errno
import io
import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import suppress

from .._core.buffers import Ranges
from .._core.errors import SourceChangedError
from .base import INLINE_BYTES
from .stores import Store
from .vectored_io import read_at, write_at

_SAMPLE_BYTES = 4096
_PROBE_FROM = 8 << 20


def _neighbours(ranges: Ranges) -> Iterator[tuple[int, list[memoryview], int]]:
    """Group ranges that follow one another: each group's offset, buffers and size."""
    start = end = 0
    views: list[memoryview] = []
    for offset, view in ranges:
        if offset != end and views:
            yield start, views, end - start
            views = []
        if not views:
            start = offset
        views.append(view)
        end = offset + len(view)
    if views:
        yield start, views, end - start


class FileStore(Store):
    """Owns `file`. With `guard`, every read checks that nobody has changed the file since."""

    def __init__(self, file: io.FileIO, label: str, *, guard: bool = False) -> None:
        self.label = label
        self.file = file
        self.readable, self.writable = file.readable(), file.writable()
        status = os.fstat(file.fileno())
        self.size = status.st_size
        self._lanes = {0: file}
        self._version = (status.st_size, status.st_mtime_ns) if guard else None
        self._sample = self.ends(0, self.size) if guard else b""
        self.in_memory = guard and self.size >= _PROBE_FROM and self._seems_cached()

    def _seems_cached(self) -> bool:
        byte = memoryview(bytearray(1))
        return all(self.read_cached(self.size * eighth // 8, byte) for eighth in (1, 4, 7))

    def is_quick(self, nbytes: int, pieces: int) -> bool:
        return False

    def _descriptor(self, lane: int) -> int:
        # The kernel keeps its read-ahead for each open file, so lanes that share one defeat it.
        if lane not in self._lanes:
            file = self.file
            if sys.platform == "linux":
                with suppress(OSError):
                    file = io.FileIO(f"/proc/self/fd/{self.file.fileno()}")
            if self._lanes.setdefault(lane, file) is not file and file is not self.file:
                file.close()
        return self._lanes[lane].fileno()

    def read(self, ranges: Ranges, lane: int = 0) -> None:
        fd = self._descriptor(lane)
        for offset, views, nbytes in _neighbours(ranges):
            count = read_at(fd, views, offset)
            if count < nbytes:
                raise SourceChangedError(
                    f"{self.label}: the file had {self.size:,} bytes, "
                    f"and now ends at or before offset {offset + count:,}"
                )
        self._check_unchanged()

    def read_cached(self, offset: int, view: memoryview) -> bool:
        """Fill `view` if that needs no wait for the disk."""
        if not hasattr(os, "RWF_NOWAIT") or len(view) > 4 * INLINE_BYTES or self._version is None:
            return False
        try:
            if os.preadv(self.file.fileno(), [view], offset, os.RWF_NOWAIT) < len(view):
                return False
        except OSError:  # not cached, or a file system that cannot tell
            return False
        status = os.fstat(self.file.fileno())
        return (status.st_size, status.st_mtime_ns) == self._version

    def ends(self, start: int, stop: int) -> bytearray:
        """The first and the last page of these bytes, to tell later whether they have changed."""
        size = min(stop - start, _SAMPLE_BYTES)
        sample = bytearray(2 * size)
        read_at(self.file.fileno(), [memoryview(sample)[:size]], start)
        read_at(self.file.fileno(), [memoryview(sample)[size:]], stop - size)
        return sample

    def _check_unchanged(self) -> None:
        if self._version is None:
            return
        status = os.fstat(self.file.fileno())
        if (status.st_size, status.st_mtime_ns) == self._version:
            return
        # A file that has grown, with the old first and last pages intact, is being appended to.
        if status.st_size <= self.size or self.ends(0, self.size) != self._sample:
            raise SourceChangedError(f"{self.label}: the file was modified while it was being read")

    def write(self, offset: int, views: Sequence[memoryview]) -> None:
        self.reserve(offset, 0)
        write_at(self.file.fileno(), views, offset)
        if any(views):
            self.size = max(self.size, offset + sum(map(len, views)))

    def preallocate(self, offset: int, nbytes: int) -> None:
        """Give a new file its blocks at once: writing is faster, and a full disk shows early."""
        if hasattr(os, "posix_fallocate"):
            try:
                os.posix_fallocate(self.file.fileno(), offset, nbytes)
            except OSError as error:
                if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
                    raise

    def start_writeback(self, offset: int, nbytes: int) -> None:
        """Have the disk begin on these bytes, so that a later sync has little left to do."""
        if hasattr(os, "posix_fadvise"):
            os.posix_fadvise(self.file.fileno(), offset, nbytes, os.POSIX_FADV_DONTNEED)

    def close(self) -> None:
        while self._lanes:
            self._lanes.popitem()[1].close()
