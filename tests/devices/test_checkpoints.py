"""Checkpoints of arrays that are on a device."""

import sys

import anyio
import anyio.lowlevel
import numpy as np
import pytest

import asyncio_tensors as at
from asyncio_tensors._checkpoints.state import Encoder
from asyncio_tensors._devices.host import backend_of

from ..checkpoints.states import a_child_sees
from ..support.peers import running
from .rigs import same, values

pytestmark = pytest.mark.anyio


@pytest.mark.parametrize("snapshot_bytes", [None, 500_000])
async def test_arrays_of_any_layout_are_saved_and_restored(rig, pool, tmp_path, snapshot_bytes):
    host = {"a": values((300, 200)), "b": values((400, 300), seed=1), "c": values(3, "c16")}
    state = {name: rig.put(array) for name, array in host.items()}
    state["turned"], host["turned"] = rig.strided(state["a"], (200, 300), (4, 800)), host["a"].T
    state["host"] = host["host"] = values(7)
    async with at.Checkpoints(tmp_path, snapshot_bytes=snapshot_bytes, pool=pool) as checkpoints:
        await checkpoints.save(1, state)
        rig.set(state["b"], np.zeros_like(host["b"]))
        found = await checkpoints.load(out={"b": state["b"]}, device=rig.name)
    assert found["b"] is state["b"]
    assert all(rig.owns(found[name]) and rig.holds(found[name], host[name]) for name in host)


async def test_a_snapshot_is_pinned_and_follows_the_current_stream(cuda, pool, tmp_path):
    array, stream = cuda.put(np.zeros(200_000, np.uint8)), cuda.stream()
    async with at.Checkpoints(tmp_path, pool=pool) as checkpoints:
        with stream:
            cuda.fill_slowly(array, 7, stream)
            await checkpoints.save(1, [array, np.ones(2)])
        assert backend_of(checkpoints._snapshot._block).pinned
        found, on_host = await checkpoints.load()
    assert cuda.owns(found)
    assert cuda.holds(found, np.full(200_000, 7, np.uint8))
    assert same(on_host, np.ones(2))


async def test_other_tasks_run_and_may_change_the_stream_amid_plain_values(cuda):
    arrays, stream = [cuda.put(np.zeros(9, np.uint8)) for _ in range(2)], cuda.stream()
    encoder, seen = Encoder(), []

    async def change_stream():
        while not encoder.arrays:
            await anyio.lowlevel.checkpoint()
        with stream:
            seen.append(len(encoder.arrays))
            await anyio.sleep_forever()

    async with running(change_stream):
        await encoder.encode([arrays[0], [0.5] * 100_000, arrays[1]])
    first, second = encoder.arrays.values()
    assert (seen, second.producer) == ([1], first.producer)


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux can keep memory from a child")
def test_a_forked_child_does_not_inherit_the_snapshot(rig, pool, tmp_path):
    with at.sync.Checkpoints(tmp_path, pool=pool) as checkpoints:
        checkpoints.save(1, rig.put(np.ones(3 << 20, np.uint8)))
        checkpoints.wait()
        block = checkpoints._handle._snapshot._block
        assert block.all()
        assert not a_child_sees(block)
