"""Feeds a format the bytes that it asks for, until it has described a file."""

from collections.abc import Iterator
from contextlib import AsyncExitStack, contextmanager
from typing import Any

from .._core.errors import FormatError, LimitError, TruncatedError
from .._formats import later_starts
from .._formats.base import SNIFF_BYTES, Format, Header, Parser, Want
from .._runtime.homes import current_home
from .._runtime.memory import scratch
from .._runtime.tasks import wait
from .._runtime.workers import Lane
from .._streams.base import Source
from .blocking_file import BlockingFile
from .context import Transfer
from .cursor import Cursor, EndOfDataError
from .read import cut_short

_PARSE_INLINE_BYTES = 8 << 10


@contextmanager
def blame(source: Source, offset: int = 0) -> Iterator[None]:
    """Put the source's name on the errors of code that does not know it."""
    try:
        yield
    except (FormatError, LimitError) as error:
        at = f" at offset {offset:,}" if offset else ""
        raise type(error)(f"{source.label}{at}: {error}") from None


def truncated(source: Source, header: Header, end: int) -> TruncatedError:
    cut = next(each for each in header.stored if each.offset + each.layout.nbytes > end)
    error = cut_short(source.label, cut.name, cut.offset, cut.layout.nbytes, end)
    if header.end > cut.offset + cut.layout.nbytes:
        return TruncatedError(f"{error}; the whole file has {header.end:,}")
    return error


def check_fit(source: Source, format: Format, header: Header) -> None:
    size = source.size
    if size is not None and header.end > size:
        raise truncated(source, header, size)
    if size is not None and header.end < size and source.whole and not format.repeats:
        raise FormatError(
            f"{source.label}: bytes follow the last tensor: expected {header.end:,} bytes, "
            f"found {size:,}"
        )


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


def _resume(parser: Parser, data: Any) -> Want | list[Want] | Header:
    try:
        return parser.send(data)
    except StopIteration as stop:
        header: Header = stop.value
        return header


async def parse_header(transfer: Transfer, cursor: Cursor, format: Format) -> Header:
    source, start = cursor.source, cursor.position
    parser = format.parse(start, source.size, transfer.limits)
    step = _resume(parser, None)
    while not isinstance(step, Header):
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
        with blame(source, start):
            if len(data) <= _PARSE_INLINE_BYTES and not format.needs_seeking:
                step = _resume(parser, data)
            else:  # it touches only the cursor's memory, so cancellation need not wait for it
                step = await wait(transfer.proactor.waiters.submit(_resume, parser, data))
    return step


async def library_header(
    transfer: Transfer, source: Source, format: Format, cleanup: AsyncExitStack
) -> Header:
    """The index from the format's own library. `cleanup` closes that."""
    assert source.size is not None
    file = BlockingFile(source)
    library = format.library(file, source.start, source.size)
    lane = Lane(transfer.proactor.waiters)

    async def close() -> None:
        file.stop()
        await current_home().settle(lane.submit(library.close))

    cleanup.push_async_callback(close)
    with blame(source):
        return await wait(lane.submit(library.index, transfer.limits))
