"""Sums a tensor's bytes on their way to a sink, and may deflate them."""

import zlib
from typing import Any

from .._core.buffers import regroup
from .._core.crc import fast_zlib
from .._runtime.tasks import join, stop
from .._streams.base import Sink

_SUM_INLINE_BYTES = 64 << 10
_DEFLATE_BYTES = 1 << 20
_LAST_BLOCK = b"\3\0"


def _crc(views: list[memoryview], crc: int, library: Any = None) -> int:
    for view in views:
        crc = (library or fast_zlib()).crc32(view, crc)
    return crc


def _deflate(views: list[memoryview]) -> memoryview:
    # Pieces that end on a byte boundary join into one stream, so each can have its own thread.
    deflater = zlib.compressobj(wbits=-15)
    return memoryview(b"".join([*map(deflater.compress, views), deflater.flush(zlib.Z_SYNC_FLUSH)]))


class SealedSink(Sink):
    """`written` counts what the inner sink was given. `flush` ends the tensor."""

    def __init__(self, inner: Sink, *, deflate: bool) -> None:
        self.label, self.local, self.proactor = inner.label, inner.local, inner.proactor
        self.crc = 0
        self._inner = inner
        self._deflate = deflate

    @property
    def chunk_bytes(self) -> int:
        return (
            4 * self.proactor.cores * _DEFLATE_BYTES if self._deflate else self._inner.chunk_bytes
        )

    async def _pass_on(self, views: list[memoryview]) -> None:
        self.written += sum(map(len, views))
        await self._inner.write(views)

    async def write(self, views: list[memoryview]) -> None:
        if not self._deflate and sum(map(len, views)) <= _SUM_INLINE_BYTES:
            self.crc = _crc(views, self.crc, zlib)
            await self._pass_on(views)
            return
        submit = self.proactor.workers.submit
        crc = submit(_crc, views, self.crc)
        groups = regroup(views, _DEFLATE_BYTES) if self._deflate else ()
        pieces = [submit(_deflate, group) for group in groups]
        try:
            await self._pass_on([await join(piece) for piece in pieces] or views)
            self.crc = await join(crc)
        finally:
            await stop([crc, *pieces])

    async def flush(self) -> None:
        if self._deflate:
            await self._pass_on([memoryview(_LAST_BLOCK)])
