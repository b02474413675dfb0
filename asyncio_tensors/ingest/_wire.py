"""One connection's bytes, with its deadlines.

The two directions are used from different threads: the reader's on a proactor, and the writer's on
a proactor or the caller's loop.
"""

import asyncio
import math
import socket
import sys
from array import array
from contextlib import suppress
from functools import partial
from time import monotonic, perf_counter

import anyio

from .._core.buffers import drop_bytes
from .._runtime.homes import current_loop
from .._runtime.pacing import SLICE_SECONDS, Pacer
from .._streams.base import Sink, Source
from .._streams.channels import Channel, ChannelSink
from ._bounds import Allowance, Patience
from ._faults import PeerGoneError, TooSlowError

if sys.platform != "win32":
    import fcntl
    import termios

_BYTES_PER_CALL = 2 << 20
_LINGER_STEP_SECONDS = 0.005


class _OwnSocket(Channel):
    def __init__(self, sock: socket.socket) -> None:
        self._socket = sock

    def fileno(self) -> int:
        return self._socket.fileno()

    def receive(self, view: memoryview) -> int:
        return self._socket.recv_into(view[:_BYTES_PER_CALL])

    def send(self, views: list[memoryview]) -> int:
        if sys.platform == "win32":
            return self._socket.send(views[0])
        return self._socket.sendmsg(views)

    def close(self) -> None:
        self._socket.close()


class Wire:
    """Owns a connected socket that does not block.

    Attributes:
        between: The next byte would begin a record.
        wanted_since: When the consumer began to wait for a tensor, if it does. Only then is a
            silent peer idle: otherwise, it may well be waiting for us.
        draining: Silence between records now counts as the end.
        pacer: For all who decode its input. A wait renews it, since that has given way already.
    """

    def __init__(self, sock: socket.socket, label: str, patience: Patience) -> None:
        self.label = label
        self.between = self.draining = self._emptied = False
        self.wanted_since: float | None = None
        self.pacer = Pacer()
        self.incoming = Allowance(patience)
        self._outgoing = Allowance(patience)
        self._timeout = patience.timeout
        self._socket = sock
        self._channel = _OwnSocket(sock)
        self._sink = ChannelSink(self._channel, label)
        self._sent_at = -math.inf
        self._interrupt: partial[None] | None = None
        if sock.family in (socket.AF_INET, socket.AF_INET6):
            with suppress(OSError):  # the peer may be gone already
                sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)

    async def start(self) -> None:
        """Do what comes before the first record."""

    def drain(self) -> None:
        """From any thread."""
        self.draining = True
        if (interrupt := self._interrupt) is not None:
            interrupt()

    def _queued(self, request: str) -> int:
        count = array("i", [0])
        if sys.platform != "win32":
            with suppress(OSError):
                fcntl.ioctl(self._socket.fileno(), getattr(termios, request), count)
        return count[0]

    def available(self) -> int:
        return self._queued("FIONREAD")

    def _idle_left(self) -> float:
        since, sent = self.wanted_since, self._sent_at
        if since is None or sent == math.inf:
            return self._timeout
        return max(0, max(since, sent) + self._timeout - monotonic())

    async def _await_input(self, timeout: float) -> None:
        """Or a timeout, or `drain`. On a proactor, asyncio's own calls are the cheapest."""
        loop, fd = asyncio.get_running_loop(), self._socket.fileno()
        woken = loop.create_future()

        def wake() -> None:
            if not woken.done():
                woken.set_result(None)

        self._interrupt = partial(current_loop().post, wake)
        if self.draining and self.between:
            return
        timer = None if timeout == math.inf else loop.call_later(timeout, wake)
        loop.add_reader(fd, wake)
        try:
            await woken
        finally:
            loop.remove_reader(fd)
            if timer is not None:
                timer.cancel()
        self.pacer.deadline = perf_counter() + SLICE_SECONDS

    async def receive(self, view: memoryview) -> int:
        if self.between and self._emptied:  # the peer is likely to wait for a reply first
            await self._await_input(self._idle_left())
        while True:
            draining = self.draining
            try:
                count = self._channel.receive(view)
            except BlockingIOError:
                pass
            except ConnectionError as error:
                raise self._gone(error) from None
            else:
                self.incoming.earn(count)
                self._emptied = count < len(view)
                return count
            if not self.between:
                self.incoming.check(self.label, "sent")
                began = monotonic()
                await self._await_input(self.incoming.left)
                self.incoming.left -= monotonic() - began
            elif draining:
                return 0
            elif left := self._idle_left():
                await self._await_input(left)
            else:
                raise TooSlowError(
                    f"{self.label}: the client sent nothing within idle_timeout={self._timeout:g}"
                )

    def _gone(self, error: OSError) -> PeerGoneError:
        return PeerGoneError(error.errno, f"{self.label}: {error.strerror}")

    def send_now(self, data: bytes) -> int:
        """Send what needs no waiting, and return how much that was. `send` reports any error."""
        try:
            count = self._socket.send(data)
        except OSError:
            return 0
        self._sent_at = monotonic()
        return count

    async def send(self, views: list[memoryview]) -> None:
        views, self._sent_at = list(views), math.inf
        try:
            while views:
                self._outgoing.check(self.label, "read")
                began, before = monotonic(), self._sink.written
                with anyio.move_on_after(self._outgoing.left):
                    await self._sink.write(views)
                self._outgoing.left -= monotonic() - began
                self._outgoing.earn(self._sink.written - before)
                drop_bytes(views, self._sink.written - before)
            self._outgoing.renew()
        except ConnectionError as error:
            raise self._gone(error) from None
        finally:
            self._sent_at = monotonic()

    async def send_end(self) -> None:
        with suppress(OSError):  # the peer is gone, or this was done before
            self._socket.shutdown(socket.SHUT_WR)

    async def linger(self, least: float) -> None:
        """Discard input until the peer ends it, or has all our bytes and `least` seconds are over.

        Closing with input unread resets the connection, which destroys output not yet delivered.
        """
        began, pacer = monotonic(), Pacer()
        waste = memoryview(bytearray(16 << 10))
        with suppress(OSError), anyio.move_on_after(self._timeout):
            while monotonic() < began + least or self._undelivered():
                try:
                    if not self._channel.receive(waste):
                        return
                    await pacer.step()
                except BlockingIOError:
                    with anyio.move_on_after(_LINGER_STEP_SECONDS):
                        await anyio.wait_readable(self._socket.fileno())

    def _undelivered(self) -> bool:
        # A Unix socket puts its bytes straight into the peer's queue.
        tcp = self._socket.family in (socket.AF_INET, socket.AF_INET6)
        return tcp and self._queued("TIOCOUTQ") > 1  # the end itself counts as a byte

    def close(self) -> None:
        self._channel.close()


class WireSource(Source):
    def __init__(self, wire: Wire) -> None:
        self.label = wire.label
        self._wire = wire

    def available(self) -> int:
        return self._wire.available()

    async def readinto(self, view: memoryview) -> int:
        await self._wire.pacer.step()
        return await self._wire.receive(view)


class WireSink(Sink):
    """Closing its writer tells the peer that nothing more will come."""

    def __init__(self, wire: Wire) -> None:
        self.label = wire.label
        self._wire = wire

    async def write(self, views: list[memoryview]) -> None:
        self.written += sum(map(len, views))
        await self._wire.send(views)

    async def commit(self) -> None:
        await self._wire.send_end()
