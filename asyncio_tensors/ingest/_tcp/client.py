"""`connect`."""

import math
import os
import socket
from collections.abc import AsyncIterator
from contextlib import AbstractAsyncContextManager, AsyncExitStack, asynccontextmanager, suppress
from dataclasses import dataclass
from functools import partial
from ssl import SSLContext
from typing import Any

import anyio

from ..._api import DeviceLike, ListedContext, Operation, ProactorPool, Reader, Writer
from ..._core import EndOfTensors, Limits, TensorIOError
from ..._reading import READ_AHEAD_BYTES
from ..._runtime import Place
from .._bounds import IDLE_SECONDS, TimeoutPolicy, seconds
from .._faults import PeerGoneError
from .connection import Connection, TlsConnection, check_context
from .local import LocalClient
from .sockets import Address, dial
from .streams import ClientFlow, reader_of, writer_of


def server_address(
    host: str, port: int, path: str | os.PathLike[str] | None, ssl: SSLContext | None
) -> Address:
    address = Address.checked(host, port, path)
    if path is None and not address.port:
        raise ValueError("give the server's port, or its path")
    check_context(ssl)
    return address


@dataclass
class Connected:
    """A reader and a writer over a new `connection`, with `async with`.

    It is no generator, since a loop that ends would close that apart from the one around it.
    """

    address: Address
    context: SSLContext | None
    device: DeviceLike
    operation: Operation
    pool: ProactorPool | None
    share: bool = True

    async def _connect(self, stack: AsyncExitStack) -> Connection:
        address, context, operation = self.address, self.context, self.operation
        label, proactor, local = (
            str(address),
            operation.proactor,
            bool(address.path and not context),
        )
        opened: list[socket.socket] = []
        work = partial(dial, address, proactor, opened, announced=local)
        try:
            await operation.execute(Place.POOL_LOOP, work)
        finally:
            for sock in opened:
                stack.callback(sock.close)
        if local:
            return LocalClient(opened[0], label, proactor, share=self.share)
        if context is None:
            return Connection(opened[0], label, TimeoutPolicy(), proactor)
        tls = TlsConnection(opened[0], label, TimeoutPolicy(), proactor, context, address.host)
        await operation.execute(Place.POOL_LOOP, tls.shake_hands)
        return tls

    async def _linger(self, kind: object, *_: object) -> None:
        if kind is None:
            await self.connection.linger(0)

    async def __aenter__(self) -> tuple[Reader, Writer]:
        async with AsyncExitStack() as stack:
            connection = self.connection = await self._connect(stack)
            stack.callback(connection.close)
            stack.push_async_exit(self._linger)
            reader = reader_of(
                ClientFlow(connection), self.operation, self.device, READ_AHEAD_BYTES
            )
            await stack.enter_async_context(reader)
            writer = await stack.enter_async_context(writer_of(connection, self.pool))
            self._stack = stack.pop_all()
        return reader, writer

    async def __aexit__(self, *exception: Any) -> None:
        await self._stack.__aexit__(*exception)


async def _skip_replies(reader: Reader) -> None:
    """Up to the end of the connection, or the server's error."""
    with suppress(EndOfTensors):
        while True:
            await reader.skip()


async def _raise_arrived_refusal(reader: Reader, flow: ClientFlow) -> None:
    """A server ends its stream after a refusal, so this need not wait for it."""
    if reader._closed is None and not flow.told and flow.connection.peer_has_finished():
        with suppress(TensorIOError, PeerGoneError):
            await _skip_replies(reader)


@asynccontextmanager
async def _with_verdict(
    connection: Connected, timeout: float
) -> AsyncIterator[tuple[Reader, Writer]]:
    """Leaving after a write raises the server's error, which the client may never have read."""
    async with connection as (reader, writer):
        flow = reader._flow
        assert isinstance(flow, ClientFlow)
        try:
            yield reader, writer
            unanswered = flow.unanswered
            await writer.aclose()
        except PeerGoneError:  # as a write finds it, with the reason unread
            await _raise_arrived_refusal(reader, flow)
            raise
        if not unanswered or flow.told or reader._closed is not None:
            return
        if not timeout:
            await _raise_arrived_refusal(reader, flow)
            return
        with anyio.move_on_after(timeout):
            await _skip_replies(reader)
            return
        raise TimeoutError(
            f"{flow.connection.label} has not finished with what was sent within "
            f"drain_timeout={timeout:g}"
        )


def connect(
    host: str = "127.0.0.1",
    port: int = 0,
    *,
    path: str | os.PathLike[str] | None = None,
    ssl: SSLContext | None = None,
    device: DeviceLike = None,
    shared_memory: bool = True,
    drain_timeout: float | None = IDLE_SECONDS,
    limits: Limits | None = None,
    pool: ProactorPool | None = None,
) -> AbstractAsyncContextManager[tuple[Reader, Writer]]:
    """A reader and a writer over a new connection to a server, to use with `async with`.

    Closing the writer ends the handler's stream of tensors, and leaves the reader open for replies.
    If the server refuses or fails, the reader raises `ConnectionAbortedError` with its reason.
    If the last step was a write, leaving the block waits for the handler to end, and raises it too.

    Args:
        host, port: The server's address.
        path: A Unix socket, in place of a port.
        ssl: Use TLS. The server's certificate must be for `host`.
        device: Where replies go.
        shared_memory: As for `serve`.
        drain_timeout: How many seconds leaving waits, before it raises `TimeoutError`. With None
            there is no limit, and with 0 it does not wait.
        limits: For replies.
        pool: As for `load`.
    """
    address = server_address(host, port, path, ssl)
    wait = math.inf if drain_timeout is None else seconds("drain_timeout", drain_timeout, zero=True)
    operation = Operation("bytes_read", pool, limits, None)
    connection = Connected(address, ssl, device, operation, pool, shared_memory)
    return ListedContext(_with_verdict(connection, wait), "connection", operation.pool)
