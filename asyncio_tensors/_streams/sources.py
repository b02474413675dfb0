"""Sources over stores, over pieces of bytes, and over the user's own protocols."""

import operator
from collections.abc import Awaitable, Callable
from typing import Any

from .._core.buffers import Buffer, Ranges, byte_view, copy_bytes
from .._core.errors import SourceChangedError
from .._runtime.homes import on_library_thread
from .._runtime.pacing import Pacer
from .._runtime.tasks import complete, join
from .base import PIECE_BYTES, Source
from .file_store import FileStore
from .protocols import RangeReadable, Readable
from .stores import Store

_USER_LANES = 4


class StoreSource(Source):
    """`leave_at` is told, on closing, where a stream's next reader should go on.

    An `owned` store is closed with the source.
    """

    local = True
    size: int

    def __init__(
        self,
        store: Store,
        start: int = 0,
        leave_at: Callable[[int], object] | None = None,
        *,
        owned: bool = False,
    ) -> None:
        self.label = store.label
        self.size = max(store.size, start)
        self.start = start
        self.whole = leave_at is None
        self.store = store
        self._leave_at = leave_at
        self._owned = owned

    @property
    def lanes(self) -> int:
        # More copying threads than cores only take the CPU from the caller's loop.
        return self.proactor.cores if self.store.in_memory else self.proactor.workers.limit or 1

    @property
    def chunk_bytes(self) -> int:
        # A core idles between two jobs, and the page cache gives this much in about 25 ms.
        cached = isinstance(self.store, FileStore) and self.store.in_memory
        return 128 << 20 if cached else super().chunk_bytes

    async def read_ranges(self, ranges: Ranges, lane: int) -> None:
        store = self.store
        if store.is_quick(sum(len(view) for _, view in ranges), len(ranges)):
            store.read(ranges)
        elif not (
            isinstance(store, FileStore)
            and len(ranges) == 1
            and not lane
            and on_library_thread()
            and store.read_cached(*ranges[0])
        ):
            await join(self.proactor.workers.submit(store.read, ranges, lane))

    async def aclose(self) -> None:
        if self._owned and isinstance(self.store, FileStore):
            await complete(self.proactor.workers.submit(self._close))
        else:
            self._close()

    def _close(self) -> None:
        if self._owned:
            self.store.close()
        if self._leave_at is not None and self.position is not None:
            self._leave_at(self.position)


class PieceSource(Source):
    """Bytes that come as objects. `pull(n)` gives the next, of about n bytes, or None at the end.

    A piece is used up before the next is pulled, so its producer may reuse one buffer.
    """

    def __init__(self, pull: Callable[[int], Awaitable[Buffer | None]], label: str) -> None:
        self.label = label
        self._pull = pull
        self._piece = memoryview(b"")
        self._pacer = Pacer()

    def available(self) -> int:
        return len(self._piece)

    async def readinto(self, view: memoryview) -> int:
        await self._pacer.step()
        while not self._piece:
            piece = await self._pull(len(view))
            if piece is None:
                return 0
            try:
                self._piece = byte_view(piece)
            except TypeError:
                raise TypeError(f"{self.label} gave {type(piece).__name__}, not bytes") from None
            if not self._piece:
                await self._pacer.step()
        count = min(len(view), len(self._piece))
        if count <= PIECE_BYTES:
            copy_bytes(view[:count], self._piece[:count])
        else:
            await join(self.proactor.workers.submit(copy_bytes, view[:count], self._piece[:count]))
        self._piece = self._piece[count:] if count < len(self._piece) else memoryview(b"")
        return count


class SeekingSource(Source):
    """Ranges from `piece_at(offset, n)`, which gives up to n bytes as an object."""

    def __init__(
        self, piece_at: Callable[[int, int], Awaitable[Any]], label: str, start: int, size: int
    ) -> None:
        self.label, self.start, self.size = label, start, size
        self._piece_at = piece_at

    async def read_ranges(self, ranges: Ranges, lane: int) -> None:
        for offset, view in ranges:
            done = 0
            while done < len(view):
                piece = await self._piece_at(offset + done, min(len(view) - done, PIECE_BYTES))
                if not piece:
                    raise SourceChangedError(f"{self.label} now ends at offset {offset + done:,}")
                copy_bytes(view[done : done + len(piece)], memoryview(piece))
                done += len(piece)


class ReadableSource(Source):
    def __init__(self, readable: Readable, label: str) -> None:
        self.label = label
        self._readable = readable
        self._pacer = Pacer()

    async def by_ranges(self, consumed: int) -> Source | None:
        if not isinstance(self._readable, RangeReadable):
            return None
        return RangeReadableSource(self._readable, self.label)

    async def readinto(self, view: memoryview) -> int:
        await self._pacer.step()
        count = await self._readable.readinto(view)
        if not hasattr(count, "__index__") or not 0 <= count <= len(view):
            raise ValueError(f"{self.label}.readinto gave {count!r} for {len(view):,} bytes")
        return operator.index(count)


class RangeReadableSource(Source):
    whole = True

    def __init__(self, readable: RangeReadable, label: str) -> None:
        self.label = label
        self.size = operator.index(readable.size)
        self._readable = readable
        self._pacer = Pacer()

    @property
    def lanes(self) -> int:
        return _USER_LANES

    async def read_ranges(self, ranges: Ranges, lane: int) -> None:
        await self._pacer.step()
        await self._readable.read_ranges(list(ranges))
