"""A source's values in pieces, so that memory is bounded whatever the size of a tensor.

A large tensor is cut into boxes, each of which the library's read loop takes for a tensor of its
own. Its checksum is carried from one to the next. Small tensors are read many at a time.
"""

import math
from collections.abc import AsyncGenerator, Iterator, Sequence
from contextlib import aclosing
from itertools import product
from typing import TypeAlias, TypeVar

import numpy as np

from .._core.dtypes import DType, HostArray, Shape
from .._core.errors import FormatError, TruncatedError
from .._core.regions import Region
from .._formats.base import Checksum, Decoded, Deflated, Extent, Layout
from .._runtime.memory import host_empty
from .._runtime.tasks import join, spawn, stop
from .._transfer.context import Meter, Transfer
from .._transfer.cursor import Cursor
from .._transfer.digest import Digest
from .._transfer.headers import truncated
from .._transfer.inflate import InflateSource
from .._transfer.placement import ON_HOST
from .._transfer.tensors import read_tensors
from .contents import Contents
from .spool import Spool

T = TypeVar("T")
Box: TypeAlias = tuple[slice, ...]
Pieces: TypeAlias = AsyncGenerator[HostArray, None]

PIECE_BYTES = 16 << 20
_BATCH_TENSORS = 1024
_WIDE = 2
"""Where a box costs more than its own bytes, it is this many pieces large."""


def boxes(shape: Shape, itemsize: int, most: int, rows: int = 1) -> Iterator[Box]:
    """Cut an array into runs of up to `most` bytes, in C order, best at multiples of `rows`."""
    axis = 0
    while axis < len(shape) - 1 and math.prod(shape[axis + 1 :]) * itemsize > most:
        axis += 1
    step = max(1, most // (math.prod(shape[axis + 1 :]) * itemsize))
    if axis == 0 and step > rows:
        step -= step % rows
    inner = [slice(0, size) for size in shape[axis + 1 :]]
    for outer in product(*map(range, shape[:axis])):
        for start in range(0, shape[axis], step):
            run = slice(start, min(start + step, shape[axis]))
            yield (*(slice(index, index + 1) for index in outer), run, *inner)


def _layout(dtype: DType, box: Box) -> Layout:
    shape = tuple(each.stop - each.start for each in box)
    return Layout(dtype, shape, math.prod(shape) * dtype.itemsize)


def _within(part: Box, whole: Box) -> Box:
    pairs = zip(part, whole, strict=True)
    return tuple(slice(own.start - outer.start, own.stop - outer.start) for own, outer in pairs)


def _overlap(one: Box, other: Box) -> Box | None:
    pairs = zip(one, other, strict=True)
    common = tuple(slice(max(a.start, b.start), min(a.stop, b.stop)) for a, b in pairs)
    return common if all(each.start < each.stop for each in common) else None


def _flat(array: HostArray, order_f: bool) -> HostArray:
    """NumPy would leave the padding of a structured dtype undefined in a copy."""
    if array.dtype.names is None or not array.nbytes:
        return array.ravel("F" if order_f else "C")
    return _flat(array.view(f"V{array.itemsize}"), order_f).view(array.dtype)


def _bytes_of(array: HostArray) -> memoryview:
    return array.reshape(-1).view(np.uint8).data


async def _one_ahead(items: AsyncGenerator[T, None]) -> AsyncGenerator[T, None]:
    """The next item is made while the caller has this one."""

    async def following() -> T | None:
        return await anext(items, None)

    async with aclosing(items):
        task = spawn(following)
        try:
            while (item := await join(task)) is not None:
                task = spawn(following)
                yield item
        finally:
            await stop([task])


class Values:
    """`order` is that in which tensors will be asked for; in a pipe, that of their bytes."""

    def __init__(self, contents: Contents, order: Sequence[Extent] = ()) -> None:
        contents.go_on()
        self._seekable = contents.seekable
        self._records = contents.records
        self._transfer = contents.records.transfer
        self._order = order
        self._places = {extent.name: place for place, extent in enumerate(order)}
        self._ready: dict[str, HostArray] = {}
        self._singly_until = 0

    def _batch(self, first: Extent) -> list[Extent]:
        """`first`, and the small tensors that will be asked for next."""
        batch, room = [first], PIECE_BYTES - first.layout.nbytes
        place = self._places.get(first.name, -1)
        # A pipe could not give the others again, if one failed its checksum.
        if place >= self._singly_until and (self._seekable or first.coding is None):
            for index in range(place + 1, min(place + _BATCH_TENSORS, len(self._order))):
                extent = self._order[index]
                room -= extent.layout.nbytes
                if room < 0 or extent.refusal or (extent.coding and not self._seekable):
                    break
                batch.append(extent)
        return sorted(batch, key=lambda extent: extent.offset)

    async def _whole(self, extent: Extent) -> HostArray:
        if extent.name not in self._ready:
            batch = self._batch(extent)
            try:
                arrays = await self._records.read(batch, [None] * len(batch), ON_HOST)
            except FormatError:
                if len(batch) == 1 or not self._seekable:
                    raise
                self._singly_until = self._places[extent.name] + len(
                    batch
                )  # to blame the right one
                return await self._whole(extent)
            await self._transfer.drain()
            self._ready = {each.name: array for each, array in zip(batch, arrays, strict=True)}
        return self._ready.pop(extent.name)

    async def _read(self, cursor: Cursor, extent: Extent, box: Box | None = None) -> HostArray:
        region = None if box is None else Region.of(box, extent.layout.shape)
        arrays = await read_tensors(self._transfer, cursor, [extent], [None], ON_HOST, region)
        await self._transfer.drain()
        array: HostArray = arrays[0]
        return array

    async def _stored(
        self, extent: Extent, shape: Shape, most: int
    ) -> AsyncGenerator[tuple[Box, HostArray], None]:
        """The boxes of `shape`, which is the tensor's own, or its reverse for Fortran order."""
        cursor, coding, offset = self._records.cursor, extent.coding, extent.offset
        source, dtype = cursor.source, extent.layout.dtype
        if isinstance(coding, Decoded):
            for box in boxes(shape, dtype.itemsize, _WIDE * PIECE_BYTES, coding.rows):
                yield box, await self._read(cursor, extent, box)
            return
        digest = inflated = None
        if isinstance(coding, Checksum):
            digest = Digest(source.label, extent.name, coding, extent.layout.nbytes)
        elif isinstance(coding, Deflated):
            inflated = InflateSource(cursor, extent, coding)
            cursor, offset = Cursor(inflated, self._transfer.pool, horizon=math.inf), coding.skip
        for box in boxes(shape, dtype.itemsize, most):
            try:
                array = await self._read(cursor, Extent(extent.name, _layout(dtype, box), offset))
            except TruncatedError:  # its figures are those of the box
                raise truncated(source, self._records.header, cursor.position) from None
            if digest is not None:
                workers = self._transfer.proactor.workers
                await join(workers.submit(digest.add, offset - extent.offset, _bytes_of(array)))
            offset += array.nbytes
            yield box, array
        if inflated is not None:
            await inflated.verify()

    async def _as_stored(self, extent: Extent, shape: Shape) -> Pieces:
        async with aclosing(self._stored(extent, shape, PIECE_BYTES)) as stored:
            async for _, array in stored:
                yield array.reshape(-1)

    async def _transposed(self, extent: Extent, shape: Shape) -> Pieces:
        """Each box is transposed into a temporary file, so its share of a piece is one run."""
        dtype, most, own = extent.layout.dtype, _WIDE * PIECE_BYTES, self._transfer
        quiet = Transfer(own.pool, own.proactor, own.limits, Meter(own.pool, ""))
        spool = await Spool.create(self._records.source.label, own.proactor)
        try:
            tiles = []
            async with aclosing(self._stored(extent, shape, most)) as stored:
                async for box, array in stored:
                    tiles.append((box[::-1], Extent("", _layout(dtype, box[::-1]), spool.size)))
                    turned = await join(own.proactor.workers.submit(_flat, array, True))
                    await spool.append(_bytes_of(turned))
                    del array, turned
            cursor = Cursor(spool, own.pool)
            for box in boxes(shape[::-1], dtype.itemsize, most):
                piece = host_empty(_layout(dtype, box).shape, dtype)
                async with quiet:  # leaving it waits for the strided copies
                    for tile, spooled in tiles:
                        if (common := _overlap(box, tile)) is not None:
                            out = ON_HOST.own(piece[_within(common, box)])
                            region = Region.of(_within(common, tile), spooled.layout.shape)
                            await read_tensors(quiet, cursor, [spooled], [out], ON_HOST, region)
                yield piece.reshape(-1)
        finally:
            await spool.aclose()

    async def pieces(self, extent: Extent, fortran: bool) -> Pieces:
        """A tensor as flat arrays, in Fortran or C order. Damage may show only after the last."""
        self._records.check(extent)
        layout = extent.layout
        if layout.nbytes <= PIECE_BYTES or not layout.shape:
            array = await self._whole(extent)
            if layout.nbytes:
                yield _flat(array, fortran)
            return
        shape = layout.shape[::-1] if layout.fortran else layout.shape
        cut = self._as_stored if fortran == layout.fortran else self._transposed
        async with aclosing(_one_ahead(cut(extent, shape))) as pieces:
            async for piece in pieces:
                yield piece
