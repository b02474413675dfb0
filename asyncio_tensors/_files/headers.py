"""Tells a source's format, and feeds that the bytes it asks for, until it has given an index."""

import io
from collections import OrderedDict
from collections.abc import Iterator
from contextlib import AsyncExitStack, contextmanager
from contextvars import Context
from functools import partial
from typing import Any

from .._core import FormatError, Index, LimitError, TruncatedError, copy_bytes, prefixed
from .._engine import Cursor, EndOfDataError, Transfer, cut_short
from .._formats import SNIFF_BYTES, Format, Parser, Want, later_starts
from .._io import RangeSource, Source, StoreSource
from .._runtime import (
    Cancelled,
    Future,
    LoopScheduler,
    SerialExecutor,
    Task,
    block,
    current_lane,
    current_scheduler,
    scratch,
    wait_detached,
)

_BLOCK_BYTES = 64 << 10
_CACHED_BLOCKS = 64


class BlockingFile(io.RawIOBase):
    """Make it where `source` is driven.

    Attributes:
        failure: The source's own error, which the library may have wrapped or dropped.
    """

    def __init__(self, source: RangeSource) -> None:
        self.failure: BaseException | None = None
        self._source = source
        self._size = source.size - source.start
        self._scheduler = current_scheduler()
        self._position = 0
        self._blocks: OrderedDict[int, memoryview] = OrderedDict()
        self._task: Future[None] | None = None
        self._stopped = False

    def stop(self) -> None:
        """From any thread: make this read and all later ones fail."""
        self._stopped = True
        if self._task is not None:
            self._task.cancel()

    def seek(self, offset: int, whence: int = 0) -> int:
        self._position = offset + (0, self._position, self._size)[whence]
        return self._position

    def _fetch(self, offset: int, view: memoryview) -> None:
        source, ranges = self._source, [(self._source.start + offset, view)]
        if isinstance(source, StoreSource):
            if self._stopped:
                raise Cancelled
            source.read_blocking(ranges)
            return
        read, loop = partial(source.read_ranges, ranges, 0), self._scheduler
        task = self._task = Task(read, Context())
        if self._stopped:
            raise Cancelled
        if isinstance(loop, LoopScheduler):
            loop.post(partial(task.start, loop))
        else:
            source.proactor.start(task)
        block(task)

    def _block(self, index: int) -> memoryview:
        data = self._blocks.pop(index, None)
        if data is None:
            data = memoryview(bytearray(min(_BLOCK_BYTES, self._size - index * _BLOCK_BYTES)))
            self._fetch(index * _BLOCK_BYTES, data)
        self._blocks[index] = data
        if len(self._blocks) > _CACHED_BLOCKS:
            self._blocks.popitem(last=False)
        return data

    def readinto(self, buffer: Any) -> int:
        view = rest = memoryview(buffer).cast("B")[: max(0, self._size - self._position)]
        self.failure = None
        try:
            if len(view) >= _BLOCK_BYTES:
                self._fetch(self._position, view)
            while rest and len(view) < _BLOCK_BYTES:
                index, start = divmod(self._position + len(view) - len(rest), _BLOCK_BYTES)
                piece = self._block(index)[start : start + len(rest)]
                copy_bytes(rest[: len(piece)], piece)
                rest = rest[len(piece) :]
        except BaseException as error:
            self.failure = error
            raise
        self._position += len(view)
        return len(view)


_PARSE_INLINE_BYTES = 8 << 10
_PARSE_ON_LANE_BYTES = 512 << 10


@contextmanager
def with_source_name(source: Source, offset: int = 0) -> Iterator[None]:
    """Put the source's name on the errors of code that does not know it."""
    try:
        yield
    except (FormatError, LimitError) as error:
        at = f" at offset {offset:,}" if offset else ""
        raise prefixed(f"{source.label}{at}", error) from None


def truncated(source: Source, index: Index, end: int) -> TruncatedError:
    error = cut_short(source.label, index.stored, end)
    if sum(stored.end > end for stored in index.stored) > 1:
        return TruncatedError(f"{error}; the whole file has {index.end:,}")
    return error


def check_fit(source: Source, format: Format, index: Index) -> None:
    size = source.size
    if size is not None and index.end > size:
        raise truncated(source, index, size)
    if size is not None and index.end < size and source.whole and not format.repeats:
        raise FormatError(
            f"{source.label}: bytes follow the last tensor: expected {index.end:,} bytes, "
            f"found {size:,}"
        )


async def sniff(cursor: Cursor) -> bytes:
    """The bytes that tell the formats apart; none at the end of the source."""
    return bytes((await cursor.need(SNIFF_BYTES))[:SNIFF_BYTES])


async def sniff_further(cursor: Cursor, expected: Format | None) -> Format | None:
    """The format of a file that begins with a block of the user's own."""
    source = cursor.source
    places = later_starts(0 if source.size is None else source.size - source.start, expected)
    heads = [(source.start + offset, scratch(SNIFF_BYTES)) for offset, _ in places]
    await cursor.read_ranges(heads)
    for (_, format), (_, head) in zip(places, heads, strict=True):
        if format.recognises(bytes(head)):
            return format
    return None


def _resume(parser: Parser, data: Any) -> Want | list[Want] | Index:
    try:
        return parser.send(data)
    except StopIteration as stop:
        index: Index = stop.value
        return index


async def parse_header(transfer: Transfer, cursor: Cursor, format: Format) -> Index:
    source, start = cursor.source, cursor.position
    parser = format.parse(start, source.size, transfer.limits)
    step = _resume(parser, None)
    while not isinstance(step, Index):
        data: Any
        try:
            if isinstance(step, list):
                data = [scratch(nbytes) for _, nbytes in step]
                await cursor.read_ranges([(w[0], view) for w, view in zip(step, data, strict=True)])
            else:
                data = await cursor.take(*step)
        except EndOfDataError as cut:
            raise TruncatedError(
                f"{source.label}: the data ends at offset {cut.offset:,}, inside the "
                f"{format.name} header that starts at offset {start:,}"
            ) from None
        with with_source_name(source, start):
            if current_lane() is None:
                quick = len(data) <= _PARSE_INLINE_BYTES and not format.needs_seeking
            else:
                quick = len(data) <= _PARSE_ON_LANE_BYTES
            if quick:
                step = _resume(parser, data)
            else:  # it touches only the cursor's memory, so cancellation need not wait for it
                step = await wait_detached(transfer.proactor.waiters.submit(_resume, parser, data))
    return step


async def library_header(
    transfer: Transfer, source: RangeSource, format: Format, cleanup: AsyncExitStack
) -> Index:
    """The index from the format's own library. `cleanup` closes that."""
    file = BlockingFile(source)
    library = format.library(file, source.start, source.size)
    executor = SerialExecutor(transfer.proactor.waiters)

    async def close() -> None:
        file.stop()
        await current_scheduler().settle(executor.submit(library.close))

    cleanup.push_async_callback(close)
    with with_source_name(source):
        return await wait_detached(executor.submit(library.index, transfer.limits))
