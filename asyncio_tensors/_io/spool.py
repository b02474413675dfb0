"""Temporary files, for what must be read in another order than it comes in."""

import tempfile
from functools import partial
from typing import Any, Self

from .._runtime import Proactor, scratch
from .base import RangeSource, StreamSource, on_worker
from .files import FileStore
from .sources import StoreSource

_COPY_BYTES = 1 << 20


class Spool(StoreSource):
    """Written front to back, and read in any order. It has no name, so it is never left behind.

    With `advise`, an error tells the machine's owner what to do, which a server's must not.
    """

    def __init__(self, label: str, advise: bool, proactor: Proactor) -> None:
        file: Any = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
        super().__init__(FileStore(file, label), proactor, owned=True)
        self._advise = advise

    @classmethod
    async def create(cls, label: str, proactor: Proactor, *, advise: bool = False) -> Self:
        return await on_worker(partial(cls, label, advise)).open(proactor)

    async def append(self, *pieces: memoryview) -> None:
        try:
            await self.proactor.offload(self.store.write, self.size, pieces)
        except OSError as error:
            if not self._advise:
                raise
            reason = f"{error.strerror}, for a copy of {self.label}; set TMPDIR to another folder"
            raise OSError(error.errno, reason, tempfile.gettempdir()) from None
        self.size += sum(map(len, pieces))


class Rewindable(StreamSource):
    """A stream that can still become a file, until `forget` drops the bytes that were read."""

    def __init__(self, stream: StreamSource) -> None:
        super().__init__(stream.label, stream.proactor)
        self.beside = stream.beside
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

    async def by_ranges(self, consumed: int) -> RangeSource:
        assert self._seen is not None
        copy = self._spool = await Spool.create(self.label, self.proactor, advise=True)
        await copy.append(memoryview(self._seen))
        self.forget()
        buffer = scratch(_COPY_BYTES)
        while count := await self._stream.readinto(buffer):
            await copy.append(buffer[:count])
        return copy

    async def aclose(self) -> None:
        try:
            await self._stream.aclose()
        finally:
            if self._spool is not None:
                await self._spool.aclose()
