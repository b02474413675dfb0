"""What a file holds and a call does not give is an error, in every call and in every format."""

import asyncio
import io
import json
import os
import resource
import zipfile

import h5py
import numpy as np
import pytest
import safetensors.numpy

import asyncio_tensors as at

from ..cli.conftest import cli  # noqa: F401
from ..support.arrays import assert_all_same, assert_same, npy
from ..support.peers import open_under

W = np.array([1.5, 2.5], "f4")


def hdf5(folder):
    with h5py.File(folder / "other.h5", "w") as root:
        root["w"] = 2 * W
    with h5py.File(path := folder / "a.h5", "w") as root:
        root["w"] = W
        int24 = h5py.h5t.STD_I32LE.copy()
        int24.set_precision(24)
        int24.set_size(3)
        h5py.h5d.create(root.id, b"int24", int24, h5py.h5s.create_simple((2,)))
        root["table"] = np.array([(1.5, "a")], [("value", "f4"), ("label", h5py.string_dtype())])
        root.create_dataset("ragged", (1, 1), h5py.vlen_dtype("f4"))
        root["outside"] = h5py.ExternalLink("other.h5", "/")
        root["through"] = h5py.SoftLink("/outside/w")
    return path, ["int24", "outside", "ragged", "table", "through"]


def npz(folder):
    with zipfile.ZipFile(path := folder / "a.npz", "w") as archive:
        archive.writestr("w.npy", npy(W, 2 * W))
    return path, ["w.npy"]


def shards(folder, weight_map=None):
    (folder := folder / "ck").mkdir()
    safetensors.numpy.save_file(
        {"w": W, "head": 2 * W}, folder / "model-00001-of-00001.safetensors"
    )
    names = dict.fromkeys(weight_map or ["w"], "model-00001-of-00001.safetensors")
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": names}))
    return folder, ["head"]


def read_all(source, **options):
    with at.sync.open_reader(source, **options) as reader:
        return dict(reader)


def scan_all(source):
    return next(iter(asyncio.run(at.Dataset.scan(source)).iter_batches(9)))


CALLS = [at.sync.load_dict, read_all, lambda source: {"w": at.sync.load(source)}]


@pytest.mark.parametrize("call", CALLS)
@pytest.mark.parametrize("make", [hdf5, npz, shards])
def test_a_call_for_everything_raises_with_the_names(tmp_path, make, call):
    source, names = make(tmp_path)
    with pytest.raises(at.FormatError, match=".*".join(map(repr, names)) + ".*to read the rest"):
        call(source)


def objects(folder):
    np.savez(path := folder / "a.npz", objects=np.array([{}]), w=W)
    return path, ["objects"]


@pytest.mark.parametrize("make", [hdf5, npz, shards, objects])
def test_the_rest_is_read_when_that_is_asked_for(tmp_path, cli, make):  # noqa: F811
    source, names = make(tmp_path)
    for call in at.sync.load_dict, read_all:
        assert_all_same(call(source, skip_unreadable=True), {"w": W})
        with pytest.raises((KeyError, at.FormatError), match=names[0]):
            call(source, names=names, skip_unreadable=True)
    cli("verify", source).failed(repr(names[0]), "--allow-loss", status=1)
    assert "not verified" in cli("verify", source, "--allow-loss").succeeded().out
    for command in ["diff", source, source], ["convert", source, "out.safetensors"]:
        cli(*command).failed(repr(names[0]), "--allow-loss")
        cli(*command, "--allow-loss").succeeded()
    assert cli("diff", source, "out.safetensors", "--only", "w").out == "identical: 1 tensor\n"


@pytest.mark.parametrize("make", [hdf5, npz, shards])
def test_a_call_by_name_works_or_gives_the_reason(tmp_path, make):
    source, names = make(tmp_path)
    assert_all_same(at.sync.load_dict(source, ["w"]), {"w": W})
    with at.sync.open_archive(source) as archive:
        assert (list(archive.specs), list(archive.unreadable)) == (["w"], names)
        for name, reason in archive.unreadable.items():
            for read in archive.read, lambda name: at.sync.load(source, name):
                with pytest.raises(KeyError) as caught:
                    read(name)
                assert reason in caught.value.args[0]


def test_resharding_in_place_refuses_to_destroy_a_tensor(tmp_path, cli):  # noqa: F811
    folder, _ = shards(tmp_path)
    assert "unreadable: head" in cli("info", folder).out
    cli("convert", folder, folder, "--shard-size", "1GB").failed("'head'")
    assert "'head'" in cli("convert", folder, "b.npz").err
    cli("convert", folder, folder, "--shard-size", "1GB", "--exclude", "head").succeeded()
    assert_all_same(at.sync.load_dict(folder), {"w": W})


def test_an_index_entry_that_its_shard_lacks_is_unreadable_alone(tmp_path, cli):  # noqa: F811
    folder, _ = shards(tmp_path, ["ghost", "w", "head"])
    for call in at.sync.load_dict, scan_all:
        with pytest.raises(at.FormatError, match="'ghost' is not in the shard"):
            call(folder)
    assert "unreadable: ghost" in cli("info", folder).succeeded().out
    cli("convert", folder, "b.npz", "--exclude", "ghost").succeeded()
    assert_all_same(dict(np.load("b.npz")), {"w": W, "head": 2 * W})
    cli("verify", folder).failed("'ghost'", status=1)


@pytest.mark.parametrize("data", [safetensors.numpy.save({"w": W}), npy(W)], ids=["st", "npy"])
def test_padding_is_no_loss(tmp_path, cli, data):  # noqa: F811
    for size in len(data) + 63, 512, 4096:
        (path := tmp_path / "a").write_bytes(data.ljust(size, b"\0"))
        for call in CALLS:
            assert_same(*call(path).values(), W)
            assert_same(*call(bytearray(data + bytes(3 << 20))).values(), W)
        cli("verify", path).failed("bytes follow", status=1)
        cli("convert", path, "b.npz").succeeded()


@pytest.mark.parametrize(
    ("values", "kept", "count"), [(992, 50, 100), (992, 1, 2), (32, 15, 16), (3, 1, 2)]
)
def test_npy_records_that_became_zeros_are_not_padding(tmp_path, cli, values, kept, count):  # noqa: F811
    record = npy(np.ones(values, "f4"))
    data = (record * kept).ljust(len(record) * count, b"\0")
    (path := tmp_path / "a.npy").write_bytes(data)
    for call in scan_all, *(CALLS if kept == 1 else CALLS[:2]):
        with pytest.raises(at.FormatError, match=f"zeros follow .* {len(record) * kept:,}"):
            call(path)
    for call in at.sync.load_dict, read_all:
        assert len(call(path, skip_unreadable=True)) == kept
    assert "zeros follow" in cli("info", path).succeeded().out
    cli("convert", path, path, "--allow-loss").failed("the target is the source", "zeros follow")
    assert path.read_bytes() == data
    cli("convert", path, "b.npy").failed("zeros follow", "--allow-loss")
    cli("convert", path, "b.npy", "--allow-loss").succeeded()
    assert (tmp_path / "b.npy").read_bytes() == record * kept


def test_messages_that_became_zeros_are_not_padding(tmp_path):
    message = safetensors.numpy.save({"w": np.ones(500)})
    (path := tmp_path / "feed").write_bytes(2 * message + bytes(len(message)))
    with at.sync.open_reader(path) as reader, pytest.raises(at.FormatError):
        list(reader.messages())


@pytest.mark.parametrize("tail", [b"signed", bytes(3 << 20) + b"!"], ids=["near", "far"])
def test_other_bytes_after_the_last_tensor(tmp_path, cli, tail):  # noqa: F811
    (path := tmp_path / "a").write_bytes(data := safetensors.numpy.save({"w": W}) + tail)
    for call in CALLS:
        with pytest.raises(at.FormatError, match=f"bytes follow.*found {len(data):,}"):
            call(path)
        assert_same(*call(data).values(), W)  # a buffer's spare room
    assert_same(at.sync.load(path, "w"), W)
    for call in at.sync.load_dict, read_all:
        assert_all_same(call(path, skip_unreadable=True), {"w": W})
    with at.sync.open_archive(path) as archive:
        assert "bytes follow" in archive.unreadable["<trailing bytes>"]
    for source in path, "-":
        cli("convert", source, "b.npz", stdin=data).failed("bytes follow", "--allow-loss")
    assert not os.path.exists("b.npz")
    cli("convert", path, path, "--format", "npz", "--allow-loss").failed("the target is the source")


def test_a_second_file_in_a_buffer_is_not_taken_for_spare_room():
    with pytest.raises(at.FormatError, match="a second file"):
        at.sync.load_dict(2 * safetensors.numpy.save({"w": W}))


def test_zeros_between_records_are_damage():
    with pytest.raises(at.FormatError, match="expected an npy record"):
        at.sync.load_dict(npy(W) + bytes(64) + npy(W))


def test_of_two_members_with_one_name_the_earlier_is_named():
    with zipfile.ZipFile(file := io.BytesIO(), "w") as archive:
        archive.writestr("w", npy(2 * W))
        archive.writestr("w.npy", npy(W))
    with pytest.raises(at.FormatError, match=r"'w\.npy' is there twice"):
        at.sync.load_dict(file.getvalue())
    assert_all_same(at.sync.load_dict(file.getvalue(), skip_unreadable=True), {"w": W})


@pytest.mark.parametrize("pattern", ["*/*.npy", "**/*.npy", "**"])
def test_a_glob_over_a_folder_that_cannot_be_listed_raises(tmp_path, monkeypatch, pattern):
    for name in "ab":
        (tmp_path / name).mkdir()
        np.save(tmp_path / name / "x.npy", W)
    assert len(asyncio.run(at.Dataset.scan(tmp_path / pattern))) == 4

    def listdir(path, listdir=os.listdir):  # permissions do not stop root
        if path.endswith("/b"):
            raise PermissionError(13, "Permission denied", path)
        return listdir(path)

    monkeypatch.setattr(os, "listdir", listdir)
    with pytest.raises(PermissionError, match="/b"):
        asyncio.run(at.Dataset.scan(tmp_path / pattern))


@pytest.fixture
def few_descriptors():
    before = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (256, before[1]))
    yield
    resource.setrlimit(resource.RLIMIT_NOFILE, before)


@pytest.mark.usefixtures("few_descriptors")
@pytest.mark.slow
def test_more_shards_than_descriptors(tmp_path, cli, tensor_server):  # noqa: F811
    tensors, folder = {f"w{i}": W + i for i in range(300)}, tmp_path / "ck"
    at.sync.save(folder, tensors, max_shard_bytes=8)
    for file in folder.iterdir():
        tensor_server.put(file.name, file.read_bytes())
    url = tensor_server.put(index := "model.safetensors.index.json", (folder / index).read_bytes())
    for call in at.sync.load_dict, read_all:
        assert_all_same(call(folder), tensors)
    assert_all_same(at.sync.load_dict(url), tensors)
    assert len(asyncio.run(at.Dataset.scan(folder)).specs) == 300
    cli("diff", folder, folder).succeeded()
    cli("convert", folder, folder / "model-00001-of-00300.safetensors").failed("own files")
    with at.sync.open_archive(folder) as archive:
        assert_same(archive.read("w299"), W + 299)
        at.sync.save(folder, dict.fromkeys(tensors, W), max_shard_bytes=8)
        with pytest.raises(at.SourceChangedError, match="replaced"):
            archive.read("w0")
    assert not open_under(folder)
