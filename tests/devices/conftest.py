"""`rig` runs a test on `cpu:N`, on the CUDA back end over the double, and on a real GPU."""

import pytest

import asyncio_tensors as at
from asyncio_tensors._devices import registry

from .rigs import CpuRig, CudaRig

GPU = pytest.param("gpu", marks=pytest.mark.gpu)


@pytest.fixture
def anyio_backend():
    """Device work does not depend on the caller's loop; test_queue.py tries the others."""
    return "asyncio"


def _gone():
    raise at.DeviceError("its test is over")


@pytest.fixture
def double():
    pytest.importorskip("cupy")
    from .double import Double

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(registry, "_open", {"cpu": registry.HOST})
        double = Double(patch)
        yield double
        double.finish()
        for backend in registry._open.values():
            if backend.gpu is not None:  # a late finalizer must not reach the next test's double
                backend.selected = _gone
            elif backend.pinned:
                backend._gpus_in_use = _gone
        assert double.faults == []


def _rig(request):
    if request.param == "cpu":
        return CpuRig()
    if request.param == "double":
        return CudaRig(request.getfixturevalue("double"))
    try:
        at.get_device("cuda:0")
    except at.DeviceError as error:
        pytest.skip(f"needs a GPU: {error}")
    return CudaRig()


@pytest.fixture(params=["cpu", "double", GPU])
def rig(request):
    return _rig(request)


@pytest.fixture(params=["double", GPU])
def cuda(request):
    return _rig(request)


@pytest.fixture
def cpu():
    return CpuRig()


@pytest.fixture
def fake(double):
    return CudaRig(double)


@pytest.fixture
def make_pool(request):
    """Makes pools that the test must leave idle. They close while their CUDA is still there."""
    for name in {"rig", "cuda", "double", "stalling"} & set(request.fixturenames):
        request.getfixturevalue(name)
    pools = []

    def make(staging_bytes, loops=None):
        pools.append(at.ProactorPool(loops, staging_bytes=staging_bytes))
        return pools[-1]

    yield make
    for pool in pools:
        assert pool.stats().slots_in_use == 0
        pool.close()


@pytest.fixture
def pool(make_pool):
    """Four slots of 64 KiB, so that small tensors go round the ring."""
    return make_pool(256 << 10)
