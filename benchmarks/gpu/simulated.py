"""Saves from a simulated device that is as fast as the target. Perfect overlap gives a ratio of 2.

This measures the pipeline's scheduling. It says nothing about a GPU.
"""

import asyncio
import time
import zlib

import numpy as np

import asyncio_tensors as at
from asyncio_tensors.testing import SimulatedDevice

from ..harness import MIB, OURS, Bench
from .sections import Rows, noise, ratio
from .targets import Cpu

RATE = 250e6
PEER = "download, then write"


class SlowTarget:
    """Takes bytes at `RATE`, and none while nobody is writing."""

    checksum = 0

    async def write(self, *buffers: memoryview) -> None:
        due = time.perf_counter() + sum(map(len, buffers)) / RATE
        for buffer in buffers:
            self.checksum = zlib.crc32(buffer, self.checksum)
        await asyncio.sleep(due - time.perf_counter())


async def simulated_save(bench: Bench, _: Cpu) -> Rows:
    count = bench.scaled(64)
    rows = noise(count * 4 * MIB).reshape(count, -1)
    tensors = {f"{index:03}": row for index, row in enumerate(rows)}
    device = SimulatedDevice(bytes_per_second=RATE)
    arrays = {name: await at.to_device(array, device) for name, array in tensors.items()}

    async def write(data: dict[str, np.ndarray]) -> int:
        await at.save(target := SlowTarget(), data)
        return target.checksum

    async def download_then_write() -> int:
        hosts = await asyncio.gather(*(at.to_device(array, None) for array in arrays.values()))
        return await write(dict(zip(arrays, hosts, strict=True)))

    expected = await write(tensors)
    result = await bench.compare(
        "A save from a simulated device",
        {OURS: lambda: write(arrays), PEER: download_then_write},
        check=lambda checksum: checksum == expected,
        nbytes=rows.nbytes,
        rounds=5,
        ticker=False,
    )
    yield f"Simulated device: a save, beside {PEER}", ratio(result, PEER), "1.8x"
