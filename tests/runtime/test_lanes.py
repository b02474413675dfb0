"""Lanes run without a loop, hold no thread while they wait, and share the workers fairly."""

import threading
import time
from functools import partial

import anyio
import numpy as np
import pytest

import asyncio_tensors as at
from asyncio_tensors._io.files import FileSource
from asyncio_tensors._runtime import Cancelled, Future, current_scheduler, wait_detached
from asyncio_tensors._runtime.lanes import Lane
from asyncio_tensors._runtime.topology import MACHINE
from asyncio_tensors._runtime.workers import Workers

from ..support.arrays import assert_same, noise, npy
from ..support.peers import PATIENCE, on_host_and_device, on_one_loop, until

pytestmark = pytest.mark.anyio


@pytest.fixture
def start():
    """Starts lanes that have one worker, and one thread for bulk work."""
    pools = [Workers(name, MACHINE.usable()[0], 1) for name in ("worker", "bulk")]
    yield lambda work: Lane(work, *pools).start()
    for threads in pools:
        threads.close()


def outcome(lane):
    over = threading.Event()
    lane.on_done(over.set)
    assert over.wait(PATIENCE)
    return lane.error or lane.result()


async def thread_name():
    return threading.current_thread().name


def test_a_lane_that_waits_holds_no_thread(start):
    awaited = Future()
    waiting = start(partial(wait_detached, awaited))
    assert outcome(start(thread_name)) == "worker"
    assert not waiting.done
    awaited.finish("go on")
    assert outcome(waiting) == "go on"


def test_long_lanes_take_turns_and_leave_the_workers_to_short_ones(start):
    places = [None] * 3

    async def endless(number):
        while True:
            places[number] = await thread_name()
            await current_scheduler().checkpoint()

    lanes = [start(partial(endless, number)) for number in range(3)]
    try:
        deadline = time.monotonic() + PATIENCE
        while places != ["bulk"] * 3 and time.monotonic() < deadline:
            assert outcome(start(thread_name)) == "worker"
        assert places == ["bulk"] * 3
    finally:
        for lane in lanes:
            lane.cancel()
    assert [type(outcome(lane)) for lane in lanes] == [Cancelled] * 3


def test_a_lane_cancelled_before_it_begins_never_runs(start):
    gate, ran = threading.Event(), []

    async def hold():
        gate.wait(PATIENCE)

    async def work():
        ran.append(True)

    start(hold)
    (lane := start(work)).cancel()
    assert isinstance(lane.error, Cancelled)
    gate.set()
    outcome(start(thread_name))
    assert not ran


def test_a_cancelled_lane_ends_only_after_its_cleaning_up(start):
    waiting, cleaning, cleaned = threading.Event(), threading.Event(), Future()

    async def work():
        try:
            waiting.set()
            await wait_detached(Future())
        finally:
            cleaning.set()
            await current_scheduler().settle(cleaned)

    lane = start(work)
    assert waiting.wait(PATIENCE)
    lane.cancel()
    assert cleaning.wait(PATIENCE)
    lane.cancel()
    outcome(start(thread_name))
    assert not lane.done
    cleaned.finish(None)
    assert isinstance(outcome(lane), Cancelled)


@on_one_loop
@on_host_and_device
async def test_a_file_is_read_to_its_end_while_the_callers_loop_stands_still(
    device, tmp_path, pool, monkeypatch
):
    (path := tmp_path / "a.npy").write_bytes(npy(array := noise(20 << 20)))
    began, closed = threading.Event(), threading.Event()
    read, close = FileSource.read, FileSource.close
    monkeypatch.setattr(FileSource, "read", lambda *args: (began.set(), read(*args)))
    monkeypatch.setattr(FileSource, "close", lambda source: (close(source), closed.set()))

    async def stand_still():
        await until(began.is_set)
        assert closed.wait(PATIENCE)

    async with anyio.create_task_group() as group:
        group.start_soon(stand_still)
        assert_same(await at.load(path, device=device, pool=pool), array)
    assert pool._pool.proactors[0]._thread is None, "the pool's loop was needed"


@on_one_loop
async def test_a_small_load_does_not_queue_behind_compressed_saves(tmp_path, pool):
    np.save(small := tmp_path / "small.npy", np.ones(3))
    # It is all one value, so it takes no memory, and far longer to compress than a test may last.
    endless = {"a": np.broadcast_to(np.uint8(1), (1 << 40,))}
    count = 3 * pool._pool.proactors[0].workers.limit
    started = set()
    async with anyio.create_task_group() as group:
        for n in range(count):
            options = {"compress": True, "pool": pool, "progress": lambda *_, n=n: started.add(n)}
            group.start_soon(partial(at.save, tmp_path / f"{n}.npz", endless, **options))
        await until(lambda: len(started) == count)
        with anyio.fail_after(PATIENCE):
            assert_same(await at.load(small, pool=pool), np.ones(3))
        group.cancel_scope.cancel()
