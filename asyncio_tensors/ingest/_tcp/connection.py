"""One connection's bytes, with its deadlines, plain or through TLS.

Each direction is used by one thread at a time: the library's, or for small records the caller's.
"""

import math
import os
import select
import socket
import ssl
import struct
import threading
import weakref
from collections.abc import Callable
from contextlib import suppress
from time import monotonic

import anyio

from ..._core import drop_bytes, view_of
from ..._io import ChannelSink, Inbox, Readiness, SocketChannel, queued_bytes
from ..._runtime import Proactor, pace
from .._bounds import Allowance, TimeoutPolicy
from .._faults import PeerGoneError, TooSlowError, blame

_LINGER_STEP_SECONDS = 0.005


_own: weakref.WeakSet[socket.socket] = weakref.WeakSet()


def not_inherited(sock: socket.socket) -> socket.socket:
    """Have a forked child close its copy, which would hide this process's death from the peer."""
    _own.add(sock)
    return sock


def _close_in_child() -> None:
    for sock in list(_own):
        sock.close()


os.register_at_fork(after_in_child=_close_in_child)


class Connection:
    """Owns a connected socket that does not block.

    Attributes:
        between: The next byte would begin a record.
        wanted_since: When the consumer began to wait for a tensor, if it does. Only then is a
            silent peer idle: otherwise, it may well be waiting for us.
        draining: Silence between records now counts as the end.
        watchable: The socket is readable whenever `receive_now` has something to give.
        inbox: Where the peer's values may lie in shared memory.
    """

    watchable = True
    inbox: Inbox | None = None

    def __init__(
        self, sock: socket.socket, label: str, timeouts: TimeoutPolicy, proactor: Proactor
    ) -> None:
        self.label = label
        self.between = self.draining = self._emptied = False
        self.wanted_since: float | None = None
        self.incoming = Allowance(timeouts)
        self.outgoing = Allowance(timeouts)
        self._timeout = timeouts.timeout
        self._socket = not_inherited(sock)
        self._channel = SocketChannel(sock)
        self._sink = ChannelSink(self._channel, label, proactor)
        self._sent_at = -math.inf
        self._sent_directly = 0
        self._readiness = Readiness()
        if sock.family in (socket.AF_INET, socket.AF_INET6):
            with suppress(OSError):  # the peer may be gone already
                sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)

    def reset_unless_closed(self) -> None:
        """If this process dies, the peer gets a reset, which it cannot take for a handler's end."""
        self._set_linger(True)

    def _set_linger(self, abortive: bool) -> None:
        with suppress(OSError):  # the peer may be gone already
            self._socket.setsockopt(
                socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", abortive, 0)
            )

    def drain(self) -> None:
        """From any thread."""
        self.draining = True
        self._readiness.interrupt()

    def fileno(self) -> int:
        return self._socket.fileno()

    def available(self) -> int:
        return queued_bytes(self._socket.fileno())

    def peer_has_finished(self) -> bool:
        """Whether the end of its stream has arrived, behind any bytes that are not yet read."""
        if not hasattr(select, "POLLRDHUP"):
            return False
        poll = select.poll()
        poll.register(self._socket, select.POLLRDHUP)
        return bool(poll.poll(0))

    def _idle_left(self) -> float:
        since, sent = self.wanted_since, self._sent_at
        if since is None or sent == math.inf:
            return self._timeout
        return max(0, max(since, sent) + self._timeout - monotonic())

    async def watch(self, arrived: Callable[[], bool]) -> None:
        """Between records. It leaves an idle peer and `drain` for `receive` to deal with."""
        fd = self._socket.fileno()
        await self._readiness.watch(fd, self._timeout, arrived, lambda: self.draining)

    async def _await_input(self, timeout: float) -> None:
        """Or a timeout, or `drain`."""
        fd = self._socket.fileno()
        await self._readiness.wait(fd, timeout, lambda: self.draining and self.between)

    def receive_now(self, *views: memoryview) -> int:
        """Receive without waiting. Raises `BlockingIOError` if there is no input."""
        try:
            count = self._channel.receive(list(views))
        except ConnectionError as error:
            raise self.gone(error) from None
        self._emptied = count < sum(map(len, views))
        return count

    async def receive(self, *views: memoryview) -> int:
        if self.between and self._emptied:  # the peer is likely to wait for a reply first
            await self._await_input(self._idle_left())
        while True:
            draining = self.draining
            try:
                count = self.receive_now(*views)
            except BlockingIOError:
                pass
            else:
                self.incoming.earn(count)
                return count
            if not self.between:
                self.incoming.check(self.label, "sent")
                began = monotonic()
                await self._await_input(self.incoming.left)
                self.incoming.spend(monotonic() - began)
            elif draining:
                if self._socket.family != socket.AF_UNIX:
                    return 0
                # What has slipped in is still read, and a later write fails in the client.
                self._socket.shutdown(socket.SHUT_RD)
            elif left := self._idle_left():
                await self._await_input(left)
            else:
                raise TooSlowError(
                    f"{self.label}: the client sent nothing within idle_timeout={self._timeout:g}"
                )

    def gone(self, error: OSError) -> PeerGoneError:
        return blame(PeerGoneError(error.errno, f"{self.label}: {error.strerror}"), self.label)

    def has_sent_since(self, moment: float) -> bool:
        return self._sent_at > moment

    def send_now(self, views: list[memoryview]) -> int:
        """Send what needs no waiting, and return how much that was. `send` reports any error."""
        try:
            count = self._channel.send(views)
        except OSError:
            return 0
        self._sent_at = monotonic()
        self._sent_directly += count
        return count

    def delivery(self) -> tuple[int, bool]:
        """How many bytes have left this machine, and whether more wait to."""
        fd = self._socket.fileno()
        queued = 0 if fd < 0 else queued_bytes(fd, "TIOCOUTQ")
        sent = self._sent_directly + self._sink.written
        return sent - queued, queued > 0 or self._sent_at == math.inf

    async def send(self, views: list[memoryview]) -> None:
        views, self._sent_at = list(views), math.inf
        try:
            while views:
                self.outgoing.check(self.label, "read")
                began, before = monotonic(), self._sink.written
                with anyio.move_on_after(self.outgoing.left):
                    await self._sink.write(views)
                self.outgoing.spend(monotonic() - began)
                self.outgoing.earn(self._sink.written - before)
                drop_bytes(views, self._sink.written - before)
            self.outgoing.renew()
        except ConnectionError as error:
            raise self.gone(error) from None
        finally:
            self._sent_at = monotonic()

    async def send_end(self) -> None:
        with suppress(OSError):  # the peer is gone, or this was done before
            self._socket.shutdown(socket.SHUT_WR)

    async def linger(self, least: float) -> None:
        """Discard input until the peer ends it, or has all our bytes and `least` seconds are over.

        Closing with input unread resets the connection, which destroys output not yet delivered.
        """
        began = monotonic()
        waste = view_of(bytearray(16 << 10))
        with suppress(OSError), anyio.move_on_after(self._timeout):
            while monotonic() < began + least or self._undelivered():
                try:
                    if not self._channel.receive([waste]):
                        return
                    await pace()
                except BlockingIOError:
                    with anyio.move_on_after(_LINGER_STEP_SECONDS):
                        await anyio.wait_readable(self._socket.fileno())

    def _undelivered(self) -> bool:
        # A Unix socket puts its bytes straight into the peer's queue.
        tcp = self._socket.family in (socket.AF_INET, socket.AF_INET6)
        return tcp and queued_bytes(self._socket.fileno(), "TIOCOUTQ") > 1  # the end counts as one

    def close(self) -> None:
        self._set_linger(False)
        self._channel.close()


_RECEIVE_BYTES = 64 << 10
_ENCRYPT_BYTES = 256 << 10
_RECORD_BYTES = 16 << 10


def check_context(context: object) -> None:
    if context is not None and not isinstance(context, ssl.SSLContext):
        raise TypeError(f"ssl must be an ssl.SSLContext, not {type(context).__name__}")


class TlsConnection(Connection):
    """A connection through TLS. It is the server's side if there is no `hostname`."""

    watchable = False  # input may lie in the TLS state

    def __init__(
        self,
        sock: socket.socket,
        label: str,
        timeouts: TimeoutPolicy,
        proactor: Proactor,
        context: ssl.SSLContext,
        hostname: str | None,
    ) -> None:
        super().__init__(sock, label, timeouts, proactor)
        self._in, self._out = ssl.MemoryBIO(), ssl.MemoryBIO()
        self._server = hostname is None
        self._tls = context.wrap_bio(self._in, self._out, self._server, hostname)
        self._lock = threading.Lock()
        self._raw = view_of(bytearray(_RECEIVE_BYTES))
        self._ended = False

    def _broken(self, error: ssl.SSLError) -> OSError:
        return PeerGoneError(f"{self.label}: TLS failed: {error}") if self._server else error

    async def _feed(self) -> bool:
        count = await super().receive(self._raw)
        with self._lock:
            self._in.write(self._raw[:count])
        return count > 0

    async def _flush(self) -> None:
        with self._lock:
            data = self._out.read()
        if data:
            await super().send([view_of(data)])

    async def shake_hands(self) -> None:
        while True:
            try:
                self._tls.do_handshake()
            except ssl.SSLWantReadError:
                await self._flush()
                if not await self._feed():
                    gone = PeerGoneError(f"{self.label} left during the TLS handshake")
                    raise blame(gone, self.label) from None
            except ssl.SSLError as error:
                with suppress(OSError):
                    await self._flush()  # the alert that says why
                raise self._broken(error) from None
            else:
                return await self._flush()

    def available(self) -> int:
        with self._lock:
            return self._tls.pending()

    async def receive(self, *views: memoryview) -> int:
        view, done = views[0], 0
        while done < len(view):
            rest = view[done : done + _RECORD_BYTES]
            try:
                with self._lock:
                    count: int = self._tls.read(len(rest), rest)  # type: ignore[assignment]
            except ssl.SSLZeroReturnError:
                break
            except ssl.SSLWantReadError:
                # Most clients close without notice. A record that is cut short is still found.
                if done or not await self._feed():
                    break
            except ssl.SSLError as error:
                if done:
                    break
                raise self._broken(error) from None
            else:
                if not count:
                    break
                done += count
        return done

    def send_now(self, views: list[memoryview]) -> int:
        return 0  # what is encrypted cannot be taken back if the socket has no room

    async def send(self, views: list[memoryview]) -> None:
        for view in views:
            for start in range(0, len(view), _ENCRYPT_BYTES):
                try:
                    with self._lock:
                        self._tls.write(view[start : start + _ENCRYPT_BYTES])
                except ssl.SSLError as error:
                    raise self._broken(error) from None
                if self._out.pending >= _ENCRYPT_BYTES:
                    await self._flush()
                    await pace()
        await self._flush()

    async def send_end(self) -> None:
        with self._lock:
            # Shutting down also reads, and fails on any data that it finds: so it must find none.
            if not self._ended and not self._tls.pending():
                unread = self._in.read()
                with suppress(ssl.SSLError):
                    self._tls.unwrap()
                self._in.write(unread)
            self._ended = True
        with suppress(OSError):
            await self._flush()
        await super().send_end()
