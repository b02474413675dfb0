"""Rows that are compressed, chunked or in Fortran order: decoded in blocks, which are cached."""

from collections.abc import Sequence

import numpy as np

from .._core import Compressed, HostArray, LimitError, StoredTensor, byte_view, quote
from .._engine import ON_HOST, Cursor, SlabReader, Transfer, read_tensor
from .._reading import RecordStream
from .._runtime import pace
from .files import EpochFiles, Opened
from .picks import Pick
from .table import Coded, Column, Segment, Unit

_BLOCK_BYTES = 4 << 20
_SMALL_CHUNK_BYTES = 1 << 20
"""The most that is worth decoding for the sake of one row."""


def _as_bytes(values: HostArray) -> memoryview:
    return byte_view(np.ascontiguousarray(values))


def _tensor_rows(segment: Segment) -> tuple[range, int]:
    """Which rows of its tensor it has, and their size. Spans are rows of a tensor of offsets."""
    if segment.values is None:
        return range(segment.first, segment.first + segment.rows), segment.stride
    each = segment.stride // (size := segment.edge.itemsize)
    return range(segment.first * each, (segment.first + segment.rows) * each + 1), size


class Decoder:
    """Decodes and caches blocks of rows, for one gather at a time.

    Attributes:
        inflated: The units whose checksums were verified by decoding them to their end.
    """

    def __init__(
        self,
        columns: Sequence[Column],
        files: EpochFiles,
        budget: int,
        fronts: int,
        *,
        shuffled: bool,
    ) -> None:
        """Unless they are `shuffled`, the rows advance at so many `fronts` in each column."""
        self._files = files
        self._budget = budget
        self._shuffled = shuffled
        self._least_blocks = len(columns) * (1 if shuffled else fronts)
        self.inflated: set[Unit] = set()
        self._cache: dict[tuple[Segment, int], memoryview] = {}
        self._held = 0
        coded = [
            each
            for column in columns
            for each in column.segments
            if each.coded and each.coded.constant is None
        ]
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

    def _block_rows(self, coded: Coded, rows: range, size: int) -> int:
        """Blocks begin at multiples of this, in their tensor."""
        tensor, chunk_rows, _ = coded
        if self._shuffled:
            return rows.stop if self._fits else chunk_rows
        nbytes = self._budget // self._least_blocks
        if tensor.plain or not tensor.layout.fortran:  # else every block inflates the whole tensor
            nbytes = min(nbytes, _BLOCK_BYTES)
        unit = chunk_rows or 1
        return max(1, nbytes // (size * unit)) * unit

    async def read(self, transfer: Transfer, pick: Pick) -> None:
        segment, offload = pick.segment, transfer.proactor.offload
        assert segment.coded is not None
        if segment.coded.constant is not None:
            await offload(pick.take, segment.coded.constant, 0)
            return
        rows, size = _tensor_rows(segment)
        step, done = self._block_rows(segment.coded, rows, size), 0
        by_range = self._shuffled and not self._fits and pick.sizes.max() > step * size
        while done < pick.stop:
            wanted = pick.next_range(done)
            if by_range:  # a block would be one chunk, or even one value
                start, stop = wanted.start // size, wanted.stop // size
                block = await self._decode(transfer, segment, start, stop)
            else:
                edge = wanted.start // size // step * step
                start, stop = max(edge, rows.start), min(edge + step, rows.stop)
                # The next span begins with the offset at which the last one ends.
                again = pick.stop // size - bool(segment.values) < stop
                block = await self._block(transfer, segment, start, stop, size, again=again)
            await offload(pick.take, block, start * size)
            done = stop * size
            await pace()

    async def _block(
        self, transfer: Transfer, segment: Segment, start: int, stop: int, size: int, *, again: bool
    ) -> memoryview:
        """In order, it is kept only if some of it may be wanted `again`."""
        block = self._cache.pop((segment, start), None)
        if block is None:
            self._make_room((stop - start) * size)
            block = await self._decode(transfer, segment, start, stop)
        else:
            self._held -= block.nbytes
        if self._shuffled or again:
            self._cache[segment, start] = block
            self._held += block.nbytes
        return block

    def _make_room(self, nbytes: int) -> None:
        """A block for each column is kept in any case, so that none is decoded for each batch."""
        while len(self._cache) >= self._least_blocks and self._held + nbytes > self._budget:
            self._held -= self._cache.pop(next(iter(self._cache))).nbytes

    async def _decode(
        self, transfer: Transfer, segment: Segment, start: int, stop: int
    ) -> memoryview:
        assert segment.coded is not None
        tensor, chunk_rows, _ = segment.coded
        async with self._files.open(segment.file) as opened:
            cursor = Cursor(opened.source, transfer.pool)
            if isinstance(tensor.blob.codec, Compressed) and not tensor.layout.fortran:
                # It goes on from the last block of this tensor, if that is possible.
                slabs = opened.slabs.pop(tensor.name, None) or SlabReader(transfer, cursor, tensor)
                rest = (slice(0, size) for size in tensor.layout.shape[1:])
                values = await slabs.read(transfer, (slice(start, stop), *rest))
                if stop < tensor.layout.shape[0]:
                    opened.slabs[tensor.name] = slabs
            else:
                if chunk_rows:
                    tensor = (await _tensors(transfer, opened))[tensor.name]
                values = await read_tensor(
                    transfer, cursor, tensor, ON_HOST, None, slice(start, stop)
                )
        streamed = tensor.dense and not tensor.layout.fortran
        if segment.unit and stop == tensor.layout.shape[0] and (streamed or not start):
            self.inflated.add(segment.unit)
        if values.flags.c_contiguous:
            return _as_bytes(values)
        return await transfer.proactor.offload(_as_bytes, values)

    def forget(self) -> None:
        self._cache.clear()


async def _tensors(transfer: Transfer, opened: Opened) -> dict[str, StoredTensor]:
    async with opened.mutex:
        if not opened.tensors:
            records = RecordStream(transfer, opened.source)
            opened.cleanup.push_async_callback(records.aclose)
            opened.tensors = {each.name: each for each in (await records.read_index()).tensors}
    return opened.tensors
