"""A TCP proxy that cuts and stalls connections.

It runs on a loop of its own, so it works beside any loop or none. Bytes are passed on only under
their link's lock, and a fault is set under that lock too: it holds once its call has returned.
"""

import asyncio
import socket
import struct
import threading
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal, Self, TypeAlias

import anyio
import anyio.lowlevel

from .._api import ProactorPool, inner_pool
from .._core import quote, view_of, whole_number
from .._runtime import Future, Proactor, block_on, finished, wait_detached

Side: TypeAlias = Literal["client", "server"]
_Addresses: TypeAlias = list[tuple[socket.AddressFamily, Any]]

_LOOPBACK = "127.0.0.1"
_PIECE_BYTES = 256 << 10


@dataclass
class _Cut:
    """One that is to come, after `left` more bytes from `sender`."""

    left: int
    sender: Side | None


def _prepare(sock: socket.socket) -> None:
    sock.setblocking(False)
    sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)


def _reset_on_close(sock: socket.socket) -> None:
    with suppress(OSError):
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))


async def _connect(addresses: _Addresses) -> socket.socket:
    for family, address in addresses:
        with suppress(OSError), socket.socket(family) as sock:
            _prepare(sock)
            await asyncio.get_running_loop().sock_connect(sock, address)
            return sock.dup()
    raise ConnectionRefusedError


async def _ready(wait: Callable[[socket.socket], Awaitable[None]], sock: socket.socket) -> None:
    # Under uvloop, anyio's cancellation never reaches a task whose socket is ready at every turn.
    await anyio.lowlevel.checkpoint_if_cancelled()
    await wait(sock)


async def _receive(sock: socket.socket) -> memoryview:
    while True:
        await _ready(anyio.wait_readable, sock)
        with suppress(BlockingIOError):
            return view_of(sock.recv(_PIECE_BYTES))


class Link:
    """A port on loopback whose connections go on to one server; get one from `TcpProxy.to`.

    Its methods are plain calls that do not block, and any thread may make them.
    """

    def __init__(self, _proactor: Proactor, _server: _Addresses) -> None:
        self._proactor, self._server = _proactor, _server
        self._lock = threading.Lock()
        self._connections: set[Future[None]] = set()
        self._flowing = finished(None)
        self._pending: _Cut | None = None
        self._cuts = 0
        self._listener = socket.create_server((_LOOPBACK, 0), backlog=socket.SOMAXCONN)
        self._listener.setblocking(False)
        self._port: int = self._listener.getsockname()[1]
        _proactor.spawn(self._listen).on_done(self._close)

    @property
    def host(self) -> str:
        """The address for clients, which is always "127.0.0.1"."""
        return _LOOPBACK

    @property
    def port(self) -> int:
        """The port for clients."""
        return self._port

    @property
    def cuts(self) -> int:
        """How many cuts have happened so far."""
        return self._cuts

    def cut(self, after: int = 0, *, sender: Side | None = None) -> None:
        """Close both ends of all its connections, once. Those that are made later work.

        By default that is done now or, if none is open, in place of the next byte. A call
        replaces a cut that is still to come.

        Args:
            after: First let this many more bytes through, over all its connections.
            sender: Count only the bytes from the "client", or from the "server". With `after=0`,
                the cut then waits for that side's next byte, which is lost.
        """
        after = whole_number("after", after, least=0)
        if sender not in (None, "client", "server"):
            raise ValueError(f'sender must be "client", "server" or None, not {quote(sender)}')
        with self._lock:
            self._pending = _Cut(after, sender)
            if not after and sender is None:
                self._cut_now()

    def stall(self) -> None:
        """Pass nothing on until `resume`, in either direction, not even a connection's end.

        Nothing is lost, and new connections are accepted and stall too.
        """
        with self._lock:
            if self._flowing.done:
                self._flowing = Future()

    def resume(self) -> None:
        """End a stall."""
        with self._lock:
            self._flowing.finish(None)

    def _cut_now(self) -> None:
        self._accept()  # their clients take these for open
        if connections := self._connections.copy():
            self._connections.clear()
            self._pending, self._cuts = None, self._cuts + 1
            for connection in connections:
                connection.cancel()

    def _close(self) -> None:
        with self._lock:
            self._listener.close()

    async def _listen(self) -> None:
        while True:
            await _ready(anyio.wait_readable, self._listener)
            with self._lock:
                self._accept()

    def _accept(self) -> None:
        with suppress(OSError):  # as a rule, because no more are waiting
            while True:
                client, _ = self._listener.accept()
                connection = self._proactor.spawn(partial(self._carry, client, self._cuts))
                self._connections.add(connection)
                connection.on_done(partial(self._connections.discard, connection))
                connection.on_done(client.close)

    async def _carry(self, client: socket.socket, cuts: int) -> None:
        """A connection that was made after that many `cuts`.

        If one end resets it, or the server refuses it, the other end is reset.
        """
        carrying = {"client", "server"}

        async def direction(source: socket.socket, target: socket.socket, sender: Side) -> None:
            try:
                await self._pump(source, target, sender, cuts)
                carrying.discard(sender)
                # If the target has gone, its last words are still to be passed on, and the source
                # may take them only once it is done with writing.
                while carrying and await _receive(source):
                    pass
            except OSError:
                await wait_detached(self._flowing)
                _reset_on_close(target)
                carrying.clear()
            if not carrying:
                tasks.cancel_scope.cancel()

        try:
            _prepare(client)
            server = await _connect(self._server)
        except OSError:
            _reset_on_close(client)
            return
        with server:
            async with anyio.create_task_group() as tasks:
                tasks.start_soon(direction, client, server, "client")
                tasks.start_soon(direction, server, client, "server")

    async def _pump(
        self, source: socket.socket, target: socket.socket, sender: Side, cuts: int
    ) -> None:
        """Until the source ends or the target has gone. Only the source's error is raised."""
        while data := await _receive(source):
            try:
                while data:
                    await wait_detached(self._flowing)
                    await _ready(anyio.wait_writable, target)
                    data = data[self._send(data, target, sender, cuts) :]
            except OSError:
                return
        await wait_detached(self._flowing)
        with suppress(OSError):
            target.shutdown(socket.SHUT_WR)

    def _send(self, data: memoryview, target: socket.socket, sender: Side, cuts: int) -> int:
        """Pass on as many bytes as the faults allow, and give their count."""
        with self._lock, suppress(BlockingIOError):
            if cuts != self._cuts or not self._flowing.done:
                return 0
            cut = self._pending
            if cut is None or cut.sender not in (None, sender):
                return target.send(data)
            count = target.send(data[: cut.left])
            cut.left -= count
            if not cut.left:
                self._cut_now()
            return count
        return 0


class TcpProxy:
    """Stands between clients and any TCP service, to cut and stall their connections.

    Use it with `async with` or a plain `with`; the `tensor_proxy` fixture gives an open one. It has
    a thread of its own, so any loop or thread may use it. Closing it ends all its connections.
    """

    def __init__(self) -> None:
        self._pool = ProactorPool(1)
        self._closed = False

    async def to(self, host: str, port: int) -> Link:
        """A new link to the server at `host` and `port`, which need not be running yet."""
        if self._closed:
            raise ValueError("the proxy is closed")
        if not isinstance(host, str):
            raise TypeError(f"host must be a str, not {type(host).__name__}")
        if (port := whole_number("port", port, least=1)) > 65535:
            raise ValueError(f"port must be at most 65535, not {port}")
        proactor = inner_pool(self._pool).choose()
        look_up = partial(socket.getaddrinfo, host, port, type=socket.SOCK_STREAM)
        found = await wait_detached(proactor.waiters.submit(look_up))
        return Link(proactor, [(family, address) for family, *_, address in found])

    def to_blocking(self, host: str, port: int) -> Link:
        """The blocking form of `to`."""
        return block_on(self.to, host, port)

    async def aclose(self) -> None:
        """Close its links and their connections, and end its thread."""
        self._closed = True
        await self._pool.aclose()

    def close(self) -> None:
        """The blocking form of `aclose`."""
        self._closed = True
        self._pool.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.aclose()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
