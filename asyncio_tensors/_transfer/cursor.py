"""A position in a source, with a buffer for headers and small tensors.

Large payloads bypass the buffer. Its reads grow while they are all that happens, and shrink again
after a direct read, so a stream of large tensors has almost nothing copied twice.
"""

from collections.abc import Awaitable, Callable
from time import perf_counter
from typing import TypeVar

from .._core.buffers import Ranges, copy_bytes
from .._runtime.memory import scratch
from .._runtime.pool import Pool
from .._runtime.tasks import join
from .._streams.base import INLINE_BYTES, Source

T = TypeVar("T")

SMALL_BYTES = 64 << 10
"""Tensors up to this size are read through the buffer."""

BUFFER_BYTES = 1 << 20
_FIRST_WINDOW = 16 << 10


class EndOfDataError(Exception):
    """The source ended at `offset`. Whoever knows what was being read words the error."""

    def __init__(self, offset: int) -> None:
        self.offset = offset


class Cursor:
    """Reads a source from front to back.

    Attributes:
        horizon: The offset up to which it may read more than it was asked for.
        widest: The most that it reads at once, unless it is asked for more.
    """

    def __init__(self, source: Source, pool: Pool, *, horizon: float = 0, lane: int = 0) -> None:
        self.source = source
        self.position = source.start
        self.horizon = horizon
        self.widest = BUFFER_BYTES
        self.buffered = memoryview(b"")
        self._pool = pool
        self._lane = lane
        self._buffer = memoryview(bytearray())
        self._end = 0
        self._window = _FIRST_WINDOW

    def fork(self, lane: int) -> "Cursor":
        return Cursor(self.source, self._pool, lane=lane)

    def consume(self, nbytes: int) -> None:
        self.buffered = self.buffered[nbytes:]
        self.position += nbytes

    async def _timed(self, read: Awaitable[T]) -> T:
        began = perf_counter()
        result = await read
        self._pool.add("source_wait", perf_counter() - began)
        return result

    def _make_room(self, nbytes: int) -> None:
        """Have space for `nbytes` from the position on."""
        held = self.buffered
        if self._end - len(held) + nbytes > len(self._buffer):
            if nbytes > len(self._buffer):
                self._buffer = scratch(nbytes)
            copy_bytes(self._buffer[: len(held)], held)
            self._end = len(held)
            self.buffered = self._buffer[: self._end]

    async def need(self, nbytes: int) -> memoryview:
        """Buffer `nbytes` or more, and return all that is buffered. It is short only at the end."""
        if len(self.buffered) >= nbytes:
            return self.buffered
        size = self.source.size
        goal = max(nbytes, int(min(self._window, self.horizon - self.position)))
        if size is not None:
            goal = min(goal, size - self.position)
        self._make_room(goal)
        while len(self.buffered) < min(nbytes, goal):
            held = len(self.buffered)
            room = self._buffer[self._end : self._end + goal - held]
            if size is None:
                count = await self._timed(self.source.readinto(room))
                if not count:
                    break
            else:
                await self._timed(
                    self.source.read_ranges([(self.position + held, room)], self._lane)
                )
                count = len(room)
            self._end += count
            self.buffered = self._buffer[self._end - count - held : self._end]
        if 2 * len(self.buffered) >= self._window:
            self._window = min(4 * self._window, self.widest)
        return self.buffered

    def refill(self, receive: Callable[[memoryview], int]) -> bool:
        """Fill the empty buffer with one call. True if there may be more than it had room for."""
        room = min(self._window, 2 * SMALL_BYTES)
        if room > len(self._buffer):
            self._buffer = scratch(room)
        self._end = receive(self._buffer[:room])
        self.buffered = self._buffer[: self._end]
        return self._end == room

    async def advance_to(self, offset: int) -> None:
        """Move to `offset`. Only a source of known size can go back."""
        if self.source.size is not None and not 0 <= offset - self.position <= len(self.buffered):
            self.consume(len(self.buffered))
            self.position, self._window = offset, _FIRST_WINDOW
        while self.position < offset:
            if not self.buffered and not await self.need(min(offset - self.position, BUFFER_BYTES)):
                raise EndOfDataError(self.position)
            self.consume(min(offset - self.position, len(self.buffered)))

    async def take(self, offset: int, nbytes: int) -> memoryview:
        """Exactly these bytes, valid until the next call."""
        if self.source.size is not None and offset + nbytes > self.source.size:
            raise EndOfDataError(self.source.size)
        await self.advance_to(offset)
        if nbytes > BUFFER_BYTES:
            data = scratch(nbytes)
            await self.read_ranges([(offset, data)])
            return data
        data = (await self.need(nbytes))[:nbytes]
        if len(data) < nbytes:
            raise EndOfDataError(offset + len(data))
        self.consume(nbytes)
        return data

    async def at_hand(self, offset: int, end: int) -> int:
        """Wait for some of this range; return the offset up to which reading will not wait."""
        await self.advance_to(offset)
        least = end - offset if self.source.size is not None else min(end - offset, INLINE_BYTES)
        short = len(self.buffered) + self.source.available() < least
        if short and len(await self.need(least)) < least:
            raise EndOfDataError(offset + len(self.buffered))
        return offset + len(self.buffered) + self.source.available()

    async def read_ranges(self, ranges: Ranges) -> None:
        """Fill each buffer. Offsets ascend."""
        if self.source.size is None:
            for offset, view in ranges:
                await self.advance_to(offset)
                await self._stream_into(view)
            return
        missing = []
        for offset, view in ranges:
            start = offset - self.position
            if start >= 0 and start + len(view) <= len(self.buffered) and len(view) <= BUFFER_BYTES:
                copy_bytes(view, self.buffered[start : start + len(view)])
            elif start >= 0 and start + len(view) <= len(self.buffered):
                await self._copy_off_loop(view, self.buffered[start : start + len(view)])
            else:
                missing.append((offset, view))
        if missing:
            await self._timed(self.source.read_ranges(missing, self._lane))

    async def _copy_off_loop(self, target: memoryview, source: memoryview) -> None:
        await join(self.source.proactor.workers.submit(copy_bytes, target, source))

    async def _stream_into(self, view: memoryview) -> None:
        if len(view) <= SMALL_BYTES and self.horizon > self.position + len(view):
            await self.need(len(view))
        count = min(len(view), len(self.buffered))
        copy_bytes(view[:count], self.buffered[:count])
        self.consume(count)
        while view := view[count:]:
            count = await self._timed(self.source.readinto(view))
            if not count:
                raise EndOfDataError(self.position)
            self.position += count
            self._window = _FIRST_WINDOW
