"""torch files that are built by hand. tests/models/ holds real ones against `torch.load`."""

import argparse
import collections
import enum
import io
import json
import os
import pickle
import tarfile
import zipfile

import anyio
import ml_dtypes
import numpy as np
import pytest

import asyncio_tensors as at
from trials.model_files import (
    Opcodes,
    called,
    inline,
    numbered,
    opcodes,
    samples,
    tar,
    tensor,
    torch_legacy,
    torch_tar,
    torch_zip,
)

from ..support.arrays import assert_all_same, assert_same, noise
from ..support.children import run_child
from .indexes import index_of

A = np.arange(24, dtype="f4")
EXPECTED = {
    "model/w": A,
    "model/b": np.arange(6, dtype="i2").reshape(2, 3),
    "views/0": np.ndarray((3, 2, 2), "f4", A, 8, (4, 48, 12)),
    "views/1": np.ndarray((2, 3), "f4", A, 20, (4, 0)),
}
FORMS = {
    "zip": torch_zip,
    "big-endian": lambda *args: torch_zip(*args, order="big"),
    "deflated": lambda *args: torch_zip(*args, method=zipfile.ZIP_DEFLATED),
    "both": lambda *args: torch_zip(*args, order="big", method=zipfile.ZIP_DEFLATED),
    "legacy": torch_legacy,
}


@pytest.fixture(params=FORMS)
def form(request):
    return FORMS[request.param]


@pytest.mark.parametrize("device", [None, "cpu:0"])
def test_every_call_reads_them(form, device, tensor_server):
    data = form(*samples())
    for source in data, tensor_server.put("a.pt", data):
        tensors = at.sync.load_dict(source, device=device)
        assert_all_same(tensors, EXPECTED)
        assert not np.shares_memory(tensors["model/w"], tensors["views/0"])
        with at.sync.open_reader(source, device=device) as reader:
            assert_all_same(dict(reader), EXPECTED)
        with at.sync.open_archive(source, format="torch") as archive:
            assert (archive.format, archive.unreadable) == ("torch", {})
            for name, array in EXPECTED.items():
                part = archive.read(name, region=np.s_[::-2], device=device, dtype="f8")
                assert_same(part, array[::-2].astype("f8"))


def test_random_views_of_one_storage(form):
    rng, storage = np.random.default_rng(0), noise(400_000, ml_dtypes.bfloat16)
    value, expected = {}, {}
    for number in range(60):
        shape = [int(size) for size in rng.integers(1, 30, rng.integers(4))]
        steps = [int(rng.choice([0, 1, 2, 29, 900, 4000])) for _ in shape]
        value[f"t{number}"] = tensor("0", storage, shape, steps, offset := int(rng.integers(999)))
        strides = [2 * step for step in steps]
        expected[f"t{number}"] = np.ndarray(shape, storage.dtype, storage, 2 * offset, strides)
    assert_all_same(at.sync.load_dict(form(value, {"0": storage})), expected)


def test_a_bare_tensor_is_arr_0(form):
    data = form(tensor("0", A), {"0": A})
    assert_all_same(at.sync.load_dict(data), {"arr_0": A})
    assert_same(at.sync.load(data), A)


@pytest.mark.slow
def test_nothing_is_imported_or_called(form, tmp_path):
    made = str(tmp_path / "made")
    value = {"evil": called("os", "mkdir", made), "odd": called("this", "s"), "w": tensor("0", A)}
    (path := tmp_path / "a.pt").write_bytes(form(value, {"0": A}))
    code = "print(list(at.sync.load_dict(sys.argv[1])), {'torch', 'this'} & set(sys.modules))"
    assert run_child(code, path) == "['w'] set()"
    assert not os.path.exists(made)


@pytest.mark.parametrize("name", ["model/w", "views/0", "views/1"])
@pytest.mark.parametrize("device", [None, "cpu:0"])
def test_a_flipped_bit_is_found_through_any_view(name, device):
    data = bytearray(torch_zip(*samples()))
    data[data.index(A.tobytes()) + 95] ^= 1
    with pytest.raises(at.ChecksumError, match=name):
        at.sync.load(data, name, device=device)
    assert_same(at.sync.load(data, "model/b"), EXPECTED["model/b"])


def test_a_damaged_pickle_is_found():
    data = torch_zip(*samples()).replace(b"views", b"viewz")
    with pytest.raises(at.ChecksumError, match=r"data\.pkl"):
        at.sync.load_dict(data)


def test_a_file_that_is_cut_anywhere_is_refused(form):
    data = form(*samples())
    for size in range(10, len(data), 7):
        with pytest.raises(at.TruncatedError):
            at.sync.load_dict(data[:size])


def test_a_view_past_its_storage_is_unreadable(form):
    data = form({"bad": tensor("0", A, (5,), (6,)), "good": tensor("0", A)}, {"0": A})
    with pytest.raises(at.FormatError, match=r"'bad' is damaged: it reaches byte 100 of .* 96"):
        at.sync.load_dict(data)
    assert_same(at.sync.load(data, "good"), A)


def test_what_is_skipped_is_named(form):
    sparse = called("torch._utils", "_rebuild_sparse_tensor", None, (tensor("1", A),))
    value = {"a": {"b": tensor("0", A)}, "a/b": tensor("0", A, (1,), (1,)), "s": sparse}
    value[tensor("2", A)] = "a tensor as a key"
    with at.sync.open_archive(form(value, dict.fromkeys("012", A))) as archive:
        assert_same(archive.read("a/b"), A)
        assert list(archive.unreadable) == ["a/b", "s", "storage 2"]


def test_a_list_that_holds_itself(form):
    value = Opcodes(b"]q\1(h\1" + tensor("0", A) + b"e")
    assert_all_same(at.sync.load_dict(form(value, {"0": A})), {"1": A})


def test_expansion_is_bounded_but_can_be_allowed():
    data = torch_zip(tensor("0", A, (2**31, 2), (0, 1)), {"0": A})
    with pytest.raises(at.LimitError, match=f"max_tensor_bytes={2**34}"):
        at.sync.load_dict(data)
    limits = at.Limits(max_tensor_bytes=2**34)
    assert_same(at.sync.load(data, region=-1, limits=limits), A[:2])


def test_other_formats_and_pickles_are_told_apart(tmp_path):
    with pytest.raises(at.FormatError, match="expected npz, found torch"):
        at.sync.load_dict(torch_zip(*samples()), format="npz")
    np.savez(tmp_path / "a.npz", A)
    with pytest.raises(at.FormatError, match="expected torch"):
        at.sync.load_dict(tmp_path / "a.npz", format="torch")
    with pytest.raises(at.FormatError, match=r"a pickle, .*not one .*torch\.save"):
        at.sync.load_dict(pickle.dumps({"weights": [1, 2]}))
    with pytest.raises(ValueError, match="read, but not written"):
        at.sync.save(tmp_path / "a.pt", A, format="torch")


def test_a_folder_of_shards(form, tmp_path, tensor_server):
    tensors, files = {"a": A, "b": A + 1}, {}
    for number, (name, array) in enumerate(tensors.items(), 1):
        files[name] = f"pytorch_model-0000{number}-of-00002.bin"
        (tmp_path / files[name]).write_bytes(form({name: tensor("0", array)}, {"0": array}))
    (tmp_path / "pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": files}))
    (tmp_path / "training_args.bin").write_bytes(form(None, {}))
    urls = [tensor_server.put(f"m/{path.name}", path.read_bytes()) for path in tmp_path.iterdir()]
    for folder in tmp_path, urls[0].rpartition("/")[0] + "/":
        assert_all_same(at.sync.load_dict(folder), tensors)
    at.sync.save(tmp_path / "model.safetensors", {"c": A})
    assert list(at.sync.load_dict(tmp_path)) == ["c"]


@pytest.mark.parametrize("shuffle", [False, True])
def test_views_are_columns_of_a_dataset(form, tmp_path, shuffle):
    steps = {"id": (1,), "gaps": (6, 1), "turned": (1, 4), "same": (0, 1), "overlapping": (1, 1)}
    value = {name: tensor("0", A, (4, 3)[: len(each)], each) for name, each in steps.items()}
    (path := tmp_path / "a.pt").write_bytes(form(value, {"0": A}))
    [batch] = anyio.run(at.Dataset.scan, path).iter_batches(4, shuffle=shuffle)
    rows = batch["id"].astype(int)
    assert_all_same(batch, {name: each[rows] for name, each in at.sync.load_dict(path).items()})


@pytest.mark.parametrize("first", [torch_zip, torch_legacy])
@pytest.mark.parametrize("second", [torch_zip, torch_legacy])
@pytest.mark.parametrize("size", [1, 20_000])
def test_files_back_to_back_are_refused(first, second, size):
    values = np.ones(size, "f4")
    data = first(*samples()) + second(tensor("0", values), {"0": values})
    for source in data, io.BytesIO(data):
        with pytest.raises(at.FormatError, match="two saves to one file"):
            at.sync.load_dict(source)


def with_members(data, members):
    with zipfile.ZipFile(file := io.BytesIO(data), "a") as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return file.getvalue()


def test_two_checkpoints_in_one_zip_are_refused():
    data = with_members(torch_zip(*samples()), {"critic/data.pkl": pickle.dumps({})})
    with pytest.raises(at.FormatError, match="2 torch checkpoints, in 'archive/', 'critic/'"):
        at.sync.load_dict(data)


def test_other_members_of_its_zip_are_reported():
    names = ["notes.txt", "archive/data/9", "more.npy", "__MACOSX/archive/._data.pkl"]
    index = index_of(with_members(torch_zip(tensor("0", A), {"0": A}), dict.fromkeys(names, "x")))
    assert index.skipped == ["member 'notes.txt'", "member 'archive/data/9'"]
    assert list(index.left_out) == ["more.npy"]


NUMPY = {
    "plain": noise((40, 50), "f8"),
    "fortran": np.asfortranarray(noise((3, 4), "i2")),
    "turned": noise((2, 3, 4), "u1").transpose(1, 0, 2),
    "swapped": noise(3, ">u4"),
    "long": noise(300_000, "u1"),
    "scalar": np.array(2.5),
    "empty": np.zeros((0, 3), "c8"),
    "flags": noise(5, "?"),
    "words": np.array(["a", "éé"]),
    "times": np.arange(3).astype("M8[10ms]"),
    "brain": noise(3, ml_dtypes.bfloat16),
    "table": noise(3, [("a", "i2"), ("b", "f4", (2,))]),
}


@pytest.mark.parametrize("protocol", range(2, 6))
@pytest.mark.parametrize("form", [torch_zip, torch_legacy])
def test_numpy_arrays_in_the_pickle(form, protocol):
    data = form({"w": tensor("0", A), "n": inline(NUMPY, protocol)}, {"0": A})
    expected = {"w": A, **{f"n/{name}": array for name, array in NUMPY.items()}}
    assert_all_same(tensors := at.sync.load_dict(data), expected)
    assert all(each.flags.writeable for each in tensors.values())
    with at.sync.open_reader(data) as reader:
        assert_all_same(dict(reader), expected)
    part = at.sync.load(data, "n/fortran", region=np.s_[::-2, 1:], dtype="f4", device="cpu:0")
    assert_same(part, NUMPY["fortran"][::-2, 1:].astype("f4"))


@pytest.mark.parametrize("values", [b"\xff\0", "é".encode()])
def test_a_numpy_array_of_python_2(values):
    kind = called("numpy", "dtype", "u1", 0, 1) + opcodes((3, "|", None, None, None, -1, -1, 0))
    state = 1, (2,), Opcodes(kind + b"b"), False, Opcodes(b"U\2" + values)
    array = Opcodes(called("numpy.core.multiarray", "_reconstruct") + opcodes(state) + b"b")
    assert at.sync.load(torch_legacy(array, {})).tobytes() == values


def test_numpy_arrays_that_cannot_be_read_are_named():
    arrays = {
        "objects": np.array([None]),
        "masked": np.ma.array([1, 2], mask=[0, 1]),
        "nested": np.zeros(1, [("a", [("b", "u1")])]),
        "damaged": np.zeros(77, "u1"),
    }
    index = index_of(torch_zip(Opcodes(inline(arrays).replace(b"KM\x85", b"KN\x85")), {}))
    assert [name in why for name, why in index.unreadable.items()] == [True] * 4


class Side(enum.Enum):
    LEFT = 1


@pytest.mark.parametrize(
    ("key", "name"),
    [
        (np.int64(7), "7"),
        (np.float32(0.1), "0.1"),
        (np.str_("cat"), "cat"),
        (np.True_, "True"),
        (b"raw\xff", r"raw\xff"),
        (2**130, str(2**130)),
        ((3, "a", np.uint8(1)), "(3, 'a', 1)"),
        (Side.LEFT, "Side(1)"),
        (object(), "<key 0>"),
    ],
    ids=lambda each: each if type(each) is str else "",
)
def test_a_key_is_never_taken_for_its_position(key, name):
    index = index_of(torch_zip({inline(key): tensor("0", A)}, {"0": A}))
    assert [each.name for each in index.tensors] == [name]
    assert index.skipped == ["'<key 0>', whose key is an object"] * (name == "<key 0>")


@pytest.mark.parametrize("protocol", [2, 4])
def test_plain_values_are_metadata(form, protocol):
    shared = {"lr": 0.1}
    values = {
        "epoch": 7,
        "note": "é",
        "best": np.float32(0.3),
        "args": argparse.Namespace(sizes=(1, 2), resume=None, seen={3}),
        "groups": [shared, collections.OrderedDict(on=True)],
        "again": shared,
        "milestones": collections.Counter([30]),
        "window": collections.deque([1.5], 4),
        "none": {},
        "mixed": [1, np.ones(1), b"raw"],
        "path": range(3),
    }
    index = index_of(form(inline(values, protocol), {}))
    assert index.metadata == {
        "epoch": "7",
        "note": "é",
        "best": "0.3",
        "args/sizes": "[1, 2]",
        "args/resume": "null",
        "args/seen": "[3]",
        "groups": '[{"lr": 0.1}, {"on": true}]',
        "again/lr": "0.1",
        "milestones/30": "1",
        "window": "[1.5]",
        "none": "{}",
        "mixed/0": "1",
    }
    assert [each.split(",")[0] for each in index.skipped] == ["'mixed/2'", "'path'"]
    assert (index.unreadable, index.tensors[0].name) == ({}, "mixed/1")


def test_no_value_takes_the_name_of_another_or_of_a_mark():
    value = {"a/b": 1, "a": {"b": 2}, "asyncio_tensors.text.w": "w", "w": tensor("0", A)}
    data = torch_zip(value, {"0": A})
    assert index_of(data).metadata == {
        "a/b": "1",
        "a/b#1": "2",
        "/asyncio_tensors.text.w": "w",
    }
    assert_all_same(at.sync.load_dict(data), {"w": A})


def test_values_that_repeat_without_end_are_reported_and_stop_no_tensor():
    value = {"w": tensor("0", A), "v": Opcodes(b"K\1" + b"q\0h\0\x86" * 40)}
    index = index_of(torch_zip(value, {"0": A}))
    assert (len(index.tensors), index.unreadable) == (1, {})
    assert "repeat too many times" in index.skipped[0]


def test_every_call_reads_a_tar_of_torchs_first_format(tensor_server):
    tensors = {5: (1, (2, 3), (1, 2), 1), 6: (2, (2,), (1,), 1)}
    data = torch_tar({"a": numbered(5), "b": [numbered(6)]}, {1: A}, tensors, [(2, 1, 10, 5)])
    for source in data, tensor_server.put("a.pth", data):
        expected = {"a": A[1:7].reshape(3, 2).T, "b/0": A[11:13]}
        assert_all_same(at.sync.load_dict(source, format="torch"), expected)
    for size in range(300, len(data.rstrip(b"\0")), 97):
        with pytest.raises(at.FormatError):
            at.sync.load_dict(data[:size])


@pytest.mark.parametrize("format", [tarfile.PAX_FORMAT, tarfile.GNU_FORMAT])
def test_a_tar_around_a_torch_file(form, format):
    long = "tokenizer" * 12
    data = tar({f"./{long}": b"a b", "./model_weights.ckpt": form(*samples())}, format)
    assert_all_same(at.sync.load_dict(data), EXPECTED)
    assert index_of(data).skipped[-1] == f"member '{long}'"


ONE = torch_zip(tensor("0", A), {"0": A})


@pytest.mark.parametrize(
    "data",
    [
        tar({"a": b"text", "b": b""}),
        tar({"a": ONE, "b": ONE}),
        tar({"a": ONE}) + tar({"b": ONE}),
        tar({"a": ONE, "b": b"\x93NUMPY\1\0\0\0"}),
        tar({"a": ONE, "b": b"", **dict.fromkeys(map(str, range(1000)), b"")}),
    ],
    ids=["text", "two", "back to back", "npy", "many"],
)
def test_any_other_tar_is_listed(data):
    with pytest.raises(at.FormatError, match=r"a tar archive of 'a', 'b'.*unpack"):
        at.sync.load_dict(data)
