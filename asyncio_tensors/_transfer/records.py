"""Walks through the tensors of a source, in the order of their bytes, in any format."""

import math
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from .._core.dtypes import Array
from .._core.errors import DeviceError, FormatError, LimitError, TruncatedError
from .._core.limits import check_tensor_bytes, check_tensor_count
from .._core.text import quote
from .._devices.base import Backend
from .._devices.operands import Operand
from .._formats import by_content
from .._formats.base import SNIFF_BYTES, Extent, Format, Header, Layout, Parser
from .._runtime.pacing import Pacer
from .._runtime.tasks import wait
from .._streams.base import Source
from .context import Transfer
from .cursor import SMALL_BYTES, Cursor, EndOfDataError
from .placement import Destination, await_producers, operand_part
from .plan import Plan
from .read import cut_short, read_plan
from .runs import Run, count_alike, decode_run

_PARSE_INLINE_BYTES = 8 << 10
_RUNS_PER_BATCH = 128


def _resume(parser: Parser, data: memoryview) -> tuple[int, int] | Header:
    try:
        return parser.send(data)
    except StopIteration as stop:
        header: Header = stop.value
        return header


class Records:
    """With `frugal`, a stream that cannot seek loses no byte beyond the records that were taken.

    Attributes:
        pending: The tensors of the current header that have not been taken.
        boundary: Where the first record that has not been taken starts.
    """

    def __init__(
        self, transfer: Transfer, source: Source, expected: Format | None, *, frugal: bool
    ) -> None:
        self.transfer = transfer
        self.source = source
        self.format: Format | None = None
        self.header = Header([], [], source.start)
        self.pending: deque[Extent] = deque()
        self.boundary = source.start
        self._expected = expected
        self._frugal = frugal
        self._count = 0
        self._pacer = Pacer()
        self.cursor = Cursor(source, transfer.pool, horizon=0 if source.size is None else math.inf)

    @contextmanager
    def blame(self, offset: int | None = None) -> Iterator[None]:
        """Put the source's name on the errors of code that does not know it."""
        try:
            yield
        except (FormatError, LimitError) as error:
            at = f" at offset {offset:,}" if offset else ""
            raise type(error)(f"{self.source.label}{at}: {error}") from None

    async def upcoming(self) -> Extent | None:
        """The next tensor, or None at a clean end."""
        await self._pacer.step()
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
            raise self._truncated(end.offset) from None
        self.pending.clear()
        self.boundary = self.header.end

    def _truncated(self, end: int) -> TruncatedError:
        cut = next(e for e in self.header.stored if e.offset + e.layout.nbytes > end)
        error = cut_short(self.source.label, cut.name, cut.offset, cut.layout.nbytes, end)
        if self.header.end > cut.offset + cut.layout.nbytes:
            return TruncatedError(f"{error}; the whole file has {self.header.end:,}")
        return error

    async def _read_header(self) -> None:
        cursor = self.cursor
        start = cursor.position
        head = await cursor.need(SNIFF_BYTES)
        if not head:
            return
        if self.format is None:
            with self.blame():
                self.format = by_content(bytes(head[:SNIFF_BYTES]), self._expected)
            if self.format.repeats and not self._frugal:
                cursor.horizon = math.inf
        if not self._recall():
            try:
                with self.blame(start):
                    self._accept(await self._parse(self.format, start))
            except EndOfDataError as cut:
                raise TruncatedError(
                    f"{self.source.label}: the data ends at offset {cut.offset:,}, inside the "
                    f"{self.format.name} header that starts at offset {start:,}"
                ) from None
        cursor.horizon = max(cursor.horizon, self.header.end)
        size, end = self.source.size, self.header.end
        if size is not None and end > size:
            raise self._truncated(size)
        if size is not None and end < size and self.source.whole and not self.format.repeats:
            raise FormatError(
                f"{self.source.label}: bytes follow the last tensor: expected {end:,} bytes, "
                f"found {size:,}"
            )

    async def _parse(self, format: Format, start: int) -> Header:
        parser = format.parse(start, self.transfer.limits)
        step: tuple[int, int] | Header = next(parser)
        while not isinstance(step, Header):
            data = await self.cursor.take(*step)
            if len(data) <= _PARSE_INLINE_BYTES:
                step = _resume(parser, data)
            else:  # it touches only the cursor's memory, so cancellation need not wait for it
                step = await wait(self.transfer.proactor.waiters.submit(_resume, parser, data))
        return step

    def _recall(self) -> bool:
        """Take the next header from the buffer, if it needs no parsing."""
        assert self.format is not None
        cursor = self.cursor
        known = self.format.recall(cursor.buffered, self.transfer.limits)
        if known is None:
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
        label, name = self.source.label, extent.name
        if extent.refusal is not None:
            raise FormatError(f"{label}: tensor {quote(name)} {extent.refusal}")
        try:
            verified = self.source.size is not None
            check_tensor_bytes(self.transfer.limits, name, extent.layout.nbytes, verified=verified)
            if backend is not None:
                backend.holds(extent.layout.dtype)
        except LimitError as error:
            raise LimitError(f"{label}: {error}") from None
        except DeviceError as error:
            raise DeviceError(f"{label}: tensor {quote(name)}: {error}") from None

    def drop(self) -> Extent:
        """Count the next tensor as taken. Its bytes are passed over when something else is read."""
        extent = self.pending.popleft()
        self._count += 1
        self.boundary = extent.offset + extent.layout.nbytes
        return extent

    async def index(self) -> list[Extent]:
        """Take all the remaining tensors without reading them. The source must be able to seek."""
        extents = []
        while await self.upcoming() is not None:
            extents.append(self.drop())
            with self.blame():
                check_tensor_count(self.transfer.limits, len(extents))
        return extents

    async def buffer(self, extent: Extent, nbytes: int) -> None:
        """Wait until the first `nbytes` of a tensor are in the cursor's buffer."""
        try:
            await self.cursor.advance_to(extent.offset)
            held = len(await self.cursor.need(nbytes))
        except EndOfDataError as end:
            raise self._truncated(end.offset) from None
        if held < nbytes:
            raise self._truncated(extent.offset + held)

    def take_buffered(self, backend: Backend) -> list[Run]:
        """Decode onto the host the small tensors that lie whole in the buffer."""
        assert self.format is not None
        cursor, repeats = self.cursor, self.format.repeats
        runs: list[Run] = []
        while self.pending and len(runs) < _RUNS_PER_BATCH:
            extent = self.pending[0]
            nbytes = extent.layout.nbytes
            if extent.offset != cursor.position or nbytes > min(SMALL_BYTES, len(cursor.buffered)):
                break
            try:
                self.check(extent, backend)
            except (FormatError, LimitError, DeviceError):
                break  # it is raised when this tensor's turn comes
            start, index = self.boundary, self._count
            stride = extent.offset + nbytes - start
            count = (
                count_alike(cursor.buffered, extent.layout, stride, self._again) if repeats else 1
            )
            block = decode_run(cursor.buffered, extent.layout, count, stride)
            runs.append(Run(extent.name, index, count, extent.layout, block, start, stride))
            self.drop()
            cursor.consume(nbytes + (count - 1) * stride)
            self._count, self.boundary = index + count, cursor.position
            self.transfer.meter.add(count * nbytes)
            if repeats:
                self.header = Header([], [], cursor.position)
                self._recall_if_whole()
        return runs

    def _again(self, data: memoryview) -> tuple[int, Layout] | None:
        assert self.format is not None
        return self.format.recall(data, self.transfer.limits)

    def _recall_if_whole(self) -> None:
        known = self._again(self.cursor.buffered)
        if known is not None and known[0] + known[1].nbytes <= len(self.cursor.buffered):
            self._recall()

    async def read(
        self, extents: Sequence[Extent], outs: Sequence[Operand | None], destination: Destination
    ) -> list[Array]:
        """Read checked tensors, given in the order of their bytes, into `outs` or new arrays."""
        fresh = [e.layout for e, out in zip(extents, outs, strict=True) if out is None]
        arrays = await destination.allocate(self.transfer, fresh)
        await await_producers(self.transfer, [out for out in outs if out is not None])
        return await self.fill(extents, outs, destination, arrays)

    async def fill(
        self,
        extents: Sequence[Extent],
        outs: Sequence[Operand | None],
        destination: Destination,
        fresh: Sequence[Array],
    ) -> list[Array]:
        """The part of `read` that moves bytes. `fresh` has an array for each None in `outs`."""
        plan, results, arrays = Plan(), [], iter(fresh)
        for extent, out in zip(extents, outs, strict=True):
            if out is None:
                results.append(next(arrays))
                plan.add(destination.part(extent.offset, results[-1], extent.layout, extent.name))
            else:
                results.append(out.array)
                plan.add(operand_part(extent.offset, out, extent.layout, extent.name))
            await self._pacer.step()
        await read_plan(self.transfer, self.cursor, plan, self.transfer.meter.add)
        return results
