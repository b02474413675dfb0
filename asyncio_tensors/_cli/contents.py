"""Walks through all that a source holds, which may be a pipe, in bounded memory.

A large tensor is read in slabs, and small ones many at a time.
"""

from collections.abc import AsyncGenerator, AsyncIterator, Callable, Sequence
from contextlib import aclosing, asynccontextmanager
from typing import TypeAlias

from .._core import FormatError, HostArray, Index, LibraryCodec, StoredTensor, byte_view, reasons
from .._engine import (
    ON_HOST,
    Box,
    Cursor,
    SlabReader,
    Transfer,
    box_layout,
    boxes,
    overlap,
    read_tensor,
    read_tensors,
    within,
)
from .._formats import ROWS, Format
from .._io import Access, FileSource, JoinedSource, Rewindable, Source, Spool, StreamSource
from .._reading import RecordStream, source_opener
from .._runtime import Future, Prefetcher, host_empty, spawn

_MOST_LISTED = 8


def descriptor(source: Source) -> int | None:
    """The descriptor of the local file that it reads, if it does."""
    return source.file.fileno() if isinstance(source, FileSource) else None


class Contents:
    """An open source whose first header has been read.

    Attributes:
        index: All its tensors. None for records in a pipe, which show themselves only as they come.
    """

    format: Format
    index: Index | None

    def __init__(self, transfer: Transfer, source: Source) -> None:
        self.records = RecordStream(transfer, source, tells_stray=True)
        self.label = source.label

    async def _begin(self) -> None:
        records = self.records
        await records.begin()
        assert records.format is not None
        self.format = records.format
        self.metadata, self.skipped = records.index.metadata, records.index.skipped
        self.unreadable = records.index.unreadable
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
            self.records = RecordStream(self.records.transfer, spool, self.format, tells_stray=True)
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
        await self.records.check_end()

    def omitted(self, takes: Callable[[str], bool] = lambda _: True) -> list[str]:
        """What a walk cannot give: the tensors that it `takes`, and stray bytes so far."""
        wanted = {name: why for name, why in self.unreadable.items() if takes(name)}
        return [f"{self.label}: tensor {reasons(wanted)}"] * bool(wanted) + self.records.stray

    @property
    def not_read(self) -> str:
        """What the source holds besides tensors and metadata."""
        more = len(self.skipped) - _MOST_LISTED
        return "; ".join(self.skipped[:_MOST_LISTED]) + f"; and {more:,} more" * (more > 0)


@asynccontextmanager
async def open_contents(transfer: Transfer, given: object) -> AsyncIterator[Contents]:
    source = await source_opener(given, Access()).open(transfer.proactor)
    contents = Contents(
        transfer, Rewindable(source) if isinstance(source, StreamSource) else source
    )
    records = contents.records
    try:
        await contents._begin()
        yield contents
    finally:
        await records.aclose()


PieceStream: TypeAlias = AsyncGenerator[HostArray, None]

SLAB_BYTES = 16 << 20
_BATCH_TENSORS = 1024
_WIDE = 2
"""Where a box costs more than its own bytes, it is this many pieces large."""


def _flat(array: HostArray, order_f: bool) -> HostArray:
    """NumPy would leave the padding of a structured dtype undefined in a copy."""
    if array.dtype.names is None or not array.nbytes:
        return array.ravel("F" if order_f else "C")
    return _flat(array.view(f"V{array.itemsize}"), order_f).view(array.dtype)


class PieceReader:
    """Reads tensors in pieces of bounded size.

    `order` is that in which tensors will be asked for; in a pipe, that of their bytes.
    """

    def __init__(self, contents: Contents, order: Sequence[StoredTensor] = ()) -> None:
        contents.go_on()
        self._seekable = contents.seekable
        self._records = contents.records
        self._transfer = contents.records.transfer
        self._order = order
        self._places = {tensor.name: place for place, tensor in enumerate(order)}
        self._ready: dict[str, HostArray] = {}
        self._singly_until = 0

    def _batch(self, first: StoredTensor) -> list[StoredTensor]:
        """`first`, and the small tensors that will be asked for next."""
        batch, room = [first], SLAB_BYTES - first.layout.nbytes
        place = self._places.get(first.name, -1)
        # A pipe could not give the others again, if one failed its checksum.
        if place >= self._singly_until and (self._seekable or not first.checked):
            for index in range(place + 1, min(place + _BATCH_TENSORS, len(self._order))):
                tensor = self._order[index]
                room -= tensor.layout.nbytes
                if room < 0 or tensor.error or (tensor.checked and not self._seekable):
                    break
                batch.append(tensor)
        return sorted(batch, key=lambda tensor: tensor.start)

    async def _whole(self, tensor: StoredTensor) -> HostArray:
        if tensor.name not in self._ready:
            batch = self._batch(tensor)
            try:
                arrays = await read_tensors(self._transfer, self._records.cursor, batch, ON_HOST)
            except FormatError:
                if len(batch) == 1 or not self._seekable:
                    raise
                self._singly_until = self._places[tensor.name] + len(
                    batch
                )  # to blame the right one
                return await self._whole(tensor)
            await self._transfer.drain()
            self._ready = {each.name: array for each, array in zip(batch, arrays, strict=True)}
        return self._ready.pop(tensor.name)

    async def _slabs(
        self, tensor: StoredTensor, most: int
    ) -> AsyncGenerator[tuple[Box, HostArray], None]:
        """The boxes of its `stored_shape`. The next is read while the caller has one."""
        layout, codec, rows = tensor.layout, tensor.blob.codec, 1
        if isinstance(codec, LibraryCodec):
            most, rows = _WIDE * SLAB_BYTES, codec.rows
        reader = SlabReader(self._transfer, self._records.cursor, tensor)
        left = boxes(layout.stored_shape, layout.dtype.itemsize, most, rows)

        async def read(box: Box) -> tuple[Box, HostArray]:
            return box, await reader.read(self._transfer, box)

        def start() -> Future[tuple[Box, HostArray]] | None:
            return None if (box := next(left, None)) is None else spawn(read, box)

        async with aclosing(Prefetcher(start, 1)) as slabs:
            async for slab in slabs:
                slabs.fill()
                yield slab

    async def _as_stored(self, tensor: StoredTensor) -> PieceStream:
        async with aclosing(self._slabs(tensor, SLAB_BYTES)) as slabs:
            async for _, array in slabs:
                yield array.reshape(-1)

    async def _transposed(self, tensor: StoredTensor) -> PieceStream:
        """A tensor's pieces in the other order than it is stored in.

        Each box is transposed into a temporary file, so its share of a piece is one run.
        """
        dtype, most, proactor = tensor.layout.dtype, _WIDE * SLAB_BYTES, self._transfer.proactor
        quiet = self._transfer.counting("")
        spool = await Spool.create(self._records.source.label, proactor, advise=True)
        try:
            tiles = []
            async with aclosing(self._slabs(tensor, most)) as slabs:
                async for box, array in slabs:
                    spooled = StoredTensor.at("", box_layout(dtype, box[::-1]), spool.size)
                    tiles.append((box[::-1], spooled))
                    turned = await proactor.offload(_flat, array, True)
                    await spool.append(byte_view(turned))
                    del array, turned
            cursor = Cursor(spool, quiet.pool)
            for box in boxes(tensor.layout.stored_shape[::-1], dtype.itemsize, most):
                piece = host_empty(box_layout(dtype, box).shape, dtype)
                async with quiet:  # leaving it waits for the strided copies
                    for tile, spooled in tiles:
                        if (common := overlap(box, tile)) is not None:
                            out = ON_HOST.own(piece[within(common, box)])
                            await read_tensor(
                                quiet, cursor, spooled, ON_HOST, out, within(common, tile)
                            )
                yield piece.reshape(-1)
        finally:
            await spool.aclose()

    async def pieces(self, tensor: StoredTensor, fortran: bool) -> PieceStream:
        """A tensor as flat arrays, in Fortran or C order. Damage may show only after the last."""
        self._records.check(tensor)
        layout = tensor.layout
        if layout.nbytes <= SLAB_BYTES or not layout.shape:
            array = await self._whole(tensor)
            if layout.nbytes:
                yield _flat(array, fortran)
            return
        cut = self._as_stored if fortran == layout.fortran else self._transposed
        async with aclosing(cut(tensor)) as pieces:
            async for piece in pieces:
                yield piece
