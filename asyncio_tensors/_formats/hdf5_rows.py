"""An HDF5 dataset of strings, or of rows of varying length, as a tensor of values and offsets.

Its own bytes are references to global heaps. They are read once to count the values, and again,
a block at a time, with the values.

The references may be compressed with gzip or LZF. A dataset may have 64 rows for each byte of its
file, and 16 million more.
"""

import math
import zlib
from collections.abc import Callable
from itertools import pairwise, product
from typing import Any, Protocol, TypeVar

import numpy as np

from .._core import DType, FormatError, HostArray, Shape, offsets_of, view_of, yield_gil
from .base import Steps
from .hdf5_structures import Structures

T = TypeVar("T")

_BLOCK_ROWS, _BLOCK_CHUNKS = 16 << 10, 64
_ROWS_PER_BYTE, _FREE_ROWS, _FREE_CHUNKS = 64, 1 << 24, 1 << 14
"""Rows that were never written take no room, so these bound the work that a small file can ask."""
_DEFLATE, _SHUFFLE, _LZF = 1, 2, 32000
_COMPACT, _CONTIGUOUS, _CHUNKED = range(3)


class Step(Protocol):
    """Makes a call, and makes it again until the bytes that it reads have been fetched."""

    def __call__(self, call: Callable[..., T], *args: object) -> Steps[T]: ...


def address_of(h5py: Any, handle: Any) -> int:
    """That of an object's header, which also tells it from all others."""
    low, high = h5py.h5g.get_objinfo(handle.id).objno
    return int(low | high << 32)


def filters_of(settings: Any) -> list[Any]:
    """Each one's code, flags, values and name."""
    return [settings.get_filter(place) for place in range(settings.get_nfilters())]


def varying_dtype(h5py: Any, kind: Any) -> DType | str | None:
    """For a type of varying length, "text", or the dtype of its values if they are plain."""
    if kind.get_class() == h5py.h5t.STRING and kind.is_variable_str():
        return "text"
    if kind.get_class() != h5py.h5t.VLEN or kind.encode()[3] & 15:  # neither text nor a sequence
        return None
    dtype: DType = (inner := kind.get_super()).dtype
    plain = not dtype.hasobject and inner == h5py.h5t.py_create(dtype, logical=True)
    return dtype if plain and dtype.itemsize else None


def _unlzf(data: bytes, most: int) -> bytes:
    plain, at = bytearray(), 0
    while at < len(data) and len(plain) <= most:
        count, low = divmod(data[at], 32)
        if not count:
            plain += data[at + 1 : at + 2 + low]
            at += 2 + low
            continue
        if count == 7:
            count, at = count + data[at + 1], at + 1
        back, at = (low << 8) + data[at + 1] + 1, at + 2
        plain += (plain[-back:][: count + 2] * ((count + 2) // back + 1))[: count + 2]
        yield_gil()
    return bytes(plain)


def unfiltered(data: bytes, filters: list[Any], mask: int, nbytes: int) -> bytes:
    """The `nbytes` of a chunk. `mask` has a bit for each filter that was not applied."""
    for place, (code, _, values, _) in reversed(list(enumerate(filters))):
        if mask >> place & 1:
            continue
        if code == _DEFLATE:
            inflater = zlib.decompressobj()
            data = inflater.decompress(data, nbytes + 1)
            data = data if inflater.eof else b""
        elif code == _LZF:
            data = _unlzf(data, nbytes)
        elif code == _SHUFFLE:
            data = np.frombuffer(data, np.uint8).reshape(values[0], -1).T.tobytes()
        else:
            raise FormatError(f"the HDF5 filter {code} is not read for values of varying length")
    if len(data) != nbytes:
        raise FormatError(f"expected a chunk of {nbytes:,} bytes, found {len(data):,}")
    return data


def by_heap(references: HostArray) -> list[tuple[int, HostArray]]:
    """Each heap's address, and the places of the references to it that are not empty."""
    rows = np.flatnonzero(references["count"])
    rows = rows[np.argsort(references["heap"][rows], kind="stable")]
    heaps = references["heap"][rows]
    cuts = [0, *(np.flatnonzero(heaps[1:] != heaps[:-1]) + 1).tolist(), len(rows)]
    return [(int(heaps[low]), rows[low:high]) for low, high in pairwise(cuts) if low < high]


class Rows:
    """Reads such a dataset, of a `varying_dtype`. `reopen` gives h5py's handle to it.

    Attributes:
        count: How many rows or strings it has.
        total: How many values, once they have been counted.
    """

    def __init__(
        self,
        h5py: Any,
        structures: Structures,
        step: Step,
        reopen: Callable[[], Any],
        dtype: DType | str,
    ) -> None:
        dataset, reference = reopen(), structures.reference
        self.text, self.total = isinstance(dtype, str), 0
        self.dtype: DType = np.dtype("u1" if self.text else dtype)
        self.shape: Shape = dataset.shape
        self.count = math.prod(self.shape)
        self._structures, self._step, self._reopen = structures, step, reopen
        self._starts = [0]  # the first value of each block
        self._latest: tuple[int, HostArray] | None = None
        address = address_of(h5py, dataset)
        self._fill = np.frombuffer(structures.fill_value(address) or bytes(16), reference, 1)
        for heap, _ in by_heap(self._fill):  # the library reads it with the settings
            structures.places(heap, self._fill, self.dtype.itemsize)
        settings = dataset.id.get_create_plist()
        if (layout := settings.get_layout()) > _CHUNKED or settings.get_external_count():
            raise FormatError("it is of varying length, and is virtual or kept in other files")
        self._filters = filters_of(settings)
        chunked = layout == _CHUNKED and self.count and dataset.id.get_storage_size()
        self._chunks: Shape = settings.get_chunk() if chunked else ()
        self._offset = dataset.id.get_offset() if layout == _CONTIGUOUS else None
        if self._offset is not None and not dataset.id.get_storage_size():
            self._offset = None
        self._compact = structures.compact_values(address) if layout == _COMPACT else None
        self._block_rows = _BLOCK_ROWS
        grid = [-(-size // chunk) for size, chunk in zip(self.shape, self._chunks, strict=False)]
        if self._chunks:
            slab = self._chunks[0] * math.prod(self.shape[1:])
            self._block_rows = slab * max(1, min(_BLOCK_CHUNKS, _BLOCK_ROWS // slab))
        most = _FREE_ROWS + _ROWS_PER_BYTE * structures.size
        if self.count > most or math.prod(grid) > _FREE_CHUNKS + structures.size // 16:
            raise FormatError(f"its shape is {self.shape}, far more than the file can hold")

    def _chunk(self, dataset: Any, corner: Shape) -> HostArray | None:
        try:
            mask, data = dataset.id.read_direct_chunk(corner)
        except (OSError, RuntimeError) as error:
            if "allocated" in str(error):  # to ask beforehand would walk all chunks, each time
                return None
            raise
        reference = self._structures.reference
        data = unfiltered(data, self._filters, mask, math.prod(self._chunks) * reference.itemsize)
        return np.frombuffer(data, reference).reshape(self._chunks)

    def _references(self, first: int, count: int) -> Steps[HostArray]:
        structures, reference = self._structures, self._structures.reference
        if self._compact is not None:
            return np.frombuffer(self._compact, reference, count, first * reference.itemsize)
        if self._offset is not None:
            address = self._offset - structures.base + first * reference.itemsize
            data = yield from self._step(structures.read, address, count * reference.itemsize)
            return np.frombuffer(data, reference)
        references = np.repeat(self._fill, count)
        if self._chunks:
            dataset = yield from self._step(self._reopen)
            slab = references.reshape(-1, *self.shape[1:])
            top = first // math.prod(self.shape[1:])
            axes = zip(slab.shape, self._chunks, strict=True)
            for corner in product(*(range(0, size, step) for size, step in axes)):
                chunk = yield from self._step(self._chunk, dataset, (top + corner[0], *corner[1:]))
                if chunk is not None:
                    part = slab[tuple(map(slice, corner, np.add(corner, self._chunks)))]
                    part[...] = chunk[tuple(map(slice, part.shape))]
        return references

    def _block(self, number: int) -> Steps[tuple[HostArray, HostArray]]:
        """Its references, and their offsets among all values."""
        if (latest := self._latest) is None or latest[0] != number:
            first = number * self._block_rows
            count = min(self._block_rows, self.count - first)
            latest = self._latest = number, (yield from self._references(first, count))
        return latest[1], self._starts[number] + offsets_of(latest[1]["count"])

    def count_values(self) -> Steps[None]:
        for number in range(-(-self.count // self._block_rows)):
            references, edges = yield from self._block(number)
            if int(references["count"].max()) * self.dtype.itemsize > self._structures.size:
                raise FormatError("one of its rows is longer than the file")
            self._starts.append(int(edges[-1]))
            yield from self._step(bool)  # a chance to cancel
        self.total, self._latest = self._starts[-1], None

    def _checked_block(self, number: int) -> Steps[tuple[HostArray, HostArray]]:
        references, edges = yield from self._block(number)
        if edges[-1] != self._starts[number + 1]:
            raise FormatError("its rows have changed since the file was opened")
        return references, edges

    def offsets(self, start: int, stop: int) -> Steps[HostArray]:
        result, size = np.full(stop - start, self.total, np.int64), self._block_rows
        for number in range(start // size, -(-min(stop, self.count) // size)):
            _, edges = yield from self._checked_block(number)
            low, high = max(start, number * size), min(stop, number * size + len(edges))
            result[low - start : high - start] = edges[low - number * size : high - number * size]
        return result

    def values(self, start: int, stop: int) -> Steps[HostArray]:
        structures, itemsize = self._structures, self.dtype.itemsize
        out = view_of(result := np.empty((stop - start) * itemsize, np.uint8))
        first, last = np.searchsorted(self._starts, [start, stop - 1], "right").tolist()
        for number in range(first - 1, last):
            references, edges = yield from self._checked_block(number)
            low, high = np.searchsorted(edges, [start, stop - 1], "right").tolist()
            references, edges = references[(low := max(0, low - 1)) : high], edges[low : high + 1]
            wanted = edges.clip(start, stop)
            for heap, rows in by_heap(references):
                found = yield from self._step(structures.places, heap, references[rows], itemsize)
                found = found + (wanted[rows] - edges[rows]) * itemsize
                sizes, origin = (wanted[rows + 1] - wanted[rows]) * itemsize, int(found.min())
                nbytes = int((found + sizes).max()) - origin
                data = view_of((yield from self._step(structures.read, origin, nbytes)))
                moves = np.stack([(wanted[rows] - start) * itemsize, found - origin, sizes], 1)
                for to, at, size in moves.tolist():
                    out[to : to + size] = data[at : at + size]
        return np.ndarray(stop - start, self.dtype, result)
