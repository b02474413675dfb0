"""`overflow=`, in every call that casts. tests/core/test_overflow.py has the ranges themselves."""

import io
from functools import partial

import numpy as np
import pytest

import asyncio_tensors as at

from ..support.arrays import assert_all_same, assert_same, npy
from ..support.peers import Drain, on_host_and_device

pytestmark = pytest.mark.anyio

W = np.ones((300, 200), "f4")
W[250, 7] = 70_000
SATURATED = W.clip(max=65504).astype("f2")
REFUSAL = r"has the value 70000\.0, .* float16, -65,504\.0 to 65,504\.0; pass overflow="


@on_host_and_device
@pytest.mark.parametrize("region", [None, np.s_[200:], np.s_[::2, 5:9], [250, 3]], ids=str)
@pytest.mark.parametrize("kind", ["safetensors", "npz", "hdf5"])
async def test_loads(kind, region, device, tmp_path, pool):
    await at.save(path := tmp_path / "a", {"w": W}, format=kind, compress=kind == "npz")
    load = partial(at.load, path, region=region, dtype="f2", device=device, pool=pool)
    with pytest.raises(at.CastError, match=rf"a': tensor 'w' {REFUSAL}"):
        await load()
    chosen = ... if region is None else region
    assert_same(await load(overflow="saturate"), SATURATED[chosen])
    assert np.isinf(await load(overflow="allow")).sum() == 1
    assert_same(await load(region=np.s_[:250]), SATURATED[:250])


async def test_chunked_hdf5(tmp_path):
    import h5py

    with h5py.File(path := tmp_path / "a.h5", "w") as file:
        file.create_dataset("w", data=W, chunks=(50, 99), compression="gzip")
    with pytest.raises(at.CastError, match=rf"a\.h5': tensor 'w' {REFUSAL}"):
        await at.load(path, dtype="f2")


@pytest.mark.parametrize("part", [np.s_[:], np.s_[250]], ids=["large", "small"])
async def test_every_way_of_reading(part, tmp_path):
    np.save(path := tmp_path / "a.npy", W[part])

    async def through_reader(out=None, cast=False, **options):
        async with at.open_reader(path, **options) as reader:
            return (await reader.read(out, cast=cast))[1]

    async def through_archive(**options):
        async with at.open_archive(path) as archive:
            return await archive.read("arr_0", **options)

    async def through_dict(out=None, **options):
        return (await at.load_dict(path, out=out if out is None else {"arr_0": out}, **options))[
            "arr_0"
        ]

    async def through_many(out=None, **options):
        return (await at.load_many([path], out=out if out is None else [out], **options))[0]

    for read in partial(at.load, path), through_reader, through_archive, through_dict, through_many:
        for options in {"dtype": "f2"}, {"out": np.empty_like(SATURATED[part]), "cast": True}:
            with pytest.raises(at.CastError, match=rf"a\.npy': tensor 'arr_0' {REFUSAL}"):
                await read(**options)
            assert_same(await read(**options, overflow="saturate"), SATURATED[part])


@on_host_and_device
async def test_batches(device, tmp_path):
    await at.save(path := tmp_path / "a", {"w": W})
    data = await at.Dataset.scan(path)
    with pytest.raises(at.CastError, match=f"tensor 'w' {REFUSAL}"):
        async with data.batches(300, dtype="f2", device=device) as batches:
            await anext(batches)
    with pytest.raises(at.CastError, match=f"tensor 'w' {REFUSAL}"):
        async with data.batches(300) as batches:
            await batches.get(0, {"w": SATURATED.copy()}, cast=True)


@on_host_and_device
@pytest.mark.parametrize("part", [np.s_[200:], np.s_[250]], ids=["large", "small"])
async def test_the_record_is_named_among_its_like(part, device, tmp_path):
    good = np.ones_like(W[part])
    (path := tmp_path / "a.npy").write_bytes(npy(*[good] * 7, W[part], good))
    with pytest.raises(at.CastError, match=rf"a\.npy': tensor 'arr_7' {REFUSAL}"):
        await at.load_dict(path, dtype="f2", device=device)


@on_host_and_device
async def test_a_wrong_guess_at_the_next_record_is_no_overflow(device, tmp_path):
    records = [np.ones(20_000, "f4")] * 6 + [np.full(40_000, 60_000, "f2")] * 3
    (path := tmp_path / "a.npy").write_bytes(npy(*records))
    async with at.open_reader(path, dtype="f2", device=device) as reader:
        assert_all_same([array async for _, array in reader], [r.astype("f2") for r in records])


@pytest.mark.parametrize("options", [{}, {"checksum": True}, {"max_shard_bytes": 99}], ids=str)
async def test_a_refused_save_leaves_the_old_file(options, tmp_path):
    await at.save(path := tmp_path / "a", old := {"v": W[0], "w": W}, **options)
    files = sorted(tmp_path.rglob("*"))
    with pytest.raises(at.CastError, match=f"tensor 'w' {REFUSAL}"):
        await at.save(path, old, dtype="f2", **options)
    assert_all_same(await at.load_dict(path), old)
    assert sorted(tmp_path.rglob("*")) == files
    await at.save(path, old, dtype="f2", overflow="saturate", **options)
    assert_same(await at.load(path, "w"), SATURATED)


async def test_a_save_to_a_peer():
    with pytest.raises(at.CastError, match=REFUSAL):
        await at.save(Drain(), W, dtype="f2")


def test_a_writer_goes_on_after_refusing_a_small_array():
    with at.sync.open_writer(file := io.BytesIO(), dtype="f2") as writer:
        with pytest.raises(at.CastError, match=f"tensor 'arr_0' {REFUSAL}"):
            writer.write(W[250])
        writer.write(W[0])
    with at.sync.open_writer(file, dtype="f2", overflow="saturate") as writer:
        writer.write(W[250])
        writer.write(W)
    assert file.getvalue() == npy(SATURATED[0], SATURATED[250], SATURATED)
