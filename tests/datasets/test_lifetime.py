"""Leaving early, cancellation, changed files, other processes, and many files or rows."""

import asyncio
import os
import shutil

import anyio
import numpy as np
import pytest

import asyncio_tensors as at

from ..support.cancelling import every_way
from ..support.children import run_child
from .support import epoch, held, numbers, table, write, write_shards

WAYS = [
    (".safetensors", {}),
    (".safetensors", {"shuffle": True}),
    (".safetensors", {"shuffle": True, "mmap": False, "device": "cpu:0"}),
    (".deflated.npz", {}),
    (".gzip.h5", {"shuffle": True}),
]


@pytest.mark.anyio
@pytest.mark.parametrize("anyio_backend", ["asyncio", "uvloop", "trio"], indirect=True)
@pytest.mark.parametrize(("suffix", "options"), WAYS)
async def test_leaving_an_epoch_early_leaks_nothing(tmp_path, pool, suffix, options):
    data = await at.Dataset.scan(write_shards(tmp_path, [200] * 3, suffix), pool=pool)
    assert held(tmp_path) == []
    for count in (0, 1, 9):
        async with data.batches(4, pool=pool, **options) as batches:
            assert len(numbers([await anext(batches) for _ in range(count)])) == 4 * count
        assert held(tmp_path) == []
        assert (pool.stats().in_flight, pool.stats().slots_in_use) == (0, 0)
        with pytest.raises(ValueError, match="closed"):
            await anext(batches)


@pytest.mark.anyio
@every_way
async def test_a_cancelled_step_loses_no_batch(tmp_path, canceller):
    data = await at.Dataset.scan(write_shards(tmp_path, [10, 10]))
    for step in canceller.steps():
        got = []
        async with data.batches(5, shuffle=True) as batches:

            async def take(got=got, batches=batches):
                async for batch in batches:
                    got.append(batch)

            await canceller.cancels(step, take)
            await take()
        assert sorted(numbers(got)) == list(range(20))


@pytest.mark.anyio
@every_way
@pytest.mark.parametrize("suffix", [".safetensors", ".deflated.npz"])
async def test_cancelling_at_any_step_leaves_out_alone(tmp_path, pool, canceller, suffix):
    path = write(tmp_path / f"a{suffix}", table(10))
    outs = []

    async def everything():
        data = await at.Dataset.scan(path, pool=pool)
        async with data.batches(5, shuffle=True, pool=pool) as batches:
            try:
                await batches.get(1, out={"x": outs[-1]})
            finally:
                outs[-1].fill(-1)

    for step in canceller.steps():
        outs.append(np.full((5, 5, 3), -1, np.int32))
        await canceller.cancels(step, everything)
        assert held(tmp_path) == []
    assert (np.array(outs) == -1).all()


@pytest.mark.anyio
async def test_several_tasks_share_an_epoch(tmp_path):
    data = await at.Dataset.scan(write_shards(tmp_path, [100, 100], ".deflated.npz"))
    got, fetched = [], {}

    async def take(k):
        fetched[k] = await batches.get(k)
        got.extend([batch async for batch in batches])

    async with data.batches(3, cache_bytes=2000) as batches, anyio.create_task_group() as group:
        for k in (50, 2, 30, 9):
            group.start_soon(take, k)
    assert sorted(numbers(got)) == list(range(200))
    assert all(numbers([fetched[k]]) == [3 * k, 3 * k + 1, 3 * k + 2] for k in fetched)


def rewrite(path):
    status = path.stat()
    with open(path, "r+b") as file:
        file.seek(status.st_size // 2)
        file.write(b"changed")
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns + 10**9))


def replace_with_a_lookalike(path):
    other = path.with_name("other")
    other.write_bytes(path.read_bytes()[:-4] + b"1234")
    shutil.copystat(path, other)
    other.replace(path)


CHANGES = [rewrite, replace_with_a_lookalike, os.remove, lambda path: os.truncate(path, 10)]


@pytest.mark.anyio
@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize(("suffix", "options"), WAYS)
async def test_a_shard_that_changed_since_the_scan(tmp_path, suffix, options, change):
    paths = write_shards(tmp_path, [20] * 3, suffix)
    data = await at.Dataset.scan(tmp_path)
    change(paths[1])
    with pytest.raises(at.SourceChangedError, match=r"part-1\..*since the dataset was scanned"):
        await epoch(data, 8, **options)
    assert held(tmp_path) == []
    assert sorted(numbers(await epoch(data.shard(2, 3), 8, **options))) == list(range(40, 60))


@pytest.mark.anyio
@pytest.mark.parametrize("change", CHANGES)
async def test_a_mapped_file_that_changes_during_an_epoch(tmp_path, change):
    path = write(tmp_path / "a.safetensors", table(2000))
    async with (await at.Dataset.scan(path)).batches(8, shuffle=True, read_ahead=0) as batches:
        await anext(batches)
        assert any("r--s" in line for line in held(tmp_path))
        change(path)
        for _ in range(2):  # the batch is not skipped
            with pytest.raises(at.SourceChangedError, match=r"a\.safetensors"):
                await anext(batches)


@pytest.mark.anyio
async def test_an_exact_copy_will_do_as_on_another_machine(tmp_path):
    path = write(tmp_path / "a.npz", table(9))
    data = await at.Dataset.scan(path)
    os.replace(shutil.copy2(path, tmp_path / "copy"), path)
    assert numbers(await epoch(data, 4)) == list(range(9))


def test_the_blocking_form(tmp_path):
    data = asyncio.run(at.Dataset.scan(write_shards(tmp_path, [10, 10])))
    order = numbers(asyncio.run(epoch(data, 6, shuffle=True)))
    assert numbers(list(data.iter_batches(6, shuffle=True, epoch=0))) == order
    with data.iter_batches(6, shuffle=True, epoch=0) as batches:
        assert len(batches) == 4
        assert numbers([batches.get(1), next(batches)]) == order[6:12] + order[:6]
        assert numbers(list(batches)) == order[6:]
    for _ in data.iter_batches(2, shuffle=True):
        assert held(tmp_path)
        break
    assert held(tmp_path) == []


def rows_of(data):
    return numbers(list(data.iter_batches(7, shuffle=True)))


@pytest.mark.slow
def test_forked_and_spawned_workers(tmp_path):
    write_shards(tmp_path, [20, 31])
    code = f"""
        import multiprocessing
        from {__name__} import rows_of
        data = asyncio.run(at.Dataset.scan(sys.argv[1]))
        with data.iter_batches(2, shuffle=True) as batches:
            next(batches)
            for method in ("fork", "spawn"):
                with multiprocessing.get_context(method).Pool(2) as workers:
                    parts = workers.map(rows_of, [data.shard(rank, 3) for rank in range(3)])
                print(sorted(sum(parts, [])) == list(range(51)))
            print(len(list(batches)))
    """
    assert run_child(code, tmp_path).split() == ["True", "True", "25"]


@pytest.mark.slow
def test_5000_shards_under_a_limit_of_256_descriptors(tmp_path):
    for index in range(5000):
        np.save(tmp_path / f"{index}.npy", np.arange(2 * index, 2 * index + 2))
    code = """
        import resource
        resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
        data = asyncio.run(at.Dataset.scan(sys.argv[1]))
        for shuffle in (False, True):
            rows = np.concatenate([b["arr_0"] for b in data.iter_batches(500, shuffle=shuffle)])
            print((rows == np.arange(10_000)).all(), (np.sort(rows) == np.arange(10_000)).all())
    """
    assert run_child(code, tmp_path).split() == ["True", "True", "False", "True"]


def test_many_compressed_shards_under_that_limit(tmp_path):
    write_shards(tmp_path, [1] * 300, ".deflated.npz")
    code = """
        import resource
        resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
        data = asyncio.run(at.Dataset.scan(sys.argv[1]))
        print(sum(batch["y"].sum() for batch in data.iter_batches(64, shuffle=True)))
    """
    assert int(run_child(code, tmp_path)) == sum(range(300))


def test_ten_times_the_rows_take_hardly_more_memory(tmp_path):
    for rows in (300_000, 3_000_000):
        np.save(tmp_path / f"{rows}.npy", np.arange(rows))
    code = """
        import tracemalloc
        for rows in (300_000, 3_000_000):
            tracemalloc.start()
            data = asyncio.run(at.Dataset.scan(f"{sys.argv[1]}/{rows}.npy"))
            total = sum(int(b["arr_0"].sum()) for b in data.iter_batches(4096, shuffle=True))
            assert total == rows * (rows - 1) // 2
            print(tracemalloc.get_traced_memory()[1])
            tracemalloc.stop()
    """
    small, large = map(int, run_child(code, tmp_path).split())
    assert large - small < 2_700_000  # less than a byte for each further row
