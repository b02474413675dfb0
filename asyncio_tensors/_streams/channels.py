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

import anyio

from .._core.buffers import drop_bytes, regroup
from .._runtime.pacing import Pacer
from .base import Sink, Source
from .vectored_io import IOV_MAX

if sys.platform != "win32":
    import fcntl
    import termios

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


class SocketChannel(Channel):
    """A duplicate of the caller's socket, whose own mode and timeout stay as they are."""

    def __init__(self, original: socket.socket) -> None:
        # socket.dup() would set the blocking mode, which both descriptors share.
        kind = original.type | getattr(socket, "SOCK_NONBLOCK", 0)
        self._socket = socket.socket(
            original.family, kind, original.proto, os.dup(original.fileno())
        )

    def fileno(self) -> int:
        return self._socket.fileno()

    def receive(self, view: memoryview) -> int:
        return self._socket.recv_into(view, 0, socket.MSG_DONTWAIT)

    def send(self, views: list[memoryview]) -> int:
        return self._socket.sendmsg(views, (), socket.MSG_DONTWAIT)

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
        return os.readv(self.fileno(), [view])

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
        if self._ahead:
            return self._ahead
        count = array("i", [0])
        try:
            fcntl.ioctl(self._channel.fileno(), termios.FIONREAD, count)
        except OSError:
            return 0
        return count[0]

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
                return self._channel.receive(view[:_BYTES_PER_CALL])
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
