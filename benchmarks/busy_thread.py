"""Calls beside a thread that runs Python, as a `def` handler does, against their idle time.

Each call is made idle, and then beside a thread that spins. The target is four times the idle time
and 50 ms more.
"""

import statistics
import threading
import time
from collections.abc import Iterator
from contextlib import AsyncExitStack, contextmanager, nullcontext
from functools import partial

import ml_dtypes
import numpy as np

import asyncio_tensors as at
from asyncio_tensors import ingest

from . import checkpoint
from .harness import MIB, Bench, helper, settle
from .saturated import Work, drain
from .sizes import count_of, summary
from .sockets import our_receiver

MOST_TIMES, SPARE_SECONDS, MOST_SMALL_MS = 4, 0.05, 15


@contextmanager
def busy_thread() -> Iterator[None]:
    running = True

    def spin() -> None:
        while running:
            pass

    (thread := threading.Thread(target=spin)).start()
    try:
        yield
    finally:
        running = False
        thread.join()


async def medians(work: Work, nbytes: int, rounds: int) -> list[float]:
    """The seconds that it takes idle, and beside the thread."""
    times = {nullcontext: [], busy_thread: []}
    await work()
    for _ in range(rounds):
        for company, measured in times.items():
            settle(nbytes)
            with company():
                began = time.perf_counter()
                result = await work()
                measured.append(time.perf_counter() - began)
            del result
    return list(map(statistics.median, times.values()))


async def works(bench: Bench, stack: AsyncExitStack) -> dict[str, tuple[Work, int]]:
    """By title: the call, and its bytes."""
    model, folder, total = checkpoint.fetch(bench), bench.folder, bench.scaled(256 * MIB)
    load, nbytes, rng = partial(at.load_dict, model), model.stat().st_size, np.random.default_rng(0)
    async with at.open_writer(records := folder / "records.npy") as writer:
        for length in rng.integers(1, 300 << 10, total // (150 << 10)):
            await writer.write(np.ones(length, np.uint8))
    np.save(folder / "rows.npy", np.ones((total // 3072, 768), np.float32))
    data = await at.Dataset.scan(folder / "rows.npy")
    digits = {f"d{n}": rng.integers(0, 16, total // 32, np.uint8) for n in range(8)}
    await at.save(folder / "deflated.npz", digits, compress=True)
    files = [folder / f"{number}.npy" for number in range(bench.scaled(2000))]
    for file in files:
        np.save(file, np.ones(1024, np.float32))
    ask, feed = (
        await stack.enter_async_context(helper("senders")),
        (300_000, count_of(bench, 300_000)),
    )
    receive = await our_receiver(stack, ask)
    await ask("prepare", 0, *feed, True)
    return {
        "Load GPT-2": (load, nbytes),
        "Load GPT-2 as bfloat16": (partial(load, dtype=ml_dtypes.bfloat16), nbytes),
        "Load GPT-2 onto cpu:0": (partial(load, device="cpu:0"), nbytes),
        "Reader of records of up to 300 KiB": (partial(drain, partial(at.open_reader, records)), 0),
        "TCP, records of about 300 KB": (partial(receive, *feed, True, summary), 0),
        "Shuffled epoch": (partial(drain, partial(data.batches, 256, shuffle=True)), 0),
        "Deflated npz": (partial(at.load_dict, folder / "deflated.npz"), total // 4),
        "2,000 files of 4 KiB": (partial(at.load_many, files), 0),
    }


async def run(bench: Bench) -> None:
    async with AsyncExitStack() as stack:
        for title, (work, nbytes) in (await works(bench, stack)).items():
            idle, busy = await medians(work, nbytes, min(5, bench.rounds))
            bench.note(f"{title}: idle", idle * 1e3, " ms")
            most = round(1e3 * (MOST_TIMES * idle + SPARE_SECONDS))
            bench.note(f"{title}: beside a busy thread", busy * 1e3, " ms", most)
    row = {"x": np.ones((1, 1024), np.uint8)}
    async with ingest.ShardWriter(bench.folder / "log") as log:
        for title, work in {
            "One load of 4 KiB": partial(at.load, bench.folder / "0.npy"),
            "One commit of the log": partial(log, row),
        }.items():
            _, busy = await medians(work, 0, 3 * bench.rounds)
            bench.note(f"{title}, beside a busy thread", busy * 1e3, " ms", MOST_SMALL_MS)
