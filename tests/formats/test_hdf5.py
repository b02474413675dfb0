import gc
import io

import ml_dtypes
import numpy as np
import pytest

import asyncio_tensors as at
from asyncio_tensors._engine import tensors
from asyncio_tensors._formats import hdf5
from asyncio_tensors._reading import library

from ..support.arrays import NUMBERS, assert_all_same, assert_same, noise, random_array
from ..support.children import run_child
from ..support.peers import Drain, Ranged, cancel_when, open_under

h5py = pytest.importorskip("h5py")
pytestmark = pytest.mark.anyio

ARRAYS = {
    "small": noise(3, "i2"),
    "group/large": noise((700, 1000), "f8"),
    "group/inner/é": noise((4, 5), ">i4"),
    "tiny": noise(5, "u1"),
    "flags": noise(7, "?"),
    "scalar": np.array(1.5),
    "empty": np.zeros((0, 2), "f4"),
    "record": noise(3, [("a", "i2"), ("b", "c8")]),
}


def h5py_reads(file):
    found = {}
    with h5py.File(file) as root:
        root.visititems(
            lambda name, item: found.update({name: item[...]} if hasattr(item, "shape") else {})
        )
    return found


def by_name(arrays):
    return dict(sorted(arrays.items()))


@pytest.mark.parametrize("device", [None, "cpu:0"])
@pytest.mark.parametrize(
    "storage", [{}, {"chunks": True}, {"compression": "gzip", "shuffle": True}]
)
async def test_h5pys_files_are_read(storage, device, pool, tmp_path, monkeypatch):
    monkeypatch.setattr(tensors, "_SLAB_BYTES", 1 << 20)
    with h5py.File(tmp_path / "a", "w") as root:
        for name, array in ARRAYS.items():
            root.create_dataset(name, data=array, **(storage if array.size > 1 else {}))
    for source in (tmp_path / "a", Ranged((tmp_path / "a").read_bytes())):
        got = await at.load_dict(source, device=device, pool=pool)
        assert_all_same(by_name(got), by_name(ARRAYS))
    assert open_under(tmp_path) == []


async def test_contiguous_datasets_go_through_the_engine(tmp_path, monkeypatch):
    with h5py.File(tmp_path / "a.h5", "w", userblock_size=512) as root:
        root["x"] = ARRAYS["group/large"]
    with (tmp_path / "a.h5").open("r+b") as file:
        file.write(b"MATLAB 7.3 MAT-file")
    monkeypatch.setattr(h5py.Dataset, "__getitem__", None)
    assert_same(await at.load(tmp_path / "a.h5"), ARRAYS["group/large"])


async def test_links_strings_and_unwritten_datasets(tmp_path):
    with h5py.File(tmp_path / "other.h5", "w") as root:
        root["secret"] = np.arange(2)
    with h5py.File(tmp_path / "a.h5", "w") as root:
        root["g/x"] = np.arange(3)
        root["hard"] = root["g/x"]
        root["soft"] = h5py.SoftLink("/g/x")
        root["g/loop"] = root
        root["dangling"] = h5py.SoftLink("/nothing")
        root["circular"] = h5py.SoftLink("/circular")
        root["outside"] = h5py.ExternalLink(tmp_path / "other.h5", "secret")
        root["text"] = "of any length"
        root.create_dataset("unwritten", (2,), "i4", fillvalue=7)
        root.create_dataset("vectors", (2,), ("i2", (3,)))[...] = [[1, 2, 3], [4, 5, 6]]
        root.attrs.update(author="é", number=3)
    async with at.open_archive(tmp_path / "a.h5") as archive:
        assert list(archive.specs) == ["g/x", "hard", "soft", "text", "unwritten", "vectors"]
        assert archive.metadata == {"author": "é", "number": "3"}
        assert (await archive.read("text")).tolist() == "of any length"
        for name in ("g/x", "hard", "soft"):
            assert_same(await archive.read(name), np.arange(3))
        assert_same(await archive.read("unwritten"), np.full(2, 7, "i4"))
        assert_same(await archive.read("vectors", region=np.s_[:, 1]), np.array([2, 5], "i2"))


async def test_values_kept_in_other_files_are_refused(tmp_path):
    (tmp_path / "raw").write_bytes(bytes(8))
    with h5py.File(tmp_path / "a.h5", "w") as root:
        root.create_dataset("x", (8,), "u1", external=str(tmp_path / "raw"))
    with pytest.raises(at.FormatError, match="other files"):
        await at.load(tmp_path / "a.h5")


async def test_h5py_reads_ours(tmp_path):
    await at.save(tmp_path / "a.h5", ARRAYS, metadata={"note": "é"})
    async with at.open_writer(
        tmp_path / "b.hdf5", specs=[at.TensorSpec(n, a.dtype, a.shape) for n, a in ARRAYS.items()]
    ) as writer:
        for array in ARRAYS.values():
            await writer.write(array)
    stream = Drain()
    await at.save(stream, ARRAYS, format="hdf5")
    for file in (tmp_path / "a.h5", tmp_path / "b.hdf5", io.BytesIO(stream.data)):
        assert_all_same(by_name(h5py_reads(file)), by_name(ARRAYS))
    assert_all_same(await at.load_dict(tmp_path / "a.h5"), ARRAYS)
    with h5py.File(tmp_path / "a.h5") as root:
        assert dict(root.attrs) == {"note": "é"}


@pytest.mark.parametrize("seed", range(6))
def test_any_arrays_are_written(seed, tmp_path):
    rng = np.random.default_rng(seed)
    arrays = {f"t{index}": random_array(rng, [*NUMBERS, ">f4"]) for index in range(30)}
    specs = [at.TensorSpec(name, array.dtype, array.shape) for name, array in arrays.items()]
    with at.sync.open_writer(tmp_path / "a.h5", specs=specs) as writer:
        for array in arrays.values():
            writer.write(array)
    assert_all_same(by_name(h5py_reads(tmp_path / "a.h5")), by_name(arrays))


async def test_the_name_and_value_layout_goes_both_ways(tmp_path):
    arrays = {f"input{11 - index}": np.full(2, index, "f4") for index in range(11)}
    arrays["op:1"] = np.arange(3)
    await at.save(tmp_path / "a.h5", arrays, layout="one")
    names = [name if ":" in name else name + ":0" for name in arrays]
    with h5py.File(tmp_path / "a.h5") as root:
        assert list(root) == ["name", "value"]
        for index, (name, array) in enumerate(zip(names, arrays.values(), strict=True)):
            assert_same(root[f"value/{index}"][...], array)
            attribute = root["name"].attrs.get_id(str(index))
            kind, stored = attribute.get_type(), np.empty((), f"S{len(name)}")
            assert (kind.get_strpad(), kind.get_size()) == (h5py.h5t.STR_NULLTERM, len(name))
            attribute.read(stored, mtype=kind)
            assert stored == name.encode()
    got = await at.load_dict(tmp_path / "a.h5")
    assert_all_same(got, dict(zip(names, arrays.values(), strict=True)))
    with h5py.File(tmp_path / "a.h5", "r+") as root:
        del root["name"]
    assert list(await at.load_dict(tmp_path / "a.h5")) == [f"value/{index}" for index in range(12)]


@pytest.mark.parametrize(
    ("arrays", "cause"),
    [
        ({"x": np.zeros(1, ml_dtypes.bfloat16)}, "bfloat16"),
        ({"x": np.zeros(1, "U2")}, "U2"),
        ({"/x": np.zeros(1)}, "path"),
        ({"a": np.zeros(1), "a/b": np.zeros(1)}, "hold 'a/b'"),
    ],
)
async def test_what_it_cannot_hold_is_refused(arrays, cause, tmp_path):
    with pytest.raises(ValueError, match=cause):
        await at.save(tmp_path / "a.h5", arrays)
    assert list(tmp_path.iterdir()) == []


def compressed():
    with h5py.File(file := io.BytesIO(), "w") as root:
        root.create_dataset("x", data=noise(1 << 20), compression="gzip", chunks=(1 << 18,))
    return bytearray(file.getvalue())


async def test_damage_is_a_format_error():
    with pytest.raises(at.TruncatedError):
        await at.load(compressed()[:-1])
    data = compressed()
    data[-1000] ^= 1
    with pytest.raises(at.FormatError, match=r"bytearray.*'x'"):
        await at.load(data)


async def test_a_dataset_with_a_damaged_header_is_not_passed_over():
    with h5py.File(file := io.BytesIO(), "w") as root:
        root["x"], root["y"] = np.arange(2), np.arange(3)
        address = h5py.h5o.get_info(root["y"].id).addr
    data = bytearray(file.getvalue())
    data[address] ^= 0xFF
    with pytest.raises(at.FormatError, match="'y' cannot be read"):
        await at.load_dict(data)
    assert_same(await at.load(data, "x"), np.arange(2))


def test_a_damaged_attribute_does_not_end_the_process(tmp_path):
    with h5py.File(file := io.BytesIO(), "w") as root:
        root["x"], root.attrs["note"] = np.arange(2), "text"
    string_type = b"\x19\x01\x01\0\x10"
    assert file.getvalue().count(string_type) == 1
    (tmp_path / "a").write_bytes(file.getvalue().replace(string_type, b"\x19\x0f\0\0\x10"))
    assert run_child("print(at.sync.load(sys.argv[1]))", tmp_path / "a") == "[0 1]"


@pytest.mark.parametrize(
    ("size", "start", "format"),
    [
        (512, b"", None),
        (1 << 16, b"<?xml", None),
        (1024, b"a note", None),
        (512, b"PK\3\4", "hdf5"),
        (512, b'{"a": 1}', "hdf5"),
    ],
)
async def test_a_user_block_is_passed_over(size, start, format, tmp_path):
    with h5py.File(path := tmp_path / "a", "w", userblock_size=size) as root:
        root["x"] = np.arange(3)
    with path.open("r+b") as file:
        file.write(start)
    if format:
        with pytest.raises(at.FormatError):
            await at.load(path)
    assert_same(await at.load(path, format=format), np.arange(3))


@pytest.mark.parametrize(("format", "cause"), [("hdf5", "signature"), (None, "not a tensor file")])
async def test_a_user_block_with_nothing_behind_it_is_refused(format, cause):
    with pytest.raises(at.FormatError, match=cause):
        await at.load(bytes(5000), format=format)


async def test_names_that_are_not_utf8_stay_apart():
    with h5py.File(file := io.BytesIO(), "w", track_order=True) as root:
        root[b"caf\xe9"], root[b"caf\xe8"] = 1, 2
        root.attrs["fixed"], root.attrs["free"] = np.bytes_(b"\xe9"), b"\xe8"
    assert await at.load_dict(file.getvalue()) == {r"caf\xe9": 1, r"caf\xe8": 2}
    async with at.open_archive(file.getvalue()) as archive:
        assert archive.metadata == {"fixed": r"\xe9", "free": r"\xe8"}


def with_unknown_filter():
    with h5py.File(file := io.BytesIO(), "w") as root:
        dataset = root.create_dataset("x", (4,), "u1", compression=300, allow_unknown_filter=True)
        dataset.id.write_direct_chunk((0,), b"abcd")
    return file.getvalue()


async def test_a_filter_that_is_not_installed_is_named():
    with pytest.raises(at.FormatError, match=r"tensor 'x'.*filter 300, which is not installed"):
        await at.load(with_unknown_filter())


async def test_a_metadata_value_that_it_cannot_hold_is_refused():
    with pytest.raises(ValueError, match="NUL in metadata 'note'"):
        await at.save(io.BytesIO(), np.zeros(1), format="hdf5", metadata={"note": "a\0b"})


@pytest.mark.parametrize("key", ["", "a\0b"])
async def test_a_metadata_key_that_it_cannot_hold_is_refused(key):
    with pytest.raises(ValueError, match="attribute"):
        await at.save(io.BytesIO(), np.zeros(1), format="hdf5", metadata={key: "x"})


@pytest.mark.parametrize("limit", [20_000, 600_000])
async def test_cancelling_frees_h5py_from_a_stalled_source(limit):
    source = Ranged(compressed(), limit)
    await cancel_when(lambda: source.stalled, at.load, source)
    assert_same(await at.load(compressed()), noise(1 << 20))


def test_many_files_are_read_at_once_from_sources_that_need_a_loop(tmp_path):
    (tmp_path / "a").write_bytes(compressed())
    script = """
        import faulthandler, pathlib
        faulthandler.dump_traceback_later(60, exit=True)
        data = pathlib.Path(sys.argv[1]).read_bytes()

        class Foreign(io.BytesIO):
            pass

        async def main():
            print(len(await asyncio.gather(*[at.load(Foreign(data)) for _ in range(24)])))

        asyncio.run(main())
    """
    assert run_child(script, tmp_path / "a") == "24"


async def test_no_handle_of_h5pys_is_left_for_a_loop_to_drop():
    def handles():
        gc.collect()
        return sum(issubclass(type(each), h5py.HLObject) for each in gc.get_objects())

    data = compressed()
    data[-1000] ^= 1
    before = handles()
    async with at.open_archive(data) as archive:
        with pytest.raises(at.FormatError) as reading:
            await archive.read("x")
    with pytest.raises(at.FormatError) as writing:
        await at.save(io.BytesIO(), {"g/x": np.zeros(1, "U2")}, format="hdf5")
    assert handles() == before, (archive, reading, writing)


async def test_no_handle_is_left_in_an_error_that_another_replaced():
    def handles():
        gc.collect()
        return sum(issubclass(type(each), h5py.h5d.DatasetID) for each in gc.get_objects())

    data, before = with_unknown_filter(), handles()
    with pytest.raises(at.FormatError) as caught:
        await at.load(data)
    assert handles() == before, caught


@pytest.mark.parametrize(
    "ending",
    [
        "archive = at.sync.open_archive(data).__enter__()",
        "try: at.sync.load(data[:-1])\nexcept at.TruncatedError as error: kept = error",
    ],
)
def test_the_process_exits_cleanly_whatever_is_left(ending, tmp_path):
    (tmp_path / "a").write_bytes(compressed())
    script = "import ctypes, pathlib\ndata = pathlib.Path(sys.argv[1]).read_bytes()\n" + ending
    never_freed = "\nctypes.pythonapi.Py_IncRef(ctypes.py_object(dict(vars())))\nprint('end')"
    assert run_child(script + never_freed, tmp_path / "a") == "end"


@pytest.mark.parametrize("chunks", [None, (2,)])
@pytest.mark.parametrize("dtype", ["bfloat16", "float8_e4m3fn"])
async def test_keras_names_the_dtype_of_opaque_bytes(tmp_path, dtype, chunks):
    values = np.array([1.5, 2.5, -3], dtype)
    with h5py.File(tmp_path / "a.h5", "w") as root:
        opaque = values.view(f"V{values.itemsize}")
        root.create_dataset("w", data=opaque, chunks=chunks).attrs["dtype"] = dtype
    assert_same(await at.load(tmp_path / "a.h5"), values)


async def test_a_virtual_dataset_is_read_only_within_its_file(tmp_path):
    with h5py.File(path := tmp_path / "a.h5", "w") as root:
        root["base"], root["link"] = np.arange(3), h5py.ExternalLink("b.h5", "/base")
        for name, source in {"view": "base", "nested": "view", "out": "link", "o": "o"}.items():
            layout = h5py.VirtualLayout((3,), "i8")
            layout[:] = h5py.VirtualSource(".", source, shape=(3,))
            root.create_virtual_dataset(name, layout)
    for source in path, Ranged(path.read_bytes()):
        async with at.open_archive(source) as archive:
            assert_same(await archive.read("nested"), np.arange(3))
            assert "other files" in archive.unreadable["out"]
            assert "circle" in archive.unreadable["o"]


@pytest.mark.parametrize("libver", ["earliest", "latest"])
async def test_a_source_is_fetched_while_h5py_is_free(tmp_path, monkeypatch, libver):
    """With tiny blocks, nearly every call of h5py misses bytes, and is made again."""
    monkeypatch.setattr(library, "_BLOCK_BYTES", 128)
    monkeypatch.setattr(hdf5, "_RETRIED_BYTES", 500)
    arrays = {f"g{n % 3}/d{n}": noise((40, 30), ">i2", n) for n in range(20)}
    with h5py.File(path := tmp_path / "a.h5", "w", libver=libver) as root:
        root.attrs["note"] = "any"
        for n, (name, array) in enumerate(arrays.items()):
            options = {"chunks": (7, 11), "compression": [None, "gzip"][n % 2]} if n % 4 else {}
            root.create_dataset(name, data=array, **options)
        root["soft"], arrays["soft"] = h5py.SoftLink("g1/d1"), arrays["g1/d1"]

    class Source:
        size = len(data := path.read_bytes())

        async def read_ranges(self, ranges):
            assert h5py.h5t.py_create(np.dtype("f4")).get_size() == 4  # this takes h5py's lock
            for offset, view in ranges:
                view[:] = self.data[offset : offset + len(view)]

    async with at.open_archive(Source()) as archive:
        assert archive.metadata == {"note": "any"}
        assert_same(
            await archive.read("soft", region=np.s_[::-3, 5::4]), arrays["soft"][::-3, 5::4]
        )
    assert_all_same(by_name(await at.load_dict(Source())), by_name(arrays))


def test_a_cancelled_save_has_left_h5py_before_the_exit(tmp_path):
    code = """
        from asyncio_tensors._formats import hdf5_skeleton

        began, calls, reserve = threading.Event(), [], hdf5_skeleton._reserve

        def counted(*arguments, **options):
            began.set()
            calls.append(None)
            return reserve(*arguments, **options)

        async def main():
            data = {f"t{i}": np.ones(3) for i in range(50_000)}
            task = asyncio.create_task(at.save(sys.argv[1], data))
            await asyncio.to_thread(began.wait)
            task.cancel()
            await asyncio.wait([task])
            stacks = [traceback.walk_stack(frame) for frame in sys._current_frames().values()]
            inside = any("hdf5" in f.f_code.co_filename for stack in stacks for f, _ in stack)
            print(task.cancelled(), inside, len(calls) < len(data))

        import traceback
        hdf5_skeleton._reserve = counted
        asyncio.run(main())
    """
    assert run_child(code, tmp_path / "a.h5") == "True False True"
