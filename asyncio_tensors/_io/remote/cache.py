"""A local cache of remote objects, which many processes may share.

It is a folder of blocks. Each is a file, named by a hash of its object's URL and version and by its
number, and gets that name only once it is whole on the disk. So any file may be deleted at any
time. The lock file holds an upper bound on their total size, and the least recently used go first.
"""

import hashlib
import os
import re
import sys
import tempfile
import warnings
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import BinaryIO

import anyio

from ..._core import Ranges, contiguous, copy_bytes, quote_path, yield_gil
from ..._runtime import map_bounded, scratch
from ..base import RangeSource
from ..files import expand, read_at, sync_file, write_at
from .download import RemoteSource
from .session import Session
from .sources import CONNECTIONS

if sys.platform == "win32":
    import msvcrt
else:
    import fcntl

BLOCK_BYTES = 4 << 20
_KEPT_SHARE = 0.9
"""A full cache is cut to this part of its size, so that the folder is not listed for each block."""
_OURS = re.compile(r"[0-9a-f]{40}-\d+\.block(\.\w+\.tmp)?")


class BlockFolder:
    """The cache's folder. Its methods block."""

    def __init__(self, path: str, max_bytes: int) -> None:
        self.path = os.path.abspath(expand(path))
        self._max_bytes = max_bytes

    def read(self, name: str, nbytes: int, ranges: Ranges) -> bool:
        """Fill ranges of a block of `nbytes`, if it is here."""
        with suppress(OSError), open(path := os.path.join(self.path, name), "rb", 0) as file:
            if os.fstat(file.fileno()).st_size != nbytes:
                return False
            for offset, views, wanted in contiguous(ranges):
                if read_at(file.fileno(), views, offset) != wanted:
                    return False
            with suppress(OSError):  # it may be another user's
                os.utime(path)
            return True
        return False

    @contextmanager
    def _locked(self) -> Iterator[BinaryIO]:
        os.makedirs(self.path, exist_ok=True)
        with open(os.path.join(self.path, ".blocks.lock"), "a+b", 0) as file:
            file.seek(0)
            if sys.platform == "win32":
                msvcrt.locking(file.fileno(), msvcrt.LK_LOCK, 1)
                yield file
            else:
                fcntl.flock(file, fcntl.LOCK_EX)
                try:
                    yield file
                finally:
                    fcntl.flock(file, fcntl.LOCK_UN)  # a forked child may hold a copy

    def _evict(self, most: float) -> int:
        """Remove the oldest files until the rest have `most` bytes or fewer; say how many."""
        files = []
        for name in filter(_OURS.fullmatch, os.listdir(self.path)):
            with suppress(FileNotFoundError):
                status = os.stat(path := os.path.join(self.path, name))
                files.append((status.st_mtime_ns, status.st_size, path))
        files.sort(reverse=True)
        total = sum(size for _, size, _ in files)
        while files and total > most:
            _, size, path = files.pop()
            with suppress(FileNotFoundError):
                os.unlink(path)
            total -= size
        return total

    def _reserve(self, name: str, nbytes: int) -> tuple[int, str]:
        """A temporary file of that size, for which there is room."""
        with self._locked() as ledger:
            text = ledger.read(32)
            total = int(text) if text.isdigit() else sys.maxsize
            if total + nbytes > self._max_bytes:
                total = self._evict(min(_KEPT_SHARE * self._max_bytes, self._max_bytes - nbytes))
            ledger.truncate(0)
            ledger.write(b"%d" % (total + nbytes))
            fd, path = tempfile.mkstemp(".tmp", f"{name}.", self.path)
            with suppress(OSError):  # the write will say why
                os.ftruncate(fd, nbytes)
        return fd, path

    def store(self, name: str, data: memoryview) -> None:
        if len(data) > self._max_bytes:
            return
        fd, path = self._reserve(name, len(data))
        try:
            try:
                write_at(fd, [data], 0)
                sync_file(fd, times=False)
            finally:
                os.close(fd)
            with self._locked(), suppress(FileNotFoundError):  # it may have been evicted already
                os.replace(path, os.path.join(self.path, name))
        finally:
            with suppress(FileNotFoundError):
                os.unlink(path)


class CachedSource(RemoteSource, RangeSource):
    """`inner`'s bytes, each block of which is fetched only if the folder lacks it."""

    size: int

    def __init__(
        self, session: Session, inner: RemoteSource, folder: BlockFolder, key: str
    ) -> None:
        assert isinstance(inner, RangeSource)
        self._attach(session, inner.version)
        self._inner, self._folder = inner, folder
        text = f"{key}\0{tuple(inner.version)!r}\0{BLOCK_BYTES}"
        self._stem = hashlib.sha256(text.encode(errors="backslashreplace")).hexdigest()[:40]
        self._fetching: defaultdict[int, anyio.Lock] = defaultdict(anyio.Lock)
        self._buffers = anyio.Semaphore(CONNECTIONS)
        self._stores = True

    @property
    def lanes(self) -> int:
        return CONNECTIONS

    @property
    def chunk_bytes(self) -> int:
        return 4 * BLOCK_BYTES

    def _block(self, number: int) -> tuple[str, int]:
        return f"{self._stem}-{number}.block", min(BLOCK_BYTES, self.size - number * BLOCK_BYTES)

    def _read_cached(self, ranges: Ranges) -> list[tuple[int, Ranges]]:
        """The blocks that are not there, each with what is wanted of it."""
        blocks: defaultdict[int, list[tuple[int, memoryview]]] = defaultdict(list)
        for offset, view in ranges:
            self.check_range(offset, len(view))
            done = 0
            while done < len(view):
                number, within = divmod(offset + done, BLOCK_BYTES)
                blocks[number].append((within, part := view[done : done + BLOCK_BYTES - within]))
                done += len(part)
            yield_gil()
        return [
            (n, own) for n, own in blocks.items() if not self._folder.read(*self._block(n), own)
        ]

    def _deliver(self, name: str, data: memoryview, ranges: Ranges) -> None:
        for offset, view in ranges:
            copy_bytes(view, data[offset : offset + len(view)])
        try:
            if self._stores:
                self._folder.store(name, data)
        except OSError as error:
            if self._stores:
                self._stores = False
                message = f"{self.label} is not cached in {quote_path(self._folder.path)}: {error}"
                warnings.warn(message, RuntimeWarning, stacklevel=1)

    async def _fetch(self, lane: int, wanted: tuple[int, Ranges]) -> None:
        (number, ranges), offload = wanted, self.proactor.offload
        name, nbytes = self._block(number)
        async with self._fetching[number], self._buffers:
            if not await offload(self._folder.read, name, nbytes, ranges):  # another may have
                data = scratch(nbytes)
                await self._inner.read_ranges([(number * BLOCK_BYTES, data)], lane + 1)
                await offload(self._deliver, name, data, ranges)

    async def read_ranges(self, ranges: Ranges, lane: int) -> None:
        if missing := await self.proactor.offload(self._read_cached, ranges):
            await self._session.run(map_bounded, partial(self._fetch, lane), missing, CONNECTIONS)
