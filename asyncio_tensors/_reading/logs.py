"""A log as one source, with each column's rows end to end; and the check of all its commits."""

from contextlib import suppress
from functools import partial

import numpy as np

from .._core import (
    Blob,
    DType,
    EndOfTensors,
    FormatError,
    HostArray,
    Index,
    Layout,
    Ranges,
    StoredTensor,
    TensorSpec,
    Variable,
    byte_view,
    index_of,
    is_text,
    is_variable_spec,
)
from .._engine import Cursor, Transfer
from .._formats import (
    MOST_HEADER_BYTES,
    NPY,
    ROWS,
    Format,
    by_content,
    parse_rows_header,
    value_spec,
)
from .._io import JoinedSource, RangeSource, Source
from .._log import LogFolder, ReadItems, Shard, View, open_view
from .._native import copy_bytes
from .headers import parse_header, sniff, with_source_name

_OFFSET: DType = np.dtype("<i8")


class _Items(RangeSource):
    """`count` items of one size, of which `read` gives a range."""

    def __init__(self, folder: LogFolder, count: int, size: int, read: ReadItems) -> None:
        super().__init__("", folder.proactor)
        self.local, self.size, self._each, self._read = folder.local, count * size, size, read

    async def read_ranges(self, ranges: Ranges, lane: int) -> None:
        for offset, view in ranges:
            first, skip = divmod(offset, self._each)
            items = await self._read(first, -(-(offset + len(view)) // self._each))
            await self.proactor.offload(copy_bytes, view, byte_view(items)[skip : skip + len(view)])


async def _repeats(data: bytes, start: int, stop: int) -> HostArray:
    return np.frombuffer(data * (stop - start), np.uint8)


async def _steps(base: int, step: int, start: int, stop: int) -> HostArray:
    return (base + step * np.arange(start + 1, stop + 1)).astype(_OFFSET)


async def _stops(shard: Shard, name: str, base: int, start: int, stop: int) -> HostArray:
    stops: HostArray = (await shard.field(name, start, stop)).view(_OFFSET)[:, 1] + base
    return stops


class RowsSource(JoinedSource):
    """The rows that a log has at `open`. A column of varying length is its values and offsets."""

    view: View

    def __init__(self, folder: LogFolder) -> None:
        super().__init__([], folder.label(), folder.proactor)
        self._folder, self.local = folder, folder.local

    async def aclose(self) -> None:
        await self._folder.aclose()

    async def open(self, *, whole: bool) -> Index:
        """Unless it must be `whole`, the shards that its view's faults concern are left out."""
        view = self.view = await open_view(self._folder, pin=True)
        if whole or not view.shards:
            view.require_whole("To read the other shards, pass skip_unreadable=True")
        if not view.shards:
            gone = f"left: retention has removed all {view.first_offset:,}"
            raise ValueError(f"{self.label} has no rows {gone if view.first_offset else 'yet'}")
        rows, metadata = sum(each.count for each in view.shards), {}
        columns: dict[str, tuple[Layout, list[_Items]]] = {}
        for name, spec in view.marker.columns.items():
            if not is_variable_spec(spec):
                columns[name] = Layout.of(spec.dtype, (rows, *spec.shape)), self._fixed(spec)
                continue
            how, each = Variable(f"{name}.offsets", is_text(spec.dtype)), value_spec(spec)
            count, values, offsets = await self._variable(spec)
            columns[name] = Layout.of(each.dtype, (count, *each.shape)), values
            columns[how.offsets] = Layout.of(_OFFSET, (rows + 1,)), offsets
            metadata[how.key(name)] = how.offsets
        super().__init__([p for _, own in columns.values() for p in own], self.label, self.proactor)
        tensors, start, blob = [], 0, Blob(0, self.size)
        for name, (layout, _) in columns.items():
            tensors.append(StoredTensor(name, layout, blob, start))
            start += layout.nbytes
        return index_of(ROWS.name, tensors, self.size, metadata=metadata)

    def _fixed(self, spec: TensorSpec) -> list[_Items]:
        parts, default = [], partial(_repeats, self.view.marker.defaults.get(spec.name, b""))
        for shard in self.view.shards:
            read = partial(shard.field, spec.name) if spec.name in shard.names else default
            parts.append(_Items(self._folder, shard.count, spec.nbytes, read))
        return parts

    async def _variable(self, spec: TensorSpec) -> tuple[int, list[_Items], list[_Items]]:
        """How many values it has, those, and its offsets."""
        items, name, size = partial(_Items, self._folder), spec.name, value_spec(spec).nbytes
        total, values, offsets = 0, [], [items(1, 8, partial(_steps, 0, 0))]
        for shard in self.view.shards:
            if name in shard.names:
                count = await shard.value_count(name)
                values.append(items(count, size, partial(shard.values, name)))
                offsets.append(items(shard.count, 8, partial(_stops, shard, name, total)))
            else:
                default = self.view.marker.defaults[name]
                count = shard.count * (length := len(default) // size)
                values.append(items(shard.count, len(default), partial(_repeats, default)))
                offsets.append(items(shard.count, 8, partial(_steps, total, length)))
            total += count
        return total, values, offsets

    async def audit(self) -> tuple[int, list[str]]:
        """How many rows have a checksum, and what is wrong with each shard that is damaged."""
        checked, faults = 0, []
        for shard in self.view.shards:
            try:
                await shard.verify(0, shard.count)
                checked += min(shard.count, shard.journal.rows)
            except FormatError as error:
                faults.append(str(error))
        return checked, faults


async def row_shard_header(
    transfer: Transfer, source: Source, expected: Format | None
) -> tuple[DType, int, int] | None:
    """A shard's row, where the rows start, and their number. None if only its name is a shard's."""
    cursor = Cursor(source, transfer.pool, horizon=MOST_HEADER_BYTES)
    if not (head := await sniff(cursor)):
        raise EndOfTensors(f"{source.label}: there is no data")
    with with_source_name(source):
        if by_content(head, expected) is not NPY:
            return None
    with suppress(TypeError, ValueError):
        return parse_rows_header(bytes(cursor.buffered))
    [rows] = (await parse_header(transfer, cursor, NPY)).tensors  # another program may have made it
    if rows.layout.dtype.names is None or len(rows.layout.shape) != 1:
        return None
    return rows.layout.dtype, rows.start, rows.layout.shape[0]
