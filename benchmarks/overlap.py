"""A source and a simulated device, each limited to one rate. Perfect overlap gives a ratio of 2.

This measures the pipeline's scheduling. It says nothing about a GPU.
"""

import asyncio
import io
import time
from collections.abc import AsyncIterator

import numpy as np
import safetensors.numpy

import asyncio_tensors as at
from asyncio_tensors.testing import SimulatedDevice

from .harness import MIB, OURS, Bench

RATE = 250e6


async def limited(data: bytes) -> AsyncIterator[memoryview]:
    """Pieces at `RATE`. It keeps no more than one piece ready for a reader that is late."""
    due = time.perf_counter()
    for start in range(0, len(data), MIB):
        piece = memoryview(data)[start : start + MIB]
        due = max(due + len(piece) / RATE, time.perf_counter())
        await asyncio.sleep(due - time.perf_counter())
        yield piece


async def run(bench: Bench) -> None:
    arrays = list(np.random.default_rng(0).random((bench.scaled(64), MIB), np.float32))
    checkpoint = safetensors.numpy.save({f"{i:03}": array for i, array in enumerate(arrays)})
    with io.BytesIO() as file:
        for array in arrays:
            np.save(file, array)
        records = file.getvalue()
    device = SimulatedDevice(bytes_per_second=RATE)

    async def whole(device=None) -> list:
        return list((await at.load_dict(limited(checkpoint), device=device)).values())

    async def live(device=None) -> list:
        async with at.open_reader(limited(records), device=device) as reader:
            return [array async for _, array in reader]

    async def then_upload(read) -> list:
        return await asyncio.gather(*(at.to_device(array, device) for array in await read()))

    for title, read in (("a checkpoint", whole), ("a stream of records", live)):
        await bench.compare(
            f"Overlap on a simulated device, {title}",
            {
                OURS: lambda read=read: read(device),
                "read, then upload": lambda read=read: then_upload(read),
            },
            check=lambda got: np.array_equal(got, arrays),
            nbytes=sum(array.nbytes for array in arrays),
            target=1.8,
            rounds=3,
        )
