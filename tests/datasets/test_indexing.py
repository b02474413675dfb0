"""`data[i]` and `data.__getitems__(ids)`."""

import asyncio
import pickle
import shutil
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest

import asyncio_tensors as at
from asyncio_tensors._dataset import checksums, decoded, indexing

from ..support.arrays import owner_bytes
from ..support.cancelling import every_way
from . import test_logs as logs
from .support import WRITERS, held, table, values_of, write, write_shards
from .test_checksums import flip, safetensors_file

pytestmark = pytest.mark.filterwarnings("ignore:shuffling remote data")


def checked(rows):
    for row in rows:
        assert type(row["y"]) is np.int64
        [expected] = values_of(row["y"], row["x"].shape)
        np.testing.assert_array_equal(row["x"], expected, strict=True)
    return [row["y"] for row in rows]


@pytest.mark.parametrize("suffix", WRITERS)
def test_rows_of_every_kind_of_file_here_and_remote(tmp_path, server, suffix):
    first, second = write_shards(tmp_path, [10, 25], suffix)
    data = at.sync.scan([first, server.put(second.name, second)])
    assert checked([data[3], data[np.uint8(30)], data[-1]]) == [3, 30, 34]
    assert checked(data.__getitems__([34, 0, 12, 0, -2])) == [34, 0, 12, 0, 33]
    assert not held(tmp_path)
    assert server.wait_idle(10)


def test_rows_of_derived_datasets(tmp_path):
    data = at.sync.scan(write_shards(tmp_path, [4, 6]))
    assert checked(list(data)) == [*range(10)]
    assert checked(list(pickle.loads(pickle.dumps(data)).split(0.3)[1])) == [7, 8, 9]
    assert checked(list(data.select([8, 2]))) == [8, 2]
    assert data.windows(3)[1]["y"].tolist() == [4, 5, 6]
    assert data.__getitems__([]) == []
    assert not held(tmp_path)


def test_bad_indices(tmp_path):
    data = at.sync.scan(write_shards(tmp_path, [4]))
    for index in (4, -5, 2**70):
        with pytest.raises(IndexError, match="among 4"):
            data[index]
    for index in ("x", slice(2), [1], 1.0):
        with pytest.raises(TypeError, match="a row's number"):
            data[index]
    for ids in ([0, 4], [0.5]):
        with pytest.raises(IndexError):
            data.__getitems__(ids)


def test_a_row_is_the_callers_and_keeps_few_others_alive(tmp_path):
    data = at.sync.scan(write_shards(tmp_path, [12], shape=(100_000,)))
    rows = data.__getitems__([5, 5, *range(10)])
    rows.pop(0)["x"][:] = 0
    assert checked(rows) == [5, *range(10)]
    assert max(owner_bytes(row["x"]) for row in rows) <= 2 << 20


@pytest.mark.parametrize("suffix", [".safetensors", ".deflated.npz", ".gzip.h5"])
def test_threads_may_share_a_dataset(tmp_path, suffix):
    data = at.sync.scan(write_shards(tmp_path, [20] * 3, suffix))
    with ThreadPoolExecutor(4) as threads:
        assert checked(list(threads.map(data.__getitem__, range(60)))) == [*range(60)]
    assert not held(tmp_path)


def test_compressed_rows_are_decoded_once_and_need_not_fit_the_cache(tmp_path, monkeypatch):
    real, blocks = decoded.Decoder._decode, []

    async def decode(self, *arguments):
        blocks.append(arguments)
        return await real(self, *arguments)

    monkeypatch.setattr(decoded.Decoder, "_decode", decode)
    [path], ids = write_shards(tmp_path, [50], ".deflated.npz"), [40, 2, 49, 17]
    data = at.sync.scan(path)
    assert checked([data[i] for i in ids]) == ids
    assert len(blocks) == 2
    monkeypatch.setattr(indexing, "CACHE_BYTES", 500)
    data = at.sync.scan(path)
    assert checked([data[i] for i in ids]) == checked(data.__getitems__(ids)) == ids


def test_a_log_with_ragged_rows_and_text(tmp_path):
    data = at.sync.scan(folder := asyncio.run(logs.write(tmp_path / "log", 0, 10)))
    for row, n in zip([data[7], *data.__getitems__([19, 4, 7])], [7, 19, 4, 7], strict=True):
        assert (row["id"], row["tokens"].tolist(), row["label"]) == (n, [n] * (n % 4), f"名{n}")
        assert type(row["label"]) is str
    assert not held(tmp_path)
    shutil.rmtree(folder)
    asyncio.run(logs.write(folder, 20, 30))
    with pytest.raises(at.SourceChangedError):
        data[7]


def test_a_logs_damaged_row_is_not_given(tmp_path):
    folder = asyncio.run(logs.write(tmp_path / "log", 0, 5000, 20))
    flip(sorted(folder.glob("*.rows.npy"))[1], np.int64(5003))
    data = at.sync.scan(folder)
    assert data[0]["id"] == 0
    with pytest.raises(at.ChecksumError):
        data[13]
    assert data[20]["id"] == 20


@pytest.mark.anyio
@every_way
async def test_an_interrupted_read_leaves_nothing_open_or_wrong(tmp_path, canceller):
    path = write(tmp_path / "a.deflated.npz", {"y": np.arange(9)})
    for step in canceller.steps():
        read = partial((await at.Dataset.scan(path))._indexer.read, np.array([7, 2]), 0)
        await canceller.cancels(step, read)
        assert not held(tmp_path)
        assert [batch["y"].item() for batch in await read()] == [7, 2]


def test_a_file_that_changes_between_two_calls(tmp_path):
    data = at.sync.scan(path := write(tmp_path / "a.safetensors", table(9)))
    data[0]
    write(path, table(10))
    with pytest.raises(at.SourceChangedError, match="has changed"):
        data[0]


@pytest.mark.parametrize(
    ("spare", "workers", "unchecked"), [(1 << 20, 0, 0), (0, 0, 39), (0, 4, 4)]
)
def test_checksums_are_verified(tmp_path, monkeypatch, spare, workers, unchecked):
    monkeypatch.setattr(checksums, "_SPARE_BYTES", spare)
    if workers:
        monkeypatch.setattr(indexing, "worker", lambda: SimpleNamespace(id=1, num_workers=workers))
    path, _ = safetensors_file(tmp_path, table(40))
    flip(path, table(1, 39)["x"])
    data = at.sync.scan(path)
    assert checked([data[i] for i in range(unchecked)]) == [*range(unchecked)]
    for _ in range(2):
        with pytest.raises(at.ChecksumError):
            data[0]
    assert not held(tmp_path)
