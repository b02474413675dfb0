import asyncio
import contextvars
import os
import threading
from dataclasses import replace
from functools import partial

import anyio
import numpy as np
import pytest

import asyncio_tensors as at
from asyncio_tensors._runtime import proactor, topology
from asyncio_tensors._runtime.topology import Node, Topology
from asyncio_tensors.testing import SimulatedDevice

from ..support.arrays import assert_same, noise, npy
from ..support.peers import PATIENCE, Feed, cancel_when, on_one_loop, running, until

pytestmark = pytest.mark.anyio

A = noise(400_000)


async def where():
    return threading.current_thread()


@pytest.fixture
def new_threads():
    before = set(threading.enumerate())
    return lambda: {t for t in set(threading.enumerate()) - before if "asyncio_tensors" in t.name}


@pytest.fixture
def bound(monkeypatch):
    """A machine of four nodes, three of which the process may use; gives each thread's CPUs."""
    nodes = [Node(number, frozenset(range(4 * number, 4 * number + 4))) for number in range(4)]
    monkeypatch.setattr(topology, "MACHINE", Topology(tuple(nodes)))
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {1, 2, 8, 12, 13}, raising=False)
    cpus = {}

    def bind(_, chosen):
        cpus[threading.current_thread()] = set(chosen)

    monkeypatch.setattr(os, "sched_setaffinity", bind, raising=False)
    return cpus


async def test_one_proactor_for_each_node_started_on_first_use(bound, new_threads):
    busy = []

    async def occupy():
        busy.append(await where())
        await anyio.sleep_forever()

    async with at.ProactorPool() as pool, anyio.create_task_group() as group:
        assert (pool.stats().loops, new_threads()) == (3, set())
        for count in 1, 2, 3:
            group.start_soon(pool.run, occupy)
            await until(lambda count=count: len(busy) == count)
            assert new_threads() == set(busy)
        group.cancel_scope.cancel()
    assert [bound[thread] for thread in busy] == [{1, 2}, {8}, {12, 13}]
    assert threading.current_thread() not in bound


async def test_a_busy_node_is_passed_over_and_workers_stay_on_theirs(bound, new_threads, tmp_path):
    (tmp_path / "a").write_bytes(npy(A))
    async with at.ProactorPool() as pool, running(pool.run, anyio.sleep_forever):
        await until(lambda: new_threads() and new_threads() <= set(bound))
        first = new_threads()
        assert_same((await at.load_dict(tmp_path / "a", pool=pool))["arr_0"], A)
        await until(lambda: new_threads() <= set(bound))
        assert new_threads() - first
        assert all(bound[thread] == {8} for thread in new_threads() - first)


@pytest.mark.usefixtures("bound")
@pytest.mark.parametrize("loops", [None, 1, 5])
async def test_many_loads_across_nodes(loops, tmp_path):
    arrays = [noise(100_000, seed=seed) for seed in range(20)]
    async with at.ProactorPool(loops, staging_bytes=64 << 10) as pool:
        found = await at.load_many([npy(array) for array in arrays], device="cpu:0", pool=pool)
        assert pool.stats().loops == (loops or 3)
    assert_same(np.stack(found), np.stack(arrays))


def test_the_topology_is_read_from_sysfs(tmp_path):
    assert replace(Topology.read(tmp_path), memory=0) == Topology()
    assert len(Topology().usable()) == 1
    files = {
        "node10/cpulist": "4-6,9\n",
        "node2/cpulist": "0\n",
        "node3/cpulist": "\n",
        "online": "",
    }
    files = {f"devices/system/node/{name}": text for name, text in files.items()}
    for name, text in {**files, "fs/cgroup/cpu.max": "150000 100000\n"}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    found = Topology.read(tmp_path)
    assert [(n.number, n.cpus) for n in found.machine] == [(2, {0}), (3, set()), (10, {4, 5, 6, 9})]
    assert [found.cores(node) for node in found.machine[::2]] == [1, 2]
    (tmp_path / "fs/cgroup/cpu.max").write_text("max 100000\n")
    assert Topology.read(tmp_path).cores(found.machine[2]) == 4


V1_CPUS = {"cpu.cfs_quota_us": 150_000, "cpu.cfs_period_us": 100_000}
GROUPS = {
    "version 2": ("0::/", {"": {"cpu.max": "200000 100000", "memory.max": 1 << 28}}),
    "a slice above a service": (
        "0::/a.slice/b:c.service",
        {
            "a.slice": {"cpu.max": "200000 100000", "memory.max": 1 << 29, "memory.high": "max"},
            "a.slice/b:c.service": {"cpu.max": "max 100000", "memory.high": 1 << 28},
            "other.slice": {"cpu.max": "100000 100000", "memory.max": 1 << 20},
        },
    ),
    "version 1, mounted at the container's own": (
        "4:memory:/docker/x\n1:cpu,cpuacct:/docker/x",
        {"cpu": V1_CPUS, "memory": {"memory.limit_in_bytes": 1 << 28}},
    ),
    "version 1, under a root with no limits": (
        "4:memory:/job\n1:cpu,cpuacct:/task\n0::/",
        {
            "cpu": {**V1_CPUS, "cpu.cfs_quota_us": -1},
            "cpu/task": V1_CPUS,
            "memory": {"memory.limit_in_bytes": 2**63 - 4096},
            "memory/job": {"memory.limit_in_bytes": 1 << 28},
        },
    ),
}


@pytest.mark.parametrize(("listed", "folders"), GROUPS.values(), ids=GROUPS)
def test_the_limits_of_control_groups_are_read(tmp_path, listed, folders):
    (tmp_path / "groups").write_text(listed + "\n")
    for folder, files in folders.items():
        (tmp_path / "fs/cgroup" / folder).mkdir(parents=True, exist_ok=True)
        for name, value in files.items():
            (tmp_path / "fs/cgroup" / folder / name).write_text(f"{value}\n")
    found = Topology.read(tmp_path, tmp_path / "groups")
    assert (found.quota, found.memory) == (2, 1 << 28)


@on_one_loop
@pytest.mark.skipif(not hasattr(os, "sched_getaffinity"), reason="threads cannot be bound here")
async def test_the_kernel_really_binds_a_loop_to_its_node(monkeypatch):
    cpus = os.sched_getaffinity(0)
    monkeypatch.setattr(topology, "MACHINE", Topology((Node(0, frozenset({max(cpus)})),)))
    async with at.ProactorPool() as pool:
        assert os.sched_getaffinity((await pool.run(where)).native_id) == {max(cpus)}
    assert os.sched_getaffinity(0) == cpus


async def test_a_loop_that_failed_to_start_is_tried_again(pool, monkeypatch):
    def no_descriptors():
        raise OSError("too many open files")

    with monkeypatch.context() as patch:
        patch.setattr(proactor, "new_loop", no_descriptors)
        for _ in range(2):
            with pytest.raises(OSError, match="too many"):
                await pool.run(anyio.sleep, 0)
    assert_same(await pool.run(at.load, npy(A)), A)


@pytest.mark.parametrize("thread", ["-0", "worker", "waiter"])
async def test_a_thread_that_failed_to_start_is_tried_again(thread, pool, monkeypatch, tmp_path):
    (tmp_path / "a").write_bytes(npy(A))
    load = partial(pool.run, partial(at.load, tmp_path / "a", device=SimulatedDevice(), pool=pool))

    start = threading.Thread.start

    def refuse(self):
        if self.name.endswith(thread):
            raise RuntimeError("can't start new thread")
        start(self)

    with monkeypatch.context() as patch:
        patch.setattr(threading.Thread, "start", refuse)
        with pytest.raises(RuntimeError, match="can't start"):
            await load()
    assert_same(await load(), A)


async def test_run_gives_results_errors_and_context(pool):
    variable = contextvars.ContextVar("variable")
    variable.set("mine")

    async def divide(a, b):
        await anyio.sleep(0)
        return a / b, variable.get(), type(asyncio.get_running_loop()).__module__

    pytest.importorskip("uvloop")
    assert await pool.run(divide, 1, 2) == (0.5, "mine", "uvloop")
    with pytest.raises(ZeroDivisionError):
        await pool.run(divide, 1, 0)
    with pytest.raises(TypeError):
        await pool.run(lambda: None)
    assert await pool.run(where) is not threading.current_thread()
    assert_same(await pool.run(partial(at.load, npy(A), device="cpu:0", pool=pool)), A)


async def test_cancelling_run_waits_for_the_function_to_clean_up(pool):
    log = []

    async def work():
        try:
            log.append("began")
            await anyio.sleep_forever()
        finally:
            with anyio.CancelScope(shield=True):
                await anyio.sleep(0.01)
            log.append("cleaned up")

    await cancel_when(lambda: log, pool.run, work)
    assert log == ["began", "cleaned up"]


async def test_what_would_deadlock_a_pools_own_loop_is_refused(pool):
    async def block():
        at.sync.load(npy(A), pool=pool)

    for call in block, pool.aclose:
        with pytest.raises(RuntimeError, match="own"):
            await pool.run(call)


async def test_closing_ends_the_threads_after_the_work_in_flight(new_threads):
    data, results = npy(A), []
    feed, pool = Feed(data[:1000]), at.ProactorPool()

    async def load():
        results.append(await at.load(feed, device="cpu:0", pool=pool))

    async def close():
        await pool.aclose()
        results.append("closed")

    await pool.run(where)
    async with anyio.create_task_group() as group:
        group.start_soon(load)
        await until(lambda: feed.starved)
        threads = new_threads()
        group.start_soon(close)
        await anyio.wait_all_tasks_blocked()
        with pytest.raises(RuntimeError, match="closed"):
            await at.load(data, pool=pool)
        assert not results
        feed.put(data[1000:])
    assert_same(results[0], A)
    assert not any(thread.is_alive() for thread in threads)
    await until(lambda: not new_threads())
    await pool.aclose()


async def test_a_thread_that_inherits_a_closed_pools_id_may_close_it_again(monkeypatch):
    async def loops_thread():
        return threading.current_thread()

    async with at.ProactorPool() as pool:
        ended = await pool.run(loops_thread)
    assert not ended.is_alive()
    monkeypatch.setattr(ended, "_ident", threading.get_ident())  # the system reuses ids
    await pool.aclose()


async def test_a_failed_body_cancels_the_work_in_flight():
    feed, pool = Feed(), at.ProactorPool()

    async def stopped(call):
        with pytest.raises(RuntimeError, match="closed"):
            await call()

    async def body():
        async with pool:
            await until(lambda: feed.starved and pool.stats().in_flight == 2)
            raise ZeroDivisionError

    with anyio.fail_after(PATIENCE):
        async with anyio.create_task_group() as group:
            group.start_soon(stopped, partial(pool.run, anyio.sleep_forever))
            group.start_soon(stopped, partial(at.load, feed, pool=pool))
            with pytest.raises(ZeroDivisionError):
                await body()


async def test_stats_count_payload_bytes():
    async with at.ProactorPool(staging_bytes=1 << 20) as pool:
        assert pool.stats().staging_bytes == 0
        await at.save(at.VectoredStream(), A[:10], pool=pool)
        await at.load(npy(A), device="cpu:0", pool=pool)
        stats = pool.stats()
    assert (stats.bytes_read, stats.bytes_written, stats.staging_bytes) == (A.nbytes, 10, 1 << 20)
    assert stats.source_wait > 0
    assert pool.stats().staging_bytes == 0


def test_threads_with_loops_of_their_own_share_a_pool(pool):
    arrays, found = [noise(300_000, seed=seed) for seed in range(6)], {}

    def work(index):
        options = {"device": "cpu:0", "pool": pool}
        for _ in range(5):
            data = npy(arrays[index])
            found[index] = (
                asyncio.run(at.load(data, **options))
                if index % 2
                else at.sync.load(data, **options)
            )

    threads = [threading.Thread(target=work, args=[index]) for index in range(6)]
    for step in threading.Thread.start, threading.Thread.join:
        for thread in threads:
            step(thread)
    assert_same(np.stack([found[index] for index in range(6)]), np.stack(arrays))


@pytest.mark.parametrize("name", ["loops", "staging_bytes"])
def test_bad_sizes_are_named(name):
    with pytest.raises(ValueError, match=name):
        at.ProactorPool(**{name: 0})
    with pytest.raises(TypeError, match=name):
        at.ProactorPool(**{name: 1.5})
