"""A checkpoint as one source of whole tensors, each of which is stored as tiles."""

import math
import threading
from bisect import bisect_left
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import AsyncExitStack
from functools import cached_property, partial

import numpy as np

from .._core import (
    Blob,
    FormatError,
    HostArray,
    Index,
    Layout,
    LibraryCodec,
    Packed,
    Region,
    StoredTensor,
    byte_view,
    c_strides,
    index_of,
    packed_type,
    quote,
)
from .._devices import Operand
from .._engine import (
    ON_HOST,
    BlobReader,
    Box,
    Cursor,
    Digest,
    SlabReader,
    Transfer,
    boxes,
    check_tensor,
    copy_values,
    overlap,
    part_of,
    read_tensor,
    read_tensors,
    within,
)
from .._formats import PACKED_BITS, SAFETENSORS, Manifest, Tile, Tiled, safetensors_holds
from .._io import JoinedSource, Source
from .._native import crc32, crc_join
from .._runtime import pace
from .sharded import moved, open_shards, shard_header

_SLAB_BYTES = 16 << 20
_BAND_BYTES = 64 << 20
"""Tiles that lie side by side are read whole and at once, if they have no more than this."""

Wanted = tuple[Tile, Box, Operand]
"""A tile, a box of it, and the memory for that box."""


class _Grid:
    """Finds the tiles of a tensor that hold some of its positions."""

    def __init__(self, tensor: Tiled) -> None:
        self.tensor = tensor

    @cached_property
    def _edges(self) -> tuple[HostArray, HostArray]:
        starts = np.array([tile.start for tile in self.tensor.tiles])
        return starts, starts + np.array([tile.shape for tile in self.tensor.tiles])

    def meeting(self, picks: Sequence[range]) -> Iterator[tuple[Tile, Box, Box]]:
        """Each tile, what is picked of it, and where that is among all that is picked."""
        starts, stops = self._edges
        near = (starts < [each.stop for each in picks]) & (stops > [each.start for each in picks])
        for number in np.flatnonzero(near.all(axis=1)):
            tile, own, place = self.tensor.tiles[number], [], []
            for pick, first, size in zip(picks, tile.start, tile.shape, strict=True):
                place.append(slice(bisect_left(pick, first), bisect_left(pick, first + size)))
                if not (held := pick[place[-1]]):
                    break
                own.append(slice(held[0] - first, held[-1] + 1 - first, held.step))
            else:
                yield tile, tuple(own), tuple(place)


def files_of(tensors: Iterable[Tiled]) -> list[str]:
    return sorted({tile.file for each in tensors for tile in each.tiles})


def _continued(crc: int, values: HostArray, skip: int) -> int:
    data = byte_view(np.ascontiguousarray(values))[skip * values.itemsize :]
    return crc_join(crc, crc32(data), len(data))


class Tiles:
    """Open tiles.

    Attributes:
        stored: Those that have been located.
        opaque: Those of them that are whole, but that only torch can take apart.
    """

    def __init__(self, source: JoinedSource, stored: dict[Tile, StoredTensor]) -> None:
        self.source, self.stored = source, stored
        self.opaque: set[Tile] = set()
        self._prefixes: dict[Tile, tuple[int, int]] = {}  # how many values, and their CRC
        self._lock = threading.Lock()

    @classmethod
    async def open(
        cls,
        transfer: Transfer,
        manifest: Source,
        tensors: Collection[Tiled],
        cleanup: AsyncExitStack,
    ) -> "Tiles":
        """Open the files that hold these tensors' tiles. `cleanup` closes them."""
        files = files_of(tensors)
        # Bytes after a file's last tensor are no part of the step.
        header_of = partial(shard_header, transfer, lambda _: None)
        source, opened = await open_shards(manifest, files, cleanup, header_of)
        found, stored = {}, {}
        for file, start, (_, header) in zip(files, source.starts, opened, strict=False):
            found[file] = {each.name: each for each in moved(header.tensors, start)}
            await pace()
        for (dtype, _, _, _), tiles in tensors:
            for tile in tiles:
                own, layout = found[tile.file].get(tile.key), Layout.of(dtype, tile.shape)
                as_bytes = Layout.of(np.dtype(np.uint8), (*tile.shape, dtype.itemsize))
                expected = layout if safetensors_holds(dtype) else as_bytes
                if own is None or own.layout != expected or own.blob.checksum is None:
                    raise FormatError(
                        f"{manifest.label}: {quote(tile.file)} should have the tensor "
                        f"{quote(tile.key)}, as {expected.dtype} {expected.shape} with a checksum"
                    )
                stored[tile] = own._replace(layout=layout)
                await pace()
        return cls(source, stored)

    async def locate(self, transfer: Transfer, tensors: Iterable[Tiled]) -> None:
        """Have these tiles in `stored`. Those of a step are there already."""

    async def pickles(self, transfer: Transfer, tiles: Sequence[Tile]) -> list[bytes]:
        """What `torch.save` wrote for each."""
        cursor = Cursor(self.source, transfer.pool)
        arrays = [await read_tensor(transfer, cursor, self.stored[t], ON_HOST) for t in tiles]
        return await transfer.proactor.offload(list[bytes], (each.tobytes() for each in arrays))

    async def _read_boxes(self, transfer: Transfer, wanted: Sequence[Wanted]) -> None:
        """As one plan, straight into place. A part of a large tile is not verified."""
        tensors, outs, regions = [], dict[str, Operand](), {}
        for tile, box, out in wanted:
            if (stored := self.stored[tile]).error:
                check_tensor(self.source, transfer.limits, stored)
            if stored.name in outs:
                stored = stored._replace(name=f"{stored.name} #{len(outs)}")
            tensors.append(stored)
            outs[stored.name] = out
            if out.shape != tile.shape:
                regions[stored.name] = Region.of(box, tile.shape)
            await pace()
        tensors.sort(key=lambda each: each.start)
        cursor = Cursor(self.source, transfer.pool)
        await read_tensors(transfer, cursor, tensors, ON_HOST, outs, regions)

    async def _cut(self, transfer: Transfer, tile: Tile, box: Box, out: Operand) -> None:
        """Read all of a tile in slabs, which verifies it, and keep a box."""
        layout = (stored := self.stored[tile]).layout
        check_tensor(self.source, transfer.limits, stored)
        slabs = SlabReader(transfer, Cursor(self.source, transfer.pool), stored)
        for slab in boxes(layout.stored_shape, layout.dtype.itemsize, _SLAB_BYTES):
            values = await slabs.read(transfer, slab)
            values, own = (values.T, slab[::-1]) if layout.fortran else (values, slab)
            if (common := overlap(box, own)) is not None:
                into = part_of(out, within(common, box))
                part = part_of(ON_HOST.own(values), within(common, own))
                await copy_values(transfer, into, part, label=self.source.label, name=tile.key)

    async def read(self, transfer: Transfer, wanted: Sequence[Wanted]) -> None:
        """Read boxes of located tiles. Whatever is read of one, all of it is verified."""
        await self._read_boxes(transfer, [w for w in wanted if w[2].shape == w[0].shape])
        for tile, box, out in wanted:
            if out.shape != tile.shape:
                await self._cut(transfer, tile, box, out)

    async def _follow(self, transfer: Transfer, tile: Tile, box: Box, values: HostArray) -> None:
        """Carry a tile's checksum over a part that was read, and check it after the last one.

        Only the longest prefix is kept, which holds whichever of several reads has come furthest.
        """
        stored, steps = self.stored[tile], c_strides(tile.shape, 1)
        first = sum(each.start * step for each, step in zip(box, steps, strict=True))
        last = sum((each.stop - 1) * step for each, step in zip(box, steps, strict=True))
        done, crc = self._prefixes.get(tile, (0, 0))
        if stored.blob.checksum is None or stored.blob.offset in self.source.verified:
            return
        if last + 1 - first != values.size or not first <= done <= last:
            return
        as_read = stored.plain and stored.dense and stored.fills_blob and not stored.layout.fortran
        if as_read:
            crc = await transfer.proactor.offload(_continued, crc, values, done - first)
        if last + 1 < math.prod(tile.shape):
            with self._lock:
                self._prefixes[tile] = max(self._prefixes.get(tile, (0, 0)), (last + 1, crc))
            return
        if as_read:
            nbytes = stored.layout.nbytes
            Digest(self.source.label, tile.key, stored.blob.checksum, nbytes).join(0, nbytes, crc)
        else:
            cursor, as_view = Cursor(self.source, transfer.pool), stored._replace(strides=())
            await BlobReader(cursor, as_view, transfer.pool).verify()

    async def _gather(self, transfer: Transfer, grid: _Grid, slices: Box) -> HostArray:
        layout, picks = grid.tensor.layout, [range(s.start, s.stop, s.step or 1) for s in slices]
        array = np.zeros(tuple(map(len, picks)), layout.dtype)
        whole, wanted, parts = ON_HOST.own(array), [], []
        for tile, box, place in grid.meeting(picks):
            wanted.append((tile, box, out := part_of(whole, place)))
            if out.shape != tile.shape:
                parts.append((tile, box, array[place]))
            await pace()
        await self.locate(transfer, [Tiled(layout, tuple(tile for tile, _, _ in wanted))])
        async with transfer.counting("") as quiet:
            await self._read_boxes(quiet, wanted)
        for part in parts:
            await self._follow(transfer, *part)
            await pace()
        return array

    def whole(self, transfer: Transfer, name: str, tensor: Tiled) -> StoredTensor:
        stored = self._joined(transfer, name, tensor)
        if (packed := packed_type(tensor.layout.dtype)) is None:
            return stored
        return stored._replace(
            packed=Packed(packed, tensor.layout.nbytes * 8 // PACKED_BITS[packed])
        )

    def _joined(self, transfer: Transfer, name: str, tensor: Tiled) -> StoredTensor:
        if not tensor.tiles:
            return StoredTensor.at(name, tensor.layout, 0)
        first = self.stored[tensor.tiles[0]]
        if len(tensor.tiles) == 1:
            return first._replace(name=name)
        rows, row_bytes = tensor.tiles[0].shape[0], tensor.layout.nbytes // tensor.layout.shape[0]
        read = partial(self._gather, transfer, _Grid(tensor))
        codec = LibraryCodec(read, rows if rows * row_bytes <= _BAND_BYTES else 1, first.checked)
        return StoredTensor(name, tensor.layout, Blob(first.start, first.layout.nbytes, codec))


def _only_tensors(state: object) -> bool:
    """Whether it is one dict of arrays, each under its tensor's name."""
    match state:
        case {"dict": list(pairs)} | {"ordered_dict": list(pairs)}:
            for pair in pairs:
                match pair:
                    case [key, {"tensor": name}] if key == name:
                        continue
                return False
            return True
    return False


async def open_step(
    transfer: Transfer,
    source: Source,
    manifest: Manifest,
    wanted: Collection[str] | None,
    cleanup: AsyncExitStack,
) -> tuple[JoinedSource, Index]:
    """Open the files that hold `wanted`, or all of them. `source` is the manifest's."""
    tensors = manifest.tensors
    if wanted is not None and all(name in tensors for name in wanted):
        tensors = {name: tensors[name] for name in wanted}
    tiles, listed = await Tiles.open(transfer, source, tensors.values(), cleanup), []
    for name, tensor in tensors.items():
        listed.append(tiles.whole(transfer, name, tensor))
        await pace()
    return tiles.source, index_of(
        SAFETENSORS.name,
        listed,
        tiles.source.size,
        stored=sorted(listed, key=lambda each: each.start),
        skipped=[] if _only_tensors(manifest.state) else ["the state's nesting and plain values"],
    )
