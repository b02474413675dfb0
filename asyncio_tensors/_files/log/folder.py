"""A log's files, and the committed rows of a shard. Those never change, even in a live log."""

import io
import os
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace

import numpy as np

from ..._core import (
    Array,
    DType,
    FormatError,
    HostArray,
    Ragged,
    TensorSpec,
    TruncatedError,
    byte_view,
    decode_text,
    is_text,
    is_variable_spec,
    quote,
    quote_path,
)
from ..._formats import (
    MOST_HEADER_BYTES,
    ROWS_SUFFIX,
    Marker,
    Start,
    parse_rows_header,
    row_columns,
    row_dtype,
    value_spec,
    values_header,
)
from ..._io import read_at
from ..._runtime import host_empty

MARKER, VALUES = ".shards.json", "values"
_SHARD = re.compile(r"([0-9]{8,18})" + re.escape(ROWS_SUFFIX))
_JOURNAL = re.compile(r"\.([0-9]{8,18})\.commits\.jsonl")
_STEP_BYTES = 4 << 20
_GAP_BYTES = 32 << 10


def holds_rows(folder: str) -> bool:
    return os.path.isfile(os.path.join(folder, MARKER))


def is_row_shard(name: str) -> bool:
    return name.endswith(ROWS_SUFFIX)


def shard_number(name: str) -> int | None:
    return int(match[1]) if (match := _SHARD.fullmatch(name)) else None


def values_name(number: int, column: int) -> str:
    return f"{VALUES}/{number:08}.{column}.npy"


def _read(path: str, offset: int, array: HostArray) -> HostArray:
    with io.FileIO(path) as file:
        if array.nbytes and read_at(file.fileno(), [byte_view(array)], offset) < array.nbytes:
            raise TruncatedError(f"{quote_path(path)}: expected {offset + array.nbytes:,} bytes")
    return array


class Log:
    """A folder, with its marker as it was at the last `refresh`."""

    def __init__(self, path: str) -> None:
        self.path, self.label = os.path.abspath(path), quote_path(path)
        self.marker = Marker()

    def at(self, name: str) -> str:
        return os.path.join(self.path, name)

    def rows_path(self, number: int) -> str:
        return self.at(f"{number:08}{ROWS_SUFFIX}")

    def journal_path(self, number: int) -> str:
        return self.at(f".{number:08}.commits.jsonl")

    def listing(self) -> tuple[list[int], list[int]]:
        """The numbers of its shards and of its journals, rising, with any that retention left."""
        names = os.listdir(self.path)
        shards, journals = (
            sorted(int(match[1]) for match in map(pattern.fullmatch, names) if match)
            for pattern in (_SHARD, _JOURNAL)
        )
        return shards, journals

    def refresh(self) -> None:
        """Read the marker. For version 1, what that lacks is taken from the shards."""
        with open(path := self.at(MARKER), "rb") as file:
            self.marker = Marker.parse(file.read(), quote_path(path))
        if self.marker.version == 1:
            self.adopt(self.listing()[0])

    def adopt(self, numbers: list[int]) -> None:
        """Give offsets to shards that have no journal, by counting all rows."""
        inherited, offset, columns = {}, self.marker.first_offset, self.marker.columns
        for number in numbers:
            shard = Shard(self, number)
            inherited[number], offset = offset, offset + shard.count
            columns = columns or row_columns(shard.row)
        self.marker = replace(self.marker, columns=columns, inherited=inherited)

    def offset_of(self, number: int) -> int | None:
        """The offset of a shard's first row, if the shard has been begun."""
        if number in self.marker.inherited:
            return self.marker.inherited[number]
        with suppress(FileNotFoundError), open(self.journal_path(number), "rb") as file:
            return None if (start := Start.parse(file.readline())) is None else start.offset
        return None

    def journal(self, number: int) -> bytes:
        """A shard's journal; empty if there is none."""
        with suppress(FileNotFoundError), open(self.journal_path(number), "rb") as file:
            return file.read()
        return b""


def check_columns(label: str, row: DType, marker: Marker) -> None:
    """A shard has the log's first columns, and the rest have defaults."""
    specs = list(marker.columns.values())
    count = len(row.names or ())
    if row != row_dtype(specs[:count]) or any(s.name not in marker.defaults for s in specs[count:]):
        raise FormatError(f"{label} has other columns than its folder")


class Shard:
    """The rows that a shard had when this was made.

    Attributes:
        start, end: Their bytes in its file, which may have more.
    """

    def __init__(self, log: Log, number: int) -> None:
        self.number, self.path = number, log.rows_path(number)
        self.label, self._log = quote_path(self.path), log
        with io.FileIO(self.path) as file:
            try:
                self.row, self.start, self.count = parse_rows_header(file.read(MOST_HEADER_BYTES))
            except (TypeError, ValueError) as error:
                raise FormatError(f"{self.label} is not a shard: {error}") from None
            self.status = os.fstat(file.fileno())  # after the header, which a commit writes last
        self.end = self.start + self.count * self.row.itemsize
        if self.status.st_size < self.end:
            found = self.status.st_size
            raise TruncatedError(f"{self.label}: expected {self.end:,} bytes, found {found:,}")
        self.names = self.row.names or ()

    def rows(self, start: int, stop: int) -> HostArray:
        array = host_empty((stop - start,), self.row)
        return _read(self.path, self.start + start * self.row.itemsize, array)

    def field(self, name: str, start: int, stop: int) -> HostArray:
        """The bytes of one column of these rows, with a row for each."""
        assert self.row.fields is not None
        width, size, at = self.row[name].itemsize, self.row.itemsize, self.row.fields[name][1]
        result = host_empty((stop - start, width))
        step = 1 if size - width > _GAP_BYTES else max(1, _STEP_BYTES // max(1, size))
        for first in range(start, stop if width else start, step):
            count = min(step, stop - first)
            data = host_empty(((count - 1) * size + width,))
            _read(self.path, self.start + first * size + at, data)
            result[first - start :][:count] = np.ndarray(
                (count, width), np.uint8, data, 0, (size, 1)
            )
        return result

    def value_count(self, name: str, rows: int) -> int:
        """How many values a column of varying length has in the first `rows` rows."""
        count = int(self.field(name, rows - 1, rows).view("<i8")[0, 1]) if rows else 0
        if count < 0:
            raise FormatError(f"{self.label}: {quote(name)} is damaged: a row stops at {count:,}")
        return count

    def value_spec(self, name: str) -> TensorSpec:
        check_columns(self.label, self.row, self._log.marker)
        return value_spec(self._log.marker.columns[name])

    def values_path(self, name: str) -> str:
        return self._log.at(values_name(self.number, self.names.index(name)))

    def values(self, name: str, start: int, stop: int) -> HostArray:
        spec, path = self.value_spec(name), self.values_path(name)
        first = len(values_header(spec))
        if not 0 <= start <= stop <= (os.stat(path).st_size - first) // spec.nbytes:
            raise TruncatedError(f"{quote_path(path)} lacks the values {start:,} to {stop:,}")
        array = host_empty((stop - start, *spec.shape), spec.dtype)
        return _read(path, first + start * spec.nbytes, array)

    def _column(self, spec: TensorSpec, rows: HostArray) -> Array:
        if spec.name not in self.names:
            return repeated(spec, self._log.marker.defaults[spec.name], len(rows))
        if not is_variable_spec(spec):
            return rows[spec.name].view(spec.dtype).copy()
        starts, stops = rows[spec.name].copy().view("<i8").reshape(-1, 2).T
        values = self.values(spec.name, int(starts[0]), int(stops[-1]))
        try:
            ragged = Ragged(values, np.append(starts, stops[-1]) - starts[0])
            return decode_text(ragged) if is_text(spec.dtype) else ragged
        except ValueError as error:
            raise FormatError(f"{self.label}: {quote(spec.name)} is damaged: {error}") from None

    def batch(self, start: int, stop: int) -> dict[str, Array]:
        """One or more rows, with all the log's columns."""
        columns: Mapping[str, TensorSpec] = self._log.marker.columns
        check_columns(self.label, self.row, self._log.marker)
        rows = self.rows(start, stop)
        return {name: self._column(spec, rows) for name, spec in columns.items()}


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
