"""The core's jobs come back, whatever happens to those who wait for them."""

import asyncio
import gc
import os
import sys
import threading
import time
from contextlib import suppress

import anyio
import numpy as np
import pytest

import asyncio_tensors as at
from asyncio_tensors._api.pool import inner_pool
from asyncio_tensors._core import Span
from asyncio_tensors._native import Extent, MoveJob, Pieces
from asyncio_tensors._runtime import block, completions, current_loop, wait_detached

from ..support.system import replaced

FINALIZING = "__del__", "inherited"


def copy_job():
    pieces = Pieces()
    pieces.add(Extent(Span.of_bytes(b"abc"), 0, 3), memoryview(bytearray(3)))
    return MoveJob(pieces)


def interrupted(line, function, *arguments):
    """Whether `function` got as far as this many lines of the completions, and was stopped."""
    files, seen = (completions.__file__, sys.modules[MoveJob.__base__.__module__].__file__), []

    def trace(frame, event, _):
        if frame.f_code.co_filename not in files or frame.f_code.co_name in FINALIZING:
            return None
        if event == "line":
            seen.append(None)
            if len(seen) == line:
                raise KeyboardInterrupt
        return trace

    sys.settrace(trace)
    try:
        with suppress(KeyboardInterrupt):
            function(*arguments)
    finally:
        sys.settrace(None)
    return len(seen) >= line


def test_an_interrupted_submission_does_not_stop_later_ones(pool):
    proactor, line = inner_pool(pool).choose(), 1
    while interrupted(line, proactor.submit, copy_job()):
        assert block(proactor.submit(copy_job())) == []
        line += 1
    assert line > 5


def test_a_loop_that_is_interrupted_loses_no_completion(pool):
    proactor = inner_pool(pool).choose()

    async def once(line):
        futures = [proactor.submit_here(copy_job()) for _ in range(3)]
        loop = current_loop()
        loop._port.wait()
        stopped = interrupted(line, loop._finish_complete)
        stopped |= interrupted(line, proactor.submit_here, copy_job())
        for future in *futures, proactor.submit_here(copy_job()):
            with suppress(KeyboardInterrupt):
                await wait_detached(future)
        return stopped

    line = 1
    while asyncio.run(once(line)):
        line += 1
    assert line > 10


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
def test_loops_that_are_closed_under_their_jobs_leave_no_descriptors(pool):
    proactor, before = inner_pool(pool).choose(), len(os.listdir("/dev/fd"))

    async def abandon():
        proactor.submit_here(copy_job())
        asyncio.get_running_loop().stop()

    for _ in range(20):
        loop = asyncio.new_event_loop()
        task = loop.create_task(abandon())
        loop.run_forever()
        loop.close()
        assert task.done()
    asyncio.run(proactor.perform(copy_job()))
    deadline = time.monotonic() + 20
    while len(os.listdir("/dev/fd")) > before and time.monotonic() < deadline:
        gc.collect()
    assert len(os.listdir("/dev/fd")) <= before


@pytest.mark.anyio
async def test_writes_that_stall_hold_up_no_load_and_no_cancellation(tmp_path, pool):
    np.save(small := tmp_path / "small.npy", np.ones(3))
    np.save(large := tmp_path / "large.npy", array := np.ones(10 << 20, "u1"))
    width = inner_pool(pool).choose().workers.limit
    stalled, go = threading.Semaphore(0), threading.Event()

    def stall(real, *arguments):
        stalled.release()
        go.wait()
        return real(*arguments)

    async def save(name):
        await at.save(tmp_path / f"{name}.npy", array, pool=pool)

    with replaced("pwritev", stall):
        async with anyio.create_task_group() as tasks:
            try:
                for number in range(width):
                    tasks.start_soon(save, number)
                    await anyio.to_thread.run_sync(stalled.acquire)
                assert (await at.load(small, pool=pool)).sum() == 3
                assert (await at.load(large, pool=pool)).all()
                with anyio.move_on_after(0.05) as scope:
                    await save("queued")
                assert scope.cancelled_caught
            finally:
                go.set()
