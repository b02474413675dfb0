"""A Unix socket whose two ends may both be this library's, and then share memory.

Our client gives its socket an abstract name, which any other server ignores. Our server answers
such a name with a greeting, and with a socket for each direction, over which that direction's
`Outbox` and `Inbox` talk. So a peer that is not ours never gets a byte that it does not know.
"""

import errno
import os
import secrets
import socket
import struct
import sys
import threading
from collections.abc import Callable
from contextlib import ExitStack, suppress
from typing import TypeAlias

from ..._io import Inbox, Outbox, receive_descriptors, send_descriptors
from ..._runtime import Proactor
from .._bounds import TimeoutPolicy
from .connection import Connection, not_inherited

Budget: TypeAlias = Callable[[int], bool]

_NAME = b"\0asyncio_tensors/1/"
_GREETING = b"\x93HELLO\x00\x01"
_CREDENTIALS = struct.Struct("iII")
_CLIENT_BYTES = 1 << 30
"""The most that a client's segments, of both directions, may come to."""


def announce(sock: socket.socket) -> None:
    """Before a client connects. The name is in no file system, and goes with the socket."""
    if sys.platform == "linux":
        with suppress(OSError):
            sock.bind(_NAME + secrets.token_hex(12).encode())


def is_announced(peer: object) -> bool:
    return isinstance(peer, bytes) and peer.startswith(_NAME)


def peer_user(sock: socket.socket) -> int:
    credentials = sock.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
    user: int = _CREDENTIALS.unpack(credentials)[1]
    return user


class LocalConnection(Connection):
    """Either end. With `share`, it shares memory with a peer of its own user that is willing."""

    def __init__(
        self,
        sock: socket.socket,
        label: str,
        timeouts: TimeoutPolicy,
        proactor: Proactor,
        *,
        share: bool,
    ) -> None:
        super().__init__(sock, label, timeouts, proactor)
        self._proactor, self._share, self._process = proactor, share, os.getpid()
        self._outbox: Outbox | None = None

    def _link(self, sending: socket.socket, receiving: socket.socket, budget: Budget) -> None:
        self._share = self._share and peer_user(self._socket) == os.geteuid()
        for channel in sending, receiving:
            not_inherited(channel).setblocking(False)
        self._outbox = Outbox(sending, budget, self._proactor)
        self.inbox = Inbox(receiving, budget, self._proactor, self.label, welcome=self._share)

    def outbox(self, nbytes: int) -> Outbox | None:
        """Its outbox, if a record with so many bytes of values is to go through that."""
        outbox = self._outbox
        return outbox if self._share and outbox is not None and outbox.wants(nbytes) else None

    def _unlink(self) -> None:
        boxes, self._outbox, self.inbox = (self._outbox, self.inbox), None, None
        if self._process == os.getpid():  # a child's locks may be held, and it has unmapped them
            for box in filter(None, boxes):
                box.close()

    def close(self) -> None:
        self._unlink()
        super().close()


class LocalServer(LocalConnection):
    """The server's end, for a client that `is_announced`."""

    def greet(self, budget: Budget) -> None:
        """If this fails, the connection is a plain one. `budget` is as for an `Inbox`."""
        try:
            with ExitStack() as theirs, ExitStack() as ours:
                ends = []
                for _ in range(2):
                    own, other = socket.socketpair()
                    ends.append((ours.enter_context(own), theirs.enter_context(other)))
                (sending, their_receiving), (receiving, their_sending) = ends
                self._link(sending, receiving, budget)
                given = [their_sending.fileno(), their_receiving.fileno()]
                send_descriptors(self._socket, _GREETING, given)
                ours.pop_all()
        except OSError:
            self._unlink()

    def _say_farewell(self) -> None:
        if self._outbox is not None:
            self._outbox.say_farewell()

    async def send_end(self) -> None:
        self._say_farewell()
        await super().send_end()

    def close(self) -> None:
        self._say_farewell()
        super().close()


class LocalClient(LocalConnection):
    """The client's end. The greeting may come at any time, or never, and nothing waits for it."""

    def __init__(self, sock: socket.socket, label: str, proactor: Proactor, *, share: bool) -> None:
        super().__init__(sock, label, TimeoutPolicy(), proactor, share=share)
        self._greeting_may_come, self._lock = True, threading.Lock()
        self._mapped = 0

    def _budget(self, nbytes: int) -> bool:
        with self._lock:
            if fits := self._mapped + nbytes <= _CLIENT_BYTES:
                self._mapped += nbytes
        return fits

    def _take_greeting(self) -> None:
        """Look at the first bytes. Raises as `receive_now` does."""
        with self._lock:
            if not self._greeting_may_come:
                return
            greeted = self._socket.recv(len(_GREETING), socket.MSG_PEEK) == _GREETING
            if greeted:
                fds = receive_descriptors(self._socket, len(_GREETING), 2)[1]
                if len(fds) == 2:
                    sending, receiving = (socket.socket(fileno=fd) for fd in fds)
                    self._link(sending, receiving, self._budget)
                else:
                    for fd in fds:
                        os.close(fd)
            self._greeting_may_come = False

    def _take_any_greeting(self) -> None:
        """This leaves the socket's error, which is told only once, for the reader."""
        if self._greeting_may_come and self.available():
            with suppress(OSError):
                self._take_greeting()

    def outbox(self, nbytes: int) -> Outbox | None:
        self._take_any_greeting()
        return super().outbox(nbytes)

    def receive_now(self, *views: memoryview) -> int:
        if self._greeting_may_come:
            try:
                self._take_greeting()
            except ConnectionError as error:
                raise self.gone(error) from None
        count = super().receive_now(*views)
        if not count and self.inbox is not None and not self.inbox.has_farewell():
            raise self.gone(OSError(errno.ECONNRESET, os.strerror(errno.ECONNRESET)))
        return count

    def close(self) -> None:
        """To close with the greeting unread would reset the connection."""
        if self._greeting_may_come:
            with suppress(OSError):
                self._socket.shutdown(socket.SHUT_RD)
            self._take_any_greeting()
        super().close()
