"""`testing.SimulatedDevice`."""

import io
import time

import anyio
import pytest

import asyncio_tensors as at
from asyncio_tensors.testing import SimulatedDevice

from .rigs import npy, same, values

pytestmark = pytest.mark.anyio


async def test_all_its_copies_together_keep_to_the_rate(pool):
    host, device, file = values(250_000), SimulatedDevice(bytes_per_second=40e6), io.BytesIO()
    array = await at.load(npy(host), device=device, pool=pool)
    began = time.perf_counter()
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(lambda: at.save(file, array, pool=pool))
        tasks.start_soon(lambda: at.to_device(host, device, pool=pool))
    assert time.perf_counter() - began >= 2 * host.nbytes / 40e6
    assert same(array, host)
    assert file.getvalue() == npy(host)


@pytest.mark.parametrize("rate", [0, -1, float("nan")])
def test_the_rate_must_be_positive(rate):
    with pytest.raises(ValueError, match="positive"):
        SimulatedDevice(bytes_per_second=rate)
