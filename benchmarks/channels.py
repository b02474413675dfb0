"""Ways to pass arrays between two processes of one host. Each stays open from round to round.

A channel is made in the receiving process, and its `far_end` is entered in the other. The peers
pass bare values, and copy none where their API allows.
"""

import asyncio
import multiprocessing
from contextlib import ExitStack, asynccontextmanager
from multiprocessing.shared_memory import SharedMemory
from pathlib import Path

import numpy as np

from asyncio_tensors import ingest

SPAWN = multiprocessing.get_context("spawn")


class Ours:
    def __init__(self, reader, writer) -> None:
        self.send, self.reserve, self._reader = writer.write, writer.reserve, reader

    async def receive(self) -> np.ndarray:
        return (await self._reader.read())[1]

    @staticmethod
    @asynccontextmanager
    async def open(folder: Path, largest: int, start):
        async def handler(reader, writer) -> None:
            near.set_result(Ours(reader, writer))
            await over.wait()

        near, over = asyncio.get_running_loop().create_future(), asyncio.Event()
        async with ingest.serve(handler, path=folder / "ours", idle_timeout=None):
            try:
                async with start(Ours.far_end, folder / "ours") as ask:
                    yield await near, ask
                    over.set()
            finally:
                over.set()

    @staticmethod
    @asynccontextmanager
    async def far_end(path: Path):
        async with ingest.connect(path=path) as (reader, writer):
            yield Ours(reader, writer)


class ZeroMQ:
    """Under asyncio in the receiving process. The other one blocks, which is faster."""

    def __init__(self, sock, *, awaited: bool) -> None:
        self._socket, self._awaited, self._copy = sock, awaited, True

    async def send(self, array: np.ndarray) -> None:
        sent = self._socket.send(array, copy=False)
        if self._awaited:
            await sent

    async def receive(self) -> np.ndarray:
        data = self._socket.recv(copy=self._copy)
        array = np.frombuffer(await data if self._awaited else data, np.float32)
        self._copy = array.nbytes < 64 << 10  # below that, its docs say that a copy is faster
        return array

    @staticmethod
    @asynccontextmanager
    async def open(folder: Path, largest: int, start):
        import zmq.asyncio

        with zmq.asyncio.Context() as context, context.socket(zmq.PAIR) as sock:
            sock.bind(address := f"ipc://{folder}/zeromq")
            async with start(ZeroMQ.far_end, address) as ask:
                yield ZeroMQ(sock, awaited=True), ask

    @staticmethod
    @asynccontextmanager
    async def far_end(address: str):
        import zmq

        with zmq.Context() as context, context.socket(zmq.PAIR) as sock:
            sock.connect(address)
            yield ZeroMQ(sock, awaited=False)


class TorchQueue:
    """It blocks. Each tensor moves to new shared memory, as those of a `DataLoader` do."""

    def __init__(self, incoming, outgoing) -> None:
        import torch.multiprocessing

        self._incoming, self._outgoing, self._wrap = incoming, outgoing, torch.from_numpy

    async def send(self, array: np.ndarray) -> None:
        self._outgoing.put(self._wrap(array))

    async def receive(self) -> np.ndarray:
        return self._incoming.get().numpy()

    @staticmethod
    @asynccontextmanager
    async def open(folder: Path, largest: int, start):
        here, there = SPAWN.Queue(8), SPAWN.Queue(8)
        async with start(TorchQueue.far_end, there, here) as ask:
            yield TorchQueue(here, there), ask

    @staticmethod
    @asynccontextmanager
    async def far_end(incoming, outgoing):
        yield TorchQueue(incoming, outgoing)


class _Slots:
    """One direction of a ring."""

    COUNT, HEADER = 4, 64

    def __init__(self, largest: int) -> None:
        self.stride, self.turn = self.HEADER + largest, 0
        self.memory = SharedMemory(create=True, size=self.COUNT * self.stride)
        self.free, self.full = SPAWN.Semaphore(self.COUNT), SPAWN.Semaphore(0)

    def next(self, length: int | None = None) -> np.ndarray:
        start, self.turn = self.turn * self.stride, (self.turn + 1) % self.COUNT
        header = np.ndarray(1, np.int64, self.memory.buf, start)
        if length is not None:
            header[0] = length
        return np.ndarray(header[0], np.float32, self.memory.buf, start + self.HEADER)


class Ring:
    """Slots of `multiprocessing.shared_memory`. It blocks, and a result lasts until the next."""

    def __init__(self, incoming: _Slots, outgoing: _Slots) -> None:
        self._incoming, self._outgoing, self._holds = incoming, outgoing, False

    async def send(self, array: np.ndarray) -> None:
        self._outgoing.free.acquire()
        self._outgoing.next(len(array))[:] = array
        self._outgoing.full.release()

    @asynccontextmanager
    async def reserve(self, length: int, dtype: type):
        self._outgoing.free.acquire()
        yield self._outgoing.next(length)
        self._outgoing.full.release()

    async def receive(self) -> np.ndarray:
        if self._holds:
            self._incoming.free.release()
        self._holds = self._incoming.full.acquire()
        return self._incoming.next()

    @staticmethod
    @asynccontextmanager
    async def open(folder: Path, largest: int, start):
        with ExitStack() as stack:
            here, there = _Slots(largest), _Slots(largest)
            for each in here, there:
                stack.callback(each.memory.unlink)
            async with start(Ring.far_end, there, here) as ask:
                yield Ring(here, there), ask

    @staticmethod
    @asynccontextmanager
    async def far_end(incoming: _Slots, outgoing: _Slots):
        yield Ring(incoming, outgoing)
