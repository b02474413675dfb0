"""Temporary files, for what must be read in another order than it comes in."""

import tempfile
from typing import Any

from .._runtime.memory import scratch
from .._runtime.proactor import Proactor
from .._runtime.tasks import join
from .._streams.base import Source
from .._streams.file_store import FileStore
from .._streams.opener import on_worker
from .._streams.sources import StoreSource

_COPY_BYTES = 1 << 20


class Spool(StoreSource):
    """A file with no name, so that nothing is left however the process ends."""

    def __init__(self, label: str) -> None:
        file: Any = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
        self._file = FileStore(file, label)
        super().__init__(self._file, owned=True)

    @staticmethod
    async def create(label: str, proactor: Proactor) -> "Spool":
        return await on_worker(lambda: Spool(label)).open(proactor)

    async def append(self, piece: memoryview) -> None:
        try:
            await join(self.proactor.workers.submit(self._file.write, self.size, [piece]))
        except OSError as error:
            reason = f"{error.strerror}, for a copy of {self.label}; set TMPDIR to another folder"
            raise OSError(error.errno, reason, tempfile.gettempdir()) from None
        self.size += len(piece)


class Pipe(Source):
    """A stream that can still become a file, until `forget` drops the bytes that were read."""

    def __init__(self, stream: Source) -> None:
        self.label, self.proactor, self.beside = stream.label, stream.proactor, stream.beside
        self._stream = stream
        self._seen: bytearray | None = bytearray()
        self._spool: Spool | None = None

    def forget(self) -> None:
        self._seen = None

    def available(self) -> int:
        return self._stream.available()

    async def readinto(self, view: memoryview) -> int:
        count = await self._stream.readinto(view)
        if self._seen is not None:
            self._seen += view[:count]
        return count

    async def by_ranges(self, consumed: int) -> Source:
        assert self._seen is not None
        spool = self._spool = await Spool.create(self.label, self.proactor)
        await spool.append(memoryview(self._seen))
        self.forget()
        buffer = scratch(_COPY_BYTES)
        while count := await self._stream.readinto(buffer):
            await spool.append(buffer[:count])
        return spool

    async def aclose(self) -> None:
        try:
            await self._stream.aclose()
        finally:
            if self._spool is not None:
                await self._spool.aclose()
