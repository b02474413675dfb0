"""Tells a source's format, and feeds that the bytes it asks for, until it has given an index."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import numpy as np

from .._core import FormatError, Index, LimitError, TruncatedError, prefixed
from .._engine import BUFFER_BYTES, Cursor, EndOfDataError, Transfer, cut_short
from .._formats import (
    SAFETENSORS,
    SNIFF_BYTES,
    Format,
    Parser,
    Want,
    by_content,
    by_name,
    later_starts,
)
from .._io import MemorySource, Source
from .._runtime import current_lane, pace, scratch, wait_detached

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


def is_buffer(source: Source) -> bool:
    """A buffer is often larger than the file in it."""
    return source.whole and isinstance(source, MemorySource)


async def trailer(cursor: Cursor, end: int) -> str | None:
    """What follows the last tensor, unless that is only padding or a buffer's spare room."""
    source = cursor.source
    await cursor.advance_to(end)
    head = await sniff(cursor)
    with suppress(FormatError):
        if head and (format := by_content(head, None)):
            hint = ", as in a feed, whose messages() a reader gives" * (format is SAFETENSORS)
            return (
                f"{source.label}: a second file, in {format.name}, starts at offset {end:,}{hint}"
            )
    data: Any = b"" if is_buffer(source) else cursor.buffered
    while data:
        if np.frombuffer(data, np.uint8).any():
            found = "" if source.size is None else f", found {source.size:,}"
            return f"{source.label}: bytes follow the last tensor: expected {end:,} bytes{found}"
        cursor.consume(len(data))
        await pace()
        data = await cursor.need(BUFFER_BYTES)
    return None


async def check_fit(
    cursor: Cursor, format: Format, index: Index, tell: Callable[[str], object] | None
) -> None:
    """Raise if the source is shorter than its header says, and `tell` if a file holds more."""
    source, size = cursor.source, cursor.source.size
    if size is not None and index.end > size:
        raise truncated(source, index, size)
    longer = size is not None and index.end < size and source.whole and not format.repeats
    if longer and tell is not None and (more := await trailer(cursor, index.end)):
        tell(more)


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


def format_of(source: Source, index: Index, expected: Format | None) -> Format:
    """The file's format. Only its header tells apart those that share a container."""
    if expected is not None and index.format != expected.name:
        raise FormatError(f"{source.label}: expected {expected.name}, found {index.format}")
    return by_name(index.format)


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
