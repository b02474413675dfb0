"""Sinks that stand in front of another, or of nothing."""

from .._core.buffers import Ranges
from .base import INLINE_BYTES, Sink

_HELD_BYTES = 1 << 20


class BufferedSink(Sink):
    """Holds small writes back, and passes them on with the next large one or `drain`."""

    def __init__(self, inner: Sink) -> None:
        self.inner = inner
        self.label, self.proactor = inner.label, inner.proactor
        self.local, self.private = inner.local, inner.private
        self._held: list[bytes] = []
        self._held_bytes = 0

    @property
    def chunk_bytes(self) -> int:
        return self.inner.chunk_bytes

    @property
    def can_rewrite(self) -> bool:
        return self.inner.can_rewrite

    def hold(self, data: bytes) -> None:
        self._held.append(data)
        self._held_bytes += len(data)
        self.written += len(data)

    def mark(self) -> tuple[int, int, int]:
        return self.inner.written, self.written, len(self._held)

    def back_to(self, mark: tuple[int, int, int]) -> bool:
        """Forget what was written since `mark`, unless some of it has been passed on."""
        passed_on, written, count = mark
        if self.inner.written != passed_on:
            return False
        del self._held[count:]
        self.written, self._held_bytes = written, sum(map(len, self._held))
        return True

    async def reserve(self, nbytes: int) -> None:
        await self.inner.reserve(self._held_bytes + nbytes)

    async def write(self, views: list[memoryview]) -> None:
        nbytes = sum(map(len, views))
        if nbytes <= INLINE_BYTES and self._held_bytes + nbytes <= _HELD_BYTES:
            self.hold(b"".join(views))
        else:
            await self._pass_on(views)
            self.written += nbytes

    def write_now(self, data: bytes) -> int:
        if self.private and self._held_bytes + len(data) <= _HELD_BYTES:
            self.hold(data)
            return len(data)
        count = 0 if self._held_bytes else self.inner.write_now(data)
        self.written += count
        return count

    async def _pass_on(self, views: list[memoryview]) -> None:
        held = [memoryview(b"".join(self._held))] if self._held_bytes else []
        await self.inner.write(held + views)
        self._held, self._held_bytes = [], 0

    async def drain(self) -> None:
        if self._held_bytes:
            await self._pass_on([])

    async def rewrite(self, patches: Ranges) -> None:
        await self.drain()
        await self.inner.rewrite(patches)

    async def flush(self) -> None:
        await self.drain()
        await self.inner.flush()

    async def commit(self) -> None:
        await self.inner.commit()

    async def aclose(self) -> None:
        await self.inner.aclose()


class RewriteSink(Sink):
    """Replaces the bytes of `inner` from `offset` on."""

    def __init__(self, inner: Sink, offset: int) -> None:
        self.label, self.proactor, self.local = inner.label, inner.proactor, inner.local
        self._inner = inner
        self._offset = offset

    async def write(self, views: list[memoryview]) -> None:
        for view in views:
            await self._inner.rewrite([(self._offset + self.written, view)])
            self.written += len(view)


class NullSink(Sink):
    label = "<nowhere>"
    local = True

    @property
    def can_rewrite(self) -> bool:
        return True

    async def write(self, views: list[memoryview]) -> None:
        self.written += sum(map(len, views))
