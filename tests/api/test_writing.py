"""`save` and `open_writer`."""

import errno
import io
import os
import socket

import anyio
import numpy as np
import pytest

import asyncio_tensors as at

from ..support.arrays import assert_all_same, assert_same_bytes, noise, npy
from ..support.children import run_child
from ..support.peers import Drain, on_host_and_device, on_one_loop, open_under

pytestmark = pytest.mark.anyio

A = np.arange(6, dtype="f4")
SPECS = [at.TensorSpec("w", "f4", 6), at.TensorSpec("b", "u1", 300_000)]


@pytest.fixture
def path(tmp_path):
    (tmp_path / "a").write_bytes(b"old")
    yield tmp_path / "a"
    assert os.listdir(tmp_path) == ["a"]
    assert not open_under(tmp_path)


@on_one_loop
@pytest.mark.parametrize(
    ("name", "data", "format", "expected"),
    [
        ("a", A, None, "npy"),
        ("a", {"arr_0": A}, None, "safetensors"),
        ("a.SAFETENSORS", A, None, "safetensors"),
        ("a.npy", {"arr_0": A}, None, "npy"),
        ("a.npy", A, "safetensors", "safetensors"),
    ],
)
async def test_the_format_is_the_argument_then_the_suffix_then_by_the_data(
    name, data, format, expected, tmp_path
):
    await at.save(tmp_path / name, data, format=format)
    assert_all_same(await at.load_dict(tmp_path / name, format=expected), {"arr_0": A})


@on_one_loop
@pytest.mark.parametrize(
    ("data", "options", "error", "says"),
    [
        ({"w": A}, {"format": "npy"}, ValueError, "names"),
        (A, {"metadata": {"k": "v"}}, ValueError, "metadata"),
        ({"w": A}, {"metadata": {"k": 1}}, TypeError, "metadata"),
        ({1: A}, {}, TypeError, "name"),
        ({"w": [1]}, {}, TypeError, "'w'"),
        (np.ma.array([1], mask=[True]), {}, TypeError, "mask"),
    ],
)
async def test_what_would_be_lost_is_refused(data, options, error, says, path):
    with pytest.raises(error, match=says):
        await at.save(path, data, **options)
    assert path.read_bytes() == b"old"


@on_host_and_device
async def test_an_array_may_be_changed_once_write_returns(device, path, pool):
    sizes = [10, 200_000] * 8 + [2 << 20, 10]
    async with at.open_writer(path, pool=pool) as writer:
        for index, size in enumerate(sizes):
            array = at.get_device(device).empty(size, "u1")
            array[:] = index
            await writer.write(array)
            array[:] = 255
        await writer.flush()
        assert path.read_bytes() == b"old"
    expected = npy(*(np.full(size, index, "u1") for index, size in enumerate(sizes)))
    assert_same_bytes(path.read_bytes(), expected)


async def test_a_stream_has_each_tensor_when_write_returns():
    async with at.open_writer(drain := Drain()) as writer:
        for count in 1, 2:
            await writer.write(A)
            assert drain.data == npy(A) * count


SMALL = [
    A,
    A + 1,
    A.reshape(2, 3),
    A.reshape(2, 3).T,
    A.astype(">f4").reshape(3, 2),
    A.astype("i4").reshape(3, 2),
    A[::2],
    A[:0],
    np.array(True),
]


@on_one_loop
@pytest.mark.parametrize("format", ["npy", "safetensors", "npz", "hdf5"])
async def test_small_tensors_are_written_as_save_writes_them(format, tmp_path):
    if format == "hdf5":
        pytest.importorskip("h5py")
    arrays = {f"arr_{index}": array for index, array in enumerate(SMALL)}
    specs = [at.TensorSpec(name, array.dtype, array.shape) for name, array in arrays.items()]
    await at.save(tmp_path / "saved", arrays, format=format)
    declared = None if format in ("npy", "npz") else specs
    async with at.open_writer(tmp_path / "written", format=format, specs=declared) as writer:
        for array in SMALL:
            await writer.write(array)
    assert_all_same(
        await at.load_dict(tmp_path / "written"), await at.load_dict(tmp_path / "saved")
    )
    if format == "npy":
        assert_same_bytes((tmp_path / "written").read_bytes(), npy(*SMALL))


@on_one_loop
async def test_small_tensors_fill_several_shards_past_what_is_held_back(tmp_path):
    arrays = {f"t{index}": noise(60_000, seed=index) for index in range(50)}
    specs = [at.TensorSpec(name, "u1", 60_000) for name in arrays]
    async with at.open_writer(tmp_path, specs=specs, max_shard_bytes=1_500_000) as writer:
        for array in arrays.values():
            await writer.write(array)
    assert len(list(tmp_path.glob("*.safetensors"))) == 2
    assert_all_same(await at.load_dict(tmp_path), arrays)


async def test_cancelling_a_small_write_that_was_partly_sent_breaks_the_writer():
    ours, theirs = socket.socketpair()
    with ours, theirs:
        ours.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 4096)
        async with at.open_writer(ours) as writer:
            async with anyio.create_task_group() as group:
                group.start_soon(writer.write, noise(64 << 10))
                await anyio.wait_readable(theirs)
                group.cancel_scope.cancel()
            with pytest.raises(at.TensorIOError, match=r"broken.*'arr_0' was cancelled"):
                await writer.write(A)


@on_one_loop
async def test_a_writer_refuses_what_a_reader_with_its_limits_would():
    async with at.open_writer(drain := Drain(), limits=at.Limits(max_tensor_bytes=24)) as writer:
        await writer.write(A)
        for array in noise(25), noise(300_000):
            with pytest.raises(at.LimitError, match="max_tensor_bytes=24"):
                await writer.write(array)
    assert drain.data == npy(A)
    with pytest.raises(at.LimitError, match="max_tensors=1"):
        await at.open_writer(Drain(), specs=SPECS, limits=at.Limits(max_tensors=1)).__aenter__()


async def test_a_failed_body_leaves_the_old_file(path):
    async def body():
        async with at.open_writer(path) as writer:
            await writer.write(noise(3 << 20))
            raise ZeroDivisionError

    with pytest.raises(ZeroDivisionError):
        await body()
    assert path.read_bytes() == b"old"


async def test_a_refused_write_changes_nothing():
    async with at.open_writer(drain := Drain(), specs=SPECS) as writer:
        for array, name, says in [(A, "b", "'w', not 'b'"), (A[:2], "w", r"\(6,\).*\(2,\)")]:
            with pytest.raises(ValueError, match=says):
                await writer.write(array, name)
        await writer.write(A.astype(">f4"), "w")
        await writer.write(last := noise(300_000))
        with pytest.raises(ValueError, match="all 2"):
            await writer.write(A)
    assert_all_same(await at.load_dict(drain.data), {"w": A, "b": last})


async def test_a_declared_tensor_that_is_missing_is_named_and_the_old_file_stays(path):
    async with at.open_writer(path, specs=SPECS) as writer:
        await writer.write(A)
        with pytest.raises(ValueError, match="'b'"):
            await writer.aclose()
    assert path.read_bytes() == b"old"


@on_one_loop
async def test_safetensors_needs_distinct_specs():
    with pytest.raises(ValueError, match="specs="):
        await at.open_writer(io.BytesIO(), format="safetensors").__aenter__()
    with pytest.raises(ValueError, match="twice"):
        at.open_writer(io.BytesIO(), specs=SPECS * 2)


@pytest.mark.usefixtures("patchable_writes")
async def test_a_file_whose_write_failed_is_never_published(path, monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, "")

    async with at.open_writer(path) as writer:
        with monkeypatch.context() as patch:
            patch.setattr(os, "pwritev", full)
            with pytest.raises(OSError, match="No space"):
                await writer.write(noise(8 << 20))
        for call in lambda: writer.write(A), writer.aclose:
            with pytest.raises(at.TensorIOError, match="broken"):
                await call()
    assert path.read_bytes() == b"old"


@pytest.mark.parametrize("noticed_by", ["write", "flush", "close"])
@pytest.mark.usefixtures("patchable_writes")
async def test_a_failure_behind_the_caller_is_raised_and_keeps_the_old_file(
    path, monkeypatch, noticed_by
):
    def full(*_):
        monkeypatch.undo()  # what is written afterwards must not hide it
        raise OSError(errno.ENOSPC, "")

    async def write():
        async with at.open_writer(path) as writer:
            monkeypatch.setattr(os, "pwritev", full)
            for _ in range(100 if noticed_by == "write" else 5):
                await writer.write(np.ones(1 << 19, "u1"))
            assert noticed_by != "write"
            if noticed_by == "flush":
                await writer.flush()

    with pytest.raises(OSError, match="No space"):
        await write()
    assert path.read_bytes() == b"old"


async def test_tasks_that_share_a_writer_write_whole_records(path, pool):
    arrays = [np.full(100_000 if index % 3 else 5, index) for index in range(20)]
    async with at.open_writer(path, pool=pool) as writer, anyio.create_task_group() as group:
        for array in arrays:
            group.start_soon(writer.write, array)
    assert_all_same(sorted((await at.load_dict(path)).values(), key=lambda a: a[0]), arrays)


async def test_saves_that_race_for_one_path_leave_one_whole_file(path, pool):
    async with anyio.create_task_group() as group:
        for index in range(1, 7):
            group.start_soon(at.save, path, np.full(100_000 * index, index))
    array = np.load(path)
    assert_same_bytes(path.read_bytes(), npy(np.full(100_000 * array[0], array[0])))


@on_one_loop
async def test_fields_that_are_renamed_in_place_get_a_new_header():
    array, expected = np.array([(1, 2)], [("x", "i4"), ("y", "i4")]), b""
    async with at.open_writer(file := io.BytesIO()) as writer:
        for array.dtype.names in ("xy", "yx"):
            await writer.write(array)
            expected += npy(array)
    assert file.getvalue() == expected


def test_a_mapped_array_that_was_cut_short_is_an_error_and_keeps_the_old_file(tmp_path):
    code = """
        import io

        def write(path, array):
            with at.sync.open_writer(path) as writer:
                writer.write(np.ones(array.shape, array.dtype))
                writer.write(array)

        class Trickle(io.RawIOBase):
            def __init__(self, data=b""):
                self.readinto = io.BytesIO(data).readinto
                self.write = lambda piece: len(bytes(piece))
                self.readable = self.writable = lambda: True

        def stored(array, dtype=None, save=np.save):
            save(file := io.BytesIO(), np.ones(array.shape, dtype or array.dtype))
            return file.getvalue()

        calls = [
            at.sync.save,
            write,
            lambda path, a: at.sync.save(path, {"a": a}, format="safetensors", checksum=True),
            lambda path, a: at.sync.save(path, {"a": a}, format="npz", compress=True),
            lambda path, a: at.sync.save(path, a, dtype="f2"),
            lambda path, a: at.sync.save(path, a[::2], dtype="c8"),
            lambda _, a: at.sync.save(Trickle(), a),
            lambda _, a: at.sync.load(Trickle(stored(a)), out=a),
            lambda _, a: at.sync.load(Trickle(stored(a, "f2")), out=a, cast=True),
            lambda _, a: at.sync.load(stored(a, save=np.savez_compressed), out=a),
        ]
        at.sync.save(path := sys.argv[1] + "/a", np.arange(3))
        for size in 2000, 25_000, 9 << 18:
            mapped = np.memmap(f"{path}{size}", "f4", "w+", shape=size)
            os.truncate(mapped.filename, 0)
            for call in calls:
                for array in mapped, np.asarray(mapped):
                    try:
                        call(path, array)
                    except OSError:
                        print(np.load(path).sum())
    """
    assert run_child(code, tmp_path).split() == ["3"] * 60
