"""A folder that any release wrote opens whole, and takes more rows."""

import fcntl
import shutil
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

import asyncio_tensors as at
from asyncio_tensors import ingest

from .tools import batch_of, files_of, followed, ids_in, on_asyncio

pytestmark = [pytest.mark.anyio, on_asyncio]


def copy_of(version, tmp_path):
    """Version 1 was written by commit 2b522ff, and version 2 by 3502ea4.

    From version 2 on, retention has removed a shard, a column was added, and the writer was killed.
    """
    return Path(shutil.copytree(Path(__file__).with_name(f"version_{version}"), tmp_path / "log"))


def shards(folder):
    return {name: data for name, data in files_of(folder).items() if name.endswith(".npy")}


async def test_version_1(tmp_path):
    before = shards(folder := copy_of(1, tmp_path))
    assert len(before) > 1
    assert (await at.load_dict(folder))["half"][:, 1].tolist() == [-n for n in range(20)]
    assert len(await at.Dataset.scan(folder)) == 20
    assert await followed(folder, 7, start=13) == list(range(13, 20))
    assert await ingest.backup(folder, tmp_path / "copy") == 20
    async with ingest.ShardWriter(folder, backup=tmp_path / "copy") as sink:
        batch = {"id": np.array([20]), "half": np.ones((1, 2), ml_dtypes.bfloat16)}
        assert await sink.append(batch, producer="a", sequence=0) == 20
    for log in folder, tmp_path / "copy":
        assert before.items() <= shards(log).items()
        assert await followed(log, 21) == (await at.load_dict(log))["id"].tolist() == [*range(21)]


@pytest.mark.parametrize("by_way_of_a_backup", [False, True])
@pytest.mark.parametrize("version", [2, 3])
async def test_later_versions(tmp_path, version, by_way_of_a_backup):
    before = shards(folder := copy_of(version, tmp_path))
    if by_way_of_a_backup:
        assert await ingest.backup(folder, tmp_path / "copy") == 7
        folder = tmp_path / "copy"
    assert await ids_in(folder) == await followed(folder, 5, start=2) == [2, 3, 4, 5, 6]
    assert (await at.load(folder, "label")).tolist() == [*["none"] * 3, "名5", "名6"]
    assert len(await at.Dataset.scan(folder)) == 5
    for n in 7, 8:
        async with ingest.ShardWriter(folder) as sink:
            assert [await sink.last_sequence(name) for name in ("early", "p")] == [3, n - 1]
            with pytest.raises(ingest.ConflictError):
                await sink.append(batch_of(9), producer="p", sequence=6)
            assert await sink.append(batch_of(n), producer="p", sequence=n) == n
    assert await ids_in(folder) == await followed(folder, 7, start=2) == list(range(2, 9))
    assert version == 3 or before.items() <= shards(folder).items()


async def test_version_2_with_no_shard_left_keeps_its_producers(tmp_path):
    (tmp_path / ".shards.json").write_text(
        '{"format": "asyncio_tensors.shards", "version": 2, "columns": [{"name": "id", "dtype": '
        '"<i8", "shape": []}], "first_shard": 4, "first_offset": 9, "producers": {"p": 8}, '
        '"inherited": []}\n'
    )
    (tmp_path / ".00000004.commits.jsonl").touch()  # its first commit never came
    copy, restored = tmp_path / "copy", tmp_path / "restored"
    await ingest.backup(tmp_path, copy)
    await ingest.backup(copy, restored)
    for folder in tmp_path, tmp_path, restored:
        async with ingest.ShardWriter(folder) as sink:
            assert (sink.offset, await sink.last_sequence("p")) == (9, 8)
    async with ingest.ShardWriter(tmp_path, backup=copy) as sink:
        await sink({"id": np.array([9])})
    assert (await at.load(copy)).tolist() == [9]


async def test_backups_go_on_when_an_upgraded_log_gets_its_first_producer(tmp_path):
    folder, copy = copy_of(1, tmp_path), tmp_path / "copy"
    batch = {"id": np.array([20]), "half": np.ones((1, 2), ml_dtypes.bfloat16)}
    async with ingest.ShardWriter(folder, backup=copy):
        pass
    async with ingest.ShardWriter(folder, backup=copy) as sink:
        await sink.append(batch, producer="a", sequence=0)
    assert (await at.load(copy, "id")).tolist() == [*range(21)]


async def test_a_writer_of_version_2_is_not_joined(tmp_path):
    before = files_of(folder := copy_of(2, tmp_path))
    with open(folder / ".lock", "ab") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        with pytest.raises(BlockingIOError, match="earlier release"):
            await ingest.ShardWriter(folder).__aenter__()
    assert files_of(folder) == before
