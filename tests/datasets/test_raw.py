"""Headerless training files, laid out tensor by tensor."""

import numpy as np
import pytest

import asyncio_tensors as at

from .support import epoch

pytestmark = pytest.mark.anyio

SHAPES = {"a": (2, 2, 2), "b": (3,), "expected": (1, 1, 1)}
VALUES = {
    name: np.random.default_rng(seed).integers(1 << 30, size=(100, *shape), dtype=np.int32)
    for seed, (name, shape) in enumerate(SHAPES.items())
}


@pytest.fixture
def files(tmp_path):
    files = {}
    for file, names in {"input.bin": ["a", "b"], "expected.bin": ["expected"]}.items():
        (tmp_path / file).write_bytes(b"".join(VALUES[name].tobytes() for name in names))
        files[tmp_path / file] = [at.TensorSpec(name, "int32", SHAPES[name]) for name in names]
    return files


@pytest.mark.parametrize(("drop_last", "sizes"), [(False, [16] * 6 + [4]), (True, [16] * 6)])
async def test_100_samples_in_batches_of_16(files, drop_last, sizes):
    data = await at.Dataset.raw(files)
    assert len(data) == 100
    assert {name: spec.shape for name, spec in data.specs.items()} == SHAPES
    async with data.batches(16, drop_last=drop_last) as batches:
        assert len(batches) == len(sizes)
        got = [batch async for batch in batches]
    for name, values in VALUES.items():
        assert [len(batch[name]) for batch in got] == sizes
        assert np.array_equal(np.concatenate([batch[name] for batch in got]), values[: sum(sizes)])


async def test_any_batch_goes_into_buffers_that_were_allocated_once(files):
    out = {name: np.zeros((16, *shape), np.int32) for name, shape in SHAPES.items()}
    async with (await at.Dataset.raw(files)).batches(16) as batches:
        for k in (5, 0, 6, 3, 3, 1):
            batch = await batches.get(k, out=out)
            for name, values in VALUES.items():
                assert np.array_equal(batch[name], values[16 * k : 16 * k + 16])
                assert np.shares_memory(batch[name], out[name])
                assert batch[name] is out[name] or k == 6


async def test_validation_is_the_tail_and_loses_no_sample(files):
    data = await at.Dataset.raw(files)
    train, validation = data.split(validation=0.2)
    assert (len(train), len(validation)) == (80, 20)
    for part, rows in ((train, slice(80)), (validation, slice(80, 100))):
        [batch] = await epoch(part, 100)
        assert all(np.array_equal(batch[name], VALUES[name][rows]) for name in VALUES)
    for percent in range(101):
        assert [len(part) for part in data.split(percent / 100)] == [100 - percent, percent]


async def test_a_file_that_is_no_whole_number_of_samples(files, tmp_path):
    with open(tmp_path / "input.bin", "ab") as file:
        file.write(b"abc")
    with pytest.raises(at.FormatError, match=r"input\.bin' has 4,403 bytes.* of 44 bytes"):
        await at.Dataset.raw(files)


async def test_files_that_disagree_on_the_count(files, tmp_path):
    VALUES["expected"][:99].tofile(tmp_path / "expected.bin")
    with pytest.raises(at.FormatError, match=r"expected\.bin' has 99 .*input\.bin' has 100"):
        await at.Dataset.raw(files)


@pytest.mark.parametrize(
    ("specs", "kind", "message"),
    [
        ([], ValueError, "no bytes"),
        ([at.TensorSpec("a", "u1", 0)], ValueError, "no bytes"),
        ([at.TensorSpec("a", "u1", 1)] * 2, ValueError, "two tensors are called 'a'"),
        ([at.TensorSpec("a", object, 1)], TypeError, "Python objects"),
        (at.TensorSpec("a", "u1", 1), TypeError, "a list of TensorSpecs"),
    ],
)
async def test_bad_specs(files, specs, kind, message):
    with pytest.raises(kind, match=message):
        await at.Dataset.raw({next(iter(files)): specs})


async def test_limits_apply_to_one_sample_of_a_tensor_and_to_the_columns(files):
    await at.Dataset.raw(files, limits=at.Limits(max_tensor_bytes=32, max_tensors=3))
    with pytest.raises(at.LimitError, match=r"input\.bin.*'a' has 32 bytes"):
        await at.Dataset.raw(files, limits=at.Limits(max_tensor_bytes=31))
    with pytest.raises(at.LimitError, match="max_tensors=2"):
        await at.Dataset.raw(files, limits=at.Limits(max_tensors=2))


async def test_progress_counts_the_files_that_have_been_scanned(files, tmp_path):
    calls = []
    await at.Dataset.raw(files, progress=lambda *call: calls.append(call))
    assert calls[-1] == (sum(path.stat().st_size for path in files), None)
    shards = [tmp_path / f"{index}.npy" for index in range(3)]
    for path in shards:
        np.save(path, VALUES["b"])
    await at.Dataset.scan(shards, progress=lambda *call: calls.append(call))
    assert calls[-1] == (3 * shards[0].stat().st_size, None)
