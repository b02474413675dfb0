import hashlib
import inspect
import io
import math
import os
import resource
import zipfile
from collections import Counter

import numpy as np
import pytest

import asyncio_tensors as at
from asyncio_tensors._dataset.order import shuffle_keys
from asyncio_tensors._engine.codecs import InflateSource
from asyncio_tensors._native import Gather, RowFiles, RowOrder
from asyncio_tensors._runtime.tasks import all_done, wait_detached

from ..support.arrays import owner_bytes
from .support import epoch, held, numbers, table, values_of, write, write_shards

pytestmark = pytest.mark.anyio


@pytest.fixture
async def data(tmp_path):
    return await at.Dataset.scan(write_shards(tmp_path, [30, 3, 70]))


def documented_order(count, seed, epoch):
    """The shuffle as the manual gives it, without NumPy."""
    side = math.isqrt(count - 1) + 1
    key = f"asyncio_tensors shuffle {count} {seed} {epoch}".encode()
    noise = hashlib.shake_256(key).digest(64 * side)
    words = [int.from_bytes(noise[at : at + 8], "little") for at in range(0, len(noise), 8)]

    def row(cell):
        left, right = divmod(cell, side)
        for turn in range(8):
            left, right = right, (left + words[turn * side + right]) % side
        cell = left * side + right
        return cell if cell < count else row(cell)

    return [row(position) for position in range(count)]


async def test_the_order_is_the_documented_one_whatever_the_batch_size(data):
    orders = set()
    for seed, number, size in [(0, 0, 10), (0, 1, 1), (1, 0, 200), (2**70, 3, 33)]:
        order = numbers(await epoch(data, size, shuffle=True, seed=seed, epoch=number))
        assert order == documented_order(103, seed, number)
        orders.add(tuple(order))
    assert len(orders) == 4


def shuffled(count, seed, start, length):
    rows = np.empty(length, np.int64)
    order = RowOrder(length, length, [start], (count, shuffle_keys(count, seed, 0)))
    return Gather(RowFiles([], None), order, [], lambda: rows, mmap=False, chosen=rows).run()


def test_every_count_is_permuted_as_documented():
    for count in [*range(1, 70), 70_001]:
        parts = [shuffled(count, 1, at, min(999, count - at)) for at in range(0, count, 999)]
        assert np.array_equal(np.concatenate(parts), shuffled(count, 1, 0, count))
        assert np.concatenate(parts).tolist() == documented_order(count, 1, 0)
        assert np.array_equal(np.sort(np.concatenate(parts)), np.arange(count))


def test_orders_are_evenly_spread():
    pairs = Counter(tuple(shuffled(7, seed, 0, 2).tolist()) for seed in range(2100))
    assert len(pairs) == 42
    assert sum((seen - 50) ** 2 / 50 for seen in pairs.values()) < 80  # chi-squared, 41 degrees
    rows = shuffled(10**6, 0, 0, 10**5)
    for other in (np.arange(len(rows)), np.roll(rows, 1), np.roll(rows, 1000)):
        assert abs(np.corrcoef(rows, other)[0, 1]) < 0.02


@pytest.mark.parametrize("shuffle", [False, True])
async def test_start_batch_and_get_agree_with_a_whole_epoch(data, pool, shuffle):
    options = {"shuffle": shuffle, "seed": 5, "epoch": 2, "pool": pool}
    whole = numbers(await epoch(data, 10, **options))
    for start in (1, 7, 10, 11):
        before = pool.stats().bytes_read
        assert numbers(await epoch(data, 10, start_batch=start, **options)) == whole[10 * start :]
        assert pool.stats().bytes_read - before == 68 * len(whole[10 * start :])
    async with data.batches(10, start_batch=4, **options) as batches:
        assert len(batches) == 11
        assert numbers([await batches.get(2), await batches.get(-1)]) == whole[20:30] + whole[100:]
        assert numbers([await anext(batches)]) == whole[40:50]
        with pytest.raises(IndexError, match="no batch 11 among 11"):
            await batches.get(11)


@pytest.mark.parametrize("world_size", [1, 2, 7, 103, 110])
async def test_ranks_share_out_the_rows(data, world_size):
    for equal, count in [(False, 103), (True, 103 - 103 % world_size)]:
        parts = [data.shard(rank, world_size, equal=equal) for rank in range(world_size)]
        rows = [numbers(await epoch(part, 50)) for part in parts]
        assert [row for each in rows for row in each] == list(range(count))
        assert np.ptp([len(part) for part in parts]) <= (0 if equal else 1)


async def test_out_may_be_strided_and_partial(data):
    base = np.full((10, 10, 3), -1, np.int32)
    async with data.batches(10, shuffle=True) as batches:
        batch = await batches.get(3, out={"x": base[:, ::2]})
        assert numbers([batch]) == documented_order(103, 0, 0)[30:40]
        assert np.array_equal(base[:, ::2], batch["x"])
        assert (base[:, 1::2] == -1).all()
        y, frozen = np.full(10, -1), np.zeros((10, 5, 3), np.int32)
        frozen.flags.writeable = False
        for bad, kind in [
            ({"x": np.zeros((10, 5, 3), np.int64)}, ValueError),
            ({"x": np.zeros((9, 5, 3), np.int32)}, ValueError),
            ({"x": frozen}, ValueError),
            ({"z": y}, KeyError),
        ]:
            with pytest.raises(kind, match=repr(next(iter(bad)))):
                await batches.get(0, out={"y": y, **bad})
        assert (y == -1).all()


async def test_batches_on_a_device_pass_through_the_ring(rig, tmp_path):
    data = await at.Dataset.scan(write_shards(tmp_path, [25, 20], shape=(3000,)))
    order = documented_order(45, 0, 0)
    with at.ProactorPool(staging_bytes=64 << 10) as pool:
        async with data.batches(10, shuffle=True, device=rig.name, pool=pool) as batches:
            got = [batch async for batch in batches]
            assert all(rig.owns(array) for batch in got for array in batch.values())
            assert numbers([{k: rig.get(v) for k, v in batch.items()} for batch in got]) == order
            assert pool.stats().slots > 0
            await batches.get(2, out=got[0])
            assert numbers([{k: rig.get(v) for k, v in got[0].items()}]) == order[20:30]
        assert pool.stats().slots_in_use == 0


async def test_memory_is_reused_only_when_no_view_of_it_is_left(tmp_path):
    data = await at.Dataset.scan(write(tmp_path / "a.npz", table(800, shape=(4096,))))
    kept, addresses = [], set()
    async with data.batches(4, shuffle=True, read_ahead=1 << 18) as batches:
        async for batch in batches:
            x = batch["x"]
            assert (x.flags.writeable, x.flags.aligned, x.flags.c_contiguous) == (True,) * 3
            addresses.add(x.ctypes.data)
            if batch["y"][0] % 5 == 0:
                kept.append((batch["y"][1:], memoryview(x[1:][:, :7])))
    assert len(kept) < len(addresses) < len(kept) + 20
    for y, view in kept:
        assert np.array_equal(view, values_of(y, (4096,))[:, :7])


@pytest.mark.parametrize("device", [None, "cpu:0"])
@pytest.mark.parametrize("read_ahead", [0, 1, 4000, 20_000])
async def test_reading_runs_ahead_but_only_so_far(tmp_path, pool, read_ahead, device):
    data = await at.Dataset.scan(write(tmp_path / "a.npz", table(2000)))
    async with data.batches(10, read_ahead=read_ahead, device=device, pool=pool) as batches:
        for taken in range(1, 100):
            await anext(batches)
            for read in batches._reads.running:
                await wait_detached(read)
            ahead = pool.stats().bytes_read - 680 * taken
            assert 680 <= ahead <= max(read_ahead, 680) if read_ahead else ahead == 0


async def test_a_kept_batch_holds_little_other_memory(tmp_path):
    data = await at.Dataset.scan(write(tmp_path / "a.npz", table(1001, shape=(4096,))))
    for size in (10, 50, 500):
        for batch in await epoch(data, size):
            assert owner_bytes(batch["x"]) <= batch["x"].nbytes + (2 << 20)


async def test_progress_counts_what_was_handed_out(data):
    seen = []
    await epoch(data, 50, start_batch=1, progress=lambda *now: seen.append(now))
    assert seen == [(50 * 68, 53 * 68), (53 * 68, 53 * 68)]


@pytest.mark.parametrize("suffix", [".deflated.npz", ".fortran.npz"])
async def test_shuffling_what_outgrows_the_cache_says_why_not(tmp_path, suffix):
    data = await at.Dataset.scan(write(tmp_path / f"a{suffix}", table(100)))
    with pytest.raises(at.LimitError, match=r"'x' is .* pass cache_bytes=\d+") as caught:
        await epoch(data, 10, shuffle=True, cache_bytes=5999)
    enough = int(str(caught.value).rpartition("=")[2].partition(",")[0])
    assert len(set(numbers(await epoch(data, 10, shuffle=True, cache_bytes=enough)))) == 100


async def test_small_chunks_are_shuffled_whatever_the_cache(tmp_path):
    data = await at.Dataset.scan(write(tmp_path / "a.gzip.h5", table(60)))
    assert numbers(await epoch(data, 9, shuffle=True, cache_bytes=0)) == documented_order(60, 0, 0)


async def test_a_deflated_tensor_is_inflated_once_in_order_and_checked(tmp_path, monkeypatch):
    path = write(tmp_path / "a.deflated.npz", table(400, shape=(100,)))
    streams, init = [], InflateSource.__init__
    monkeypatch.setattr(InflateSource, "__init__", lambda *args: streams.append(init(*args)))
    data = await at.Dataset.scan(path)
    assert numbers(await epoch(data, 7, cache_bytes=20_000)) == list(range(400))
    assert len(streams) == 2
    crc = zipfile.ZipFile(io.BytesIO(path.read_bytes())).getinfo("x.npy").CRC
    path.write_bytes(path.read_bytes().replace(crc.to_bytes(4, "little"), b"1234"))
    with pytest.raises(at.ChecksumError):
        await epoch(await at.Dataset.scan(path), 7, cache_bytes=20_000)


def evict(paths):
    for path in paths:
        with open(path, "rb") as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def takes_the_disk(paths):
    before = resource.getrusage(resource.RUSAGE_THREAD).ru_inblock
    for path in paths:
        path.read_bytes()
    return resource.getrusage(resource.RUSAGE_THREAD).ru_inblock > before


async def test_only_cold_files_are_swept_and_all_of_them(tmp_path):
    paths = write_shards(tmp_path, [1500, 1500], shape=(1500,))
    data = await at.Dataset.scan(paths)
    evict(paths)
    if not takes_the_disk(paths):
        pytest.skip("this file system has no disk")
    for warm in (True, False):
        async with data.batches(1, shuffle=True, read_ahead=0) as batches:
            await anext(batches)
            jobs = batches._gatherer._sweep.jobs
            await wait_detached(all_done(jobs))
        assert bool(jobs) != warm
        assert not takes_the_disk(paths)
        evict(paths)


def test_the_blocking_form_has_the_same_arguments():
    data = at.Dataset
    parameters = [inspect.signature(call).parameters for call in (data.batches, data.iter_batches)]
    assert parameters[0] == parameters[1]


async def test_cold_files_give_the_same_rows(tmp_path):
    paths = write_shards(tmp_path, [300, 300], shape=(1500,))
    data = await at.Dataset.scan(paths)
    for mmap in (True, False):
        evict(paths)
        options = {"shuffle": True, "epoch": 0, "mmap": mmap}
        assert numbers(await epoch(data, 8, **options)) == documented_order(600, 0, 0)
        assert held(tmp_path) == []


async def test_bad_arguments(data):
    for call, kind, message in [
        (lambda: data.batches(0), ValueError, "size must be at least 1"),
        (lambda: data.batches(1.5), TypeError, "size must be an integer"),
        (lambda: data.batches(1, seed=None), TypeError, "seed must be an integer"),
        (lambda: data.batches(50, start_batch=4), ValueError, "the epoch has 3 batches"),
        (lambda: data.shard(2, 2), ValueError, "below the world_size"),
        (lambda: data.split(20), ValueError, "from 0 to 1"),
        (lambda: data.split(float("nan")), ValueError, "from 0 to 1"),
    ]:
        with pytest.raises(kind, match=message):
            call()
    with pytest.raises(RuntimeError, match="async with"):
        await anext(data.batches(1))
