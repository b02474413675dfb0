"""Rows that are compressed, chunked or in Fortran order: decoded in blocks, which are cached."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise

import numpy as np

from .._core import (
    Compressed,
    HostArray,
    LimitError,
    Ranges,
    StoredTensor,
    copy_bytes,
    quote,
    view_of,
    yield_gil,
)
from .._engine import ON_HOST, Cursor, SlabReader, Transfer, read_tensor
from .._files import RecordStream
from .._io import Source
from .._runtime import pace
from .files import Opened, OpenFiles
from .picks import Pick, RowBuffer, Rows
from .table import Column, Segment, Unit

_BLOCK_BYTES = 4 << 20
_SMALL_CHUNK_BYTES = 1 << 20
"""The most that is worth decoding for the sake of one row."""


def _as_rows(values: HostArray) -> Rows:
    return np.ascontiguousarray(values).reshape(-1).view(np.uint8).reshape(len(values), -1)


def _offsets_of(spans: Segment) -> Segment:
    """The offsets of rows of varying length, one to a row."""
    each = spans.stride // spans.edge.itemsize
    return replace(
        spans, first=spans.first * each, rows=spans.rows * each + 1, stride=spans.edge.itemsize
    )


def _pick_of_offsets(pick: Pick, offsets: Segment) -> Pick:
    count = pick.target.width // offsets.stride
    rows = (pick.rows[:, None] * (count - 1) + np.arange(count)).reshape(-1)
    places = (pick.places[:, None] * count + np.arange(count)).reshape(-1)
    order = np.argsort(rows, kind="stable")
    target = RowBuffer([block.reshape(-1, offsets.stride) for block in pick.target.blocks])
    return Pick(offsets, rows[order], places[order], target)


def _copy_out(block: Rows, pieces: Ranges) -> None:
    data = view_of(block.reshape(-1))
    for offset, view in pieces:
        copy_bytes(view, data[offset : offset + len(view)])
        yield_gil()


class Decoder:
    """Decodes and caches blocks of rows, for one gather at a time.

    Attributes:
        inflated: The units whose checksums were verified by decoding them to their end.
    """

    def __init__(
        self, columns: Sequence[Column], files: OpenFiles, budget: int, *, shuffled: bool
    ) -> None:
        self._files = files
        self._budget = budget
        self._shuffled = shuffled
        self._least_blocks = sum(1 if column.value is None else 2 for column in columns)
        self.inflated: set[Unit] = set()
        self._cache: dict[tuple[Segment, int], Rows] = {}
        self._held = 0
        coded = [
            each
            for column in columns
            for each in column.parts()
            if each.coded and each.coded.constant is None
        ]
        self._offsets = {each: _offsets_of(each) for each in coded if each.values}
        self.needed = bool(coded)
        nbytes = sum(each.rows * each.stride for each in coded)
        self._fits = nbytes <= budget
        if shuffled and not self._fits:
            for segment in coded:
                self._check_shuffle(segment, nbytes)

    def _check_shuffle(self, segment: Segment, nbytes: int) -> None:
        assert segment.coded is not None
        tensor, chunk_rows, _ = segment.coded
        if chunk_rows == 1 or 0 < chunk_rows * segment.stride <= _SMALL_CHUNK_BYTES:
            return
        how = "in Fortran order" if tensor.layout.fortran else "strided or byte-swapped"
        how = how if tensor.plain else "compressed"
        raise LimitError(
            f"{segment.file.label}: tensor {quote(tensor.name)} is "
            f"{f'in chunks of {chunk_rows:,} rows' if chunk_rows else how}, so one row cannot be "
            f"read without many others, and such tensors have {nbytes:,} bytes here, past the "
            f"limit cache_bytes={self._budget:,}; to shuffle them, pass cache_bytes={nbytes}, or "
            "save them uncompressed and in C order"
        )

    def _block_rows(self, segment: Segment) -> int:
        """Blocks begin at multiples of this, in their tensor."""
        assert segment.coded is not None
        tensor, chunk_rows, _ = segment.coded
        if self._shuffled:
            return segment.first + segment.rows if self._fits else chunk_rows
        nbytes = self._budget // self._least_blocks
        if tensor.plain or not tensor.layout.fortran:  # else every block inflates the whole tensor
            nbytes = min(nbytes, _BLOCK_BYTES)
        unit = chunk_rows or 1
        return max(1, nbytes // (segment.stride * unit)) * unit

    async def read(self, transfer: Transfer, pick: Pick) -> None:
        assert pick.segment.coded is not None
        if (constant := pick.segment.coded.constant) is not None:
            row = np.frombuffer(constant, np.uint8)[None]
            await transfer.proactor.offload(pick.target.put, pick.places, row, pick.rows * 0)
            return
        if offsets := self._offsets.get(pick.segment):
            pick = await transfer.proactor.offload(_pick_of_offsets, pick, offsets)
        numbers = pick.rows // self._block_rows(pick.segment)
        cuts = [0, *(np.flatnonzero(np.diff(numbers)) + 1).tolist(), len(numbers)]
        for low, high in pairwise(cuts):
            last = int(pick.rows[high - 1])
            again = bool(offsets) and high == len(numbers)  # the next row begins where this ends
            start, block = await self._block(transfer, pick.segment, last, again=again)
            rows = pick.rows[low:high] - start
            await transfer.proactor.offload(pick.target.put, pick.places[low:high], block, rows)
            await pace()

    async def read_bytes(self, transfer: Transfer, segment: Segment, ranges: Ranges) -> None:
        """Ascending ranges of a tensor of values, each of whole rows."""
        size, width = self._block_rows(segment) * segment.stride, segment.stride
        if self._shuffled and not self._fits:  # a block would be one chunk, or even one value
            for offset, view in ranges:
                rows = await self._decode(
                    transfer, segment, offset // width, (offset + len(view)) // width
                )
                await transfer.proactor.offload(_copy_out, rows, [(0, view)])
            return
        by_block: dict[int, list[tuple[int, memoryview]]] = {}
        for offset, view in ranges:
            for edge in range(offset - offset % size, offset + len(view), size):
                part = view[max(0, edge - offset) : edge + size - offset]
                by_block.setdefault(edge, []).append((max(0, offset - edge), part))
            await pace()
        for edge, pieces in by_block.items():
            last = (edge + pieces[-1][0] + len(pieces[-1][1])) // width - 1
            _, block = await self._block(transfer, segment, last, again=False)
            await transfer.proactor.offload(_copy_out, block, pieces)

    async def _block(
        self, transfer: Transfer, segment: Segment, last: int, *, again: bool
    ) -> tuple[int, Rows]:
        """The block with the `last` row that is wanted of it, and the number of its first row.

        In order, it is dropped once its end has been used, unless that may be wanted `again`.
        """
        step = self._block_rows(segment)
        edge = last - last % step
        start, stop = max(edge, segment.first), min(edge + step, segment.first + segment.rows)
        block = self._cache.pop((segment, start), None)
        if block is None:
            self._make_room((stop - start) * segment.stride)
            block = await self._decode(transfer, segment, start, stop)
        else:
            self._held -= block.nbytes
        if self._shuffled or last < stop - 1 or again:
            self._cache[segment, start] = block
            self._held += block.nbytes
        return start, block

    def _make_room(self, nbytes: int) -> None:
        """A block for each column is kept in any case, so that none is decoded for each batch."""
        while len(self._cache) >= self._least_blocks and self._held + nbytes > self._budget:
            self._held -= self._cache.pop(next(iter(self._cache))).nbytes

    async def _decode(self, transfer: Transfer, segment: Segment, start: int, stop: int) -> Rows:
        assert segment.coded is not None
        tensor, chunk_rows, _ = segment.coded
        async with self._files.use(segment.file) as (source, opened):
            cursor = Cursor(source, transfer.pool)
            if isinstance(tensor.blob.codec, Compressed) and not tensor.layout.fortran:
                # It goes on from the last block of this tensor, if that is possible.
                slabs = opened.slabs.pop(tensor.name, None) or SlabReader(transfer, cursor, tensor)
                rest = (slice(0, size) for size in tensor.layout.shape[1:])
                values = await slabs.read(transfer, (slice(start, stop), *rest))
                if stop < tensor.layout.shape[0]:
                    opened.slabs[tensor.name] = slabs
            else:
                if chunk_rows:
                    tensor = (await _tensors(transfer, source, opened))[tensor.name]
                values = await read_tensor(
                    transfer, cursor, tensor, ON_HOST, None, slice(start, stop)
                )
        streamed = tensor.dense and not tensor.layout.fortran
        if segment.unit and stop == tensor.layout.shape[0] and (streamed or not start):
            self.inflated.add(segment.unit)
        if values.flags.c_contiguous:
            return _as_rows(values)
        return await transfer.proactor.offload(_as_rows, values)

    def forget(self) -> None:
        self._cache.clear()


async def _tensors(transfer: Transfer, source: Source, opened: Opened) -> dict[str, StoredTensor]:
    async with opened.mutex:
        if not opened.tensors:
            records = RecordStream(transfer, source)
            opened.cleanup.push_async_callback(records.aclose)
            opened.tensors = {each.name: each for each in (await records.read_index()).tensors}
    return opened.tensors
