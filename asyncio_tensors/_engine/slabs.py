"""Reads a tensor a part at a time, so that memory is bounded whatever its size."""

import math
from collections.abc import Iterator
from dataclasses import replace
from itertools import product
from typing import TypeAlias

from .._core import (
    DType,
    HostArray,
    Layout,
    LibraryCodec,
    Region,
    Shape,
    StoredTensor,
    TruncatedError,
    byte_view,
    c_strides,
)
from .._devices import Operand
from .allocate import ON_HOST
from .codecs import BlobReader
from .cursor import Cursor
from .tensors import cut_short, read_tensors
from .transfer import Transfer

Box: TypeAlias = tuple[slice, ...]
"""A range of positions on each axis."""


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


def box_layout(dtype: DType, box: Box) -> Layout:
    return Layout.of(dtype, tuple(each.stop - each.start for each in box))


def box_at(start: Shape, shape: Shape) -> Box:
    return tuple(slice(first, first + size) for first, size in zip(start, shape, strict=True))


def within(part: Box, whole: Box) -> Box:
    pairs = zip(part, whole, strict=True)
    return tuple(slice(own.start - outer.start, own.stop - outer.start) for own, outer in pairs)


def overlap(one: Box, other: Box) -> Box | None:
    pairs = zip(one, other, strict=True)
    common = tuple(slice(max(a.start, b.start), min(a.stop, b.stop)) for a, b in pairs)
    return common if all(each.start < each.stop for each in common) else None


def part_of(array: Operand, box: Box) -> Operand:
    region = Region.of(box, array.shape)
    return replace(array, shape=region.shape, span=region.within(array.span))


class SlabReader:
    """Gives boxes of a tensor's `stored_shape`, each of them a run in C order, on the host.

    The checksum is carried from one to the next, and checked if all have been read, in order.
    """

    def __init__(self, transfer: Transfer, cursor: Cursor, stored: StoredTensor) -> None:
        self._cursor = cursor
        self._stored = stored
        self._blob = BlobReader(cursor, stored, transfer.pool)
        self._done = 0

    async def read(self, transfer: Transfer, box: Box) -> HostArray:
        stored, (dtype, shape, nbytes, fortran) = self._stored, self._stored.layout
        if isinstance(stored.blob.codec, LibraryCodec) or not stored.dense:
            region = Region.of(box[::-1] if fortran else box, shape)
            array = await _read(transfer, self._cursor, stored, region)
            self._done += array.nbytes
            if self._done == nbytes > array.nbytes and stored.blob.checksum is not None:
                as_view = stored._replace(strides=())
                await BlobReader(self._cursor, as_view, transfer.pool).verify()
            return array.T if fortran else array
        strides = c_strides(stored.layout.stored_shape, dtype.itemsize)
        offset = sum(each.start * stride for each, stride in zip(box, strides, strict=True))
        if offset < self._done:  # a compressed blob can only begin again
            self._blob = BlobReader(self._cursor, stored, transfer.pool)
        blob, self._done = self._blob, nbytes + 1  # which stays if this is interrupted
        part = StoredTensor.at(stored.name, box_layout(dtype, box), blob.start + offset)
        try:
            array = await _read(transfer, blob.cursor, part, None)
        except TruncatedError:  # its figures are those of the box
            raise cut_short(self._cursor.source.label, [stored], self._cursor.position) from None
        if blob.digest is not None:
            await transfer.proactor.offload(blob.digest, offset, byte_view(array))
        if offset + array.nbytes == nbytes:
            await blob.verify()
        self._done = offset + array.nbytes
        return array


async def _read(
    transfer: Transfer, cursor: Cursor, stored: StoredTensor, region: Region | None
) -> HostArray:
    regions = {} if region is None else {stored.name: region}
    array: HostArray = (await read_tensors(transfer, cursor, [stored], ON_HOST, {}, regions))[0]
    await transfer.drain()
    return array
