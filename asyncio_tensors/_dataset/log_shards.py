"""Describes logs, and single shards of them. Columns that a shard lacks take the log's defaults."""

import os
import zlib
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from fnmatch import fnmatchcase
from typing import NamedTuple

import numpy as np

from .._core import (
    NOTHING,
    FormatError,
    StoredTensor,
    TensorSpec,
    TruncatedError,
    is_variable_spec,
)
from .._engine import Transfer
from .._formats import Format, is_span_field, row_columns, value_spec, values_header
from .._io import Access, LocalSource, split_url
from .._log import (
    MARKER,
    VALUES,
    LogFolder,
    OffsetError,
    Shard,
    is_row_shard,
    log_folder,
    open_shard,
    open_view,
    read_marker,
    shard_number,
)
from .._reading import row_shard_header
from .._runtime import map_bounded, pace, scratch
from .describe import ScannedFile
from .files import OPEN_AT_ONCE, identify, opened
from .listing import Listed, is_url
from .table import Coded, Committed, File, Log, LogShard, Segment

_SAMPLE_BYTES = 4096
_BLOCK_BYTES = 1 << 20
"""How much is verified at least, since commits may be tiny."""


class LogPart(NamedTuple):
    """The shards of a log whose names match a pattern."""

    folder: str
    pattern: str


def _split(where: str) -> tuple[str, str]:
    if is_url(where):
        root, path, query = split_url(where)
        above, _, name = path.rpartition("/")
        return root + above + query, name
    return os.path.split(where)


async def with_logs(
    transfer: Transfer, access: Access, found: Listed, files: Sequence[str]
) -> list[str | LogPart]:
    """The files of a folder or a glob, with one entry in place of all that lie in a log."""
    if not found.pattern:
        return list(files)
    logs: dict[str, str] = {}
    for where in files:
        if is_row_shard(where) or where.endswith(MARKER):
            folder, name = _split(where)
            if name == MARKER:
                logs[folder] = "*"
            elif shard_number(name) is not None:
                logs.setdefault(folder, found.pattern)
        await pace()
    entries: dict[str | LogPart, None] = {}
    for where in files if logs else ():
        folder = _split(where)[0]
        if folder not in logs and (above := _split(folder))[1] == VALUES:
            folder = above[0]
        entries[LogPart(folder, logs[folder]) if folder in logs else where] = None
        await pace()
    seen: dict[str, str] = {}
    for folder in logs if len(logs) > 1 else ():
        with suppress(FileNotFoundError):
            log = log_folder(folder, access, transfer.proactor)
            label, log_id = log.label(), (await read_marker(log)).id
            if log_id and seen.setdefault(log_id, label) != label:
                raise FormatError(
                    f"{seen[log_id]} and {label} are copies of one log, and would give its rows "
                    "twice; give a list of the folders to read"
                )
    return list(entries or files)


async def sample_of(shard: Shard) -> int:
    """A checksum of the end of its rows, which tells it from another shard of that name."""
    nbytes = shard.count * shard.row.itemsize
    data = scratch(min(nbytes, _SAMPLE_BYTES))
    await shard.fill(shard.name, [(shard.start + nbytes - len(data), data)])
    return zlib.crc32(data)


def _constant(file: File, spec: TensorSpec, default: bytes, rows: int) -> Segment:
    def segment(data: bytes, stride: int, count: int, values: Segment | None = None) -> Segment:
        coded = Coded(StoredTensor.at(spec.name, NOTHING, 0), constant=data)
        return Segment(file, 0, stride, count, coded=coded, values=values)

    if not is_variable_spec(spec):
        return segment(default, 0, rows)
    size = value_spec(spec).nbytes
    values = segment(default, size, len(default) // size)
    return segment(np.array([0, values.rows], "<i8").tobytes(), 0, rows, values)


def _field(file: File, row: np.dtype[np.void], name: str, start: int, count: int) -> Segment:
    assert row.fields is not None
    return Segment(file, start + row.fields[name][1], row.itemsize, count)


async def _segments(transfer: Transfer, log: Log, shard: Shard) -> dict[str, Segment]:
    folder, marker, count = shard.folder, shard.marker, shard.count
    counts = {name: await shard.value_count(name) for name in shard.variable_names}
    sizes = {name: counts[name] * shard.value_spec(name).nbytes for name in counts}
    nbytes = count * shard.row.itemsize + sum(sizes.values())
    scanned = LogShard(
        log,
        shard.number,
        shard.offset,
        shard.row,
        shard.start,
        count,
        await sample_of(shard),
        None if shard.number in marker.inherited else max(1, _BLOCK_BYTES * count // (nbytes + 1)),
    )

    def file(name: str, size: int) -> File:
        transfer.meter.add(size)
        return File(folder.at(name), Committed(scanned, name, size))

    rows, segments = file(shard.name, shard.start + count * shard.row.itemsize), {}
    for name, spec in marker.columns.items():
        if name not in shard.names:
            segments[name] = _constant(rows, spec, marker.defaults[name], count)
            continue
        segments[name] = _field(rows, shard.row, name, shard.start, count)
        if name in counts:
            start = len(values_header(each := value_spec(spec)))
            held = file(shard.values_name(name), start + sizes[name])
            values = Segment(held, start, each.nbytes, counts[name])
            segments[name] = replace(segments[name], values=values)
    return segments


def _check_format(folder: LogFolder, format: Format | None) -> None:
    if format is not None and format.name != "npy":
        raise FormatError(f"{folder.label()}: expected {format.name}, found rows")


async def describe_log(
    transfer: Transfer, access: Access, format: Format | None, part: LogPart, *, whole: bool
) -> ScannedFile:
    """Unless it must be `whole`, shards that are missing or damaged are left out."""
    folder = log_folder(part.folder, access, transfer.proactor)
    _check_format(folder, format)

    async def unless_removed(shard: Shard) -> dict[str, Segment] | None:
        with suppress(OffsetError):
            return await _segments(transfer, log, shard)
        return None

    while True:
        view = await open_view(folder)
        if whole:
            view.require_whole("To read the other shards, pass skip_unreadable=True")
        log = Log(folder.where, folder.local, view.marker.id)
        shards = [each for each in view.shards if fnmatchcase(each.name, part.pattern)]
        found = await map_bounded(unless_removed, shards, 1 if folder.local else OPEN_AT_ONCE)
        # Retention takes the oldest first, so all up to the last that it has taken are gone.
        gone = max((place for place, each in enumerate(found, 1) if each is None), default=0)
        if not shards or gone < len(shards):
            break
    kept, shards = list(filter(None, found[gone:])), shards[gone:]
    columns = {n: (spec, [each[n] for each in kept]) for n, spec in view.marker.columns.items()}
    first = shards[0].offset if shards else view.first_offset
    stop = shards[-1].offset + shards[-1].count if shards else first
    gapless = stop - first == sum(each.count for each in shards)
    return ScannedFile(
        folder.label(), columns, in_log=(log.where, first, stop) if gapless else None
    )


async def describe_shard(
    transfer: Transfer, access: Access, format: Format | None, where: str
) -> ScannedFile | None:
    """One that the caller has named. None if it is no file of rows."""
    above, name = _split(where)
    if not is_row_shard(name):
        return None
    folder = log_folder(above, access, transfer.proactor)
    if (number := shard_number(name)) is None or not (shard := await open_shard(folder, number)):
        return await _describe_alone(transfer, access, format, where)
    _check_format(folder, format)
    log = Log(folder.where, folder.local, shard.marker.id)
    segments = await _segments(transfer, log, shard)
    columns = {name: (spec, [segments[name]]) for name, spec in shard.marker.columns.items()}
    place = log.where, shard.offset, shard.offset + shard.count
    return ScannedFile(shard.label, columns, in_log=place)


async def _describe_alone(
    transfer: Transfer, access: Access, format: Format | None, where: str
) -> ScannedFile | None:
    """A file of rows that has no marker to describe it. It too may grow."""
    async with opened(transfer, where, access, plain=True) as source:
        if (header := await row_shard_header(transfer, source, format)) is None:
            return None
        row, start, count = header
        size, stop = source.size or 0, start + count * row.itemsize
        if isinstance(source, LocalSource):  # rows are written before the header counts them
            size = await transfer.proactor.offload(os.path.getsize, where)
        if size < stop:
            raise TruncatedError(f"{source.label}: expected {stop:,} bytes, found {size:,}")
        file = await identify(transfer, where, source, range(start, stop))
    if any(is_span_field(row[name]) for name in row.names or ()):
        raise FormatError(
            f"{source.label} has rows of varying length, which need its log's folder, with the "
            f"marker {MARKER!r}"
        )
    specs = row_columns(row)
    columns = {
        name: (spec, [_field(file, row, name, start, count)]) for name, spec in specs.items()
    }
    return ScannedFile(source.label, columns)
