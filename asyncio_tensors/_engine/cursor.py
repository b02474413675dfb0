"""A position in a source, with a buffer for headers and small tensors.

Large payloads bypass the buffer. Its reads grow while they are all that happens, and shrink again
after a direct read, so a stream of large tensors has almost nothing copied twice.
"""

from collections.abc import Callable, Iterator
from time import perf_counter

from .._core import Ranges, blocked_since, contiguous, drop_bytes, view_of
from .._io import RangeSource, Source, StreamSource
from .._native import copy_bytes
from .._runtime import Pool, scratch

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
        self._ranges = source if isinstance(source, RangeSource) else None
        self._stream = source if isinstance(source, StreamSource) else None
        self.position = source.start
        self.horizon = horizon
        self.widest = BUFFER_BYTES
        self.buffered = view_of(b"")
        self._pool = pool
        self._lane = lane
        self._buffer = view_of(bytearray())
        self._end = 0
        self._window = _FIRST_WINDOW
        self._returned: memoryview | None = None
        self._also_returned: Iterator[memoryview] = iter(())
        self._failure: OSError | None = None

    def fork(self, lane: int) -> "Cursor":
        return Cursor(self.source, self._pool, lane=lane)

    def consume(self, nbytes: int) -> None:
        self.buffered = self.buffered[nbytes:]
        self.position += nbytes

    async def _read_ranges(self, ranges: Ranges, verified: bool = True) -> None:
        assert self._ranges is not None
        began = perf_counter()
        read = self._ranges.read_ranges if verified else self._ranges.read_unverified
        await read(ranges, self._lane)
        self._pool.add("source_wait", blocked_since(began))

    async def _receive(self, views: list[memoryview]) -> int:
        assert self._stream is not None
        if self.has_returned:
            return self._receive_returned(views[0])
        began = perf_counter()
        count = await self._stream.scatter(views)
        self._pool.add("source_wait", blocked_since(began))
        return count

    def hand_over(self) -> memoryview:
        """What is buffered, for another reader of the stream, who will call `take_back`."""
        held, self.buffered = self.buffered, self.buffered[:0]
        return held

    def take_back(self, position: int, left: Iterator[memoryview], failure: OSError | None) -> None:
        """Go on at `position`: with the bytes `left`, then any `failure`, and then the stream."""
        self.position, self._failure = position, failure
        self._also_returned = filter(None, left)
        self._returned = next(self._also_returned, None)

    @property
    def has_returned(self) -> bool:
        """Whether anything from `take_back` is still to be read."""
        return self._returned is not None or self._failure is not None

    def _receive_returned(self, view: memoryview) -> int:
        if (data := self._returned) is None:
            failure, self._failure = self._failure, None
            assert failure is not None
            raise failure
        count = min(len(view), len(data), BUFFER_BYTES)
        copy_bytes(view[:count], data[:count])
        self._returned = data[count:] or next(self._also_returned, None)
        return count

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
                count = await self._receive([room])
                if not count:
                    break
            else:
                await self._read_ranges([(self.position + held, room)])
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

    def available(self) -> int:
        """How many bytes from the position on can be read without waiting for a peer to send."""
        if self._stream is None:
            return (self.source.size or 0) - self.position
        return len(self.buffered) + len(self._returned or ()) + self._stream.available()

    async def read_on(self, view: memoryview, ahead: int) -> None:
        """Fill `view` with the next bytes. The same read buffers up to `ahead` bytes after them."""
        if held := min(len(view), len(self.buffered)):
            copy_bytes(view[:held], self.buffered[:held])
            self.consume(held)
        if not (view := view[held:]):
            return
        size, self._window = self.source.size, _FIRST_WINDOW
        if size is not None:
            ahead = min(ahead, size - self.position - len(view))
        self._make_room(ahead)
        room = self._buffer[self._end : self._end + ahead]
        if size is not None:
            both = [(self.position, view), (self.position + len(view), room)]
            await self._read_ranges(both if ahead else both[:1])
            self.position += len(view)
        while size is None and view:
            if not (count := await self._receive([view, room])):
                raise EndOfDataError(self.position)
            self.position += min(count, len(view))
            ahead, view = count - len(view), view[count:]
        self._end += ahead
        self.buffered = room[:ahead]

    async def read_ranges(self, ranges: Ranges, *, verified: bool = True) -> None:
        """Fill each buffer. Offsets ascend. For `verified`, see `RangeSource.read_unverified`."""
        if self._stream is not None:
            for offset, views, nbytes in contiguous(ranges):
                await self.advance_to(offset)
                await self._stream_into(views, nbytes)
            return
        missing, first, held = [], self.position, self.buffered
        for offset, view in ranges if held else ():
            if not first <= offset <= first + len(held) - len(view):
                missing.append((offset, view))
            elif len(view) <= BUFFER_BYTES:
                copy_bytes(view, held[offset - first :][: len(view)])
            else:
                await self.source.proactor.offload(
                    copy_bytes, view, held[offset - first :][: len(view)]
                )
        if missing or not held:
            await self._read_ranges(missing or ranges, verified)

    async def _stream_into(self, views: list[memoryview], nbytes: int) -> None:
        if nbytes <= SMALL_BYTES and self.horizon > self.position + nbytes:
            await self.need(nbytes)
        while views and self.buffered:
            count = min(len(views[0]), len(self.buffered))
            copy_bytes(views[0][:count], self.buffered[:count])
            self.consume(count)
            drop_bytes(views, count)
        drop_bytes(views, 0)
        while views:
            count = await self._receive(views)
            if not count:
                raise EndOfDataError(self.position)
            self.position += count
            self._window = _FIRST_WINDOW
            drop_bytes(views, count)
