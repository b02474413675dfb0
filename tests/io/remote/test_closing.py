"""The `server` fixture fails a test that leaves a connection open."""

import asyncio
import gc
import socket
import threading
import weakref
from dataclasses import replace

import anyio
import numpy as np
import pytest

import asyncio_tensors as at
from asyncio_tensors._io import Access
from asyncio_tensors._io.remote import open_url
from asyncio_tensors._runtime.futures import Cancelled
from asyncio_tensors._runtime.pool import Pool
from asyncio_tensors._runtime.tasks import wait_detached
from asyncio_tensors.testing._http import Behaviour

from .support import MIB, assert_idle, checkpoint, noise, npy, opened, read, until

pytestmark = pytest.mark.anyio

KINDS = {"ranged": {}, "spooled": {"ranges": False}, "streamed": {"ranges": False, "chunked": True}}


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("stall_after", [10, MIB], ids=["header", "payload"])
async def test_a_cancelled_load_lets_go_of_everything(server, pool, kind, stall_after):
    server.behaviour = Behaviour(stall_after=stall_after, **KINDS[kind])
    url, out = server.put("a", npy(np.ones(9 * MIB, np.uint8))), np.zeros(9 * MIB, np.uint8)
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(lambda: at.load(url, out=out, pool=pool))
        await until(server.stalled)
        tasks.cancel_scope.cancel()
    out[:] = 7
    server.release()
    await assert_idle(server)
    assert (out == 7).all()


def test_repeated_cancellation_at_any_moment_leaks_nothing(server, pool):
    url = server.put("a", checkpoint()[1])

    async def main():
        await at.load_dict(url, pool=pool)
        cancelled = 0
        for step in range(60):
            task = asyncio.create_task(at.load_dict(url, pool=pool))
            await asyncio.sleep(step * 0.0002)
            while not task.done():
                task.cancel()
                await asyncio.sleep(0.0001)
            cancelled += task.cancelled() or not task.result()
        assert cancelled

    gc.disable()  # or the collector might close what the library forgot
    try:
        asyncio.run(main())
        assert server.wait_idle(10)
    finally:
        gc.enable()


@pytest.mark.parametrize("kind", ["ranged", "spooled"])
async def test_a_source_outlives_a_cancelled_read(server, kind):
    data = noise(4 * MIB).tobytes()
    server.behaviour = Behaviour(stall_after=MIB, **KINDS[kind])
    async with opened(server.put("a", data)) as source:
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(read, source, (0, len(data)))
            await until(server.stalled)
            tasks.cancel_scope.cancel()
        server.release()
        assert await read(source, (0, len(data))) == [data]
    assert len(server.requests) == {"ranged": 3, "spooled": 1}[kind]


async def test_closing_stops_the_reads_of_other_tasks(server):
    async def doomed():
        with pytest.raises(Cancelled):
            await read(source, (MIB, 2 * MIB))

    server.behaviour = Behaviour(stall_after=MIB)
    async with opened(server.put("a", bytes(4 * MIB))) as source:
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(doomed)
            await until(server.stalled)
            await source.aclose()
        await doomed()


@pytest.mark.parametrize("kind", KINDS)
async def test_a_pool_that_closes_first_takes_the_connections_with_it(server, kind):
    pool = Pool()
    server.behaviour = Behaviour(**KINDS[kind])
    source = await open_url(server.put("a", bytes(MIB)), Access(), pool.choose())
    await wait_detached(pool.close())
    await assert_idle(server)
    await source.aclose()
    with pytest.raises(Cancelled):
        await open_url(server.url("a"), Access(), pool.choose())


async def test_cancelling_a_tls_handshake_closes_its_connection():
    async def hello():
        connection, _ = await anyio.to_thread.run_sync(listener.accept)
        connection.settimeout(10)
        assert await anyio.to_thread.run_sync(connection.recv, MIB)
        return connection

    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.settimeout(30)
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(at.load, f"https://127.0.0.1:{listener.getsockname()[1]}/a")
            connection = await hello()
            tasks.cancel_scope.cancel()
        with connection:
            while connection.recv(MIB):  # it times out if the client is still there
                pass


@pytest.mark.parametrize("kind", KINDS)
def test_a_dropped_result_is_freed_at_once(server, kind):
    server.behaviour = Behaviour(**KINDS[kind])
    server.script = lambda request: (
        None if request.index else replace(server.behaviour, cut_after=9)
    )
    url, out, freed = (
        server.put("a", npy(noise(9 * MIB))),
        np.zeros(9 * MIB, np.uint8),
        threading.Event(),
    )
    weakref.finalize(out, freed.set)
    gc.disable()
    try:
        at.sync.load(url, out=out)
        del out
        assert freed.wait(10)
    finally:
        gc.enable()
