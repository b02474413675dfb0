"""A checkpoint's step as one source of whole tensors, each of which is stored as tiles."""

from collections.abc import Collection, Mapping, Sequence
from contextlib import AsyncExitStack
from functools import partial

import numpy as np

from .._core import (
    Blob,
    FormatError,
    HostArray,
    Index,
    Layout,
    LibraryCodec,
    Packed,
    StoredTensor,
    index_of,
    packed_type,
    quote,
)
from .._devices import Operand
from .._engine import (
    ON_HOST,
    Box,
    Cursor,
    Transfer,
    box_at,
    box_layout,
    copy_values,
    overlap,
    part_of,
    read_tensor,
    read_tensors,
    within,
)
from .._formats import PACKED_BITS, SAFETENSORS, Manifest, Tile, Tiled, safetensors_holds
from .._io import JoinedSource, Source
from .._runtime import pace
from .sharded import moved, open_shards

Wanted = tuple[Tile, Box, Operand]
"""A tile, a box of it, and the memory for that box."""


class Tiles:
    """Open tiles. Whatever is read of one, all of it is verified."""

    def __init__(self, source: JoinedSource, stored: Mapping[Tile, StoredTensor]) -> None:
        self.source, self.stored = source, stored

    @classmethod
    async def open(
        cls,
        transfer: Transfer,
        manifest: Source,
        tensors: Collection[Tiled],
        cleanup: AsyncExitStack,
    ) -> "Tiles":
        """Open the files that hold these tensors' tiles. `cleanup` closes them."""
        files = sorted({tile.file for each in tensors for tile in each.tiles})
        # Bytes after a file's last tensor are no part of the step.
        source, opened = await open_shards(transfer, manifest, files, cleanup, lambda _: None)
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

    async def read(self, transfer: Transfer, wanted: Sequence[Wanted]) -> None:
        """Whole tiles are one plan, straight into place. Each other is read whole, and then cut."""
        cursor, whole, outs, parts = Cursor(self.source, transfer.pool), [], {}, []
        for tile, box, out in wanted:
            stored = self.stored[tile]
            if out.shape == tile.shape and stored.name not in outs:
                whole.append(stored)
                outs[stored.name] = out
            else:
                parts.append((tile, box, out))
        whole.sort(key=lambda each: each.start)
        await read_tensors(transfer, cursor, whole, ON_HOST, outs)
        for tile, box, out in parts:
            part = part_of(ON_HOST.own(await self.read_one(transfer, tile)), box)
            await copy_values(transfer, out, part, label=self.source.label, name=tile.key)

    async def read_one(self, transfer: Transfer, tile: Tile) -> HostArray:
        cursor = Cursor(self.source, transfer.pool)
        array: HostArray = await read_tensor(transfer, cursor, self.stored[tile], ON_HOST)
        return array

    async def _gather(self, transfer: Transfer, tensor: Tiled, slices: Box) -> HostArray:
        box = tuple(slice(each.start, each.stop) for each in slices)
        array = np.zeros(box_layout(tensor.layout.dtype, box).shape, tensor.layout.dtype)
        wanted = []
        for tile in tensor.tiles:
            if (common := overlap(box, own := box_at(tile.start, tile.shape))) is not None:
                out = part_of(ON_HOST.own(array), within(common, box))
                wanted.append((tile, within(common, own), out))
        async with transfer.counting("") as quiet:
            await self.read(quiet, wanted)
        return array[tuple(slice(None, None, each.step) for each in slices)]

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
        read = partial(self._gather, transfer, tensor)
        codec = LibraryCodec(read, tensor.tiles[0].shape[0], checked=True)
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
