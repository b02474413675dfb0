"""Loads inside uvicorn, on uvloop, while 32 connections saturate it with JSON work.

The clients are another process, and each of their requests encodes and decodes JSON.
"""

import asyncio
import json
import socket
import statistics
import time
from functools import partial

import numpy as np
import safetensors.numpy
import uvicorn
import uvloop

import asyncio_tensors as at
from asyncio_tensors import ingest

from . import checkpoint
from .harness import GIB, MIB, OURS, Bench, helper, settle
from .traffic import HOST

_DOCUMENT = [{"id": n, "name": f"item {n}", "scores": [n / 7] * 8} for n in range(100)]
_RECORD_BYTES = MIB // 4


async def app(scope, receive, send) -> None:
    json.loads(json.dumps(_DOCUMENT))
    headers = [(b"content-length", b"4")]
    await send({"type": "http.response.start", "status": 200, "headers": headers})
    await send({"type": "http.response.body", "body": b"done"})


async def median_seconds(bench: Bench, work, nbytes: int) -> float:
    times = []
    for _ in range(1 + min(5, bench.rounds)):
        settle(nbytes)
        began = time.perf_counter()
        result = await work()
        times.append(time.perf_counter() - began)
        del result
    return statistics.median(times[1:])


async def _main_job(bench: Bench, model, ask) -> None:
    """The checkpoint and a live feed at once, both onto a device."""
    count, arrived = bench.scaled(1024), asyncio.Queue()

    async def handler(reader, _) -> None:
        arrived.put_nowait(sum([int(array[-1]) async for _, array in reader]))

    async def job() -> dict:
        before, began = await ask()
        feeding = ask(feed.port, _RECORD_BYTES, count)
        weights, _ = await asyncio.gather(at.load_dict(model, device="cpu:0"), feeding)
        if await arrived.get() != count:
            raise AssertionError("some records were lost")
        after, ended = await ask()
        rates.append((after - before) / (ended - began))
        return weights

    rates = []
    async with ingest.serve(handler, HOST, device="cpu:0") as feed:
        seconds = await median_seconds(bench, job, model.stat().st_size)
    before, began = await ask()
    await asyncio.sleep(bench.scale)
    after, ended = await ask()
    title = "GPT-2 and a live feed of 1,024 x 256 KiB at once, onto cpu:0, in the busy service"
    bench.note(title, seconds, " s")
    share = statistics.median(rates) * (ended - began) / max(1, after - before)
    bench.note(
        "The service's rate of replies meanwhile, against that with no job", 100 * share, "%"
    )


async def _measure(bench: Bench, port: int) -> None:
    model, large = checkpoint.fetch(bench), bench.folder / "large.npy"
    np.save(large, array := np.arange(bench.scaled(GIB // 4), dtype=np.int32))
    weights, nbytes = safetensors.numpy.load_file(model), model.stat().st_size
    onto_device = partial(at.load_dict, model, device="cpu:0")
    idle = await median_seconds(bench, onto_device, nbytes)
    async with helper("traffic", port) as ask:
        await ask()
        await bench.compare(
            "GPT-2 checkpoint, inside a saturated uvicorn",
            {
                OURS: partial(at.load_dict, model),
                "to_thread(safetensors.numpy)": partial(
                    asyncio.to_thread, safetensors.numpy.load_file, model
                ),
            },
            check=lambda got: all(np.array_equal(got[name], weights[name]) for name in weights),
            nbytes=nbytes,
            target=1.2,
            ticker=False,
        )
        await bench.compare(
            "One npy file of 1 GiB, inside a saturated uvicorn",
            {
                OURS: partial(at.load, large),
                "to_thread(np.load)": partial(asyncio.to_thread, np.load, large),
            },
            check=partial(np.array_equal, array),
            nbytes=array.nbytes,
            target=0.95,
            ticker=False,
        )
        busy = await median_seconds(bench, onto_device, nbytes)
        bench.note("GPT-2 onto cpu:0 in the busy service: time over idle", busy / idle, "x", 5)
        await _main_job(bench, model, ask)


async def _serve(bench: Bench) -> None:
    with socket.create_server((HOST, 0)) as sock:
        server = uvicorn.Server(uvicorn.Config(app, lifespan="off", log_level="error"))
        serving = asyncio.create_task(server.serve([sock]))
        try:
            await _measure(bench, sock.getsockname()[1])
        finally:
            server.should_exit = True
            await serving


async def run(bench: Bench) -> None:
    await asyncio.to_thread(uvloop.run, _serve(bench))
