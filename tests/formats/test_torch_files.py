"""torch files that are built by hand. tests/models/ holds real ones against `torch.load`."""

import json
import os
import pickle
import zipfile

import anyio
import ml_dtypes
import numpy as np
import pytest

import asyncio_tensors as at
from trials.model_files import Opcodes, called, samples, tensor, torch_legacy, torch_zip

from ..support.arrays import assert_all_same, assert_same, noise
from ..support.children import run_child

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
    with pytest.warns(RuntimeWarning, match=r"'a/b' is there twice.*'s' is sparse.*'storage 2'"):
        assert_all_same(at.sync.load_dict(form(value, dict.fromkeys("012", A))), {"a/b": A})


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
