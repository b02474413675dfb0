"""Queues and events."""

import asyncio
import gc
import importlib.util
import threading
import weakref

import anyio
import numpy as np
import pytest

import asyncio_tensors as at

from .rigs import Gate, same, until, values

pytestmark = pytest.mark.anyio


async def test_queueing_never_waits_and_queues_are_independent(rig, pool):
    old, new = values(50_000), values(50_000, seed=1)
    x, y = rig.put(old), rig.put(old)
    early, late = np.zeros_like(old), np.zeros_like(old)
    async with rig.device.queue(pool=pool) as first, rig.device.queue(pool=pool) as second:
        with Gate() as gate:
            first.call(gate)
            events = [first.copy(x, new), first.copy(y, x), first.copy(late, y)]
            await second.copy(early, x)
            assert not any(event.done for event in events)
            assert same(early, old)
        await events[-1]
        assert all(event.done for event in events)
        assert same(late, new)


async def test_a_queue_waits_for_a_function_on_a_cpu_device(rig, pool):
    host = rig.put(np.arange(1000), "cpu:0")
    target = rig.put(np.zeros_like(host), rig.names[-1])
    cpu, device = at.get_device("cpu:0"), at.get_device(rig.names[-1])
    async with cpu.queue(pool=pool) as first, device.queue(pool=pool) as second:
        with Gate() as gate:
            first.call(gate)
            first.call(lambda: np.add(host, 1, out=host))
            second.wait(first.record())
            copied = second.copy(target, host)
            await until(lambda: gate.reached)
            await at.to_device(host, device, pool=pool)  # time enough for a copy that did not wait
            assert not copied.done
    assert rig.holds(target, np.arange(1000) + 1)


async def test_after_holds_a_call_until_its_events(rig, pool):
    new = values(1000, seed=1)
    x, got, into = rig.put(values(1000)), [], np.zeros_like(new)

    async def download(event):
        got.append(await at.to_device(x, None, after=[event], pool=pool))

    async def copy(event):
        await at.copy(into, x, after=[event], pool=pool)

    async with rig.device.queue(pool=pool) as queue, anyio.create_task_group() as tasks:
        with Gate() as gate:
            queue.call(gate)
            uploaded = queue.copy(x, new)
            tasks.start_soon(download, uploaded)
            tasks.start_soon(copy, uploaded)
            await anyio.wait_all_tasks_blocked()
            assert same(await at.to_device(x, None, pool=pool), values(1000))
    assert same(got[0], new)
    assert same(into, new)


async def test_copies_of_every_kind_keep_their_order(rig, pool):
    rng = np.random.default_rng(0)
    places = [*rig.names, rig.name, rig.name, "pinned", "pinned", "cpu"]
    expected = [values((40, 40), seed=seed) for seed in range(len(places))]
    arrays = [rig.put(host, where) for host, where in zip(expected, places, strict=True)]
    async with rig.device.queue(pool=pool) as queue:
        with Gate() as gate:
            queue.call(gate)
            for into, out_of, row, other, flip in rng.integers(0, len(places), (300, 5)).tolist():
                index = np.s_[other, :: -1 if flip == 0 else 1]
                queue.copy(arrays[into][row], arrays[out_of][index])
                expected[into][row] = expected[out_of][index].copy()
    assert all(map(rig.holds, arrays, expected))
    assert pool.stats().bytes_copied == 300 * 160


async def test_direct_copies_are_issued_without_waiting_for_each_other(fake, pool):
    host = values((10, 100))
    pinned, array = fake.put(host, "pinned"), fake.device.empty(host.shape, host.dtype)
    async with fake.device.queue(pool=pool) as queue:
        with Gate() as start:
            queue.call(start)
            events = [queue.copy(array[row], pinned[row]) for row in range(10)]
            fake.double.spies["memcpyAsync"] = lambda *_: fake.double.spies.update(stall)
            stall = {"Event.synchronize": (finish := Gate())}
        with finish:
            await until(lambda: fake.double.calls["memcpyAsync"] == 10)
            assert not any(event.done for event in events)
    assert fake.holds(array, host)


async def test_a_queue_keeps_its_operands_until_it_has_used_them(rig, pool):
    target, source = rig.put(values(100_000)), values(100_000, seed=1)
    alive = weakref.ref(source)
    async with rig.device.queue(pool=pool) as queue:
        with Gate() as gate:
            queue.call(gate)
            queue.copy(target, source)
            del source
            assert alive() is not None
    assert rig.holds(target, values(100_000, seed=1))
    await until(lambda: gc.collect() is not None and alive() is None)


async def test_a_function_runs_on_a_library_thread(rig, pool):
    names = []
    async with rig.device.queue(pool=pool) as queue:
        assert queue.record().done
        queue.call(lambda: names.append(threading.current_thread().name))
    assert names[0].startswith("asyncio_tensors")


async def test_a_functions_kernels_count_as_part_of_it(cuda, pool):
    array = cuda.put(np.zeros(1000, np.uint8), cuda.names[-1])
    async with at.get_device(cuda.names[-1]).queue(pool=pool) as queue:
        await queue.call(lambda: cuda.fill_slowly(array, 7, cuda.cupy.cuda.get_current_stream()))
        assert (cuda.get(array) == 7).all()


async def test_a_failure_fails_every_later_event_and_those_who_wait(rig, pool):
    old = values(10)
    x = rig.put(old)
    async with rig.device.queue(pool=pool) as queue, rig.device.queue(pool=pool) as follower:
        before = queue.copy(x, old)
        events = [queue.call(lambda: 1 / 0), queue.copy(x, values(10, seed=1)), queue.record()]
        events.append(follower.wait(events[-1]))
        await before
        for event in events:
            with pytest.raises(ZeroDivisionError):
                await event
            assert event.done
        with pytest.raises(ZeroDivisionError):
            await queue.copy(x, values(10, seed=1))
        with pytest.raises(ZeroDivisionError):
            await at.to_device(x, None, after=events, pool=pool)
    assert rig.holds(x, old)


async def test_leaving_raises_a_failure_that_nobody_awaited(rig, pool):
    with pytest.raises(ZeroDivisionError):
        async with rig.device.queue(pool=pool) as queue:
            queue.call(lambda: 1 / 0)


async def test_cancelling_a_wait_leaves_the_work_running(rig, pool):
    x = rig.put(values(10))
    async with rig.device.queue(pool=pool) as queue:
        with Gate() as gate:
            queue.call(gate)
            event = queue.copy(x, values(10, seed=1))
            with anyio.move_on_after(0.01) as scope:
                await event
            assert scope.cancelled_caught
        await event
    assert rig.holds(x, values(10, seed=1))


async def test_cancelling_the_body_drops_the_work_that_has_not_begun(rig, pool):
    x, events = rig.put(values(10)), []

    async def body(gate):
        async with rig.device.queue(pool=pool) as queue:
            queue.call(gate)
            events.append(queue.copy(x, values(10, seed=1)))
            await anyio.sleep_forever()

    with Gate() as gate:
        task = asyncio.create_task(body(gate))
        await until(lambda: gate.reached)
        task.cancel()
        with pytest.raises(asyncio.CancelledError):
            await task
    with pytest.raises(RuntimeError, match="stopped"):
        await events[0]
    assert rig.holds(x, values(10))


async def test_misuse_is_explained(rig, pool):
    queue = rig.device.queue(pool=pool)
    with pytest.raises(RuntimeError, match="async with"):
        queue.record()
    async with queue:
        with pytest.raises(TypeError, match="plain function"):
            queue.call(anyio.sleep_forever)
        with pytest.raises(TypeError, match="expected an Event"):
            queue.wait(threading.Event())
        with pytest.raises(ValueError, match="but dst is"):
            queue.copy(np.zeros(2), np.zeros(3))
        await queue.call(lambda: None)
    with pytest.raises(ValueError, match="closed"):
        queue.call(lambda: None)


@pytest.mark.parametrize("loop", ["uvloop", "trio"])
def test_other_loops_and_an_event_that_outlives_its_own(rig, pool, loop):
    if importlib.util.find_spec(loop) is None:
        pytest.skip(f"{loop} is not installed")
    host = values(100_000)
    x = rig.device.empty(host.shape, host.dtype)

    async def upload():
        async with rig.device.queue(pool=pool) as queue:
            return queue.copy(x, host)

    async def download(event):
        return await at.to_device(x, None, after=[event], pool=pool)

    options = {"backend": "trio"} if loop == "trio" else {"backend_options": {"use_uvloop": True}}
    assert same(anyio.run(download, anyio.run(upload), **options), host)
