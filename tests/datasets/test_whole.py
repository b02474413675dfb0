"""A scan gives all the rows and columns that its files hold, or raises."""

import gzip
import json
import pickle
import shutil

import h5py
import numpy as np
import pytest
import safetensors.numpy

import asyncio_tensors as at
from asyncio_tensors._dataset import decoded

from .support import numbers, table, write, write_shards


def rows_of(source, **options):
    return numbers(list(at.sync.scan(source, **options).iter_batches(7)))


def save_torch(path, columns):
    torch = pytest.importorskip("torch")
    torch.save({name: torch.from_numpy(each) for name, each in columns.items()}, path)


def save_gguf(path, columns):
    writer = pytest.importorskip("gguf").GGUFWriter(path, "rows")
    for name, array in columns.items():
        writer.add_tensor(name, array)
    writer.write_header_to_file(), writer.write_kv_data_to_file(), writer.write_tensors_to_file()
    writer.close()


@pytest.mark.parametrize(
    "names",
    [
        ["0.pt", "1.PT", "2.pth"],
        ["0.ckpt", "1.gguf", "2.GGUF"],
        ["0.bin", "1.bin", "10.BIN"],
        "abc",
    ],
)
def test_a_folder_of_torch_or_gguf_shards(tmp_path, names):
    for number, name in enumerate(names):
        save = save_gguf if "gguf" in name.lower() else save_torch
        save(tmp_path / name, table(3, 3 * number))
    (tmp_path / "notes.txt").write_text("no tensors")
    (tmp_path / "_SUCCESS").touch()
    assert rows_of(tmp_path) == list(range(9))
    (tmp_path / names[1]).write_bytes(b"damaged beyond recognition")
    with pytest.raises(at.FormatError, match="not a tensor file"):
        rows_of(tmp_path)


def test_formats_may_be_mixed_beside_other_files(tmp_path):
    write(tmp_path / "0.npz", table(3))
    save_torch(tmp_path / "1.pt", table(3, 3))
    for name, data in {"LICENSE": b"Use it.", "raw.bin": bytes(range(99)), "x.lock": b""}.items():
        (tmp_path / name).write_bytes(data)
    assert rows_of(tmp_path) == list(range(6))


@pytest.mark.parametrize("name", ["more", "more.bin", "part-0.npz.bak", "more.npz.gz", "part-0.h5"])
def test_tensors_that_may_or_may_not_be_rows_are_an_error(tmp_path, name):
    [path] = write_shards(tmp_path, [3], ".npz")
    data = path.read_bytes()
    (tmp_path / name).write_bytes(gzip.compress(data) if name.endswith(".gz") else data)
    with pytest.raises(at.FormatError, match=f"{name}.*give a glob"):
        at.sync.scan(tmp_path)
    assert rows_of(tmp_path / "*.npz") == [0, 1, 2]


def test_a_checkpoint_is_one_shard_among_others(tmp_path):
    at.sync.save(tmp_path / "a.safetensors", table(50), max_shard_bytes=500)
    old = next(tmp_path.glob("a-00001*"))
    shutil.copy(old, tmp_path / "a.random-0123abcd-00001-of-00003.safetensors")
    shutil.copy(old, tmp_path / "a.random-12-0123abcd-00001-of-00003.safetensors")
    write(tmp_path / "b.safetensors", table(3, 50))
    save_torch(tmp_path / "weights.bin", table(2, 53))
    index = {"weight_map": {"x": "weights.bin", "y": "weights.bin"}}
    (tmp_path / "c.bin.index.json").write_text(json.dumps(index))
    for source in (tmp_path, tmp_path / "*"):
        assert rows_of(source) == list(range(55))


def test_one_model_in_two_formats_is_not_read_twice(tmp_path):
    at.sync.save(tmp_path / "model.safetensors", table(50), max_shard_bytes=500)
    save_torch(tmp_path / "weights.bin", table(50))
    index = {"weight_map": {"x": "weights.bin", "y": "weights.bin"}}
    (tmp_path / "pytorch_model.bin.index.json").write_text(json.dumps(index))
    with pytest.raises(at.FormatError, match="may be the same rows"):
        at.sync.scan(tmp_path)


def test_numbered_files_are_shards_unless_they_may_be_left_from_a_save(tmp_path):
    for number in range(2):
        write(tmp_path / f"a-0000{number}-of-00002.safetensors", table(3, 3 * number))
    assert rows_of(tmp_path) == list(range(6))
    write(tmp_path / "a.safetensors", table(6))
    with pytest.raises(at.FormatError, match="may be the same rows"):
        at.sync.scan(tmp_path)


def test_a_checkpoint_that_was_saved_again(tmp_path):
    for rows in (50, 60):
        at.sync.save(tmp_path / "a.safetensors", table(rows), max_shard_bytes=500)
        assert rows_of(tmp_path) == list(range(rows))


def test_a_model_that_was_saved_whole_over_its_shards(tmp_path):
    at.sync.save(tmp_path / "model.safetensors", table(50), max_shard_bytes=500)
    write(tmp_path / "model.safetensors", table(3))
    write(tmp_path / "other.npz", table(2, 3))
    assert rows_of(tmp_path) == list(range(5))


def test_a_training_checkpoint_has_its_states_names(tmp_path):
    with at.sync.Checkpoints(tmp_path) as checkpoints:
        checkpoints.save(1, {**(columns := table(9)), "tied": columns["y"]})
    [folder] = [path.parent for path in tmp_path.glob("*/*.safetensors")]
    assert set(at.sync.scan(folder).specs) == {"x", "y", "tied"}
    assert rows_of(folder) == list(range(9))


def test_what_cannot_be_read_is_left_out_only_if_asked(tmp_path):
    np.savez(path := tmp_path / "a.npz", **table(3), objects=np.array([{}, {}, {}]))
    with pytest.raises(at.FormatError, match=r"'objects'.*skip_unreadable=True"):
        at.sync.scan(path)
    assert rows_of(path, skip_unreadable=True) == rows_of({"x": path, "y": path}) == [0, 1, 2]
    with pytest.raises(at.FormatError, match="'objects'"):
        at.sync.scan({"objects": path}, skip_unreadable=True)
    np.savez(path, w=np.arange(3), objects=np.array([{}]))
    with pytest.raises(KeyError, match="no tensor 'other'"):
        at.sync.scan({"other": path})
    assert len(at.sync.scan({"other": path}, skip_unreadable=True)) == 3


def test_a_file_of_several_messages(tmp_path):
    with at.sync.open_writer(path := tmp_path / "feed") as writer:
        for number in range(3):
            writer.send(table(1, number))
    for source in (path, tmp_path, {"y": path}):
        with pytest.raises(at.FormatError, match="a second file"):
            at.sync.scan(source)
    with open(path, "wb") as file:
        np.save(file, np.arange(3))
        file.write(safetensors.numpy.save(table(1)))
    with pytest.raises(at.FormatError):
        at.sync.scan(path)


TOKENS = [np.arange(n * 7 % 11, dtype="i4") + n for n in range(60)]
WORDS = np.array([["é" * (n % 3), str(n)] for n in range(60)], np.dtypes.StringDType())


def check_ragged(data, expected, **options):
    parts = [data, data.shard(1, 3), data.select([59, 0, 0, 31]), data.select([3, 3, 4, 50])]
    for part, shuffle, size in zip(parts * 2, [False] * 4 + [True] * 4, [1, 7] * 4, strict=True):
        batches = list(part.iter_batches(size, shuffle=shuffle, **options))
        assert sum(len(batch["y"]) for batch in batches) == len(part)
        for batch in batches:
            for name, rows in expected.items():
                found = [np.asarray(row).tolist() for row in batch[name]]
                assert found == [np.asarray(rows[y]).tolist() for y in batch["y"]]


@pytest.mark.parametrize("options", [{}, {"max_shard_bytes": 100, "checksum": True}])
def test_ragged_rows_and_text_with_axes(tmp_path, options):
    columns = {"tokens": TOKENS, "words": WORDS}
    at.sync.save(tmp_path / "a.safetensors", columns | {"y": np.arange(60)}, **options)
    data = at.sync.scan(tmp_path)
    assert (set(data.specs), data.specs["words"].shape) == ({"tokens", "words", "y"}, (2,))
    check_ragged(data, columns)


@pytest.mark.parametrize("suffix", [".deflated.npz", ".gzip.h5"])
def test_ragged_rows_that_are_compressed(tmp_path, monkeypatch, suffix):
    monkeypatch.setattr(decoded, "_BLOCK_BYTES", 100)
    offsets = np.cumsum([0, *map(len, TOKENS)])
    columns = {"tokens": np.concatenate(TOKENS), "edges": offsets, "y": np.arange(60)}
    data = at.sync.scan(write(tmp_path / f"a{suffix}", columns), ragged={"tokens": "edges"})
    check_ragged(data, {"tokens": TOKENS})
    if suffix == ".gzip.h5":
        check_ragged(data, {"tokens": TOKENS}, cache_bytes=0)
    blocks, decode = [], decoded.Decoder._decode
    monkeypatch.setattr(
        decoded.Decoder, "_decode", lambda *args: blocks.append(args[2:]) or decode(*args)
    )
    list(data.iter_batches(1))
    assert len(blocks) == len(set(blocks)) > 3


def test_values_are_never_rows_without_their_offsets(tmp_path):
    path, marks = tmp_path / "a.safetensors", {"asyncio_tensors.ragged.t": "t.offsets"}
    safetensors.numpy.save_file({"t": np.arange(5)}, path, marks)
    with pytest.raises(at.FormatError, match="offsets of 't' are missing"):
        at.sync.scan(path)
    at.sync.save(path, {"t": "one string"})
    with pytest.raises(at.FormatError, match="'t' is a scalar"):
        at.sync.scan(path)
    at.sync.save(path, {"t": ["a", "bc"]})
    assert [batch["only"].tolist() for batch in at.sync.scan({"only": path}).iter_batches(2)] == [
        ["a", "bc"]
    ]


def test_windows_that_no_file_has_room_for(tmp_path):
    with pytest.raises(ValueError, match="no file has 4 of the rows"):
        at.sync.scan(write_shards(tmp_path, [3, 3])).windows(4)


@pytest.mark.parametrize("options", [{}, {"compression": "gzip", "chunks": True}])
def test_hdf5s_strings_and_ragged_numbers(tmp_path, monkeypatch, options):
    monkeypatch.setattr(decoded, "_BLOCK_BYTES", 100)
    columns = {"tokens": TOKENS, "words": WORDS, "word": WORDS[:, 0]}
    for name, part in {"a.h5": slice(25), "b.h5": slice(25, 60)}.items():
        with h5py.File(tmp_path / name, "w") as file:
            file["y"] = np.arange(60)[part]
            tokens = np.fromiter(TOKENS[part], object)
            file.create_dataset("tokens", data=tokens, dtype=h5py.vlen_dtype("i4"), **options)
            for key in ("words", "word"):
                words = columns[key][part].astype(object)
                file.create_dataset(key, data=words, dtype=h5py.string_dtype(), **options)
    data = at.sync.scan(tmp_path)
    assert set(data.specs) == {"y", *columns}
    check_ragged(pickle.loads(pickle.dumps(data)), columns)
    [batch] = data.select([40, 3]).iter_batches(2, cache_bytes=0)
    assert batch["words"].tolist() == WORDS[[40, 3]].tolist()
