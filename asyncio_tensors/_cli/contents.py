"""What a source holds, from its headers. Unlike an archive, it may be a pipe."""

import sys
from argparse import Namespace
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import asynccontextmanager
from typing import TypeVar

from .._api.call import Call
from .._core.errors import FormatError
from .._core.limits import Limits
from .._formats.base import Extent, Format
from .._runtime.homes import block_on
from .._streams.base import Source
from .._streams.file_store import FileStore
from .._streams.resolve import resolve_source
from .._transfer.context import Transfer
from .._transfer.records import Records
from .._transfer.sharded import JoinedSource
from .rows import holds_rows, open_rows
from .spool import Pipe
from .terminal import wants_progress

T = TypeVar("T")

_MOST_LISTED = 8


def limits_of(options: Namespace) -> Limits:
    """A tensor is never in memory whole, so its size needs no limit."""
    most = sys.maxsize
    if options.no_limits:
        return Limits(max_header_bytes=most, max_tensor_bytes=most, max_tensors=most)
    return Limits(max_tensor_bytes=most)


def run_transfer(
    options: Namespace, work: Callable[..., Awaitable[T]], *args: object, progress: bool = True
) -> T:
    """`work(transfer, *args)` on the pool's loop. A signal cancels it, and waits for its end."""

    async def supervise() -> T:
        bar = progress and wants_progress()
        async with Call("bytes_read", None, limits_of(options), bar) as call:
            return await call.run(call.bound(work, *args))

    return block_on(supervise())


def descriptor(source: Source) -> int | None:
    """That of the local file that it reads, if it does."""
    store = getattr(source, "store", None)
    return store.file.fileno() if isinstance(store, FileStore) else None


class Contents:
    """An open source whose first header has been read.

    Attributes:
        extents: The tensors as the source lists them. None for npy records in a pipe, which show
            themselves only as they come.
    """

    format: Format
    extents: list[Extent] | None

    def __init__(self, records: Records, *, rows: bool) -> None:
        self.records = records
        self._rows = rows
        self.label = records.source.label

    async def _begin(self) -> None:
        records = self.records
        await records.begin()
        assert records.format is not None
        self.format = records.format
        self.metadata = records.header.metadata
        self.passed_over = records.header.passed_over
        self.extents = await records.index() if self.seekable or not self.format.repeats else None

    @property
    def kind(self) -> str:
        """The format's name, or "rows" for a folder of them."""
        return "rows" if self._rows else self.format.name

    @property
    def files(self) -> Sequence[Source]:
        """What the values are read from: a checkpoint's shards, or else the source itself."""
        source = self.records.source
        return source.shards if isinstance(source, JoinedSource) else [source]

    @property
    def seekable(self) -> bool:
        return self.records.source.size is not None

    async def make_seekable(self) -> list[Extent]:
        """Copy a pipe to a temporary file. Call this before any values are read."""
        if not self.seekable:
            spool = await self.records.source.by_ranges(0)
            assert spool is not None
            self.records = Records(self.records.transfer, spool, self.format, frugal=False)
            await self._begin()
        assert self.extents is not None
        return self.extents

    async def index(self) -> list[Extent]:
        """All the tensors, in such a way that their values can still be read."""
        return await self.make_seekable() if self.extents is None else self.extents

    def go_on(self) -> None:
        """Give up the chance to `make_seekable`."""
        if isinstance(self.records.source, Pipe):
            self.records.source.forget()

    @property
    def stored(self) -> list[Extent]:
        """The tensors in the order of their bytes."""
        assert self.extents is not None
        return self.extents if self.format.repeats else self.records.header.stored

    async def walk(self) -> AsyncIterator[Extent]:
        """As `stored`, for any source. Read each tensor before asking for the next, or never."""
        self.go_on()
        if self.extents is not None:
            for extent in self.stored:
                yield extent
        else:
            while await self.records.upcoming() is not None:
                yield self.records.drop()

    async def check_end(self) -> None:
        """A file's size was checked against its header; a pipe's shows only now."""
        self.go_on()
        await self.records.finish_record()
        if await self.records.cursor.need(1):
            raise FormatError(f"{self.label}: bytes follow the last tensor")

    def left_out(self) -> str:
        """What the source holds besides tensors and metadata, if anything."""
        more = len(self.passed_over) - _MOST_LISTED
        return ", ".join(self.passed_over[:_MOST_LISTED]) + f" and {more:,} more" * (more > 0)


@asynccontextmanager
async def open_contents(transfer: Transfer, given: object) -> AsyncIterator[Contents]:
    if rows := holds_rows(given):
        records = await open_rows(transfer, str(given))
    else:
        source = await resolve_source(given).open(transfer.proactor)
        source = Pipe(source) if source.size is None else source
        records = Records(transfer, source, None, frugal=False)
    try:
        contents = Contents(records, rows=rows)
        await contents._begin()
        yield contents
    finally:
        await records.aclose()
