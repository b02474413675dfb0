"""Any array, cut into any pieces, through any kind of source or target, agrees with NumPy."""

import io
import zlib

import numpy as np
import pytest

import asyncio_tensors as at

from ..support.arrays import (
    CODES,
    assert_all_same,
    assert_same,
    assert_same_bytes,
    noise,
    npy,
    random_array,
    safetensors,
)
from ..support.endpoints import SOURCES, TARGETS, cut_anywhere, source_of, written_to
from ..support.peers import on_host_and_device, read_all

pytestmark = pytest.mark.anyio


@pytest.fixture
def rng(request):
    """Every test, on every loop and device, has examples of its own, the same on each run."""
    return np.random.default_rng(zlib.crc32(request.node.name.encode()))


@pytest.fixture
def pool(rng):
    with at.ProactorPool(staging_bytes=rng.choice([64 << 10, 1 << 20, 32 << 20])) as pool:
        yield pool
        assert pool.stats().slots_in_use == 0


def on_every_loop(kinds, only_asyncio):
    cases = [(loop, kind) for loop in ("asyncio", "uvloop", "trio") for kind in kinds]
    cases += [("asyncio", only_asyncio), ("uvloop", only_asyncio)]
    return pytest.mark.parametrize(("anyio_backend", "kind"), cases, indirect=["anyio_backend"])


def assert_callers_own(arrays):
    assert all(array.flags.writeable and array.flags.aligned for array in arrays)


@on_every_loop(SOURCES, "StreamReader")
@on_host_and_device
async def test_reading_equals_numpy(kind, device, rng, tmp_path, pool):
    options = {"device": device, "pool": pool}

    def source(data):
        return source_of(kind, cut_anywhere(data, rng), tmp_path)

    arrays = [random_array(rng) for _ in range(4)]
    arrays += [arrays[-1]] * 2
    file = io.BytesIO(data := npy(*arrays))
    expected = [np.load(file) for _ in arrays]
    async with source(data) as given, at.open_reader(given, **options) as reader:
        found = await read_all(reader)
    async with source(data) as given:
        found += (await at.load_dict(given, **options)).values()
    async with source(npy(arrays[0])) as given:
        found.append(await at.load(given, **options))
    assert_all_same(found, [*expected, *expected, expected[0]])
    assert_callers_own(found)

    named = {f"t{index}": random_array(rng, list(CODES)) for index in range(5)}
    names = [str(name) for name in rng.permutation(list(named))[:3]]
    out = {names[0]: np.zeros_like(named[names[0]], order="F")}
    async with source(safetensors(named)) as given:
        found = await at.load_dict(given, names, out=out, **options)
    assert_all_same(found, {name: named[name] for name in names})
    assert found[names[0]] is out[names[0]]


@on_every_loop(TARGETS, "StreamWriter")
@on_host_and_device
async def test_writing_equals_numpy_byte_for_byte(kind, device, rng, tmp_path, pool):
    arrays = [random_array(rng) for _ in range(5)]
    if device is not None:
        arrays = [(await at.to_device(array, device, pool=pool)).T for array in arrays]

    async def save(target):
        await at.save(target, arrays[0], pool=pool)

    async def write(target):
        async with at.open_writer(target, pool=pool) as writer:
            for array in arrays:
                await writer.write(array)

    for call, expected in (save, npy(arrays[0])), (write, npy(*arrays)):
        assert_same_bytes(await written_to(kind, call, len(expected), tmp_path), expected)


@pytest.mark.parametrize("anyio_backend", ["uvloop"], indirect=True)
@on_host_and_device
@pytest.mark.parametrize("kind", ["path", "bytes", "socket", "iterable", "RangeReadable"])
async def test_tensors_large_enough_for_several_lanes(kind, device, rng, tmp_path):
    arrays = {"a": noise(3), "b": noise((1 << 21) + 1, "f4"), "c": noise((1501, 3001))}
    out = {"c": np.zeros((3001, 1501), "u1").T}
    async with source_of(kind, cut_anywhere(safetensors(arrays), rng), tmp_path) as source:
        assert_all_same(await at.load_dict(source, out=out, device=device), arrays)


@pytest.mark.parametrize("anyio_backend", ["uvloop"], indirect=True)
@pytest.mark.parametrize("edge", [16 << 10, 32 << 10, 64 << 10, 256 << 10, 1 << 20, 4 << 20])
async def test_sizes_around_those_at_which_the_method_changes(edge, tmp_path):
    for size in edge - 129, edge - 128, edge - 127, edge - 1, edge, edge + 1:
        await at.save(tmp_path / "a", array := noise(size))
        assert_same(await at.load(tmp_path / "a"), array)
        async with at.open_reader((tmp_path / "a").read_bytes() * 2) as reader:
            assert_all_same(await read_all(reader), [array] * 2)
