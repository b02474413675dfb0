"""Sinks over stores, over functions that take bytes, and in front of other sinks."""

import errno
from collections.abc import Awaitable, Callable

from .._core import Ranges, regroup
from .._runtime import Proactor, pace
from .base import PIECE_BYTES, Sink, Writable
from .stores import Store


class StoreSink(Sink):
    """`leave_at` is told the position after each write. Closing lets go of `owned` memory."""

    local = True

    def __init__(
        self,
        store: Store,
        proactor: Proactor,
        *,
        start: int = 0,
        leave_at: Callable[[int], object] | None = None,
        owned: bool = False,
    ) -> None:
        super().__init__(store.label, proactor)
        self.store = store
        self._start = start
        self._leave_at = leave_at
        self._owned = owned
        store.reserve(start, 0)

    async def reserve(self, nbytes: int) -> None:
        self.store.reserve(self._start + self.written, nbytes)

    async def write(self, views: list[memoryview]) -> None:
        nbytes = sum(map(len, views))
        offset = self._start + self.written
        self.written += nbytes
        if self.store.is_quick(nbytes, len(views)):
            self.store.write(offset, views)
        else:
            await self.proactor.offload(self.store.write, offset, views)
        if self._leave_at is not None:
            self._leave_at(offset + nbytes)

    @property
    def can_rewrite(self) -> bool:
        return True

    def _rewrite(self, patches: Ranges) -> None:
        for offset, view in patches:
            self.store.write(self._start + offset, [view])

    async def rewrite(self, patches: Ranges) -> None:
        await self.proactor.offload(self._rewrite, patches)

    async def aclose(self) -> None:
        if self._owned:
            self.store.close()


class PieceSink(Sink):
    """Gives copies to `push`, since transports and foreign calls may keep what they are given."""

    def __init__(
        self,
        push: Callable[[bytes], Awaitable[object]],
        label: str,
        proactor: Proactor,
        flush: Callable[[], Awaitable[object]] | None = None,
    ) -> None:
        super().__init__(label, proactor)
        self._push = push
        self._flush = flush

    async def write(self, views: list[memoryview]) -> None:
        for piece in map(b"".join, regroup(views, PIECE_BYTES)):
            await pace()
            self.written += len(piece)
            rest = piece
            # Sockets and raw files take part of it, and say how much.
            while type(count := await self._push(rest)) is int and count < len(rest):
                if count <= 0:
                    raise BlockingIOError(errno.EAGAIN, f"{self.label} takes no bytes")
                rest = rest[count:]

    async def flush(self) -> None:
        if self._flush is not None:
            await self._flush()


class WritableSink(Sink):
    def __init__(self, writable: Writable, label: str, proactor: Proactor) -> None:
        super().__init__(label, proactor)
        self._writable = writable

    async def write(self, views: list[memoryview]) -> None:
        self.written += sum(map(len, views))
        await self._writable.write(*(view.toreadonly() for view in views))


class RewriteSink(Sink):
    """Replaces the bytes of `inner` from `offset` on."""

    def __init__(self, inner: Sink, offset: int) -> None:
        super().__init__(inner.label, inner.proactor)
        self.local = inner.local
        self._inner = inner
        self._offset = offset

    async def write(self, views: list[memoryview]) -> None:
        for view in views:
            await self._inner.rewrite([(self._offset + self.written, view)])
            self.written += len(view)


class NullSink(Sink):
    local = True

    @property
    def can_rewrite(self) -> bool:
        return True

    async def write(self, views: list[memoryview]) -> None:
        self.written += sum(map(len, views))
