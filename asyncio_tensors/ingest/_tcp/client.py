"""`connect`."""

import os
import socket
from collections.abc import AsyncIterator, Callable
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from functools import partial
from ssl import SSLContext

from ..._api import READ_AHEAD_BYTES, DeviceLike, Operation, ProactorPool, Reader, Writer
from ..._core import Limits
from ..._runtime import Place
from .._bounds import TimeoutPolicy
from .connection import Connection, TlsConnection, check_context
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


@asynccontextmanager
async def connected(
    address: Address,
    context: SSLContext | None,
    device: DeviceLike,
    operation: Operation,
    pool: ProactorPool | None,
    tell: Callable[[Connection], object] | None = None,
) -> AsyncIterator[tuple[Reader, Writer]]:
    opened: list[socket.socket] = []
    try:
        await operation.execute(Place.POOL_LOOP, partial(dial, address, operation.proactor, opened))
        if context is None:
            connection = Connection(opened[0], str(address), TimeoutPolicy(), operation.proactor)
        else:
            connection = TlsConnection(
                opened[0], str(address), TimeoutPolicy(), operation.proactor, context, address.host
            )
            await operation.execute(Place.POOL_LOOP, connection.shake_hands)
        if tell is not None:
            tell(connection)
        async with (
            reader_of(ClientFlow(connection), operation, device, READ_AHEAD_BYTES) as reader,
            writer_of(connection, pool) as writer,
        ):
            yield reader, writer
        await connection.linger(0)
    finally:
        for sock in opened:
            sock.close()


def connect(
    host: str = "127.0.0.1",
    port: int = 0,
    *,
    path: str | os.PathLike[str] | None = None,
    ssl: SSLContext | None = None,
    device: DeviceLike = None,
    limits: Limits | None = None,
    pool: ProactorPool | None = None,
) -> AbstractAsyncContextManager[tuple[Reader, Writer]]:
    """A reader and a writer over a new connection to a server, to use with `async with`.

    Closing the writer ends the handler's stream of tensors, and leaves the reader open for replies.
    If the server refuses or fails, the reader raises `ConnectionAbortedError` with its reason.

    Args:
        path: A Unix socket, in place of a port.
        ssl: Use TLS. The server's certificate must be for `host`.
        device: Where replies go.
        limits: For replies.
        pool: As for `load`.
    """
    address = server_address(host, port, path, ssl)
    return connected(address, ssl, device, Operation("bytes_read", pool, limits, None), pool)
