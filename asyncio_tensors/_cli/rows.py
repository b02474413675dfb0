"""A `ShardWriter`'s folder as one source, in which each column is a tensor.

Committed rows never change and shards are never removed, so the folder may be in use.
"""

import io
import os

from .._core.buffers import Ranges
from .._core.dtypes import DType
from .._core.errors import FormatError
from .._core.regions import Region
from .._core.text import quote_path
from .._formats import SAFETENSORS
from .._formats.base import Extent, Header, Layout
from .._formats.row_shards import columns
from .._runtime.proactor import Proactor
from .._runtime.tasks import join
from .._streams.base import Source
from .._streams.file_store import FileStore
from .._transfer.context import Transfer
from .._transfer.cursor import Cursor
from .._transfer.records import Records
from .._transfer.region_source import RegionSource
from .._transfer.sharded import JoinedSource
from ..ingest._shard_folder import MARKER, check_marker, read_shard, shard_names


class _Shard(Source):
    """It is open only during a read, since there may be thousands. Making one blocks."""

    local = True
    size: int

    def __init__(self, path: str, proactor: Proactor) -> None:
        self.label, self.proactor = quote_path(path), proactor
        self._path = path
        with io.FileIO(path) as file:
            self.row, committed, _ = read_shard(file, self.label)
        self._first, self.size = committed.start, committed.stop
        self.count = (self.size - self._first) // max(1, self.row.itemsize)

    def _read(self, ranges: Ranges) -> None:
        with io.FileIO(self._path) as file:
            FileStore(file, self.label).read(ranges)

    async def read_ranges(self, ranges: Ranges, lane: int) -> None:
        await join(self.proactor.workers.submit(self._read, ranges))

    def column(self, transfer: Transfer, start: int, nbytes: int) -> Source:
        """These bytes of each row."""
        shape = (self.count, self.row.itemsize)
        region = Region.of((slice(None), slice(start, start + nbytes)), shape)
        span = region.in_file(shape, 1, fortran=False).merged()
        span = span.at(self._first, span.shape, span.strides)
        return RegionSource(Cursor(self, transfer.pool), span)


def holds_rows(given: object) -> bool:
    return isinstance(given, str) and os.path.isfile(os.path.join(given, MARKER))


def _shards(folder: str, proactor: Proactor) -> tuple[DType, list[_Shard]]:
    check_marker(folder)
    shards = [_Shard(os.path.join(folder, name), proactor) for name in shard_names(folder)]
    if not shards:
        raise ValueError(f"{quote_path(folder)} has no rows yet")
    for shard in shards:
        if shard.row != shards[0].row:
            raise FormatError(f"{shard.label} has other columns than {shards[0].label}")
    return shards[0].row, shards


async def open_rows(transfer: Transfer, folder: str) -> Records:
    row, shards = await join(transfer.proactor.waiters.submit(_shards, folder, transfer.proactor))
    count, header = sum(shard.count for shard in shards), Header([], [], 0)
    parts: list[Source] = []
    start = 0
    for name, spec in columns(row).items():
        layout = Layout(spec.dtype, (count, *spec.shape), count * spec.nbytes)
        header.extents.append(Extent(name, layout, header.end))
        header.end += layout.nbytes
        if spec.nbytes:
            parts += [each.column(transfer, start, spec.nbytes) for each in shards if each.count]
        start += spec.nbytes
    header.stored = header.extents
    source = JoinedSource(shards[0], parts)
    source.label = quote_path(folder)
    records = Records(transfer, source, None, frugal=False)
    records.format, records.header = SAFETENSORS, header  # which is how the columns lie
    return records
