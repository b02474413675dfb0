"""Descriptors that a loop can wait on: sockets and pipes.

Bytes move only in plain calls between waits, straight between the kernel and their buffer. So a
cancelled read has consumed nothing, and nothing touches a buffer after a call has returned.
"""

import io
import os
import socket
import sys
from abc import ABC, abstractmethod
from array import array
from contextlib import suppress
from typing import Self

import anyio

from .._core.buffers import drop_bytes, regroup
from .._runtime.pacing import Pacer
from .base import Sink, Source
from .vectored_io import IOV_MAX

if sys.platform != "win32":
    import fcntl
    import termios

_DONT_WAIT = getattr(socket, "MSG_DONTWAIT", 0)
_BYTES_PER_CALL = 2 << 20
"""The kernel keeps copying while the peer keeps up; this bounds how long a loop is held."""


class Channel(ABC):
    """Owns one descriptor."""

    eager = True
    """Whether `receive` may be tried before the descriptor has been seen readable."""

    @abstractmethod
    def fileno(self) -> int: ...

    @abstractmethod
    def receive(self, view: memoryview) -> int: ...

    @abstractmethod
    def send(self, views: list[memoryview]) -> int: ...

    @abstractmethod
    def close(self) -> None: ...


def queued_bytes(fd: int, request: str = "FIONREAD") -> int:
    """How much the kernel holds for a descriptor, as this `ioctl` counts; 0 if it cannot say."""
    count = array("i", [0])
    if sys.platform != "win32":
        with suppress(OSError):
            fcntl.ioctl(fd, getattr(termios, request), count)
    return count[0]


class SocketChannel(Channel):
    """On Windows, the socket must be one that does not block."""

    def __init__(self, sock: socket.socket) -> None:
        self._socket = sock

    @classmethod
    def duplicate(cls, original: socket.socket) -> Self:
        """Over the caller's socket, whose own mode and timeout stay as they are."""
        # socket.dup() would set the blocking mode, which both descriptors share.
        kind = original.type | getattr(socket, "SOCK_NONBLOCK", 0)
        return cls(socket.socket(original.family, kind, original.proto, os.dup(original.fileno())))

    def fileno(self) -> int:
        return self._socket.fileno()

    def receive(self, view: memoryview) -> int:
        return self._socket.recv_into(view[:_BYTES_PER_CALL], 0, _DONT_WAIT)

    def send(self, views: list[memoryview]) -> int:
        if sys.platform == "win32":
            return self._socket.send(views[0])
        return self._socket.sendmsg(views, (), _DONT_WAIT)

    def close(self) -> None:
        self._socket.close()


class PipeChannel(Channel):
    def __init__(self, file: io.FileIO, *, eager: bool = False) -> None:
        # A pipe may be in blocking mode, and a FIFO reads as ended until it has a writer.
        self.eager = eager
        self._file = file

    def fileno(self) -> int:
        return self._file.fileno()

    def receive(self, view: memoryview) -> int:
        return os.readv(self.fileno(), [view[:_BYTES_PER_CALL]])

    def send(self, views: list[memoryview]) -> int:
        return os.writev(self.fileno(), views)

    def close(self) -> None:
        self._file.close()


class ChannelSource(Source):
    """`buffered` is a file object over the channel, and how many bytes it has read ahead."""

    def __init__(
        self, channel: Channel, label: str, buffered: tuple[io.BufferedReader, int] | None = None
    ) -> None:
        self.label = label
        self._channel = channel
        self._file = buffered[0] if buffered else None
        self._ahead = buffered[1] if buffered else 0
        self._pacer = Pacer()

    def available(self) -> int:
        return self._ahead or queued_bytes(self._channel.fileno())

    async def readinto(self, view: memoryview) -> int:
        await self._pacer.step()
        if self._file is not None and self._ahead:
            count = self._file.readinto(view[: self._ahead])
            self._ahead -= count
            return count
        ready = self._channel.eager or self.available() > 0
        while True:
            if not ready:
                await anyio.wait_readable(self._channel.fileno())
            try:
                return self._channel.receive(view)
            except BlockingIOError:
                ready = False

    async def aclose(self) -> None:
        self._channel.close()


class ChannelSink(Sink):
    def __init__(self, channel: Channel, label: str) -> None:
        self.label = label
        self._channel = channel
        self._pacer = Pacer()

    async def write(self, views: list[memoryview]) -> None:
        views = [view for view in views if view]
        while views:
            batch = next(regroup(views[:IOV_MAX], _BYTES_PER_CALL))
            try:
                count = self._channel.send(batch)
            except BlockingIOError:
                await anyio.wait_writable(self._channel.fileno())
            else:
                self.written += count
                drop_bytes(views, count)
                if views:
                    await self._pacer.step()

    def write_now(self, data: bytes) -> int:
        try:
            count = self._channel.send([memoryview(data)])
        except OSError:
            return 0
        self.written += count
        return count

    async def aclose(self) -> None:
        self._channel.close()
