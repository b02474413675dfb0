"""What a source holds, from its headers. Unlike an archive, it may be a pipe."""

from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager

from .._core import FormatError, Index, StoredTensor
from .._engine import Transfer
from .._formats import ROWS, Format
from .._io import Access, FileStore, JoinedSource, Rewindable, Source, StreamSource
from .folders import source_opener
from .records import RecordStream

_MOST_LISTED = 8


def descriptor(source: Source) -> int | None:
    """That of the local file that it reads, if it does."""
    store = getattr(source, "store", None)
    return store.file.fileno() if isinstance(store, FileStore) else None


class Contents:
    """An open source whose first header has been read.

    Attributes:
        index: All its tensors. None for records in a pipe, which show themselves only as they come.
    """

    format: Format
    index: Index | None

    def __init__(self, records: RecordStream) -> None:
        self.records = records
        self.label = records.source.label

    async def _begin(self) -> None:
        records = self.records
        await records.begin()
        assert records.format is not None
        self.format = records.format
        self.metadata, self.skipped = records.index.metadata, records.index.skipped
        self.index = await records.read_index() if self.seekable or not records.repeats else None

    @property
    def is_row_folder(self) -> bool:
        return self.format is ROWS

    @property
    def files(self) -> Sequence[Source]:
        """What the values are read from: a checkpoint's shards, or else the source itself."""
        source = self.records.source
        return source.parts if isinstance(source, JoinedSource) else [source]

    @property
    def seekable(self) -> bool:
        return self.records.source.size is not None

    async def make_seekable(self) -> Index:
        """Copy a pipe to a temporary file. Call this before any values are read."""
        if isinstance(source := self.records.source, Rewindable):
            spool = await source.by_ranges(0)
            self.records = RecordStream(self.records.transfer, spool, self.format)
            await self._begin()
        assert self.index is not None
        return self.index

    async def tensors(self) -> Sequence[StoredTensor]:
        """All of them, as the source lists them, in such a way that they can still be read."""
        return (self.index or await self.make_seekable()).tensors

    def go_on(self) -> None:
        """Give up the chance to `make_seekable`."""
        if isinstance(self.records.source, Rewindable):
            self.records.source.forget()

    async def walk(self) -> AsyncIterator[StoredTensor]:
        """The tensors in the order of their bytes. Read each before the next comes, or never."""
        self.go_on()
        if self.index is not None:
            for stored in self.index.stored:
                yield stored
        else:
            while await self.records.peek() is not None:
                yield self.records.take()

    async def check_end(self) -> None:
        """A file's size was checked against its header; a pipe's shows only now."""
        self.go_on()
        await self.records.finish_record()
        if await self.records.cursor.need(1):
            raise FormatError(f"{self.label}: bytes follow the last tensor")

    def left_out(self) -> str:
        """What the source holds besides tensors and metadata, if anything."""
        more = len(self.skipped) - _MOST_LISTED
        return ", ".join(self.skipped[:_MOST_LISTED]) + f" and {more:,} more" * (more > 0)


@asynccontextmanager
async def open_contents(transfer: Transfer, given: object) -> AsyncIterator[Contents]:
    source = await source_opener(given, Access()).open(transfer.proactor)
    records = RecordStream(
        transfer, Rewindable(source) if isinstance(source, StreamSource) else source
    )
    try:
        contents = Contents(records)
        await contents._begin()
        yield contents
    finally:
        await records.aclose()
