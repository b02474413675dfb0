"""A local cache of remote objects, which many processes may share.

It is a folder of blocks. Each is a file, named by a hash of what chose its object and of that
object's version, and by its number. It gets that name only once it is whole on the disk. So any
file may be deleted at any time. The lock file holds an upper bound on their total size.

The least recently used go first, but a job never evicts a block that has been used since it began.
Once only those are left, it fetches just the bytes that it wants, as with no cache. So it fetches
nothing twice, however small the cache.

Only their owner can read the blocks. If the folder cannot be written, there is a warning, and the
read goes on with no cache.
"""

import fcntl
import hashlib
import os
import re
import sys
import tempfile
import time
import warnings
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import BinaryIO

import anyio

from ..._core import Ranges, contiguous, quote_path, yield_gil
from ..._native import copy_bytes
from ..._runtime import acquire, map_bounded, scratch
from ..base import RangeSource
from ..files import expand, read_at, sync_file, write_at
from .download import RemoteSource
from .session import Session
from .sources import CONNECTIONS, HEAD_BYTES
from .urls import Job

BLOCK_BYTES = 4 << 20
"""An object's head is a block of its own, so that a header costs no more than with no cache."""
_PATIENCE_NS = 3600 * 10**9
"""A job that was crowded out for this long may evict what has not been used meanwhile."""
_KEPT_SHARE = 0.9
"""A full cache is cut to this part of its size, so that the folder is not listed for each block."""
_OURS = re.compile(r"[0-9a-f]{40}-\d+\.block(\.\w+\.tmp)?")


def _touch(path: str) -> None:
    """By the clock that jobs go by. A file system's own is coarser, or another machine's."""
    now = time.time_ns()
    with suppress(OSError):  # it may be another user's
        os.utime(path, ns=(now, now))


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
            _touch(path)
            return True
        return False

    @contextmanager
    def _locked(self) -> Iterator[BinaryIO]:
        os.makedirs(self.path, exist_ok=True)
        with open(os.path.join(self.path, ".blocks.lock"), "a+b", 0) as file:
            file.seek(0)
            fcntl.flock(file, fcntl.LOCK_EX)
            try:
                yield file
            finally:
                fcntl.flock(file, fcntl.LOCK_UN)  # a forked child may hold a copy

    def _evict(self, most: float, before: int) -> int:
        """Remove the oldest files used `before` then, down to `most` bytes; say how many remain."""
        files = []
        for name in filter(_OURS.fullmatch, os.listdir(self.path)):
            with suppress(FileNotFoundError):
                status = os.stat(path := os.path.join(self.path, name))
                files.append((status.st_mtime_ns, status.st_size, path))
        files.sort(reverse=True)
        total = sum(size for _, size, _ in files)
        while files and total > most and files[-1][0] < before:
            _, size, path = files.pop()
            with suppress(FileNotFoundError):
                os.unlink(path)
            total -= size
        return total

    def reserve(self, name: str, nbytes: int, since: int) -> str | None:
        """A temporary file of that size, if the blocks used `since` then leave room for one."""
        if nbytes > self._max_bytes:
            return None
        with self._locked() as ledger:
            text = ledger.read(32)
            total = int(text) if text.isdigit() else sys.maxsize
            if total + nbytes > self._max_bytes:
                most = min(_KEPT_SHARE * self._max_bytes, self._max_bytes - nbytes)
                total = self._evict(most, since)
            if total + nbytes > self._max_bytes:
                return None
            ledger.truncate(0)
            ledger.write(b"%d" % (total + nbytes))
            fd, path = tempfile.mkstemp(".tmp", f"{name}.", self.path)
            with suppress(OSError):  # the write will say why
                os.ftruncate(fd, nbytes)
            os.close(fd)
            _touch(path)
        return path

    def store(self, reserved: str, name: str, data: memoryview) -> None:
        with suppress(FileNotFoundError):  # it may have been evicted already
            with open(reserved, "r+b", 0) as file:
                write_at(file.fileno(), [data], 0)
                _touch(reserved)
                sync_file(file.fileno(), times=False)
            with self._locked():
                os.replace(reserved, os.path.join(self.path, name))


def _start(number: int) -> int:
    return (0, HEAD_BYTES)[number] if number < 2 else (number - 1) * BLOCK_BYTES


class CachedSource(RemoteSource, RangeSource):
    """`inner`'s bytes, each block of which is fetched only if the folder lacks it."""

    size: int
    lanes = CONNECTIONS

    def __init__(
        self, session: Session, inner: RemoteSource, folder: BlockFolder, key: str, job: Job
    ) -> None:
        assert isinstance(inner, RangeSource)
        self._attach(session, inner.version)
        self._inner, self._folder, self._job = inner, folder, job
        text = f"{key}\0{tuple(inner.version)!r}\0{HEAD_BYTES}\0{BLOCK_BYTES}"
        self._stem = hashlib.sha256(text.encode(errors="backslashreplace")).hexdigest()[:40]
        self._fetching: defaultdict[int, anyio.Lock] = defaultdict(anyio.Lock)
        self._buffers = anyio.Semaphore(CONNECTIONS)

    @property
    def chunk_bytes(self) -> int:
        return 4 * BLOCK_BYTES

    def _block(self, number: int) -> tuple[str, int]:
        return f"{self._stem}-{number}.block", min(_start(number + 1), self.size) - _start(number)

    def _read_cached(self, ranges: Ranges) -> list[tuple[int, Ranges]]:
        """The blocks that are not there, each with what is wanted of it."""
        blocks: defaultdict[int, list[tuple[int, memoryview]]] = defaultdict(list)
        for offset, view in ranges:
            self.check_range(offset, len(view))
            done = 0
            while done < len(view):
                number = (offset + done) // BLOCK_BYTES + (offset + done >= HEAD_BYTES)
                part = view[done : _start(number + 1) - offset]
                blocks[number].append((offset + done - _start(number), part))
                done += len(part)
            yield_gil()
        return [
            (n, own) for n, own in blocks.items() if not self._folder.read(*self._block(n), own)
        ]

    def _is_crowded(self) -> bool:
        job = self._job
        if (then := job.crowded_at) is not None and time.time_ns() - then > _PATIENCE_NS:
            job.since, job.crowded_at = time.time_ns() - _PATIENCE_NS, None
        return job.crowded_at is not None

    @contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            if not self._is_crowded():
                self._job.crowded_at = time.time_ns()
                warnings.warn(
                    f"{self.label} is not cached in {quote_path(self._folder.path)}, so each read "
                    f"fetches it again: {error}",
                    RuntimeWarning,
                    stacklevel=1,
                )

    def _reserve(self, name: str, nbytes: int) -> str | None:
        with self._writing():
            if not self._is_crowded():
                if reserved := self._folder.reserve(name, nbytes, self._job.since):
                    return reserved
                self._job.crowded_at = time.time_ns()
        return None

    async def _release(self, reserved: str | None) -> None:
        if reserved is not None:
            with suppress(OSError):  # as when it has become a block
                await self.proactor.offload_shielded(os.unlink, reserved)

    def _deliver(self, reserved: str, name: str, data: memoryview, ranges: Ranges) -> None:
        for offset, view in ranges:
            copy_bytes(view, data[offset : offset + len(view)])
        with self._writing():
            self._folder.store(reserved, name, data)

    async def _fetch(self, lane: int, wanted: tuple[int, Ranges]) -> bool:
        """Fill ranges of a block through the cache, unless that has no room for it."""
        (number, ranges), offload = wanted, self.proactor.offload
        name, nbytes = self._block(number)
        async with self._fetching[number], self._buffers:
            if await offload(self._folder.read, name, nbytes, ranges):  # another has fetched it
                return True
            reserving = self.proactor.workers.submit(self._reserve, name, nbytes)
            if (reserved := await acquire(reserving, self._release)) is None:
                return False
            try:
                data = scratch(nbytes)
                await self._inner.read_ranges([(_start(number), data)], lane + 1)
                await offload(self._deliver, reserved, name, data, ranges)
            finally:
                await self._release(reserved)
            return True

    async def read_ranges(self, ranges: Ranges, lane: int) -> None:
        if not (missing := await self.proactor.offload(self._read_cached, ranges)):
            return
        fetch = partial(self._fetch, lane)
        filled = await self._session.run(map_bounded, fetch, missing, CONNECTIONS)
        rest = [
            (_start(number) + offset, view)
            for (number, own), done in zip(missing, filled, strict=True)
            if not done
            for offset, view in own
        ]
        if rest:
            await self._inner.read_ranges(rest, lane)
