"""Keeps more files at hand than a process may have open."""

import resource
import threading
from collections.abc import AsyncIterator, Awaitable, Callable, Hashable
from contextlib import AsyncExitStack, asynccontextmanager
from typing import Generic, TypeVar

from .._core import Ranges, SourceChangedError
from .._runtime import FifoLock, Future, wait_detached
from .base import RangeSource, Source

T = TypeVar("T")

_MOST_FILES = 512


def file_allowance() -> int:
    """How many files one call or epoch may keep open, if each takes two descriptors."""
    limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    return _MOST_FILES if limit < 0 else max(1, min(limit // 8, _MOST_FILES))


class _Entry(Generic[T]):
    def __init__(self) -> None:
        self.opened: T | None = None
        self.users, self.opening, self.cleanup = 0, FifoLock(), AsyncExitStack()


class OpenFiles(Generic[T]):
    """Keeps open the `most` files that were used last. Its users may be on any thread."""

    def __init__(self, most: int) -> None:
        self.most = most
        self._lock = threading.Lock()
        self._entries: dict[Hashable, _Entry[T]] = {}
        self._released: Future[None] = Future()

    async def _claim(self, key: Hashable) -> _Entry[T]:
        entries = self._entries
        while True:
            with self._lock:
                if key in entries or len(entries) < self.most:
                    entry = entries[key] = entries.pop(key) if key in entries else _Entry()
                    entry.users += 1
                    return entry
                idle = (entries.pop(each) for each in entries if not entries[each].users)
                evicted, released = next(idle, None), self._released
            await (evicted.cleanup.aclose() if evicted else wait_detached(released))

    @asynccontextmanager
    async def use(
        self, key: Hashable, open: Callable[[AsyncExitStack], Awaitable[T]]
    ) -> AsyncIterator[T]:
        """What `open` gives, or gave before. What it leaves on the stack closes the file."""
        entry = await self._claim(key)
        try:
            async with entry.opening:
                if entry.opened is None:
                    entry.opened = await open(entry.cleanup)
            yield entry.opened
        finally:
            with self._lock:
                entry.users -= 1
                released, self._released = self._released, Future()
            released.finish(None)

    async def aclose(self) -> None:
        """Close every file. Call this once none is in use."""
        async with AsyncExitStack() as steps:  # each is taken even if one before it is interrupted
            while self._entries:
                steps.push_async_callback(self._entries.popitem()[1].cleanup.aclose)


class ReopenedSource(RangeSource):
    """A file that may be closed between two reads. It must then still be the version `first`."""

    whole = True
    lanes = 1

    def __init__(
        self,
        files: OpenFiles[RangeSource],
        key: Hashable,
        first: RangeSource,
        reopen: Callable[[], Awaitable[Source]],
    ) -> None:
        super().__init__(first.label, first.proactor)
        self.size, self.local, self.status = first.size, first.local, first.status
        self.lanes = first.lanes
        self._files, self._key, self._first, self._reopen = files, key, first, reopen

    @property
    def chunk_bytes(self) -> int:
        return self._first.chunk_bytes

    async def _open(self, cleanup: AsyncExitStack) -> RangeSource:
        try:
            source = await self._reopen()
        except FileNotFoundError:
            raise SourceChangedError(f"{self.label} was removed during the read") from None
        cleanup.push_async_callback(source.aclose)
        if not isinstance(source, RangeSource) or not self._first.is_same(source):
            raise SourceChangedError(f"{self.label} was replaced during the read")
        return source

    async def read_ranges(self, ranges: Ranges, lane: int) -> None:
        async with self._files.use(self._key, self._open) as source:
            await source.read_ranges(ranges, lane)
