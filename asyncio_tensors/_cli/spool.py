"""Temporary files, for what must be read in another order than it comes in."""

import tempfile

from .._runtime.memory import scratch
from .._streams import spool
from .._streams.base import Source

_COPY_BYTES = 1 << 20


class Spool(spool.Spool):
    """Its errors advise the machine's owner, which those of a server must not."""

    async def append(self, piece: memoryview) -> None:
        try:
            await super().append(piece)
        except OSError as error:
            reason = f"{error.strerror}, for a copy of {self.label}; set TMPDIR to another folder"
            raise OSError(error.errno, reason, tempfile.gettempdir()) from None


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
        copy = self._spool = await Spool.create(self.label, self.proactor)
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
