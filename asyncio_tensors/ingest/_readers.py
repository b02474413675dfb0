"""The library's reader over a wire, with what a server and a client each add to it."""

import math
from collections import deque
from dataclasses import dataclass, field
from time import monotonic
from typing import Any

import numpy as np

from .._api.call import Call
from .._api.devices import DeviceLike
from .._api.reader import READ_AHEAD_BYTES, Reader
from .._core.dtypes import Array
from .._core.text import quote
from .._devices.host import HOST
from .._devices.operands import Operand
from .._formats.base import SNIFF_BYTES, Extent, Layout
from .._runtime.memory import HUGE_PAGE, mapped_bytes
from .._runtime.pacing import Pacer
from .._streams.opener import at_once
from .._transfer.cursor import SMALL_BYTES, Cursor
from .._transfer.placement import Destination
from .._transfer.read_ahead import ReadAhead
from .._transfer.records import Records
from .._transfer.runs import Run
from ._bounds import Budget
from ._stats import Counters
from ._wire import Wire, WireSource

_ERROR = b"ERROR "
_REASON_BYTES = 4096
_DRAIN_BYTES = 16 << 20
"""More than the kernel holds for one connection: a client that sends more was not finishing."""

WINDOWS_PER_CONNECTION = 4
"""The buffer, two that are decoded and waiting, and the one that the handler is taking from."""


def error_line(reason: str) -> bytes:
    """What a server sends in place of a record. No reader of npy can take it for a reply."""
    text = " ".join(reason.split()).encode(errors="replace")[: _REASON_BYTES // 2]
    return (_ERROR + text).ljust(SNIFF_BYTES) + b"\n"


class _ClientRecords(Records):
    async def upcoming(self) -> Extent | None:
        if not self.pending:
            await self.finish_record()
            if (await self.cursor.need(len(_ERROR)))[: len(_ERROR)] == _ERROR:
                line, held = b"", -1
                while b"\n" not in line and held < len(line) < _REASON_BYTES:
                    held, line = len(line), bytes(await self.cursor.need(len(line) + 1))
                reason = line[len(_ERROR) :].partition(b"\n")[0].decode(errors="replace").strip()
                raise ConnectionAbortedError(
                    f"{self.source.label} ended the connection: {quote(reason, _REASON_BYTES)}"
                )
        return await super().upcoming()


class ClientReader(Reader):
    def __init__(self, call: Call, wire: Wire, device: DeviceLike) -> None:
        super().__init__(call, at_once(lambda: WireSource(wire)), device, "npy", READ_AHEAD_BYTES)

    async def _open(self) -> None:
        await super()._open()
        plain = self._ahead.records
        self._ahead.records = _ClientRecords(
            plain.transfer, plain.source, self._format, frugal=False
        )


class _NarrowCursor(Cursor):
    widest: int

    async def need(self, nbytes: int) -> memoryview:
        self._window = min(self._window, self.widest)
        return await super().need(nbytes)


class _ServerRecords(Records):
    wire: Wire
    _last_start = math.inf

    async def upcoming(self) -> Extent | None:
        if not self.pending:
            await self.finish_record()
            wire, cursor = self.wire, self.cursor
            if wire.draining:
                self._last_start = min(self._last_start, cursor.position + _DRAIN_BYTES)
            if cursor.position > self._last_start:
                return None
            wire.incoming.renew()
            if not cursor.buffered:
                wire.between = True
                if not await cursor.need(1):
                    return None
                wire.between = False
        return await super().upcoming()


@dataclass(frozen=True, slots=True)
class _CrowdedHost(Destination):
    """While many tensors are held, each gets a mapping; a heap would keep more than their sum."""

    memory: Budget = field(kw_only=True)

    def _empty(self, layout: Layout) -> Array:
        if not SMALL_BYTES < layout.nbytes < HUGE_PAGE or 16 * self.memory.lent < self.memory.limit:
            return Destination._empty(self, layout)
        order: Any = "F" if layout.fortran else "C"
        return np.ndarray(layout.shape, layout.dtype, mapped_bytes(layout.nbytes), order=order)


class _ServerReadAhead(ReadAhead):
    """Small tensors live within the connection's windows. Each large one borrows its size.

    Attributes:
        loans: Each one's size, and the value of `consumed` once its tensor has been handed out.
    """

    memory: Budget
    counters: Counters
    loans: deque[tuple[int, int]]
    _loan = 0

    async def _read_large(self, extent: Extent) -> None:
        await self.buffer(extent, SMALL_BYTES // 4)  # a header alone must not tie up memory
        await self.memory.take(extent.layout.nbytes)
        self._loan = extent.layout.nbytes
        try:
            await super()._read_large(extent)
        finally:
            self.memory.change(lent=-self._loan)
            self._loan = 0

    def _publish(self, runs: list[Run]) -> None:
        if self._loan:
            self.loans.append((self._loan, self.produced + 1))
            self._loan = 0
        tensors = sum(run.count for run in runs)
        self.counters.add(tensors=tensors, bytes=sum(r.count * r.layout.nbytes for r in runs))
        super()._publish(runs)

    async def read_into(self, extent: Extent, out: Operand) -> None:
        await super().read_into(extent, out)
        self.counters.add(tensors=1, bytes=extent.layout.nbytes)

    def repay(self, consumed: float) -> None:
        while self.loans and self.loans[0][1] <= consumed:
            self.memory.change(lent=-self.loans.popleft()[0])


class ServerReader(Reader):
    """A large tensor counts against the budget until the handler asks for the next one."""

    _ahead: _ServerReadAhead

    def __init__(
        self,
        call: Call,
        wire: Wire,
        device: DeviceLike,
        window: int,
        memory: Budget,
        counters: Counters,
    ) -> None:
        super().__init__(call, at_once(lambda: WireSource(wire)), device, "npy", window)
        self._wire = wire
        self._memory = memory
        self._counters = counters

    async def _open(self) -> None:
        await super()._open()
        plain = self._ahead
        transfer, source = plain.records.transfer, plain.records.source
        records = _ServerRecords(transfer, source, self._format, frugal=False)
        records.wire, records._pacer = self._wire, self._wire.pacer
        cursor = records.cursor = _NarrowCursor(source, transfer.pool, horizon=math.inf)
        cursor.widest = self._budget
        destination = plain.destination
        if destination.backend is HOST:
            destination = _CrowdedHost(HOST, memory=self._memory)
        ahead = self._ahead = _ServerReadAhead(records, destination, 2 * self._budget, plain.signal)
        ahead.memory, ahead.counters, ahead.loans = self._memory, self._counters, deque()

    async def _front(self, **how: Any) -> Run | Extent | None:
        self._ahead.repay(self._ahead.consumed)
        self._wire.wanted_since = monotonic()
        if not self._ahead.ready and not self._ahead.ended and self._ahead.failure is None:
            self._pacer = Pacer()  # the wait that follows gives way
        try:
            return await super()._front(**how)
        finally:
            self._wire.wanted_since = None

    async def _close(self, error: BaseException | None) -> None:
        try:
            await super()._close(error)
        finally:
            self._ahead.repay(math.inf)
