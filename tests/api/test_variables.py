"""Text and rows of varying length come assembled from every call."""

import io
from contextlib import aclosing

import numpy as np
import pytest
import safetensors.numpy
from numpy.testing import assert_array_equal

import asyncio_tensors as at

TEXT = np.dtypes.StringDType()
ROWS = [np.arange(2 * n, dtype="i4").reshape(n, 2) + 100 * n for n in (3, 0, 1, 5, 2)]
LABELS = np.array(["cat", "", "häst", "犬", "x" * 70_000], TEXT)
GRID = np.array([["a", "bb", ""], ["ccc", "d", "é"]], TEXT)
DATA = {"tokens": ROWS, "x": np.ones(3, "f4"), "label": LABELS, "grid": GRID}


@pytest.fixture(params=["a.safetensors", "a.h5", "shards"])
def path(request, tmp_path):
    size = 1 if request.param == "shards" else None
    at.sync.save(path := tmp_path / request.param, DATA, max_shard_bytes=size, durable=False)
    return path


def assert_rows(found, expected):
    assert isinstance(found, at.Ragged)
    assert [row.tolist() for row in found] == [row.tolist() for row in expected]


def by_load(path, name, region=None, **options):
    return at.sync.load(path, name, region=region, **options)


def by_load_dict(path, name, region=None, **options):
    [found] = at.sync.load_dict(path, [name], regions={name: region}, **options).values()
    return found


def among_all(path, name, region=None, **options):
    tensors = at.sync.load_dict(path, regions={name: region}, **options)
    assert sorted(tensors) == sorted(DATA)
    return tensors[name]


def by_archive(path, name, region=None, **options):
    with at.sync.open_archive(path) as archive:
        return archive.read(name, region=region, **options)


def by_reader(path, name, **options):
    with at.sync.open_reader(path, names=[name], **options) as reader:
        [(found, value)] = reader
    assert found == name
    return value


CALLS = [by_load, by_load_dict, among_all, by_archive]


@pytest.mark.parametrize("device", [None, "cpu:0"])
@pytest.mark.parametrize("call", [*CALLS, by_reader])
def test_whole(path, call, device):
    assert_rows(call(path, "tokens", device=device), ROWS)
    for name in "label", "grid":
        assert_array_equal(call(path, name, device=device), DATA[name], strict=True)


@pytest.mark.parametrize("call", CALLS)
def test_a_region_chooses_rows(path, call):
    for region in np.s_[1:4], np.s_[::-2], np.s_[2:2], [4, 0, 0, 1, -2], np.s_[...]:
        assert_rows(call(path, "tokens", region), [ROWS[i] for i in np.arange(5)[region]])
        assert_array_equal(call(path, "label", region), LABELS[region], strict=True)
    assert_array_equal(call(path, "tokens", -2), ROWS[-2], strict=True)
    for region in np.s_[:, ::-2], np.s_[1, 2], ([1, 1, 0], 0), np.s_[None, 0]:
        assert_array_equal(call(path, "grid", region), np.asarray(GRID[region], TEXT), strict=True)
    for region in 5, np.s_[:, 0], (None, 0):
        with pytest.raises(IndexError):
            call(path, "tokens", region)


def test_rows_that_are_far_apart_read_little(pool):
    rows = at.Ragged(np.arange(300_000), np.arange(0, 300_001, 3))
    at.sync.save(file := io.BytesIO(), {"a": rows})
    assert_rows(at.sync.load(file.getvalue(), region=[99_999, 7], pool=pool), [rows[-1], rows[7]])
    assert pool.stats().bytes_read == 48


@pytest.mark.parametrize("region", [None, slice(2, 4)])
@pytest.mark.parametrize("call", [by_load, by_archive])
def test_a_cast_is_of_the_values(path, call, region):
    found = call(path, "tokens", region, dtype="f4")
    assert (found.values.dtype, found.offsets.dtype) == ("f4", "i8")
    assert_rows(found, ROWS[region or slice(None)])
    with pytest.raises(TypeError, match="only numbers are cast"):
        call(path, "label", region, dtype="f4")


def test_archives_and_readers_describe_them_as_one(path):
    expected = {"tokens": (5, None, 2), "x": (3,), "label": (5,), "grid": (2, 3)}
    with at.sync.open_archive(path) as archive:
        assert {name: spec.shape for name, spec in archive.specs.items()} == expected
        assert (archive.specs["label"].dtype, {*archive.metadata} - {"format"}) == (TEXT, set())
    seen = {}
    with at.sync.open_reader(path) as reader:
        for _ in expected:
            spec = reader.peek()
            seen[spec.name] = spec.shape
            if spec.name != "x":
                with pytest.raises(TypeError, match="varies in length"):
                    reader.read_stack(2)
            assert reader.read()[0] == spec.name
        assert not list(reader)
    assert seen == expected


def test_the_stored_tensors_can_be_asked_for(path):
    stored = at.sync.load_dict(path, ["tokens", "tokens.offsets"])
    assert stored["tokens.offsets"].tolist() == [0, 3, 3, 4, 9, 11]
    assert_array_equal(stored["tokens"], np.concatenate(ROWS))
    assert_array_equal(at.sync.load(path, "tokens", out=np.empty((11, 2), "i4")), stored["tokens"])


@pytest.mark.anyio
async def test_from_a_stream():
    await at.save(file := io.BytesIO(), DATA)

    async def stream():
        yield file.getvalue()

    async with aclosing(stream()) as chunks:
        assert_array_equal(await at.load(chunks, "label"), LABELS)
    async with at.open_reader(stream()) as reader:
        assert_rows({name: each async for name, each in reader}["tokens"], ROWS)
    async with aclosing(stream()) as chunks:
        with pytest.raises(io.UnsupportedOperation, match="cannot seek"):
            await at.load(chunks, "tokens", region=slice(1))


@pytest.mark.parametrize("offsets", [[0, 9], [2, 1], [-1, 1], [0.0, 1.0], []])
@pytest.mark.parametrize("call", [by_load, by_archive])
@pytest.mark.parametrize("region", [None, slice(1)])
def test_damaged_offsets(offsets, call, region):
    tensors = {"a": np.arange(3), "a.offsets": np.array(offsets)}
    data = safetensors.numpy.save(tensors, {"asyncio_tensors.ragged.a": "a.offsets"})
    with pytest.raises(at.FormatError, match="the rows of tensor 'a' are damaged"):
        call(data, "a", region)
