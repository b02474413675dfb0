"""A FastAPI service that stores rows before it acknowledges them, and its client.

It runs both on loopback, and then reads the rows back. It needs fastapi, uvicorn and httpx.
"""

import asyncio
import socket
import tempfile
from contextlib import asynccontextmanager
from pathlib import Path

import httpx
import numpy as np
import uvicorn
from fastapi import FastAPI

import asyncio_tensors as at
from asyncio_tensors import ingest

SPECS = [at.TensorSpec("embedding", "float32", (128,)), at.TensorSpec("label", "int64", ())]


def make_service(folder: str) -> FastAPI:
    sink = ingest.ShardWriter(folder)
    batcher = ingest.Batcher(sink, SPECS, max_rows=1024, max_delay=0.002)

    @asynccontextmanager
    async def lifespan(_: FastAPI):
        async with sink, batcher:
            yield

    service = FastAPI(lifespan=lifespan)
    service.mount("/rows", ingest.asgi_app(batcher.submit, specs=SPECS))
    service.get("/stats")(sink.stats)
    return service


async def send(client: httpx.AsyncClient, label: int, width: int = 128) -> httpx.Response:
    body = at.VectoredStream()
    rows = {"embedding": np.ones((10, width), np.float32), "label": np.full(10, label)}
    await at.save(body, rows)
    return await client.post("/rows/", content=body.getvalue())


async def main(folder: str) -> None:
    listener = socket.create_server(("127.0.0.1", 0))
    url = f"http://127.0.0.1:{listener.getsockname()[1]}"
    server = uvicorn.Server(uvicorn.Config(make_service(folder), log_level="warning"))
    serving = asyncio.create_task(server.serve([listener]))
    async with httpx.AsyncClient(base_url=url, trust_env=False, timeout=60) as client:
        for response in await asyncio.gather(*(send(client, label) for label in range(20))):
            response.raise_for_status()  # 200 means that the rows are on the disk
        refused = await send(client, 0, width=64)
        print(refused.status_code, refused.json()["error"])
        print((await client.get("/stats")).json())
    server.should_exit = True
    await serving


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        asyncio.run(main(folder))
        labels = np.load(Path(folder, "00000000.rows.npy"))["label"]
        print(f"{len(labels)} rows are stored")
