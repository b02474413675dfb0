"""Keeps more files at hand than a process may have open."""

import resource
import threading
from collections.abc import Awaitable, Callable
from contextlib import AsyncExitStack
from itertools import islice

from .._core import Ranges, SourceChangedError
from .._runtime import FifoLock
from .base import RangeSource, Source
from .remote.sources import CONNECTIONS

_MOST_FILES = 512


def file_allowance() -> int:
    """How many files one call or epoch may keep open, if each takes two descriptors."""
    limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    return _MOST_FILES if limit < 0 else max(1, min(limit // 8, _MOST_FILES))


class _Reopened(RangeSource):
    """A file that may be closed between two reads. It must then still be the same version."""

    whole = True
    lanes = 1

    def __init__(
        self, owner: "OpenSources", first: RangeSource, reopen: Callable[[], Awaitable[Source]]
    ) -> None:
        super().__init__(first.label, first.proactor)
        self.size, self.local, self.status = first.size, first.local, first.status
        self.lanes, self.users = first.lanes, 0
        self._owner, self._first, self._reopen = owner, first, reopen
        self._mutex = FifoLock()

    @property
    def chunk_bytes(self) -> int:
        return self._first.chunk_bytes

    async def _open(self) -> RangeSource:
        try:
            source = await self._reopen()
        except FileNotFoundError:
            raise SourceChangedError(f"{self.label} was removed during the read") from None
        if not isinstance(source, RangeSource) or not self._first.is_same(source):
            await source.aclose()
            raise SourceChangedError(f"{self.label} was replaced during the read")
        return source

    async def read_ranges(self, ranges: Ranges, lane: int) -> None:
        owner = self._owner
        with owner.lock:
            self.users += 1
        try:
            async with self._mutex:
                with owner.lock:
                    kept = owner.open.get(self)
                source = kept or await self._open()
                await owner.keep(self, source)
            await source.read_ranges(ranges, lane)
        finally:
            with owner.lock:
                self.users -= 1


class OpenSources:
    """Owns `count` files. If they are too many, only those that were read last stay open."""

    def __init__(self, count: int, *, local: bool) -> None:
        self.lock = threading.Lock()
        self.open: dict[RangeSource, RangeSource] = {}
        self._most = max(2, 2 * file_allowance() // (1 if local else CONNECTIONS))
        self._all_fit = count <= self._most

    async def add(
        self, source: RangeSource, reopen: Callable[[], Awaitable[Source]]
    ) -> RangeSource:
        """What to read `source` through."""
        given = source if self._all_fit else _Reopened(self, source, reopen)
        await self.keep(given, source)
        return given

    async def keep(self, key: RangeSource, source: RangeSource) -> None:
        with self.lock:
            self.open.pop(key, None)
            self.open[key] = source
            idle = (each for each in self.open if isinstance(each, _Reopened) and not each.users)
            unwanted = list(islice(idle, max(0, len(self.open) - self._most)))
            closing = [self.open.pop(each) for each in unwanted]
        await _close_all(closing)

    async def aclose(self) -> None:
        closing, self.open = list(self.open.values()), {}
        await _close_all(closing)


async def _close_all(sources: list[RangeSource]) -> None:
    async with AsyncExitStack() as steps:  # each is taken even if one before it is interrupted
        for source in sources:
            steps.push_async_callback(source.aclose)
