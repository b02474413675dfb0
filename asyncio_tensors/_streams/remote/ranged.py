"""A source that asks only for the ranges that are read."""

from collections import deque
from collections.abc import Iterator

import anyio

from ..._core.buffers import Ranges, copy_bytes
from ..._runtime.memory import scratch
from ..._runtime.pacing import Pacer
from ..._runtime.tasks import together
from .download import Download, Origin, RemoteSource, Version
from .session import Session

HEAD_BYTES = 256 << 10
"""What opening asks for. Most headers lie within it."""

CONNECTIONS = 16
_REQUEST_BYTES = 16 << 20
_GAP_BYTES = 128 << 10
"""Unwanted bytes between two ranges that cost less than another request would."""

_AHEAD_BYTES = 4 << 20
_STREAK = 3
"""After this many requests that each go on from the last, more are likely."""


def requests(ranges: Ranges) -> Iterator[Ranges]:
    """Group ascending ranges into what one request each will fetch."""
    pacer = Pacer()
    group: list[tuple[int, memoryview]] = []
    first = end = 0
    for start, view in ranges:
        for at in range(0, len(view), _REQUEST_BYTES):
            offset, part = start + at, view[at : at + _REQUEST_BYTES]
            near = 0 <= offset - end <= _GAP_BYTES and offset + len(part) - first <= _REQUEST_BYTES
            if group and not near:
                yield group
                group = []
            if not group:
                first = offset
            group.append((offset, part))
            end = offset + len(part)
        pacer.breathe()
    if group:
        yield group


class RangedSource(RemoteSource):
    """It keeps the object's first bytes, and reads ahead of a caller that goes straight on.

    The last two such blocks are kept, since a record may lie across both.
    """

    size: int

    def __init__(
        self, session: Session, origin: Origin, version: Version, head: memoryview
    ) -> None:
        self._attach(session, version)
        self._origin = origin
        self._connections = anyio.Semaphore(CONNECTIONS)
        self._head = (0, head)
        self._ahead: deque[tuple[int, memoryview]] = deque(maxlen=2)
        self._last = (0, len(head))  # the offsets of the latest request
        self._streak = 0

    @property
    def lanes(self) -> int:
        return CONNECTIONS

    @property
    def chunk_bytes(self) -> int:
        return _REQUEST_BYTES

    async def read_ranges(self, ranges: Ranges, lane: int) -> None:
        await self._session.run(self._read, ranges)

    async def _read(self, ranges: Ranges) -> None:
        pacer = Pacer()
        wanted = []
        for offset, view in ranges:
            self.check_range(offset, len(view))
            for start, kept in (self._head, *self._ahead):
                if 0 <= offset - start < len(kept):
                    part = kept[offset - start : offset - start + len(view)]
                    copy_bytes(view[: len(part)], part)
                    offset, view = offset + len(part), view[len(part) :]
            if view:
                wanted.append((offset, view))
            await pacer.step()
        if len(wanted) == 1 and (ahead := self._worth_ahead(*wanted[0])):
            [(offset, view)] = wanted
            block = scratch(len(view) + ahead)
            await self._fetch(deque([[(offset, block)]]))
            copy_bytes(view, block[: len(view)])
            self._ahead.append((offset, block))
        elif wanted:
            waiting = deque(requests(wanted))
            await together([lambda: self._fetch(waiting)] * min(len(waiting), CONNECTIONS))

    def _worth_ahead(self, offset: int, view: memoryview) -> int:
        """How far to read past this range, so that a run of small records is not a request each."""
        onward = self._last[0] <= offset <= self._last[1] and len(view) < _AHEAD_BYTES
        self._streak = self._streak + 1 if onward else 0
        end, ahead = offset + len(view), 0
        if self._streak >= _STREAK:
            ahead = min(HEAD_BYTES << min(self._streak - _STREAK, 8), _AHEAD_BYTES, self.size - end)
        self._last = offset, end + ahead
        return ahead

    async def _fetch(self, waiting: deque[Ranges]) -> None:
        while waiting:
            ranges = waiting.popleft()
            stop = ranges[-1][0] + len(ranges[-1][1])
            download = Download(self._origin, ranges[0][0], stop, self.version)
            async with self._connections:
                try:
                    await download.fill(ranges)
                finally:
                    await download.aclose()
