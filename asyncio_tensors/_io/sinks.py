"""Sinks over stores, over functions that take bytes, and in front of other sinks."""

import errno
import threading
from collections.abc import Awaitable, Callable

from .._core import Ranges, drop_bytes, gather_bytes, regroup, view_of
from .._runtime import (
    HUGE_PAGE,
    Future,
    Proactor,
    Wakeup,
    cancel_and_wait,
    finished,
    pace,
    scratch,
    wait_detached,
)
from .base import INLINE_BYTES, PIECE_BYTES, Sink, Writable
from .stores import Store


class StoreSink(Sink):
    """A sink over a store.

    `leave_at` is told the position after each write. Closing lets go of `owned` memory.
    """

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


_HELD_BYTES = 1 << 20
_JOINED_BYTES = 64 << 10
_BEHIND_BYTES = 8 << 20
"""The most that a writer keeps of the caller's tensors, and so half of it the largest copied."""


class BufferedSink(Sink):
    """Holds copies of small writes, and passes them on with the next large one or `drain`.

    With `write_behind`, a private local file is written by a lane, a huge page or more at a time.
    Its failure is raised by the next call, and by all after that.
    """

    def __init__(self, inner: Sink, *, write_behind: bool = False) -> None:
        super().__init__(inner.label, inner.proactor)
        self.inner = inner
        self.local, self.private = inner.local, inner.private
        self._behind = write_behind and inner.local and inner.private
        self._held: list[memoryview] = []
        self._held_bytes = 0
        self._passed = 0  # rises whenever bytes leave `_held`
        self._lock = threading.Lock()
        self._queue: list[memoryview] = []
        self._queued_bytes = 0
        self._lane: Future[None] = finished(None)
        self._writing = False
        self._progress = Wakeup()

    @property
    def chunk_bytes(self) -> int:
        return self.inner.chunk_bytes

    @property
    def can_rewrite(self) -> bool:
        return self.inner.can_rewrite

    def hold(self, data: bytes | memoryview) -> None:
        """Buffer `data`, which now belongs to this sink."""
        self._held += [view_of(data)] if data else []
        self._held_bytes += len(data)
        self.written += len(data)

    def _hold_copy(self, views: list[memoryview], nbytes: int) -> None:
        if nbytes <= _JOINED_BYTES:
            self.hold(b"".join(views))
        else:
            gather_bytes(copy := scratch(nbytes), views)
            self.hold(copy)

    def mark(self) -> tuple[int, int, int]:
        return self._position, self.written, len(self._held)

    @property
    def _position(self) -> int:
        return self._passed if self._behind else self.inner.written

    def back_to(self, mark: tuple[int, int, int]) -> bool:
        """Forget what was written since `mark`, unless some of it has been passed on."""
        position, written, count = mark
        if self._position != position or self._lane.error is not None:
            return False
        del self._held[count:]
        self.written, self._held_bytes = written, sum(map(len, self._held))
        return True

    async def reserve(self, nbytes: int) -> None:
        if not self._behind or nbytes > _BEHIND_BYTES // 2:
            await self._wait_for_room(_BEHIND_BYTES)
            await self.inner.reserve(self._held_bytes + nbytes)

    async def write(self, views: list[memoryview]) -> None:
        nbytes = sum(map(len, views))
        if self._behind and nbytes <= _BEHIND_BYTES // 2:
            await self._wait_for_room(nbytes)
            if nbytes <= PIECE_BYTES:
                self._hold_copy(views, nbytes)
            else:
                await self.proactor.offload(self._hold_copy, views, nbytes)
            self._pass_behind()
        elif nbytes <= INLINE_BYTES and self._held_bytes + nbytes <= _HELD_BYTES and self.private:
            self._hold_copy(views, nbytes)
        else:
            await self._pass_on(views)
            self.written += nbytes

    async def write_summed(self, views: list[memoryview]) -> list[int]:
        nbytes = sum(map(len, views))
        if nbytes <= (_BEHIND_BYTES // 2 if self._behind else INLINE_BYTES):
            return await super().write_summed(views)
        await self.drain()
        self._passed += 1
        sums = await self.inner.write_summed(views)
        self.written += nbytes
        return sums

    def write_now(self, views: list[memoryview]) -> int:
        nbytes = sum(map(len, views))
        if self._behind:
            if self._queued_bytes + nbytes > _BEHIND_BYTES or self._lane.error is not None:
                return 0
            self._hold_copy(views, nbytes)
            self._pass_behind()
            return nbytes
        if self.private and self._held_bytes + nbytes <= _HELD_BYTES:
            self._hold_copy(views, nbytes)
            return nbytes
        count = 0 if self._held_bytes else self.inner.write_now(views)
        self.written += count
        return count

    def _pass_behind(self) -> None:
        # The page cache fills faster, in huge pages, if no write ends inside one.
        nbytes = self._held_bytes - self.written % HUGE_PAGE
        if nbytes <= 0:
            return
        views = next(regroup(self._held, nbytes))
        drop_bytes(self._held, nbytes)
        self._held_bytes -= nbytes
        self._passed += 1
        with self._lock:
            self._queue += views
            self._queued_bytes += nbytes
            idle, self._writing = not self._writing, True
        if idle:
            self._lane = self.proactor.start_lane(self._write_queue)
            self._lane.on_done(self._progress.fire)

    async def _write_queue(self) -> None:
        while True:
            with self._lock:
                views, self._queue = self._queue, []
                if not views:
                    self._writing = False
                    return
            nbytes = sum(map(len, views))
            await self.inner.reserve(nbytes)
            await self.inner.write(views)
            del views
            with self._lock:
                self._queued_bytes -= nbytes
            self._progress.fire()

    async def _wait_for_room(self, nbytes: int) -> None:
        while True:
            woken = self._progress.arm()
            if self._lane.error is not None:
                raise self._lane.error
            if self._queued_bytes + nbytes <= _BEHIND_BYTES:
                return
            await wait_detached(woken)

    async def _pass_on(self, views: list[memoryview]) -> None:
        await self._wait_for_room(_BEHIND_BYTES)
        self._passed += 1
        await self.inner.write(self._held + views)
        self._held, self._held_bytes = [], 0

    async def drain(self) -> None:
        if self._held_bytes:
            await self._pass_on([])
        elif self._behind:
            await self._wait_for_room(_BEHIND_BYTES)

    async def rewrite(self, patches: Ranges) -> None:
        await self.drain()
        await self.inner.rewrite(patches)

    async def flush(self) -> None:
        await self.drain()
        await self.inner.flush()

    async def prepare(self) -> None:
        await self.drain()
        await self.inner.prepare()

    async def commit(self) -> None:
        await self.inner.commit()

    async def aclose(self) -> None:
        try:
            await cancel_and_wait([self._lane])
        finally:
            await self.inner.aclose()
