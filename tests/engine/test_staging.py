"""Transfers through the ring, when it is small or somebody stalls."""

import itertools
import socket
import threading
import time
from contextlib import AsyncExitStack, aclosing
from functools import partial

import anyio
import numpy as np
import pytest
from safetensors.numpy import save as save_safetensors

import asyncio_tensors as at
from asyncio_tensors._api.pool import inner_pool
from asyncio_tensors._io.base import INLINE_BYTES
from asyncio_tensors.testing import SimulatedDevice

from ..support.arrays import (
    assert_all_same,
    assert_same,
    assert_same_bytes,
    noise,
    npy,
    safetensors,
)
from ..support.endpoints import cut, source_of, written_to
from ..support.peers import (
    PATIENCE,
    Drain,
    Feed,
    GatedBackend,
    Ranged,
    on_one_loop,
    read_all,
    running,
    stalled_device,
    until,
)
from ..support.system import replaced

pytestmark = pytest.mark.anyio

A = noise((300, 250))


@pytest.fixture
def one_slot():
    with at.ProactorPool(staging_bytes=4096) as pool:
        yield pool
        assert (pool.stats().slots, pool.stats().slots_in_use) == (1, 0)


@pytest.mark.parametrize("kind", ["path", "socket"])
async def test_tensors_that_are_kept_outlive_the_ring(kind, tmp_path):
    arrays = [np.full(1 << 18, index, "i4") + np.arange(1 << 18, dtype="i4") for index in range(64)]
    async with (
        source_of(kind, [npy(*arrays)], tmp_path) as source,
        at.ProactorPool(staging_bytes=4 << 20) as pool,
        at.open_reader(source, device="cpu:0", pool=pool) as reader,
    ):
        found = await read_all(reader)
    assert_all_same(found, arrays)


@on_one_loop
@pytest.mark.parametrize("device", [None, "cpu:0"])
async def test_lanes_that_finish_early_take_over_without_losing_a_byte(device, tmp_path):
    array = noise(48 << 20)
    (tmp_path / "a").write_bytes(npy(array))

    def slow_at_the_start(preadv, fd, vector, count, offset):
        if 0 < offset < 12 << 20:
            time.sleep(0.03)
        return preadv(fd, vector, count, offset)

    async with at.ProactorPool() as pool:
        with replaced("preadv", slow_at_the_start):
            assert_same(await at.load(tmp_path / "a", device=device, pool=pool), array)
        assert pool.stats().bytes_read == array.nbytes


@on_one_loop
async def test_a_slot_is_not_reused_before_a_slow_device_has_copied_it():
    arrays = {str(seed): noise(size, seed=seed) for seed, size in enumerate([5, 400_000, 7] * 3)}
    async with at.ProactorPool(staging_bytes=128 << 10) as pool:
        found = await at.load_dict(
            safetensors(arrays), device=SimulatedDevice(bytes_per_second=20e6), pool=pool
        )
        assert_all_same(found, arrays)
        assert pool.stats().device_wait > 0


async def test_everything_at_once_through_a_ring_of_one_slot(one_slot, tmp_path):
    done = []

    async def round_trip(source_kind, target_kind, device):
        async with source_of(source_kind, cut(npy(A, A[0], A[1]), 9000), tmp_path) as source:
            async with at.open_reader(source, device=device, pool=one_slot) as reader:
                array, rows = (await reader.read())[1], await reader.read_stack(2)
        assert_same(rows, A[:2])
        save = partial(at.save, data=array[::-1], pool=one_slot)
        assert_same_bytes(await written_to(target_kind, save, 0, tmp_path), npy(A[::-1]))
        done.append(device)

    async with anyio.create_task_group() as group:
        group.start_soon(round_trip, "path", "socket", "cpu:0")
        group.start_soon(round_trip, "socket", "path", "cpu:0")
        group.start_soon(round_trip, "iterable", "Writable", "cpu:1")
        group.start_soon(round_trip, "RangeReadable", "BytesIO", None)
    assert len(done) == 4


async def test_both_ends_of_a_socket_share_one_slot(one_slot):
    array = await at.to_device(noise(600_000), "cpu:0")
    ours, theirs = socket.socketpair()
    with ours, theirs:
        async with anyio.create_task_group() as group:
            group.start_soon(partial(at.save, theirs, array, pool=one_slot))
            assert_same(await at.load(ours, device="cpu:0", pool=one_slot), array)


@pytest.mark.parametrize(
    "peer", ["Readable", "RangeReadable", "socket", "Writable", "full socket", "consumer"]
)
async def test_no_slot_is_held_while_a_peer_stalls(peer, one_slot):
    data, options = npy(noise(300_000)), {"pool": one_slot}
    load = partial(at.load, device="cpu:0", **options)
    async with AsyncExitStack() as stack:
        ours, theirs = map(stack.enter_context, socket.socketpair())

        async def stall(call, condition):
            await stack.enter_async_context(running(call))
            await until(condition)

        match peer:
            case "Readable":
                await stall(partial(load, feed := Feed(data[:30_000])), lambda: feed.starved)
            case "RangeReadable":
                await stall(partial(load, ranged := Ranged(data, 100_000)), lambda: ranged.stalled)
            case "socket":
                theirs.sendall(data[:30_000])
                await stall(partial(load, ours), lambda: one_slot.stats().bytes_read > 25_000)
            case "Writable":
                array, drain = await load(data), Drain(room=30_000)
                await stall(partial(at.save, drain, array, **options), lambda: drain.stalled)
            case "full socket":
                ours.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 8192)
                save = partial(at.save, ours, await load(data), **options)
                await stall(save, lambda: one_slot.stats().bytes_written)
            case "consumer":
                reader = at.open_reader(npy(A, A, A), device="cpu:0", **options)
                await (await stack.enter_async_context(reader)).read()
        with anyio.fail_after(PATIENCE):
            assert_same(await load(npy(A)), A)
        await until(lambda: not one_slot.stats().slots_in_use)


async def test_a_stalled_device_does_not_hold_every_slot(tmp_path):
    (path := tmp_path / "a").write_bytes(npy(array := noise(600_000)))
    results = []

    async def load(device):
        results.append(await at.load(path, device=device, pool=pool))

    async with at.ProactorPool(staging_bytes=256 << 10) as pool, anyio.create_task_group() as group:
        with stalled_device() as (device, _):
            for _ in range(3):
                group.start_soon(load, device)
            await until(lambda: 0 < pool.stats().slots - 1 <= pool.stats().slots_in_use)
            with anyio.fail_after(PATIENCE):
                await load("cpu:0")
            assert len(results) == 1
    assert_all_same(results, [array] * 4)


@on_one_loop
async def test_a_long_upload_gives_its_slot_to_one_that_waits(one_slot):
    copies, waiting, order = itertools.count(1), threading.Event(), []
    slow = at.Device(GatedBackend(lambda: (order.append(next(copies)), waiting.wait(PATIENCE))))
    quick = at.Device(GatedBackend(lambda: order.append("quick")))
    async with anyio.create_task_group() as group:
        group.start_soon(partial(at.to_device, noise(40_000), slow, pool=one_slot))
        await until(lambda: order)
        group.start_soon(partial(at.to_device, noise(9), quick, pool=one_slot))
        await until(lambda: inner_pool(one_slot).ring(None).wanted[0])
        waiting.set()
    assert order.index("quick") <= 2 < len(order) - 5


@on_one_loop
async def test_stalled_uploads_hold_none_of_the_lanes_that_read_files(tmp_path):
    (path := tmp_path / "a").write_bytes(npy(array := noise(6 << 20)))
    async with at.ProactorPool(1, staging_bytes=64 << 20) as pool:
        async with anyio.create_task_group() as group:
            with stalled_device() as (device, _):
                for _ in range(12):
                    group.start_soon(partial(at.to_device, noise(9), device, pool=pool))
                await until(lambda: pool.stats().slots_in_use == 12)
                with anyio.fail_after(PATIENCE):
                    assert_same(await at.load(path, pool=pool), array)
                    assert_same(await at.load(path, device="cpu:0", pool=pool), array)


async def test_reading_runs_ahead_of_a_device_and_the_result_waits_for_it(pool):
    feed, results = Feed(npy(array := noise(2_500_000)), step=200_000), []

    async def load():
        results.append(await at.load(feed, device=device, pool=pool))

    async with anyio.create_task_group() as group:
        with stalled_device() as (device, _):
            group.start_soon(load)
            await until(lambda: feed.given == len(npy(array)))
            await until(lambda: pool.stats().slots_in_use == 3)
            assert not results
    assert_all_same(results, [array])


@pytest.mark.parametrize("call", ["load", "load_many", "read", "save"])
async def test_a_device_that_fails_gives_its_slots_back(call, pool, tmp_path):
    def fail():
        raise OSError("fell off the bus")

    device, array = at.Device(GatedBackend(fail)), noise(6 << 20)
    (path := tmp_path / "a").write_bytes(npy(array))

    async def read():
        async with at.open_reader(path, device=device, pool=pool) as reader:
            await reader.read()

    calls = {
        "load": partial(at.load, path, device=device, pool=pool),
        "load_many": partial(at.load_many, [path] * 3, device=device, pool=pool),
        "read": read,
        "save": partial(at.save, path, device.empty(6 << 20, "u1"), pool=pool),
    }
    with pytest.raises(at.DeviceError, match="fell off the bus"):
        await calls[call]()
    assert_same(await at.load(path, device="cpu:0", pool=pool), array)


async def test_a_blocking_load_on_a_loop_whose_own_sources_are_loading(one_slot):
    data, found = npy(A), []

    async def body():
        for start in range(0, len(data), 30_000):
            yield data[start : start + 30_000]

    async def load():
        async with aclosing(body()) as source:
            found.append(await at.load(source, device="cpu:0", pool=one_slot))

    async with anyio.create_task_group() as group:
        for _ in range(3):
            group.start_soon(load)
        while len(found) < 3:
            await anyio.lowlevel.checkpoint()
            assert_same(at.sync.load(npy(A[:9]), device="cpu:0", pool=one_slot), A[:9])
    assert_all_same(found, [A] * 3)


async def test_a_small_source_whose_only_staged_tensor_follows_thousands_of_others(pool):
    arrays = {f"{number:x}": np.full(2, number % 200, "u1") for number in range(4100)}
    arrays = dict(sorted(arrays.items()))
    data = save_safetensors(arrays)
    assert len(data) <= INLINE_BYTES
    out = {"fff": np.zeros(4, "u1")[::2]}
    assert_all_same(await at.load_dict(data, out=out, pool=pool), arrays)
    assert_same(out["fff"], arrays["fff"])
