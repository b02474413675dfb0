"""Descriptors that a loop can wait on: sockets and pipes.

Bytes move only in plain calls between waits, straight between the kernel and their buffer. So a
cancelled read has consumed nothing, and nothing touches a buffer after a call has returned.

Each wait first looks for cancellation. Under uvloop, that of a cancel scope never reaches a task
whose descriptor is ready at every turn.
"""

import asyncio
import fcntl
import io
import math
import os
import socket
import termios
from abc import ABC, abstractmethod
from array import array
from collections.abc import Callable
from contextlib import suppress
from time import perf_counter
from typing import Self

import anyio
from anyio.lowlevel import checkpoint_if_cancelled

from .._core import blocked_since, drop_bytes, regroup, start_slice
from .._runtime import AsyncioScheduler, Proactor, current_loop, pace
from .base import Sink, StreamSource
from .files import IOV_MAX

_BYTES_PER_CALL = 2 << 20
"""The kernel keeps copying while the peer keeps up; this bounds how long a loop is held."""
_SEND_FLAGS = socket.MSG_DONTWAIT | getattr(socket, "MSG_NOSIGNAL", 0)


def _one_call(views: list[memoryview]) -> list[memoryview]:
    if len(views) <= IOV_MAX and sum(map(len, views)) <= _BYTES_PER_CALL:
        return views
    return next(regroup(views[:IOV_MAX], _BYTES_PER_CALL))


class Channel(ABC):
    """Owns one descriptor."""

    eager = True
    """Whether `receive` may be tried before the descriptor has been seen readable."""

    @abstractmethod
    def fileno(self) -> int: ...

    @abstractmethod
    def receive(self, views: list[memoryview]) -> int: ...

    @abstractmethod
    def send(self, views: list[memoryview]) -> int: ...

    @abstractmethod
    def close(self) -> None: ...


def queued_bytes(fd: int, request: str = "FIONREAD") -> int:
    """How much the kernel holds for a descriptor, as this `ioctl` counts; 0 if it cannot say."""
    count = array("i", [0])
    with suppress(OSError):
        fcntl.ioctl(fd, getattr(termios, request), count)
    return count[0]


def send_descriptors(sock: socket.socket, data: bytes, fds: list[int]) -> None:
    """A few bytes, to a Unix socket that has room for them. `socket.send_fds` drops its flags."""
    sock.sendmsg([data], [(socket.SOL_SOCKET, socket.SCM_RIGHTS, array("i", fds))], _SEND_FLAGS)


def receive_descriptors(sock: socket.socket, nbytes: int, most: int) -> tuple[bytes, list[int]]:
    """Bytes, and the descriptors that came with them: none, if the process has no room for all."""
    fds = array("i")
    room = socket.CMSG_LEN(most * fds.itemsize)
    data, ancillary, flags, _ = sock.recvmsg(nbytes, room, socket.MSG_CMSG_CLOEXEC)
    for level, kind, payload in ancillary:
        if (level, kind) == (socket.SOL_SOCKET, socket.SCM_RIGHTS):
            fds.frombytes(payload)
    while fds and flags & socket.MSG_CTRUNC:
        os.close(fds.pop())
    return data, fds.tolist()


class SocketChannel(Channel):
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

    def receive(self, views: list[memoryview]) -> int:
        if len(views) == 1:
            return self._socket.recv_into(views[0][:_BYTES_PER_CALL], 0, socket.MSG_DONTWAIT)
        return self._socket.recvmsg_into(_one_call(views), 0, socket.MSG_DONTWAIT)[0]

    def send(self, views: list[memoryview]) -> int:
        return self._socket.sendmsg(views, (), _SEND_FLAGS)

    def close(self) -> None:
        self._socket.close()


class PipeChannel(Channel):
    def __init__(self, file: io.FileIO, *, eager: bool = False) -> None:
        # A pipe may be in blocking mode, and a FIFO reads as ended until it has a writer.
        self.eager = eager
        self._file = file

    def fileno(self) -> int:
        return self._file.fileno()

    def receive(self, views: list[memoryview]) -> int:
        return os.readv(self.fileno(), _one_call(views))

    def send(self, views: list[memoryview]) -> int:
        return os.writev(self.fileno(), views)

    def close(self) -> None:
        self._file.close()


class Readiness:
    """Waits for a descriptor's input, with asyncio's own calls where it can: they cost the least.

    It has one wait at a time, on any loop. `interrupt` ends that, from any thread.
    """

    def __init__(self) -> None:
        self._interrupt: Callable[[], None] | None = None

    def interrupt(self) -> None:
        if (interrupt := self._interrupt) is not None:
            interrupt()

    async def wait(
        self, fd: int, timeout: float = math.inf, unless: Callable[[], bool] = bool
    ) -> None:
        await checkpoint_if_cancelled()
        await self.watch(fd, timeout, bool, unless)
        start_slice()

    async def watch(
        self, fd: int, timeout: float, arrived: Callable[[], bool], unless: Callable[[], bool]
    ) -> None:
        """Call `arrived` whenever `fd` has input, until it returns False or `timeout` is over.

        `unless` tells whether an interruption came before the wait began.
        """
        scheduler = current_loop()
        if isinstance(scheduler, AsyncioScheduler):
            loop = asyncio.get_running_loop()
            over = loop.create_future()

            def end() -> None:
                if not over.done():
                    over.set_result(None)

            # After a reset, uvloop calls `readable` once and never again. One `arrived` may get the
            # bytes that came before the reset, so it takes a second to get the error.
            told_again = isinstance(loop, asyncio.BaseEventLoop)

            def readable() -> None:
                if not over.done() and not (arrived() and (told_again or arrived())):
                    end()

            self._interrupt = lambda: scheduler.post(end)
            if unless():
                return
            loop.add_reader(fd, readable)
            timer = None if timeout == math.inf else loop.call_later(timeout, end)
            try:
                await over
            finally:
                loop.remove_reader(fd)
                if timer is not None:
                    timer.cancel()
            return
        with anyio.move_on_after(timeout) as scope:
            self._interrupt = lambda: scheduler.post(scope.cancel)
            going = not unless()
            while going:
                await anyio.wait_readable(fd)
                going = arrived()


class ChannelSource(StreamSource):
    """A socket or pipe as a source.

    `buffered` is a file object over the channel, and how many bytes it has read ahead.
    """

    def __init__(
        self,
        channel: Channel,
        label: str,
        proactor: Proactor,
        buffered: tuple[io.BufferedReader, int] | None = None,
    ) -> None:
        super().__init__(label, proactor)
        self._channel = channel
        self._file = buffered[0] if buffered else None
        self._ahead = buffered[1] if buffered else 0

    @property
    def fd(self) -> int | None:
        return None if self._ahead else self._channel.fileno()

    def available(self) -> int:
        return self._ahead or queued_bytes(self._channel.fileno())

    async def readinto(self, view: memoryview) -> int:
        return await self.scatter([view])

    async def scatter(self, views: list[memoryview]) -> int:
        await pace()
        if self._file is not None and self._ahead:
            count = self._file.readinto(views[0][: self._ahead])
            self._ahead -= count
            return count
        ready = self._channel.eager or self.available() > 0
        while True:
            if not ready:
                await self.proactor.on_loop(Readiness().wait, self._channel.fileno())
            try:
                return self._channel.receive(views)
            except BlockingIOError:
                ready = False

    async def aclose(self) -> None:
        self._channel.close()


async def _wait_writable(fd: int) -> None:
    await checkpoint_if_cancelled()
    await anyio.wait_writable(fd)


class ChannelSink(Sink):
    def __init__(self, channel: Channel, label: str, proactor: Proactor) -> None:
        super().__init__(label, proactor)
        self._channel = channel

    async def write(self, views: list[memoryview]) -> None:
        views = [view for view in views if view]
        while views:
            began = perf_counter()
            try:
                count = self._channel.send(_one_call(views))
            except BlockingIOError:
                await self.proactor.on_loop(_wait_writable, self._channel.fileno())
            else:
                blocked_since(began)
                self.written += count
                drop_bytes(views, count)
                if views:
                    await pace()

    def write_now(self, views: list[memoryview]) -> int:
        try:
            count = self._channel.send(views)
        except OSError:
            return 0
        self.written += count
        return count

    async def aclose(self) -> None:
        self._channel.close()
