"""One proactor loop against several: many connections at once, and a feed into a busy service.

The larger pool has a loop for each core. The figures of a free-threaded Python, which is run with
`PYTHON_GIL=0`, are kept apart as "no GIL".
"""

import asyncio
import os
import socket
from functools import partial

import uvicorn
import uvloop

import asyncio_tensors as at
from asyncio_tensors import ingest

from . import checkpoint, service
from .harness import GIB, MIB, Bench, helper, size_text
from .traffic import HOST

CONNECTIONS = 64
COUNTS = sorted({1, os.cpu_count() or 1})


async def _receive(pool: at.ProactorPool, ask, size: int, count: int, connections: int) -> None:
    async def handler(reader, _) -> None:
        arrived.put_nowait(sum([int(array[-1]) async for _, array in reader]))

    arrived = asyncio.Queue()
    async with ingest.serve(handler, HOST, pool=pool) as server:
        await ask(server.port, size, count, connections)
        if [await arrived.get() for _ in range(connections)] != [count] * connections:
            raise AssertionError("some records were lost")


async def _many_connections(bench: Bench, pool: at.ProactorPool, loops: str) -> None:
    async with helper("traffic", 0) as ask:
        for size, total in ((4096, 256 * MIB), (MIB // 4, GIB)):
            count = bench.scaled(total // size // CONNECTIONS)
            work = partial(_receive, pool, ask, size, count, CONNECTIONS)
            rate = size * count * CONNECTIONS / await service.median_seconds(bench, work, 0) / 1e9
            bench.note(f"64 connections, records of {size_text(size)}, {loops}", rate, " GB/s")


async def _busy_service(bench: Bench, pool: at.ProactorPool, loops: str, model) -> None:
    with socket.create_server((HOST, 0)) as sock:
        server = uvicorn.Server(uvicorn.Config(service.app, lifespan="off", log_level="error"))
        serving = asyncio.create_task(server.serve([sock]))
        try:
            async with helper("traffic", sock.getsockname()[1]) as ask:
                await ask()
                load = partial(at.load_dict, model, pool=pool)
                feed = partial(_receive, pool, ask, MIB // 4, bench.scaled(256), 4)
                for title, work in (("GPT-2", load), ("Four feeds of 256 x 256 KiB", feed)):
                    seconds = await service.median_seconds(bench, work, model.stat().st_size)
                    bench.note(f"{title} in a saturated uvicorn, {loops}", seconds, " s")
        finally:
            server.should_exit = True
            await serving


async def _measure(bench: Bench) -> None:
    model = checkpoint.fetch(bench)
    for count in COUNTS:
        async with at.ProactorPool(count) as pool:
            loops = f"{count} loop{'s' * (count > 1)}"
            await _many_connections(bench, pool, loops)
            await _busy_service(bench, pool, loops, model)


async def run(bench: Bench) -> None:
    await asyncio.to_thread(uvloop.run, _measure(bench))
