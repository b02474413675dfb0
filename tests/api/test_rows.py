"""A region that is an array of row numbers."""

import io
import os

import h5py
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import asyncio_tensors as at

from ..datasets.support import held
from ..support.cancelling import every_way
from ..support.system import replaced

pytestmark = pytest.mark.anyio
on_asyncio = pytest.mark.parametrize("anyio_backend", ["asyncio"], indirect=True)
TABLE = np.arange(3000 * 24, dtype="f4").reshape(3000, 4, 6)
IDS = np.array([2999, 0, 7, 7, -2, 8, 9, 1500, 7])


def _hdf5(file, arr_0):
    with h5py.File(file, "w") as opened:
        opened.create_dataset("arr_0", data=arr_0, chunks=(10, 4, 6), compression="gzip")


SAVES = {
    "npy": lambda file, arr_0: np.save(file, arr_0),
    "npz": np.savez,
    "deflated": np.savez_compressed,
    "hdf5": _hdf5,
}


def saved(kind, array=TABLE):
    SAVES[kind](file := io.BytesIO(), arr_0=array)
    return file.getvalue()


async def pieces(data):
    yield data


@on_asyncio
@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize("kind", [*SAVES, "stream"])
@pytest.mark.parametrize(
    "region",
    [
        IDS,
        [3],
        IDS[:0],
        np.arange(3000, dtype="u2")[::-1],
        (IDS, slice(None, None, -1)),
        (IDS, ..., 2),
    ],
)
async def test_rows_are_those_that_numpy_gives(tmp_path, kind, order, region):
    data = saved(kind.replace("stream", "npy"), np.asarray(TABLE, order=order))
    (tmp_path / "a").write_bytes(data)
    for options in ({}, {"device": "cpu:0"}, {"dtype": "f8"}):
        source = pieces(data) if kind == "stream" else tmp_path / "a"
        found = await at.load(source, region=region, **options)
        assert_array_equal(found, TABLE[region].astype(options.get("dtype", "f4")), strict=True)


async def test_an_archive_reads_only_those_rows_into_any_out(pool):
    out = np.zeros((9, 6, 4), "f4").transpose(0, 2, 1)
    async with at.open_archive(saved("npz"), pool=pool) as archive:
        assert await archive.read("arr_0", region=IDS, out=out) is out
        assert pool.stats().bytes_read == out.nbytes
        for wrong in ([3000], [-3001], [0.5], [[1]], [True], (0, IDS)):
            with pytest.raises(IndexError, match="row"):
                await archive.read("arr_0", region=wrong)
    assert_array_equal(out, TABLE[IDS])
    assert_array_equal((await at.load_dict(saved("npz"), regions={"arr_0": IDS}))["arr_0"], out)


@every_way
async def test_a_cancelled_lookup_leaves_out_alone(canceller, tmp_path):
    np.save(path := tmp_path / "a.npy", TABLE)
    ids, outs = np.arange(3000)[::-1], []
    for step in canceller.steps():
        outs.append(np.zeros_like(TABLE))
        await canceller.cancels(step, lambda: at.load(path, region=ids, out=outs[-1]))
        outs[-1][:] = -1
    assert (np.array(outs) == -1).all()


@pytest.mark.parametrize("sharded", [False, True])
async def test_many_rows_of_a_large_cached_file_that_is_then_cut(tmp_path, sharded):
    table, path = np.arange(2 << 20, dtype="u4").reshape(-1, 64), tmp_path / "a.safetensors"
    ids = np.random.default_rng(0).integers(len(table), size=5000)
    await at.save(path, {"a": table[:9], "b": table}, max_shard_bytes=1 if sharded else None)
    async with at.open_archive(tmp_path) as archive:
        assert_array_equal(await archive.read("b", region=ids), table[ids])
        os.truncate(max(tmp_path.glob("*.safetensors")), 1 << 20)
        with pytest.raises(at.SourceChangedError):
            await archive.read("b", region=ids)


async def test_a_file_that_is_cut_just_as_rows_are_copied_from_its_mapping(tmp_path):
    def cut(real, *arguments):
        address = real(*arguments)
        os.truncate(path, 0)
        return address

    np.save(path := tmp_path / "a.npy", TABLE)
    async with at.open_archive(path) as archive:
        await archive.read("arr_0", region=IDS)  # this shows that it is in the page cache
        with replaced("map", cut), pytest.raises(at.SourceChangedError, match=r"a\.npy.*found 0"):
            await archive.read("arr_0", region=IDS)
    assert held(tmp_path) == []


async def test_an_archive_maps_each_tensor_once_until_it_is_closed(tmp_path):
    tables = {"a": TABLE, "b": -TABLE}
    await at.save(path := tmp_path / "a.safetensors", tables)
    async with at.open_archive(path) as archive:
        for name in "ab" * 4:
            assert_array_equal(await archive.read(name, region=IDS), tables[name][IDS])
        assert sum("r--s" in line for line in held(tmp_path)) == 2
    assert held(tmp_path) == []
    many = np.arange(3000).repeat(5)
    np.save(path := tmp_path / "b.npy", large := np.tile(TABLE, 8))
    assert_array_equal(await at.load(path, region=many), large[many])
    assert held(tmp_path) == []
