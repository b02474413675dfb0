import io
import json
import os
import zipfile
from pathlib import Path

import h5py
import numpy as np
import pytest
import safetensors
from hypothesis import given, settings
from hypothesis import strategies as st

import asyncio_tensors as at
from asyncio_tensors._engine.slabs import boxes
from asyncio_tensors._io import sources as spool

from .files import assert_same, damage, listed, read, records, sample, write

pytestmark = pytest.mark.usefixtures("tiny_pieces")
TARGETS = ["npy", "npz", "safetensors", "h5"]


@pytest.mark.parametrize("piped", [False, True])
@pytest.mark.parametrize("kind", ["npy", "npz", "deflated.npz", "safetensors", "h5", "chunked.h5"])
def test_any_format_to_any(cli, kind, piped):
    source = write(kind, sample())
    expected = read(source)
    order = [each["name"] for each in json.loads(cli("info", source, "--json").out)["tensors"]]
    for suffix in TARGETS:
        command = "convert", "-" if piped else source, f"out.{suffix}"
        result = cli(*command, stdin=source.read_bytes())
        if suffix == "npy" and kind != "npy":
            result.failed("npy cannot hold names", "--allow-loss")
            cli(*command, "--allow-loss", stdin=source.read_bytes()).succeeded()
            assert_same(read("out.npy"), {f"arr_{i}": expected[n] for i, n in enumerate(order)})
        else:
            result.succeeded()
            assert_same(read(f"out.{suffix}"), expected)


@pytest.mark.parametrize("kind", ["npy", "npz", "deflated.npz"])
def test_fortran_order_and_byte_order(cli, kind):
    shapes = [(9, 8, 7), (3, 400), (400, 3), (2, 2)]
    arrays = [np.arange(np.prod(each)).reshape(each).astype(">f4", order="F") for each in shapes]
    source = write(kind, {f"arr_{index}": array for index, array in enumerate(arrays)})
    cli("convert", source, "out.safetensors").succeeded()
    assert_same(read("out.safetensors"), {n: a.astype("<f4") for n, a in read(source).items()})
    assert cli("convert", source, "-", "--format", "npy").succeeded().data == records(*arrays)


def test_structured_and_string_dtypes(cli):
    row = np.dtype([("id", "u1"), ("at", ">f8", (2,)), ("tag", "S3")], align=True)
    rows = np.zeros((30, 2), row, order="F")
    rows["at"] = np.arange(120).reshape(30, 2, 2)
    tensors = {"rows": rows, "text": np.array(["é" * 90, "b"]), "when": np.arange(99).view("M8[s]")}
    cli("convert", write("npz", tensors), "out.npz", "--compress").succeeded()
    assert_same(read("out.npz"), tensors)
    cli("convert", "in.npz", "out.h5", "--only", "rows").succeeded()
    assert_same(read("out.h5"), {"rows": rows})


def test_megengine(cli):
    source = write("npz", sample())
    cli("convert", source, "x.bin", "--format", "megengine").failed("one tensor, not 5")
    cli("convert", source, "x.bin", "--format", "megengine", "--only", "wide").succeeded()
    cli("convert", "-", "out.npz", stdin=Path("x.bin").read_bytes()).succeeded()
    assert_same(read("out.npz"), {"wide": sample()["wide"]})


@settings(derandomize=True, max_examples=50, deadline=None, database=None)
@given(st.lists(st.integers(1, 6), min_size=1, max_size=4), st.integers(1, 99), st.integers(1, 4))
def test_boxes_are_bounded_runs_that_cover_the_array(shape, most, rows):
    array = np.arange(np.prod(shape), dtype="i4").reshape(shape)
    parts = [array[box].ravel() for box in boxes(tuple(shape), 4, most, rows)]
    assert np.concatenate(parts).tolist() == array.ravel().tolist()
    assert max(part.nbytes for part in parts) <= max(4, most)


def test_pipes_are_not_copied_without_need(cli, monkeypatch):
    monkeypatch.setattr(spool.Spool, "__init__", None)
    data = write("safetensors", sample()).read_bytes()
    cli("convert", "-", "out.npz", stdin=data).succeeded()
    assert_same(safetensors.numpy.load(cli("convert", "-", "-", stdin=data).data), sample())
    data = records(*sample().values())
    assert cli("convert", "-", "-", stdin=data).succeeded().data == data


def test_a_pipe_whose_tensors_must_be_reordered_for_alignment(cli):
    with at.sync.open_writer(
        "in.safetensors", specs=[at.TensorSpec(n, a.dtype, a.shape) for n, a in sample().items()]
    ) as writer:
        for array in sample().values():
            writer.write(array)
    cli("convert", "-", "out.safetensors", stdin=Path("in.safetensors").read_bytes()).succeeded()
    assert_same(read("out.safetensors"), sample())


@pytest.mark.parametrize("format", ["npz", "safetensors", "hdf5"])
def test_into_a_target_that_cannot_seek(cli, format):
    class Pipe(io.BytesIO):
        """Only a plain BytesIO is known to seek."""

    at.sync.save("in.safetensors", sample(), checksum=True)
    pipe = io.TextIOWrapper(Pipe())
    data = Path("in.safetensors").read_bytes()
    cli("convert", "-", "-", "--format", format, stdin=data, stdout=pipe).succeeded()
    assert_same(at.sync.load_dict(pipe.buffer.getvalue()), sample())
    assert (b"crc32" in pipe.buffer.getvalue()) == (format == "safetensors")


def test_metadata_is_kept_or_its_loss_is_refused(cli):
    at.sync.save("in.safetensors", sample(), metadata={"step": "7"})
    cli("convert", "in.safetensors", "out.h5").succeeded()
    cli("convert", "out.h5", "out.safetensors").succeeded()
    with h5py.File("out.h5") as file, safetensors.safe_open("out.safetensors", "np") as back:
        assert dict(file.attrs) == back.metadata() == {"step": "7"}
    cli("convert", "in.safetensors", "out.npz").failed("npz cannot hold the metadata 'step'")
    assert "out.npz" not in listed()
    cli("convert", "in.safetensors", "out.npz", "--allow-loss").succeeded()
    at.sync.save("in.safetensors", sample(), metadata={"format": "pt"})
    cli("convert", "in.safetensors", "out.npz").succeeded()


def test_what_is_no_tensor_is_dropped_only_if_that_is_allowed(cli):
    with zipfile.ZipFile(source := write("npz", sample()), "a") as file:
        file.writestr("notes.txt", "a note")
    assert "notes" in cli("info", source).out
    cli("verify", source).succeeded()
    cli("diff", source, source).succeeded()
    cli("convert", source, "out.h5").failed("notes", "--allow-loss")
    cli("convert", source, "out.h5", "--only", "wide").succeeded()
    for flags in ["--allow-loss"], ["--only", "*"]:
        cli("convert", source, source, *flags).failed("the target is the source")
    cli("convert", source, "out.h5", "--allow-loss").succeeded()
    assert_same(read("out.h5"), sample())


def test_resharding_drops_nothing_that_the_index_or_a_shard_says(cli):
    at.sync.save("model", {"a": np.ones(9), "b": np.ones(9)}, max_shard_bytes=72)
    index = json.loads((path := Path("model/model.safetensors.index.json")).read_text())
    index["metadata"]["licence"] = "ours"
    path.write_text(json.dumps(index))
    for name, step in ("a", "1"), ("b", "2"):
        at.sync.save(
            Path("model", index["weight_map"][name]), {name: np.ones(9)}, metadata={"step": step}
        )
    cli("convert", "model", "out.safetensors").failed("the index's 'licence'", "'step' of")


@pytest.mark.parametrize("flags", [["--only", "label"], ["--exclude", "t*", "--exclude", "x"]])
def test_offsets_go_with_their_values(cli, flags):
    at.sync.save(
        "in.safetensors", {"label": ["cat", "dog"], "tokens": [np.ones(2)], "x": np.ones(2)}
    )
    cli("convert", "in.safetensors", "out.safetensors", *flags).succeeded()
    assert at.sync.load("out.safetensors").tolist() == ["cat", "dog"]
    assert b"tokens" not in Path("out.safetensors").read_bytes()
    assert cli("diff", "in.safetensors", "out.safetensors", *flags).out == "identical: 2 tensors\n"
    cli("convert", "in.safetensors", "out.npz", "--only", "x").succeeded()
    cli("convert", "in.safetensors", "out.npz", *flags).failed("cannot hold the metadata")


def test_checksums_are_kept_unless_declined(cli):
    at.sync.save("in.safetensors", sample(), checksum=True)
    for arguments, expected in [
        (["in.safetensors"], "every checksum matches"),
        (["in.safetensors", "--no-checksum"], "no checksums"),
        ([write("npz", sample())], "no checksums"),
        (["in.npz", "--checksum"], "every checksum matches"),
    ]:
        cli("convert", *arguments, "out.safetensors").succeeded()
        assert expected in cli("verify", "out.safetensors").out


def test_bfloat16_is_kept_or_refused(cli):
    tensors = {"w": np.arange(300).astype("bfloat16")}
    at.sync.save("in.safetensors", tensors)
    for suffix in ("npy", "npz", "h5"):
        result = cli("convert", "in.safetensors", f"out.{suffix}", "--allow-loss")
        result.failed("cannot store", "bfloat16", "'w'")
    assert listed() == ["in.safetensors"]
    cli("convert", "in.safetensors", "out.safetensors").succeeded()
    assert_same(at.sync.load_dict("out.safetensors"), tensors)


def test_a_tensor_that_cannot_be_read_must_be_excluded(cli):
    np.savez("in.npz", x=np.ones(2), objects=np.array([{}]))
    cli("convert", "in.npz", "out.npz").failed("'objects'", "pickled", "--allow-loss")
    for flags in ["--exclude", "objects"], ["--allow-loss"]:
        cli("convert", "in.npz", "out.npz", *flags).succeeded()
        assert_same(read("out.npz"), {"x": np.ones(2)})


def test_choosing_tensors(cli):
    tensors = {name: np.ones(2) for name in ["a[0]", "a0", "h.0.w", "h.0.b", "h.1.w"]}
    source = write("npz", tensors)
    flags = ["--only", "h.*", "--only", "a[0]", "--exclude", "*.b"]
    cli("convert", source, "out.npz", *flags).succeeded()
    assert list(read("out.npz")) == ["a[0]", "h.0.w", "h.1.w"]
    cli("convert", source, "x.npz", *flags, "--only", "H.*").failed("'H.*' matches none", "'a0'")
    cli("convert", source, "x.npz", "--exclude", "b").failed("'b' matches none")
    cli("convert", source, "x.npz", "--exclude", "*").failed("leaves no tensor")
    assert listed() == ["in.npz", "out.npz"]
    data = records(np.ones(2), np.zeros(3))
    assert cli("convert", "-", "-", "--only", "arr_1", stdin=data).data == records(np.zeros(3))


def test_shards_in_and_out_and_in_place(cli):
    cli("convert", write("npz", sample()), "model", "--shard-size", "2KB", "--checksum").succeeded()
    assert len(os.listdir("model")) == 3
    cli("convert", "model", "model", "--shard-size", "0.5 KiB").succeeded()
    index = json.loads(Path("model/model.safetensors.index.json").read_text())["weight_map"]
    assert len(os.listdir("model")) == len(set(index.values())) + 1 == 5
    assert_same({name: read(f"model/{file}")[name] for name, file in index.items()}, sample())
    assert "every checksum matches" in cli("verify", "model").out
    cli("convert", "model", "out.h5").succeeded()
    assert_same(read("out.h5"), sample())


def test_merging_shards_in_their_folder_is_in_place(cli):
    cli("convert", write("npz", sample()), "model", "--shard-size", "2KB").succeeded()
    command = "convert", "model", "model/model.safetensors"
    cli(*command, "--only", "wide").failed("the target is the source", "its shards would go")
    cli(*command).succeeded()
    assert os.listdir("model") == ["model.safetensors"]
    assert_same(read("model/model.safetensors"), sample())


def test_one_shard_does_not_replace_its_checkpoint(cli):
    at.sync.save("m", {"a": np.ones(9), "b": np.ones(9)}, max_shard_bytes=72)
    shard, before = "m/model-00001-of-00002.safetensors", sorted(os.listdir("m"))
    for target in ["m/model.safetensors"], ["m", "--shard-size", "1GB"]:
        cli("convert", shard, *target, "--allow-loss").failed("its shards would go")
    assert sorted(os.listdir("m")) == before
    os.remove("m/model.safetensors.index.json")
    cli("convert", shard, "m", "--shard-size", "1GB").failed("its shards would go")
    cli("convert", shard, "m/model.safetensors").succeeded()  # with no index, it removes nothing
    assert len(os.listdir("m")) == 3


def test_the_only_shard_may_replace_its_checkpoint(cli):
    at.sync.save("m", sample(), max_shard_bytes=1 << 20)
    command = "convert", "m/model-00001-of-00001.safetensors", "m/model.safetensors"
    cli(*command, "--only", "wide").failed("its shards would go")
    cli(*command).succeeded()
    assert_same(read("m/model.safetensors"), sample())


@pytest.mark.parametrize(
    ("dtype", "exact", "rounded"),
    [
        ("float16", np.array([-2048, 65504], ">i4"), 50257),
        ("bfloat16", np.arange(256, dtype="u2"), 257),
        ("complex64", np.int32([1 << 30]), (1 << 24) + 1),
        ("float64", np.int64([-(1 << 63)]), (1 << 63) - 1),
        ("float32", np.uint64([1 << 63]), (1 << 64) - 1),
    ],
)
def test_integers_are_not_rounded_unless_that_is_allowed(cli, dtype, exact, rounded):
    np.save("ids.npy", ids := np.resize(exact, 300).astype(exact.dtype))
    command = "convert", "ids.npy", "out.safetensors", "--dtype", dtype
    cli(*command).succeeded()
    assert at.sync.load("out.safetensors").tolist() == ids.tolist()
    ids[-1] = rounded
    np.save("ids.npy", ids)
    cli(*command).failed(f"would round the integer {rounded} ", "--allow-loss")
    cli(*command, "--allow-loss").succeeded()
    in_place = "convert", "ids.npy", "ids.npy", "--format", "safetensors", "--dtype", dtype
    cli(*in_place, "--allow-loss").failed("the target is the source", "would round")
    assert np.load("ids.npy")[-1] == rounded


def test_integers_in_a_pipe_and_out_of_range(cli):
    command = "convert", "-", "out.npy", "--dtype", "float16"
    cli(*command, stdin=records(np.uint8([255]), np.array([2049]))).failed("2049", "'arr_1'")
    cli(*command, stdin=records(np.array([70_001]))).failed("--overflow saturate")
    cli(*command, "--overflow", "saturate", stdin=records(np.array([70_001]))).succeeded()


def test_hdf5s_enum_labels_are_kept_and_an_empty_group_is_a_loss(cli):
    pets = h5py.enum_dtype(labels := {"cat": 0, "dog": 1}, basetype="i1")
    with h5py.File("in.h5", "w") as file:
        file.create_dataset("y", data=[0, 1], dtype=pets).attrs.create("usual", 1, dtype=pets)
        file.create_dataset("table", (1,), [("x", "f4"), ("pet", pets)])
        file.create_dataset("rows", (1,), h5py.vlen_dtype(pets))
        file["flags"] = [True]
        file.create_group("unused")
    command = "convert", "in.h5", "out.safetensors"
    cli(*command, "--exclude", "table").failed("'unused', an empty group")
    cli(*command, "--only", "y").succeeded()
    with safetensors.safe_open("out.safetensors", "np") as file:
        assert {key: json.loads(text) for key, text in file.metadata().items()} == {
            "y@enum": labels,
            "y@usual": 1,
            "y@usual@enum": labels,
            "table@enum": {"pet": labels},
            "rows@enum": labels,
        }


@pytest.mark.parametrize(
    ("add", "what"),
    [
        (lambda file: file["x"].attrs.create("unit", "m"), "the attributes of 'x'"),
        (lambda file: file.attrs.create("step", 7), "the attributes of '/'"),
        (lambda file: file.create_dataset("s", data=["a", "b"]), "the strings of 's'"),
        (lambda file: file.create_dataset("r", (2,), h5py.vlen_dtype("f4")), "the rows of 'r'"),
    ],
)
def test_hdf5_is_not_given_another_layout_unless_that_is_allowed(cli, add, what):
    with h5py.File(write("h5", {"x": np.ones(2)}), "a") as file:
        add(file)
    cli("convert", "in.h5", "out.h5").failed(what, "another layout", "--allow-loss")
    cli("convert", "in.h5", "out.safetensors").succeeded()
    cli("convert", "in.h5", "out.h5", "--allow-loss").succeeded()
    cli("convert", "out.h5", "again.h5").succeeded()
    assert cli("convert", "in.h5", "x.h5", "--only", "x").status == 2 * ("attributes" in what)


def test_a_cast_that_overflows_leaves_the_source(cli):
    at.sync.save("m.safetensors", {"w": np.float32([1, 7e4])})
    command = "convert", "m.safetensors", "m.safetensors", "--dtype", "float16"
    cli(*command).failed("'w'", "70000", "--overflow saturate")
    assert at.sync.load("m.safetensors").tolist() == [1, 7e4]
    cli(*command, "--overflow", "saturate").succeeded()
    assert at.sync.load("m.safetensors").tolist() == [1, 65504]


def test_in_place_only_if_nothing_is_lost(cli):
    source = write("npz", sample())
    cli("convert", source, source, "--compress").succeeded()
    cli("convert", source, source, "--format", "npy").failed("the target is the source", "names")
    assert_same(read(source), sample())


def test_the_source_is_known_by_any_of_its_names(cli, monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path))
    old = write("chunked.h5", sample()).read_bytes()
    os.symlink("in.chunked.h5", "link.h5")
    for source in ("~/in.chunked.h5", "link.h5"):
        for target in ("~/in.chunked.h5", "in.chunked.h5"):
            cli("convert", source, target).failed("the target is the source", "compression")
    assert Path("link.h5").read_bytes() == old


def test_no_file_of_a_checkpoint_is_a_target_for_that_checkpoint(cli):
    cli("convert", write("npz", sample()), "model", "--shard-size", "2KB").succeeded()
    for name in os.listdir("model"):
        result = cli("convert", "model", f"model/{name}", "--format", "safetensors")
        result.failed("one of the source's own files")
    for _ in range(2):
        cli("convert", "model", "model/all.h5").succeeded()
    assert_same(at.sync.load_dict("model"), sample())


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs a device that is always full")
def test_a_target_without_room_is_named(cli):
    result = cli("convert", write("npz", sample()), "/dev/full", "--format", "npz")
    result.failed("'/dev/full': No space left")


@pytest.mark.parametrize("order", "CF")
def test_a_damaged_source_leaves_the_old_target(cli, order):
    wide = np.asarray(sample()["wide"], order=order)
    damage(write("npz", {"wide": wide}), wide)
    Path("out.safetensors").write_bytes(b"old")
    cli("convert", "in.npz", "out.safetensors").failed("'wide' is damaged")
    assert Path("out.safetensors").read_bytes() == b"old"
    assert listed() == ["in.npz", "out.safetensors"]


def test_a_pipe_that_ends_early_or_late(cli):
    data = write("safetensors", sample()).read_bytes()
    cli("convert", "-", "out.npz", stdin=data[:-900]).failed("'wide' takes 1,540 bytes")
    cli("convert", "-", "out.npz", "--only", "long", stdin=data[:-1]).failed("the data ends")
    cli("convert", "-", "out.npz").failed("no data")
    cli("convert", "-", "out.npz", stdin=data * 2).failed("a second file")
    assert listed() == ["in.safetensors"]


def test_wrong_targets(cli):
    source = write("npz", {})
    for arguments, reason in [
        (["out.pt"], "--format"),
        (["out.npy"], "has no tensors"),
        (["."], "is a folder"),
        (["missing/out.npz"], "'missing/out.npz': No such file"),
        (["out.npz", "--format", "csv"], "unknown format 'csv'"),
        (["out.npz", "--shard-size", "1G"], "--shard-size does not apply to npz"),
        (["-", "--shard-size", "1G"], "needs a folder"),
        (["out", "--shard-size", "0"], "such as 500MB"),
        (["out.h5", "--compress"], "--compress does not apply"),
    ]:
        cli("convert", source, *arguments).failed(reason)
    assert listed() == ["in.npz"]
