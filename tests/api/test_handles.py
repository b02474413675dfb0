"""What readers and writers share: closing, and belonging to one loop."""

import asyncio
import io
import os

import anyio
import numpy as np
import pytest

import asyncio_tensors as at

from ..support.arrays import assert_same, noise, npy
from ..support.children import run_child
from ..support.peers import Drain, Feed, open_under, running, until

A = np.arange(5)


@pytest.fixture(params=["reader", "writer"])
def handle(request, tmp_path, pool):
    """A reader or writer that is not open yet, and a call that uses it."""
    (path := tmp_path / "a.npy").write_bytes(npy(A, A, A))
    if request.param == "reader":
        reader = at.open_reader(path, pool=pool)
        yield reader, reader.read
    else:
        writer = at.open_writer(path, pool=pool)
        yield writer, lambda: writer.write(A)
    assert not open_under(tmp_path)


@pytest.mark.anyio
async def test_use_before_opening_or_after_closing_says_so(handle):
    handle, use = handle
    with pytest.raises(RuntimeError, match="async with"):
        await use()
    async with handle:
        await use()
        await handle.aclose()
        await handle.aclose()
        with pytest.raises(ValueError, match="closed"):
            await use()
    with pytest.raises(RuntimeError, match="only once"):
        await handle.__aenter__()


@pytest.mark.anyio
async def test_it_may_be_opened_used_and_closed_in_different_tasks(handle):
    handle, use = handle
    for steps in [handle.__aenter__], [use, use], [handle.aclose, handle.aclose]:
        async with anyio.create_task_group() as group:
            for step in steps:
                group.start_soon(step)
    with pytest.raises(ValueError, match="closed"):
        await use()


@pytest.mark.anyio
async def test_closing_while_another_task_is_opening_leaves_nothing_open(handle, tmp_path):
    handle, use = handle
    began = anyio.Event()

    async def owner():
        began.set()
        with pytest.raises(ValueError, match="closed"):
            async with handle:
                await use()

    async with anyio.create_task_group() as group:
        group.start_soon(owner)
        await began.wait()
        await handle.aclose()
    assert not open_under(tmp_path)


@pytest.mark.anyio
async def test_an_error_of_the_body_arrives_unwrapped(handle):
    handle, use = handle

    async def body():
        async with handle:
            await use()
            raise ZeroDivisionError

    with pytest.raises(ZeroDivisionError):
        await body()


@pytest.mark.anyio
async def test_closing_in_a_cancelled_scope_still_releases(handle, tmp_path):
    handle, use = handle
    with anyio.CancelScope() as scope:
        async with handle:
            await use()
            scope.cancel()
    assert not open_under(tmp_path)


@pytest.mark.anyio
async def test_use_from_another_loop_is_refused_and_harmless(handle, pool):
    handle, use = handle
    async with handle:
        await use()
        for call in use, handle.aclose:
            with pytest.raises(RuntimeError, match="belongs to the event loop"):
                await pool.run(call)
        await use()


def test_a_loop_keeps_its_handles_while_another_runs_on_its_thread(handle):
    handle, use = handle
    with asyncio.Runner() as first, asyncio.Runner() as second:
        first.run(handle.__aenter__())
        second.run(at.load(npy(A)))
        with pytest.raises(RuntimeError, match="belongs to the event loop"):
            second.run(use())
        first.run(use())
        first.run(handle.aclose())


@pytest.mark.anyio
@pytest.mark.parametrize("call", ["read", "read_into", "peek", "skip", "read_stack"])
@pytest.mark.parametrize("arrived", [0, 70])
async def test_closing_wakes_a_task_that_waits_for_the_source(call, arrived, pool):
    feed = Feed(npy(A)[:arrived])
    args = {"read_into": [np.empty_like(A)], "read_stack": [2]}.get(call, [])

    async def waiter():
        with pytest.raises(ValueError, match="closed"):
            await getattr(reader, call.removesuffix("_into"))(*args)

    async with at.open_reader(feed, pool=pool) as reader, anyio.create_task_group() as group:
        group.start_soon(waiter)
        await until(lambda: feed.starved)
        await reader.aclose()


@pytest.mark.anyio
@pytest.mark.parametrize("nbytes", [1000, 1 << 20])
async def test_closing_wakes_a_task_that_waits_for_the_target(nbytes, pool):
    drain = Drain(room=200)

    async def waiter():
        with pytest.raises(ValueError, match="closed"):
            await writer.write(noise(nbytes))

    async with at.open_writer(drain, pool=pool) as writer, anyio.create_task_group() as group:
        group.start_soon(waiter)
        await until(lambda: drain.stalled)
        await writer.aclose()


@pytest.mark.anyio
async def test_a_failing_source_does_not_interrupt_the_body(pool):
    failed = anyio.Event()

    async def pieces():
        yield npy(A)
        failed.set()
        raise ZeroDivisionError

    async with at.open_reader(pieces(), pool=pool) as reader:
        assert_same((await reader.read())[1], A)
        await failed.wait()
        await anyio.wait_all_tasks_blocked()
        with pytest.raises(ZeroDivisionError):
            await reader.read()


@pytest.mark.anyio
async def test_closing_the_pool_ends_a_read_that_would_wait_for_ever():
    ours, theirs = os.pipe()
    ended = anyio.Event()

    async def waiter():
        with pytest.raises(RuntimeError, match="closed"):
            await reader.read()
        ended.set()

    with io.FileIO(ours) as source, io.FileIO(theirs, "w"):
        pool = at.ProactorPool()
        async with at.open_reader(source, pool=pool) as reader, running(waiter):
            await until(lambda: pool.stats().in_flight)
            await pool.aclose()
            await ended.wait()


def test_cancelling_every_task_at_shutdown_does_not_hang():
    # In a child, since the hang would be one that no cancellation ends.
    code = """
        import faulthandler
        faulthandler.dump_traceback_later(10, exit=True)

        class Silent:
            async def readinto(self, buffer):
                await asyncio.Event().wait()

        async def consume():
            async with at.open_reader(Silent()) as reader:
                await reader.read()

        async def main():
            for turns in range(12):
                for call in consume, lambda: at.load(Silent(), progress=lambda *_: None):
                    task = asyncio.create_task(call())
                    for _ in range(turns):
                        await asyncio.sleep(0)
                    others = asyncio.all_tasks() - {asyncio.current_task()}
                    for other in others:
                        other.cancel()
                    await asyncio.wait(others)
                    assert task.cancelled()
            print("ended")

        asyncio.run(main())
    """
    assert run_child(code) == "ended"
