"""Where a dataset's rows lie. All of it is plain data, and can be pickled."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import numpy.typing as npt

from .._core import (
    DType,
    StoredTensor,
    TensorSpec,
    is_text,
    is_variable_spec,
    quote,
    quote_path,
    yield_gil,
)
from .._formats import value_spec
from .._io import Version, split_url, url_label

Indices: TypeAlias = npt.NDArray[np.int64]

_EDGE: DType = np.dtype("<i8")


class Stamp(NamedTuple):
    """What a local file was like when it was scanned.

    Attributes:
        inode: Its number and its ctime.
        mtime: None for a file that may grow past `size`.
        sample: A checksum of the first and last of the bytes from `start` to `size`. It stands in
            for the inode, which differs on another machine, or after a `chmod`.
    """

    size: int
    mtime: int | None
    inode: tuple[int, int]
    start: int
    sample: int


def without_secrets(url: str) -> str:
    root, path, _ = split_url(url)
    scheme, _, authority = root.partition("://")
    return f"{scheme}://{authority.rpartition('@')[2]}{path}"


@dataclass(frozen=True, slots=True, repr=False)
class Log:
    """A log's folder, and its marker's id."""

    where: str
    local: bool
    id: str | None

    def __reduce__(self) -> tuple[Any, ...]:
        return Log, (self.where if self.local else without_secrets(self.where), self.local, self.id)


@dataclass(slots=True, eq=False)
class LogShard:
    """The rows that a log's shard had at the scan.

    Attributes:
        sample: A checksum of the end of those rows.
        block_rows: How many are verified at a time. None if they have no checksums.
        verified: A version of its files, and which blocks were found to be whole in that.
    """

    log: Log
    number: int
    offset: int
    row: DType
    start: int
    count: int
    sample: int
    block_rows: int | None
    verified: tuple[object, npt.NDArray[np.bool_]] | None = None


class Committed(NamedTuple):
    """The first `size` bytes of the file `name` of a log, which may grow."""

    shard: LogShard
    name: str
    size: int


@dataclass(frozen=True, slots=True, eq=False, repr=False)
class File:
    """An absolute path or a URL, and the version of it that was scanned."""

    where: str
    version: Stamp | Version | Committed

    @property
    def shard(self) -> LogShard | None:
        return self.version.shard if isinstance(self.version, Committed) else None

    @property
    def local(self) -> bool:
        version = self.version
        return version.shard.log.local if isinstance(version, Committed) else type(version) is Stamp

    @property
    def label(self) -> str:
        return quote_path(self.where) if self.local else url_label(self.where)

    def __reduce__(self) -> tuple[Any, ...]:
        return File, (self.where if self.local else without_secrets(self.where), self.version)


class Coded(NamedTuple):
    """A tensor whose rows do not lie in its file as they are.

    Attributes:
        chunk_rows: If only the format's library can read it, how many rows that decodes at once.
            Its codec then lacks `read`, which belongs to an open file.
        constant: Its bytes, for a column that the file lacks.
    """

    tensor: StoredTensor
    chunk_rows: int = 0
    constant: bytes | None = None


@dataclass(slots=True, eq=False)
class Unit:
    """A blob that has a checksum, by one of the tensors in it.

    Attributes:
        verified: The version of its file in which it was last found to be whole.
    """

    file: File
    tensor: StoredTensor
    verified: object = None


@dataclass(frozen=True, slots=True, eq=False)
class Segment:
    """Rows `first` to `first + rows` of a tensor whose row i begins at `offset + i * stride`.

    That is in its file; or if it is `coded`, among its decoded bytes.

    Attributes:
        values: For a column of varying length, its values. Each row is then two integers of the
            dtype `edge`, which say where it starts and stops among them; for text with axes, one
            more than it has strings.
        all_rows: How many rows it would have if it had never been cut. Set where there is a `unit`.
    """

    file: File
    offset: int
    stride: int
    rows: int
    first: int = 0
    coded: Coded | None = None
    values: "Segment | None" = None
    edge: DType = _EDGE
    unit: Unit | None = None
    all_rows: int = 0


class Column:
    """Rows of one dtype and shape, across segments.

    Attributes:
        spec: That of one row.
        stored: That of what its segments hold for a row.
        starts: The number of each segment's first row, and then the number of rows.
        values: If rows vary in length, the column of their values.
        value_starts, value_counts: For each segment, where its values are among those.
    """

    def __init__(self, spec: TensorSpec, segments: Sequence[Segment]) -> None:
        self.spec = self.stored = spec
        self.segments = [segment for segment in segments if segment.rows]
        self.starts: Indices = np.cumsum([0, *(s.rows for s in self.segments)], dtype=np.int64)
        self.values: Column | None = None
        values = [segment.values for segment in self.segments if segment.values]
        if is_variable_spec(spec):
            edges = 1 + (math.prod(spec.shape) if is_text(spec.dtype) else 1)
            self.stored = TensorSpec(spec.name, segments[0].edge if segments else _EDGE, edges)
            self.values = Column(value_spec(spec), values)
            self.value_starts: Indices = np.cumsum([0, *(s.rows for s in values)], dtype=np.int64)
            self.value_counts = np.diff(self.value_starts)
        self.width = self.stored.nbytes
        self.remote = not all(segment.file.local for segment in (*self.segments, *values))
        self.checksummed = any(segment.unit for segment in (*self.segments, *values))

    def __len__(self) -> int:
        return int(self.starts[-1])

    @property
    def row_bytes(self) -> int:
        """The size of a row; of an average one, if they vary."""
        if self.values is None:
            return self.width
        pairs = zip(self.value_counts.tolist(), self.segments, strict=True)
        means = [n / (s.first + s.rows) if s.stride else n for n, s in pairs]
        return self.width + int(self.values.width * sum(means) / max(1, len(means)))

    def cut(self, start: int, stop: int) -> "Column":
        if start >= stop:
            return Column(self.spec, [])
        low, high = (np.searchsorted(self.starts, [start, stop - 1], "right") - 1).tolist()
        kept = self.segments[low : high + 1]
        kept[-1] = replace(kept[-1], rows=stop - int(self.starts[high]))
        skip = start - int(self.starts[low])
        kept[0] = replace(kept[0], first=kept[0].first + skip, rows=kept[0].rows - skip)
        return Column(self.spec, kept)


def files_of(columns: Sequence[Column]) -> Iterator[File]:
    """Those that hold their rows or values, with repeats."""
    for column in columns:
        for segment in column.segments:
            yield from (each.file for each in (segment, segment.values) if each)
            yield_gil()


def windows(columns: Sequence[Column], length: int, step: int) -> list[Column]:
    """Columns whose rows are `length` of these, `step` apart, each within one segment."""
    edges = sorted({edge for column in columns for edge in column.starts.tolist()})
    result = []
    for column in columns:
        spec, segments = column.spec, []
        if column.values is not None:
            raise ValueError(f"column {quote(spec.name)} varies in length, and has no windows")
        for start, stop in pairwise(edges):
            [each] = column.cut(start, stop).segments
            if each.coded or each.stride != column.width:
                raise ValueError(
                    f"{each.file.label}: windows need the rows of {quote(spec.name)} to lie end to "
                    "end, uncompressed and in C order"
                )
            offset, count = each.offset + each.first * each.stride, (each.rows - length) // step + 1
            own = Segment(each.file, offset, step * each.stride, max(0, count), unit=each.unit)
            segments.append(replace(own, all_rows=max(1, (each.all_rows - length) // step + 1)))
        result.append(Column(TensorSpec(spec.name, spec.dtype, (length, *spec.shape)), segments))
    return result
