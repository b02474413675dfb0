"""From the usual size to ten times that, time and memory grow no faster than the job.

Time is that of the processor, over all threads, so that a busy machine changes it little.
"""

import asyncio
import gc
import multiprocessing
import os
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import NamedTuple

import numpy as np

import asyncio_tensors as at

from . import inputs, memory

GROWTH = 10
TIME_SLACK, MEMORY_SLACK = 1.6, 1.2
NOISE_SECONDS, NOISE_BYTES = 0.1, 16 << 20
ROW = np.arange(4, dtype="f4")
LINKS_PER_FILE = 100


def files(folder, count):
    """Most are hard links, which are quicker to make."""
    for number in range(count):
        if step := number % LINKS_PER_FILE:
            os.link(f"{folder}/{number - step}.npy", f"{folder}/{number}.npy")
        else:
            (folder / f"{number}.npy").write_bytes(inputs.plain_record())


def records(folder, count):
    (folder / "data").write_bytes(inputs.plain_record() * count)


def tensors(folder, count):
    for format in "safetensors", "npz":
        at.sync.save(folder / f"data.{format}", _named_rows(count))


def tensor(folder, nbytes):
    """A sparse file, so that the disk plays no part."""
    inputs.write_sparse(folder / "data", inputs.npy_of(nbytes), nbytes - 1, b"\1")


def _named_rows(count):
    return {f"layers.{number}.weight": ROW for number in range(count)}


async def load_many(folder, count):
    return len(await at.load_many([f"{folder}/{number}.npy" for number in range(count)]))


async def scan_and_read(folder, count):
    data, rows = await at.Dataset.scan(folder), 0
    async with data.batches(1024, shuffle=True) as batches:
        async for batch in batches:
            rows += len(batch["arr_0"])
    return rows // len(ROW)


async def read_each(folder, count):
    seen = 0
    async with at.open_reader(folder / "data") as reader:
        async for _ in reader:
            seen += 1
    return seen


async def write_each(folder, count):
    async with at.open_writer(folder / "written.npy") as writer:
        for _ in range(count):
            await writer.write(ROW)
    return (folder / "written.npy").stat().st_size // len(inputs.plain_record())


async def load_records(folder, count):
    return len(await at.load_dict(folder / "data"))


async def load_safetensors(folder, count):
    return len(await at.load_dict(folder / "data.safetensors"))


async def load_npz(folder, count):
    return len(await at.load_dict(folder / "data.npz"))


async def save_safetensors(folder, count):
    await at.save(folder / "saved.safetensors", _named_rows(count), checksum=True)
    return count


async def load_whole(folder, nbytes):
    array = await at.load(folder / "data")
    return array.size * int(array[-1])


class _Counter:
    nbytes = 0

    async def write(self, *buffers):
        self.nbytes += sum(memoryview(each).nbytes for each in buffers)


async def save_to_stream(folder, nbytes):
    await at.save(sink := _Counter(), np.zeros(nbytes, "u1"))
    return sink.nbytes - 128


INPUTS = {
    files: (200_000, [load_many, scan_and_read]),
    records: (2_000_000, [read_each, load_records, write_each]),
    tensors: (100_000, [load_safetensors, load_npz, save_safetensors]),
    tensor: (8 << 30, [load_whole, save_to_stream]),
}
"""What makes an input, its larger size, and the jobs on it. A job returns the size that it saw."""


class Cost(NamedTuple):
    seconds: float
    nbytes: int


def _measure(job, folder, size):
    async def main():
        await at.load(inputs.plain_record())
        gc.collect()
        memory.reset_peak()
        before, began = memory.resident(), time.process_time()
        seen = await job(folder, size)
        assert seen == size, f"{job.__name__} saw {seen:,} of {size:,}"
        return Cost(time.process_time() - began, memory.peak() - before)

    return asyncio.run(main())


def _costs(make, size, jobs):
    """Each job has a fresh process, whose peak is its own."""
    with tempfile.TemporaryDirectory() as folder:
        make(Path(folder), size)
        spawning = multiprocessing.get_context("spawn")
        with ProcessPoolExecutor(1, spawning, max_tasks_per_child=1) as processes:
            costs = []
            for job in jobs:
                if make is tensor:  # memory that a virtual machine has not touched lately is slow
                    np.ones(size + size // 4, "u1")
                costs.append(processes.submit(_measure, job, Path(folder), size).result())
            return costs


def verdict(usual, large, timed=True):
    """What grew faster than the job."""
    misses = []
    if timed and large.seconds > GROWTH * TIME_SLACK * usual.seconds + NOISE_SECONDS:
        misses.append(f"time grew {large.seconds / usual.seconds:.1f} times")
    if large.nbytes > GROWTH * MEMORY_SLACK * usual.nbytes + NOISE_BYTES:
        misses.append(f"memory grew from {usual.nbytes:,} to {large.nbytes:,} bytes")
    return misses


def add_options(options):
    options.add_argument("kinds", nargs="*", help=f"only these: {', '.join(_KINDS)}")
    options.add_argument("--fraction", type=float, default=1, help="of the full sizes")
    options.add_argument("--untimed", action="store_true", help="check only results and memory")


_KINDS = {make.__name__: make for make in INPUTS}


def run(kinds=(), fraction=1, untimed=False):
    if unknown := set(kinds) - set(_KINDS):
        return [f"there is no kind {kind!r}" for kind in unknown]
    misses = []
    for kind in kinds or _KINDS:
        full, jobs = INPUTS[make := _KINDS[kind]]
        size = max(1, int(full * fraction) // GROWTH)
        print(f"{kind}: {size:,} and {size * GROWTH:,}", flush=True)
        costs = _costs(make, size, jobs), _costs(make, size * GROWTH, jobs)
        for job, usual, large in zip(jobs, *costs, strict=True):
            print(
                f"  {job.__name__:<18}{usual.seconds:7.2f} s{large.seconds:7.2f} s"
                f"{usual.nbytes / memory.MIB:9.1f} MiB{large.nbytes / memory.MIB:9.1f} MiB",
                flush=True,
            )
            misses += (f"{job.__name__}: {miss}" for miss in verdict(usual, large, not untimed))
    return misses
