"""Regular files: paths, positional reads and writes, and a file as a source. All of it blocks."""

import ctypes
import errno
import io
import os
import re
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cache
from typing import TypeAlias

from .._core import Ranges, SourceChangedError, drop_bytes, view_of
from .._native import CutShortError, Extent, MoveJob, Pieces, WriteJob
from .base import UNCACHED
from .local import LocalSource

PathLike: TypeAlias = str | os.PathLike[str] | os.PathLike[bytes]

_URL_AT_START = re.compile(r"([a-z][a-z0-9+.-]+):[/\\]", re.IGNORECASE)
_URL_WITH_SECRET = re.compile(r"[/\\](https?):[/\\][^?@]*[?@]", re.IGNORECASE)
_URL_WITHIN = re.compile(r"(?:^|[/\\])(https?|hf|s3|gs|az):(?=[/\\][^/])", re.IGNORECASE)


def _url_as_path(scheme: str) -> ValueError:
    """The rest may hold a password or a signature, and is no longer a URL to take them out of."""
    return ValueError(
        f"the path has '{scheme}:/' in it, as a URL does once pathlib or os.path has changed it; "
        "pass the URL as a str, or an existing folder of that name by its absolute path"
    )


def refuse_url(path: str | bytes) -> None:
    """`Path("s3://bucket")` is a local folder called "s3:". This does not block."""
    text = os.fsdecode(path)
    if ":" in text and (url := _URL_AT_START.match(text) or _URL_WITH_SECRET.search(text)):
        raise _url_as_path(url[1])


def refuse_absolute_url(path: str) -> None:
    """The same, after `Path.resolve` or the like, unless there really is such a folder."""
    if ":" in path and (url := _URL_WITHIN.search(path)) and not os.path.isdir(path[: url.end()]):
        raise _url_as_path(url[1])


def expand(path: str | bytes) -> str:
    """Expand a leading `~`, unless something here really has that name. This may block."""
    text = os.fsdecode(path)
    if text.startswith("~") and not os.path.lexists(text.partition(os.sep)[0]):
        text = os.path.expanduser(text)
    refuse_absolute_url(text)
    return text


def open_without_waiting(path: str | bytes, flags: int, mode: int = 0o666) -> int:
    """`os.open`, but a FIFO with nobody at the other end does not hold the thread."""
    return os.open(path, flags | os.O_NONBLOCK, mode)


IOV_MAX = 1024


def read_at(fd: int, buffers: Sequence[memoryview], offset: int) -> int:
    """Fill `buffers` from `offset` on. The count is short only at the end of the file."""
    position = offset
    for first in range(0, len(buffers), IOV_MAX):
        views = [view for view in buffers[first : first + IOV_MAX] if view]
        while views:
            count = os.preadv(fd, views, position)
            if not count:
                return position - offset
            position += count
            drop_bytes(views, count)
    return position - offset


def write_at(fd: int, buffers: Sequence[memoryview], offset: int) -> None:
    if views := list(filter(None, buffers)):
        WriteJob(fd, offset, views).run()


def sync_file(fd: int, *, times: bool = True) -> None:
    """Wait until the disk has the file. It is quicker without the `times` of its changes."""
    if sys.platform == "darwin":  # its fsync stops at the drive's cache
        import fcntl

        with suppress(OSError):  # a file system that cannot ask for more
            fcntl.fcntl(fd, fcntl.F_FULLFSYNC)
            return
    (os.fsync if times else getattr(os, "fdatasync", os.fsync))(fd)


_KEEP_SIZE = 1


@cache
def _fallocate() -> Callable[[int, int, int, int], int] | None:
    """Linux's own call.

    `os.posix_fallocate` sets the size as well, so that a power cut would leave a file of zeros
    that looks whole. And where a file system has no such call, it writes to every block.
    """
    if sys.platform != "linux":
        return None
    libc = ctypes.CDLL(None, use_errno=True)
    function = getattr(libc, "fallocate64", None) or getattr(libc, "fallocate", None)
    if function is not None:
        function.argtypes = [ctypes.c_int, ctypes.c_int, ctypes.c_int64, ctypes.c_int64]
    return function


_SAMPLE_BYTES = 4096
_PROBE_FROM = 2 << 20


class FileSource(LocalSource):
    """A regular file as a source.

    Owns `file`, unless it is `borrowed`. With `guard`, `verify` checks that it has not changed.
    """

    located = True

    def __init__(self, file: io.FileIO, label: str, *, guard: bool = False) -> None:
        status = os.fstat(file.fileno())
        super().__init__(label, status.st_size)
        self.file = file
        self.readable, self.writable = file.readable(), file.writable()
        self._files = {0: file}  # for each lane
        self._version: tuple[int, int] | None = None
        if guard:
            self.guard(status)
        probes = (self._is_cached(self.size * eighth // 8) for eighth in (1, 4, 7))
        self.cold = not (guard and self.size >= _PROBE_FROM and all(probes))

    def guard(self, status: os.stat_result) -> None:
        self._version = status.st_size, status.st_mtime_ns
        self._sample = self.ends(0, status.st_size)

    def is_quick(self, nbytes: int, pieces: int) -> bool:
        return False

    def _descriptor(self, lane: int) -> int:
        # The kernel keeps its read-ahead for each open file, so lanes that share one defeat it.
        if (lane := lane if self.cold else 0) not in self._files:
            file, path = self.file, f"/proc/self/fd/{self.file.fileno()}"
            if sys.platform == "linux":
                with suppress(OSError):
                    more = os.O_DIRECT if lane == UNCACHED else 0  # not every file system can
                    file = io.FileIO(path, opener=lambda p, f: os.open(p, f | more))
            if self._files.setdefault(lane, file) is not file and file is not self.file:
                file.close()  # another thread was first
        return self._files[lane].fileno()

    def extents(self, offset: int, nbytes: int, lane: int = 0) -> list[Extent]:
        return [Extent(self._descriptor(lane), offset, nbytes)]

    def read(self, ranges: Ranges, lane: int = 0) -> None:
        fd, pieces = self._descriptor(lane), Pieces()
        wanted = [each for each in ranges if each[1]]
        for offset, view in wanted:
            pieces.add(Extent(fd, offset, len(view)), view)
        try:
            MoveJob(pieces).run()
        except CutShortError as error:
            piece, start, nbytes, *_ = error.part
            end = min(os.fstat(fd).st_size, wanted[piece][0] + start + nbytes)
            raise SourceChangedError(
                f"{self.label}: the file had {self.size:,} bytes, "
                f"and now ends at or before offset {end:,}"
            ) from None

    def _is_cached(self, offset: int) -> bool:
        with suppress(OSError):  # not cached, or a file system that cannot tell
            if hasattr(os, "RWF_NOWAIT"):
                return bool(os.preadv(self.file.fileno(), [bytearray(1)], offset, os.RWF_NOWAIT))
        return False

    def ends(self, start: int, stop: int) -> bytearray:
        """The first and the last page of these bytes, to tell later whether they have changed."""
        size = min(stop - start, _SAMPLE_BYTES)
        sample = bytearray(2 * size)
        read_at(self.file.fileno(), [view_of(sample)[:size]], start)
        read_at(self.file.fileno(), [view_of(sample)[size:]], stop - size)
        return sample

    def verify(self) -> None:
        fd = self.file.fileno()  # raises if it was closed, when its number may be another file's
        if self._version is None:
            return
        status = os.fstat(fd)
        if (status.st_size, status.st_mtime_ns) == self._version:
            return
        # A file that has grown, with the old first and last pages intact, is being appended to.
        if status.st_size <= (size := self._version[0]) or self.ends(0, size) != self._sample:
            raise SourceChangedError(f"{self.label}: the file was modified while it was being read")

    def write(self, offset: int, views: Sequence[memoryview]) -> None:
        self.reserve(offset, 0)
        write_at(self.file.fileno(), views, offset)
        if any(views):
            self.size = max(self.size, offset + sum(map(len, views)))

    def preallocate(self, offset: int, nbytes: int) -> None:
        """Give a new file its blocks at once: writing is faster, and a full disk shows early."""
        if (call := _fallocate()) and call(self.file.fileno(), _KEEP_SIZE, offset, nbytes):
            code = ctypes.get_errno()
            if code in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
                raise OSError(code, os.strerror(code))

    def close(self) -> None:
        while self._files and not self.borrowed:
            self._files.popitem()[1].close()
        super().close()

    async def aclose(self) -> None:
        if self.borrowed:
            self.close()
        else:
            await self.proactor.offload_shielded(self.close)
