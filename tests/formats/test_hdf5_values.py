"""HDF5's strings, rows of varying length and attributes, whole and damaged."""

import io
import json
import struct

import numpy as np
import pytest

import asyncio_tensors as at
from asyncio_tensors._formats import hdf5, hdf5_rows
from asyncio_tensors._reading import library

from ..support.arrays import assert_same, noise
from ..support.children import run_child
from ..support.peers import Ranged
from .indexes import index_of

h5py = pytest.importorskip("h5py")

WORDS = np.array([f"é{number}" * (number % 5) for number in range(300)], object)
ROWS = [noise(size, "i2", size) for size in (3, 0, 40_000, 1, 0, 7, 2)]
STORAGE = [
    {},
    {"chunks": True},
    {"compression": "gzip", "shuffle": True},
    {"compression": "lzf"},
]


def made(fill, **options):
    with h5py.File(file := io.BytesIO(), "w", **options) as root:
        fill(root)
    return file.getvalue()


def lists(rows):
    return [row.tolist() for row in rows]


@pytest.mark.parametrize("storage", STORAGE, ids=str)
@pytest.mark.parametrize("options", [{}, {"libver": "latest", "userblock_size": 512}], ids=len)
def test_strings_and_rows_of_varying_length(storage, options, monkeypatch):
    monkeypatch.setattr(hdf5_rows, "_BLOCK_ROWS", 4)
    monkeypatch.setattr(library, "_BLOCK_BYTES", 1024)

    def fill(root):
        def chunked(*chunks):
            return {**storage, "chunks": chunks} if storage else {}

        text = h5py.string_dtype()
        root.create_dataset("words", data=WORDS, dtype=text, **chunked(64))
        root.create_dataset("table", data=WORDS[:30].reshape(5, 6), dtype=text, **chunked(2, 4))
        root.create_dataset("few", (7,), text, fillvalue="?", **chunked(2))[3] = "a"
        root.create_dataset("unwritten", (2,), text, **chunked(1))
        root.create_dataset("none", (0,), text)
        rows = root.create_dataset("rows", (7,), h5py.vlen_dtype("i2"), **chunked(3))
        for number in 6, 2, 0, 5, 3:
            rows[number] = ROWS[number]
        root["rows.offsets"], root["fixed"] = np.arange(2), np.array([b"ab"])

    data = made(fill, **options)
    for source in data, Ranged(data):
        got = at.sync.load_dict(source)
        assert (got["words"].dtype.kind, got["words"].tolist()) == ("T", WORDS.tolist())
        assert got["table"].tolist() == WORDS[:30].reshape(5, 6).tolist()
        assert got["few"].tolist() == [*"???a???"]
        assert (got["unwritten"].tolist(), got["none"].tolist()) == (["", ""], [])
        assert (type(got["rows"]), lists(got["rows"])) == (at.Ragged, lists(ROWS))
        assert (got["rows.offsets"].tolist(), got["fixed"].tolist(), len(got)) == (
            [0, 1],
            [b"ab"],
            8,
        )
    with at.sync.open_archive(data) as archive:
        assert archive.read("words", region=np.s_[290:3:-41]).tolist() == [*WORDS[290:3:-41]]
        assert lists(archive.read("rows", region=np.s_[3:], dtype="f4")) == lists(ROWS[3:])


def test_a_long_row_is_read_in_slabs_and_a_compact_dataset_from_its_header(monkeypatch):
    monkeypatch.setattr("asyncio_tensors._engine.tensors._SLAB_BYTES", 10_001)

    def fill(root):
        settings = h5py.h5p.create(h5py.h5p.DATASET_CREATE)
        settings.set_layout(h5py.h5d.COMPACT)
        rows = root.create_dataset("rows", (7,), h5py.vlen_dtype("i2"), dcpl=settings)
        for number, row in enumerate(ROWS):
            rows[number] = row

    assert lists(at.sync.load(made(fill))) == lists(ROWS)


def test_values_that_look_like_the_files_own_structures():
    values = np.frombuffer(b"GCOL\1".ljust(64, b"\xff"), "u1")
    data = made(lambda root: root.create_dataset("x", data=values, chunks=(64,)))
    assert_same(at.sync.load(data), values)


@pytest.mark.parametrize("libver", ["earliest", "latest"])
def test_attributes_are_metadata(libver):
    rows = np.array([np.arange(2), np.arange(1)], h5py.vlen_dtype("i8"))
    values = {
        "scale": (np.float32(0.1), 0.1),
        "shape": (np.arange(4, dtype=">i2").reshape(2, 2), [[0, 1], [2, 3]]),
        "long": (np.arange(3000).reshape(2, 1500), np.arange(3000).reshape(2, 1500).tolist()),
        "on": (True, True),
        "names": (["a", "é"], ["a", "é"]),
        "fixed": (np.array([b"a", b"bc"]), ["a", "bc"]),
        "rows": (rows, [[0, 1], [0]]),
        "pair": (np.array((1, 2j), [("a", "u1"), ("b", "c8")]), {"a": 1, "b": [0, 2]}),
        "none": (np.zeros(0), []),
        "empty": (h5py.Empty("f4"), None),
    }

    def fill(root):
        root["g/x"], root["nothing"], root["gone"] = 1, h5py.Empty("f4"), h5py.SoftLink("/no")
        root["g/x"].attrs.update({name: value for name, (value, _) in values.items()})
        root["g"].attrs.update(unit="m", to=root["g/x"].ref)
        root.attrs["g@unit"] = "the root's"

    index = index_of(made(fill, libver=libver))
    metadata = dict(index.metadata)
    for name, (_, expected) in values.items():
        assert json.loads(metadata.pop(f"g/x@{name}")) == expected
    assert metadata == {"g@unit": "the root's", "g@unit#1": "m"}
    assert [each.split(",")[0] for each in index.skipped] == [
        "the attribute 'to' of 'g'",
        "'gone'",
        "'nothing'",
    ]
    assert not index.unreadable


def test_a_read_of_many_chunks_is_several_calls(monkeypatch):
    monkeypatch.setattr(hdf5, "_CHUNKS_PER_CALL", 8)
    data = made(lambda root: root.create_dataset("x", data=np.arange(50), chunks=(1,)))
    sizes, read = [], h5py.Dataset.__getitem__

    def counted(dataset, slices):
        sizes.append(len(values := read(dataset, slices)))
        return values

    monkeypatch.setattr(h5py.Dataset, "__getitem__", counted)
    assert_same(at.sync.load(data), np.arange(50))
    assert max(sizes) <= 8


def changed(data, at, new):
    return data[:at] + new + data[at + len(new) :]


def test_text_that_we_saved_does_not_come_as_bytes_once_its_mark_is_damaged():
    at.sync.save(file := io.BytesIO(), {"words": ["a", "b"], "x": np.arange(2)}, format="hdf5")
    data = file.getvalue().replace(b"GCOL", b"GCOX")
    with pytest.raises(at.FormatError, match=r"'words' has offsets, but .* damaged"):
        at.sync.load_dict(data)
    assert_same(at.sync.load(data, "x"), np.arange(2))


def damaged_files():
    """Each would make the HDF5 library spin, crash or take gigabytes; and the error to expect."""

    def noted(root, count=1):
        root["x"] = np.arange(2)
        root.attrs.update({f"note{number}": "hello" for number in range(count)})

    def virtual(root):
        root["x"], layout = np.arange(4), h5py.VirtualLayout((4,), "i8")
        layout[:2] = h5py.VirtualSource(".", "x", shape=(4,))[2:]
        root.create_virtual_dataset("v", layout)

    def linked(root):
        root["x"] = 1
        for number in range(200):
            root[str(number)] = root["x"]

    note, words = made(noted), made(lambda root: root.create_dataset("x", data=["hello"]))
    dense = made(lambda root: noted(root, 9), libver="latest")
    for data in note, dense:
        yield changed(data, data.index(b"GCOL") + 24, b"\xfa"), "loaded"
    yield changed(words, words.index(b"GCOL") + 24, b"\xfa"), "global heap"
    for data, result in (note, "loaded"), (words, "longer than the file"):
        reference = struct.pack("<IQI", 5, data.index(b"GCOL"), 1)
        yield changed(data, data.index(reference) + 3, b"\xff"), result
    data = made(virtual)
    yield changed(data, data.index(b".\0x\0") + 21, b"\xff\xff\xff"), "list of sources"
    _, free, start = struct.unpack_from("<3Q", note, note.index(b"HEAP") + 8)
    yield changed(note, start + free, bytes([free])), "local heap"
    data = made(linked)
    top = data.index(b"TREE\0\1")
    yield changed(data, top + 32, struct.pack("<Q", top)), "B-tree"
    data = made(lambda root: root.create_dataset("x", data=np.arange(64), scaleoffset=0))
    settings = data.index(struct.pack("<3I", 64, 0, 8))
    yield changed(data, settings + 3, b"\1"), "filter 6"


def test_damage_that_the_library_does_not_survive(tmp_path):
    files, expected = zip(*damaged_files(), strict=True)
    for number, data in enumerate(files):
        (tmp_path / str(number)).write_bytes(data)
    code = """
        import resource, signal
        signal.setitimer(signal.ITIMER_PROF, 20)
        for path in sys.argv[1:]:
            try:
                at.sync.load_dict(path)
                with at.sync.open_archive(path) as archive:
                    print("loaded" * ("note0" not in archive.metadata))
            except at.FormatError as error:
                print(error)
        print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss < 3 << 20)
    """
    *lines, small = run_child(code, *(tmp_path / str(n) for n in range(len(files)))).splitlines()
    for line, words in zip(lines, expected, strict=True):
        assert words in line
    assert small == "True"
    assert "'note0' of '/', which cannot be read" in index_of(files[0]).skipped[0]
