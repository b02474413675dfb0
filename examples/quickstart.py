"""Stream a checkpoint, and then a live feed of records, onto a GPU, or `cpu:0` if there is none.

Usage: quickstart.py [FILE]. With no file, it makes a checkpoint of 256 MiB.
"""

import asyncio
import socket
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

import asyncio_tensors as at


async def make_checkpoint(path: Path) -> dict[str, np.ndarray]:
    rng = np.random.default_rng(0)
    weights = await asyncio.to_thread(rng.random, (32, 2048, 1024), np.float32)
    tensors = {f"layer{index}.weight": weight for index, weight in enumerate(weights)}
    await at.save(path, tensors)
    return tensors


def report(what: str, arrays: list, began: float) -> None:
    seconds, nbytes = time.perf_counter() - began, sum(array.nbytes for array in arrays)
    print(
        f"{what}: {len(arrays)} tensors, {nbytes / 1e6:,.0f} MB in {seconds * 1e3:,.0f} ms "
        f"({nbytes / seconds / 1e9:.2f} GB/s)"
    )


async def check(arrays: list, expected: list[np.ndarray]) -> None:
    for array, want in zip(arrays, expected, strict=True):
        back = await at.to_device(array, "cpu")
        if back.shape != want.shape or back.tobytes() != want.astype(back.dtype).tobytes():
            sys.exit("The values on the device differ from the source's.")
    print("  The values on the device are right.")


async def live_feed(device: at.Device) -> None:
    """One task sends npy records through a socket; another uploads each as it arrives."""
    frames = list(np.random.default_rng(1).integers(0, 256, (64, 3, 720, 1280), np.uint8))
    sending, receiving = socket.socketpair()

    async def send() -> None:
        with sending:
            async with at.open_writer(sending) as writer:
                for frame in frames:
                    await writer.write(frame)

    began = time.perf_counter()
    with receiving:
        async with asyncio.TaskGroup() as tasks, at.open_reader(receiving, device=device) as reader:
            tasks.create_task(send())
            received = [array async for _, array in reader]
    report("Live feed", received, began)
    await check(received, frames)


async def main(source: str | None = None) -> None:
    device = await at.open_device("auto")
    if device.name == "cpu":
        print("No GPU found: using cpu:0, a device made of threads that runs the same pipeline.")
        device = await at.open_device("cpu:0")
    with tempfile.TemporaryDirectory() as folder:
        path = source or Path(folder, "model.safetensors")
        expected = None if source else await make_checkpoint(Path(path))
        began = time.perf_counter()
        tensors = await at.load_dict(path, device=device, progress=sys.stderr.isatty())
        report(f"Checkpoint to {device}", list(tensors.values()), began)
        expected = expected or await at.load_dict(path)  # on the host, which bypasses the ring
        await check(list(tensors.values()), list(expected.values()))
    del tensors, expected
    await live_feed(device)


if __name__ == "__main__":
    try:
        asyncio.run(main(*sys.argv[1:2]))
    except (at.TensorIOError, OSError) as error:
        sys.exit(f"error: {error}")
