"""`connect`."""

import os
import socket
from collections.abc import AsyncIterator
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from functools import partial
from ssl import SSLContext

from .._api.call import Call
from .._api.devices import DeviceLike
from .._api.pool import ProactorPool
from .._api.reader import READ_AHEAD_BYTES, Reader
from .._api.writer import Writer
from .._core.limits import Limits
from ._bounds import Patience
from ._ends import reader_of, writer_of
from ._gates import ClientGate
from ._sockets import Address, dial
from ._tls import TlsWire, check_context
from ._wire import Wire


@asynccontextmanager
async def _connection(
    address: Address,
    context: SSLContext | None,
    device: DeviceLike,
    call: Call,
    pool: ProactorPool | None,
) -> AsyncIterator[tuple[Reader, Writer]]:
    opened: list[socket.socket] = []
    try:
        await call.run(partial(dial, address, call.proactor, opened))
        if context is None:
            wire = Wire(opened[0], str(address), Patience())
        else:
            wire = TlsWire(opened[0], str(address), Patience(), context, address.host)
            await call.run(wire.shake_hands)
        async with (
            reader_of(ClientGate(wire), call, device, READ_AHEAD_BYTES) as reader,
            writer_of(wire, pool) as writer,
        ):
            yield reader, writer
        await wire.linger(0)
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
    address = Address.checked(host, port, path)
    if path is None and not address.port:
        raise ValueError("give the server's port, or its path")
    check_context(ssl)
    return _connection(address, ssl, device, Call("bytes_read", pool, limits, None), pool)
