"""A folder of torch.distributed.checkpoint's own writer, as tiles.

Each chunk has a header of its own, and there are as many as tensors times ranks. So only a tensor's
first is parsed on opening, and the others when they are read.
"""

from collections.abc import Collection, Iterable, Sequence
from contextlib import AsyncExitStack
from dataclasses import replace
from functools import partial
from itertools import chain
from operator import itemgetter

from .._core import (
    NOTHING,
    FormatError,
    Index,
    Layout,
    Limits,
    StoredTensor,
    TruncatedError,
    check_header_bytes,
    check_tensor_count,
    index_of,
    quote,
    yield_gil,
)
from .._engine import Cursor, Transfer
from .._formats import (
    INDEX_LIMIT,
    SAFETENSORS,
    DcpMetadata,
    Item,
    SavedRange,
    Tile,
    Tiled,
    check_expansion,
)
from .._io import JoinedSource, RangeSource, Source
from .._runtime import map_bounded, pace, scratch
from .headers import check_fit, parse_header, with_source_name
from .sharded import moved, open_shards, read_json
from .tiles import Tiles, files_of

_OVERWRITTEN = "as after a save or a copy to this folder that did not finish"


async def _section(
    transfer: Transfer, metadata: DcpMetadata, file: str, source: RangeSource
) -> Index:
    """The header of a file's safetensors, which is empty if it has none."""
    if source.size < metadata.least[file]:
        raise TruncatedError(
            f"{source.label}: expected {metadata.least[file]:,} bytes or more, found "
            f"{source.size:,}, {_OVERWRITTEN}"
        )
    if file not in metadata.sections:
        return index_of(SavedRange.name, (), source.size)
    await (cursor := Cursor(source, transfer.pool)).advance_to(metadata.sections[file])
    header = await parse_header(transfer, cursor, SAFETENSORS)
    await check_fit(cursor, SAFETENSORS, header, None)
    return header


class Chunks(Tiles):
    """Open chunks and values."""

    def __init__(self, source: JoinedSource, files: Sequence[str], metadata: DcpMetadata) -> None:
        super().__init__(source, {})
        self._numbers = {file: number for number, file in enumerate(files)}
        self._places = metadata.places
        self._sections: dict[tuple[str, str], StoredTensor] = {}

    @classmethod
    async def of(
        cls,
        transfer: Transfer,
        index: Source,
        metadata: DcpMetadata,
        tensors: Collection[Tiled],
        cleanup: AsyncExitStack,
    ) -> "Chunks":
        """Open the files that hold these tensors, beside `index`. `cleanup` closes them."""
        files = await transfer.proactor.offload(files_of, tensors)
        source, opened = await open_shards(
            index, files, cleanup, partial(_section, transfer, metadata)
        )
        chunks = cls(source, files, metadata)
        for file, start, (_, header) in zip(files, source.starts, opened, strict=False):
            for stored in moved(header.tensors, start):
                chunks._sections[file, stored.name] = stored
                await pace()
        return chunks

    def _start(self, tile: Tile) -> int:
        """That of its file."""
        return self.source.starts[self._numbers[tile.file]]

    async def header(self, transfer: Transfer, tile: Tile) -> Index:
        """That of a range's torch file. If it is damaged, it has one tensor, which says so."""
        offset, nbytes, _ = self._places[tile]
        cursor = Cursor(self.source.parts[self._numbers[tile.file]], transfer.pool)
        await cursor.advance_to(offset)
        try:
            header = await parse_header(transfer, cursor, SavedRange(tile.key, nbytes))
        except FormatError as error:
            damaged = StoredTensor.at(tile.key, NOTHING, 0, f"is damaged or overwritten: {error}")
            return index_of(SavedRange.name, [damaged], 0)
        return replace(header, tensors=list(moved(header.tensors, self._start(tile))))

    async def _locate(self, transfer: Transfer, layout: Layout, tile: Tile) -> None:
        why = None
        if (key := self._places[tile].key) is not None:
            stored = self._sections.get((tile.file, key))
        else:
            header = await self.header(transfer, tile)
            stored = next((each for each in header.tensors if each.name == tile.key), None)
            if stored is None and (why := header.left_out.get(tile.key)):
                self.opaque.add(tile)
        expected = layout.dtype, tile.shape
        if stored is None or not (stored.error or stored.layout[:2] == expected):
            found = "no tensor" if stored is None else "{} {}".format(*stored.layout)
            why = why or (
                f"should be {layout.dtype} {tile.shape}, but {quote(tile.file)} has {found} there, "
                + _OVERWRITTEN
            )
            stored = StoredTensor.at("", NOTHING, 0, why)
        self.stored[tile] = stored._replace(name=tile.key)

    async def locate(self, transfer: Transfer, tensors: Iterable[Tiled]) -> None:
        waiting: dict[Tile, Layout] = {}
        for layout, tiles in tensors:
            waiting |= {tile: layout for tile in tiles if tile not in self.stored}
            await pace()

        async def locate(tile: Tile) -> None:
            await self._locate(transfer, waiting[tile], tile)
            await pace()

        await map_bounded(locate, waiting, self.width)

    @property
    def width(self) -> int:
        """How many headers to parse at once. Threads would only contend for the GIL."""
        return 1 if self.source.local and not self.source.cold else self.source.lanes

    async def pickles(self, transfer: Transfer, tiles: Sequence[Tile]) -> list[bytes]:
        places = [(self._start(tile), self._places[tile]) for tile in tiles]
        ranges = [(start + offset, scratch(nbytes)) for start, (offset, nbytes, _) in places]
        await Cursor(self.source, transfer.pool).read_ranges(sorted(ranges, key=itemgetter(0)))
        transfer.meter.add(sum(len(data) for _, data in ranges))
        return await transfer.proactor.offload(list[bytes], (bytes(data) for _, data in ranges))

    def _fault(self, item: Item) -> str | None:
        """Why a tensor cannot be read, as far as its first chunk and the metadata show."""
        (dtype, _, _, _), tiles = item.tensor
        if item.error or not item.is_plain:
            return item.error or f"has the dtype {quote(item.kind)}, unknown to NumPy"
        if tiles and (error := self.stored[tiles[0]].error):
            return error
        if any(self._places[t].nbytes < Layout.of(dtype, t.shape).nbytes for t in tiles):
            return "is damaged: it has a chunk with fewer bytes than values"
        return None

    async def index(self, transfer: Transfer, items: Collection[Item]) -> Index:
        """What other values hold is named and listed as in any torch file."""
        plain = [each.tensor for each in items if each.is_plain and not each.error]
        await self.locate(transfer, (Tiled(layout, tiles[:1]) for layout, tiles in plain))
        tensors: dict[str, StoredTensor] = {}
        for item in items:
            if item.kind is None and not item.error:
                continue
            if fault := self._fault(item):
                tensors[item.name] = StoredTensor.at(item.name, NOTHING, 0, fault)
            else:
                tensors[item.name] = self.whole(transfer, item.name, item.tensor)
            await pace()
        values = [each.tensor.tiles[0] for each in items if each.kind is None and not each.error]
        return await self._with_values(transfer, tensors, values)

    async def _with_values(
        self, transfer: Transfer, tensors: dict[str, StoredTensor], values: Sequence[Tile]
    ) -> Index:
        limits, count, characters = transfer.limits, len(tensors), 0

        async def counted(tile: Tile) -> Index:
            nonlocal count, characters
            own = await self.header(transfer, tile)
            names = (each.name for each in own.tensors)
            texts = chain(names, own.metadata, own.metadata.values(), own.left_out, own.skipped)
            more = await transfer.proactor.offload(sum, map(len, texts))
            count, characters = count + len(own.tensors), characters + more
            with with_source_name(self.source):
                check_tensor_count(limits, count)
                check_header_bytes(limits, characters, INDEX_LIMIT, "its other values have")
            await pace()
            return own

        headers = await map_bounded(counted, values, self.width)
        with with_source_name(self.source):
            return await transfer.proactor.offload(
                _merged, tensors, headers, self.source.size, limits
            )


def _merged(
    tensors: dict[str, StoredTensor], headers: Sequence[Index], size: int, limits: Limits
) -> Index:
    check_expansion([each for own in headers for each in own.tensors], size, limits)
    metadata: dict[str, str] = {}
    left_out: dict[str, str] = {}
    skipped: list[str] = []
    for own in headers:
        left_out |= own.left_out
        skipped += own.skipped
        for stored in own.tensors:
            if tensors.setdefault(stored.name, stored) is not stored:
                left_out[stored.name] = "is there twice, and only the first one is read"
            yield_gil()
        for key, value in own.metadata.items():
            if metadata.setdefault(key, value) != value:
                skipped.append(f"{quote(key)}, which is there twice")
            yield_gil()
    listed = list(tensors.values())
    return index_of(
        SavedRange.name,
        listed,
        size,
        stored=sorted(listed, key=lambda each: each.start),
        metadata=metadata,
        left_out=left_out,
        skipped=skipped,
    )


async def open_distributed(
    transfer: Transfer, cursor: Cursor, wanted: Collection[str] | None, cleanup: AsyncExitStack
) -> tuple[JoinedSource, Index]:
    """Open the files that hold `wanted`, or all of them. `cursor` reads the metadata."""
    metadata = await read_json(transfer, cursor, DcpMetadata.parse)
    items = {each.name: each for each in metadata.items.values()}
    if wanted is not None and all(name in items and items[name].kind for name in wanted):
        items = {name: items[name] for name in wanted}
    tensors = [each.tensor for each in items.values()]
    chunks = await Chunks.of(transfer, cursor.source, metadata, tensors, cleanup)
    return chunks.source, await chunks.index(transfer, items.values())
