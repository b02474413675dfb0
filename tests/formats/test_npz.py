import io
import struct
import tempfile
import zipfile
import zlib

import anyio
import ml_dtypes
import numpy as np
import pytest

import asyncio_tensors as at
from asyncio_tensors._core import decompress
from asyncio_tensors._formats import npz

from ..support.arrays import assert_all_same, assert_same, noise, npy, npy_header, random_array
from ..support.endpoints import iterate
from ..support.peers import Drain, Ranged
from .indexes import index_of

pytestmark = pytest.mark.anyio

ARRAYS = {
    "large": np.arange(3 << 20, dtype="i4").reshape(-1, 512),
    "a/b é": noise((3, 4), ">f8").T,
    "scalar": np.array(2.5),
    "empty": np.zeros((0, 3), "f2"),
    "record": noise(5, [("x", "i2"), ("y", "S3")]),
}


def zipped(members, method=zipfile.ZIP_STORED, file=None, **options):
    file = file or io.BytesIO()
    with zipfile.ZipFile(file, "w", method, compresslevel=1) as archive:
        for name, data in members.items():
            with archive.open(name, "w", **options) as member:
                member.write(data)
    return file.getvalue()


def numpy_reads(data):
    with zipfile.ZipFile(io.BytesIO(data)) as archive:
        assert archive.testzip() is None
    with np.load(io.BytesIO(data)) as file:
        return dict(file)


MEMBERS = {f"{name}.npy": npy(array) for name, array in ARRAYS.items()}
METHODS = pytest.mark.parametrize("method", [zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED])


class Unseekable(io.BytesIO):
    def seek(self, *_):
        raise io.UnsupportedOperation

    tell = seek


@pytest.mark.parametrize("device", [None, "cpu:0"])
@pytest.mark.parametrize("write", [np.savez, np.savez_compressed])
async def test_numpys_files_are_read(write, device, pool, tmp_path):
    write(tmp_path / "a.npz", **ARRAYS)
    assert_all_same(await at.load_dict(tmp_path / "a.npz", device=device, pool=pool), ARRAYS)
    async with at.open_reader(tmp_path / "a.npz", device=device, pool=pool) as reader:
        assert_all_same({name: array async for name, array in reader}, ARRAYS)


@METHODS
@pytest.mark.parametrize("library", ["zlib", "isal.isal_zlib"])
async def test_zip64_and_archives_written_to_a_pipe(method, library, monkeypatch):
    module = pytest.importorskip(library)
    monkeypatch.setattr(decompress, "fast_zlib", lambda: module)
    assert_all_same(await at.load_dict(zipped(MEMBERS, method, Unseekable())), ARRAYS)
    monkeypatch.setattr(zipfile, "ZIP64_LIMIT", 100)
    data = zipped(MEMBERS, method, force_zip64=True)
    assert b"PK\6\6" in data[-200:]
    assert_all_same(await at.load_dict(data), ARRAYS)


@pytest.mark.parametrize("wide", [False, True])
@pytest.mark.parametrize("compress", [False, True])
@pytest.mark.parametrize("seekable", [False, True])
@pytest.mark.parametrize("anyio_backend", ["asyncio"], indirect=True)
async def test_numpy_reads_ours(seekable, compress, wide, monkeypatch):
    if wide:
        monkeypatch.setattr(npz, "_is_wide", lambda size: True)
    target = io.BytesIO() if seekable else Drain()
    await at.save(target, ARRAYS, format="npz", compress=compress)
    data = target.getvalue() if seekable else bytes(target.data)
    assert (len(data) < ARRAYS["large"].nbytes) == compress
    assert_all_same(numpy_reads(data), ARRAYS)
    assert_all_same(await at.load_dict(data), ARRAYS)


def test_more_members_than_the_short_end_record_counts(tmp_path):
    encoder = npz.Npz().encoder(None, npz.WriteOptions(), any_order=False)
    data = bytearray(encoder.start(rewritable=False))
    for index in range(0x10001):
        spec = at.TensorSpec(f"m{index}", "u1", ())
        position, record = len(data), encoder.record(spec, len(data), fortran=False)
        body = record.inner + bytes([index % 251])
        data += record.prefix + body
        data += encoder.seal(spec, record, position, zlib.crc32(body), len(body))
    data += encoder.finish(len(data))[0]
    (tmp_path / "a.npz").write_bytes(data)
    with np.load(tmp_path / "a.npz") as file:
        assert (len(file), file["m65536"]) == (0x10001, 65536 % 251)


@pytest.mark.parametrize("seed", range(8))
def test_any_arrays_go_both_ways(seed, tmp_path):
    rng = np.random.default_rng(seed)
    arrays = {f"t{index}": random_array(rng) for index in range(8)}
    (np.savez_compressed if seed % 2 else np.savez)(tmp_path / "theirs.npz", **arrays)
    assert_all_same(at.sync.load_dict(tmp_path / "theirs.npz"), arrays)
    with at.sync.open_writer(tmp_path / "ours.npz", compress=bool(seed % 2)) as writer:
        for name, array in arrays.items():
            writer.write(array, name)
    assert_all_same(numpy_reads((tmp_path / "ours.npz").read_bytes()), arrays)


@METHODS
async def test_what_is_not_an_array_is_passed_over(method):
    wide = noise(2, [(f"field{index}", "u1") for index in range(900)])
    members = {"README": b"hello", "folder/": b"", "__MACOSX/._x.npy": bytes(200)}
    data = zipped(members | {"x.npy": npy(wide), "bare": npy(np.arange(3))}, method)
    assert_all_same(await at.load_dict(data), {"x": wide, "bare": np.arange(3)})


def test_what_is_not_an_array_is_reported_but_for_litter():
    litter = dict.fromkeys(["a/", "__MACOSX/._x.npy", "._x.npy", "a/.DS_Store"], bytes(20))
    index = index_of(zipped({"x.npy": npy(1), "vocabulary.txt": b"a b", **litter}))
    assert (index.skipped, index.unreadable) == (["member 'vocabulary.txt'"], {})


@pytest.mark.parametrize("second", [{"y": np.ones(2)}, {}])
def test_two_saves_to_one_file_are_refused(second):
    np.savez(file := io.BytesIO(), x=np.zeros(2))
    end = file.tell()
    np.savez(file, **second)
    with pytest.raises(at.FormatError, match=f"back to back.*offset {end}"):
        at.sync.load_dict(file.getvalue())
    assert list(at.sync.load_dict(file.getvalue()[:end] + bytes(99))) == ["x"]
    assert index_of(file.getvalue()[:end] + b"something else").end == end


async def test_a_comment_and_an_empty_archive():
    file = io.BytesIO(zipped({"x.npy": npy(np.arange(3))}))
    with zipfile.ZipFile(file, "a") as archive:
        archive.comment = b"PK\5\6" + bytes(40)
    assert_same(await at.load(file.getvalue()), np.arange(3))
    assert await at.load_dict(zipped({})) == {}


async def test_a_pickled_member_is_refused_and_blocks_no_other():
    data = zipped({"o.npy": npy(np.array([None])), "x.npy": npy(np.arange(3))})
    with pytest.raises(at.FormatError, match=r"'o'.*pickled"):
        await at.load_dict(data)
    assert_same(await at.load(data, "x"), np.arange(3))


async def test_other_zip_files_are_named():
    with pytest.raises(at.FormatError, match=r"no arrays.*a\.txt"):
        await at.load_dict(zipped({"a.txt": b"hi"}))


@METHODS
@pytest.mark.parametrize("device", [None, "cpu:0"])
async def test_a_flipped_bit_is_found(method, device, pool):
    data = bytearray(zipped({"x.npy": npy(noise(9 << 20))}, method))
    data[7 << 20] ^= 4
    with pytest.raises(at.ChecksumError, match="'x'"):
        await at.load(data, device=device, pool=pool)


def redeclared(data, size):
    data = bytearray(data)
    struct.pack_into("<I", data, data.rindex(b"PK\1\2") + 24, size)
    return data


async def test_a_member_that_inflates_past_its_size_is_refused_unread():
    header = npy_header((1000,))
    data = zipped({"x.npy": header + bytes(1000) + noise(20 << 20).tobytes()}, zipfile.ZIP_DEFLATED)
    source = Ranged(redeclared(data, len(header) + 1000))
    with pytest.raises(at.FormatError, match="inflates past"):
        await at.load(source)
    assert source.given < 5 << 20


async def test_sizes_are_checked_before_inflating():
    header = npy_header((4_000_000_000,))
    data = zipped({"x.npy": header + bytes(100)}, zipfile.ZIP_DEFLATED)
    with pytest.raises(at.FormatError, match="cannot inflate to"):
        await at.load(redeclared(data, len(header) + 4_000_000_000))
    data = zipped({"x.npy": npy(np.zeros(1 << 20))}, zipfile.ZIP_DEFLATED)
    with pytest.raises(at.LimitError, match="max_tensor_bytes"):
        await at.load(data, limits=at.Limits(max_tensor_bytes=1 << 20))


async def test_a_member_that_inflates_short_is_refused():
    header = npy_header((2000,))
    data = zipped({"x.npy": header + noise(1000).tobytes()}, zipfile.ZIP_DEFLATED)
    with pytest.raises(at.FormatError, match="expected it to inflate"):
        await at.load(redeclared(data, len(header) + 2000))


async def test_a_name_that_no_zip_file_can_have_is_damage():
    with pytest.raises(at.FormatError, match=r"x\.n\\x00y.*damaged"):
        await at.load_dict(zipped({"x.npy": npy(1)}).replace(b"x.npy", b"x.n\0y"))


async def test_overlapping_members_are_refused():
    data = bytearray(zipped({"a.npy": npy(np.arange(3)), "b.npy": npy(np.arange(3))}))
    struct.pack_into("<I", data, data.rindex(b"PK\1\2") + 42, 0)
    with pytest.raises(at.FormatError, match="overlaps"):
        await at.load_dict(data)


@METHODS
def test_any_damage_gives_the_right_values_or_our_error(method):
    arrays = {"a": np.arange(40), "b": noise((2, 3), "f4")}
    data = zipped({f"{name}.npy": npy(array) for name, array in arrays.items()}, method)
    for position in range(len(data)):
        damaged = bytearray(data)
        damaged[position] ^= 0x81
        for variant in (damaged, data[:position]):
            try:
                got = at.sync.load_dict(variant)
            except at.TensorIOError:
                continue
            # A name has no checksum, so a changed one cannot be noticed.
            assert all(
                any(np.array_equal(x, y, True) for y in arrays.values()) for x in got.values()
            )


async def test_it_needs_a_source_that_can_seek():
    data = zipped(MEMBERS)
    for source in (iterate([data]), Unseekable(data)):
        with pytest.raises(io.UnsupportedOperation, match="cannot seek"):
            await at.load_dict(source)
    with tempfile.SpooledTemporaryFile() as file:
        file.write(b"before" + data)
        file.seek(6)
        assert_all_same(await at.load_dict(file), ARRAYS)


async def test_what_it_cannot_hold_is_refused(tmp_path):
    path = tmp_path / "a.npz"
    with pytest.raises(at.FormatError, match="safetensors"):
        await at.save(path, {"x": np.zeros(2, ml_dtypes.bfloat16)})
    with pytest.raises(ValueError, match="metadata"):
        await at.save(path, {"x": np.zeros(2)}, metadata={"a": "b"})
    async with at.open_writer(path) as writer:
        await writer.write(np.zeros(2), "x")
        with pytest.raises(ValueError, match="already"):
            await writer.write(np.ones(2), "x")
    assert_all_same(numpy_reads(await anyio.Path(path).read_bytes()), {"x": np.zeros(2)})
