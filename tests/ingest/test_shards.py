import errno
import json
import threading

import anyio
import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import asyncio_tensors as at
from asyncio_tensors import ingest

from ..support.cancelling import every_way
from ..support.system import replaced
from .tools import files_of, stored, until

pytestmark = pytest.mark.anyio
FIRST = "00000000.rows.npy"


def rows(*ids):
    ids = np.array(ids, np.int64)
    return {"x": np.repeat(ids.astype("f4")[:, None], 3, 1), "id": ids}


async def scanned(data):
    async with data.batches(len(data)) as batches:
        return await batches.get(0)


async def test_numpy_sees_each_row_once_it_is_acknowledged(tmp_path):
    folder = tmp_path / "new" / "folder"
    async with ingest.ShardWriter(folder, max_shard_bytes=1000) as sink:
        for first in range(0, 120, 3):
            await sink(rows(first, first + 1, first + 2))
            assert stored(folder)["id"].tolist() == list(range(first + 3))
    assert_array_equal(stored(folder)["x"], rows(*range(120))["x"], strict=True)
    sizes = [path.stat().st_size for path in sorted(folder.glob("*.npy"))]
    assert len(sizes) == 3
    assert all(900 < size <= 1000 for size in sizes[:-1])
    assert sink.stats() == ingest.Stats(tensors=80, bytes=120 * 20)
    assert len(await at.load(folder / FIRST)) == len(np.load(folder / FIRST))


async def test_the_folder_is_a_source_like_any_other(tmp_path):
    async with ingest.ShardWriter(tmp_path, max_shard_bytes=1000) as sink:
        for first in range(0, 120, 3):
            await sink(rows(first, first + 1, first + 2))
    expected, found = rows(*range(120)), await at.load_dict(tmp_path)
    assert found.keys() == expected.keys()
    for name, column in expected.items():
        assert_array_equal(found[name], column, strict=True)
    async with at.open_archive(tmp_path) as archive:
        assert (await archive.read("id", region=np.s_[30:90:7])).tolist() == [*range(30, 90, 7)]


async def test_a_dataset_reads_the_folder_while_it_is_written(tmp_path):
    async def write():
        for each in range(1, 150):
            await sink(rows(each))

    async with ingest.ShardWriter(tmp_path, max_shard_bytes=1000) as sink:
        await sink(rows(0))
        early = await at.Dataset.scan(tmp_path)
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(write)
            while (acknowledged := sink.stats().bytes // 20) < 150:
                batch = await scanned(await at.Dataset.scan(tmp_path))
                assert len(batch["id"]) >= acknowledged
                for name, expected in rows(*range(len(batch["id"]))).items():
                    assert_array_equal(batch[name], expected, strict=True)
        assert (await scanned(early))["id"].tolist() == [0]


async def test_a_dataset_reads_bfloat16_and_ignores_what_was_not_committed(tmp_path):
    batch = {"é": np.arange(6).astype(ml_dtypes.bfloat16).reshape(2, 3), "b": np.ones(2, "?")}
    async with ingest.ShardWriter(tmp_path) as sink:
        await sink(batch)
    with (tmp_path / FIRST).open("ab") as file:
        file.write(b"half a row")
    found = await scanned(await at.Dataset.scan(tmp_path))
    for name, expected in batch.items():
        assert_array_equal(found[name], expected, strict=True)


async def test_any_layout_and_plain_dtype_is_stored(tmp_path):
    batch = {
        "strided": np.arange(24.0).reshape(2, 3, 4).transpose(0, 2, 1)[:, ::-2],
        "big": np.array([1, 2], ">u4"),
        "名": np.array(["a", "bc"]),
        "when": np.array([1, 2], "M8[s]"),
        "none": np.zeros((2, 0)),
        "device": await at.to_device(np.ones((2, 2), "c8"), "cpu:0"),
    }
    for _ in range(2):
        async with ingest.ShardWriter(tmp_path) as sink:
            await sink(batch)
    for name, expected in batch.items():
        assert_array_equal(np.load(tmp_path / "00000001.rows.npy")[name], expected, strict=True)


async def test_batches_that_wait_share_one_commit(tmp_path, replace_call):
    counts, go = [], threading.Event()

    def held(real, fd):
        counts.append(len(np.load(tmp_path / FIRST)))
        go.wait(30)
        return real(fd)

    async with ingest.ShardWriter(tmp_path) as sink, anyio.create_task_group() as tasks:
        await sink(rows(0))
        replace_call("fdatasync", held)
        tasks.start_soon(sink, rows(1))
        await until(lambda: counts)
        for each in range(2, 50):
            tasks.start_soon(sink, rows(each))
        await until(lambda: sink.stats().queue_depth == 49)
        go.set()
        await until(lambda: not sink.stats().queue_depth)
    assert counts[:-2] == [1, 2, 2, 50]  # the rows, then the count; and at the end, the journal
    assert sorted(stored(tmp_path)["id"]) == list(range(50))


async def test_opening_repairs_what_a_crash_left(tmp_path, caplog):
    async with ingest.ShardWriter(tmp_path) as sink:
        await sink(rows(1, 2))
    whole = (tmp_path / FIRST).read_bytes()
    (tmp_path / FIRST).write_bytes(whole + bytes(33))
    (tmp_path / ".unfinished").write_bytes(whole[:50])
    async with ingest.ShardWriter(tmp_path) as sink:
        assert not (tmp_path / ".unfinished").exists()
        await sink(rows(3))
    assert (tmp_path / FIRST).read_bytes() == whole
    assert stored(tmp_path)["id"].tolist() == [1, 2, 3]
    assert "removing 33 bytes" in caplog.text


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        (FIRST, lambda old: old[:-1], "is cut short"),
        (FIRST, lambda old: b"rubbish" * 9, "not a shard"),
        (
            ".shards.json",
            lambda old: json.dumps({**json.loads(old), "version": 4}).encode(),
            "version 4",
        ),
        (".shards.json", lambda old: b"[", "not the marker"),
    ],
)
async def test_a_damaged_or_newer_folder_is_refused_untouched(tmp_path, name, change, message):
    async with ingest.ShardWriter(tmp_path) as sink:
        await sink(rows(1, 2))
    (tmp_path / name).write_bytes(changed := change((tmp_path / name).read_bytes()))
    for _ in range(2):  # a refusal does not keep the lock
        with pytest.raises(at.FormatError, match=message):
            await ingest.ShardWriter(tmp_path).__aenter__()
    assert (tmp_path / name).read_bytes() == changed


async def test_other_columns_are_refused_also_after_reopening(tmp_path):
    async with ingest.ShardWriter(tmp_path) as sink:
        for bad in ({}, {"": np.ones(1)}, {"a": np.array([None])}, {"a": np.array(1)}):
            with pytest.raises(ValueError, match=r"tensor|column"):
                await sink(bad)
        await sink(rows())
        assert not list(tmp_path.glob("*.npy"))
        await sink(rows(1))
    async with ingest.ShardWriter(tmp_path) as sink:
        for bad in (
            {"x": rows(1)["x"]},
            {**rows(1), "id": np.ones(1)},
            {**rows(1), "id": np.arange(2)},
        ):
            with pytest.raises(ValueError, match="tensor"):
                await sink(bad)
    assert len(stored(tmp_path)) == 1


@pytest.mark.parametrize("existing", [0, 1])
@pytest.mark.parametrize("failing", ["pwritev", "fdatasync"])
async def test_a_full_disk_stores_nothing_and_is_survived(tmp_path, failing, existing):
    def full(real, *arguments):
        real(*arguments)
        return -errno.ENOSPC

    async with ingest.ShardWriter(tmp_path) as sink:
        await sink(rows(*range(existing)))
        before = files_of(tmp_path)
        with replaced(failing, full), pytest.raises(OSError, match="No space"):
            await sink(rows(7, 8))
        assert await sink.last_sequence("p") is None
        assert files_of(tmp_path) == before
        await sink(rows(9))
    assert stored(tmp_path)["id"].tolist() == [*range(existing), 9]


@every_way
async def test_a_cancelled_batch_is_whole_or_absent(canceller, tmp_path):
    async def call():
        async with ingest.ShardWriter(tmp_path) as sink:
            await sink(batch)

    for step in canceller.steps():
        batch = rows(step + 1, step + 1)
        await canceller.cancels(step, call)
        batch["id"][...] = 0
    found = stored(tmp_path)
    assert_array_equal(found["id"], found["x"][:, 0])
    assert_array_equal(found["id"][::2], found["id"][1::2])
