"""Several processes preprocess images, and one batches them onto a device.

python examples/image_workers.py [DEVICE]

Each worker normalizes an image straight into the memory that the batching process will read, so
nothing is pickled or sent through a pipe. The device is a GPU such as cuda:0, or else `cpu:0`.
"""

import asyncio
import multiprocessing
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

import asyncio_tensors as at
from asyncio_tensors import ingest

WORKERS, IMAGES, SHAPE = 3, 100, (3, 224, 224)


def decode(number: int) -> np.ndarray:
    """Stands in for a JPEG decoder: height, width and channels."""
    return np.random.default_rng(number).integers(0, 256, (256, 256, 3), np.uint8)


def preprocess(image: np.ndarray, out: np.ndarray) -> np.ndarray:
    return np.divide(image[16:-16, 16:-16].transpose(2, 0, 1), np.float32(255), out=out)


async def work(path: Path, numbers: range) -> None:
    async with ingest.connect(path=path) as (_, writer):
        for number in numbers:
            async with writer.reserve(SHAPE, np.float32) as array:
                preprocess(decode(number), out=array)


def run_worker(path: Path, numbers: range) -> None:
    asyncio.run(work(path, numbers))


async def main(path: Path, device: str) -> None:
    sizes, brightness = [], []

    async def model(batch: dict) -> np.ndarray:
        sizes.append(len(batch["image"]))
        return await at.to_device(batch["image"].mean(axis=(1, 2, 3)), None)

    async def classify(image: np.ndarray) -> None:
        brightness.append(await batcher.submit({"image": image}))

    async def handler(reader: at.Reader, _: at.Writer) -> None:
        room = asyncio.Semaphore(16)  # a worker that is this far ahead must wait
        async with asyncio.TaskGroup() as tasks:
            async for _, image in reader:
                await room.acquire()
                tasks.create_task(classify(image)).add_done_callback(lambda _: room.release())

    specs, total = [at.TensorSpec("image", "float32", SHAPE)], WORKERS * IMAGES
    spawn, began = multiprocessing.get_context("spawn"), time.perf_counter()
    async with (
        ingest.Batcher(model, specs, max_rows=32, max_delay=0.02, device=device) as batcher,
        ingest.serve(handler, path=path),
    ):
        shares = [range(first, total, WORKERS) for first in range(WORKERS)]
        workers = [spawn.Process(target=run_worker, args=(path, share)) for share in shares]
        for worker in workers:
            worker.start()
        for worker in workers:
            await asyncio.to_thread(worker.join)
    seconds, scratch = time.perf_counter() - began, np.empty(SHAPE, np.float32)
    expected = [preprocess(decode(number), scratch).mean() for number in range(total)]
    right = np.allclose(np.sort(brightness), np.sort(expected), atol=1e-5)
    print(f"{sum(sizes)} images in {len(sizes)} batches on {device}, in {seconds:.1f} s")
    print(f"The results are right: {right}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        asyncio.run(main(Path(folder, "socket"), sys.argv[1] if sys.argv[1:] else "cpu:0"))
