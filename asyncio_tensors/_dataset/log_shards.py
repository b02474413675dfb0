"""Describes a shard of a log. Columns that it lacks take the folder's defaults."""

import os
from dataclasses import replace
from typing import Any, TypeAlias

import numpy as np

from .._core import (
    NOTHING,
    FormatError,
    StoredTensor,
    TensorSpec,
    TruncatedError,
    byte_view,
    is_variable_spec,
)
from .._engine import Cursor, Transfer
from .._files import (
    MARKER,
    Format,
    Marker,
    check_shard_columns,
    is_span_field,
    parse_marker,
    row_columns,
    row_shard_header,
    shard_number,
    value_spec,
    values_header,
    values_name,
)
from .._io import Access, Source, sibling_url
from .files import identify, opened
from .listing import is_url
from .table import Coded, File, Segment

Columns: TypeAlias = dict[str, tuple[TensorSpec, list[Segment]]]


def _beside(where: str, name: str) -> str:
    return sibling_url(where, name) if is_url(where) else os.path.join(os.path.dirname(where), name)


def _current_size(source: Source) -> int:
    store: Any = getattr(source, "store", None)
    return (source.size or 0) if store is None else os.fstat(store.file.fileno()).st_size


def _constant(file: File, spec: TensorSpec, default: bytes, rows: int) -> Segment:
    row = default
    if variable := is_variable_spec(spec):
        row = np.array([0, len(default) // value_spec(spec).nbytes], "<i8").tobytes()
    coded = Coded(StoredTensor.at(spec.name, NOTHING, 0), constant=row)
    return Segment(file, 0, 0, rows, coded=coded, values=default if variable else None)


class LogShards:
    """For one scan, which reads each folder's marker once."""

    def __init__(self, transfer: Transfer, access: Access, format: Format | None) -> None:
        self._transfer, self._access, self._format = transfer, access, format
        self._markers: dict[str, Marker | None] = {}

    async def _marker(self, where: str, *, anew: bool = False) -> Marker | None:
        if (place := _beside(where, MARKER)) not in self._markers or anew:
            try:
                async with opened(self._transfer, place, self._access, plain=True) as source:
                    data = await Cursor(source, self._transfer.pool).take(0, source.size or 0)
                    parse = self._transfer.proactor.offload
                    self._markers[place] = await parse(parse_marker, bytes(data), source.label)
            except (FileNotFoundError, PermissionError):
                self._markers[place] = None
        return self._markers[place]

    async def was_removed(self, where: str) -> bool:
        """Whether retention has removed a shard since the folder was listed."""
        marker, number = await self._marker(where, anew=True), shard_number(os.path.basename(where))
        return marker is not None and number is not None and number < marker.first_shard

    async def _file(self, where: str, source: Source, committed: range) -> File:
        # Rows are written before the header counts them, so the size must be taken second.
        size = await self._transfer.proactor.offload(_current_size, source)
        if size < committed.stop:
            raise TruncatedError(
                f"{source.label}: expected {committed.stop:,} bytes, found {size:,}"
            )
        return await identify(self._transfer, where, source, committed)

    async def _values(self, where: str, spec: TensorSpec, count: int) -> Segment:
        each = value_spec(spec)
        start = len(values_header(each))
        async with opened(self._transfer, where, self._access, plain=True) as source:
            file = await self._file(
                where, source, range(start, start + max(0, count) * each.nbytes)
            )
        return Segment(file, start, each.nbytes, count)

    async def describe(self, where: str) -> tuple[str, Columns] | None:
        """Its label and its columns. None if only its name is that of a shard."""
        async with opened(self._transfer, where, self._access, plain=True) as source:
            if (header := await row_shard_header(self._transfer, source, self._format)) is None:
                return None
            row, start, count = header
            file = await self._file(where, source, range(start, start + count * row.itemsize))
            spans = [name for name in row.names or () if is_span_field(row[name])]
            if spans and count:
                last = np.empty(1, row)
                await Cursor(source, self._transfer.pool).read_ranges(
                    [(start + (count - 1) * row.itemsize, byte_view(last))]
                )
        specs, marker = row_columns(row), await self._marker(where)
        number = (
            shard_number(where.partition("?")[0].rpartition("/")[2])
            if is_url(where)
            else shard_number(os.path.basename(where))
        )
        if number is not None and marker is not None and marker.version > 1:
            if len(specs) > len(marker.columns):
                marker = await self._marker(where, anew=True) or marker
            check_shard_columns(source.label, row, marker)
            specs = dict(marker.columns)
        elif spans:
            raise FormatError(f"{source.label} has rows of varying length, which need its folder")
        columns: Columns = {}
        assert row.fields is not None
        for place, (name, spec) in enumerate(specs.items()):
            if name not in row.fields:
                assert marker is not None
                segment = _constant(file, spec, marker.defaults[name], count)
            else:
                segment = Segment(file, start + row.fields[name][1], row.itemsize, count)
            if name in spans and count:
                values = _beside(where, values_name(number or 0, place))
                segment = replace(
                    segment, values=await self._values(values, spec, int(last[name][0][1]))
                )
            columns[name] = spec, [segment]
        return source.label, columns
