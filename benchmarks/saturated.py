"""Calls from a loop that is always runnable, against their own time on an idle loop.

A task spins in Python for 0.2 or 2 ms between checkpoints. The loop's share is that task's CPU time
over the call's duration.
"""

import statistics
import time
from collections.abc import Awaitable, Callable
from functools import partial

import anyio
import numpy as np

import asyncio_tensors as at

from . import checkpoint
from .harness import MIB, Bench, settle
from .sizes import arrays_of

LOOPS = {
    "asyncio": ("asyncio", {}),
    "uvloop": ("asyncio", {"use_uvloop": True}),
    "trio": ("trio", {}),
}
STEPS_MS = 0.2, 2
Work = Callable[[], Awaitable[object]]


async def _timed(work: Work, step: float) -> tuple[float, float]:
    """The seconds that it takes beside steps of Python, and the share of them that those get."""
    spun, running = 0.0, True

    async def spin() -> None:
        nonlocal spun
        while running:
            began, end = time.thread_time(), time.perf_counter() + step
            while time.perf_counter() < end:
                pass
            spun += time.thread_time() - began
            await anyio.lowlevel.checkpoint()

    async with anyio.create_task_group() as group:
        if step:
            group.start_soon(spin)
        began = time.perf_counter()
        result = await work()
        seconds, running = time.perf_counter() - began, False
    del result
    return seconds, spun / seconds


async def medians(work: Work, nbytes: int, before, rounds: int) -> dict[float, list[float]]:
    """What `_timed` gives, by the length of a step in milliseconds; 0 is an idle loop."""
    figures = {step: [] for step in (0, *STEPS_MS)}
    await work()
    for _ in range(rounds):
        for step, measured in figures.items():
            settle(nbytes, before)
            measured.append(await _timed(work, step / 1e3))
    return {
        step: [statistics.median(each) for each in zip(*measured, strict=True)]
        for step, measured in figures.items()
    }


async def drain(opening) -> None:
    async with opening() as items:
        async for _ in items:
            pass


async def _works(bench: Bench) -> dict[str, tuple[Work, int, Callable | None]]:
    """By title: the call, its bytes, and what precedes it."""
    model, folder, total = checkpoint.fetch(bench), bench.folder, bench.scaled(256 * MIB)
    weights, nbytes, copy = await at.load_dict(model), model.stat().st_size, folder / "copy"
    works = {
        "Load GPT-2": (partial(at.load_dict, model), nbytes, None),
        "Load GPT-2 onto cpu:0": (partial(at.load_dict, model, device="cpu:0"), nbytes, None),
        "Save GPT-2": (partial(at.save, copy, weights), nbytes, partial(copy.unlink, True)),
    }
    for title, size, count in ("256 KiB", MIB // 4, total * 4 // MIB), ("1 KiB", 1024, total >> 12):
        async with at.open_writer(path := folder / f"{size}.npy") as writer:
            for array in arrays_of(size, count):
                await writer.write(array)
        reading = partial(drain, partial(at.open_reader, path))
        works[f"Reader of {title} records"] = (reading, size * count, None)
    np.save(folder / "rows.npy", np.ones((total // 3072, 768), np.float32))
    data = await at.Dataset.scan(folder / "rows.npy")
    epoch = partial(drain, partial(data.batches, 256, shuffle=True))
    return works | {"Shuffled epoch": (epoch, total, None)}


async def run(bench: Bench) -> None:
    for number, (title, (work, nbytes, before)) in enumerate((await _works(bench)).items()):
        for loop, (backend, options) in list(LOOPS.items())[: None if number < 2 else 1]:
            measure = partial(medians, work, nbytes, before, min(5, bench.rounds))
            figures = await anyio.to_thread.run_sync(
                partial(anyio.run, measure, backend=backend, backend_options=options)
            )
            for step in STEPS_MS:
                seconds, share = figures[step]
                where = f"{title}, {loop} with steps of {step} ms"
                bench.note(f"{where}: time over idle", seconds / figures[0][0], "x", 2)
                bench.note(f"{where}: the loop's share", 100 * share, "%", least=33)
