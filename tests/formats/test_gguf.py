import struct

import ml_dtypes
import numpy as np
import pytest

import asyncio_tensors as at
from trials import model_files

from ..support.arrays import assert_all_same, assert_same, entry, noise, raw_safetensors

gguf = pytest.importorskip("gguf")

Type = gguf.GGMLQuantizationType
PLAIN = ["f2", "f4", "f8", "i1", "i2", "i4", "i8"]
QUANTIZED = [kind for kind, (block, _) in gguf.GGML_QUANT_SIZES.items() if block > 1]


def write(path, tensors, prepare=lambda writer: None, **options):
    """A tensor is an array, or bytes with their type."""
    writer = gguf.GGUFWriter(path, "llama", **options)
    prepare(writer)
    for name, each in tensors.items():
        array, kind = each if isinstance(each, tuple) else (each, None)
        writer.add_tensor(name, array.copy(), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


@pytest.mark.parametrize("order", gguf.GGUFEndian)
@pytest.mark.parametrize("seed", range(12))
def test_random_files_agree_with_the_gguf_package(tmp_path, order, seed):
    rng, tensors = np.random.default_rng(seed), {}
    for number in range(rng.integers(1, 14)):
        shape = rng.integers(1, 9, rng.integers(1, 5))
        if rng.random() < 0.5:
            tensors[f"é.{number}"] = noise(shape, rng.choice(PLAIN), seed)
        else:
            kind = QUANTIZED[rng.integers(len(QUANTIZED))]
            shape[-1] *= gguf.GGML_QUANT_SIZES[kind][1]
            tensors[f"q.{number}"] = noise(shape, "u1", seed), kind
    path = write(
        tmp_path / "a.gguf",
        tensors,
        lambda w: w.add_custom_alignment(8 << seed % 5),
        endianess=order,
    )
    theirs = gguf.GGUFReader(path).tensors
    expected = {each.name: each.data.astype(each.data.dtype.newbyteorder("=")) for each in theirs}
    assert_all_same(at.sync.load_dict(path), expected)
    with at.sync.open_reader(path, device="cpu:0") as reader:
        assert_all_same(dict(reader), expected)
    with at.sync.open_archive(path) as archive:
        packed = {each.name: each.tensor_type.name for each in theirs if each.name[0] == "q"}
        assert (archive.format, archive.packed) == ("gguf", packed)
        for name, array in expected.items():
            assert_same(archive.read(name, region=np.s_[..., 1::2]), array[..., 1::2])


def test_every_quantized_type_has_its_size(tmp_path):
    arrays = {kind.name: noise((2, 3 * gguf.GGML_QUANT_SIZES[kind][1])) for kind in QUANTIZED}
    path = write(tmp_path / "a.gguf", {name: (each, Type[name]) for name, each in arrays.items()})
    assert_all_same(at.sync.load_dict(path), arrays)


@pytest.mark.parametrize("order", "<>")
@pytest.mark.parametrize("version", [2, 3])
def test_bfloat16(order, version):
    values = np.arange(6).astype(ml_dtypes.bfloat16).reshape(2, 3)
    stored = values.view("u2").astype(order + "u2").tobytes()
    data = model_files.gguf({"w": (30, (2, 3), stored)}, order=order, version=version)
    assert_same(at.sync.load(data), values)
    assert_same(at.sync.load(data, dtype="f4"), values.astype("f4"))


def test_scalars_are_metadata_and_arrays_are_stepped_over(tmp_path):
    def prepare(writer):
        writer.add_token_list([f"word {number}" * (number % 7) for number in range(40_000)])
        writer.add_token_scores([0.5] * 40_000)
        writer.add_float32("eps", 1e-5)
        writer.add_bool("on", True)
        writer.add_int64("n", -3)
        writer.add_string("Name", "É\n")

    with at.sync.open_archive(write(tmp_path / "a.gguf", {}, prepare)) as archive:
        expected = {"eps": "1e-05", "on": "true", "n": "-3", "Name": "É\n"}
        assert archive.metadata == {"general.architecture": "llama", **expected}


def test_a_split_file(tmp_path, tensor_server):
    tensors = {f"t{number}": noise((3, 5), "f4", number) for number in range(5)}
    write(tmp_path / "net.gguf", tensors, split_max_tensors=2)
    parts = sorted(tmp_path.iterdir())
    urls = [tensor_server.put(part.name, part.read_bytes()) for part in parts]
    for source in parts[0], tmp_path, urls[0]:
        assert_all_same(at.sync.load_dict(source), tensors)
        assert_same(at.sync.load(source, "t4"), tensors["t4"])
    with pytest.raises(at.FormatError, match="first of '3' parts"):
        at.sync.load_dict(parts[0].read_bytes())
    parts[2].unlink()
    with pytest.raises(FileNotFoundError, match="00003-of-00003"):
        at.sync.load_dict(tmp_path)


def test_a_folder_of_two_models_names_them(tmp_path):
    for name in "ab":
        write(tmp_path / f"{name}.gguf", {})
    with pytest.raises(IsADirectoryError, match=r"'a\.gguf', 'b\.gguf'"):
        at.sync.load_dict(tmp_path)


def test_an_unknown_type_fails_alone():
    data = model_files.gguf({"w": (24, (3,), b"abc"), "new": (99, (64,), bytes(70))})
    with at.sync.open_archive(data) as archive:
        assert archive.unreadable == {"new": "has the unknown GGML type 99"}
        assert archive.read("w").tobytes() == b"abc"


def test_bad_files_are_refused():
    good = model_files.gguf({"w": (24, (32,), bytes(32))}, [model_files.key("k", 0, b"\1")])
    for size in range(4, len(good)):
        with pytest.raises(at.TruncatedError):
            at.sync.load_dict(good[:size])
    for data, cause in [
        (model_files.gguf({}, version=1), "version 2 or 3, found 1"),
        (model_files.gguf({}, [model_files.key("k", 13, b"")]), "key 'k': the type 13"),
        (model_files.gguf({}, [model_files.key("general.alignment", 4, bytes(4))]), "alignment"),
        (model_files.gguf({"a": (24, (33,), b"a"), "b": (24, (1,), b"b")}), "'b' overlaps 'a'"),
        (model_files.gguf({}, [model_files.key("k", 9, struct.pack("<IQ", 8, 2**60))]), "ends"),
    ]:
        with pytest.raises(at.FormatError, match=cause):
            at.sync.load_dict(data)


BYTES = noise((2, 18))
PACKED = {
    "Q4_0": model_files.gguf({"q": (2, (2, 32), BYTES.tobytes())}),
    "F4": raw_safetensors({"q": entry("F4", [2, 36], 0, 36)}, BYTES.tobytes()),
    "F6_E2M3": raw_safetensors({"q": entry("F6_E2M3", [2, 24], 0, 36)}, BYTES.tobytes()),
}


@pytest.mark.parametrize("kind", PACKED)
def test_packed_bytes_are_never_cast(kind):
    data, out = PACKED[kind], np.zeros(BYTES.shape, "f4")
    assert_same(at.sync.load(data), BYTES)
    with at.sync.open_archive(data) as archive:
        assert archive.packed == {"q": kind}
    for load in at.sync.load, at.sync.load_dict:
        with pytest.raises(TypeError, match=f"'q' is packed as {kind}"):
            load(data, dtype="f2")
    with pytest.raises(ValueError, match=f"packed as {kind}"):
        at.sync.load(data, out=out, cast=True)
    with at.sync.open_reader(data) as reader, pytest.raises(ValueError, match="packed as"):
        reader.read(out, cast=True)
    assert not out.any()
