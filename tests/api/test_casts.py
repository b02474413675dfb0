"""`dtype=` and `cast=True`, in every call. tests/devices/test_casts.py has the pairs of dtypes."""

import io
import tracemalloc
from functools import partial

import ml_dtypes
import numpy as np
import pytest

import asyncio_tensors as at

from ..support.arrays import assert_all_same, assert_same, npy
from ..support.cancelling import every_way
from ..support.endpoints import cut, source_of
from ..support.peers import on_host_and_device

pytestmark = pytest.mark.anyio

BF16 = np.dtype(ml_dtypes.bfloat16)
W = np.random.default_rng(0).standard_normal((700, 1001), "f4")
TENSORS = {
    "w": W,
    "small": W[0, :5].astype("f8"),
    "ids": np.arange(9),
    "none": W[:0],
    "one": W[0, 0, ...],
}
HALVED = {name: a if name == "ids" else a.astype(BF16) for name, a in TENSORS.items()}


@on_host_and_device
@pytest.mark.parametrize("kind", ["path", "bytes", "socket", "Readable"])
@pytest.mark.parametrize("stored", [W, W.T, W.astype(">f4"), W[0, :3], (W * 99).astype("i2")])
async def test_load(kind, stored, device, tmp_path, pool):
    async with source_of(kind, cut(npy(stored), 99_999), tmp_path) as source:
        assert_same(
            await at.load(source, dtype="f2", device=device, pool=pool), stored.astype("f2")
        )


@on_host_and_device
@pytest.mark.parametrize(
    "options",
    [
        {"checksum": True},
        {"format": "npz", "compress": True},
        {"format": "hdf5"},
        {"max_shard_bytes": 99},
    ],
    ids=str,
)
async def test_one_dtype_casts_the_floats_of_named_tensors(options, device, tmp_path, pool):
    await at.save(path := tmp_path / "a", TENSORS, **options)
    loaded = await at.load_dict(path, TENSORS, dtype=BF16, device=device, pool=pool)
    assert_all_same(loaded, HALVED)
    async with at.open_reader(path, dtype=BF16, device=device, pool=pool) as reader:
        read = {name: array async for name, array in reader}
    assert_all_same({name: read[name] for name in TENSORS}, HALVED)
    by_name = await at.load_dict(path, TENSORS, dtype={"ids": "f2"}, device=device)
    assert_all_same(by_name, {**TENSORS, "ids": np.arange(9, dtype="f2")})
    async with at.open_archive(path) as archive:
        part = await archive.read("w", region=np.s_[::-3, 5:9], dtype=BF16, device=device)
        assert_same(part, HALVED["w"][::-3, 5:9])


async def test_chunked_hdf5(tmp_path):
    import h5py

    with h5py.File(path := tmp_path / "a.h5", "w") as file:
        file.create_dataset("w", data=W, chunks=(50, 99), compression="gzip")
    assert_same(await at.load(path, dtype=BF16, region=np.s_[3:, ::2]), HALVED["w"][3:, ::2])


async def test_an_out_is_cast_into_only_when_asked(tmp_path):
    np.save(path := tmp_path / "a.npy", W)
    for load in (
        lambda out, **options: at.load(path, out=out, **options),
        lambda out, **options: at.load_dict(path, out={"arr_0": out}, **options),
        lambda out, **options: at.load_many([path], out=[out], **options),
    ):
        out = np.zeros((1001, 1400), BF16).T[::2]
        with pytest.raises(ValueError, match=r"is float32 .* its out is bfloat16"):
            await load(out)
        with pytest.raises(ValueError, match=r"is float16 .* its out is float32"):
            await load(np.empty_like(W), dtype="f2")
        assert not out.any()
        for options in {"cast": True}, {"dtype": BF16}:
            out[...] = 0
            await load(out, **options)
            assert_same(out, HALVED["w"])


@on_host_and_device
async def test_load_many(device, tmp_path):
    arrays = [W, W[0], np.arange(3), W[:2].T]
    for number, array in enumerate(arrays):
        np.save(tmp_path / f"{number}.npy", array)
    loaded = await at.load_many(sorted(tmp_path.iterdir()), dtype="f2", device=device)
    assert_all_same(loaded, [array.astype("f2") for array in arrays])


@on_host_and_device
@pytest.mark.parametrize("kind", ["path", "socket"])
@pytest.mark.parametrize("width", [3, 40_000])
async def test_a_reader_of_records(kind, width, device, tmp_path):
    rows = np.arange(40 * width, dtype="i4").reshape(40, width)
    async with (
        source_of(kind, cut(npy(*rows), 999_999), tmp_path) as source,
        at.open_reader(source, dtype=BF16, device=device) as reader,
    ):
        assert await reader.peek() == at.TensorSpec("arr_0", BF16, width)
        _, wide = await reader.read(np.empty(width, "f8"), cast=True)
        assert_same(wide, rows[0].astype(BF16).astype("f8"))
        assert_same((await reader.read(np.empty(width, BF16)))[1], rows[1].astype(BF16))
        assert_same(await reader.read_stack(20), rows[2:22].astype(BF16))
        assert_all_same([array async for _, array in reader], rows[22:].astype(BF16))


async def test_records_are_cast_by_name():
    data, expected = npy(*W[:5]), [*W[:2], W[2].astype("f2"), *W[3:5]]
    assert_all_same([*(await at.load_dict(data, dtype={"arr_2": "f2"})).values()], expected)
    async with at.open_reader(data, dtype={"arr_2": "f2"}) as reader:
        assert_all_same([array async for _, array in reader], expected)


@pytest.mark.parametrize("options", [{}, {"checksum": True}, {"max_shard_bytes": 99}], ids=str)
async def test_saving(options, tmp_path, pool):
    strided = {**TENSORS, "w": np.asfortranarray(W)}
    await at.save(tmp_path / "a", strided, dtype=BF16, pool=pool, **options)
    specs = [at.TensorSpec(name, array.dtype, array.shape) for name, array in TENSORS.items()]
    async with at.open_writer(tmp_path / "b", specs=specs, dtype=BF16, **options) as writer:
        for array in TENSORS.values():
            await writer.write(array)
    for name in "ab":
        assert_all_same(await at.load_dict(tmp_path / name, TENSORS), HALVED)


def test_unnamed_tensors_are_all_cast_on_saving():
    arrays, file = [W, np.arange(3), np.arange(3), np.arange(3.0)], io.BytesIO()
    at.sync.save(file, arrays[1], dtype="f2")
    with at.sync.open_writer(file, dtype="f2") as writer:
        for array in arrays:
            writer.write(array)
    assert file.getvalue() == npy(*(array.astype("f2") for array in [arrays[1], *arrays]))


@on_host_and_device
async def test_batches(device, tmp_path):
    await at.save(path := tmp_path / "a", {"x": W, "y": np.arange(700)})
    data = await at.Dataset.scan(path)
    async with data.batches(300, dtype=BF16, shuffle=True, device=device) as batches:
        async for batch in batches:
            assert_same(batch["x"], HALVED["w"][batch["y"]])
        out = {"x": np.empty((300, 1001), BF16), "y": np.empty(300, "i2")}
        with pytest.raises(ValueError, match="'y' is int64"):
            await batches.get(0, out)
        await batches.get(0, out, cast=True)
        assert_same(out["x"], HALVED["w"][out["y"]])


async def test_what_cannot_be_cast_is_named(tmp_path):
    await at.save(path := tmp_path / "a.npz", {"z": np.ones(2, "c8"), "s": np.array(["a"])})
    assert list(await at.load_dict(path, dtype="f2")) == ["z", "s"]
    for name, why in ("z", "imaginary"), ("s", "only numbers"):
        with pytest.raises(TypeError, match=rf"a\.npz.*'{name}'.*{why}"):
            await at.load(path, name, dtype="f4")
    with pytest.raises(TypeError, match="type of number"):
        await at.load(path, "z", dtype="U3")
    with pytest.raises(KeyError, match="'typo'"):
        await at.load_dict(path, dtype={"typo": "f2"})
    with pytest.raises(KeyError, match="'typo'"):
        await at.save(path, {"a": W}, dtype={"typo": "f2"})


async def test_there_is_no_whole_temporary(tmp_path, pool, monkeypatch):
    monkeypatch.setattr(
        "asyncio_tensors._runtime.memory._LEAST_BLOCK", 2**40
    )  # so that it is traced
    array = np.ones(8 << 20, "f4")
    await at.save(path := tmp_path / "a.npy", array, dtype="f8", pool=pool)
    tracemalloc.start()
    try:
        await at.save(path, array, dtype="f8", pool=pool)
        await at.load(path, dtype="f4", pool=pool)
        assert array.nbytes < tracemalloc.get_traced_memory()[1] < array.nbytes + (4 << 20)
    finally:
        tracemalloc.stop()


@every_way
async def test_a_cast_cancelled_at_any_step_leaves_its_out_alone(canceller, tmp_path, pool):
    np.save(path := tmp_path / "a.npy", W)
    outs = []
    for step in canceller.steps():
        out = np.zeros(W.shape, BF16)
        if await canceller.cancels(step, partial(at.load, path, out=out, cast=True, pool=pool)):
            out[...] = 0
            outs.append(out)
        assert pool.stats().slots_in_use == 0
    await pool.aclose()
    assert outs
    assert not any(out.any() for out in outs)
