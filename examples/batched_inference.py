"""Many clients send one row each, and the model sees batches.

Give a device, such as cuda:0, as the argument; the default needs no GPU.
"""

import asyncio
import sys

import numpy as np

import asyncio_tensors as at
from asyncio_tensors import ingest

WEIGHTS = np.random.default_rng(0).normal(size=(64, 10)).astype(np.float32)


async def ask(port: int, seed: int) -> None:
    features = np.random.default_rng(seed).random(64, np.float32)
    async with ingest.connect("127.0.0.1", port) as (reader, writer):
        await writer.write(features)
        _, scores = await reader.read()
    np.testing.assert_allclose(scores, features @ WEIGHTS, atol=1e-3)


async def main(device: str) -> None:
    weights, sizes = await at.to_device(WEIGHTS, device), []

    async def model(batch: dict) -> np.ndarray:
        sizes.append(len(batch["features"]))
        return await at.to_device(batch["features"] @ weights, None)

    async def handler(reader: at.Reader, writer: at.Writer) -> None:
        async for _, features in reader:
            await writer.write(await batcher.submit({"features": features}))

    specs = [at.TensorSpec("features", "float32", (64,))]
    async with (
        ingest.Batcher(model, specs, max_rows=32, max_delay=0.005, device=device) as batcher,
        ingest.serve(handler) as server,
    ):
        await asyncio.gather(*(ask(server.port, seed) for seed in range(100)))
    print(f"{sum(sizes)} requests were answered in {len(sizes)} batches")


if __name__ == "__main__":
    asyncio.run(main(sys.argv[1] if len(sys.argv) > 1 else "cpu:0"))
