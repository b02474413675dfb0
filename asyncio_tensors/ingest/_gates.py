"""What a server and a client each add to the library's reader."""

import math
from collections import deque
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from time import monotonic
from typing import Any

import numpy as np

from .._core.dtypes import HostArray
from .._core.text import quote
from .._formats.base import SNIFF_BYTES, Layout
from .._runtime.memory import HUGE_PAGE, mapped_bytes
from .._transfer.cursor import SMALL_BYTES, Cursor
from .._transfer.gate import Gate
from ._bounds import Budget
from ._stats import Counters
from ._wire import Wire

_ERROR = b"ERROR "
_REASON_BYTES = 4096
_DRAIN_BYTES = 16 << 20
"""More than the kernel holds for one connection: a client that sends more was not finishing."""


def error_line(reason: str) -> bytes:
    """What a server sends in place of a record. No reader of npy can take it for a reply."""
    text = " ".join(reason.split()).encode(errors="replace")[: _REASON_BYTES // 2]
    return (_ERROR + text).ljust(SNIFF_BYTES) + b"\n"


class WireGate(Gate):
    def __init__(self, wire: Wire) -> None:
        self.wire = wire
        self.pacer = wire.pacer
        self.watchable = wire.watchable

    async def watch(self, arrived: Callable[[], bool]) -> None:
        await self.wire.watch(arrived)

    def receive_now(self, view: memoryview) -> int:
        return self.wire.receive_now(view)


class ClientGate(WireGate):
    """Raises the server's `error_line`."""

    async def next_record(self, cursor: Cursor) -> bool:
        if (await cursor.need(len(_ERROR)))[: len(_ERROR)] != _ERROR:
            return True
        line, held = b"", -1
        while b"\n" not in line and held < len(line) < _REASON_BYTES:
            held, line = len(line), bytes(await cursor.need(len(line) + 1))
        reason = line[len(_ERROR) :].partition(b"\n")[0].decode(errors="replace").strip()
        raise ConnectionAbortedError(
            f"{self.wire.label} ended the connection: {quote(reason, _REASON_BYTES)}"
        )


class ServerGate(WireGate):
    """Small tensors live within the connection's windows.

    Each large one borrows its size from `memory`, until the handler asks for the next.

    Attributes:
        ended: No more records will come.
    """

    earnest = SMALL_BYTES // 4  # a header alone must not tie up memory

    def __init__(
        self, wire: Wire, window: int, memory: Budget, counters: Counters, *, watch: bool
    ) -> None:
        super().__init__(wire)
        self.window = window
        self.watchable &= watch
        self.ended = False
        self._memory = memory
        self._counters = counters
        self._loans: deque[tuple[int, int]] = deque()
        self._last_start = math.inf

    def host_array(self, layout: Layout) -> HostArray | None:
        """While many are held, each gets a mapping; a heap would keep more than their sum."""
        if layout.nbytes >= HUGE_PAGE or 16 * self._memory.lent < self._memory.limit:
            return None
        order: Any = "F" if layout.fortran else "C"
        return np.ndarray(layout.shape, layout.dtype, mapped_bytes(layout.nbytes), order=order)

    async def next_record(self, cursor: Cursor) -> bool:
        wire = self.wire
        if wire.draining:
            self._last_start = min(self._last_start, cursor.position + _DRAIN_BYTES)
        self.ended = cursor.position > self._last_start
        wire.incoming.renew()
        if not self.ended and not cursor.buffered:
            wire.between = True
            self.ended = not await cursor.need(1)
            wire.between = False
        return not self.ended

    def receive_now(self, view: memoryview) -> int:
        count = self.wire.receive_now(view)
        self.ended = not count
        return count

    @asynccontextmanager
    async def admit(self, nbytes: int, mark: int) -> AsyncIterator[None]:
        await self._memory.take(nbytes)
        try:
            yield
        except BaseException:
            self._memory.change(lent=-nbytes)
            raise
        self._loans.append((nbytes, mark))

    def count(self, tensors: int, nbytes: int) -> None:
        self._counters.took(tensors, nbytes)

    def release(self, mark: float) -> None:
        while self._loans and self._loans[0][1] <= mark:
            self._memory.change(lent=-self._loans.popleft()[0])

    def set_wanted(self, wanted: bool) -> None:
        self.wire.wanted_since = monotonic() if wanted else None
