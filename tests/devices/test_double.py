"""The double notices the faults that it is there to notice, and keeps to CuPy's interface."""

import inspect
import re

import numpy as np
import pytest

import asyncio_tensors as at
from asyncio_tensors._devices import cuda as backend
from asyncio_tensors._devices import pinned, registry
from asyncio_tensors._native import Driver

from .rigs import npy, until, values

pytestmark = pytest.mark.anyio


async def test_a_slot_that_is_reused_early_gives_wrong_values(fake, pool, monkeypatch):
    host = values(200_000)
    array, double = fake.device.empty(host.shape, host.dtype), fake.double
    never_waits = Driver(double.cuMemcpyHtoDAsync_v2, context=1, select=double.cuCtxSetCurrent)
    monkeypatch.setattr(registry.known_backend(fake.name), "driver", never_waits)
    await at.load(npy(host), out=array, pool=pool)
    double.finish()
    assert not fake.holds(array, host)


async def test_a_missing_wait_gives_old_values(fake, pool, monkeypatch):
    monkeypatch.setattr(backend.Cuda, "fence", lambda device, producer: None)
    array = fake.put(np.zeros(10, np.uint8))
    with fake.stream() as stream:
        fake.fill_slowly(array, 7, stream)
        assert not (await at.to_device(array, None, pool=pool)).any()


async def test_a_block_that_is_reused_early_gives_wrong_values(fake, pool, monkeypatch):
    monkeypatch.setattr(backend.Cuda, "fence", lambda device, producer: None)
    first, second = values(10), values(10, seed=1)
    seen, gpu = fake.put(first), fake.double.gpus[0]
    with fake.stream() as stream:
        fake.copy_slowly(seen, await at.to_device(first, "cuda:0", pool=pool), stream)
        await until(lambda: gpu.used == seen.nbytes)
        await at.to_device(second, "cuda:0", pool=pool)
    stream.synchronize()
    assert fake.holds(seen, second)


def test_what_cuda_would_refuse_is_a_fault(fake):
    runtime, host = fake.runtime, np.zeros(100, np.uint8)
    array, far = fake.put(host), fake.put(host, "cuda:1")
    for target, size in ((array, 101), (far, 100)):
        with pytest.raises(runtime.CUDARuntimeError):
            runtime.memcpyAsync(target.data.ptr, host.ctypes.data, size, 1, 0)
    assert fake.double.faults == ["an access outside a device allocation", "a wrong kind of copy"]
    fake.double.faults.clear()


def test_the_real_cupy_sees_each_call_first(fake):
    from .double import NO_DRIVER

    if not NO_DRIVER:
        pytest.skip("with a driver, the real calls would run")
    with pytest.raises(OverflowError):
        fake.runtime.hostRegister(4096, -1, 1)
    with pytest.raises(TypeError):
        fake.runtime.setDevice(0.5j)
    with pytest.raises(TypeError):
        fake.cupy.cuda.Stream(nonblocking=True)


def test_streams_and_events_have_cupys_signatures():
    cupy = pytest.importorskip("cupy")
    from . import double

    for name, methods in (("Stream", ["wait_event", "synchronize"]), ("Event", ["synchronize"])):
        for method in methods:
            ours, real = (getattr(getattr(home, name), method) for home in (double, cupy.cuda))
            assert list(inspect.signature(ours).parameters) == list(
                inspect.signature(real).parameters
            )


async def test_every_call_in_the_back_end_is_checked(fake, pool):
    host = values((300, 300))
    fake.runtime.setDevice(0)
    assert backend.current_gpu() == 0
    await at.open_device("cuda:0", pool=pool)
    array = await at.to_device(host, "cuda:0", pool=pool)
    for view in (array[:, :100], array.T):
        await at.to_device(await at.to_device(view, "cuda:1", pool=pool), "pinned", pool=pool)
    at.pinned_empty(16 << 20, "u1")
    await until(lambda: fake.double.calls["deviceSynchronize"])
    await pool.aclose()
    source = inspect.getsource(backend) + inspect.getsource(pinned)
    written = set(re.findall(r"(?:runtime|[.]driver|[._]cuda)\.(\w+)\(", source))
    cupys_own = "CUDARuntimeError", "get_allocator", "using_allocator"
    written -= {*dir(backend.Cuda), *cupys_own}
    assert len(written) > 12
    assert written | {"RawKernel", "RawKernel.compile"} <= set(fake.double.calls)
