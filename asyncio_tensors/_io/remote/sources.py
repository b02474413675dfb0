"""Sources over a remote object: by ranges where its server offers them, else over one download.

Starting a whole download again is costly, so a caller's cancellation never interrupts one: the step
under way goes on, in private memory, until the source is closed.
"""

from collections import deque
from collections.abc import Iterator

import anyio

from ..._core import Ranges, yield_gil
from ..._native import copy_bytes
from ..._runtime import Task, pace, scratch, together, wait_detached
from ..base import RangeSource
from ..sources import PieceSource, Spool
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
        yield_gil()
    if group:
        yield group


class RangedSource(RemoteSource, RangeSource):
    """An object that is read by range requests.

    It keeps the object's first bytes, and reads ahead of a caller that goes straight on.

    The last two such blocks are kept, since a record may lie across both.
    """

    size: int
    lanes = CONNECTIONS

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
    def chunk_bytes(self) -> int:
        return _REQUEST_BYTES

    async def read_ranges(self, ranges: Ranges, lane: int) -> None:
        await self._session.run(self._read, ranges, lane)

    async def _read(self, ranges: Ranges, lane: int) -> None:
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
            await pace()
        if len(wanted) == 1 and not lane and (ahead := self._worth_ahead(*wanted[0])):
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


_STEP_BYTES = 1 << 20


class StreamedSource(RemoteSource, PieceSource):
    """A body of unknown length, which may never end. It is read front to back."""

    whole = False  # with no size, only its end could show what else it holds

    def __init__(self, session: Session, download: Download) -> None:
        super().__init__(self._next_piece, session.label, session.proactor)
        self._attach(session, download.version)
        self._download = download
        self._step: Task[memoryview | None] | None = None

    async def _next_piece(self, size: int) -> memoryview | None:
        self._step = self._step or self._session.start(self._download.next_piece)
        piece = await wait_detached(self._step)
        self._step = None
        return piece


class SpooledSource(RemoteSource, RangeSource):
    """A body of known length. It goes into a nameless temporary file as far as it is read."""

    size: int

    def __init__(self, session: Session, download: Download) -> None:
        self._attach(session, download.version)
        self._download = download
        self._step: Task[None] | None = None
        self._stored = 0
        self._spool: Spool | None = None

    async def read_ranges(self, ranges: Ranges, lane: int) -> None:
        await self._session.run(self._read, ranges)

    async def _read(self, ranges: Ranges) -> None:
        end = 0
        for offset, view in ranges:
            self.check_range(offset, len(view))
            end = max(end, offset + len(view) if view else 0)
        while self._stored < end:
            if self._step is None or (self._step.done and self._step.error is None):
                self._step = self._session.start(self._advance, end)
            await wait_detached(self._step)
        if self._spool is not None:
            await self._spool.read_ranges(ranges, 0)

    async def _advance(self, end: int) -> None:
        pieces, download = [], self._download
        while download.position < min(end, self._stored + _STEP_BYTES):
            piece = await download.next_piece()
            assert piece is not None
            pieces.append(piece)
        self._spool = self._spool or await Spool.create(self.label, self.proactor)
        await self._spool.append(*pieces)
        self._stored = download.position

    async def discard(self) -> None:
        if self._spool is not None:
            await self._spool.aclose()
