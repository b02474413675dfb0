"""A log as one source, with each column's rows end to end; and the check of all its commits."""

import os
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial

import numpy as np

from ..._core import (
    Blob,
    DType,
    EndOfTensors,
    FormatError,
    HostArray,
    Layout,
    Ranges,
    StoredTensor,
    TensorSpec,
    Variable,
    byte_view,
    copy_bytes,
    fast_zlib,
    index_of,
    is_text,
    is_variable_spec,
    quote_path,
    yield_gil,
)
from ..._engine import Cursor, Transfer
from ..._formats import (
    MOST_HEADER_BYTES,
    NPY,
    ROWS,
    SEAL,
    Format,
    by_content,
    commits,
    is_span_field,
    parse_rows_header,
    value_spec,
)
from ..._io import JoinedSource, RangeSource, Source
from ..._runtime import Proactor
from ..headers import parse_header, sniff, with_source_name
from .folder import Log, Shard, check_columns

_STEP_BYTES = 4 << 20
_OFFSET: DType = np.dtype("<i8")


class _Items(RangeSource):
    """`count` items of one size, of which `read` gives a range. No file stays open."""

    local = True

    def __init__(
        self, proactor: Proactor, count: int, size: int, read: Callable[[int, int], HostArray]
    ) -> None:
        super().__init__("", proactor)
        self.size, self._each, self._read_items = count * size, size, read

    def _read(self, ranges: Ranges) -> None:
        for offset, view in ranges:
            first, skip = divmod(offset, self._each)
            items = self._read_items(first, -(-(offset + len(view)) // self._each))
            copy_bytes(view, byte_view(items)[skip : skip + len(view)])

    async def read_ranges(self, ranges: Ranges, lane: int) -> None:
        await self.proactor.offload(self._read, ranges)


def _repeats(data: bytes, start: int, stop: int) -> HostArray:
    return np.frombuffer(data * (stop - start), np.uint8)


def _steps(base: int, step: int, start: int, stop: int) -> HostArray:
    return (base + step * np.arange(start + 1, stop + 1)).astype(_OFFSET)


def _stops(shard: Shard, name: str, base: int, start: int, stop: int) -> HostArray:
    stops: HostArray = shard.field(name, start, stop).view(_OFFSET)[:, 1] + base
    return stops


def _open_shards(log: Log) -> list[Shard]:
    """Retention may remove some meanwhile, and a writer add columns."""
    while True:
        log.refresh()
        before = log.marker
        try:
            shards = [Shard(log, n) for n in log.listing()[0] if n >= before.first_shard]
        except FileNotFoundError:
            log.refresh()
            if log.marker.first_shard == before.first_shard:
                raise
        else:
            if before.version != 1:
                log.refresh()
            return [each for each in shards if each.number >= log.marker.first_shard]


class RowsSource(JoinedSource):
    """The rows that a log has now. A column of varying length is its values and its offsets."""

    def __init__(self, folder: str, proactor: Proactor) -> None:
        self.log, self.proactor = Log(folder), proactor
        self.shards = _open_shards(self.log)
        if not self.shards:
            raise ValueError(f"{self.log.label} has no rows yet")
        for shard in {each.row: each for each in self.shards}.values():
            check_columns(shard.label, shard.row, self.log.marker)
        rows, metadata = sum(each.count for each in self.shards), {}
        columns: dict[str, tuple[Layout, list[_Items]]] = {}
        for name, spec in self.log.marker.columns.items():
            if not is_variable_spec(spec):
                columns[name] = Layout.of(spec.dtype, (rows, *spec.shape)), self._fixed(spec)
                continue
            how, each = Variable(f"{name}.offsets", is_text(spec.dtype)), value_spec(spec)
            count, values, offsets = self._variable(spec)
            columns[name] = Layout.of(each.dtype, (count, *each.shape)), values
            columns[how.offsets] = Layout.of(_OFFSET, (rows + 1,)), offsets
            metadata[how.key(name)] = how.offsets
        super().__init__([p for _, own in columns.values() for p in own], self.log.label, proactor)
        tensors, start, blob = [], 0, Blob(0, self.size)
        for name, (layout, _) in columns.items():
            tensors.append(StoredTensor(name, layout, blob, start))
            start += layout.nbytes
        self.index = index_of(ROWS.name, tensors, self.size, metadata=metadata)

    def _fixed(self, spec: TensorSpec) -> list[_Items]:
        parts, default = [], partial(_repeats, self.log.marker.defaults.get(spec.name, b""))
        for shard in self.shards:
            read = partial(shard.field, spec.name) if spec.name in shard.names else default
            parts.append(_Items(self.proactor, shard.count, spec.nbytes, read))
        return parts

    def _variable(self, spec: TensorSpec) -> tuple[int, list[_Items], list[_Items]]:
        """How many values it has, those, and its offsets."""
        items, name, size = partial(_Items, self.proactor), spec.name, value_spec(spec).nbytes
        total, values, offsets = 0, [], [items(1, 8, partial(_steps, 0, 0))]
        for shard in self.shards:
            if name in shard.names:
                count = shard.value_count(name, shard.count)
                shard.values(name, count, count)  # which checks that the file has so many
                values.append(items(count, size, partial(shard.values, name)))
                offsets.append(items(shard.count, 8, partial(_stops, shard, name, total)))
            else:
                default = self.log.marker.defaults[name]
                count = shard.count * (length := len(default) // size)
                values.append(items(shard.count, len(default), partial(_repeats, default)))
                offsets.append(items(shard.count, 8, partial(_steps, total, length)))
            total += count
        return total, values, offsets


def crc_of(shard: Shard, start: int, stop: int) -> int:
    """The CRC-32 of a commit of these rows."""
    ranges: list[tuple[Callable[[int, int], HostArray], int, int, int]]
    ranges, crc = [(shard.rows, start, stop, shard.row.itemsize)], 0
    for name in shard.names:
        if is_span_field(shard.row[name]):
            first, last = shard.value_count(name, start), shard.value_count(name, stop)
            shard.values(name, last, last)  # which checks that the file has so many
            size = shard.value_spec(name).nbytes
            ranges.append((partial(shard.values, name), first, last, size))
    for read, first, last, size in ranges:
        for at in range(
            first, last if size else first, step := max(1, _STEP_BYTES // max(1, size))
        ):
            crc = fast_zlib().crc32(byte_view(read(at, min(at + step, last))), crc)
    return crc


def audit(source: RowsSource) -> Iterator[tuple[int, list[str]]]:
    """For each shard in turn, how many rows have a checksum, and what is wrong."""
    log, expected = source.log, source.log.marker.first_offset
    for shard in source.shards:
        faults, done = [], 0
        if (offset := log.offset_of(shard.number)) is None:
            faults.append(f"{quote_path(log.journal_path(shard.number))} is missing or damaged")
            offset = expected
        elif offset != expected:
            faults.append(
                f"{shard.label} begins at offset {offset:,}, expected {expected:,}: "
                f"{'rows before it are missing' if offset > expected else 'it overlaps another'}"
            )
        journal = log.journal(shard.number)
        for commit, end in commits(journal):
            if commit is not None and commit.rows > shard.count:  # it came later, or never ended
                break
            if commit is None or commit.rows < done:
                if end < len(journal) or done < shard.count:
                    path = quote_path(log.journal_path(shard.number))
                    faults.append(f"{path} is damaged before offset {end:,}")
                break
            try:
                whole = crc_of(shard, done, commit.rows) == commit.crc32
            except FormatError:
                whole = False
            if not whole:
                rows = f"{offset + done:,} to {offset + commit.rows - 1:,}"
                faults.append(f"{shard.label}: the rows at offsets {rows} fail their checksum")
            done = commit.rows
            yield_gil()
        expected = offset + shard.count
        yield done, faults
    after = source.shards[-1].number + 1
    if log.journal(after).endswith(SEAL) and not os.path.exists(log.rows_path(after)):
        yield 0, [f"{quote_path(log.rows_path(after))} is missing"]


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
