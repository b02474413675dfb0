"""Shuffled batches from one npy file, beside a memmap and torch's DataLoader.

Every contender opens the file, draws its order and goes through one epoch, dropping each batch as
a training loop does.
"""

import asyncio
import statistics
import time
from collections.abc import Iterable
from functools import partial
from importlib.util import find_spec
from itertools import islice
from pathlib import Path

import numpy as np

import asyncio_tensors as at

from .harness import GIB, LIMIT, OURS, Bench, evict
from .limits import parallel_read, parallel_take

CASES = ((256, 3 << 10), (64, 150 << 10))


def make(path: Path, rows: int, width: int) -> None:
    """Each row's first and last eight bytes hold its number."""
    table = np.lib.format.open_memmap(path, "w+", np.int64, (rows, width // 8))
    table[:] = np.arange(rows)[:, None]
    table.flush()


def ends(batch: np.ndarray) -> np.ndarray:
    return batch[:, :: batch.shape[1] - 1].copy()


async def ours(source: object, size: int, count: int, **options: object) -> list:
    seen = []
    data = await at.Dataset.scan(source)
    async with data.batches(size, shuffle=True, **options) as batches:
        async for batch in batches:
            seen.append(ends(batch["arr_0"]))
            if len(seen) == count:
                break
    return seen


def consume(batches: Iterable, count: int) -> list:
    return [ends(np.asarray(batch)) for batch in islice(batches, count)]


def memmap(path: Path, size: int, count: int) -> list:
    table = np.asarray(np.load(path, mmap_mode="r"))
    order = np.random.default_rng(0).permutation(len(table))
    return consume((table[order[at : at + size]] for at in range(0, len(order), size)), count)


class Rows:
    def __init__(self, path: Path) -> None:
        self._table = np.asarray(np.load(path, mmap_mode="c"))

    def __len__(self) -> int:
        return len(self._table)

    def __getitem__(self, index: int) -> np.ndarray:
        return self._table[index]


def data_loader(path: Path, size: int, count: int, workers: int) -> list:
    from torch.utils.data import DataLoader

    return consume(DataLoader(Rows(path), size, shuffle=True, num_workers=workers), count)


def distinct_rows(expected: int, seen: list) -> bool:
    first, last = np.concatenate(seen).T
    shuffled = expected < 10 or not np.array_equal(first, np.sort(first))
    return np.array_equal(first, last) and len(set(first.tolist())) == expected and shuffled


async def waiting_share(path: Path, size: int, device: str | None) -> float:
    """How much of its time a consumer waits, if a step takes as long as one batch takes to load."""
    data = await at.Dataset.scan(path)
    async with data.batches(size, shuffle=True, device=device) as batches:
        began = time.perf_counter()
        for k in range(len(batches)):
            await batches.get(k)
        step = (time.perf_counter() - began) / len(batches)
    busy, began = 0.0, time.perf_counter()
    async with data.batches(size, shuffle=True, device=device) as batches:
        async for _ in batches:
            start = time.perf_counter()
            time.sleep(step)  # as a framework's call does: it holds the loop, and not the GIL
            busy += time.perf_counter() - start
    return 1 - busy / (time.perf_counter() - began)


async def growth(bench: Bench) -> None:
    times = []
    for rows in (bench.scaled(1_000_000), bench.scaled(10_000_000)):
        make(path := bench.folder / "growth.npy", rows, 64)
        rounds = []
        for _ in range(min(3, bench.rounds)):
            began = time.perf_counter()
            await ours(path, 256, rows)
            rounds.append(time.perf_counter() - began)
        times.append(statistics.median(rounds))
        print(f"  an epoch of {rows:,} rows of 64 bytes: {times[-1] * 1e3:,.0f} ms")
    bench.note("Time for ten times the rows", times[1] / times[0], "x", most=10)


async def run(bench: Bench) -> None:
    path = bench.folder / "rows.npy"
    for size, width in CASES:
        rows = max(2, bench.scaled(GIB) // (size * width)) * size
        await asyncio.to_thread(make, path, rows, width)
        for cold in (False, True):
            count = rows // size
            contenders = {
                OURS: partial(ours, path, size, count),
                "memmap indexing": partial(memmap, path, size, count),
            }
            if find_spec("torch"):
                for workers in (0, 2) if cold else (0,):  # warm, workers only slow it
                    name = f"DataLoader, {workers} workers"
                    contenders[name] = partial(data_loader, path, size, count, workers)
            if cold:
                contenders[LIMIT + "parallel read"] = partial(parallel_read, path)
            else:
                contenders[LIMIT + "parallel take"] = partial(parallel_take, path, size)
            evict([path])
            path.read_bytes()
            result = await bench.compare(
                f"Shuffled batches of {size} x {width >> 10} KiB, {'cold' if cold else 'warm'}",
                contenders,
                check=partial(distinct_rows, count * size),
                nbytes=rows * width if cold else None,  # warm, it needs no fresh memory
                target=None if cold else 1.3,
                before=partial(evict, [path]) if cold else None,
                rounds=2 if cold else 5,
            )
            if cold:
                share = result.median(LIMIT + "parallel read") / result.median(OURS)
                bench.note(f"{result.title}: speed over a parallel read", share, "x", least=0.8)
        path.read_bytes()
        for device in (None, "cpu:0"):
            share = await waiting_share(path, size, device)
            title = f"Waiting of a consumer as slow as the loading, {size} x {width >> 10} KiB"
            bench.note(f"{title}, on {device or 'the host'}", 100 * share, "%", most=10)
    await growth(bench)
