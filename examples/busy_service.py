"""A FastAPI service puts a checkpoint and a live feed on a device, beside busy `def` handlers.

python examples/busy_service.py [CHECKPOINT]

Such handlers run Python on threads, and every turn at the GIL then costs milliseconds. Another
process keeps them busy, and sends records of varying length. The device is a GPU, or else `cpu:0`.
It needs FastAPI and httpx.
"""

import asyncio
import multiprocessing
import socket
import sys
import tempfile
import time
from contextlib import asynccontextmanager
from pathlib import Path

import httpx
import numpy as np
import uvicorn
from fastapi import FastAPI

import asyncio_tensors as at
from asyncio_tensors import ingest


def clips() -> list[np.ndarray]:
    lengths = np.random.default_rng(0).integers(8_000, 120_000, 500)
    return [np.full(length, number, np.float32) for number, length in enumerate(lengths)]


def service(checkpoint: Path, device: at.Device) -> FastAPI:
    async def receive(reader: at.Reader, writer: at.Writer) -> None:
        app.state.clips = [clip async for _, clip in reader]

    @asynccontextmanager
    async def lifespan(_: FastAPI):
        async with ingest.serve(receive, device=device) as app.state.feed:
            yield

    app = FastAPI(lifespan=lifespan)

    @app.get("/tokenize")
    def tokenize() -> int:
        return sum(len(word.lower()) for word in ["Some", "text"] * 100_000)

    @app.post("/load")
    async def load() -> int:
        app.state.weights = await at.load_dict(checkpoint, device=device)
        return app.state.feed.port

    return app


async def client(url: str) -> None:
    async def keep_busy() -> None:
        nonlocal answered
        while not done:
            (await http.get("/tokenize")).raise_for_status()
            answered += 1

    records, answered, done = clips(), 0, False
    async with (
        httpx.AsyncClient(base_url=url, timeout=60, trust_env=False) as http,
        asyncio.TaskGroup() as tasks,
    ):
        await http.get("/tokenize")
        tasks.create_task(keep_busy())
        tasks.create_task(keep_busy())
        began = time.perf_counter()
        port = (await http.post("/load")).raise_for_status().json()
        loaded = time.perf_counter()
        async with ingest.connect(port=port) as (_, writer):
            for record in records:
                await writer.write(record)
        ended, done = time.perf_counter(), True
    print(f"The checkpoint took {loaded - began:.2f} s, and the feed {ended - loaded:.2f} s.")
    print(f"Meanwhile, {answered} busy requests were answered.", flush=True)


def run_client(url: str) -> None:
    asyncio.run(client(url))


async def are_right(arrays: list, expected: list[np.ndarray]) -> bool:
    pairs = zip(arrays, expected, strict=True)
    return all(
        [(await at.to_device(got, "cpu")).tobytes() == want.tobytes() for got, want in pairs]
    )


async def main(checkpoint: Path) -> None:
    device = await at.open_device("auto")
    if device.name == "cpu":
        device = await at.open_device("cpu:0")
    app = service(checkpoint, device)
    server = uvicorn.Server(uvicorn.Config(app, log_level="warning"))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        serving = asyncio.create_task(server.serve([listener]))
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        process = multiprocessing.get_context("spawn").Process(target=run_client, args=[url])
        process.start()
        await asyncio.to_thread(process.join)
        server.should_exit = True
        await serving
    got = [*app.state.weights.values(), *app.state.clips]
    right = await are_right(got, [*(await at.load_dict(checkpoint)).values(), *clips()])
    print(f"{sum(each.nbytes for each in got) / 1e6:,.0f} MB are on {device}, and right: {right}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        path = Path(sys.argv[1]) if sys.argv[1:] else Path(folder, "model.safetensors")
        if not sys.argv[1:]:
            weights = np.random.default_rng(0).random((32, 1024, 1024), np.float32)
            at.sync.save(path, {f"layer{number}": each for number, each in enumerate(weights)})
        asyncio.run(main(path))
