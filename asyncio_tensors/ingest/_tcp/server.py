"""`serve`. Each connection has a task on the caller's loop, and a proactor for its bulk."""

import inspect
import os
import socket
from collections.abc import Awaitable, Callable
from contextlib import suppress
from contextvars import ContextVar
from functools import partial
from itertools import count
from ssl import SSLContext
from typing import Any, TypeAlias

import anyio

from ..._api import DeviceChoice, DeviceLike, Handle, Operation, ProactorPool, Reader, Writer
from ..._core import EndOfTensors, Limits, TensorIOError, view_of, whole_number
from ..._engine import BUFFER_BYTES
from ..._runtime import (
    Future,
    Place,
    acquire,
    all_done,
    cancel_and_wait,
    pace,
    spawn,
    wait_detached,
    wait_shielded,
)
from .._access import Token, check_protected, is_loopback
from .._bounds import (
    BUFFERED_BYTES,
    IDLE_SECONDS,
    MIN_BYTES_PER_SECOND,
    TENSOR_BYTES,
    TimeoutPolicy,
    seconds,
    server_limits,
)
from .._clients import Client, current_client
from .._faults import BusyError, Counters, Stats, log, refuse, report
from .._memory import Memory
from .connection import Connection, TlsConnection, check_context
from .local import LocalServer, is_announced
from .sockets import Address, Listener, plenty_of_descriptors, spare_descriptors
from .streams import ServerFlow, error_line, reader_of, writer_of

Handler: TypeAlias = Callable[[Reader, Writer], Awaitable[object]]

_REFUSAL_SECONDS = 1.0
"""How long a client that is still sending gets to finish, so that it goes on to read the reason."""

_numbers = count(1)
connection_number = ContextVar("connection_number", default=0)
"""In a handler: its connection's place in the order of acceptance."""

_LAST_WORDS_SECONDS = 0.1
"""How long a handler's cancellation waits for room to tell the client."""


class Guarded:
    """A handler that checks a token."""

    _token: Token


async def converse(
    handler: Handler,
    reader: Reader,
    writer: Writer,
    flow: ServerFlow,
    operation: Operation,
    counters: Counters,
) -> None:
    """Run the handler. Its error is logged, counted and told to the client, and not raised."""
    connection, failed = flow.connection, False
    try:
        if isinstance(connection, TlsConnection):
            await operation.execute(Place.POOL_LOOP, connection.shake_hands)
        async with writer:
            try:
                async with reader:
                    await handler(reader, writer)
            except anyio.get_cancelled_exc_class():  # a plain end would pass for success
                with anyio.move_on_after(_LAST_WORDS_SECONDS, shield=True):
                    await _tell(connection, writer, "the server has closed before it was done")
                raise
            except Exception as error:
                # That is how a loop of `reader.read()` ends.
                failed = not (isinstance(error, EndOfTensors) and flow.ended)
                if failed:
                    _, reason = await report(operation.proactor, error, connection.label, counters)
                    await _tell(connection, writer, reason)
            if flow.cut_off and not failed:
                failed, closing = (
                    True,
                    BusyError("the server is closing, and has not taken the last tensors"),
                )
                await _tell(connection, writer, refuse(closing, connection.label, counters))
    except Exception as error:
        if not failed:
            await report(operation.proactor, error, connection.label, counters)
    else:
        await connection.linger(_REFUSAL_SECONDS * failed)


async def _tell(connection: Connection, writer: Writer, reason: str) -> None:
    with suppress(OSError, TensorIOError, ValueError):
        # This raises if a record was cut short, which the text could otherwise complete.
        await writer.flush()
        await connection.send([view_of(error_line(reason))])


_HEADER_BYTES = 64 << 10
_LEAST_WINDOW = 16 << 10
_WINDOWS_PER_CONNECTION = 4
"""The buffer, two that are decoded and waiting, and the one that the handler is taking from."""

_MOST_WATCHED = 256
"""Connections whose small records are decoded on the caller's loop. All may fall in one turn."""

_ACCEPTS_PER_TURN = 8
_ACCEPT_PAUSE_SECONDS = 0.1


class Server(Handle):
    """Listens, and runs a handler for each connection; get one from `serve`."""

    _kind = "server"

    def __init__(
        self,
        _handler: Handler,
        _address: Address,
        _ssl: SSLContext | None,
        _device: DeviceLike,
        _max_connections: int,
        _memory: Memory,
        _timeouts: TimeoutPolicy,
        _limits: Limits,
        _pool: ProactorPool | None,
        _sock: socket.socket | None = None,
        _drain_timeout: float | None = None,
        _exposed: bool = False,
        _share: bool = True,
    ) -> None:
        self._sock, self._exposed, self._share = _sock, _exposed, _share
        self._drain_timeout = _timeouts.timeout if _drain_timeout is None else _drain_timeout
        self._new_operation = partial(Operation, "bytes_read", _pool, _limits, None)
        super().__init__(self._new_operation())
        self._handler = _handler
        self._address = _address
        self._ssl = _ssl
        self._device = _device
        self._max_connections = _max_connections
        self._memory = _memory
        self._timeouts = _timeouts
        self._pool = _pool
        self._choice = DeviceChoice(_device)
        # About half of the budget at most is for the connections' own buffers.
        share = _memory.limit // (2 * _WINDOWS_PER_CONNECTION * _max_connections)
        self._window = min(max(_LEAST_WINDOW, share), BUFFER_BYTES)
        self._counters = Counters()
        self._handling: set[int] = set()
        self._connections: dict[Future[Any], ServerFlow] = {}

    @property
    def port(self) -> int:
        """The port that it listens on; 0 for a Unix socket."""
        if self._scheduler is None:
            raise self._not_open()
        return self._listener.port

    def stats(self) -> Stats:
        """Its `Stats`, as they are now. Any thread may call this."""
        memory = self._memory
        return self._counters.snapshot(
            active=len(self._connections),
            queue_depth=memory.waiting(),
            buffered_bytes=memory.lent + memory.standing,
        )

    async def aclose(self) -> None:
        """Drain and close it, from any task of its loop other than a handler's."""
        if anyio.get_current_task().id in self._handling:
            raise RuntimeError("closing waits for the handlers, so one of them cannot do it")
        await super().aclose()

    async def _open(self) -> None:
        operation = self._operation
        operation.pool.check_open()
        await self._choice.open(operation)  # a missing device fails here, not at each connection
        submit = operation.proactor.waiters.submit
        job = submit(Listener, self._address, self._sock)
        self._listener = await acquire(job, lambda listener: wait_shielded(submit(listener.close)))
        self._acceptor = spawn(self._accept_for_ever)
        address = self._address
        log.info("listening on %s", Address(address.host, self._listener.port, address.path))

    async def _accept_for_ever(self) -> None:
        while True:
            # Under uvloop, cancellation passes over a wait whose socket is ready at every turn.
            await anyio.lowlevel.checkpoint_if_cancelled()
            await anyio.wait_readable(self._listener.socket.fileno())
            try:
                for _ in range(_ACCEPTS_PER_TURN):  # each brings work for the next turns
                    self._accept()
            except BlockingIOError:
                pass
            except Exception as error:  # out of descriptors, as a rule
                log.error("cannot accept a connection: %s", error)
                await anyio.sleep(_ACCEPT_PAUSE_SECONDS)

    def _accept(self) -> None:
        try:
            sock, peer = self._listener.socket.accept()
        except ConnectionError:
            return
        try:
            sock.setblocking(False)
            label = f"{peer[0]}:{peer[1]}" if isinstance(peer, tuple) else "a local client"
            if len(self._connections) >= self._max_connections:
                limit = f"max_connections={self._max_connections}"
            elif not spare_descriptors(sock):
                limit = "of open files (ulimit -n)"
            else:
                self._admit(sock, label, is_announced(peer))
                return
            busy = BusyError(f"the server is at its limit {limit}")
            reason = refuse(busy, label, self._counters)
            if self._ssl is None:
                with suppress(OSError):
                    sock.send(error_line(reason))
        except BaseException:
            sock.close()
            raise
        sock.close()

    def _admit(self, sock: socket.socket, label: str, announced: bool) -> None:
        operation = self._new_operation()  # on the least busy proactor
        connection: Connection
        if announced and self._ssl is None and plenty_of_descriptors(sock):
            connection = LocalServer(
                sock, label, self._timeouts, operation.proactor, share=self._share
            )
            connection.greet(self._memory.try_set_aside)
        elif self._ssl is None:
            connection = Connection(sock, label, self._timeouts, operation.proactor)
        else:
            connection = TlsConnection(
                sock, label, self._timeouts, operation.proactor, self._ssl, None
            )
        connection.reset_unless_closed()
        # While there are few, they get the widest window, which decodes small records fastest.
        few = (
            16 * (self._memory.standing + _WINDOWS_PER_CONNECTION * BUFFER_BYTES)
            <= self._memory.limit
        )
        window = BUFFER_BYTES if few else self._window
        watch = len(self._connections) < _MOST_WATCHED
        flow = ServerFlow(connection, window, self._memory, self._counters, watch=watch)
        try:
            work = partial(self._converse, operation, flow, next(_numbers))
            task = operation.start(Place.CALLER_LOOP, work, background=True)
        except BaseException:
            connection.close()
            raise
        standing = _WINDOWS_PER_CONNECTION * window
        self._connections[task] = flow
        self._memory.set_aside(standing)

        def forget() -> None:
            connection.close()
            del self._connections[task]
            self._memory.set_aside(-standing)
            log.debug("%s is disconnected", label)

        task.on_done(forget)
        log.debug("%s is connected", label)

    async def _converse(self, operation: Operation, flow: ServerFlow, number: int) -> None:
        connection_number.set(number)
        current_client.set(client := Client())
        client.label, client.exposed = flow.connection.label, self._exposed
        reader = reader_of(flow, operation, self._device, 2 * flow.window)
        writer = writer_of(flow.connection, self._pool)
        self._handling.add(task_id := anyio.get_current_task().id)
        try:
            await converse(self._handler, reader, writer, flow, operation, self._counters)
        finally:
            self._handling.discard(task_id)

    async def _close(self, error: BaseException | None) -> None:
        try:
            try:
                await cancel_and_wait([self._acceptor])
                if error is None:  # these clients are connected too, and may have sent everything
                    with suppress(OSError, RuntimeError):
                        for _ in range(self._max_connections):
                            self._accept()
                            await pace()
            finally:
                await wait_shielded(self._operation.proactor.waiters.submit(self._listener.close))
            if error is None:
                await self._drain()
        finally:
            await cancel_and_wait(list(self._connections))

    async def _drain(self) -> None:
        for flow in self._connections.values():
            flow.connection.drain()
        with anyio.move_on_after(self._drain_timeout) as scope:
            await wait_detached(all_done(self._connections))
        if scope.cancelled_caught:
            log.warning("closing: cancelling %d handlers that still run", len(self._connections))


def _check_handler(handler: object) -> None:
    if not callable(handler):
        raise TypeError(f"handler must be an async function, not {type(handler).__name__}")
    try:
        with suppress(ValueError):  # a compiled function may have no signature
            inspect.signature(handler, follow_wrapped=False).bind("reader", "writer")
    except TypeError as error:
        name = getattr(handler, "__qualname__", type(handler).__name__)
        raise TypeError(
            f"handler must take a reader and a writer, and {name} does not: {error}. "
            "To serve a ShardWriter, pass ingest.store(sink)"
        ) from None


def serve(
    handler: Handler,
    host: str = "127.0.0.1",
    port: int = 0,
    *,
    path: str | os.PathLike[str] | None = None,
    sock: socket.socket | None = None,
    ssl: SSLContext | None = None,
    insecure: bool = False,
    device: DeviceLike = None,
    shared_memory: bool = True,
    max_connections: int = 1024,
    max_buffered_bytes: int = BUFFERED_BYTES,
    idle_timeout: float | None = IDLE_SECONDS,
    drain_timeout: float | None = None,
    min_bytes_per_second: int = MIN_BYTES_PER_SECOND,
    limits: Limits | None = None,
    pool: ProactorPool | None = None,
) -> Server:
    """A server of npy records and messages, to use with `async with`.

    It awaits `handler(reader, writer)` on this loop for each connection. An error there ends only
    that connection. Leaving the block ends each reader after the tensors that are on their way, and
    waits up to `drain_timeout` for the handlers; leaving by an error cancels them. A client whose
    handler is cancelled, or that sends another 16 MiB without a pause, is sent an error.

    Args:
        host: For every interface, "0.0.0.0" or "::".
        port: With 0, the system picks one, which is then `server.port`.
        path: Listen on this Unix socket, in place of a port.
        sock: Listen on this bound socket instead, as from systemd. It stays open, and becomes
            non-blocking. Workers may share one, or each make its own with `reuse_port=True`.
        ssl: Use TLS.
        insecure: Listen off loopback without TLS, or with a `store` that has no token. By default
            that is a `ValueError`. Loopback is a Unix socket, localhost, 127.0.0.0/8 or ::1.
        device: Where the handlers' readers put tensors.
        shared_memory: Over a Unix socket on Linux, pass large values through shared memory, if the
            other end is this library too, and of the same user. Up to 8 MiB, or one tensor, waits
            there for the reader. Results hold up to 64 MiB of it, or four tensors, and later ones
            are copies. Both directions take at most half of `max_buffered_bytes`. A client that
            comes while over half of the process's descriptors are open gets the plain socket.
        max_connections: Further clients are turned away, as they are if only 64 descriptors are
            left.
        max_buffered_bytes: The memory for the tensors of all connections. A tensor waits, and so
            does its sender, until there is room for it. It counts until the handler asks for the
            next, as does a prefetch of up to 16 MiB, and one is admitted if no other is held. Those
            of up to 64 KiB never wait, since each connection reserves a share for them. What a
            handler keeps does not count, nor do the kernel's buffers.
        idle_timeout: How many seconds a client may keep its handler waiting; None for no limit.
            Time spent queued for memory counts if the client then stalls while others wait.
        drain_timeout: In seconds; by default, `idle_timeout`.
        min_bytes_per_second: Inside a tensor, a client may fall `idle_timeout` behind this rate.
        limits: By default, a tensor may have 256 MiB, and a header 64 KiB.
        pool: As for `load`.
    """
    _check_handler(handler)
    check_context(ssl)
    if sock is not None and not isinstance(sock, socket.socket):
        raise TypeError(f"sock must be a socket, not {type(sock).__name__}")
    if sock is not None and (port or path is not None):
        raise ValueError("give sock, or else a port or a path")
    address = Address.checked(host, port, path)
    local: Any = (address.path or (host, port)) if sock is None else sock.getsockname()
    exposed = not insecure and isinstance(local, tuple) and not is_loopback(local[0])
    if exposed:  # a store that another handler calls checks for itself
        token = not isinstance(handler, Guarded) or bool(handler._token)
        advice = "give store a token=", "pass ssl=", "insecure=True"
        check_protected(local[0], token=token, tls=ssl is not None, advice=advice)
    memory = Memory(whole_number("max_buffered_bytes", max_buffered_bytes, least=1))
    return Server(
        handler,
        address,
        ssl,
        device,
        whole_number("max_connections", max_connections, least=1),
        memory,
        TimeoutPolicy.checked(idle_timeout, min_bytes_per_second),
        server_limits(limits, memory.limit, tensor=TENSOR_BYTES, header=_HEADER_BYTES),
        pool,
        sock,
        None if drain_timeout is None else seconds("drain_timeout", drain_timeout, zero=True),
        exposed,
        shared_memory,
    )
