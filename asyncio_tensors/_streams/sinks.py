"""Sinks over stores, over functions that take bytes, and over the user's own protocol."""

import errno
from collections.abc import Awaitable, Callable

from .._core.buffers import Ranges, regroup
from .._runtime.pacing import Pacer
from .._runtime.tasks import join
from .base import PIECE_BYTES, Sink
from .protocols import Writable
from .stores import Store


class StoreSink(Sink):
    """`leave_at` is told the position after each write. Closing lets go of `owned` memory."""

    local = True

    def __init__(
        self,
        store: Store,
        start: int = 0,
        leave_at: Callable[[int], object] | None = None,
        *,
        owned: bool = False,
    ) -> None:
        self.label = store.label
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
            await join(self.proactor.workers.submit(self.store.write, offset, views))
        if self._leave_at is not None:
            self._leave_at(offset + nbytes)

    @property
    def can_rewrite(self) -> bool:
        return True

    def _rewrite(self, patches: Ranges) -> None:
        for offset, view in patches:
            self.store.write(self._start + offset, [view])

    async def rewrite(self, patches: Ranges) -> None:
        await join(self.proactor.workers.submit(self._rewrite, patches))

    async def aclose(self) -> None:
        if self._owned:
            self.store.close()


class PieceSink(Sink):
    """Gives copies to `push`, since transports and foreign calls may keep what they are given."""

    def __init__(
        self,
        push: Callable[[bytes], Awaitable[object]],
        label: str,
        flush: Callable[[], Awaitable[object]] | None = None,
    ) -> None:
        self.label = label
        self._push = push
        self._flush = flush
        self._pacer = Pacer()

    async def write(self, views: list[memoryview]) -> None:
        for piece in map(b"".join, regroup(views, PIECE_BYTES)):
            await self._pacer.step()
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
    def __init__(self, writable: Writable, label: str) -> None:
        self.label = label
        self._writable = writable

    async def write(self, views: list[memoryview]) -> None:
        self.written += sum(map(len, views))
        await self._writable.write(*(view.toreadonly() for view in views))
