"""Sources, targets and devices that a test controls, and ways to wait for them."""

import os
import threading
from contextlib import asynccontextmanager, contextmanager, suppress

import anyio
import pytest

import asyncio_tensors as at
from asyncio_tensors._devices.host import CpuDevice, HostStream

PATIENCE = 20
"""Seconds after which a wait counts as a hang. A passing test never waits that long."""

on_asyncio = pytest.mark.parametrize("anyio_backend", ["asyncio", "uvloop"], indirect=True)
on_one_loop = pytest.mark.parametrize("anyio_backend", ["asyncio"], indirect=True)
on_trio = pytest.mark.parametrize("anyio_backend", ["trio"], indirect=True)
on_host_and_device = pytest.mark.parametrize("device", [None, "cpu:0"])


async def until(condition):
    with anyio.fail_after(PATIENCE):
        while not condition():
            await anyio.sleep(0.001)


@asynccontextmanager
async def running(call, *args):
    """Run a call beside the body, and cancel it afterwards if it has not ended."""
    async with anyio.create_task_group() as group:
        group.start_soon(call, *args)
        yield
        group.cancel_scope.cancel()


async def cancel_when(condition, call, *args):
    """Cancel a call, which must still be waiting by the time `condition()` holds."""

    async def never_ends():
        await call(*args)
        pytest.fail("the call ended before it was cancelled")

    async with running(never_ends):
        await until(condition)


async def read_all(reader):
    return [array async for _, array in reader]


def open_files():
    """What the descriptors refer to, apart from those that event loops keep for themselves."""
    if not os.path.isdir("/proc/self/fd"):
        pytest.skip("descriptors are listed through /proc")
    names = []
    for fd in os.listdir("/proc/self/fd"):
        with suppress(FileNotFoundError):
            names.append(os.readlink(f"/proc/self/fd/{fd}"))
    return sorted(name for name in names if not name.startswith("anon_inode"))


def open_under(folder):
    return [name for name in open_files() if name.startswith(str(folder))]


class Feed:
    """A `Readable` that waits, and is `starved`, once it has given all that was put in."""

    def __init__(self, data=b"", *, ended=False, step=1 << 30):
        self.given = 0
        self.starved = False
        self._data = bytearray(data)
        self._ended = ended
        self._step = step
        self._news = None

    def put(self, data, *, end=False):
        self._data += data
        self._ended, self.starved = end, False
        if self._news is not None:
            self._news.set()

    async def readinto(self, buffer):
        while self.given == len(self._data) and not self._ended:
            self.starved, self._news = True, anyio.Event()
            await self._news.wait()
        piece = self._data[self.given : self.given + min(len(buffer), self._step)]
        buffer[: len(piece)] = piece
        self.given += len(piece)
        return len(piece)


class Drain:
    """A `Writable` that is `stalled` once it has taken `room` bytes, until `resume`."""

    def __init__(self, room=float("inf")):
        self.data = bytearray()
        self.stalled = False
        self._room = room
        self._resumed = anyio.Event()

    def resume(self):
        self._resumed.set()

    async def write(self, *buffers):
        for buffer in buffers:
            if len(self.data) + len(buffer) > self._room:
                self.stalled = True
                await self._resumed.wait()
            self.data += buffer


class Ranged:
    """A `RangeReadable` that is `stalled` for ever by a read past `limit`."""

    def __init__(self, data, limit=float("inf")):
        self.size = len(data)
        self.given = 0
        self.stalled = False
        self._data = data
        self._limit = limit

    async def read_ranges(self, ranges):
        for offset, buffer in ranges:
            if offset + len(buffer) > self._limit:
                self.stalled = True
                await anyio.sleep_forever()
            buffer[:] = self._data[offset : offset + len(buffer)]
            self.given += len(buffer)


class _GatedStream(HostStream):
    def _copy(self, copies):
        self._backend.before_copy()
        super()._copy(copies)


class GatedBackend(CpuDevice):
    def __init__(self, before_copy):
        super().__init__("gated")
        self.before_copy = before_copy

    def stream(self, threads):
        return _GatedStream(self, threads)


@contextmanager
def stalled_device():
    """A device whose copies wait for the event that comes with it."""
    gate = threading.Event()
    try:
        yield at.Device(GatedBackend(lambda: gate.wait(3 * PATIENCE))), gate
    finally:
        gate.set()
