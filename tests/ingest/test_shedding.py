"""`Batcher(max_wait=)`."""

import time

import anyio
import numpy as np
import pytest

from asyncio_tensors import ingest
from asyncio_tensors.ingest import _batcher

from ..support.cancelling import every_way
from .test_asgi import assert_refused, post
from .test_batcher import NEVER, SPECS, Sink, rows
from .test_operations import call
from .tools import npy, until

pytestmark = pytest.mark.anyio


def batcher_of(sink, max_wait, **options):
    options = {"max_rows": 4, "max_delay": 0, **options}
    return ingest.Batcher(sink, SPECS, max_wait=max_wait, **options)


@pytest.fixture
def clock(monkeypatch):
    """Only its timers expire rows, however long the machine holds up the test."""
    monkeypatch.setattr(_batcher, "monotonic", lambda: clock.now)
    clock = type("Clock", (), {"now": time.monotonic()})
    return clock


async def test_rows_behind_a_stalled_sink_are_shed_in_time(clock):
    sink = Sink(held=True)
    async with batcher_of(sink, 0.02) as batcher, anyio.create_task_group() as tasks:
        tasks.start_soon(batcher.submit, rows(0))
        await until(lambda: sink.ids)
        with pytest.raises(ingest.OverloadedError, match=r"max_wait=0\.02"):
            await batcher.submit(rows(1))
        reply = await post(ingest.asgi_app(batcher.submit, specs=SPECS), npy(*rows(2).values()))
        assert_refused(reply, 429, "try again")
        assert reply.headers["retry-after"] == "1"
        sink.go.set()
        await until(lambda: not batcher.stats().active)
        await batcher.submit(rows(3))
    assert sink.ids == [[0], [3]]
    assert batcher.stats() == ingest.Stats(tensors=4, bytes=40, refusals=2)


async def test_rows_whose_timer_is_late_are_shed_too(clock):
    async def late():
        with pytest.raises(ingest.OverloadedError):
            await batcher.submit(rows(1))

    sink = Sink(held=True)
    async with batcher_of(sink, NEVER) as batcher:
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(batcher.submit, rows(0))
            await until(lambda: sink.ids)
            tasks.start_soon(late)
            await until(lambda: batcher.stats().queue_depth)
            clock.now += 2 * NEVER
            sink.go.set()
    assert sink.ids == [[0]]


@pytest.mark.parametrize("device", [None, "cpu:0"])
async def test_a_backlog_goes_in_full_batches_and_in_order_even_on_leaving(device):
    sink = Sink(held=True)
    async with anyio.create_task_group() as tasks:
        async with batcher_of(sink, NEVER, device=device, split=True) as batcher:
            tasks.start_soon(batcher.submit, rows(0))
            await until(lambda: sink.ids)
            for each in range(1, 9):
                tasks.start_soon(batcher.submit, rows(each))
                await until(lambda n=each: batcher.stats().queue_depth == n)
            tasks.start_soon(batcher.submit, rows(*range(9, 15)))
            await until(lambda: batcher.stats().queue_depth == 14)
            sink.go.set()
    assert [*map(sorted, sink.ids)] == [[0], [1, 2, 3, 4], [5, 6, 7, 8], [9, 10, 11, 12], [13, 14]]


async def test_those_who_have_given_up_are_not_served():
    sink, gone = Sink(held=True), anyio.Event()
    async with batcher_of(sink, NEVER) as batcher, anyio.create_task_group() as tasks:
        app = ingest.asgi_app(batcher.submit, specs=SPECS)
        tasks.start_soon(batcher.submit, rows(0))
        await until(lambda: sink.ids)
        tasks.start_soon(lambda: call(app, npy(*rows(1).values()), gone=gone))
        async with anyio.create_task_group() as impatient:
            impatient.start_soon(batcher.submit, rows(2))
            await until(lambda: batcher.stats().queue_depth == 2)
            impatient.cancel_scope.cancel()
        tasks.start_soon(batcher.submit, rows(3))
        gone.set()
        await anyio.wait_all_tasks_blocked()
        sink.go.set()
    assert sink.ids == [[0], [3]]


async def test_an_idle_sink_sheds_nothing_for_a_long_delay():
    async with batcher_of(Sink(), 0.2, max_delay=NEVER) as batcher:
        assert (await batcher.submit(rows(1)))["twice"] == np.array([2])


@every_way
async def test_a_cancelled_submitter_holds_nobody_up(canceller):
    async def both():
        async with anyio.create_task_group() as tasks:
            for each in range(2):
                tasks.start_soon(batcher.submit, rows(each, each, each))

    async with batcher_of(Sink(), NEVER) as batcher:
        for step in canceller.steps():
            await canceller.cancels(step, both)
            with anyio.fail_after(30):
                await batcher.submit(rows(1, 2, 3, 4))
    assert batcher.stats().queue_depth == 0
