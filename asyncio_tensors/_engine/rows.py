"""Reads a tensor's rows by their numbers, which may come in any order and may repeat."""

from collections.abc import Iterator
from typing import TypeAlias

import numpy as np
import numpy.typing as npt

from .._core import HostArray, LibraryCodec, SourceChangedError, StoredTensor, byte_view
from .._io import RangeSource
from .._native import Extent, Gather, RowColumn, RowFile, RowFiles, RowOrder, RowSegment, RowTarget
from .._runtime import Proactor, cancel_and_wait, finished, pace, wait_detached
from .codecs import BlobReader
from .transfer import Transfer

Numbers: TypeAlias = npt.NDArray[np.int64]

_ROWS_PER_READ = 2048
_LEAST_MAPPED_ROWS = 2048
"""Fewer do not pay for a mapping that is used once."""
_IN_PLACE_BYTES = 2 << 20
_RUN_BYTES = 16 << 20
_GAP_BYTES = 32 << 10


def put_rows(target: HostArray, places: Numbers, source: HostArray, rows: Numbers) -> None:
    target[places] = source[rows]


def _files_of(label: str, extent: Extent) -> RowFiles:
    return RowFiles(
        [RowFile(extent.place, extent.start + extent.nbytes, start=extent.start)],
        lambda _, how: SourceChangedError(
            f"{label}: the file was modified while it was being read: {how}"
        ),
    )


async def _gather(
    proactor: Proactor, source: RangeSource, extent: Extent, numbers: Numbers, rows: HostArray
) -> None:
    files, width = _files_of(source.label, extent), rows.nbytes // len(rows)
    mappings = source.mappings if isinstance(extent.place, int) else None
    files = files if mappings is None else mappings.setdefault(extent, files)
    cold = source.cold and files.cold  # a fault would read much more than its row
    column = RowColumn(width, [RowSegment(0, extent.nbytes // width, 0, extent.start, width)])
    mmap = not cold and (mappings is not None or len(rows) >= _LEAST_MAPPED_ROWS)

    def job(part: slice) -> Gather[None]:
        ids, targets = np.ascontiguousarray(numbers[part]), [RowTarget(column, [rows[part]])]
        order = RowOrder(len(ids), len(ids), [0], ids=ids)
        return Gather(files, order, targets, lambda: None, mmap=mmap, width=source.lanes)

    # This thread copies what takes less time than to be woken again, and the lanes the rest.
    own = min(len(rows), _ROWS_PER_READ, _IN_PLACE_BYTES // width)
    rest = proactor.submit(job(slice(own, None))) if own < len(rows) else finished(None)
    try:
        if own:
            await proactor.offload(job(slice(own)).run)
        await wait_detached(rest)
    finally:
        try:
            await cancel_and_wait([rest])
        finally:
            if mappings is None:
                await proactor.offload_shielded(files.close)
    await proactor.offload(source.verify)


async def gather_rows(
    transfer: Transfer, blob: BlobReader, nbytes: int, numbers: Numbers, rows: HostArray
) -> None:
    """Fill `rows` from a dense tensor of `nbytes` in C order, in one pass."""
    source = blob.cursor.source
    if isinstance(source, RangeSource) and source.located and blob.start + nbytes <= source.size:
        extent, *others = await transfer.proactor.offload(source.extents, blob.start, nbytes)
        if not others and (isinstance(extent.place, int) or extent.place.flat):
            await _gather(transfer.proactor, source, extent, numbers, rows)
            return
    view, width = byte_view(rows), rows.nbytes // len(rows)
    step = max(1, min(_ROWS_PER_READ, _RUN_BYTES // width))
    distinct, places, again = await transfer.proactor.offload(
        lambda: np.unique(numbers, return_index=True, return_inverse=True)
    )
    for first in range(0, len(distinct), step):
        offsets = (blob.start + distinct[first : first + step] * width).tolist()
        views = [view[at : at + width] for at in (places[first : first + step] * width).tolist()]
        await blob.cursor.read_ranges(list(zip(offsets, views, strict=True)))
        await pace()
    if len(distinct) < len(numbers):
        repeats = np.flatnonzero(places[again] != np.arange(len(numbers)))
        await transfer.proactor.offload(put_rows, rows, repeats, rows, places[again[repeats]])


def places_of_all(numbers: Numbers, count: int) -> Numbers | None:
    """A place in `numbers` for each of `count` rows, unless one is missing."""
    places = np.full(count, -1, np.int64)
    places[numbers] = np.arange(len(numbers))
    return None if places.min() < 0 else places


async def verify_rows(
    transfer: Transfer, blob: BlobReader, rows: HostArray, places: Numbers
) -> None:
    """Check the checksum of a tensor that has been gathered, and whose rows are at these places."""
    width = rows.nbytes // len(rows)
    step = max(1, _RUN_BYTES // width)

    def digest(first: int) -> None:
        assert blob.digest is not None
        run = rows[places[first], ...] if step == 1 else rows[places[first : first + step]]
        blob.digest(first * width, byte_view(run))

    for first in range(0, len(places), step) if blob.digest else ():
        await transfer.proactor.offload(digest, first)
        await pace()
    await blob.verify()


def nearby_rows(stored: StoredTensor, numbers: Numbers, *, seekable: bool) -> Iterator[Numbers]:
    """Places in `numbers`, in groups of nearby rows that one slice each should cover."""
    places, codec = np.argsort(numbers), stored.blob.codec
    if not seekable or not (codec is None or isinstance(codec, LibraryCodec)):
        yield places  # it can be read only once
        return
    width, ascending = stored.layout.nbytes // stored.layout.shape[0], numbers[places]
    gap = max(_GAP_BYTES // width, 1 if codec is None else codec.rows)
    apart = (np.diff(ascending) > gap) | (np.diff(ascending // max(1, _RUN_BYTES // width)) > 0)
    yield from np.split(places, np.flatnonzero(apart) + 1)
