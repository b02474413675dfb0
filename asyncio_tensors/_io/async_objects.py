"""The caller's async objects, told apart by their methods. They are tied to the caller's loop."""

import asyncio
import inspect
import os
from collections.abc import AsyncIterable, AsyncIterator, Awaitable, Callable
from functools import partial
from typing import Any

import anyio

from .._runtime import FifoLock, Future, Proactor, all_done, spawn, wait_detached
from .base import PIECE_BYTES, RangeSource, Sink, Source
from .sinks import PieceSink, WritableSink
from .sources import PieceSource, RangeReadableSource, ReadableSource, SeekingSource


def _is_async(given: object, method: str) -> bool:
    return inspect.iscoroutinefunction(getattr(given, method, None))


def _takes_a_size(given: object, method: str) -> bool:
    return _is_async(given, method) and bool(inspect.signature(getattr(given, method)).parameters)


def _takes_many(method: Callable[..., object]) -> bool:
    """True for `write(*buffers)`, and false for a wrapper's `write(*args, **kwargs)`."""
    kinds = {parameter.kind for parameter in inspect.signature(method).parameters.values()}
    return inspect.Parameter.VAR_POSITIONAL in kinds and inspect.Parameter.VAR_KEYWORD not in kinds


async def _pull(call: Callable[[int], Awaitable[Any]], size: int) -> Any:
    try:
        return await call(min(size, PIECE_BYTES)) or None
    except anyio.EndOfStream:
        return None


async def _next_piece(pieces: AsyncIterator[Any], label: str, size: int) -> Any:
    try:
        piece = await anext(pieces)
    except StopAsyncIteration:
        return None
    if piece is None:
        raise TypeError(f"{label} gave None, not bytes")
    return piece


class _AsyncFileSource(PieceSource):
    """An async file, such as aiofiles'. It is read in order, unless the format needs seeking."""

    def __init__(self, file: Any, label: str, proactor: Proactor) -> None:
        super().__init__(partial(_pull, file.read), label, proactor)
        self._file = file
        self._seeking = FifoLock()
        self._last: Future[Any] | None = None

    async def _tell(self) -> int:
        position = self._file.tell()
        return int(await position if inspect.isawaitable(position) else position)

    async def _call(self, method: Callable[[int], Awaitable[Any]], argument: int) -> Any:
        # A cancelled call may go on in the file's own thread, and move the position under the
        # next one. So it is abandoned instead, and the next waits for it.
        if self._last is not None and not self._last.done:
            await wait_detached(all_done([self._last]))
        self._last = spawn(method, argument)
        return await wait_detached(self._last)

    async def _piece_at(self, offset: int, size: int) -> Any:
        async with self._seeking:
            await self._call(self._file.seek, offset)
            return await self._call(self._file.read, size)

    async def by_ranges(self, consumed: int) -> RangeSource | None:
        try:
            start = await self._tell() - consumed - self.available()
            await self._file.seek(0, os.SEEK_END)
            return SeekingSource(self._piece_at, self, start, await self._tell())
        except OSError:
            return None


def async_source(given: Any, label: str) -> Callable[[Proactor], Source] | None:
    """What makes a source of `given`, if that is an async object."""
    # An async file fills a buffer on a thread that outlives cancellation, so it is never lent one.
    if _is_async(given, "readinto") and not (_is_async(given, "read") and hasattr(given, "fileno")):
        return partial(ReadableSource, given, label)
    if _is_async(given, "read_ranges"):
        return partial(RangeReadableSource, given, label)
    if _takes_a_size(given, "read") and _is_async(given, "seek") and hasattr(given, "tell"):
        return partial(_AsyncFileSource, given, label)
    iterable = isinstance(given, AsyncIterable)
    # A WebSocket is iterable, and the argument of its `recv` is no size.
    for method in ("receive", "receive_some", "read", *(() if iterable else ("recv",))):
        if _takes_a_size(given, method):
            return partial(PieceSource, partial(_pull, getattr(given, method)), label)
    if iterable:
        return partial(PieceSource, partial(_next_piece, aiter(given), label), label)
    return None


async def _write_and_drain(writer: asyncio.StreamWriter, piece: bytes) -> None:
    writer.write(piece)
    await writer.drain()


def async_sink(given: Any, label: str) -> Callable[[Proactor], Sink] | None:
    """What makes a sink of `given`, if that is an async object."""
    if isinstance(given, asyncio.StreamWriter):
        return partial(PieceSink, partial(_write_and_drain, given), label)
    if _is_async(given, "write") and _takes_many(given.write):
        return partial(WritableSink, given, label)
    for method in ("send_all", "send", "write"):
        if _is_async(given, method):
            flush = given.flush if _is_async(given, "flush") else None
            return partial(PieceSink, getattr(given, method), label, flush=flush)
    return None
