"""Files as other programs save them, and names as users give them."""

import asyncio
import io
import json
import zipfile

import numpy as np
import pytest
import safetensors.numpy

import asyncio_tensors as at

from ..support.arrays import assert_all_same, assert_same, noise, npy

METHODS = [zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED, zipfile.ZIP_BZIP2, zipfile.ZIP_LZMA]
A = noise((600, 500), "i4") % 1000


def zipped(method, members):
    with zipfile.ZipFile(file := io.BytesIO(), "w", method) as archive:
        for name, data in members.items():
            archive.writestr(f"{name}.npy", data)
    return file.getvalue()


@pytest.mark.parametrize("padding", [b"", b"!", bytes(300)], ids=len)
@pytest.mark.parametrize("method", METHODS)
def test_npz_members_of_any_method_and_with_padding(method, padding):
    arrays = {"a": A[:300], "small": A[0, :3], "empty": A[:0], "zeros": np.zeros(100_000, "u1")}
    data = zipped(method, {name: npy(array) + padding for name, array in arrays.items()})
    assert_all_same(at.sync.load_dict(data), dict(np.load(io.BytesIO(data))))
    assert_same(at.sync.load(data, "a", region=np.s_[200::7, 3]), A[200:300:7, 3])


@pytest.mark.parametrize("method", METHODS)
def test_damage_to_such_a_member_is_found(method):
    data = bytearray(zipped(method, {"a": npy(A[:20]) + bytes(8)}))
    data[len(data) // 2] ^= 4
    with pytest.raises(at.FormatError, match="'a'"):
        at.sync.load(data)


def test_metadata_that_is_not_text_is_given_as_json():
    metadata = {"epoch": 3, "lr": 0.5, "name": "x", "tags": ["a"], "best": None}
    entry = {"dtype": "U8", "shape": [1], "data_offsets": [0, 1]}
    header = json.dumps({"__metadata__": metadata, "w": entry}).encode()
    with at.sync.open_archive(len(header).to_bytes(8, "little") + header + b"\7") as archive:
        assert archive.read("w").tolist() == [7]
        assert list(archive.metadata.values()) == ["3", "0.5", "x", '["a"]', "null"]


@pytest.mark.parametrize("format", ["npy", "npz"])
def test_fields_out_of_order_are_refused_by_name(format):
    array = np.zeros(2, {"names": ["a", "b"], "formats": ["f4", "i4"], "offsets": [4, 0]})
    with pytest.raises(at.FormatError, match=r"'arr_0'.*out of order"):
        at.sync.save(io.BytesIO(), array, format=format)


def test_a_variant_is_written_and_read_as_transformers_does(tmp_path):
    tensors = {"a": A[:2], "b": A[2:4]}
    for _ in range(2):
        at.sync.save(tmp_path / "model.safetensors.index.fp16.json", tensors, max_shard_bytes=1)
    *shards, index = sorted(path.name for path in tmp_path.iterdir())
    assert shards == [f"model.fp16-0000{n}-of-00002.safetensors" for n in (1, 2)]
    assert json.loads((tmp_path / index).read_text())["weight_map"]["b"] == shards[1]
    assert_all_same(at.sync.load_dict(tmp_path), tensors)
    assert list(asyncio.run(at.Dataset.scan(tmp_path)).specs) == ["a", "b"]
    at.sync.save(tmp_path / "model.safetensors.index.bf16.json", tensors, max_shard_bytes=1)
    with pytest.raises(IsADirectoryError, match=r"give one of .*bf16.*fp16"):
        at.sync.load_dict(tmp_path)
    at.sync.save(tmp_path, {"c": A[:1]}, max_shard_bytes=1)
    assert list(at.sync.load_dict(tmp_path)) == ["c"]
    assert_all_same(at.sync.load_dict(tmp_path / index), tensors)


@pytest.mark.parametrize("name", ["m.pt", "x.npy.gz", "pytorch_model.bin", "m.GGUF"])
def test_a_name_of_another_format_is_refused(tmp_path, name):
    (path := tmp_path / name).write_bytes(b"the only copy")
    with pytest.raises(ValueError, match='format="safetensors"'):
        at.sync.save(path, {"a": A})
    with pytest.raises(ValueError, match='format="npy"'):
        at.sync.open_writer(path)
    assert path.read_bytes() == b"the only copy"
    at.sync.save(path, {"a": A}, format="safetensors")
    assert_all_same(safetensors.numpy.load_file(path), {"a": A})


def test_a_writer_drops_names_only_where_npy_was_chosen(tmp_path):
    with at.sync.open_writer(tmp_path / "weights") as writer:
        with pytest.raises(ValueError, match="cannot store the name 'gamma'"):
            writer.write(A, "gamma")
        writer.write(A, "arr_0")
    assert_same(at.sync.load(tmp_path / "weights"), A)
    for name, format in ("a.npy", None), ("a", "npy"):
        with at.sync.open_writer(tmp_path / name, format=format) as writer:
            writer.write(A, "gamma")
        assert_same(np.load(tmp_path / name), A)


def test_a_file_url_is_a_path(tmp_path):
    url = (path := tmp_path / "é 100%#.npy").as_uri()
    at.sync.save(url, A)
    assert_same(np.load(path), A)
    assert_all_same(at.sync.load_many([url, url.replace("//", "//localhost", 1)]), [A, A])
    assert len(asyncio.run(at.Dataset.scan(url))) == len(A)
