import io
import pickle

import anyio
import numpy as np
import pytest

import asyncio_tensors as at
from asyncio_tensors._dataset import gather
from asyncio_tensors.testing._http import Behaviour

from ..io.remote.support import SECRET, assert_idle, until
from ..io.remote.test_buckets import KEYS, s3  # noqa: F401
from .support import WRITERS, epoch, numbers, table, write, write_shards

pytestmark = [pytest.mark.anyio, pytest.mark.filterwarnings("ignore:shuffling remote data")]


@pytest.mark.parametrize("suffix", WRITERS)
async def test_remote_and_local_shards_together(tmp_path, server, suffix):
    local, *others = write_shards(tmp_path, [10, 25, 25], suffix, shape=(30, 100))
    data = await at.Dataset.scan([local, *(server.put(path.name, path) for path in others)])
    await assert_idle(server)
    assert numbers(await epoch(data, 16)) == list(range(60))
    assert sorted(numbers(await epoch(data, 16, shuffle=True))) == list(range(60))


async def test_only_the_rows_of_a_batch_are_fetched(tmp_path, server):
    path = write(tmp_path / "a.safetensors", table(100, shape=(50_000,)))
    data = await at.Dataset.scan(server.put(path.name, path))
    async with data.batches(4, shuffle=True) as batches:
        assert len(numbers([await batches.get(7)])) == 4
    assert server.bytes_sent < 1_500_000


async def test_more_remote_shards_than_may_be_open(tmp_path, server, monkeypatch):
    monkeypatch.setattr(gather, "file_allowance", lambda: 1)
    urls = [server.put(path.name, path) for path in write_shards(tmp_path, [4] * 6)]
    data = await at.Dataset.scan(urls)
    assert sorted(numbers(await epoch(data, 5, shuffle=True))) == list(range(24))


async def test_raw_files_and_a_checkpoint_behind_urls(tmp_path, server):
    url = server.put("y.bin", np.arange(9).tobytes())
    [batch] = await epoch(await at.Dataset.raw({url: [at.TensorSpec("y", "i8", ())]}), 9)
    assert batch["y"].tolist() == list(range(9))
    await at.save(tmp_path / "model.safetensors", table(50), max_shard_bytes=500)
    for path in tmp_path.iterdir():
        server.put(f"set/{path.name}", path)
    assert numbers(await epoch(await at.Dataset.scan(server.url("set")), 8)) == list(range(50))
    with pytest.raises(FileNotFoundError, match="only buckets can be listed"):
        await at.Dataset.scan(server.url("nothing/"))
    server.behaviour = Behaviour(ranges=False, chunked=True)
    with pytest.raises(io.UnsupportedOperation, match="cannot seek"):
        await at.Dataset.scan(server.url("set/model-00001-of-00002.safetensors"))


async def test_an_object_that_changed_since_the_scan(tmp_path, server):
    path = write(tmp_path / "a.npz", table(9))
    data = await at.Dataset.scan(server.put("a.npz", path.read_bytes()))
    server.put("a.npz", write(path, table(9, 1)).read_bytes())
    with pytest.raises(at.SourceChangedError, match=r"a\.npz.*expected"):
        await epoch(data, 4)
    server.delete("a.npz")
    with pytest.raises(at.SourceChangedError, match="it is gone"):
        await epoch(data, 4)


async def test_closing_ends_a_step_that_waits_for_a_silent_server(tmp_path, server):
    data = await at.Dataset.scan(server.put("a.npz", write(tmp_path / "a.npz", table(99))))
    server.behaviour = Behaviour(stall_after=10)

    async def step():
        with pytest.raises(ValueError, match="closed"):
            await anext(batches)

    async with anyio.create_task_group() as group, data.batches(4) as batches:
        group.start_soon(step)
        await until(server.stalled)


async def test_a_pickle_holds_no_secret(tmp_path, server):
    url = server.put("a.npz", write(tmp_path / "a.npz", table(9)))
    key = {"x-key": SECRET}
    server.script = lambda request: None if "x-key" in request.headers else Behaviour(status=403)
    data = await at.Dataset.scan(f"{url.replace('//', f'//me:{SECRET}@')}?s={SECRET}", headers=key)
    assert numbers(await epoch(data.shard(0, 3), 4)) == [0, 1, 2]
    pickled = pickle.dumps(data)
    assert SECRET.encode() not in pickled + repr(data).encode()
    with pytest.raises(PermissionError):
        await epoch(pickle.loads(pickled), 4)
    assert numbers(await epoch(pickle.loads(pickled), 4, headers=key)) == list(range(9))


async def test_a_buckets_folders_and_globs(tmp_path, s3):  # noqa: F811
    for path in write_shards(tmp_path, [1] * 11):
        s3.put(f"set/{path.name}", path.read_bytes())
    s3.put("set/deeper/part-[0].safetensors", write(path, table(1, 99)).read_bytes())
    s3.put("set/notes.txt", b"no tensors")
    for key, expected in [
        ("set/deeper/part-[0].safetensors", [99]),
        ("set/part-1*.safetensors", [1, 10]),
        ("set/**/*0*.safetensors", [99, 0, 10]),
        ("set/", range(11)),
        ("set", range(11)),
    ]:
        data = await at.Dataset.scan(s3.url(key), storage_options=s3.options)
        assert numbers(await epoch(data, 4)) == list(expected)
    with pytest.raises(FileNotFoundError, match="no tensor file"):
        await at.Dataset.scan(s3.url("other/"), storage_options=s3.options)
    pickled = pickle.dumps(data.shard(0, 4))
    assert SECRET.encode() not in pickled
    copy = pickle.loads(pickled)
    assert copy._access.groups[0].storage_options["endpoint"] == s3.options["endpoint"]
    assert numbers(await epoch(copy, 4, storage_options=KEYS)) == [0, 1, 2]


async def test_a_shuffled_epoch_fetches_each_byte_once_with_a_cache(tmp_path, server):
    paths = write_shards(tmp_path, [3000, 1000], shape=(500,))
    data = await at.Dataset.scan([server.put(path.name, path) for path in paths])
    before, cached = server.bytes_sent, {"cache_dir": tmp_path / "cache"}
    for number in range(2):
        found = await epoch(data, 64, shuffle=True, epoch=number, storage_options=cached)
        assert sorted(numbers(found)) == list(range(4000))
    assert server.bytes_sent - before < 1.01 * sum(path.stat().st_size for path in paths)


async def test_a_shuffled_epoch_with_no_cache_warns_once(tmp_path, server):
    data = await at.Dataset.scan(server.put("a.npz", write(tmp_path / "a.npz", table(9))))
    with pytest.warns(RuntimeWarning, match="cache_dir") as caught:  # noqa: PT031
        for part in (data, *data.split(0.5)):
            await epoch(part, 4, shuffle=True)
    assert len(caught) == 1
