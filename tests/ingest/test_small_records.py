"""Small records that come one by one are decoded on the reader's own loop, and the rest are not."""

import random
import socket
import struct
import threading

import anyio
import numpy as np
import pytest

import asyncio_tensors as at
from asyncio_tensors import ingest
from asyncio_tensors.ingest._tcp.connection import Connection

from ..support.arrays import assert_all_same, noise
from ..support.cancelling import every_way
from .tools import LOOPBACK, echo, npy, rest_of, until

pytestmark = pytest.mark.anyio
KINDS = [
    np.array(7),
    noise((5, 3), "<f4"),
    noise((5, 3), ">i2").T,
    np.zeros((0, 2)),
    np.ones(2, [("a", "u1"), ("b", "f8")]),  # its header must be parsed
    noise(16_256),  # the record is as long as the first read
    noise(40_000),
    noise(70_000),
]


async def test_requests_and_replies_take_no_hop_also_after_a_large_one(monkeypatch):
    threads, receive = [], Connection.receive_now

    def noting(wire, *views):
        threads.append(threading.get_ident())
        return receive(wire, *views)

    async def exchange(*sizes):
        threads.clear()
        for size in sizes:
            await writer.write(np.ones(size))
            assert (await reader.read())[1].shape == (size,)
        return set(threads)

    monkeypatch.setattr(Connection, "receive_now", noting)
    here = {threading.get_ident()}
    async with ingest.serve(echo) as server, ingest.connect(port=server.port) as (reader, writer):
        assert await exchange(1, 2, 500, 1) == here
        assert await exchange(100_000, 1) > here
        assert await exchange(1, 2, 500, 1) == here


@pytest.mark.parametrize("seed", range(3))
async def test_any_records_cut_anywhere_are_read_in_any_way(seed):
    chance, seen, expected = random.Random(seed), [], []
    arrays = chance.choices(KINDS, k=60)

    async def handler(reader, writer):
        for index, array in enumerate(arrays):
            way = chance.choice(["read", "read", "peek", "out", "skip", "stack"])
            if way == "peek":
                assert await reader.peek() == at.TensorSpec(
                    f"arr_{index}", array.dtype, array.shape
                )
            if way == "skip":
                await reader.skip()
                continue
            expected.append(array)
            if way == "stack":
                seen.append((await reader.read_stack(1))[0, ...])
            else:
                name, found = await reader.read(np.empty_like(array) if way == "out" else None)
                assert name == f"arr_{index}"
                seen.append(found)
        assert [each async for each in reader] == []

    async with ingest.serve(handler) as server:
        async with await anyio.connect_tcp(LOOPBACK, server.port) as stream:
            cutter = random.Random(seed)
            for record in map(npy, arrays):
                cut = cutter.choice([0, 0, 0, 3, 128, len(record) - 1])
                for piece in filter(None, (record[:cut], record[cut:])):
                    await stream.send(piece)
                    await anyio.sleep(cutter.choice([0, 0.002, 0.002]))  # only varies the paths
            await stream.send_eof()
            assert await rest_of(stream) == b""
    assert_all_same(seen, expected)
    assert all(array.flags.writeable and array.flags.aligned for array in seen)


async def test_they_stop_at_the_budget_while_the_handler_is_busy():
    go, seen, record = anyio.Event(), [], npy(noise(8000))

    async def handler(reader, writer):
        await writer.write((await reader.read())[1][:1])
        await go.wait()
        seen.extend([array async for _, array in reader])

    async with ingest.serve(handler, max_buffered_bytes=1 << 20) as server:
        async with await anyio.connect_tcp(LOOPBACK, server.port) as stream:
            await stream.send(record)
            await stream.receive()
            for count in range(2, 14):
                await stream.send(record)
                await until(lambda count=count: server.stats().tensors >= min(count, 5))
                await anyio.wait_all_tasks_blocked()
            assert server.stats().tensors == 5  # the handler's, and two windows of 16 KiB
            go.set()
            await stream.send_eof()
            await rest_of(stream)
    assert len(seen) == 12


async def test_a_large_reply_is_read_ahead_after_a_small_one():
    sent = anyio.Event()

    async def handler(reader, writer):
        await writer.write(np.array(1))
        await reader.read()
        await writer.write(np.ones(15 << 20, "u1"))  # more than the kernel holds
        sent.set()

    async with (
        ingest.serve(handler) as server,
        ingest.connect(port=server.port) as (reader, writer),
    ):
        await writer.write((await reader.read())[1])
        await until(sent.is_set)
        assert (await reader.read())[1].size == 15 << 20


async def test_a_reset_between_records_is_not_taken_for_the_end():
    read, errors = anyio.Event(), []

    async def handler(reader, writer):
        await reader.read()
        read.set()
        with pytest.raises(ConnectionError) as caught:
            await reader.read()
        errors.append(caught.value)

    async with ingest.serve(handler) as server:
        with socket.create_connection((LOOPBACK, server.port)) as sock:
            sock.sendall(npy(1))
            await read.wait()
            sock.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
    assert "reset" in str(errors[0])


async def test_a_reset_that_comes_together_with_a_record_is_seen():
    read, over = anyio.Event(), anyio.Event()

    async def handler(reader, writer):
        await reader.read()
        read.set()
        assert (await reader.read())[1] == 2
        with pytest.raises(ConnectionError):
            await reader.read()
        over.set()

    async with ingest.serve(handler, idle_timeout=None) as server:
        with socket.create_connection((LOOPBACK, server.port)) as sock:
            sock.sendall(npy(1))
            await read.wait()
            await anyio.wait_all_tasks_blocked()
            sock.sendall(npy(2))
            sock.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        await until(over.is_set)


async def test_a_small_tensor_past_a_limit_is_refused():
    async with ingest.serve(echo, limits=at.Limits(max_tensor_bytes=8)) as server:
        async with ingest.connect(port=server.port) as (reader, writer):
            await writer.write(np.ones(1))
            await reader.read()
            await writer.write(np.ones(2))
            with pytest.raises(ConnectionAbortedError, match="max_tensor_bytes=8"):
                await reader.read()


@pytest.mark.parametrize("closed", ["reader", "pool"])
async def test_closing_ends_a_wait_for_a_reply(closed):
    async def read():
        with pytest.raises((ValueError, RuntimeError), match=f"the {closed} is closed"):
            await reader.read()

    async with ingest.serve(echo) as server, at.ProactorPool() as pool:
        async with ingest.connect(port=server.port, pool=pool) as (reader, writer):
            await writer.write(np.array(1))
            await reader.read()
            async with anyio.create_task_group() as tasks:
                tasks.start_soon(read)
                await anyio.wait_all_tasks_blocked()
                await (reader if closed == "reader" else pool).aclose()
            if closed == "pool":
                with pytest.raises(RuntimeError, match="the pool is closed"):
                    await writer.aclose()


@every_way
async def test_a_cancelled_read_loses_no_reply(canceller):
    async def read():
        seen.append(int((await reader.read())[1]))

    seen = []
    async with ingest.serve(echo) as server, ingest.connect(port=server.port) as (reader, writer):
        for step in canceller.steps():
            await writer.write(np.array(step))
            await canceller.cancels(step, read)
        await writer.aclose()
        seen.extend([int(array) async for _, array in reader])
    assert seen == list(range(step + 1))
