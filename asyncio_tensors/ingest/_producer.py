"""`Producer`: the client's side of the producers' protocol, as in docs/specifications.md."""

import math
import os
import random
import secrets
import ssl as tls
from collections import deque
from collections.abc import Mapping
from functools import partial
from itertools import islice
from time import monotonic
from typing import NamedTuple, NoReturn

import anyio
import numpy as np

from .._api import Handle, Operation, ProactorPool, Reader, Writer
from .._core import (
    Array,
    FormatError,
    MismatchError,
    Ragged,
    TensorIOError,
    is_quick,
    join_rows,
    quote,
    whole_number,
)
from .._reading import Message
from .._runtime import (
    FifoLock,
    Future,
    Place,
    Wakeup,
    cancel_and_wait,
    pace,
    together,
    wait_detached,
)
from ._access import Token, check_protected
from ._bounds import seconds
from ._clients import check_numbering
from ._columns import Tensors, common_count, on_host, text_size
from ._faults import RefusedError, log
from ._shards import check_producer, check_sequence
from ._store import PROTOCOL, SEQUENCE, numbered, sequence_of
from ._tcp.client import Connected, server_address
from ._tcp.connection import Connection

WINDOW_BYTES = 16 << 20
_JOINED_BYTES = 256 << 10
"""Small batches that wait together, and have the same columns, go as one message of up to this."""
_BATCH_BYTES = 256
"""What a batch counts for in the window, beyond its values."""
_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 0.01, 1.0
_LONGEST_SILENCE_SECONDS = 60
_LOOKS = 8
"""How often it looks at a connection within one timeout."""

_jitter = random.SystemRandom()  # the global generator is the user's, who may have seeded it


class _Batch(NamedTuple):
    sequence: int
    arrays: Tensors
    nbytes: int
    columns: list[object]


class _JoinedRefusalError(Exception):
    """Several batches were refused as one, so they must go again one by one."""


def _copied(arrays: Tensors) -> Tensors:
    return {n: a.copy() if type(a) is np.ndarray else join_rows([a]) for n, a in arrays.items()}


def _described(arrays: Tensors) -> tuple[int, list[object]]:
    """A batch's size, and what batches must share to be joined."""
    nbytes, counts = _BATCH_BYTES, {}
    columns: list[object] = []
    for name, array in arrays.items():
        values = array.values if (ragged := type(array) is Ragged) else array
        if not values.ndim:
            raise MismatchError(f"tensor {quote(name)} has no axis of rows")
        nbytes, counts[name] = nbytes + array.nbytes, len(array)
        columns += name, ragged, values.dtype, values.shape[1:]
    if not arrays or SEQUENCE in arrays:
        raise MismatchError(f"a batch needs tensors, and none may be called {SEQUENCE!r}")
    common_count(counts)
    return nbytes, columns


class Producer(Handle):
    """Sends batches to a server of `store`, which keeps each exactly once and in order.

    Use it with `async with`; leaving it waits until all is stored, unless the block failed. Batches
    are pipelined. It keeps those that are not yet acknowledged, and reconnects and resends by
    itself. Once a call has raised a refusal or a timeout, every call raises it again, and so does
    leaving the block; open a new producer, and go on from its `sequence`.

    Args:
        host, port: The server's address.
        name: Its identity in the log. A new producer with this name fences off the old one, which
            raises, and cannot connect again to any worker. The newer is the one accepted later.
        token: That of `store`.
        path: A Unix socket, in place of a port.
        ssl: Use TLS. The server's certificate must be for `host`.
        insecure: Connect off loopback without a token or without TLS. By default that is a
            `ValueError`.
        window_bytes: The most that may wait for an acknowledgement; but one batch at least.
        timeout: How many seconds it tries with no progress, before it raises `ConnectionError`;
            None for no limit. Bytes that flow count as progress.
        pool: As for `load`.
    """

    _kind = "producer"

    def __init__(
        self,
        host: str = "127.0.0.1",
        port: int = 0,
        *,
        name: str,
        token: str | None = None,
        path: str | os.PathLike[str] | None = None,
        ssl: tls.SSLContext | None = None,
        insecure: bool = False,
        window_bytes: int = WINDOW_BYTES,
        timeout: float | None = 60.0,
        pool: ProactorPool | None = None,
    ) -> None:
        super().__init__(Operation("bytes_written", pool, None, None))
        self._address, self._ssl = server_address(host, port, path, ssl), ssl
        self._connection: Connection | None = None  # the latest
        has_token = bool(Token(token))
        if path is None and not insecure:
            advice = "pass token=", "pass ssl=", "insecure=True"
            check_protected(host, token=has_token, tls=ssl is not None, advice=advice)
        self._name = check_producer(name)
        self._hello = {
            "protocol": PROTOCOL,
            "producer": name,
            "instance": secrets.token_hex(16),
            **({"token": token} if token else {}),
        }
        self._window_bytes = whole_number("window_bytes", window_bytes, least=1)
        self._timeout = math.inf if timeout is None else seconds("timeout", timeout)
        self._pool = pool
        self._mutex = FifoLock()
        self._window: deque[_Batch] = deque()
        self._nbytes = self._next = 0
        self._stored: int | None = None
        self._sent = -1  # the highest number that has gone out
        self._unsent: deque[_Batch] = deque()
        self._messages: deque[tuple[int, int]] = deque()  # the first and last number of each
        self._joins = True
        self._has_raised = False
        self._queued, self._progress = Wakeup(), Future[None]()
        self._since = 0.0  # when it last made progress, or began to wait for some

    @property
    def sequence(self) -> int:
        """The next batch's number. On entry, it is one more than the last that the log has.

        Unless numbers were skipped, that is how many batches the log has from this name.
        """
        if self._scheduler is None:
            raise self._not_open()
        return self._next

    @property
    def acknowledged(self) -> int | None:
        """The highest number that is on the server's disk, or None. All before it are there too."""
        if self._scheduler is None:
            raise self._not_open()
        return None if self._stored is None or self._stored < 0 else self._stored

    def __reduce__(self) -> NoReturn:
        raise TypeError("a producer cannot be pickled; open one in each process, with its own name")

    async def _open(self) -> None:
        self._operation.pool.check_open()
        self._task = self._operation.start(Place.CALLER_LOOP, self._run, background=True)
        self._task.on_done(self._tell)
        try:
            while self._stored is None:
                await self._await_progress()
        except BaseException:
            await cancel_and_wait([self._task])
            raise

    async def _close(self, error: BaseException | None) -> None:
        try:
            if error is None and (self._window or self._mutex.line or self._has_raised):
                async with self._mutex:
                    pass
                await self._flush()
        finally:
            await cancel_and_wait([self._task])

    def _tell(self) -> None:
        progress, self._progress = self._progress, Future()
        progress.finish(None)

    def _raise_if_failed(self) -> None:
        if self._task.done:
            self._has_raised = True
            self._task.result()

    async def _await_progress(self) -> None:
        self._raise_if_failed()
        await wait_detached(self._progress)

    async def send(self, batch: Mapping[str, Array], *, sequence: int | None = None) -> None:
        """Queue a batch, and return once there is room for it. Its arrays may then be changed.

        A call that is cancelled has queued nothing.

        Args:
            batch: Columns, whose first axis counts rows.
            sequence: Its number, if not the next. Numbers must rise, and may skip. A batch with no
                rows takes no number.

        Raises:
            ValueError: This batch is malformed or its number is below `sequence`, or the server has
                refused an earlier one.
            ConnectionError: `timeout` has passed with no progress.
        """
        self._check_usable()
        number = None if sequence is None else check_sequence(sequence)
        check_numbering(numbered=number is not None)
        async with self._mutex:
            await pace()
            self._raise_if_failed()
            arrays = await on_host(batch, self._pool)
            nbytes, columns = _described(arrays)
            nbytes += await text_size(arrays, self._pool)
            if number is not None and number < self._next:
                raise ValueError(
                    f"producer {quote(self._name)}: expected a sequence of {self._next:,} or more, "
                    f"found {number:,}; send batches in order, from producer.sequence on"
                )
            if not len(next(iter(arrays.values()))):
                return
            while self._window and self._nbytes + nbytes > self._window_bytes:
                await self._await_progress()
            if all(map(is_quick, arrays.values())):
                arrays = _copied(arrays)
            else:
                arrays = await self._operation.proactor.offload(_copied, arrays)
            queued = _Batch(self._next if number is None else number, arrays, nbytes, columns)
            if not self._window:
                self._since = monotonic()
            self._window.append(queued)
            self._unsent.append(queued)
            self._nbytes, self._next = self._nbytes + nbytes, queued.sequence + 1
            self._queued.fire()

    async def flush(self) -> None:
        """Wait until all that was sent is stored. It raises as `send` does."""
        self._check_usable()
        await pace()
        await self._flush()

    async def _flush(self) -> None:
        if self._has_raised:  # a batch may have been turned away before it reached the window
            self._raise_if_failed()
        last = self._next - 1
        while self._window and self._window[0].sequence <= last:
            await self._await_progress()

    async def _await_queued(self) -> None:
        while not self._unsent:
            await wait_detached(self._queued.arm())

    async def _run(self) -> None:
        pause, self._since = _FIRST_PAUSE_SECONDS, monotonic()
        has_answered = False  # with an error, which shows that both sides agree on TLS
        while True:
            since = self._since
            try:
                await together([self._attempt, self._watch])
            except _JoinedRefusalError:
                self._joins = False
                continue
            except (RefusedError, tls.SSLCertVerificationError):
                raise
            except (OSError, TensorIOError) as error:
                cause = error
            has_answered |= isinstance(cause, ConnectionAbortedError)
            if self._stored is not None and not self._window:  # the server closes idle connections
                await self._await_queued()
            if monotonic() - self._since >= self._timeout:
                heard = self._stored is not None or has_answered
                unheard = not heard and not isinstance(cause, ConnectionRefusedError)
                raise ConnectionError(
                    f"producer {quote(self._name)} has made no progress for {self._timeout:g} s: "
                    f"{cause}{'; do both sides use TLS, or neither?' * unheard}"
                ) from cause
            log.debug("producer %s is reconnecting: %s", quote(self._name), cause)
            pause = _FIRST_PAUSE_SECONDS if self._since != since else 2 * pause
            pause = min(pause, _LONGEST_PAUSE_SECONDS)
            await anyio.sleep(pause * _jitter.uniform(0.5, 1))

    async def _attempt(self) -> None:
        operation = Operation("bytes_read", self._pool, None, None)
        connected = Connected(self._address, self._ssl, None, operation, self._pool)
        async with connected as (reader, writer):
            self._connection = connected.connection
            await self._converse(reader, writer)

    def _delivery(self) -> tuple[int, bool]:
        return self._connection.delivery() if self._connection else (0, False)

    async def _watch(self) -> None:
        """A connection that is silent for the timeout, or for a minute, is given up.

        It is not silent while a backlog drains over a slow link, nor while the loop is held up.
        """
        patience = min(self._timeout, _LONGEST_SILENCE_SECONDS)
        began = monotonic()
        while True:
            due, (before, _) = monotonic() + patience / _LOOKS, self._delivery()
            try:
                await anyio.sleep(patience / _LOOKS)
            finally:
                now = monotonic()
                late = max(0, now - due)
                began, self._since = began + late, min(self._since + late, now)
            delivered, backlog = self._delivery()
            if backlog and delivered > before:
                began = now
            if (self._stored is None or self._window) and now >= max(began, self._since) + patience:
                raise TimeoutError("the server is silent")

    async def _converse(self, reader: Reader, writer: Writer) -> None:
        self._messages.clear()
        await writer.send({}, metadata=self._hello)
        last = await self._reply(reader)
        if self._stored is None:
            self._stored, self._next, self._hello["resumed"] = last, last + 1, "1"
            self._since = monotonic()
        elif last != self._stored and not self._may_have_stored(last):
            why = "has lost batches" if last < self._stored else "has another producer of that name"
            raise RefusedError(
                f"the log of producer {quote(self._name)} {why}: expected its last number to be "
                f"{self._stored}, found {last}"
            )
        self._acknowledge(last)
        self._unsent = self._window.copy()
        await together([partial(self._take_replies, reader), partial(self._send_all, writer)])

    def _may_have_stored(self, number: int) -> bool:
        return number <= self._sent and any(each.sequence == number for each in self._window)

    async def _reply(self, reader: Reader) -> int:
        message: Message = await reader.receive()
        if (why := message.metadata.get("refused")) is not None:
            if self._messages and self._messages[0][0] != self._messages[0][1]:
                raise _JoinedRefusalError
            what = f"batch {self._window[0].sequence:,} of " if self._messages else ""
            raise RefusedError(
                f"{what}producer {quote(self._name)} was refused: {quote(why, 2000)}"
            )
        try:
            return sequence_of(message)
        except MismatchError as error:
            raise RefusedError(f"the server does not store batches: {error}") from None

    def _acknowledge(self, last: int) -> None:
        window, messages = self._window, self._messages
        while window and window[0].sequence <= last:
            self._nbytes -= window.popleft().nbytes
            self._since = monotonic()
        while messages and messages[0][1] <= last:
            messages.popleft()
        self._stored = last
        self._tell()

    async def _take_replies(self, reader: Reader) -> None:
        while True:
            self._acknowledge(await self._reply(reader))

    async def _send_all(self, writer: Writer) -> None:
        while True:
            await self._await_queued()
            first, nbytes = self._unsent[0], 0
            group: list[_Batch] = []
            for batch in islice(self._unsent, None if self._joins else 1):
                nbytes += batch.nbytes
                if group and (nbytes > _JOINED_BYTES or batch.columns != first.columns):
                    break
                group.append(batch)
            arrays, last = first.arrays, group[-1].sequence
            if len(group) > 1:
                arrays = {name: join_rows([each.arrays[name] for each in group]) for name in arrays}
            for _ in group:
                self._unsent.popleft()
            self._messages.append((first.sequence, last))
            self._sent = max(self._sent, last)
            try:
                await writer.send({**arrays, **numbered(last)})
            except OSError:
                await anyio.sleep(_LONGEST_PAUSE_SECONDS)  # a refusal may be waiting to be read
                raise
            except (FormatError, TypeError, ValueError) as error:
                what = f"batch {first.sequence:,} of producer {quote(self._name)}"
                raise RefusedError(f"{what} cannot be sent: {error}") from None
