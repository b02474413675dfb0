"""What is page-locked, where it is, and when it is released."""

import contextlib
import ctypes
import gc
import mmap
import os
import re
import sys
import threading
import warnings
import weakref
from pathlib import Path

import anyio
import numpy as np
import pytest

import asyncio_tensors as at
from asyncio_tensors._devices import cuda as cuda_backend
from asyncio_tensors._devices import pinned as pinned_backend
from asyncio_tensors._runtime import topology
from asyncio_tensors._runtime.free_threading import FREE_THREADED, WAKE_SECONDS

from ..support.system import replaced
from .rigs import Gate, npy, same, until, values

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


@pytest.fixture
def swept(monkeypatch):
    """Each dropped block starts a sweep. The result waits for that."""
    monkeypatch.setattr(pinned_backend, "_SWEEP_BLOCKS", 1)

    async def wait():
        backend = at.get_device("pinned")._backend
        if FREE_THREADED:  # the thread that made an array frees it, when it next wakes
            await anyio.sleep(4 * WAKE_SECONDS)
        await until(lambda: not backend._dropped and not backend._sweeping.locked())

    return wait


@pytest.mark.parametrize("size", [0, 1000, 5 * MIB + 1])
async def test_a_pinned_array_is_released_with_its_last_view(fake, size, swept, monkeypatch):
    monkeypatch.setattr(pinned_backend, "CACHE_BYTES", 4 * MIB)
    array = at.pinned_empty(size, "u1")
    assert type(array) is np.ndarray
    assert array.flags.writeable
    view = array[1:]
    del array
    assert size <= sum(fake.double.pinned.values()) <= max(1024, size)
    del view
    await swept()
    await until(lambda: not fake.double.pinned)


@pytest.mark.parametrize("size", [1000, 3 * MIB])
@pytest.mark.parametrize("where", ["device", "other"])
async def test_a_dropped_array_outlasts_the_copy_that_reads_it(cuda, size, where, swept):
    """As torch's `non_blocking=True` does, this keeps no reference to the host's side."""
    received = cuda.put(np.zeros((8, size), "u1"), cuda.place(where))
    with cuda.on(received.data.device_id):
        cuda.delay(stream := cuda.stream())
        for row in range(8):
            (host := at.pinned_empty(size, "u1"))[...] = row
            pointers = received[row].data.ptr, host.ctypes.data
            cuda.runtime.memcpyAsync(*pointers, size, cuda.runtime.memcpyHostToDevice, stream.ptr)
            del host
            if row % 4 == 3:
                await swept()
        stream.synchronize()
    assert (np.arange(8) == cuda.get(received).T).all()


async def test_a_sweep_waits_for_a_gpu_that_only_torch_uses(double, swept):
    await at.open_device("pinned")
    host, fake = at.pinned_empty(10, "u1"), sys.modules["cupy"].cuda
    fake.runtime.setDevice(1)
    memory = fake.alloc(10)
    fake.runtime.memcpyAsync(memory.ptr, host.ctypes.data, 10, 1, fake.Stream(True).ptr)
    del host
    await swept()
    assert not double.copies_pending


async def test_batches_of_about_one_size_are_pinned_once(fake, swept, monkeypatch):
    monkeypatch.setattr(pinned_backend, "CACHE_BYTES", 8 * MIB)
    for extra in range(1, 6):
        at.pinned_empty(3 * MIB + extra, "u1")
        await swept()
    assert fake.double.calls["hostRegister"] == 1
    arrays = [at.pinned_empty(3 * MIB, "u1") for _ in range(5)]
    arrays.clear()
    await swept()
    assert 0 < sum(fake.double.pinned.values()) <= 8 * MIB


async def test_allocation_waits_for_a_gpu_that_is_far_behind(fake, swept, monkeypatch):
    monkeypatch.setattr(pinned_backend, "CACHE_BYTES", 4 * MIB)
    arrays = [at.pinned_empty(3 * MIB, "u1") for _ in range(2)]
    async with anyio.create_task_group() as group:
        with Gate() as fake.double.spies["deviceSynchronize"]:
            arrays.clear()
            group.start_soon(at.to_device, np.zeros(3 * MIB, "u1"), "pinned")
            await until(lambda: fake.double.spies["deviceSynchronize"].reached)
            await anyio.wait_all_tasks_blocked()
            assert fake.double.calls["hostRegister"] == 2
    await swept()


def mapping_field(field, address):
    """A field of the mapping that holds an address."""
    for area in re.split(r"\n(?=[0-9a-f]+-)", Path("/proc/self/smaps").read_text()):
        low, high = (int(each, 16) for each in area.split()[0].split("-"))
        if low <= address < high:
            return re.search(rf"^{field}:(.*)", area, re.MULTILINE)[1].split()
    raise AssertionError


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
async def test_a_child_inherits_a_pinned_result_but_not_the_cache(fake, swept):
    address = at.pinned_empty(4 * MIB, "u1").ctypes.data
    await swept()
    assert "wf" in mapping_field("VmFlags", address)
    array = at.pinned_empty(4 * MIB, "u1")
    assert array.ctypes.data == address
    assert "wf" not in mapping_field("VmFlags", address)


@pytest.mark.skipif(sys.platform != "linux", reason="needs mincore")
async def test_pages_are_touched_before_they_are_pinned(fake, pool):
    resident = []

    def note(address, nbytes, flags):
        pages = (ctypes.c_ubyte * -(-nbytes // mmap.PAGESIZE))()
        ctypes.CDLL(None).mincore(ctypes.c_void_p(address), ctypes.c_size_t(nbytes), pages)
        resident.append(all(page & 1 for page in pages))

    fake.double.spies["hostRegister"] = note
    await at.open_device("cuda:0", pool=pool)
    at.pinned_empty(5 * MIB, "u1")
    assert resident == [True, True]


async def test_an_array_that_is_pinned_only_at_its_ends_goes_through_the_ring(cuda, pool):
    host = np.frombuffer(mmap.mmap(-1, MIB), "u1")
    host[:] = expected = values(MIB, "u1")
    ends = [host.ctypes.data, host.ctypes.data + MIB * 3 // 4]
    for address in ends:
        cuda.runtime.hostRegister(address, MIB // 4, 1)
    try:
        array = await at.to_device(host, cuda.name, pool=pool)
        assert cuda.holds(array, expected)
        host[:] = 0
        await at.copy(host, array, pool=pool)
        assert same(host, expected)
    finally:
        for address in ends:
            cuda.runtime.hostUnregister(address)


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


def test_pinning_prefers_a_gpu_in_use_to_a_current_one_that_is_not(double, monkeypatch):
    monkeypatch.setattr("asyncio_tensors._api.devices.current_gpu", lambda: 0)  # as torch says
    double.touched.add(1)
    at.pinned_empty(10, "u1")
    assert double.touched == {1}


@pytest.mark.parametrize("name", ["cuda", "auto"])
async def test_a_gpu_with_no_number_is_the_current_one(double, pool, name):
    runtime, double.started = sys.modules["cupy"].cuda.runtime, True
    for gpu in 1, 0:
        runtime.setDevice(gpu)
        array = await at.load(npy(values(3)), device=name, pool=pool)
        assert array.data.device_id == gpu == min(double.touched)
        assert at.get_device(name).name == f"cuda:{gpu}"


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
    for gpu, cpus in enumerate(two_nodes):
        seen.clear()
        with replaced("preadv", note("read", lambda preadv, *args: preadv(*args))):
            array = await at.load(path, device=f"cuda:{gpu}", pool=pool)
        with replaced("pwritev", note("write", lambda pwritev, *args: pwritev(*args))):
            await at.save(path, array, pool=pool)
        assert seen == {what: {cpus} for what in ("pin", "copy", "read", "write")}
    assert pool.stats().pinned_bytes == 2 * MIB
    assert path.read_bytes() == npy(host)
