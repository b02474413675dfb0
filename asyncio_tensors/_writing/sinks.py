"""What an output writes to besides its target's own sink: a buffer, earlier bytes, or nothing."""

import threading
from collections.abc import Sequence

from .._core import drop_bytes, regroup, view_of
from .._io import INLINE_BYTES, PIECE_BYTES, Sink
from .._native import gather_bytes
from .._runtime import HUGE_PAGE, Future, Wakeup, cancel_and_wait, finished, scratch, wait_detached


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
    local = can_rewrite = True

    async def write(self, views: list[memoryview]) -> None:
        self.written += sum(map(len, views))


_HELD_BYTES = 1 << 20
_JOINED_BYTES = 64 << 10
_BEHIND_BYTES = 8 << 20
"""The most that a writer keeps of the caller's tensors, and so half of it the largest copied."""


class BufferedSink(Sink):
    """Holds copies of small writes, and passes them on with the next large one or `drain`.

    It only writes: to flush, rewrite or commit, `drain` it and turn to `inner`.

    With `write_behind`, a private local file is written by a lane, a huge page or more at a time.
    Its failure is raised by the next call, and by all after that.
    """

    def __init__(self, inner: Sink, *, write_behind: bool = False) -> None:
        super().__init__(inner.label, inner.proactor)
        self.inner = inner
        self.local, self.private, self.can_rewrite = inner.local, inner.private, inner.can_rewrite
        self._behind = write_behind and inner.local and inner.private
        self._held: list[memoryview] = []
        self._held_bytes = 0
        self._lock = threading.Lock()
        self._queue: list[memoryview] = []
        self._queued_bytes = 0
        self._lane: Future[None] = finished(None)
        self._writing = False
        self._progress = Wakeup()

    @property
    def chunk_bytes(self) -> int:
        return self.inner.chunk_bytes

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

    def back_to(self, written: int) -> bool:
        """Forget what came after that many bytes, unless some of it may have been passed on."""
        passed = self.written - self._held_bytes
        if not self.inner.written <= passed <= written or self._lane.error is not None:
            return False
        self._held = next(regroup(self._held, written - passed)) if written > passed else []
        self.written, self._held_bytes = written, written - passed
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
            await self.drain(views)
            self.written += nbytes

    async def write_summed(self, views: list[memoryview]) -> list[int]:
        nbytes = sum(map(len, views))
        if nbytes <= (_BEHIND_BYTES // 2 if self._behind else INLINE_BYTES):
            return await super().write_summed(views)
        await self.drain()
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

    async def drain(self, more: Sequence[memoryview] = ()) -> None:
        """Pass on all that is held, and `more` in the same write."""
        await self._wait_for_room(_BEHIND_BYTES)
        if self._held or more:
            await self.inner.write([*self._held, *more])
            self._held, self._held_bytes = [], 0

    async def aclose(self) -> None:
        try:
            await cancel_and_wait([self._lane])
        finally:
            await self.inner.aclose()
