"""Outs that overlap, arrays that change, files that vanish and saves that are killed."""

import asyncio
import io
import os
import shutil

import numpy as np
import pytest

import asyncio_tensors as at
from asyncio_tensors import ingest
from asyncio_tensors._io import file_sinks

from ..support.arrays import assert_same, noise, npy
from ..support.children import python
from ..support.endpoints import iterate
from ..support.peers import on_host_and_device
from ..support.system import replaced

pytestmark = pytest.mark.anyio

A = noise((1200, 1000), "i4")
VIEWS = {
    "same": lambda w: w,
    "transposed": lambda w: w.T,
    "part": lambda w: w[100:900, ::2],
}


async def by_name(first, second, outs, folder):
    await at.save(folder / "a.safetensors", {"a": first, "b": second})
    return list(
        (
            await at.load_dict(folder / "a.safetensors", out=dict(zip("ab", outs, strict=True)))
        ).values()
    )


async def streamed(first, second, outs, folder):
    out = dict(zip(["arr_0", "arr_1"], outs, strict=True))
    return list((await at.load_dict(iterate([npy(first, second)]), out=out)).values())


async def many(first, second, outs, folder):
    return await at.load_many([npy(first), npy(second)], out=outs)


@on_host_and_device
@pytest.mark.parametrize("view", VIEWS.values(), ids=VIEWS)
@pytest.mark.parametrize("load", [by_name, streamed, many])
async def test_outs_that_overlap_must_agree(tmp_path, load, view, device):
    w = at.get_device(device).empty(A.shape, A.dtype)
    outs = [w, view(w)]
    arrays = await load(A, view(A), outs, tmp_path)
    assert list(map(id, arrays)) == list(map(id, outs))
    assert_same(await at.to_device(w, None), A)
    (other := view(A).copy())[-1, -1] += 1
    with pytest.raises(ValueError, match=r"out\[.*[a0]'?\] shares memory with out\[.*[b1]'?\]"):
        await load(A, other, outs, tmp_path)


async def test_interleaved_outs_do_not_overlap(tmp_path):
    table = np.zeros((1000, 2), "i4")
    await by_name(A[0], A[1], [table[:, 0], table[:, 1]], tmp_path)
    assert_same(table, A[:2].T)


async def test_a_batchs_columns_cannot_share_an_out(tmp_path):
    await at.save(tmp_path / "a.npz", {"x": A[:4], "y": A[4:8]})
    async with (await at.Dataset.scan(tmp_path / "a.npz")).batches(4) as batches:
        with pytest.raises(ValueError, match="shares memory"):
            await batches.get(0, dict.fromkeys("xy", A[:4].copy()))


@pytest.mark.parametrize("size", [100, 3_000_000])
@pytest.mark.parametrize("format", ["safetensors", "npz"])
@pytest.mark.usefixtures("patchable_writes")
async def test_a_checksum_is_of_the_bytes_that_were_written(tmp_path, monkeypatch, format, size):
    array, pwritev = np.zeros(size, "i4"), os.pwritev

    def changing(*arguments):
        array[:] += 1
        return pwritev(*arguments)

    monkeypatch.setattr(os, "pwritev", changing)
    await at.save(tmp_path / "a", {"a": array}, format=format, checksum=True)
    assert (await at.load(tmp_path / "a")).shape == array.shape


async def test_a_checksum_that_was_sent_ahead_must_still_hold():
    class Peer:
        async def write(self, *_):
            second[:] += 1

    second = np.zeros(10, "i4")
    with pytest.raises(at.SourceChangedError, match="'b' changed while it was being saved"):
        await at.save(Peer(), {"a": A, "b": second}, checksum=True)


@pytest.mark.parametrize("remove", [os.unlink, lambda path: os.rename(path, f"{path}.moved")])
async def test_rows_go_to_a_new_shard_once_the_open_one_is_gone(tmp_path, remove):
    async with ingest.ShardWriter(tmp_path) as sink:
        await sink({"x": A[:1]})
        remove(tmp_path / "00000000.rows.npy")
        await sink({"x": A[1:3]})
    assert_same((await at.load_dict(tmp_path, skip_unreadable=True))["x"], A[1:3])


async def test_a_shard_that_goes_during_a_commit_is_an_error(tmp_path):
    async with ingest.ShardWriter(tmp_path) as sink:
        await sink({"x": A[:1]})
        with (
            replaced("fdatasync", lambda *_: (tmp_path / "00000000.rows.npy").unlink(True) or 0),
            pytest.raises(FileNotFoundError, match="during the commit"),
        ):
            await sink({"x": A[1:2]})
        with pytest.raises(at.FormatError, match="is missing"):
            await sink({"x": A[2:3]})


async def test_a_folder_that_was_made_anew_is_not_written_without_its_lock(tmp_path):
    async with ingest.ShardWriter(folder := tmp_path / "rows") as sink:
        await sink({"x": A[:1]})
        shutil.rmtree(folder)
        folder.mkdir()
        with pytest.raises(FileNotFoundError, match="moved or removed"):
            await sink({"x": A[:1]})


def test_appending_to_a_file_that_was_removed_is_an_error(tmp_path):
    writer = at.sync.open_writer(tmp_path / "a.npy", append=True).__enter__()
    writer.write(A[0])
    (tmp_path / "a.npy").unlink()
    with pytest.raises(FileNotFoundError, match="removed or replaced"):
        writer.close()


@pytest.mark.parametrize("nameless", [True, False])
@pytest.mark.parametrize("shard_bytes", [None, 1])
@pytest.mark.slow
def test_the_next_save_removes_what_a_killed_one_left(tmp_path, monkeypatch, shard_bytes, nameless):
    target, data = tmp_path / "model.safetensors", {"a": np.ones(3)}
    code = f"""if True:
        import os, sys, numpy, asyncio_tensors as at
        if not {nameless}:
            del os.O_TMPFILE
        sys.addaudithook(lambda event, _: event == "os.rename" and os.kill(os.getpid(), 9))
        at.sync.save(sys.argv[1], {{"a": numpy.zeros(3)}}, max_shard_bytes={shard_bytes})
    """
    if not nameless:
        monkeypatch.setattr(file_sinks, "_nameless_file", lambda *_: None)
    at.sync.save(target, data, max_shard_bytes=shard_bytes)
    before = sorted(tmp_path.iterdir())
    assert python("-B", "-c", code, target).returncode == -9
    assert list(tmp_path.glob(".tensors-*"))
    at.sync.save(target, data, max_shard_bytes=shard_bytes)
    assert sorted(tmp_path.iterdir()) == before


def test_a_save_that_is_alive_keeps_its_temporary_file(tmp_path, monkeypatch):
    monkeypatch.setattr(file_sinks, "_nameless_file", lambda *_: None)
    with at.sync.open_writer(path := tmp_path / "a.npy") as slow:
        slow.write(A)
        at.sync.save(path, A[0])
        assert_same(np.load(path), A[0])
    assert_same(np.load(path), A)
    assert list(tmp_path.iterdir()) == [path]


def test_many_saves_of_one_target_at_once(tmp_path):
    async def main():
        await asyncio.gather(*(at.save(tmp_path / "a.npy", A[n]) for n in range(200)))

    asyncio.run(main())
    assert [np.load(io.BytesIO(path.read_bytes())).shape for path in tmp_path.iterdir()] == [
        (1000,)
    ]
