"""Sources over pieces of bytes, over each other, and over the user's own protocols."""

import operator
import tempfile
from bisect import bisect_right
from collections.abc import Awaitable, Callable, Iterator, Sequence
from functools import partial
from itertools import accumulate, groupby
from typing import Any, Self

from .._core import Buffer, Ranges, SourceChangedError, byte_view, view_of
from .._native import Extent, copy_bytes
from .._runtime import Proactor, pace, scratch
from .base import (
    PIECE_BYTES,
    UNCACHED,
    RangeReadable,
    RangeSource,
    Readable,
    Source,
    StreamSource,
    on_worker,
)
from .files import FileSource

_USER_LANES = 4
_FEW_PARTS = 8


class PieceSource(StreamSource):
    """Bytes that come as objects. `pull(n)` gives the next, of about n bytes, or None at the end.

    A piece is used up before the next is pulled, so its producer may reuse one buffer.
    """

    def __init__(
        self, pull: Callable[[int], Awaitable[Buffer | None]], label: str, proactor: Proactor
    ) -> None:
        super().__init__(label, proactor)
        self._pull = pull
        self._piece = view_of(b"")

    def available(self) -> int:
        return len(self._piece)

    async def readinto(self, view: memoryview) -> int:
        await pace()
        while not self._piece:
            piece = await self._pull(len(view))
            if piece is None:
                return 0
            try:
                self._piece = byte_view(piece)
            except TypeError:
                raise TypeError(f"{self.label} gave {type(piece).__name__}, not bytes") from None
            if not self._piece:
                await pace()
        count = min(len(view), len(self._piece))
        if count <= PIECE_BYTES:
            copy_bytes(view[:count], self._piece[:count])
        else:
            await self.proactor.offload(copy_bytes, view[:count], self._piece[:count])
        self._piece = self._piece[count:] if count < len(self._piece) else view_of(b"")
        return count


class SeekingSource(RangeSource):
    """Ranges from `piece_at(offset, n)`, which gives up to n bytes as an object."""

    def __init__(
        self, piece_at: Callable[[int, int], Awaitable[Any]], stream: Source, start: int, size: int
    ) -> None:
        super().__init__(stream.label, stream.proactor)
        self.start, self.size = start, size
        self._piece_at = piece_at

    async def read_ranges(self, ranges: Ranges, lane: int) -> None:
        for offset, view in ranges:
            done = 0
            while done < len(view):
                piece = await self._piece_at(offset + done, min(len(view) - done, PIECE_BYTES))
                if not piece:
                    raise SourceChangedError(f"{self.label} now ends at offset {offset + done:,}")
                copy_bytes(view[done : done + len(piece)], view_of(piece))
                done += len(piece)


class ReadableSource(StreamSource):
    def __init__(self, readable: Readable, label: str, proactor: Proactor) -> None:
        super().__init__(label, proactor)
        self._readable = readable

    async def by_ranges(self, consumed: int) -> RangeSource | None:
        if not isinstance(self._readable, RangeReadable):
            return None
        return RangeReadableSource(self._readable, self.label, self.proactor)

    async def readinto(self, view: memoryview) -> int:
        await pace()
        count = await self._readable.readinto(view)
        if not hasattr(count, "__index__") or not 0 <= count <= len(view):
            raise ValueError(f"{self.label}.readinto gave {count!r} for {len(view):,} bytes")
        return operator.index(count)


class RangeReadableSource(RangeSource):
    whole = True
    lanes = _USER_LANES

    def __init__(self, readable: RangeReadable, label: str, proactor: Proactor) -> None:
        super().__init__(label, proactor)
        self.size = operator.index(readable.size)
        self._readable = readable

    async def read_ranges(self, ranges: Ranges, lane: int) -> None:
        await pace()
        await self._readable.read_ranges(list(ranges))


class JoinedSource(RangeSource):
    """Sources end to end, each from its `start`. It does not own them."""

    whole = True
    lanes = 1

    def __init__(self, parts: Sequence[RangeSource], label: str, proactor: Proactor) -> None:
        super().__init__(label, proactor)
        self.local = all(part.local for part in parts)
        self.located = all(part.located for part in parts)
        self.cold = any(part.cold for part in parts)
        self.starts = list(accumulate((part.size - part.start for part in parts), initial=0))
        self.size = self.starts[-1]
        self.parts = parts
        self.lanes = max((part.lanes for part in parts), default=1)

    @property
    def chunk_bytes(self) -> int:
        return self.parts[0].chunk_bytes if self.parts else super().chunk_bytes

    def _locate(self, offset: int) -> tuple[RangeSource, int]:
        index = bisect_right(self.starts, offset) - 1
        return self.parts[index], offset - self.starts[index] + self.parts[index].start

    def extents(self, offset: int, nbytes: int, lane: int = 0) -> list[Extent]:
        found: list[Extent] = []
        few = len(self.parts) <= _FEW_PARTS
        while nbytes:
            part, within = self._locate(offset)
            size = min(nbytes, part.size - within)
            found += part.extents(within, size, lane if few or lane == UNCACHED else 0)
            offset, nbytes = offset + size, nbytes - size
        return found

    def _split(self, ranges: Ranges, lane: int) -> Iterator[tuple[RangeSource, Ranges, int]]:
        pieces = []
        for offset, view in ranges:
            done = 0
            while done < len(view):
                part, within = self._locate(offset + done)
                piece = view[done : done + part.size - within]
                pieces.append((part, (within, piece)))
                done += len(piece)
        # Lanes would multiply the descriptors of many parts, and rarely meet in one.
        lane = lane if len(self.parts) <= _FEW_PARTS else 0
        for part, group in groupby(pieces, key=lambda each: each[0]):
            yield part, [each[1] for each in group], lane

    async def read_ranges(self, ranges: Ranges, lane: int) -> None:
        for part, own, number in self._split(ranges, lane):
            await part.read_ranges(own, number)

    async def read_unverified(self, ranges: Ranges, lane: int) -> None:
        for part, own, number in self._split(ranges, lane):
            await part.read_unverified(own, number)

    def verify(self) -> None:
        for part in self.parts:
            part.verify()


async def first_bytes(source: Source, most: int) -> memoryview:
    data, done = scratch(min(most if source.size is None else source.size, most)), 0
    if isinstance(source, RangeSource):
        await source.read_ranges([(0, data)], 0)
        return data
    assert isinstance(source, StreamSource)
    while done < len(data) and (count := await source.readinto(data[done:])):
        done += count
    return data[:done]


_COPY_BYTES = 1 << 20


class Spool(FileSource):
    """Written front to back, and read in any order. It has no name, so it is never left behind.

    With `advise`, an error tells the machine's owner what to do, which a server's must not.
    """

    def __init__(self, label: str, advise: bool, proactor: Proactor) -> None:
        file: Any = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
        super().__init__(file, label)
        self.on(proactor)
        self._advise = advise

    @classmethod
    async def create(cls, label: str, proactor: Proactor, *, advise: bool = False) -> Self:
        return await on_worker(partial(cls, label, advise)).open(proactor)

    async def append(self, *pieces: memoryview) -> None:
        try:
            await self.proactor.offload(self.write, self.size, pieces)
        except OSError as error:
            if not self._advise:
                raise
            reason = f"{error.strerror}, for a copy of {self.label}; set TMPDIR to another folder"
            raise OSError(error.errno, reason, tempfile.gettempdir()) from None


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
        await copy.append(view_of(self._seen))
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
