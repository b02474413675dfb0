"""The committed rows of a shard. Those never change, even in a live log.

Whatever is read of a commit, all of it is verified first, once.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Awaitable, Callable, Iterator, Sequence
from itertools import pairwise

import numpy as np

from .._core import (
    Array,
    ChecksumError,
    DType,
    FormatError,
    HostArray,
    Ragged,
    TensorIOError,
    TensorSpec,
    TruncatedError,
    byte_view,
    decode_text,
    is_text,
    is_variable_spec,
    quote,
    yield_gil,
)
from .._formats import (
    MOST_HEADER_BYTES,
    is_span_field,
    parse_rows_header,
    row_dtype,
    value_spec,
    values_header,
)
from .._native import crc32
from .._runtime import FifoLock, host_empty
from .folder import LogFolder
from .format import Marker
from .journal import Journal, parse_marker
from .names import MARKER, SALVAGE, journal_name, rows_name, values_name

ReadItems = Callable[[int, int], Awaitable[HostArray]]
"""Gives a range of rows or of values."""

_STEP_BYTES = 16 << 20
_GAP_BYTES = 32 << 10


class OffsetError(TensorIOError, IndexError):
    """A log has no row at an offset: retention has removed it, or it lies past the end.

    Attributes:
        oldest: The offset of the oldest row that is kept.
    """

    oldest = 0


def no_row(message: str, marker: Marker) -> OffsetError:
    error = OffsetError(message)
    error.oldest = marker.first_offset
    return error


def removed(label: str, offset: int, marker: Marker) -> OffsetError:
    what = f"{label}: retention has removed the rows at offset {offset:,}"
    return no_row(f"{what}; the oldest offset that is kept is {marker.first_offset}", marker)


def parse_header(data: bytes, label: str) -> tuple[DType, int, int]:
    """A row's dtype, where the rows start, and their number."""
    try:
        return parse_rows_header(data)
    except (TypeError, ValueError) as error:
        raise FormatError(f"{label} is not a shard: {error}") from None


def shard_files(number: int, row: DType) -> list[str]:
    """The names of the files with a shard's rows and values."""
    places = [i for i, name in enumerate(row.names or ()) if is_span_field(row[name])]
    return [rows_name(number), *(values_name(number, place) for place in places)]


def check_columns(label: str, row: DType, marker: Marker) -> None:
    """A shard has the log's first columns, and the rest have defaults."""
    specs = list(marker.columns.values())
    count = len(row.names or ())
    if row != row_dtype(specs[:count]) or any(s.name not in marker.defaults for s in specs[count:]):
        raise FormatError(f"{label} has other columns than its folder")


def steps(start: int, stop: int, size: int) -> Iterator[tuple[int, int]]:
    """A range of rows or values of this size, in parts that are read one at a time."""
    step = max(1, _STEP_BYTES // max(1, size))
    return ((first, min(first + step, stop)) for first in range(start, stop, step))


def repeated(spec: TensorSpec, default: bytes, count: int) -> Array:
    """`count` rows, each of which has these bytes."""
    data = np.frombuffer(bytearray(default) * count, np.uint8)
    if not is_variable_spec(spec):
        return np.ndarray((count, *spec.shape), spec.dtype, data)
    each = value_spec(spec)
    length = len(default) // each.nbytes
    values = np.ndarray((count * length, *each.shape), each.dtype, data)
    rows = Ragged(values, np.arange(count + 1) * length)
    return decode_text(rows) if is_text(spec.dtype) else rows


async def read_marker(folder: LogFolder) -> Marker:
    data, _ = await folder.read(MARKER)
    return await folder.proactor.offload(parse_marker, data, folder.label(MARKER))


def _crcs(parts: Sequence[tuple[HostArray, Sequence[int]]]) -> list[int]:
    """Those of commits in turn, from the rows and the values of all, with their edges there."""
    crcs = [0] * (len(parts[0][1]) - 1)
    for array, edges in parts:
        if array.nbytes:
            view, size = byte_view(array), array.nbytes // len(array)
            for place, (start, stop) in enumerate(pairwise(edges)):
                crcs[place] = crc32(view[start * size : stop * size], crcs[place])
                yield_gil()
    return crcs


class Shard:
    """The rows that a shard had at its last `read_header`.

    Attributes:
        marker: The log's, read after that header.
        offset: That of its first row.
        start: Where its rows start in its file.
        size: That of its file, which may have more than its rows.
        ends, line_ends: For each commit that it knows, the rows and the journal's size after it.
    """

    row: DType

    def __init__(self, folder: LogFolder, marker: Marker, number: int, offset: int = 0) -> None:
        self.folder, self.marker, self.number, self.offset = folder, marker, number, offset
        self.name = rows_name(number)
        self.start = self.count = self.size = 0
        self.journal = Journal(number)
        self.ends: list[int] = []
        self.line_ends: list[int] = []
        self._crcs: list[int] = []
        self._verified = bytearray()
        self._trusted = 0  # its count when the journal was last read
        self._value_room: dict[str, int] = {}
        self._mutex = FifoLock()

    @property
    def label(self) -> str:
        return self.folder.label(self.name)

    @property
    def end(self) -> int:
        """The offset after its last row."""
        return self.offset + self.count

    @property
    def certain_rows(self) -> int:
        """How many its journal says it has. A live one's last commit may be in progress."""
        ended = len(self.ends) - (not self.journal.sealed and self.marker.end is None)
        return self._rows_before(max(0, ended))

    def _rows_before(self, commit: int) -> int:
        return self.ends[commit - 1] if commit else 0

    @property
    def is_closed(self) -> bool:
        """Whether it has all the rows that it will ever have, as far as its journal was read."""
        journal = self.journal
        return self.number in self.marker.inherited or (
            journal.sealed and journal.rows == self.count
        )

    @property
    def names(self) -> tuple[str, ...]:
        return self.row.names or ()

    @property
    def variable_names(self) -> list[str]:
        return [name for name in self.names if is_span_field(self.row[name])]

    async def read_header(self) -> None:
        # The size comes second, since a commit writes the header last.
        data, self.size = await self.folder.read(self.name, 0, MOST_HEADER_BYTES)
        self.row, self.start, self.count = parse_header(data, self.label)

    async def open(self) -> None:
        """Read its header, and check that its file has all those rows."""
        await self.read_header()
        if self.size < (end := self.start + self.count * self.row.itemsize):
            raise TruncatedError(f"{self.label}: expected {end:,} bytes, found {self.size:,}")

    def end_with_backup(self) -> None:
        """Leave out the rows of a copy that has not finished."""
        if (end := self.marker.end) is not None:
            self.count = min(self.count, max(0, end.offset - self.offset))

    def _take_lines(self, data: bytes) -> None:
        for commit, end in self.journal.feed(data):
            if commit.rows > self._rows_before(len(self.ends)):
                self.ends.append(commit.rows)
                self.line_ends.append(end)
                self._crcs.append(commit.crc32)
                self._verified.append(0)

    async def read_journal(self, most: int | None = None) -> None:
        """Read on in its journal, up to a size of `most`.

        Lines beyond its count last time are read again, since they may have been taken back.
        """
        kept = bisect_right(self.ends, self._trusted)
        del self.ends[kept:], self.line_ends[kept:], self._crcs[kept:], self._verified[kept:]
        if kept:
            self.journal.back_to(self.ends[-1], self.line_ends[-1])
        else:
            self.journal = Journal(self.number)
        journal, self._trusted = self.journal, self.count
        left = None if most is None else max(0, most - journal.size)
        data, _ = await self.folder.read(journal_name(self.number), journal.size, left)
        await self.folder.proactor.offload(self._take_lines, data)

    async def place_by_journal(self, most: int | None = None) -> None:
        """Read its journal for its offset; and for its count, if retention has removed its rows."""
        await self.read_journal(most)
        self.offset = self.journal.start.offset if self.journal.start else 0
        if self.number < self.marker.first_shard:
            self.count = self.journal.rows

    async def _explained(self, error: FileNotFoundError) -> Exception:
        marker = await read_marker(self.folder)
        if self.number < marker.first_shard:
            return removed(self.folder.label(), self.offset, marker)
        missing = quote(str(error.filename), 4096)
        return FormatError(f"{self.folder.label()}: {missing} is missing. {SALVAGE}")

    async def fill(self, name: str, ranges: Sequence[tuple[int, memoryview]]) -> None:
        try:
            await self.folder.fill(name, list(ranges))
        except FileNotFoundError as error:
            raise await self._explained(error) from None

    async def know_commits(self) -> None:
        """Read the journal as far as the count. Only lines that were never synced may be lost."""
        async with self._mutex:
            if self._trusted >= self.count or self.number in self.marker.inherited:
                return
            try:
                await self.read_journal()
            except FileNotFoundError as error:
                self._trusted = 0
                raise await self._explained(error) from None
            if fault := self.journal_fault():
                self._trusted = 0
                raise FormatError(fault)

    def journal_fault(self) -> str | None:
        """How its journal, which was read after its header, disagrees with that."""
        journal, label = self.journal, self.folder.label(journal_name(self.number))
        if journal.start is None or journal.names_beyond or journal.sealed_beyond:
            return f"{label} {journal.damage()}"
        if fault := journal.shortfall(self.count):
            return f"{label} {fault}"
        last = bisect_left(self.ends, self.count)
        if 0 < self.count < journal.rows and self.ends[last] != self.count:
            return f"{self.label} is damaged: no commit ends at its count of {self.count:,} rows"
        return None

    async def raw_rows(self, start: int, stop: int) -> HostArray:
        array = host_empty((stop - start,), self.row)
        if array.nbytes:
            await self.fill(self.name, [(self.start + start * self.row.itemsize, byte_view(array))])
        return array

    def _damaged(self, first: int, stop: int) -> ChecksumError:
        begin = self._rows_before(first)
        rows = f"{self.offset + begin:,} to {self.offset + self.ends[stop - 1] - 1:,}"
        return ChecksumError(f"{self.label}: the rows at offsets {rows} fail their checksum")

    async def _verify(self, rows: HostArray, first: int, edges: Sequence[int]) -> None:
        """Check the commits from `first` on, which have these `edges` among `rows`."""
        places, nbytes, bounds = np.asarray(edges), np.zeros(len(edges), np.int64), {}
        for name in self.variable_names:
            spans = rows[name]
            own = bounds[name] = np.append(spans["start"][:1], spans["stop"][places[1:] - 1])
            nbytes += (own - own[0]) * self.value_spec(name).nbytes
        cuts = (np.flatnonzero(np.diff(nbytes[1:] // _STEP_BYTES)) + 1).tolist()
        for a, b in pairwise([0, *cuts, len(edges) - 1]):  # commits whose values are read together
            parts = [(rows, edges[a : b + 1])]
            for name, own in bounds.items():
                try:
                    values = await self.values(name, int(own[a]), int(own[b]))
                except TruncatedError as error:
                    raise ChecksumError(f"{self._damaged(first + a, first + b)}: {error}") from None
                parts.append((values, (own[a : b + 1] - own[a]).tolist()))
            crcs = await self.folder.proactor.offload(_crcs, parts)
            for place, crc in enumerate(crcs, first + a):
                if crc != self._crcs[place]:
                    raise self._damaged(place, place + 1)
                self._verified[place] = 1

    async def _unverified(self, start: int, stop: int) -> range:
        """The commits around these rows, from the first to the last that is yet to be verified."""
        await self.know_commits()
        low, high = bisect_right(self.ends, start), bisect_left(self.ends, stop) + 1
        first = self._verified.find(0, low, high) if start < stop else -1
        return range(0) if first < 0 else range(first, self._verified.rfind(0, low, high) + 1)

    async def rows_to_verify(self, start: int, stop: int) -> int:
        """How many rows must be read to verify these."""
        commits = await self._unverified(start, stop)
        return self._rows_before(commits.stop) - self._rows_before(commits.start)

    async def rows(self, start: int, stop: int) -> HostArray:
        if not (commits := await self._unverified(start, stop)):
            return await self.raw_rows(start, stop)
        begin = self._rows_before(commits.start)
        edges = [begin, *self.ends[commits.start : commits.stop]]
        low = min(start, begin)
        rows = await self.raw_rows(low, max(stop, edges[-1]))
        await self._verify(rows[begin - low :], commits.start, [edge - begin for edge in edges])
        return rows[start - low : stop - low]

    async def verify(self, start: int, stop: int) -> None:
        """Check the commits that hold these rows."""
        for first, end in steps(start, stop, self.row.itemsize):
            if await self._unverified(first, end):
                await self.rows(first, end)

    async def field(self, name: str, start: int, stop: int) -> HostArray:
        """The bytes of one column of these rows, with a row for each."""
        assert self.row.fields is not None
        width, size, at = self.row[name].itemsize, self.row.itemsize, self.row.fields[name][1]
        result = host_empty((stop - start, width))
        for first, end in steps(start, stop if width else start, size):
            part = result[first - start : end - start]
            if size - width > _GAP_BYTES and not await self._unverified(first, end):
                places = range(self.start + first * size + at, self.start + end * size, size)
                await self.fill(self.name, list(zip(places, map(byte_view, part), strict=True)))
            else:
                rows = byte_view(await self.rows(first, end))
                own = np.ndarray((end - first, width), np.uint8, rows, at, (size, 1))
                await self.folder.proactor.offload(np.copyto, part, own)
        return result

    async def value_count(self, name: str) -> int:
        """How many values a column of varying length has. Its file is checked to have so many."""
        last = await self.raw_rows(max(0, self.count - 1), self.count)
        count = int(last[name]["stop"].sum())
        await self.values(name, count, count)
        return count

    def value_spec(self, name: str) -> TensorSpec:
        check_columns(self.label, self.row, self.marker)
        return value_spec(self.marker.columns[name])

    def values_name(self, name: str) -> str:
        return values_name(self.number, self.names.index(name))

    async def values(self, name: str, start: int, stop: int) -> HostArray:
        """These are verified with their rows, and not here."""
        spec, file = self.value_spec(name), self.values_name(name)
        first = len(values_header(spec))
        if stop > self._value_room.get(name, -1):
            try:
                _, size = await self.folder.read(file, 0, 0)
            except FileNotFoundError as error:
                raise await self._explained(error) from None
            self._value_room[name] = (size - first) // spec.nbytes
        if not 0 <= start <= stop <= self._value_room.get(name, -1):
            raise TruncatedError(
                f"{self.folder.label(file)} lacks the values {start:,} to {stop:,}"
            )
        array = host_empty((stop - start, *spec.shape), spec.dtype)
        if array.nbytes:
            await self.fill(file, [(first + start * spec.nbytes, byte_view(array))])
        return array

    def _column(self, spec: TensorSpec, rows: HostArray, values: HostArray | None) -> Array:
        if spec.name not in self.names:
            return repeated(spec, self.marker.defaults[spec.name], len(rows))
        if values is None:
            return rows[spec.name].view(spec.dtype).copy()
        starts, stops = rows[spec.name]["start"], rows[spec.name]["stop"]
        try:
            ragged = Ragged(values, np.append(starts, stops[-1]) - starts[0])
            return decode_text(ragged) if is_text(spec.dtype) else ragged
        except ValueError as error:
            raise FormatError(f"{self.label}: {quote(spec.name)} is damaged: {error}") from None

    async def batch(self, start: int, stop: int) -> dict[str, Array]:
        """One or more rows, with all the log's columns."""
        check_columns(self.label, self.row, self.marker)
        rows, batch = await self.rows(start, stop), {}
        for name, spec in self.marker.columns.items():
            values = None
            if name in self.variable_names:
                values = await self.values(name, int(rows[name][0][0]), int(rows[name][-1][1]))
            batch[name] = await self.folder.proactor.offload(self._column, spec, rows, values)
        return batch
