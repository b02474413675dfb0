"""What one file holds, as columns."""

import io
import os
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from ..._core.errors import EndOfTensors, FormatError, TruncatedError
from ..._core.regions import Region
from ..._core.spec import TensorSpec
from ..._core.text import quote
from ..._formats import NPY, by_content, row_shards
from ..._formats.base import SNIFF_BYTES, Decoded, Extent, Format
from ..._runtime.pacing import Pacer
from ..._runtime.tasks import join
from ..._streams import remote
from ..._streams.base import Source
from ..._streams.file_store import FileStore
from ..._streams.opener import on_worker
from ..._streams.resolve import resolve_source
from ..._streams.sources import StoreSource
from ..._transfer.context import Transfer
from ..._transfer.cursor import Cursor
from ..._transfer.headers import blame, parse_header
from ..._transfer.records import Records
from ..._transfer.rows.files import open_store, stamp
from ..._transfer.rows.table import Coded, File, Segment
from ..._transfer.runs import Alike, numbered
from ..._transfer.sharded import JoinedSource, read_index
from ..._transfer.tensors import check_extent
from .listing import is_url

NAMELESS = "arr_0"


@dataclass
class Shard:
    """One file, or one checkpoint, of a dataset.

    Attributes:
        columns: Each one's row, and its segments.
        refusals: Why other tensors cannot be columns.
        stacked: Its rows are npy records.
        record: Its only npy record, as one row.
    """

    label: str
    columns: dict[str, tuple[TensorSpec, list[Segment]]] = field(default_factory=dict)
    refusals: dict[str, Exception] = field(default_factory=dict)
    stacked: bool = False
    record: tuple[TensorSpec, list[Segment]] | None = None


def _plain_source(path: str) -> Source:
    return StoreSource(open_store(path), owned=True)


@asynccontextmanager
async def opened(
    transfer: Transfer, where: str, access: remote.Access, *, plain: bool = False
) -> AsyncIterator[Source]:
    """A `plain` file may change while it is open, and is never a checkpoint's index."""
    source: Source
    if not plain:
        source = await resolve_source(where, access).open(transfer.proactor)
    elif is_url(where):
        source = await remote.open_url(where, access, transfer.proactor)
    else:
        source = await on_worker(partial(_plain_source, where)).open(transfer.proactor)
    try:
        if source.size is None:
            raise io.UnsupportedOperation(f"{source.label} cannot seek, which a dataset needs")
        yield source
    finally:
        await source.aclose()


async def identify(
    transfer: Transfer, where: str, source: Source, settled: range | None = None
) -> File:
    """Note the file's version, and count it as scanned."""
    transfer.meter.add(source.size or 0)
    if isinstance(source, remote.RemoteSource):
        return File(where, source.version)
    assert isinstance(source, StoreSource)
    assert isinstance(source.store, FileStore)
    return File(where, await join(source.proactor.workers.submit(stamp, source.store, settled)))


def _segment(file: File, extent: Extent) -> Segment:
    """A tensor whose first axis runs over rows."""
    layout, coded = extent.layout, None
    if isinstance(extent.coding, Decoded):
        coded = Coded(replace(extent, coding=None), extent.coding.rows)
    elif not extent.raw or (layout.fortran and sum(size > 1 for size in layout.shape) > 1):
        coded = Coded(extent)
    rows = layout.shape[0]
    return Segment(file, extent.offset, layout.nbytes // max(1, rows), rows, coded=coded)


def _add(shard: Shard, records: Records, file: File, extent: Extent) -> None:
    layout = extent.layout
    try:
        row = Region.of(slice(1), layout.shape) if layout.shape and not extent.refusal else None
        check_extent(records.source, records.transfer.limits, extent, None, row)
        if not layout.shape:
            raise FormatError(
                f"{shard.label}: tensor {quote(extent.name)} is a scalar, and has no rows; "
                "choose columns with {name: source, ...}"
            )
    except FormatError as error:
        shard.refusals[extent.name] = error
    else:
        spec = TensorSpec(extent.name, layout.dtype, layout.shape[1:])
        shard.columns[extent.name] = spec, [_segment(file, extent)]


def _as_rows(file: File, runs: list[Alike]) -> tuple[TensorSpec, list[Segment]]:
    segments = []
    for extent, count, stride in runs:
        layout = extent.layout._replace(shape=(1, *extent.layout.shape))
        one = _segment(file, replace(extent, layout=layout))
        if one.coded is None:
            segments.append(replace(one, stride=stride if count > 1 else one.stride, rows=count))
        else:
            offsets = range(extent.offset, extent.offset + count * stride, stride)
            segments += [_segment(file, Extent(NAMELESS, layout, at)) for at in offsets]
    return TensorSpec(NAMELESS, *runs[0].first.layout[:2]), segments


async def _describe_records(shard: Shard, records: Records, file: File) -> None:
    """Records of one dtype and shape are rows. Otherwise each record is a column."""
    runs: list[Alike] = []
    while run := await records.skip_run():
        if runs and (runs[-1].first.layout, runs[-1].stride) == (run.first.layout, run.stride):
            runs[-1] = runs[-1]._replace(number=runs[-1].number + run.number)
        else:
            runs.append(run)
            records.check_count(len(runs))
    total, first = sum(run.number for run in runs), runs[0].first
    if total == 1:
        shard.record = _as_rows(file, runs)
    elif all(run.first.layout[:2] == first.layout[:2] for run in runs):
        records.check(first)
        shard.columns[NAMELESS], shard.stacked = _as_rows(file, runs), True
        return
    records.check_count(total)
    pacer = Pacer()
    for extent in numbered(runs):
        _add(shard, records, file, extent)
        await pacer.step()


def _current_size(source: Source) -> int:
    store: Any = getattr(source, "store", None)
    return (source.size or 0) if store is None else os.fstat(store.file.fileno()).st_size


async def _describe_growing(transfer: Transfer, where: str, source: Source) -> Shard | None:
    """None if only its name is that of a `ShardWriter`'s file."""
    cursor = Cursor(source, transfer.pool, horizon=4096)
    head = bytes((await cursor.need(SNIFF_BYTES))[:SNIFF_BYTES])
    if not head:
        raise EndOfTensors(f"{source.label}: there is no data")
    with blame(source):
        if by_content(head, None) is not NPY:
            return None
    header = await parse_header(transfer, cursor, NPY)
    [extent] = header.extents
    dtype, shape = extent.layout[:2]
    if dtype.names is None or dtype.fields is None or len(shape) != 1:
        return None
    # Rows are written before the header counts them, so the size must be taken second.
    size = await join(transfer.proactor.workers.submit(_current_size, source))
    if size < header.end:
        raise TruncatedError(f"{source.label}: expected {header.end:,} bytes, found {size:,}")
    file = await identify(transfer, where, source, range(extent.offset, header.end))
    shard = Shard(source.label)
    for name, spec in row_shards.columns(dtype).items():
        at = extent.offset + dtype.fields[name][1]
        shard.columns[name] = spec, [Segment(file, at, dtype.itemsize, shape[0])]
    return shard


async def describe(
    transfer: Transfer, where: str, access: remote.Access, format: Format | None
) -> Shard:
    name = remote.file_name(where) if is_url(where) else where
    if name.endswith(row_shards.SUFFIX) and format in (None, NPY):
        async with opened(transfer, where, access, plain=True) as source:
            if shard := await _describe_growing(transfer, where, source):
                return shard
    async with opened(transfer, where, access) as source:
        file, shard = await identify(transfer, where, source), Shard(source.label)
        records, pacer = Records(transfer, source, format, frugal=False), Pacer()
        try:
            await records.begin()
            assert records.format is not None
            if records.format.repeats:
                await _describe_records(shard, records, file)
                return shard
            if not isinstance(records.source, JoinedSource):
                for extent in await records.index():
                    _add(shard, records, file, extent)
                    await pacer.step()
                return shard
            holders = await read_index(transfer, Cursor(source, transfer.pool))
        finally:
            await records.aclose()
    # A checkpoint's files hold different columns of the same rows.
    parts: dict[str, Shard] = {}
    for column, holder in holders.items():
        if holder not in parts:
            beside = os.path.join(os.path.dirname(where), holder)
            beside = remote.sibling(where, holder) if is_url(where) else beside
            parts[holder] = await describe(transfer, beside, access, format)
        if column in parts[holder].refusals:
            shard.refusals[column] = parts[holder].refusals[column]
        else:
            shard.columns[column] = parts[holder].columns[column]
    return shard
