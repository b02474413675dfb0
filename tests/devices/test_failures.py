"""A device that fails, runs out of memory or stalls hangs nothing, and leaves the pool usable."""

import asyncio
import gc
import itertools

import anyio
import numpy as np
import pytest

import asyncio_tensors as at
from asyncio_tensors._devices import host as host_devices
from asyncio_tensors._devices import known_backend

from .rigs import Gate, npy, pieces, same, until, values

pytestmark = pytest.mark.anyio

HOSTS = values((6, 100_000))
DATA = npy(*HOSTS)


async def _load_dict(name, array, pool, path):
    path.write_bytes(DATA)
    await at.load_dict(path, device=name, pool=pool)


async def _load_many(name, array, pool, path):
    await at.load_many([npy(host) for host in HOSTS], device=name, pool=pool)


async def _read(name, array, pool, path):
    async with at.open_reader(pieces(DATA), device=name, pool=pool) as reader:
        return [item async for item in reader]


async def _read_small(name, array, pool, path):
    data = pieces(npy(*HOSTS.reshape(600, -1)))
    async with at.open_reader(data, device=name, pool=pool) as reader:
        return [item async for item in reader]


async def _read_stack(name, array, pool, path):
    async with at.open_reader(DATA, device=name, pool=pool) as reader:
        await reader.read_stack(6)
        await reader.read_stack(6)


async def _upload(name, array, pool, path):
    await at.to_device(HOSTS, name, pool=pool)


async def _load_into(name, array, pool, path):
    await at.load(npy(HOSTS), out=array, pool=pool)


async def _download(name, array, pool, path):
    await at.to_device(array, None, pool=pool)


async def _save(name, array, pool, path):
    await at.save(path, array, pool=pool)


async def _send(name, array, pool, path):
    class Sink:
        async def write(self, *buffers):
            pass

    await at.save(Sink(), array, pool=pool)


async def _queue(name, array, pool, path):
    async with at.get_device(name).queue(pool=pool) as queue:
        for row in range(12):
            queue.copy(array[row % 6], array[(row + 1) % 6])


ALLOCATING = [_load_dict, _load_many, _read, _read_small, _read_stack, _upload]
EVERY = [*ALLOCATING, _load_into, _download, _save, _send, _queue]


async def check_usable(rig, pool, name):
    assert (pool.stats().slots_in_use, pool.stats().in_flight) == (0, 0)
    assert rig.holds(await at.load(npy(HOSTS[0]), device=name, pool=pool), HOSTS[0])


def after(count, action, real=lambda *_: None):
    """A function that does `real`, but does `action` first on its call number `count`."""
    calls = itertools.count()

    def call(*args):
        if next(calls) == count:
            action()
        return real(*args)

    return call


def fail(error):
    def action():
        raise error

    return action


def intercept_copies(monkeypatch, count, action):
    """Have `cpu:0` make all its copies in Python, and do `action` before number `count`."""
    monkeypatch.setattr(known_backend("cpu:0"), "driver", None)
    copy = after(count, action, host_devices.copy_on_host)
    monkeypatch.setattr(host_devices, "copy_on_host", copy)


@pytest.mark.parametrize("staging", [1, 256 << 10])
@pytest.mark.parametrize("work", EVERY)
async def test_a_gpu_fails_part_way(fake, make_pool, tmp_path, work, staging):
    pool, array = make_pool(staging), fake.put(HOSTS)
    fake.double.gpus[0].copies_until_failure = 5
    with pytest.raises(at.DeviceError, match=r"cuda:0.*cudaErrorLaunchFailure"):
        await work("cuda:0", array, pool, tmp_path / "x.npy")
    with pytest.raises(at.DeviceError):
        await at.load(npy(HOSTS[0]), device="cuda:0", pool=pool)
    await check_usable(fake, pool, "cuda:1")


@pytest.mark.parametrize("call", ["memcpyAsync", "Event", "eventRecord"])
@pytest.mark.parametrize("work", EVERY)
async def test_one_call_is_refused_part_way(fake, pool, tmp_path, work, call):
    array = fake.put(HOSTS)
    fake.double.spies[call] = after(
        1 if call == "Event" else 5, fail(fake.runtime.CUDARuntimeError(1))
    )
    with pytest.raises(at.DeviceError, match="cudaErrorInvalidValue"):
        await work("cuda:0", array, pool, tmp_path / "x.npy")
    assert not fake.double.copies_pending
    await check_usable(fake, pool, "cuda:0")


@pytest.mark.parametrize("work", EVERY)
async def test_a_cpu_device_fails_part_way(cpu, pool, tmp_path, monkeypatch, work):
    intercept_copies(monkeypatch, 5, fail(OSError("the link is down")))
    with pytest.raises(at.DeviceError, match="cpu:0: OSError: the link is down"):
        await work("cpu:0", cpu.put(HOSTS), pool, tmp_path / "x.npy")
    await check_usable(cpu, pool, "cpu:0")


async def test_a_failed_save_leaves_the_old_file(fake, pool, tmp_path):
    path, array = tmp_path / "x.npy", fake.put(HOSTS)
    path.write_bytes(b"old")
    fake.double.gpus[0].copies_until_failure = 5
    with pytest.raises(at.DeviceError):
        await at.save(path, array, pool=pool)
    assert [file.read_bytes() for file in tmp_path.iterdir()] == [b"old"]


@pytest.fixture
def limit_memory(cuda):
    """A function that limits what may be allocated on the first GPU. 0 lifts the limit."""
    if cuda.double is not None:
        yield lambda nbytes: setattr(cuda.double.gpus[0], "capacity", nbytes or float("inf"))
        return
    memory, allocator = cuda.cupy.cuda.MemoryPool(), cuda.cupy.cuda.get_allocator()
    cuda.cupy.cuda.set_allocator(memory.malloc)
    yield lambda nbytes: memory.set_limit(size=nbytes)
    cuda.cupy.cuda.set_allocator(allocator)


@pytest.mark.parametrize("work", ALLOCATING)
async def test_out_of_memory_part_way(cuda, pool, limit_memory, tmp_path, work):
    limit_memory(HOSTS.nbytes // 2)
    with pytest.raises(at.DeviceError, match=r"cuda:0.*Out of memory"):
        await work("cuda:0", None, pool, tmp_path / "x.npy")
    limit_memory(0)
    await check_usable(cuda, pool, "cuda:0")


@pytest.mark.parametrize("wrap", [bytes, pieces])
async def test_a_failed_load_frees_its_arrays_without_the_collector(fake, pool, wrap):
    gpu, copies = fake.double.gpus[0], itertools.count()

    def refuse_the_third(*_):
        if next(copies) == 2:
            raise fake.runtime.CUDARuntimeError(1)

    fake.double.spies["memcpyAsync"] = refuse_the_third
    gc.disable()
    try:
        with pytest.raises(at.DeviceError):
            await at.load_dict(wrap(DATA), device="cuda:0", pool=pool)
        await until(lambda: gpu.peak and not gpu.used)
    finally:
        gc.enable()


async def test_a_reader_goes_on_once_memory_is_free(fake, pool):
    gpu = fake.double.gpus[0]
    gpu.capacity = HOSTS[0].nbytes
    async with at.open_reader(pieces(DATA), device="cuda:0", pool=pool) as reader:
        _, first = await reader.read()
        with pytest.raises(at.DeviceError, match="Out of memory"):
            await reader.read()
        gpu.capacity = float("inf")
        rest = [array async for _, array in reader]
    assert [fake.holds(*pair) for pair in zip([first, *rest], HOSTS, strict=True)] == [True] * 6


@pytest.fixture(params=["cpu", "double"])
def stalling(request, monkeypatch):
    """A rig, and a function that makes its first device's copies stop at a gate after a few."""
    rig = request.getfixturevalue("cpu" if request.param == "cpu" else "fake")

    def stall(gate, count):
        if rig.double is not None:
            rig.double.gpus[0].before_copy = after(count, gate)
        else:
            intercept_copies(monkeypatch, count, gate)

    return rig, stall


@pytest.mark.parametrize("how", ["scope", "task"])
@pytest.mark.parametrize("work", EVERY)
async def test_cancellation_waits_for_the_copy_in_flight(stalling, pool, tmp_path, work, how):
    rig, stall = stalling
    array, scope = rig.put(np.zeros_like(HOSTS)), anyio.CancelScope()

    async def run():
        with scope:
            await work(rig.name, array, pool, tmp_path / "x.npy")

    with Gate() as gate:
        stall(gate, 3)
        task = asyncio.create_task(run())
        await until(lambda: gate.reached)
        for _ in range(5):
            scope.cancel() if how == "scope" else task.cancel()
            await anyio.sleep(0.002)
        assert not task.done()
    await asyncio.wait([task])
    assert scope.cancelled_caught if how == "scope" else task.cancelled()
    assert rig.double is None or not rig.double.copies_pending
    await check_usable(rig, pool, rig.name)


async def test_a_cancelled_read_loses_nothing(stalling, pool):
    rig, stall = stalling
    async with at.open_reader(pieces(DATA), device=rig.name, pool=pool) as reader:
        with Gate() as gate:
            stall(gate, 3)
            task = asyncio.create_task(reader.read())
            await until(lambda: gate.reached)
            task.cancel()
            await asyncio.wait([task])
        assert rig.holds(await reader.read_stack(6), HOSTS)


async def test_a_stalled_device_does_not_hold_up_another(stalling, pool):
    rig, stall = stalling
    async with anyio.create_task_group() as tasks:
        with Gate() as gate:
            stall(gate, 0)
            for _ in range(3):
                tasks.start_soon(_upload, rig.name, None, pool, None)
            await until(lambda: gate.reached and pool.stats().slots_in_use == 3)
            there = await at.to_device(HOSTS, rig.names[1], pool=pool)
            assert same(await at.to_device(there, None, pool=pool), HOSTS)
