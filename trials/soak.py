"""Mixed work, cancellations, signals, faults and forks end with flat resources.

The work comes in rounds, each on a new event loop, all on one pool. The first third of them warms
caches and workers up; the last third is compared with the second. Once the pool is closed, no
descriptor or thread may be left at all. If a round does not end, a watchdog prints all stacks.
"""

import asyncio
import ctypes
import faulthandler
import gc
import itertools
import os
import statistics
import sys
import tempfile
import time
import warnings
from collections import Counter
from pathlib import Path
from random import Random
from typing import NamedTuple

import anyio

import asyncio_tensors as at
from asyncio_tensors.testing._http import HttpServer

from . import memory
from .jobs import JOBS, Stock, Turn

LOOPS = [("asyncio", {}), ("asyncio", {"use_uvloop": True}), ("trio", {})]
_M_TRIM_THRESHOLD = -1
TASKS, LEAST_ROUNDS, HANG_SECONDS = 4, 6, 120


class Usage(NamedTuple):
    resident_bytes: int
    python_blocks: int
    descriptors: int
    threads: int


SLACK = Usage(24 << 20, 3000, 8, 8)
"""Idle workers and connections come and go, as do the pages of the ring."""


def usage():
    gc.collect()
    getattr(ctypes.CDLL(None), "malloc_trim", int)(0)
    counts = (len(os.listdir(f"/proc/self/{each}")) for each in ("fd", "task"))
    return Usage(memory.resident(), sys.getallocatedblocks(), *counts)


def growth(samples):
    """What is not flat."""
    third = len(samples) // 3
    early, late = samples[-2 * third : -third], samples[-third:]
    misses = []
    for field, slack in SLACK._asdict().items():
        before, after = (
            statistics.median(getattr(s, field) for s in part) for part in (early, late)
        )
        print(f"{field}: {before:,.0f}, then {after:,.0f}")
        if after > before + slack:
            misses.append(f"{field} grew from {before:,.0f} to {after:,.0f}")
    return misses


def leftovers(before, patience):
    """What a closed pool has left behind. A thread may take a moment to end."""
    deadline = time.monotonic() + patience
    while True:
        now = usage()
        more = {f: getattr(now, f) - getattr(before, f) for f in ("descriptors", "threads")}
        misses = [
            f"{field}: {count} more than at the start" for field, count in more.items() if count > 0
        ]
        if not misses or time.monotonic() > deadline:
            return misses
        time.sleep(0.1)


async def _finish(work, delay):
    await work
    return "finished"


async def _cancel_by_scope(work, delay):
    with anyio.move_on_after(delay):
        return await _finish(work, delay)
    return "cancelled by a scope"


async def _cancel_by_task(work, delay):
    task = asyncio.create_task(_finish(work, delay))
    await asyncio.wait([task], timeout=delay)
    while task.cancel():
        await asyncio.wait([task], timeout=delay)
    return "cancelled by Task.cancel" if task.cancelled() else task.result()


async def _round(jobs, stock, pool, choice, ways, tally):
    async def work():
        for job in waiting:
            with tempfile.TemporaryDirectory() as folder:
                turn = Turn(stock, pool, Random(choice.random()), Path(folder))
                try:
                    tally[await choice.choice(ways)(job(turn), 10 ** choice.uniform(-3.5, -1))] += 1
                except Exception as error:
                    error.add_note(f"in {job.__name__}, with {turn.table_file.name}, {turn.device}")
                    raise

    waiting = iter(choice.sample(jobs * 2, 2 * len(jobs)))
    async with anyio.create_task_group() as group:
        for _ in range(TASKS):
            group.start_soon(work)


def _rounds(jobs, folder, choice, seconds, least):
    """The usage after each round."""
    samples, tally, deadline = [], Counter(), time.monotonic() + seconds
    with HttpServer() as server, at.ProactorPool(staging_bytes=4 << 20) as pool:
        stock = Stock(Path(tempfile.mkdtemp(dir=folder)), server, pool)
        for backend, options in itertools.cycle(LOOPS):
            if len(samples) >= least and time.monotonic() > deadline:
                break
            ways = [_finish, _finish, _cancel_by_scope] + [_cancel_by_task] * (backend == "asyncio")
            faulthandler.dump_traceback_later(HANG_SECONDS, exit=True, file=sys.__stderr__)
            try:
                arguments = jobs, stock, pool, choice, ways, tally
                anyio.run(_round, *arguments, backend=backend, backend_options=options)
            finally:
                faulthandler.cancel_dump_traceback_later()
            server.requests.clear()
            samples.append(usage())
    return samples, tally


def add_options(options):
    options.add_argument("--seconds", type=float, default=600)
    options.add_argument("--seed", type=int, default=0)


def run(seconds, seed=0, jobs=JOBS, patience=10):
    choice, unraisable = Random(seed), []
    # glibc would keep up to 64 MiB of freed memory for each thread's heap, which no trim returns.
    getattr(ctypes.CDLL(None), "mallopt", max)(_M_TRIM_THRESHOLD, 128 << 10)

    def note(each):
        if each.exc_type is not KeyboardInterrupt:  # Python drops one that falls in a finalizer
            unraisable.append(repr(each.exc_value))

    hook, sys.unraisablehook = sys.unraisablehook, note
    try:
        with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings():
            warnings.simplefilter("error", ResourceWarning)
            _rounds(jobs, folder, choice, 0, len(LOOPS))  # imports, and what a process does once
            before = usage()
            samples, tally = _rounds(jobs, folder, choice, seconds, LEAST_ROUNDS)
            print(f"{len(samples)} rounds:", ", ".join(f"{n:,} {how}" for how, n in tally.items()))
            return growth(samples) + leftovers(before, patience) + unraisable
    finally:
        sys.unraisablehook = hook
