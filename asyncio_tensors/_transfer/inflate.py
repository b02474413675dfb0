"""A deflated tensor as a sequential source."""

from typing import Any

from .._core.buffers import copy_bytes
from .._core.crc import fast_zlib
from .._core.errors import FormatError
from .._core.text import quote
from .._formats.base import Deflated, Extent
from .._runtime.memory import scratch
from .._runtime.tasks import join
from .._streams.base import Source
from .cursor import Cursor
from .digest import wrong_checksum

_INPUT_BYTES = 4 << 20
_FEED_BYTES = 128 << 10  # the inflater copies what it leaves unread, so it is fed little at a time
_OUTPUT_BYTES = 256 << 10  # stays in the cache for the checksum and the copy


class InflateSource(Source):
    """Gives the declared bytes at most, whatever the stream holds. `verify` ends a whole read."""

    def __init__(self, outer: Cursor, extent: Extent, coding: Deflated) -> None:
        self.label = outer.source.label
        self.proactor = outer.source.proactor
        self._outer = outer
        self._name = extent.name
        self._expected = coding.crc
        self._next, self._end = extent.offset, extent.offset + coding.size
        self._left = self._declared = coding.skip + extent.layout.nbytes
        self._buffer = scratch(min(coding.size, _INPUT_BYTES))
        self._input = memoryview(b"")
        self._inflater: Any = None
        self._crc = 0

    @property
    def chunk_bytes(self) -> int:
        return 16 << 20

    def _broken(self, why: str) -> FormatError:
        return FormatError(f"{self.label}: tensor {quote(self._name)} is damaged: {why}")

    def _inflate(self, view: memoryview) -> int:
        zlib = fast_zlib()
        inflater = self._inflater = self._inflater or zlib.decompressobj(-15)
        done = 0
        while done < len(view) and not inflater.eof:
            feed = inflater.unconsumed_tail
            if not feed:
                feed, self._input = self._input[:_FEED_BYTES], self._input[_FEED_BYTES:]
            try:
                piece = inflater.decompress(feed, min(_OUTPUT_BYTES, len(view) - done))
            except zlib.error as error:
                raise self._broken(f"its deflate stream is broken: {error}") from None
            if not piece and not feed:
                break
            self._crc = zlib.crc32(piece, self._crc)
            copy_bytes(view[done : done + len(piece)], memoryview(piece))
            done += len(piece)
        return done

    async def _some(self, view: memoryview) -> int:
        while True:
            if not self._input and self._next < self._end:
                piece = self._buffer[: self._end - self._next]
                await self._outer.read_ranges([(self._next, piece)])
                self._input, self._next = piece, self._next + len(piece)
            count = await join(self.proactor.workers.submit(self._inflate, view))
            if count or self._inflater.eof or self._next == self._end:
                return count

    async def readinto(self, view: memoryview) -> int:
        if not self._left:
            return 0
        count = await self._some(view[: self._left])
        if not count:
            found = self._declared - self._left
            raise self._broken(
                f"expected it to inflate to {self._declared:,} bytes, found {found:,}"
            )
        self._left -= count
        return count

    async def verify(self) -> None:
        while self._left:  # the header of a tensor with no values
            await self.readinto(scratch(self._left))
        crc = self._crc
        if not self._inflater.eof and await self._some(scratch(1)):
            raise self._broken(f"it inflates past the {self._declared:,} bytes that it declares")
        if crc != self._expected:
            raise wrong_checksum(self.label, self._name, self._expected, crc)
