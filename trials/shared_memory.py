"""Kills either end of a connection through shared memory, under load, and checks the other.

Both ends send, receive and fork. The survivor keeps results through views, DLPack and, if it is
installed, torch; it checks them again after later kills, and in its forked children.
"""

import asyncio
import gc
import importlib.util
import multiprocessing
import os
import random
import signal
import tempfile
import time
import warnings
from collections import Counter, deque
from contextlib import suppress
from itertools import count
from pathlib import Path

import numpy as np

import asyncio_tensors as at
from asyncio_tensors import ingest

SIZES = 10, 20_000, 100_000, 300_000, 1_500_000
PATIENCE_SECONDS = 30


def add_options(options):
    options.add_argument("--kills", type=int, default=200)
    options.add_argument("--seed", type=int, default=0)


def _segments():
    return Path("/proc/self/maps").read_text().count("memfd:asyncio_tensors")


def _descriptors():
    return len(os.listdir("/proc/self/fd"))


class End:
    """Record number n is full of n."""

    def __init__(self, seed, holders):
        self.choice, self.holders = random.Random(seed), holders
        self.kept, self.children = deque(maxlen=40), []
        self.totals, self.misses = Counter(), []
        self.flowing = asyncio.Event()

    async def send(self, writer):
        for number in count():
            size, way = self.choice.choice(SIZES), self.choice.randrange(3)
            if way == 0:
                async with writer.reserve(size, np.int32) as array:
                    array[:] = number
            elif way == 1:
                await writer.write(np.full(size, number, np.int32))
            else:
                await writer.send({"x": np.full(size, number, np.int32)})

    async def receive(self, reader):
        for number in count():
            try:
                array = (await reader.read())[1]
            except at.FormatError as error:
                if "a message" not in str(error):
                    raise
                array = (await reader.receive())["x"]
            if (array != number).any():
                self.misses.append(f"record {number} arrived with wrong values")
            self.totals["records"] += 1
            self.totals["shared"] += type(getattr(array.base, "base", None)).__name__ == "Segment"
            if self.choice.random() < 0.2:
                self.kept.append((self.choice.choice(self.holders)(array), number))
            if self.choice.random() < 0.02:
                self.fork()
            if number == 3:
                self.flowing.set()

    def wrong(self):
        return any((np.asarray(held) != number).any() for held, number in self.kept)

    def fork(self):
        """The child writes over its copies of what is kept, and then checks them a little later."""
        if pid := os.fork():
            self.children.append(pid)
            self.totals["forks"] += 1
            return
        status = 2
        try:
            for held, _ in self.kept:
                np.asarray(held)[:1] += 1
            time.sleep(0.02)
            for held, _ in self.kept:
                np.asarray(held)[:1] -= 1
            status = int(self.wrong())
        finally:
            os._exit(status)

    async def converse(self, reader, writer):
        """Until the other end is gone."""
        outcomes = await asyncio.gather(
            self.send(writer), self.receive(reader), return_exceptions=True
        )
        for outcome in outcomes:
            if not isinstance(outcome, (ConnectionError, at.TruncatedError, at.EndOfTensors)):
                self.misses.append(f"a kill gave {outcome!r}")


def _victim(path, seed, serves, ready):
    async def main():
        end = End(seed, [np.asarray])
        if serves:
            async with ingest.serve(end.converse, path=path):
                ready.set()
                await asyncio.Event().wait()
        async with ingest.connect(path=path) as ends:
            await end.converse(*ends)

    warnings.simplefilter("ignore", DeprecationWarning)  # of forking beside threads
    asyncio.run(main())


async def _survive(end, path, context, victim_serves):
    async def handler(reader, writer):
        await end.converse(reader, writer)
        over.set()

    async def converse():
        if victim_serves:
            victim.start()
            await asyncio.to_thread(ready.wait, PATIENCE_SECONDS)
            with suppress(ConnectionError):
                async with ingest.connect(path=path) as ends:
                    await end.converse(*ends)
        else:
            async with ingest.serve(handler, path=path):
                victim.start()
                await over.wait()

    async def kill():
        await end.flowing.wait()
        await asyncio.sleep(end.choice.random() * 0.1)
        victim.kill()

    ready, over, end.flowing = context.Event(), asyncio.Event(), asyncio.Event()
    arguments = path, end.choice.random(), victim_serves, ready
    victim = context.Process(target=_victim, args=arguments)
    try:
        await asyncio.wait_for(asyncio.gather(converse(), kill()), PATIENCE_SECONDS)
    except TimeoutError:
        end.misses.append("the survivor hung")
    finally:
        victim.kill()
        victim.join()
    if victim.exitcode != -signal.SIGKILL:
        end.misses.append("the victim ended by itself")
    victim.close()
    if end.wrong():
        end.misses.append("a result that was kept has changed")
    while end.children:
        if os.waitpid(end.children.pop(), 0)[1]:
            end.misses.append("a result has changed in a forked child")


async def _settled():
    """The process's descriptors, once its mappings have gone or have had the time to."""
    deadline = time.monotonic() + 5
    while gc.collect() or (_segments() and time.monotonic() < deadline):
        await asyncio.sleep(0.01)
    return _descriptors()


async def _run(kills, seed, path):
    holders = [lambda array: array[1:], np.from_dlpack, memoryview]
    if importlib.util.find_spec("torch"):
        import torch

        holders += [torch.from_numpy, torch.from_dlpack]
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([__name__])
    end, before = End(seed, holders), None
    for number in range(kills):
        await _survive(end, path, context, victim_serves=number % 2)
        if number == 1:  # all threads have started by now
            end.kept.clear()
            before = await _settled()
    end.kept.clear()
    if before is not None and (after := await _settled()) > before:
        end.misses.append(f"{after - before} descriptors are left")
    if _segments():
        end.misses.append(f"{_segments()} mappings are left")
    if not end.totals["shared"]:
        end.misses.append("no record came through shared memory")
    forks, records, shared = (end.totals[name] for name in ("forks", "records", "shared"))
    print(f"{kills} kills, {forks} forks, and {records:,} records, kept in {len(holders)} ways")
    print(f"{shared:,} of those lay in shared memory")
    return end.misses


def run(kills, seed):
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)
        return asyncio.run(_run(kills, seed, Path(folder, "socket")))
