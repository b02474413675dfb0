"""Sinks over local bytes, and over functions that take bytes."""

import errno
from collections.abc import Awaitable, Callable

from .._core import Ranges, regroup
from .._runtime import (
    Proactor,
    pace,
)
from .base import PIECE_BYTES, Sink, Writable
from .local import LocalSource


class LocalSink(Sink):
    """Writes into `target` from `start` on.

    `leave_at` is told the position after each write, if `target` is a stream's. Any other is
    closed with the sink.
    """

    local = can_rewrite = True

    def __init__(
        self,
        target: LocalSource,
        proactor: Proactor,
        start: int = 0,
        leave_at: Callable[[int], object] | None = None,
    ) -> None:
        super().__init__(target.label, proactor)
        self.target, self._start, self._leave_at = target, start, leave_at
        target.reserve(start, 0)

    async def reserve(self, nbytes: int) -> None:
        self.target.reserve(self._start + self.written, nbytes)

    async def write(self, views: list[memoryview]) -> None:
        nbytes = sum(map(len, views))
        offset = self._start + self.written
        self.written += nbytes
        if self.target.is_quick(nbytes, len(views)):
            self.target.write(offset, views)
        else:
            await self.proactor.offload(self.target.write, offset, views)
        if self._leave_at is not None:
            self._leave_at(offset + nbytes)

    def _rewrite(self, patches: Ranges) -> None:
        for offset, view in patches:
            self.target.write(self._start + offset, [view])

    async def rewrite(self, patches: Ranges) -> None:
        await self.proactor.offload(self._rewrite, patches)

    async def aclose(self) -> None:
        if self._leave_at is None:
            self.target.close()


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
