"""What is page-locked, where it is, and when it is released."""

import contextlib
import gc
import os
import sys
import threading
import warnings
import weakref

import numpy as np
import pytest

import asyncio_tensors as at
from asyncio_tensors._devices import cuda as cuda_backend
from asyncio_tensors._runtime import topology

from .rigs import npy, until, values

pytestmark = pytest.mark.anyio

MIB = 1 << 20


async def test_the_ring_pins_its_budget_and_frees_it_on_close(cuda, make_pool):
    pool = make_pool(65 * MIB)
    for name in cuda.names if cuda.double else [cuda.name]:  # real GPUs may be on two nodes
        await at.open_device(name, pool=pool)
    pinned = pool.stats().pinned_bytes
    assert 64 * MIB < pinned <= 65 * MIB
    [ring] = pool._pool.rings.values()
    slot = ring.try_acquire(None)  # this keeps the memory mapped
    ring.release(slot)

    def is_pinned():
        kind = cuda.runtime.pointerGetAttributes(slot.span.address).type
        return kind == cuda.runtime.memoryTypeHost

    assert is_pinned()
    assert cuda.double is None or list(cuda.double.pinned.values()) == [pinned]
    await pool.aclose()
    assert not is_pinned()


async def test_the_ring_of_a_dropped_pool_is_unregistered_before_it_is_unmapped(fake):
    pool, mapped = at.ProactorPool(staging_bytes=MIB), []
    await at.load(npy(values(3)), device="cuda:0", pool=pool)
    memory = weakref.ref(next(iter(pool._pool.rings.values()))._memory.obj)
    fake.double.spies["hostUnregister"] = lambda _: mapped.append(memory() is not None)
    del pool
    await until(lambda: (gc.collect(), memory() is None)[1])
    assert (mapped, fake.double.pinned) == ([True], {})


async def test_dropped_tensors_leave_memory_flat(fake, make_pool):
    pool, rng = make_pool(32 * MIB), np.random.default_rng(0)
    sizes = (2 ** rng.uniform(4, 21, 500)).astype(int).tolist()

    async def records():
        for size in sizes:
            yield npy(np.full(size, size % 251, np.uint8))

    async with at.open_reader(records(), device="cuda:0", read_ahead=MIB, pool=pool) as reader:
        ends = [fake.get(array[-1:]).item() async for _, array in reader]
    assert ends == [size % 251 for size in sizes]
    assert sum(fake.double.pinned.values()) == 32 * MIB
    assert fake.double.calls["hostRegister"] == 1
    assert fake.double.gpus[0].peak < 10 * MIB < sum(sizes) / 5
    assert fake.double.pageable_copies == len(sizes)  # the check's own


@contextlib.contextmanager
def pinning_fails(fake, match):
    def refuse(*_):
        raise fake.runtime.CUDARuntimeError(2)

    fake.double.spies.update(hostRegister=refuse, alloc_pinned_memory=refuse)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield
    [warning] = caught
    assert warning.category is RuntimeWarning
    assert match in str(warning.message)


async def test_a_ring_that_cannot_be_pinned_warns_once_and_works(fake, pool):
    host = values(300_000)
    with pinning_fails(fake, "could not pin the 262,144-byte staging ring"):
        array = await at.load(npy(host), device="cuda:0", pool=pool)
        assert (await at.to_device(array, None, pool=pool)).tobytes() == host.tobytes()
    assert pool.stats().pinned_bytes == 0


@pytest.mark.parametrize("size", [10, MIB])
async def test_an_array_that_cannot_be_pinned_warns_and_works(fake, pool, size):
    await at.open_device("cuda:0", pool=pool)
    with pinning_fails(fake, "will be pageable"):
        array = fake.put(values(size), "pinned")
    assert fake.holds(await at.to_device(array, "cuda:0", pool=pool), values(size))


@pytest.mark.parametrize("size", [0, 1000, 5 * MIB + 1])
async def test_a_pinned_array_is_released_with_its_last_view(fake, size):
    array = at.pinned_empty(size, "u1")
    assert type(array) is np.ndarray
    assert array.flags.writeable
    view = array[1:]
    del array
    assert size <= sum(fake.double.pinned.values()) <= max(1024, size)
    del view
    await until(lambda: not fake.double.pinned)


def test_without_a_gpu_pinned_and_auto_are_the_host(double, pool):
    double.gpus.clear()
    assert at.get_device("auto") == at.get_device("pinned") == at.get_device("cpu")
    assert type(at.sync.load(npy(values(3)), device="pinned", pool=pool)) is np.ndarray
    with pytest.raises(at.DeviceError, match="CUDA sees 0"):
        at.get_device("cuda:0")


def test_auto_warns_where_there_is_a_gpu_but_no_cupy(double, monkeypatch):
    monkeypatch.setitem(sys.modules, "cupy", None)
    with pytest.warns(RuntimeWarning, match=r"there is a GPU.*\[cuda13\]"):
        assert at.get_device("auto") == at.get_device("cpu")


def test_pinning_starts_only_the_current_gpu(double):
    sys.modules["cupy"].cuda.runtime.setDevice(1)
    double.started = True
    at.pinned_empty(10, "u1")
    assert double.touched == {1}


@pytest.fixture
def two_nodes(double, monkeypatch, tmp_path):
    """GPU 0 is on node 5, and GPU 1 on node 3. The result is each GPU's CPUs."""
    cpus = sorted(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else []
    if len(cpus) < 2:
        pytest.skip("needs two CPUs, and a way to bind threads")
    nodes = (topology.Node(3, frozenset(cpus[:1])), topology.Node(5, frozenset(cpus[1:])))
    monkeypatch.setattr(topology, "MACHINE", topology.Topology(nodes))
    monkeypatch.setattr(cuda_backend, "_PCI_DEVICES", tmp_path)
    for gpu, node in enumerate((5, 3)):
        (tmp_path / f"ffff:a{gpu}:00.0").mkdir()
        (tmp_path / f"ffff:a{gpu}:00.0/numa_node").write_text(f"{node}\n")
    return [nodes[1].cpus, nodes[0].cpus]


async def test_a_ring_and_its_workers_are_on_the_gpus_node(
    two_nodes, fake, make_pool, tmp_path, monkeypatch
):
    pool, path, host = make_pool(MIB), tmp_path / "x.npy", values(2 * MIB)
    np.save(path, host)
    seen = {}

    def note(what, real=lambda *_: None):
        def call(*args):
            if threading.current_thread() is not threading.main_thread():
                seen.setdefault(what, set()).add(frozenset(os.sched_getaffinity(0)))
            return real(*args)

        return call

    # Pinning touches the ring's pages first, and so decides their node.
    fake.double.spies.update(hostRegister=note("pin"), memcpyAsync=note("copy"))
    monkeypatch.setattr(os, "preadv", note("read", os.preadv))
    monkeypatch.setattr(os, "pwritev", note("write", os.pwritev))
    for gpu, cpus in enumerate(two_nodes):
        seen.clear()
        array = await at.load(path, device=f"cuda:{gpu}", pool=pool)
        await at.save(path, array, pool=pool)
        assert seen == {what: {cpus} for what in ("pin", "copy", "read", "write")}
    assert pool.stats().pinned_bytes == 2 * MIB
    assert path.read_bytes() == npy(host)
