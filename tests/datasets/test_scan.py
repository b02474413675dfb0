import io
import os

import ml_dtypes
import numpy as np
import pytest

import asyncio_tensors as at

from .support import WRITERS, column, epoch, held, numbers, table, write, write_shards

pytestmark = pytest.mark.anyio


def records(path, arrays):
    with open(path, "wb") as file:
        for array in arrays:
            np.save(file, array)
    return path


@pytest.mark.parametrize("counts", [[150], [40, 1, 70, 39]])
@pytest.mark.parametrize("suffix", WRITERS)
async def test_every_format_gives_the_same_batches(tmp_path, suffix, counts):
    write_shards(tmp_path, counts, suffix)
    data = await at.Dataset.scan(tmp_path)
    assert dict(data.specs) == {
        "x": at.TensorSpec("x", "int32", (5, 3)),
        "y": at.TensorSpec("y", "int64", ()),
    }
    assert numbers(await epoch(data, 16)) == list(range(150))
    order = numbers(await epoch(data, 16, shuffle=True))
    assert order != sorted(order) == list(range(150))
    assert numbers(await epoch(data, 7, shuffle=True, epoch=0, mmap=False)) == order
    middle = data.shard(1, 3)
    assert numbers(await epoch(middle, 16, cache_bytes=500)) == list(range(50, 100))
    assert sorted(numbers(await epoch(middle, 16, shuffle=True))) == list(range(50, 100))
    assert held(tmp_path) == []


async def test_shards_of_different_formats(tmp_path):
    for index, suffix in enumerate(WRITERS):
        write(tmp_path / f"{index}{suffix}", table(10, 10 * index))
    data = await at.Dataset.scan(tmp_path)
    assert sorted(numbers(await epoch(data, 9, shuffle=True))) == list(range(10 * len(WRITERS)))


async def test_folders_and_globs_are_in_natural_order_and_lists_in_their_own(tmp_path):
    folder = tmp_path / "run [1]"
    (folder / "deeper").mkdir(parents=True)
    paths = write_shards(folder, [1] * 12)
    write(folder / "deeper" / "part-0.safetensors", table(1, 99))
    for name in ("README.md", "_SUCCESS", ".part-3.safetensors"):
        (folder / name).write_text("no tensors")
    for source, expected in [
        (folder, range(12)),
        (f"{folder}/part-*.safetensors", range(12)),
        (folder / "part-1?.*", [10, 11]),
        (f"{folder}/**/part-0.*", [99, 0]),
        ([paths[5], folder / "deeper", str(paths[2]), paths[5]], [5, 99, 2, 5]),
    ]:
        assert numbers(await epoch(await at.Dataset.scan(source), 5)) == list(expected)


async def test_an_existing_file_is_never_a_glob(tmp_path):
    np.save(tmp_path / "a1.npy", np.arange(3))
    np.save(tmp_path / "a[1].npy", np.arange(5))
    assert len(await at.Dataset.scan(tmp_path / "a[1].npy")) == 5
    assert len(await at.Dataset.scan(tmp_path / "a[0-9].npy")) == 3


async def test_a_relative_path_survives_a_change_of_folder(tmp_path, monkeypatch):
    write(tmp_path / "a.npz", table(5))
    monkeypatch.chdir(tmp_path)
    data = await at.Dataset.scan("a.npz")
    monkeypatch.chdir("/")
    assert numbers(await epoch(data, 5)) == list(range(5))


async def test_named_columns_may_be_sharded_differently(tmp_path):
    whole = table(30)
    np.save(tmp_path / "x-1.npy", whole["x"][:11])
    np.save(tmp_path / "x-2.npy", whole["x"][11:])
    np.savez(tmp_path / "rest.npz", y=whole["y"], classes=np.arange(3), version=2)
    data = await at.Dataset.scan({"x": tmp_path / "x-*.npy", "y": tmp_path / "rest.npz"})
    assert sorted(numbers(await epoch(data, 8, shuffle=True))) == list(range(30))
    with pytest.raises(KeyError, match=r"rest\.npz' has no tensor 'z'; it has 'y', 'classes'"):
        await at.Dataset.scan({"z": tmp_path / "rest.npz"})
    with pytest.raises(at.FormatError, match=r"'x', from .*x-1\.npy', has 11 rows, .*'y' has 30"):
        await at.Dataset.scan({"y": tmp_path / "rest.npz", "x": tmp_path / "x-1.npy"})
    with pytest.raises(at.FormatError, match="'version' is a scalar"):
        await at.Dataset.scan(tmp_path / "rest.npz")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"x": np.zeros((4, 5, 3), "f4")}, r"'x' are float32 \(5, 3\), but in .*part-0.* int32"),
        ({"x": np.zeros((4, 5, 2), "i4")}, r"'x' are int32 \(5, 2\), but in .* int32 \(5, 3\)"),
        ({"y": np.zeros(3, "i8")}, "'y' has 3 rows, but 'x' has 4"),
        ({"z": np.zeros(4)}, "has the columns 'x', 'y', 'z', but .* has 'x', 'y'"),
    ],
)
async def test_the_shard_that_disagrees_is_named(tmp_path, change, message):
    paths = write_shards(tmp_path, [4, 4, 4], ".npz")
    write(paths[1], table(4) | change)
    with pytest.raises(at.FormatError, match=rf"^'[^']*part-1\.npz'.*{message}"):
        await at.Dataset.scan(tmp_path)


@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize("shape", [(), (5, 3), (200, 100)])
async def test_records_of_one_dtype_and_shape_are_rows(tmp_path, shape, order):
    rows = table(61, shape=shape)["x"]
    arrays = [np.array(row, order=order) for row in rows]
    records(tmp_path / "a.npy", arrays[:60])
    records(tmp_path / "b.npy", arrays[60:])
    data = await at.Dataset.scan(tmp_path)
    assert np.array_equal(await column(data), rows)
    mixed = await column(data, shuffle=True)
    assert np.array_equal(mixed[np.argsort(mixed.reshape(61, -1)[:, 0])], rows)


async def test_records_that_differ_are_columns(tmp_path):
    whole = table(9)
    data = await at.Dataset.scan(records(tmp_path / "a.npy", [whole["x"], whole["y"], -whole["y"]]))
    for name, expected in {"arr_0": whole["x"], "arr_1": whole["y"], "arr_2": -whole["y"]}.items():
        assert np.array_equal(await column(data, name), expected)


async def test_the_files_of_a_sharded_checkpoint_hold_columns(tmp_path):
    await at.save(tmp_path / "model.safetensors", table(50), max_shard_bytes=500)
    assert len(list(tmp_path.glob("*.safetensors"))) == 2
    for source in (tmp_path, tmp_path / "model.safetensors.index.json"):
        data = await at.Dataset.scan(source)
        assert sorted(numbers(await epoch(data, 8, shuffle=True))) == list(range(50))


@pytest.mark.parametrize("dtype", [">f8", "?", "<U3", "<M8[ns]", "c8", [("a", "u1"), ("b", "<f4")]])
async def test_dtypes_are_kept(tmp_path, dtype):
    values = np.arange(60).reshape(20, 3).astype(dtype)
    np.savez(tmp_path / "a.npz", v=values, y=np.arange(20), nothing=np.zeros((20, 0)))
    [batch] = await epoch(await at.Dataset.scan(tmp_path), 20, shuffle=True)
    assert batch["v"].dtype == values.dtype
    assert np.array_equal(batch["v"], values[batch["y"]])
    assert batch["nothing"].shape == (20, 0)


async def test_a_growing_shard_keeps_the_rows_that_were_scanned(tmp_path):
    rows = np.zeros(9, [("y", "u1"), ("h", [("bfloat16", "<u2")], (2,))])
    halves = np.arange(18).reshape(9, 2).astype(ml_dtypes.bfloat16)
    rows["y"], rows["h"]["bfloat16"] = np.arange(9), halves.view("<u2")
    path = tmp_path / "0.rows.npy"
    np.save(path, rows[:5])
    with open(path, "ab") as file:
        file.write(b"an uncommitted tail")
    data = await at.Dataset.scan(tmp_path)
    np.save(path, rows)
    assert data.specs["h"] == at.TensorSpec("h", ml_dtypes.bfloat16, (2,))
    assert np.array_equal(await column(data, "h"), halves[:5])
    assert sorted(await column(data, "y", shuffle=True)) == [0, 1, 2, 3, 4]
    assert len(await at.Dataset.scan(tmp_path)) == 9
    for other in (rows[:4], rows[::-1]):
        np.save(path, other)
        with pytest.raises(at.SourceChangedError, match=r"0\.rows\.npy"):
            await epoch(data, 5)


async def test_empty_shards_and_datasets(tmp_path):
    paths = write_shards(tmp_path, [0, 3, 0, 2, 0], ".npz")
    assert sorted(numbers(await epoch(await at.Dataset.scan(paths), 2, shuffle=True))) == [
        *range(5)
    ]
    empty = await at.Dataset.scan(paths[0])
    assert (len(empty), await epoch(empty, 4, shuffle=True)) == (0, [])


async def test_what_cannot_be_a_dataset(tmp_path):
    (tmp_path / "none").mkdir()
    os.mkfifo(tmp_path / "fifo")
    (tmp_path / "page.npy").write_text("<html>Not found</html>")
    for name in ("cut.npy", "cut.rows.npy"):
        np.save(tmp_path / name, np.zeros(9, [("a", "i4")]))
        os.truncate(tmp_path / name, 130)
    np.save(tmp_path / "wide.npy", np.zeros((2, 100), "u1"))
    for source, kind, message in [
        (tmp_path / "missing.npy", FileNotFoundError, "missing.npy"),
        (tmp_path / "*.npz", FileNotFoundError, "no file has that name or matches it"),
        (tmp_path / "none", FileNotFoundError, "no tensor files"),
        (tmp_path / "fifo", io.UnsupportedOperation, "cannot seek"),
        (tmp_path / "page.npy", at.FormatError, "page.npy.*HTML"),
        (tmp_path / "cut.npy", at.TruncatedError, "expected 164 bytes, found 130"),
        (tmp_path / "cut.rows.npy", at.TruncatedError, "expected 164 bytes, found 130"),
        (tmp_path / "wide.npy", at.LimitError, "max_tensor_bytes"),
        (io.BytesIO(), TypeError, "a path or URL"),
        ([], ValueError, "at least one file"),
        ({}, ValueError, "at least one column"),
    ]:
        with pytest.raises(kind, match=message):
            await at.Dataset.scan(source, limits=at.Limits(max_tensor_bytes=99))
    assert held(tmp_path) == []
