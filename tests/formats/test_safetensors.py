"""The reference implementation is the oracle, through its dtype-blind `deserialize`."""

import io
import json

import numpy as np
import pytest

import asyncio_tensors as at

from ..support.arrays import (
    NUMBERS,
    assert_all_same,
    assert_same,
    entry,
    noise,
    random_array,
    raw_safetensors,
)
from ..support.endpoints import ForeignReader, cut, cut_anywhere
from ..support.peers import on_host_and_device

STORABLE = [dtype for dtype in NUMBERS if dtype != "c16"]
EXTENSIONS = {
    "BF16": "bfloat16",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E5M2": "float8_e5m2",
    "F8_E8M0": "float8_e8m0fnu",
}
NAMES = ["w", "", "a.b/c", "温度", '"\\\n\x00', "😀", "__meta__"]


@pytest.fixture
def reference():
    pytest.importorskip("safetensors.numpy")
    return pytest.importorskip("safetensors")


def saved(data, **options):
    at.sync.save(file := io.BytesIO(), data, **options)
    return file.getvalue()


def header_of(data):
    return json.loads(data[8 : 8 + int.from_bytes(data[:8], "little")])


def random_arrays(rng):
    return {NAMES[i]: random_array(rng, STORABLE) for i in rng.permutation(7)[: rng.integers(1, 8)]}


@on_host_and_device
@pytest.mark.parametrize("seed", range(15))
def test_we_read_what_the_reference_writes(seed, device, reference):
    rng = np.random.default_rng(seed)
    arrays = {name: array.copy() for name, array in random_arrays(rng).items()}
    data = reference.numpy.save(arrays, {"k": "v"})
    for source in data, ForeignReader(cut_anywhere(data, rng)):
        found = at.sync.load_dict(source, device=device)
        assert_all_same(dict(sorted(found.items())), dict(sorted(arrays.items())))


@on_host_and_device
@pytest.mark.parametrize("seed", range(15))
def test_the_reference_reads_what_we_write(seed, device, reference):
    arrays = random_arrays(np.random.default_rng(seed))
    data = saved(arrays)
    assert_all_same(dict(sorted(reference.numpy.load(data).items())), dict(sorted(arrays.items())))
    assert_all_same(loaded := at.sync.load_dict(data, device=device), arrays)
    assert saved(loaded) == data
    base = 8 + int.from_bytes(data[:8], "little")
    for name, found in header_of(data).items():
        assert (
            not arrays[name].size or (base + found["data_offsets"][0]) % arrays[name].itemsize == 0
        )


def test_metadata_reaches_the_reference(reference, tmp_path):
    metadata = {"format": "pt", "温": '"\n'}
    at.sync.save(tmp_path / "a.safetensors", {"w": np.arange(3)}, metadata=metadata)
    with reference.safe_open(tmp_path / "a.safetensors", "np") as file:
        assert file.metadata() == metadata


@on_host_and_device
@pytest.mark.parametrize("code", EXTENSIONS)
def test_bfloat16_and_float8_keep_every_bit_pattern(code, device, reference):
    dtype = np.dtype(EXTENSIONS[code])
    array = np.arange(256**dtype.itemsize, dtype=f"u{dtype.itemsize}").view(dtype)
    data = saved({"w": array})
    [(_, found)] = reference.deserialize(data)
    assert (found["dtype"], bytes(found["data"])) == (code, array.tobytes())
    assert_same(at.sync.load(data, device=device), array)


@on_host_and_device
def test_misaligned_values_arrive_in_aligned_memory(device):
    header = json.dumps({"u": entry("U8", [3], 0, 3), "f": entry("F32", [2], 3, 11)}).encode()
    expected = {"u": np.array([1, 2, 3], "u1"), "f": np.array([1.5, 2.5], "f4")}
    data = raw_safetensors(header.ljust(131), b"\1\2\3" + expected["f"].tobytes())
    with at.sync.open_reader(data, device=device) as reader:
        for found in dict(reader), at.sync.load_dict(data, device=device):
            assert_all_same(found, expected)
            assert found["f"].ctypes.data % 4 == 0


@on_host_and_device
def test_an_unknown_dtype_is_named_and_blocks_no_other_tensor(device):
    header = {
        "f": entry("F32", [1], 0, 4),
        "odd": entry("Q3_K", [8], 4, 7),
        "b": entry("BF16", [2], 7, 11),
        "none": entry("F32", [0, 2], 11, 11),
        "e": entry("F8_E8M0", [1], 11, 12),
    }
    data = raw_safetensors(header, bytes(range(12)))
    expected = {
        "f": np.frombuffer(b"\0\1\2\3", "f4"),
        "b": np.frombuffer(bytes(range(7, 11)), "bfloat16"),
        "none": np.zeros((0, 2), "f4"),
        "e": np.frombuffer(b"\x0b", "float8_e8m0fnu"),
    }
    for source in data, ForeignReader(cut(data, 5)):
        assert_all_same(at.sync.load_dict(source, list(expected), device=device), expected)
    with pytest.raises(at.FormatError, match=r"'odd'.*Q3_K"):
        at.sync.load_dict(data, device=device)
    with at.sync.open_reader(data, device=device) as reader:
        first = reader.read()
        with pytest.raises(at.FormatError, match="Q3_K"):
            reader.read()
        reader.skip()
        assert_all_same(dict([first, *reader]), expected)


@pytest.mark.parametrize(
    "array",
    [
        np.arange(6).reshape(2, 3).T,
        np.arange(10)[::2],
        np.arange(6, dtype=">i4"),
        np.arange(300_000, dtype=">f8").reshape(500, -1).T[::-1],
        np.array([1 + 2j, 3 - 4j], ">c8"),
    ],
    ids=["transposed", "stepped", "big-endian", "all three", "big-endian complex"],
)
def test_values_are_stored_little_endian_in_c_order(array):
    expected = array.astype(array.dtype.newbyteorder("<"), order="C")
    data = saved({"w": array})
    assert data.endswith(expected.tobytes())
    assert_same(at.sync.load(data), expected)


def test_tensors_may_be_listed_in_another_order_than_stored():
    data = raw_safetensors({"b": entry("U8", [1], 1, 2), "a": entry("U8", [1], 0, 1)}, b"\1\2")
    for source in data, ForeignReader([data]):
        assert [(k, v.item()) for k, v in at.sync.load_dict(source).items()] == [("b", 2), ("a", 1)]


def test_a_header_of_many_windows_with_wide_characters():
    arrays = {f"温度😀{index}": np.array(index) for index in range(4000)}
    assert_all_same(at.sync.load_dict(saved(arrays, metadata={"k": "é" * 400_000})), arrays)


def test_a_file_of_no_tensors_is_an_empty_dict():
    assert at.sync.load_dict(saved({})) == {}
    assert at.sync.load_dict(raw_safetensors({"__metadata__": None})) == {}
    with pytest.raises(at.EndOfTensors):
        at.sync.load(saved({}))


ONE = json.dumps(entry("U8", [4], 0, 4)).encode()
BROKEN = {
    "gap": {"a": entry("U8", [3], 1, 4)},
    "overlaps": {"a": entry("U8", [4], 0, 4), "b": entry("U8", [2], 2, 4)},
    "takes 8 bytes": {"a": entry("F32", [2], 0, 4)},
    "data_offsets": {"a": entry("U8", [4], 4, 0)},
    "expected dtype": {"a": {"dtype": "U8", "shape": [4]}},
    "not a size": {"a": entry("U8", [-2, -2], 0, 4)},
    "too large": {"a": entry("U8", [2**40, 2**40], 0, 4)},
    "twice": b'{"a":%b,"a":%b}' % (ONE, ONE),
    "UTF-8": b'{"\xff":%b}' % ONE,
    "expected the end": b'{"a":%b}x' % ONE,
    "expected a name": b'{"a":%b,}' % ONE,
    "expected a value": b'{"a":' + b"[" * 100_000,
}


@pytest.mark.parametrize("says", BROKEN)
def test_a_broken_header_is_explained(says):
    with pytest.raises(at.FormatError, match=says):
        at.sync.load_dict(raw_safetensors(BROKEN[says], bytes(4)))


@pytest.mark.parametrize(
    ("data", "says"),
    [
        ({"w": noise(2, "c16")}, "complex128"),
        ({"w": np.array(["a"])}, "U1"),
        ({"__metadata__": noise(2)}, "__metadata__"),
        ({"\ud800": noise(2)}, "Unicode"),
    ],
)
def test_what_the_format_cannot_hold_is_refused_before_a_byte_is_written(data, says):
    with pytest.raises(ValueError, match=says):
        at.sync.save(file := io.BytesIO(), {"fine": noise(2), **data})
    assert not file.getvalue()


SPELLINGS = {
    "compact": lambda header: json.dumps(header, separators=(",", ":")),
    "spaced": json.dumps,
    "indented": lambda header: json.dumps(header, indent=1),
    "sorted": lambda header: json.dumps(header, sort_keys=True),
}


@pytest.mark.parametrize("spell", SPELLINGS.values(), ids=SPELLINGS)
def test_a_long_header_means_the_same_however_it_is_spelt(spell):
    values = np.arange(15_000, dtype="<i4").reshape(5000, 3)
    names = [f"é{n}" if n % 700 == 3 else f"t{n}" for n in range(len(values))]
    header = {name: entry("I32", [3], 12 * n, 12 * n + 12) for n, name in enumerate(names)}

    def load(text):
        return at.sync.load_dict(raw_safetensors(text.encode(), values.tobytes()))

    found = load(spell(header))
    assert_same(np.stack([found[name] for name in names]), values)
    with pytest.raises(at.FormatError, match="lists 't7' twice"):
        load(spell(header).replace('"t4000"', '"t7"'))
    header["t2500"]["shape"] = [4]
    with pytest.raises(at.FormatError, match=r"'t2500'.* takes 16 bytes"):
        load(spell(header))
