import os
from functools import partial

import anyio
import numpy as np
import pytest

import asyncio_tensors as at
from asyncio_tensors._io.remote import download
from asyncio_tensors.testing import assert_close, random_tensor

from ..support.peers import PATIENCE, on_one_loop

pytest.importorskip("httpx")
pytestmark = pytest.mark.anyio

A = np.arange(1000, dtype="f4")


@pytest.fixture(autouse=True)
def _direct_and_quick(monkeypatch):
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)
    monkeypatch.setattr(download, "FIRST_PAUSE_SECONDS", 0.001)


@on_one_loop
async def test_the_name_chooses_the_format(tensor_server):
    for name, format in [("a b/é.npz", "npz"), ("plain", "safetensors")]:
        assert_close(await at.load_dict(tensor_server.put(name, {"a": A}), format=format), {"a": A})
    with pytest.raises(at.FormatError):
        await at.load(tensor_server.put("a.npy", b"not a tensor at all"))


@on_one_loop
async def test_faults_come_in_order_and_only_to_their_name(tensor_server):
    url, other = tensor_server.put("a", A), tensor_server.put("b", A)
    tensor_server.refuse("a", times=2)
    tensor_server.refuse("a", status=404)
    tensor_server.cut("a", after=10)
    once = partial(at.load, storage_options={"retries": 0})
    assert_close(await once(other), A)
    for _ in range(2):
        with pytest.raises(OSError, match="503"):
            await once(url)
    with pytest.raises(FileNotFoundError):
        await once(url)
    with pytest.raises(ConnectionError, match="cut short"):
        await once(url)
    assert_close(await once(url), A)
    tensor_server.refuse("a", times=None)
    with pytest.raises(OSError, match="4 attempts"):
        await at.load(url, storage_options={"retries": 3})
    assert (tensor_server.requests("a"), tensor_server.requests("b")) == (9, 1)


async def test_a_stall_lasts_until_it_is_released_each_time(tensor_server, tensor_pool):
    async def load():
        results.append(await at.load(url, pool=tensor_pool))

    url, results = tensor_server.put("a", A), []
    for turn in range(2):
        tensor_server.stall("a", after=200)
        with anyio.fail_after(PATIENCE):
            async with anyio.create_task_group() as group:
                group.start_soon(load)
                await tensor_server.wait_stalled()
                assert tensor_server.requests("a") == turn + 1
                assert_close(await at.load(tensor_server.put("b", A)), A)
                assert len(results) == turn
                tensor_server.release()
    assert_close(results, [A, A])


@on_one_loop
async def test_a_swap_in_the_middle_of_a_load(tensor_server):
    old = np.zeros(1 << 20, "u1")
    url = tensor_server.put("a", old)
    tensor_server.swap("a", old + 1)
    with pytest.raises(at.SourceChangedError):
        await at.load(url)
    assert_close(await at.load(url), old + 1)


@pytest.mark.slow
async def test_200_tasks_share_a_pool_and_a_server(tensor_server, tensor_pool, tensor_rng):
    async def client(index, array):
        name, fault = f"{index}.npy", faults[index % 4]
        url = tensor_server.put(name, array)
        fault(name)
        arrived.append(index)
        if len(arrived) == 200:
            everyone.set()
        await everyone.wait()
        device = "cpu:0" if index % 3 else None
        results[index] = await at.load(url, device=device, pool=tensor_pool)
        assert tensor_server.requests(name) == (1, 2, 2, 3)[index % 4]

    faults = [
        lambda name: None,
        tensor_server.refuse,
        partial(tensor_server.cut, after=300),
        partial(tensor_server.refuse, times=2),
    ]
    specs = [at.TensorSpec("", ["f4", "i8"][index % 2], (40, 100)) for index in range(200)]
    arrays = {index: random_tensor(spec, seed=tensor_rng) for index, spec in enumerate(specs)}
    results, arrived, everyone = {}, [], anyio.Event()
    async with anyio.create_task_group() as group:
        for index, array in arrays.items():
            group.start_soon(client, index, array)
    assert_close(results, arrays, rtol=0, atol=0)
    assert tensor_pool.stats().bytes_read == sum(array.nbytes for array in arrays.values())
