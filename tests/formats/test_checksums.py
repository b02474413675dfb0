import io

import numpy as np
import pytest
import safetensors.numpy

import asyncio_tensors as at
from asyncio_tensors._core.gil import this_thread
from asyncio_tensors._formats import safetensors as checksums

from ..support.arrays import assert_all_same, assert_same, entry, noise, raw_safetensors
from ..support.endpoints import cut, iterate
from ..support.peers import Drain, read_all

pytestmark = pytest.mark.anyio

ARRAYS = {"large": noise((1200, 1000), "f8"), "empty": np.zeros(0, "f4"), "small": noise(5, "u1")}
SPECS = [at.TensorSpec(name, array.dtype, array.shape) for name, array in ARRAYS.items()]


@pytest.fixture(scope="module")
def summed():
    at.sync.save(file := io.BytesIO(), ARRAYS, checksum=True, metadata={"note": "kept"})
    return file.getvalue()


async def test_stock_safetensors_reads_it(summed):
    got = safetensors.numpy.load(summed)
    assert_all_same({name: got[name] for name in ARRAYS}, ARRAYS)
    async with at.open_archive(summed) as archive:
        assert archive.metadata == {"note": "kept"}
    assert_all_same(await at.load_dict(summed), ARRAYS)


async def test_every_way_of_writing_gives_the_same_file(summed, tmp_path):
    options = {"checksum": True, "metadata": {"note": "kept"}}
    await at.save(stream := Drain(), ARRAYS, **options)
    async with at.open_writer(tmp_path / "a", specs=SPECS, **options) as writer:
        for array in ARRAYS.values():
            await writer.write(await at.to_device(array, "cpu:0"))
    assert [bytes(stream.data) == summed, (tmp_path / "a").read_bytes() == summed] == [True, True]
    with pytest.raises(io.UnsupportedOperation, match="cannot seek"):
        async with at.open_writer(Drain(), specs=SPECS, checksum=True):
            pass


@pytest.mark.parametrize("device", [None, "cpu:0"])
@pytest.mark.parametrize(("position", "name"), [(1000, "large"), (-6, "large"), (-1, "small")])
async def test_a_flipped_bit_is_found_whenever_a_tensor_is_read_whole(
    summed, position, name, device, pool
):
    data = bytearray(summed)
    data[position] ^= 1
    options = {"device": device, "pool": pool}

    async def through_reader():
        async with at.open_reader(data, **options) as reader:
            await read_all(reader)

    for read in (
        through_reader,
        lambda: at.load_dict(data, **options),
        lambda: at.load_dict(iterate(cut(data, 100_000)), **options),
        lambda: at.load(data, name, region=np.s_[::-1], **options),
    ):
        with pytest.raises(at.ChecksumError, match=f"'{name}'"):
            await read()
    other = "small" if name == "large" else "large"
    assert_same(await at.load(data, other, **options), ARRAYS[other])


def version_one(version="1", crc="b63cfbcd"):
    metadata = {"asyncio_tensors.checksums": version, "asyncio_tensors.crc32.x": crc}
    return raw_safetensors({"__metadata__": metadata, "x": entry("U8", [4], 0, 4)}, b"\1\2\3\4")


async def test_version_one_stays_readable():
    assert_same(await at.load(version_one()), np.array([1, 2, 3, 4], "u1"))
    with pytest.raises(at.ChecksumError, match=r"expected the CRC-32 00000000, found b63cfbcd"):
        await at.load(version_one(crc="00000000"))


async def test_a_later_version_is_refused():
    with pytest.raises(at.FormatError, match="version '2'"):
        await at.load(version_one("2", "?"))


async def test_formats_without_checksums_say_so():
    with pytest.raises(ValueError, match=r"npy does not support checksum.*safetensors"):
        await at.save(io.BytesIO(), np.zeros(1), checksum=True)


async def test_a_long_header_is_never_made_on_the_callers_loop(monkeypatch):
    _as_metadata, off_loop = checksums._as_metadata, set()

    def watched(crcs):
        off_loop.add(this_thread.library)
        return _as_metadata(crcs)

    class Target:
        async def write(self, *buffers):
            pass

    monkeypatch.setattr(checksums, "_as_metadata", watched)
    await at.save(Target(), {str(index): np.zeros(1) for index in range(100)}, checksum=True)
    assert off_loop == {True}
