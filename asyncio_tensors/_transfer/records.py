"""Walks through the tensors of a source, in the order of their bytes, in any format."""

import io
import math
from collections import deque
from collections.abc import Collection, Sequence
from contextlib import AsyncExitStack
from time import perf_counter

from .._core.dtypes import Array
from .._core.errors import DeviceError, EndOfTensors, FormatError, LimitError
from .._core.limits import check_tensor_count
from .._devices.base import Backend
from .._devices.operands import Operand
from .._formats import SAFETENSORS, by_content
from .._formats.base import SNIFF_BYTES, Extent, Format, Header, Layout
from .._formats.shards import looks_like_index
from .._runtime.pacing import SLICE_SECONDS, Pacer
from .._streams.base import Source
from .context import Transfer
from .cursor import SMALL_BYTES, Cursor, EndOfDataError
from .headers import blame, check_fit, library_header, parse_header, sniff_further, truncated
from .placement import Destination
from .runs import Alike, Run, count_alike, decode_run, numbered
from .sharded import open_sharded
from .tensors import check_extent, read_tensors

_RUNS_PER_BATCH = 128


def is_small(extent: Extent) -> bool:
    """Whether it is decoded straight from a cursor's buffer."""
    return extent.layout.nbytes <= SMALL_BYTES and extent.coding is None


class Records:
    """With `frugal`, a stream that cannot seek loses no byte beyond the records that were taken.

    Attributes:
        opened: The source as it was given. `source` is what the extents' offsets refer to.
        wanted: The only names that will be asked for, if that is known.
        pending: The tensors of the current header that have not been taken.
        boundary: Where the first record that has not been taken starts.
        recalled: The current header needed no parsing.
    """

    def __init__(
        self, transfer: Transfer, source: Source, expected: Format | None, *, frugal: bool
    ) -> None:
        self.transfer = transfer
        self.source = self.opened = source
        self.wanted: Collection[str] | None = None
        self._cleanup: AsyncExitStack | None = None
        self.format: Format | None = None
        self.header = Header([], [], source.start)
        self.pending: deque[Extent] = deque()
        self.boundary = source.start
        self._expected = expected
        self._frugal = frugal
        self._count = 0
        self._passed: Layout | None = None
        self.recalled = False
        self.pacer = Pacer()
        self.cursor = Cursor(source, transfer.pool, horizon=0 if source.size is None else math.inf)

    async def aclose(self) -> None:
        """Close the source, and whatever was opened through it."""
        if self._cleanup is None:
            await self.opened.aclose()
        else:
            await self._cleanup.aclose()

    def _on_close(self) -> AsyncExitStack:
        if self._cleanup is None:
            self._cleanup = AsyncExitStack()
            self._cleanup.push_async_callback(self.opened.aclose)
        return self._cleanup

    def _read_from(self, source: Source) -> None:
        self.source = source
        self.cursor = Cursor(source, self.transfer.pool, horizon=math.inf)

    async def make_seekable(self, purpose: str) -> None:
        """Call this before anything is taken."""
        if self.source.size is None:
            source = await self.source.by_ranges(len(self.cursor.buffered))
            if source is None:
                raise io.UnsupportedOperation(
                    f"{self.source.label} cannot seek, which {purpose} needs"
                )
            source.proactor = self.source.proactor
            self._read_from(source)
            self.header, self.boundary = Header([], [], source.start), source.start

    async def begin(self) -> Extent | None:
        """The first tensor. A source of no bytes is an error, so that it is not taken for empty."""
        extent = await self.upcoming()
        if self.format is None:
            start = self.source.start
            hint = f" from its position, {start:,}; to read from its start, seek(0) first"
            raise EndOfTensors(f"{self.source.label}: there is no data{hint if start else ''}")
        return extent

    async def upcoming(self) -> Extent | None:
        """The next tensor, or None at a clean end."""
        await self.pacer.step()
        if not self.pending:
            await self.finish_record()
            if self.format is None or self.format.repeats:
                await self._read_header()
        return self.pending[0] if self.pending else None

    async def finish_record(self) -> None:
        """Pass over what is left of the current header's tensors."""
        try:
            await self.cursor.advance_to(self.header.end)
        except EndOfDataError as end:
            raise truncated(self.source, self.header, end.offset) from None
        self.pending.clear()
        self.boundary = self.header.end

    async def _read_header(self) -> None:
        head = bytes((await self.cursor.need(SNIFF_BYTES))[:SNIFF_BYTES])
        if not head:
            return
        if self.format is None and await self._recognise(head):
            return
        assert self.format is not None
        self.recalled = self._recall(whole=False)
        if not self.recalled:
            self._accept(await parse_header(self.transfer, self.cursor, self.format))
        self.cursor.horizon = max(self.cursor.horizon, self.header.end)
        check_fit(self.source, self.format, self.header)

    async def _recognise(self, head: bytes) -> bool:
        """Choose the format. True if that has given the header too."""
        try:
            with blame(self.source):
                format = by_content(head, self._expected)
        except FormatError:
            indexed = self.source.beside and self._expected in (None, SAFETENSORS)
            if indexed and looks_like_index(head):
                source, joined = await open_sharded(
                    self.transfer, self.cursor, self.wanted, self._on_close()
                )
                self._read_from(source)
                self.format = SAFETENSORS
                self._accept(joined)
                return True
            if (later := await sniff_further(self.cursor, self._expected)) is None:
                raise
            format = later
        if format.needs_seeking:
            await self.make_seekable(format.name)
        self._begin(format)
        if format.has_library:
            self._accept(await library_header(self.transfer, self.source, format, self._on_close()))
        return format.has_library

    def _begin(self, format: Format) -> None:
        self.format = format
        if format.repeats and not self._frugal:
            self.cursor.horizon = math.inf

    def _recall(self, *, whole: bool) -> bool:
        """Take the next header from the buffer, if it needs no parsing.

        With `whole`, its values must be there too.
        """
        cursor = self.cursor
        known = self._again(cursor.buffered)
        if known is None or (whole and known[0] + known[1].nbytes > len(cursor.buffered)):
            return False
        cursor.consume(known[0])
        extents = [Extent("", known[1], cursor.position)]
        self._accept(Header(extents, extents, cursor.position + known[1].nbytes))
        return True

    def _accept(self, header: Header) -> None:
        assert self.format is not None
        if self.format.repeats:
            header.extents[0].name = f"arr_{self._count}"
        self.header = header
        self.pending.extend(header.stored)

    def check(self, extent: Extent, backend: Backend | None = None) -> None:
        """Raise if this tensor may not be loaded. The others are not affected."""
        check_extent(self.source, self.transfer.limits, extent, backend)

    def drop(self) -> Extent:
        """Count the next tensor as taken. Its bytes are passed over on the way to another's."""
        extent = self.pending.popleft()
        self._count += 1
        self.boundary = extent.offset + extent.layout.nbytes if self.pending else self.header.end
        return extent

    def _alike(self, extent: Extent) -> tuple[int, int]:
        """How many records like this one lie whole in the buffer, at least 1, and their size."""
        assert self.format is not None
        stride = extent.offset + extent.layout.nbytes - self.boundary
        if not self.format.repeats or extent.layout.nbytes + stride > len(self.cursor.buffered):
            return 1, stride
        return count_alike(self.cursor.buffered, extent.layout, stride, self._again), stride

    def _drop_run(self, count: int, stride: int) -> None:
        self.drop()
        if count > 1:
            self._count += count - 1
            self.boundary += (count - 1) * stride
            self.header = Header([], [], self.boundary)

    async def skip_run(self) -> Alike | None:
        """Pass over the next record, and any buffered ones that have the same header."""
        if (extent := await self.upcoming()) is None:
            return None
        count, stride = self._alike(extent)
        self._drop_run(count, stride)
        return Alike(extent, count, stride)

    def check_count(self, count: int) -> None:
        with blame(self.source):
            check_tensor_count(self.transfer.limits, count)

    async def count_ahead(self) -> None:
        """Refuse too many records before any takes memory, where their size hints at that."""
        size, most = self.source.size, self.transfer.limits.max_tensors
        if size is None:
            return
        ahead = Records(self.transfer, self.source, self.format, frugal=False)
        count, stride = 0, self.header.end - self.boundary
        while count + (size - ahead.boundary) // stride > most and (run := await ahead.skip_run()):
            count, stride = count + run.number, run.stride
            self.check_count(count)

    async def index(self) -> list[Extent]:
        """Take all the tensors without reading them, and give them as the file lists them."""
        await self.begin()
        assert self.format is not None
        if not self.format.repeats:
            self.pending.clear()
            return self.header.extents
        runs = []
        while run := await self.skip_run():
            runs.append(run)
            self.check_count(self._count)
        extents = []
        for extent in numbered(runs):
            extents.append(extent)
            await self.pacer.step()
        return extents

    async def buffer(self, extent: Extent, nbytes: int) -> None:
        """Wait until the first `nbytes` of a tensor are in the cursor's buffer."""
        try:
            await self.cursor.advance_to(extent.offset)
            held = len(await self.cursor.need(nbytes))
        except EndOfDataError as end:
            raise truncated(self.source, self.header, end.offset) from None
        if held < nbytes:
            raise truncated(self.source, self.header, extent.offset + held)

    def take_buffered(self, backend: Backend) -> list[Run]:
        """Decode onto the host the small tensors that lie whole in the buffer."""
        assert self.format is not None
        cursor, repeats = self.cursor, self.format.repeats
        runs: list[Run] = []
        deadline = perf_counter() + SLICE_SECONDS
        while self.pending and len(runs) < _RUNS_PER_BATCH:
            extent = self.pending[0]
            nbytes = extent.layout.nbytes
            if (
                extent.offset != cursor.position
                or not is_small(extent)
                or nbytes > len(cursor.buffered)
            ):
                break
            if not repeats or extent.layout is not self._passed:
                try:
                    self.check(extent, backend)
                except (FormatError, LimitError, DeviceError):
                    break  # it is raised when this tensor's turn comes
                self._passed = extent.layout
            count, stride = self._alike(extent)
            block = decode_run(cursor.buffered, extent.layout, count, stride)
            runs.append(
                Run(extent.name, self._count, count, extent.layout, block, self.boundary, stride)
            )
            self._drop_run(count, stride)
            cursor.consume(nbytes + (count - 1) * stride)
            self.transfer.meter.add(count * nbytes)
            if repeats and cursor.buffered and perf_counter() < deadline:  # it may have to parse
                self._recall(whole=True)
        return runs

    def take_arrived(self, backend: Backend) -> list[Run]:
        """As `take_buffered`, where the buffer begins with a header that has not been read."""
        if self.format is None:
            expected = self._expected
            if expected is None or not expected.recall(self.cursor.buffered, self.transfer.limits):
                return []
            self._begin(expected)
        return self.take_buffered(backend) if self._recall(whole=True) else []

    def _again(self, data: memoryview) -> tuple[int, Layout] | None:
        assert self.format is not None
        return self.format.recall(data, self.transfer.limits)

    async def read(
        self, extents: Sequence[Extent], outs: Sequence[Operand | None], destination: Destination
    ) -> list[Array]:
        """Read checked tensors, given in the order of their bytes, into `outs` or new arrays."""
        return await read_tensors(self.transfer, self.cursor, extents, outs, destination)
