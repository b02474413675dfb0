"""Walks through the tensors of a source, in the order of their bytes, in any format."""

import io
import math
import operator
import zlib
from collections import deque
from collections.abc import Awaitable, Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import AsyncExitStack
from dataclasses import replace
from functools import lru_cache
from typing import NamedTuple, TypeVar

import numpy as np

from .._core import (
    Array,
    DeviceError,
    EndOfTensors,
    FormatError,
    Index,
    Layout,
    LimitError,
    Limits,
    Region,
    StoredTensor,
    TruncatedError,
    advising,
    check_tensor_count,
    index_of,
    no_tensor,
    reasons,
    view_of,
)
from .._devices import Operand
from .._engine import (
    BUFFER_BYTES,
    SMALL_BYTES,
    Cursor,
    Destination,
    EndOfDataError,
    Transfer,
    check_tensor,
    read_tensors,
)
from .._formats import (
    DCP_METADATA,
    MANIFEST,
    NPY,
    ROWS,
    SAFETENSORS,
    SNIFF_BYTES,
    Format,
    Manifest,
    by_content,
    looks_like_index,
    npy_layout,
)
from .._io import Opener, RangeSource, Source, StreamSource
from .._native import Scan
from .._runtime import pace, scratch
from .distributed import open_distributed
from .headers import (
    check_fit,
    format_of,
    is_buffer,
    parse_header,
    sniff,
    sniff_further,
    trailer,
    truncated,
    with_source_name,
)
from .library import library_header
from .logs import RowsSource
from .runs import Run
from .sharded import open_sharded, open_split, read_json
from .shared import SharedValues
from .tiles import open_step

T = TypeVar("T")

TRAILING = "<trailing bytes>"
"""The name under which stray bytes are listed among the tensors that cannot be read."""
CACHED_HEADER_BYTES = 8 << 10
_ERROR = operator.attrgetter("error")
_LEAST_RECORD, _BLOCKS = 64, (512, 1024, 2048, 4096)
_NO_INDEX = index_of("", (), 0)
_COPIED_TENSORS = 256


@lru_cache(maxsize=64)
def cached_index(header: bytes, limits: Limits) -> Index:
    """That of a short safetensors header at offset 0. It is shared, so it must not be changed."""
    parser = SAFETENSORS.parse(0, None, limits)
    next(parser)
    parser.send(header[:8])
    try:
        parser.send(view_of(header)[8:])
    except StopIteration as stop:
        index: Index = stop.value
    return index


class Alike(NamedTuple):
    """Records that follow one another with one header, and have not been read."""

    first: StoredTensor
    number: int
    stride: int


def numbered(runs: Iterable[Alike]) -> Iterator[StoredTensor]:
    """Each record of a source, from all of its runs."""
    count = 0
    for first, number, stride in runs:
        for offset in range(first.start, first.start + number * stride, stride):
            yield StoredTensor.at(f"arr_{count}", first.layout, offset)
            count += 1


class RecordStream:
    """A source's records, front to back. A record is a header and its tensors: most files are one.

    It owns the source. With `no_overread`, a stream that cannot seek loses no byte beyond the
    records that were taken. With `names`, only those tensors will be asked for. With
    `skip_unreadable`, tensors that cannot be read are left out of `index`, and are no `omission`.
    With `tells_stray`, its owner looks at `stray` after the last record, so `peek` need not raise.
    With either, a log may lack shards, which are then among the `stray`.

    Attributes:
        opened: The source as it was given. `cursor` reads the one that offsets refer to.
        format: None until the first header has been read.
        index: What the current header says.
        pending: Its tensors that have not been taken.
        manifest: That of a checkpoint's step, if the source is one.
        count: How many tensors have been taken.
        boundary: Where the first record that has not been taken starts.
        stray: A message for each run of bytes that is neither a tensor's nor padding.
        padded: Padding follows the last tensor, as far as is known.
        apart: Tensors that its owner reads in a way of its own, so that `wants` refuses them.
        shared: The current record's values, if they lie in shared memory and have not been read.
        singly: Records are told apart by name, so none is taken in a run with others.
    """

    def __init__(
        self,
        transfer: Transfer,
        source: Source,
        expected: Format | None = None,
        *,
        no_overread: bool = False,
        names: Collection[str] | None = None,
        skip_unreadable: bool = False,
        tells_stray: bool = False,
    ) -> None:
        self.transfer = transfer
        self.opened = source
        self.format: Format | None = None
        self.pending: deque[StoredTensor] = deque()
        self.manifest: Manifest | None = None
        self.count, self.singly = 0, False
        self._expected = expected
        self._no_overread = no_overread
        self._names = names
        self._skip_unreadable = skip_unreadable and names is None
        self._tells_stray, self._with_gaps = tells_stray, tells_stray or skip_unreadable
        self.apart: Collection[str] = ()
        self.shared: SharedValues | None = None
        self.stray: list[str] = []
        self.padded = self._zeros = False
        self._cleanup: AsyncExitStack | None = None
        self._read_from(source)

    def _read_from(self, source: Source) -> None:
        horizon = 0 if source.size is None else math.inf
        self.source, self.cursor = source, Cursor(source, self.transfer.pool, horizon=horizon)
        self.index = index_of("", (), source.start) if source.start else _NO_INDEX
        self.boundary = self._end = source.start

    async def aclose(self) -> None:
        """Close the source, and whatever was opened through it."""
        await (self._cleanup or self.opened).aclose()

    def _on_close(self) -> AsyncExitStack:
        if self._cleanup is None:
            self._cleanup = AsyncExitStack()
            self._cleanup.push_async_callback(self.opened.aclose)
        return self._cleanup

    @property
    def repeats(self) -> bool:
        return self.format is not None and self.format.repeats

    @property
    def is_one_record(self) -> bool:
        """Whether the current header lists all that the source holds."""
        return not self.repeats or self.index.end == self.source.size

    async def make_seekable(self, purpose: str) -> RangeSource:
        """The source, as one that reads by ranges. Call this before anything is taken."""
        source = self.source
        if isinstance(source, StreamSource):
            if (ranges := await source.by_ranges(len(self.cursor.buffered))) is None:
                raise io.UnsupportedOperation(f"{source.label} cannot seek, which {purpose} needs")
            self._read_from(source := ranges)
        assert isinstance(source, RangeSource)
        return source

    async def begin(self) -> StoredTensor | None:
        """The first tensor. A source of no bytes is an error, so that it is not taken for empty."""
        stored = await self.peek()
        if self.format is None:
            start = self.source.start
            hint = f" from its position, {start:,}; to read from its start, seek(0) first"
            raise EndOfTensors(f"{self.source.label}: there is no data{hint if start else ''}")
        return stored

    async def peek(self) -> StoredTensor | None:
        """The next tensor, or None at a clean end."""
        await pace()
        if not self.pending:
            if self.shared is None:  # else its reference has been taken, and its header is next
                await self.finish_record()
            if self.format is None:
                await self._read_first_header()
            elif self.format.repeats:
                head = await self.cursor.need(SNIFF_BYTES)
                if head and (head[0] or not await self._only_zeros_follow()):
                    await self._read_header(self.format)
                elif head and not self._tells_stray:
                    self.require_all("pass skip_unreadable=True to load_dict or open_reader")
        return self.pending[0] if self.pending else None

    async def _only_zeros_follow(self) -> bool:
        """They end the records. Unless they are padding or a buffer's spare room, they are stray.

        Records have no count, so only its size tells padding from records that were lost.
        """
        source = self.source
        if self._zeros or not source.whole or source.size is None:
            return self._zeros
        for offset in range(self._end, source.size, BUFFER_BYTES):
            data = scratch(min(BUFFER_BYTES, source.size - offset))
            await self.cursor.read_ranges([(offset, data)])
            if np.frombuffer(data, np.uint8).any():
                return False
            await pace()
        zeros, used = source.size - self._end, self._end - source.start
        fills_a_block = any(zeros == -used % block for block in _BLOCKS)
        like_records = not zeros * self.count % used
        self.padded = (
            is_buffer(source) or zeros < _LEAST_RECORD or (fills_a_block and not like_records)
        )
        if not self.padded:
            self.stray.append(
                f"{source.label}: {zeros:,} bytes of zeros follow the record that ends at offset "
                f"{self._end:,}, as in an unfinished copy, so that record may be damaged too"
            )
        self._zeros = True
        return True

    async def check_end(self) -> None:
        """Go past the last tensor, and see what follows. In a stream, that waits for its end."""
        await self.finish_record()
        if not self.stray and not self.padded and await self.cursor.need(1):
            more = await trailer(self.cursor, self._end)
            self.stray += [more] if more else []
            self.padded = more is None

    def omission(
        self, way_round: str = "pass skip_unreadable=True", *, listed: bool = True
    ) -> FormatError | None:
        """The error for a call that wants all that the source holds, if it cannot have that.

        Without `listed`, a tensor in the index that cannot be read has had its own error.
        """
        index, faults = self.index, self.stray[:1]
        if self._skip_unreadable:
            return None
        errors = listed and any(map(_ERROR, index.tensors))
        if unreadable := index.unreadable if errors else index.left_out:
            faults.insert(0, f"{self.source.label}: tensor {reasons(unreadable)}")
        if not faults:
            return None
        error = FormatError(f"{'; '.join(faults)}; to read the rest, ")
        return advising(error, "skip_unreadable", way_round)

    def require_all(self, way_round: str = "pass skip_unreadable=True") -> None:
        if error := self.omission(way_round):
            raise error

    async def go_on_to_records(self) -> bool:
        """If messages or npy records follow a safetensors file, take it for the first message."""
        if self.format is not SAFETENSORS or self.source is not self.opened:
            return False
        head = await sniff(self.cursor)
        if follows := SAFETENSORS.recognises(head) or NPY.recognises(head):
            self.stray.clear()
            self._begin(NPY)
            self.count = 0
        return follows

    def no_tensor(self, names: Sequence[str], present: Collection[str]) -> str:
        return no_tensor(self.source.label, names, present, self.index.left_out)

    async def finish_record(self) -> None:
        """Skip what is left of the current header's tensors."""
        try:
            await self.cursor.advance_to(self._end)
        except EndOfDataError as end:
            raise self.truncated(end.offset) from None
        self.pending.clear()
        self.boundary, self.shared = self._end, None

    async def skip_to(self, end: int, format: Format) -> None:
        """Go on at `end`, after a message, with records of `format`."""
        if self.format is None:
            self._begin(format)
        self._end = end
        await self.finish_record()

    def truncated(self, end: int) -> TruncatedError:
        return truncated(self.source, self.index, end)

    async def _read_first_header(self) -> None:
        if isinstance(self.source, RowsSource):
            if self._expected not in (None, NPY):
                raise FormatError(
                    f"{self.source.label}: expected {self._expected.name}, found rows"
                )
            index = await (log := self.source).open(whole=not self._with_gaps)
            self._read_from(log)
            self.format, self.stray = ROWS, list(log.view.faults)
            self._accept(index)
        elif head := await sniff(self.cursor):
            format = await self._detect(head)
            if self.format is not None:
                return
            if format.needs_seeking:
                source = await self.make_seekable(format.name)
            self._begin(format)
            if format.has_library:
                self._accept(await library_header(self.transfer, source, format, self._on_close()))
            else:
                await self._read_header(format)
                if not format.repeats:
                    self.format = format_of(self.source, self.index, self._expected)
                    await self._join_parts(self.format)

    async def _join_parts(self, format: Format) -> None:
        first = self.source
        with with_source_name(first):
            names = format.other_parts(first.name, self.index)
        if names:
            assert isinstance(first, RangeSource)
            opened = first, self.index
            source, index = await open_split(
                self.transfer, opened, names, self._on_close(), self.stray.append
            )
            self.pending.clear()
            self._read_from(source)
            self._accept(index)

    async def _detect(self, head: bytes) -> Format:
        """The format. For a shard index or a manifest, this also opens the shards' headers."""
        try:
            with with_source_name(self.source):
                return by_content(head, self._expected)
        except FormatError:
            shardable = self._expected is None or self._expected.shardable
            distributed = self.source.name == DCP_METADATA
            if self.source.beside and shardable and (distributed or looks_like_index(head)):
                rest = self._names, self._on_close()
                if distributed:
                    source, index = await open_distributed(self.transfer, self.cursor, *rest)
                elif self.source.name == MANIFEST:
                    found = await read_json(self.transfer, self.cursor, Manifest.parse)
                    source, index = await open_step(self.transfer, self.source, found, *rest)
                    self.manifest = found
                else:
                    source, index = await open_sharded(
                        self.transfer, self.cursor, *rest, self.stray.append
                    )
                self._read_from(source)
                self.format = format_of(source, index, self._expected)
                self._accept(index)
                return self.format
            if (later := await sniff_further(self.cursor, self._expected)) is None:
                raise
            return later

    def _begin(self, format: Format) -> None:
        self.format = format
        if format.repeats and not self._no_overread:
            self.cursor.horizon = math.inf

    async def _read_header(self, format: Format) -> None:
        if not self.take_cached_header(whole=False):
            self._accept(await parse_header(self.transfer, self.cursor, format))
        self.cursor.horizon = max(self.cursor.horizon, self.index.end)
        tell = self.stray.append if self._names is None else None
        await check_fit(self.cursor, format, self.index, tell)

    def cached_record(self) -> StoredTensor | None:
        """The record that the buffer begins with, if its header needs no parsing."""
        cursor, format = self.cursor, self.format or self._expected
        known = format and format.parse_cached(cursor.buffered, self.transfer.limits)
        if not known:
            return None
        return StoredTensor.at(f"arr_{self.count}", known[1], cursor.position + known[0])

    def take_header(self, cached: StoredTensor) -> None:
        """Make what `cached_record` gave the pending tensor."""
        format = self.format or self._expected
        assert format is not None
        if self.format is None:
            self._begin(format)
        self.cursor.consume(cached.start - self.cursor.position)
        self._accept(index_of(format.name, (cached,), cached.end))

    def take_cached_header(self, *, whole: bool) -> bool:
        """Take the next header from the buffer, if it needs no parsing.

        With `whole`, its values must be there too.
        """
        cursor, stored = self.cursor, self.cached_record()
        if stored is None or (whole and stored.end > cursor.position + len(cursor.buffered)):
            return False
        self.take_header(stored)
        return True

    def list_next(self, header_bytes: int, layout: Layout) -> None:
        """Add to `pending` the record after the last, whose header was read apart."""
        name = f"arr_{self.count + len(self.pending)}"
        self.pending.append(StoredTensor.at(name, layout, self._end + header_bytes))
        self._end = self.pending[-1].end

    def take_cached_file_header(self) -> bool:
        """Take a stream's first header from the buffer, if it is of a format that is cached."""
        if self._expected is not SAFETENSORS:
            return self.take_cached_header(whole=False)
        data = self.cursor.buffered
        size = 8 + int.from_bytes(data[:8], "little")
        if size > min(len(data), CACHED_HEADER_BYTES):
            return False
        try:
            index = cached_index(bytes(data[:size]), self.transfer.limits)
        except (FormatError, LimitError):  # `peek` names the source
            return False
        self.format, self.cursor.horizon = SAFETENSORS, index.end
        self.cursor.consume(size)
        self._accept(index)
        return True

    def place_shared(self, end: int) -> None:
        """After a header whose values would reach to `end`: the next record follows it at once."""
        assert self.shared is not None
        self.shared.place(self.cursor.position, end)
        self._end = self.cursor.position

    async def read_values(
        self, tensors: Sequence[StoredTensor], destination: Destination, outs: Mapping[str, Operand]
    ) -> list[Array]:
        """As `read_tensors`, for all of the current record, wherever its values lie."""
        if self.shared is None:
            return await read_tensors(self.transfer, self.cursor, tensors, destination, outs)
        arrays = await self.shared.read(self.transfer, tensors, destination, outs)
        self.shared = None
        return arrays

    def copy_buffered(
        self, tensors: Sequence[StoredTensor], destination: Destination, origin: int = 0
    ) -> list[Array] | None:
        """Checked tensors that are small, plain and all in the buffer need no plan. Else None.

        Their offsets count from `origin`. The cursor stays where it is.
        """
        if not destination.takes_as_stored or len(tensors) > _COPIED_TENSORS:
            return None
        data, origin = self.cursor.buffered, origin - self.cursor.position
        arrays, total = [], 0
        for stored in tensors:
            _, (dtype, shape, nbytes, fortran), blob, offset, strides, _, _, swapped = stored
            at, total = origin + blob.offset + offset, total + nbytes
            inside = 0 <= at <= len(data) - nbytes and total <= SMALL_BYTES
            if not inside or blob.codec or strides or swapped:
                return None
            values = bytearray(data[at : at + nbytes])
            if blob.checksum is not None and blob.checksum != (zlib.crc32(values), 0, b""):
                return None
            arrays.append(np.ndarray(shape, dtype, values, 0, None, "F" if fortran else "C"))
        self.transfer.meter.add(total)
        return arrays

    async def read(self, tensors: Sequence[StoredTensor], destination: Destination) -> list[Array]:
        """As `read_tensors`, for the next ones of a stream."""
        if (arrays := self.copy_buffered(tensors, destination)) is None:
            return await read_tensors(self.transfer, self.cursor, tensors, destination)
        if tensors:
            self.cursor.consume(tensors[-1].end - self.cursor.position)
        return arrays

    def _accept(self, index: Index) -> None:
        if self.repeats and not index.tensors[0].name:
            named = index.tensors[0]._replace(name=f"arr_{self.count}")
            index = index_of(index.format, (named,), index.end)
        elif self._skip_unreadable and any(map(_ERROR, index.tensors)):
            tensors = [each for each in index.tensors if not each.error]
            stored = [each for each in index.stored if not each.error]
            index = replace(index, tensors=tensors, stored=stored, left_out=index.unreadable)
        self.index, self._end = index, index.end
        self.pending.extend(index.stored)

    def check(
        self,
        stored: StoredTensor,
        destination: Destination | None = None,
        region: Region | None = None,
    ) -> None:
        """Raise if this tensor may not be loaded. The others are not affected."""
        check_tensor(self.source, self.transfer.limits, stored, destination, region)

    def wants(self, stored: StoredTensor) -> bool:
        name = stored.name
        return (self._names is None or name in self._names) and name not in self.apart

    def passes(self, stored: StoredTensor, destination: Destination) -> bool:
        """Whether it is wanted and may be loaded. An error is left until this tensor's turn."""
        try:
            self.check(stored, destination)
        except (FormatError, LimitError, DeviceError, TypeError):
            return False
        return self.wants(stored)

    def check_count(self, count: int) -> None:
        with with_source_name(self.source):
            check_tensor_count(self.transfer.limits, count)

    @property
    def stride(self) -> int:
        """The bytes from the boundary to the end of the next tensor."""
        return self.pending[0].end - self.boundary

    def take(self) -> StoredTensor:
        """Count the next tensor as taken. Its bytes are not read."""
        stored = self.pending.popleft()
        self.count += 1
        self.boundary = stored.end if self.pending else self._end
        return stored

    def untake(self, stored: StoredTensor, boundary: int) -> None:
        """Undo the last `take`, before anything more is read."""
        self.pending.appendleft(stored)
        self.count, self.boundary = self.count - 1, boundary

    def take_read(self, runs: list[Run]) -> list[Run]:
        """Count as taken these records, which were read from the boundary on, past the cursor."""
        last, cursor = runs[-1], self.cursor
        self.pending.clear()
        self.count = last.index + last.count
        self.boundary = self._end = last.end
        if 0 <= last.end - cursor.position <= len(cursor.buffered):
            cursor.consume(last.end - cursor.position)
        self.transfer.meter.add(sum([run.count * run.layout.nbytes for run in runs]))
        return runs

    async def skip_run(self) -> Alike | None:
        """Skip the next record, and any buffered ones that are like it."""
        if await self.peek() is None:
            return None
        stride, first, more = self.stride, self.take(), 0
        data = self.cursor.buffered[first.end - self.cursor.position :]
        if self.repeats and len(data) >= stride:
            for count, header, nbytes in Scan(data, 0, len(data), len(data), 1).run_briefly():
                if (len(header) + nbytes, nbytes) == (stride, first.layout.nbytes):
                    more = count if npy_layout(header, self.transfer.limits) == first.layout else 0
            self.count += more
            self.boundary = self._end = self._end + more * stride
        return Alike(first, 1 + more, stride)

    async def read_index(self) -> Index:
        """Take all the tensors without reading them."""
        await self.begin()
        if not self.repeats:
            self.pending.clear()
            return self.index
        runs, tensors = [], []
        while run := await self.skip_run():
            runs.append(run)
            self.check_count(self.count)
        for stored in numbered(runs):
            tensors.append(stored)
            await pace()
        return index_of(self.index.format, tensors, self._end)

    async def buffer(self, stored: StoredTensor, nbytes: int) -> None:
        """Wait until the first `nbytes` of a tensor are in the cursor's buffer."""
        if self.shared is not None:
            return
        try:
            await self.cursor.advance_to(stored.start)
            held = len(await self.cursor.need(nbytes))
        except EndOfDataError as end:
            raise self.truncated(end.offset) from None
        if held < nbytes:
            raise self.truncated(stored.start + held)


async def with_records(
    transfer: Transfer,
    opener: Opener[Source],
    read: Callable[[RecordStream], Awaitable[T]],
    expected: Format | None = None,
    *,
    no_overread: bool = False,
    names: Collection[str] | None = None,
    skip_unreadable: bool = False,
) -> T:
    """Open a source, `read` from it, and close it, just after the last record that was taken."""
    source = await opener.open(transfer.proactor)
    records = RecordStream(
        transfer,
        source,
        expected,
        no_overread=no_overread,
        names=names,
        skip_unreadable=skip_unreadable,
    )
    try:
        result = await transfer.proactor.on_loop_if(not source.local, read, records)
        await transfer.drain()
        source.position = records.boundary
        return result
    finally:
        await records.aclose()
