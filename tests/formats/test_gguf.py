import json
import struct

import ml_dtypes
import numpy as np
import pytest

import asyncio_tensors as at
from trials import model_files

from ..support.arrays import assert_all_same, assert_same, entry, noise, raw_safetensors
from .indexes import index_of

gguf = pytest.importorskip("gguf")

Type = gguf.GGMLQuantizationType
PLAIN = ["f2", "f4", "f8", "i1", "i2", "i4", "i8"]
QUANTIZED = [
    kind for kind, (block, _) in gguf.GGML_QUANT_SIZES.items() if block > 1 and kind != Type.Q8_1
]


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


@pytest.mark.parametrize(("kind", "values", "nbytes"), [(42, 64, 18), (9, 32, 36), (9, 32, 40)])
def test_q2_0_and_q8_1_as_ggml_or_the_gguf_package_has_it(kind, values, nbytes):
    arrays = {name: noise((7, 3 * nbytes), "u1", ord(name)) for name in "ab"}
    tensors = {name: (kind, (7, 3 * values), each.tobytes()) for name, each in arrays.items()}
    assert_all_same(at.sync.load_dict(model_files.gguf(tensors)), arrays)


@pytest.mark.parametrize("order", gguf.GGUFEndian)
def test_every_key_is_metadata(tmp_path, order):
    arrays = {
        "words": [f'"é\n {number}' * (1 + number % 7) for number in range(5000)],
        "scores": [0.1, -2.5] * 2000,
        "flags": [True, False],
        "nested": [[1, -2], [3]],
    }

    def prepare(writer):
        for name, values in arrays.items():
            writer.add_array(name, values)
        writer.add_float32("eps", 1e-5)
        writer.add_bool("on", True)
        writer.add_int64("n", -3)
        writer.add_string("Name", "É\n")

    with at.sync.open_archive(write(tmp_path / "a.gguf", {}, prepare, endianess=order)) as archive:
        metadata = archive.metadata
    expected = {"general.architecture": "llama", "eps": "1e-05", "on": "true", "n": "-3"}
    expected |= {name: json.dumps(each, ensure_ascii=False) for name, each in arrays.items()}
    assert dict(metadata) == {**expected, "Name": "É\n"}


def test_an_array_is_decoded_only_when_it_is_asked_for(monkeypatch):
    monkeypatch.setattr("asyncio_tensors._formats.gguf._array", None)
    data = model_files.gguf({}, [model_files.key("k", 9, struct.pack("<IQB", 0, 1, 7))])
    with at.sync.open_archive(data) as archive:
        assert (list(archive.metadata), "k" in archive.metadata) == (["k"], True)
        monkeypatch.undo()
        assert archive.metadata["k"] == "[7]"


def test_a_value_that_a_repeated_key_hides_is_reported():
    keys = [
        model_files.key(name, 0, value)
        for name, value in zip("aabb", b"1 1 1 2".split(), strict=True)
    ]
    index = index_of(model_files.gguf({}, keys))
    assert dict(index.metadata) == {"a": "49", "b": "50"}
    assert index.skipped == ["an earlier value of the key 'b'"]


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


def test_a_quantized_tensor_is_not_saved_as_plain_bytes(tmp_path):
    kind = "Q4_0"
    tensors = at.sync.load_dict(PACKED[kind])
    assert tensors["q"].dtype.metadata == {"packed": kind}
    with pytest.raises(at.FormatError, match=f"packed as {kind}"):
        at.sync.save(tmp_path / "q.safetensors", tensors)
    assert not list(tmp_path.iterdir())
