"""Sources over one download of a whole object.

Starting such a download again is costly, so a caller's cancellation never interrupts it: the step
under way goes on, in private memory, until the source is closed.
"""

import io
import tempfile

from ..._core.buffers import Ranges
from ..._runtime.tasks import Task, complete, join, wait
from ..sources import PieceSource
from ..vectored_io import read_at, write_at
from .download import Download, RemoteSource
from .session import Session

_STEP_BYTES = 1 << 20


class StreamedSource(RemoteSource, PieceSource):
    """A body of unknown length, which may never end. It is read front to back."""

    whole = False  # with no size, only its end could show what else it holds

    def __init__(self, session: Session, download: Download) -> None:
        super().__init__(self._next_piece, session.label)
        self._attach(session, download.version)
        self._download = download
        self._step: Task[memoryview | None] | None = None

    async def _next_piece(self, size: int) -> memoryview | None:
        self._step = self._step or self._session.start(self._download.next_piece)
        piece = await wait(self._step)
        self._step = None
        return piece


class SpooledSource(RemoteSource):
    """A body of known length. It goes into a nameless temporary file as far as it is read."""

    size: int

    def __init__(self, session: Session, download: Download) -> None:
        self._attach(session, download.version)
        self._download = download
        self._step: Task[None] | None = None
        self._stored = 0
        self._file: io.FileIO | None = None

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
            await wait(self._step)
        if end:
            await join(self.proactor.workers.submit(self._load, ranges))

    async def _advance(self, end: int) -> None:
        pieces, download = [], self._download
        while download.position < min(end, self._stored + _STEP_BYTES):
            piece = await download.next_piece()
            assert piece is not None
            pieces.append(piece)
        await join(self.proactor.workers.submit(self._store, pieces))
        self._stored = download.position

    def _store(self, pieces: list[memoryview]) -> None:
        self._file = self._file or tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
        write_at(self._file.fileno(), pieces, self._stored)

    def _load(self, ranges: Ranges) -> None:
        assert self._file is not None
        for offset, view in ranges:
            read_at(self._file.fileno(), [view], offset)

    async def discard(self) -> None:
        if self._file is not None:
            await complete(self.proactor.workers.submit(self._file.close))
