"""Codecs: checksums and compression, on the way in and on the way out."""

import math
import threading
import zlib
from contextlib import aclosing
from functools import cached_property

from .._core import (
    Checksum,
    ChecksumError,
    Compressed,
    Decompressor,
    FormatError,
    Span,
    StoredTensor,
    quote,
    regroup,
    view_of,
)
from .._io import Sink, Source, StreamSource
from .._native import Extent, MoveJob, Pieces, crc32, crc_join, gather_bytes
from .._runtime import Future, Pool, Prefetcher, pace, scratch
from .cursor import Cursor


def wrong_checksum(label: str, name: str, expected: int, found: int) -> ChecksumError:
    return ChecksumError(
        f"{label}: tensor {quote(name)} is damaged: expected the CRC-32 {expected:08x}, "
        f"found {found:08x}"
    )


class Digest:
    def __init__(self, label: str, name: str, checksum: Checksum, nbytes: int) -> None:
        self._label = label
        self._name = name
        self._expected, self._padding = checksum.crc, checksum.padding
        self._missing = nbytes
        self._lock = threading.Lock()
        self._runs = {0: (0, checksum.seed)}  # by where each ends: where it starts, and its CRC

    def add(self, start: int, view: memoryview) -> None:
        """Add a piece, which blocks. The one that completes the tensor raises if it is damaged."""
        self.join(start, len(view), crc32(view))

    __call__ = add

    def join(self, start: int, nbytes: int, crc: int) -> None:
        """As `add`, for a piece whose own CRC is known."""
        with self._lock:
            first, before = self._runs.pop(start, (start, 0))
            self._runs[start + nbytes] = (first, crc_join(before, crc, nbytes))
            self._missing -= nbytes
            if self._missing:
                return
        (_, (_, found)), *rest = sorted(self._runs.items())
        for end, (first, crc) in rest:
            found = crc_join(found, crc, end - first)
        if (found := zlib.crc32(self._padding, found)) != self._expected:
            raise wrong_checksum(self._label, self._name, self._expected, found)


_INPUT_BYTES = 4 << 20
_OUTPUT_BYTES = 4 << 20
"""Each piece takes some turns at the GIL, so it is large."""


def digest_of(label: str, stored: StoredTensor) -> Digest | None:
    blob, nbytes = stored.blob, stored.layout.nbytes
    if blob.checksum is None or blob.codec is not None or not stored.fills_blob:
        return None
    return Digest(label, stored.name, blob.checksum, nbytes)


def needs_own_pass(source: Source, stored: StoredTensor) -> bool:
    """Whether it is a view of a blob whose checksum is yet to be verified, by `verify_blob`."""
    blob = stored.blob
    unseen = blob.checksum is not None and blob.codec is None and not stored.fills_blob
    return unseen and blob.offset not in source.verified


async def verify_blob(stored: StoredTensor, cursor: Cursor) -> None:
    """Read all of a tensor's blob, only to verify its checksum."""
    source, blob = cursor.source, stored.blob
    assert blob.checksum is not None
    digest = Digest(source.label, stored.name, blob.checksum, blob.size)
    buffer = scratch(min(blob.size, _INPUT_BYTES))
    for start in range(0, blob.size, _INPUT_BYTES):
        await cursor.read_ranges([(blob.offset + start, piece := buffer[: blob.size - start])])
        await source.proactor.offload(digest.add, start, piece)
        await pace()
    source.verified.add(blob.offset)


def _copy_summed(target: memoryview, source: memoryview, crc: int = 0) -> int:
    """Copy between buffers of one length, and go on with a CRC-32, in one pass over memory."""
    if source:
        pieces = Pieces()
        pieces.add(Extent(Span.of_bytes(source), 0, len(source)), target, summed=True)
        for part in MoveJob(pieces).run():
            crc = crc_join(crc, part.crc, part.nbytes)
    return crc


class InflateSource(StreamSource):
    """A compressed blob as a stream of plain bytes.

    It gives the declared bytes at most, whatever the blob holds. `verify` ends a whole read.
    """

    def __init__(self, outer: Cursor, stored: StoredTensor) -> None:
        super().__init__(outer.source.label, outer.source.proactor)
        blob = stored.blob
        assert isinstance(blob.codec, Compressed)
        self.local = outer.source.local
        self._outer = outer
        self._name = stored.name
        self._expected = blob.checksum
        self._next, self._end = blob.offset, blob.offset + blob.size
        self._left = self._declared = blob.codec.plain_size
        self._buffer = scratch(min(blob.size, _INPUT_BYTES))
        self._input, self._hungry = view_of(b""), True
        self._codec = blob.codec
        self._crc = 0

    @property
    def chunk_bytes(self) -> int:
        return 16 << 20

    def _broken(self, why: str) -> FormatError:
        return FormatError(f"{self.label}: tensor {quote(self._name)} is damaged: {why}")

    @cached_property
    def _inflater(self) -> Decompressor:
        return Decompressor(self._codec, fast=True)

    def _inflate(self, view: memoryview) -> int:
        inflater, done = self._inflater, 0
        while done < len(view) and not inflater.eof:
            feed, self._input = self._input, view_of(b"")
            try:
                piece = inflater.decompress(feed, min(_OUTPUT_BYTES, len(view) - done))
            except FormatError as error:
                raise self._broken(str(error)) from None
            if not piece and inflater.needs_input:
                break
            self._crc = _copy_summed(view[done : done + len(piece)], view_of(piece), self._crc)
            done += len(piece)
        self._hungry = inflater.needs_input
        return done

    async def _some(self, view: memoryview) -> int:
        while True:
            if self._hungry and self._next < self._end:
                piece = self._buffer[: self._end - self._next]
                await self._outer.read_ranges([(self._next, piece)])
                self._input, self._next = piece, self._next + len(piece)
            count = await self.proactor.offload(self._inflate, view)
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
        while self._left:  # padding, or the rest of a storage that a tensor is a view of
            await self.readinto(scratch(min(self._left, _INPUT_BYTES)))
        crc = self._crc
        ends = self._codec.method != "LZMA"  # which need not mark its end
        if ends and not self._inflater.eof and await self._some(scratch(1)):
            raise self._broken(f"it inflates past the {self._declared:,} bytes that it declares")
        if self._expected is not None and crc != self._expected.crc:
            raise wrong_checksum(self.label, self._name, self._expected.crc, crc)


_DEFLATE_BYTES = 1 << 20
_LAST_BLOCK = b"\3\0"


class BlobReader:
    """The one way to a tensor's plain bytes, whatever its blob's codec and checksum.

    Attributes:
        cursor: Reads them. That of a compressed blob cannot go back.
        start: The tensor's offset there.
        digest: Must be shown each of its bytes, with their offset in the tensor, if it is not None.
    """

    def __init__(self, cursor: Cursor, stored: StoredTensor, pool: Pool) -> None:
        self.cursor, self.start = cursor, stored.start
        self.digest = digest_of(cursor.source.label, stored)
        self._stored, self._inflated = stored, None
        if isinstance(stored.blob.codec, Compressed):
            self._inflated = InflateSource(cursor, stored)
            self.cursor, self.start = Cursor(self._inflated, pool, horizon=math.inf), stored.offset

    async def verify(self) -> None:
        """Check the blob's checksum. Call this once all of the tensor has been read."""
        if self._inflated is not None:
            await self._inflated.verify()
        elif needs_own_pass(self.cursor.source, self._stored):
            await verify_blob(self._stored, self.cursor)


class Sum:
    """The CRC-32 of the bytes that are written for one tensor."""

    crc = 0


def _deflate(views: list[memoryview]) -> tuple[memoryview, int, int]:
    """What to write, and the CRC and length of its plain bytes.

    They are copied first, so that the two agree even if the caller changes its array meanwhile.
    """
    data = scratch(nbytes := sum(map(len, views)))
    gather_bytes(data, views)
    deflater = zlib.compressobj(
        wbits=-15
    )  # pieces that end on a byte boundary join into one stream
    return view_of(deflater.compress(data) + deflater.flush(zlib.Z_SYNC_FLUSH)), crc32(data), nbytes


class DeflateSink(Sink):
    """Deflates one tensor on all cores, and computes its CRC-32.

    `written` counts what the inner sink was given. `flush` ends the tensor.
    """

    def __init__(self, inner: Sink) -> None:
        super().__init__(inner.label, inner.proactor)
        self.local = inner.local
        self.crc = 0
        self._inner = inner

    @property
    def chunk_bytes(self) -> int:
        return 4 * self.proactor.cores * _DEFLATE_BYTES

    async def _pass_on(self, data: memoryview) -> None:
        self.written += len(data)
        await self._inner.write([data])

    async def write(self, views: list[memoryview]) -> None:
        groups = iter(regroup(views, _DEFLATE_BYTES))

        def start() -> Future[tuple[memoryview, int, int]] | None:
            group = next(groups, None)
            return None if group is None else self.proactor.bulk.submit(_deflate, group)

        async with aclosing(Prefetcher(start, self.proactor.cores)) as pieces:
            async for data, crc, nbytes in pieces:
                pieces.fill()
                self.crc = crc_join(self.crc, crc, nbytes)
                await self._pass_on(data)

    async def flush(self) -> None:
        await self._pass_on(view_of(_LAST_BLOCK))
