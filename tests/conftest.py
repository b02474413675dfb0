import importlib.util

import pytest

import asyncio_tensors as at

LOOPS = {
    "asyncio": ("asyncio", {}),
    "uvloop": ("asyncio", {"use_uvloop": True}),
    "trio": ("trio", {}),
}


@pytest.fixture(params=LOOPS)
def anyio_backend(request):
    if importlib.util.find_spec(request.param) is None:
        pytest.skip(f"{request.param} is not installed")
    return LOOPS[request.param]


@pytest.fixture
def pool():
    """A pool with a small ring, which the test must leave idle."""
    with at.ProactorPool(staging_bytes=4 << 20) as pool:
        yield pool
        stats = pool.stats()
        assert (stats.slots_in_use, stats.in_flight) == (0, 0)
