"""What `pool.stats().in_flight` counts."""

import threading

import anyio
import numpy as np
import pytest

import asyncio_tensors as at

from ..support.peers import Feed, until

pytestmark = pytest.mark.anyio


async def test_a_queue_that_has_work(pool):
    go = threading.Event()
    async with at.get_device("cpu:0").queue(pool=pool) as queue:
        idle = pool.stats().in_flight
        queue.call(go.wait)
        busy = pool.stats().in_flight
        go.set()
    assert (idle, busy, pool.stats().in_flight) == (0, 1, 0)


@pytest.mark.parametrize("size", [1, 1 << 20])
async def test_a_write_that_waits_for_its_target(pool, size):
    seen = set()

    class Target:
        async def write(self, *buffers):
            seen.add(pool.stats().in_flight)

    async with at.open_writer(Target(), pool=pool) as writer:
        await writer.write(np.zeros(size))
        assert (seen, pool.stats().in_flight) == ({1}, 0)


async def test_a_call_counts_once_however_many_tasks_it_has(pool):
    feeds = [Feed(), Feed()]
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(lambda: at.load_many(feeds, pool=pool))
        await until(lambda: all(feed.starved for feed in feeds))
        assert pool.stats().in_flight == 1
        tasks.cancel_scope.cancel()
