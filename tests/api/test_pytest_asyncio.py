"""pytest-asyncio sets a yield fixture up in one task, and tears it down in another."""

import asyncio

import numpy as np
import pytest

import asyncio_tensors as at

from ..support.arrays import assert_same, noise, npy
from ..support.peers import Feed

pytest_asyncio = pytest.importorskip("pytest_asyncio")

A = noise(300_000)


@pytest_asyncio.fixture
async def pool():
    async with at.ProactorPool() as pool:
        yield pool
        assert pool.stats().in_flight == 0


@pytest_asyncio.fixture(params=["path", "stream"])
async def reader(request, pool, tmp_path):
    (tmp_path / "a").write_bytes(data := npy(A, A, A))
    source = tmp_path / "a" if request.param == "path" else Feed(data)
    async with at.open_reader(source, device="cpu:0", pool=pool) as reader:
        await reader.read()
        yield reader


@pytest_asyncio.fixture
async def writer(pool, tmp_path):
    async with at.open_writer(tmp_path / "b", pool=pool) as writer:
        yield writer
    assert_same(np.load(tmp_path / "b"), A)


@pytest.mark.asyncio
async def test_pools_readers_and_writers_work_in_yield_fixtures(reader, writer):
    await writer.write((await reader.read())[1])


@pytest.mark.asyncio
async def test_asyncios_own_timeouts_lose_nothing(pool):
    data = npy(A)
    async with at.open_reader(feed := Feed(data[:1000]), pool=pool) as reader:
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(reader.read(), 0.01)
        with pytest.raises(TimeoutError):
            async with asyncio.timeout(0.01):
                await reader.read()
        assert asyncio.current_task().cancelling() == 0
        feed.put(data[1000:])
        assert_same((await reader.read())[1], A)
