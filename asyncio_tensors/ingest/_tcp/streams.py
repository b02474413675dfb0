"""The library's reader and writer over a connection, with a server's or a client's flow control."""

import math
from collections import deque
from collections.abc import Awaitable, Callable
from functools import partial, wraps
from time import monotonic
from typing import Any

from ..._api import DeviceLike, Operation, ProactorPool, Reader, Writer
from ..._core import quote
from ..._engine import SMALL_BYTES, Cursor
from ..._formats import SNIFF_BYTES, WriteOptions
from ..._io import Inbox, Sink, StreamSource, Writing, at_once
from ..._reading import READ_AHEAD_BYTES, FlowControl, Run
from ..._runtime import Place, Proactor, pace
from ..._writing import Target
from .._faults import Counters, blame
from .._memory import Loan, Memory
from .connection import Connection
from .local import LocalConnection
from .sharing import SharingWriter

_ERROR = b"ERROR "
_REASON_BYTES = 4096
_DRAIN_BYTES = 16 << 20
"""More than the kernel holds for one connection: a client that sends more was not finishing."""


def error_line(reason: str) -> bytes:
    """What a server sends in place of a record. No reader of npy can take it for a reply."""
    text = " ".join(reason.split()).encode(errors="replace")[: _REASON_BYTES // 2]
    return (_ERROR + text).ljust(SNIFF_BYTES) + b"\n"


class ConnectionFlow(FlowControl):
    mixed = True

    def __init__(self, connection: Connection) -> None:
        self.connection = connection
        self.watchable = connection.watchable

    @property
    def inbox(self) -> Inbox | None:
        return self.connection.inbox

    async def watch(self, arrived: Callable[[], bool]) -> None:
        await self.connection.watch(arrived)

    def receive_now(self, view: memoryview) -> int:
        return self.connection.receive_now(view)

    def raised(self, error: Exception) -> None:
        """The reader has raised this to its consumer."""


class ClientFlow(ConnectionFlow):
    """A client's flow control, which raises the server's `error_line`.

    Attributes:
        told: The reader has raised what ended the connection.
    """

    def __init__(self, connection: Connection) -> None:
        super().__init__(connection)
        self.told = False
        self._read_at = monotonic()

    @property
    def unanswered(self) -> bool:
        """Whether the client has written since it last read."""
        return self.connection.has_sent_since(self._read_at)

    def set_wanted(self, wanted: bool) -> None:
        if not wanted:
            self._read_at = monotonic()

    def raised(self, error: Exception) -> None:
        self.told |= isinstance(error, ConnectionError)

    async def next_record(self, cursor: Cursor) -> bool:
        if (await cursor.need(len(_ERROR)))[: len(_ERROR)] != _ERROR:
            return True
        line, held = b"", -1
        while b"\n" not in line and held < len(line) < _REASON_BYTES:
            held, line = len(line), bytes(await cursor.need(len(line) + 1))
        reason = line[len(_ERROR) :].partition(b"\n")[0].decode(errors="replace").strip()
        raise ConnectionAbortedError(
            f"{self.connection.label} ended the connection: {quote(reason, _REASON_BYTES)}"
        )


class ServerFlow(ConnectionFlow):
    """A server's backpressure. Small tensors live within the connection's windows.

    Each large one borrows its size from `memory`, until the handler asks for the next.

    Attributes:
        ended: No more records will come.
        cut_off: The client was still sending when the server stopped taking records.
    """

    min_bytes_before_alloc = SMALL_BYTES // 4  # a header alone must not tie up memory

    def __init__(
        self,
        connection: Connection,
        window: int,
        memory: Memory,
        counters: Counters,
        *,
        watch: bool,
    ) -> None:
        super().__init__(connection)
        self.window = window
        self.large_read_ahead = min(READ_AHEAD_BYTES, memory.limit // 64)
        self.watchable &= watch
        self.ended = self.cut_off = False
        self._memory = memory
        self._counters = counters
        self._loans: deque[tuple[Loan, int]] = deque()
        self._borrowed: Loan | None = None
        self._last_start = math.inf

    async def next_record(self, cursor: Cursor) -> bool:
        connection = self.connection
        # Shared memory holds a number of records, as the kernel holds a number of bytes.
        position = cursor.position + (SMALL_BYTES * self.inbox.claimed if self.inbox else 0)
        if connection.draining:
            self._last_start = min(self._last_start, position + _DRAIN_BYTES)
        if position > self._last_start:
            self.ended = True
            self.cut_off |= cursor.available() > 0
        connection.incoming.renew()
        if not self.ended and not cursor.buffered:
            connection.between = True
            self.ended = not await cursor.need(1)
            connection.between = False
        return not self.ended

    def raised(self, error: Exception) -> None:
        blame(error, self.connection.label)

    def receive_now(self, view: memoryview) -> int:
        count = self.connection.receive_now(view)
        self.ended = not count
        return count

    @property
    def crowded(self) -> bool:
        return 16 * self._memory.lent >= self._memory.limit

    async def borrow(self, nbytes: int) -> None:
        self._borrowed = self._memory.try_borrow(nbytes)
        if self._borrowed is None:
            began = monotonic()
            self._borrowed = await self._memory.borrow(nbytes)
            self._set_queued(monotonic() - began)

    def _set_queued(self, seconds: float) -> None:
        for allowance in (self.connection.incoming, self.connection.outgoing):
            allowance.queued(seconds, self._memory.waiting)

    def lend(self, nbytes: int) -> bool:
        if not (self.connection.draining or (nbytes and (self.crowded or self._memory.waiting()))):
            self._borrowed = self._memory.try_borrow(nbytes) if nbytes else self._memory.no_loan
        return self._borrowed is not None

    def keep(self, mark: int, nbytes: int) -> None:
        assert self._borrowed is not None
        kept, self._borrowed = self._borrowed.split(nbytes)
        self._loans.append((kept, mark))

    def repay(self, mark: int | None) -> None:
        loan, self._borrowed = self._borrowed, None
        assert loan is not None
        if mark is None:
            loan.repay()
        else:
            self._loans.append((loan, mark))

    def count(self, tensors: int, nbytes: int) -> None:
        self._counters.took(tensors, nbytes)

    def release(self, mark: float) -> None:
        while self._loans and self._loans[0][1] <= mark:
            self._loans.popleft()[0].repay()
            if not self._loans and self._borrowed is None:
                self._set_queued(0)

    def set_wanted(self, wanted: bool) -> None:
        self.connection.wanted_since = monotonic() if wanted else None


class _ConnectionSource(StreamSource):
    def __init__(self, connection: Connection, proactor: Proactor) -> None:
        super().__init__(connection.label, proactor)
        self._connection = connection

    @property
    def fd(self) -> int | None:
        return self._connection.fileno() if self._connection.watchable else None

    def own_error(self, error: OSError) -> OSError:
        return self._connection.gone(error) if isinstance(error, ConnectionError) else error

    def available(self) -> int:
        return self._connection.available()

    async def readinto(self, view: memoryview) -> int:
        return await self.scatter([view])

    async def scatter(self, views: list[memoryview]) -> int:
        await pace()
        return await self._connection.receive(*views)


class _ConnectionSink(Sink):
    """A connection as a sink. Closing its writer tells the peer that nothing more will come."""

    def __init__(self, connection: Connection, proactor: Proactor) -> None:
        super().__init__(connection.label, proactor)
        self._connection = connection

    def write_now(self, views: list[memoryview]) -> int:
        count = self._connection.send_now(views)
        self.written += count
        return count

    async def write(self, views: list[memoryview]) -> None:
        self.written += sum(map(len, views))
        await self._connection.send(views)

    async def commit(self) -> None:
        await self._connection.send_end()


def _telling_flow(method: Callable[..., Awaitable[Any]]) -> Any:
    @wraps(method)
    async def call(reader: "ConnectionReader", *args: object, **kwargs: object) -> Any:
        try:
            return await method(reader, *args, **kwargs)
        except Exception as error:
            reader._flow.raised(error)
            raise

    return call


class ConnectionReader(Reader):
    """Its flow learns of its errors, which so can be told from those of any other source."""

    _flow: ConnectionFlow
    _read_new = _telling_flow(Reader._read_new)
    read = _telling_flow(Reader.read)
    peek = _telling_flow(Reader.peek)
    skip = _telling_flow(Reader.skip)
    receive = _telling_flow(Reader.receive)
    read_stack = _telling_flow(Reader.read_stack)


class _ClientReader(ConnectionReader):
    def _advance(self, run: Run, count: int) -> None:
        self._flow.set_wanted(False)  # also for a reply that needed no wait
        super()._advance(run, count)


def reader_of(
    flow: ConnectionFlow, operation: Operation, device: DeviceLike, read_ahead: int
) -> Reader:
    return (_ClientReader if isinstance(flow, ClientFlow) else ConnectionReader)(
        operation,
        at_once(partial(_ConnectionSource, flow.connection), Place.POOL_LOOP),
        device,
        "npy",
        read_ahead,
        flow,
    )


def writer_of(connection: Connection, pool: ProactorPool | None) -> Writer:
    opener = at_once(partial(_ConnectionSink, connection), Place.POOL_LOOP, small=True)
    target = Target(opener, "npy", WriteOptions(), Writing(), None, None, named=False)
    operation = Operation("bytes_written", pool, None, None)
    if isinstance(connection, LocalConnection):
        return SharingWriter(operation, target, connection)
    return Writer(operation, target, None)
