import io
import os
from concurrent.futures import ThreadPoolExecutor

import anyio
import numpy as np
import pytest

import asyncio_tensors as at
from asyncio_tensors._engine import strided, tensors

from ..support.arrays import (
    assert_all_same,
    assert_same,
    entry,
    noise,
    npy,
    random_array,
    raw_safetensors,
    safetensors,
)  # fmt: skip
from ..support.cancelling import every_way
from ..support.endpoints import cut, iterate
from ..support.peers import Ranged, open_under, running, until

pytestmark = pytest.mark.anyio


def _chunked(path, array):
    h5py = pytest.importorskip("h5py")
    with h5py.File(path, "w") as root:
        compression = "lzf" if array.size > 1 else None
        root.create_dataset("arr_0", data=array, compression=compression)


def _ours(**options):
    def write(path, array):
        if options.get("format") == "hdf5":
            pytest.importorskip("h5py")
        at.sync.save(path, {"arr_0": array}, **options)

    return write


WRITERS = {
    "npy": _ours(format="npy"),
    "npz": _ours(format="npz"),
    "deflated": _ours(format="npz", compress=True),
    "safetensors": _ours(checksum=True),
    "shards": _ours(max_shard_bytes=1),
    "hdf5": _ours(format="hdf5"),
    "chunked": _chunked,
    "megengine": _ours(format="megengine"),
}


def random_region(rng, shape):
    def item(size):
        if size and rng.random() < 0.25:
            return int(rng.integers(-size, size))
        step = int(rng.choice([1, 1, 1, 2, 7, -1, -3]))
        bounds = sorted(rng.integers(0, size + 3, 2).tolist(), reverse=step < 0)
        choices = [(None, bound, bound, bound - size) for bound in bounds]
        return slice(*(each[rng.integers(4)] for each in choices), step)

    items = [item(size) for size in shape]
    first, last = sorted(rng.integers(0, len(shape) + 1, 2))
    match rng.integers(3):
        case 0:
            items[first:last] = [...]
        case 1:
            del items[last:]
    if rng.random() < 0.3:
        items.insert(rng.integers(len(items) + 1), None)
    return tuple(items)


def indexed(array, region):
    return array[region if ... in region else (*region, ...)]


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("kind", WRITERS)
def test_regions_equal_numpys_indexing(kind, seed, tmp_path, monkeypatch):
    if seed % 2:  # so that small arrays reach every branch
        monkeypatch.setattr(strided, "_GAP_BYTES", 40)
        monkeypatch.setattr(strided, "_COVER_BYTES", 700)
        monkeypatch.setattr(strided, "_READS_PER_CALL", 50)
        monkeypatch.setattr(tensors, "_SLAB_BYTES", 1000)
    rng = np.random.default_rng(seed)
    with at.ProactorPool(staging_bytes=64 << 10) as pool:
        for index in range(8):
            array = random_array(rng, ["u1", "i2", "f4", "c8"], most=100_000)
            if kind == "megengine" and not (array.ndim and array.size):
                continue
            WRITERS[kind](path := tmp_path / str(index), array)
            source = path if kind == "shards" or index % 2 else Ranged(path.read_bytes())
            with at.sync.open_archive(source, pool=pool) as archive:
                for _ in range(10):
                    region, device = random_region(rng, array.shape), rng.choice([None, "cpu:0"])
                    want = indexed(array, region)
                    assert_same(archive.read("arr_0", region=region, device=device), want)
                    out = np.zeros(want.shape[::-1], want.dtype).T
                    assert archive.read("arr_0", region=region, out=out) is out
                    assert_same(out, want)
            if kind in ("npy", "safetensors", "megengine"):
                stream = iterate(cut(path.read_bytes(), 999))
                assert_same(at.sync.load(stream, region=region, pool=pool), want)


@pytest.mark.parametrize("device", [None, "cpu:0"])
@pytest.mark.parametrize("region", [np.s_[:, 1000:3000], np.s_[::2, ::-1], np.s_[5:, 7:]])
def test_a_large_region_is_read_in_lanes(region, device, pool, tmp_path):
    array = noise((1500, 4096), "f4")
    np.save(tmp_path / "a.npy", array)
    assert_same(
        at.sync.load(tmp_path / "a.npy", region=region, device=device, pool=pool), array[region]
    )


class Counted(Ranged):
    ranges = 0

    async def read_ranges(self, ranges):
        self.ranges += len(ranges)
        await super().read_ranges(ranges)


@pytest.mark.parametrize(
    ("region", "ranges", "nbytes"),
    [
        (np.s_[77], 1, 4096),
        (np.s_[10:20], 1, 40960),
        (np.s_[::100], 6, 6 * 4096),
        (np.s_[:8, :2], 1, 7 * 4096 + 8),
    ],
)
async def test_only_the_needed_bytes_are_read_and_near_ones_together(region, ranges, nbytes):
    array = noise((600, 1024), "f4")
    source = Counted(safetensors({"before": noise(1 << 20), "x": array}))
    async with at.open_archive(source) as archive:
        assert source.given <= 16 << 10
        source.given = source.ranges = 0
        assert_same(await archive.read("x", region=region), array[region])
    assert (source.ranges, source.given) == (ranges, nbytes)


@pytest.mark.parametrize(
    "region", [3, -4, (0, 0, 0), (..., ...), [0, 3], (0, np.arange(2)), True, 1.0, "a"]
)
async def test_a_bad_region_is_an_index_error(region):
    with pytest.raises(IndexError):
        await at.load(npy(np.zeros((3, 2))), region=region)


async def test_a_region_must_match_its_out_and_is_what_limits_count():
    data, limits = npy(np.arange(1000)), at.Limits(max_tensor_bytes=80)
    with pytest.raises(ValueError, match=r"\(10,\).*\(1000,\)"):
        await at.load(data, region=np.s_[:10], out=np.empty(1000, int))
    with pytest.raises(ValueError, match="zero"):
        await at.load(data, region=np.s_[::0])
    assert_same(await at.load(data, region=np.s_[:10], limits=limits), np.arange(10))


async def test_specs_metadata_and_wrong_names():
    header = {
        "__metadata__": {"k": "v"},
        "x": entry("U8", [2], 1, 3),
        "odd": entry("F3", [2], 0, 1),
    }
    async with at.open_archive(raw_safetensors(header, b"\0\1\2")) as archive:
        assert dict(archive.specs) == {"x": at.TensorSpec("x", "u1", (2,))}
        assert archive.metadata == {"k": "v"}
        with pytest.raises(at.FormatError, match="F3"):
            await archive.read("odd")
        with pytest.raises(KeyError, match="no tensor 'y'; it has 'x'"):
            await archive.read("y")
    with pytest.raises(ValueError, match="closed"):
        await archive.read("x")


async def test_an_archive_needs_seeking_and_some_bytes():
    for source, error in ((iterate([npy(1)]), io.UnsupportedOperation), (b"", at.EndOfTensors)):
        with pytest.raises(error):
            async with at.open_archive(source):
                pass


@pytest.mark.parametrize("suffix", ["npy", "npz", "safetensors"])
async def test_many_tasks_and_threads_read_at_once(suffix, tmp_path):
    arrays = {f"arr_{index}": noise(index * 3000, "f4", index) for index in range(60)}
    await at.save(path := tmp_path / f"a.{suffix}", arrays, compress=suffix == "npz")
    got = dict.fromkeys(arrays)

    async def read(name):
        got[name] = await archive.read(name)

    async with at.open_archive(path) as archive, anyio.create_task_group() as group:
        for name in arrays:
            group.start_soon(read, name)
    assert_all_same(got, arrays)
    with at.sync.open_archive(path) as blocking, ThreadPoolExecutor(4) as threads:
        assert_all_same(list(threads.map(blocking.read, arrays)), list(arrays.values()))


async def test_closing_stops_the_reads_in_flight():
    source, errors = Ranged(npy(noise(1 << 20)), limit=100_000), []

    async def read():
        with pytest.raises(ValueError, match="closed") as caught:
            await archive.read("arr_0")
        errors.append(caught.value)

    async with at.open_archive(source) as archive, running(read):
        await until(lambda: source.stalled)
        await archive.aclose()
        await until(lambda: errors)


async def test_a_replaced_file_is_read_as_the_version_that_was_opened(tmp_path):
    old, path = {"a": noise(1 << 20), "b": noise(9, seed=1)}, tmp_path / "a.safetensors"
    await at.save(path, old)
    async with at.open_archive(path) as archive:
        await at.save(path, {name: ~array for name, array in old.items()})
        assert_all_same({name: await archive.read(name) for name in old}, old)


@pytest.mark.parametrize("change", ["cut", "rewritten", "rewritten larger"])
async def test_a_file_changed_in_place_is_an_error(change, tmp_path):
    np.save(path := tmp_path / "a.npy", np.zeros(1 << 18))
    os.utime(path, (1, 1))
    async with at.open_archive(path) as archive:
        if change == "cut":
            os.truncate(path, 1 << 20)
        else:
            np.save(path, np.ones((1 << 18) + ("larger" in change)))
        for region in (None, np.s_[-10:], np.s_[:10]):
            with pytest.raises(at.SourceChangedError, match=r"a\.npy"):
                await archive.read("arr_0", region=region)


@every_way
@pytest.mark.parametrize("kind", ["deflated", "shards", "chunked"])
async def test_cancelling_leaves_nothing_open_and_writes_nothing_late(
    kind, canceller, pool, tmp_path
):
    array = noise((300, 1024), "f4")
    WRITERS[kind](tmp_path / "a", array)
    outs = []
    for step in canceller.steps():
        outs.append(out := np.empty((150, 1024), "f4"))

        async def read(out=out):
            await at.load(tmp_path / "a", region=np.s_[::2], out=out, device="cpu:0", pool=pool)

        if not await canceller.cancels(step, read):
            assert_same(out, array[::2])
        out[...] = 0
        assert (open_under(tmp_path), pool.stats().slots_in_use) == ([], 0)
    assert not any(out.view("u4").any() for out in outs)
