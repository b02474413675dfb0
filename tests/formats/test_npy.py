import io
import pickle
import warnings

import numpy as np
import pytest

import asyncio_tensors as at

from ..support.arrays import (
    EXOTIC,
    NUMBERS,
    RECORDS,
    assert_same,
    assert_same_bytes,
    noise,
    npy,
    npy_header,
    raw_npy,
)
from ..support.peers import on_host_and_device

SHAPES = [(), (0,), (1,), (2, 1), (8, 1), (2, 2), (2, 2, 1), (0, 3)]
SIX = np.arange(6, dtype="<i4").tobytes()


def saved(array, **options):
    at.sync.save(file := io.BytesIO(), array, **options)
    return file.getvalue()


def quietly(call, *args, **options):
    with warnings.catch_warnings(action="ignore", category=UserWarning):
        return call(*args, **options)


def extremes(dtype):
    if dtype.kind == "b":
        return np.array([True, False])
    if dtype.kind in "iu":
        return np.array([np.iinfo(dtype).min, np.iinfo(dtype).max], dtype)
    info = np.finfo(dtype)
    values = [info.min, info.max, info.smallest_subnormal, -0.0, np.inf, -np.inf, np.nan, info.eps]
    return np.array(values, info.dtype).view(dtype)


@on_host_and_device
@pytest.mark.parametrize("dtype", NUMBERS)
def test_extreme_values_in_every_shape(dtype, device):
    for shape in SHAPES:
        array = np.resize(extremes(np.dtype(dtype)), shape)
        assert_same(loaded := at.sync.load(npy(array), device=device), array)
        assert saved(loaded) == npy(array)


@on_host_and_device
@pytest.mark.parametrize("dtype", [*EXOTIC, *RECORDS], ids=str)
def test_every_other_dtype_in_both_orders(dtype, device, tmp_path):
    for array in [
        noise((3, 4), dtype),
        noise((3, 4), dtype).T,
        noise((), dtype),
        noise((0, 3), dtype),
    ]:
        (tmp_path / "a").write_bytes(npy(array))
        for source in npy(array), tmp_path / "a":
            assert_same(loaded := at.sync.load(source, device=device), array)
            assert saved(loaded) == npy(array)


@pytest.mark.parametrize(
    "array",
    [
        np.zeros(3, []),
        np.zeros(3, "V0"),
        np.ndarray(3, "S0"),
        np.ndarray(3, "U0"),
        np.zeros(2, "M8"),
        np.zeros(2, np.dtype([("a", "u1"), ("b", "f8")], align=True)),
        np.zeros(2, {"names": ["a"], "formats": ["i2"], "offsets": [3], "itemsize": 9}),
        np.zeros(2, [("a\n\\'\"", "i1"), ("b", "f4", (0,))]),
        np.arange(2).reshape((1,) * 63 + (2,)),
        np.zeros((0, 10**15)),
        np.broadcast_to(np.arange(3), (4, 3)),
        np.frombuffer(bytes(range(17)), "i4", offset=1),
        np.rec.array([(1, 2.0)]),
        np.float32(1.5),
    ],
    ids=lambda array: f"{array.dtype.str}-{array.ndim}",
)
def test_odd_arrays_are_written_and_read_as_numpy_does(array, tmp_path):
    (tmp_path / "a").write_bytes(data := npy(array))
    assert saved(array) == data
    expected = np.load(io.BytesIO(data))
    for found in at.sync.load(tmp_path / "a"), *at.sync.load_dict(data * 3).values():
        # By value, since np.load leaves the padding between fields unset.
        np.testing.assert_array_equal(found, expected, strict=True)


def test_headers_of_every_length_are_padded_as_numpy_pads_them():
    for length in range(1, 70):
        array = np.zeros((2, 11), [("x" * length, "u1")], order="F" if length % 2 else "C")
        assert saved(array) == npy(array)


@pytest.mark.parametrize(
    "header",
    [
        "{'descr': '<i4', 'fortran_order': False, 'shape': (2L, 3L), }\n",
        "{'descr': '<i4', 'fortran_order': False, 'shape': (2, 3)}",
        "{'shape': (2, 3), 'fortran_order': True, 'descr': '<i4', }\n",
        '{"descr":"<i4","fortran_order":False,"shape":(6,)}\n',
        "{'descr': '<i4', 'fortran_order': False, 'shape': (2, 3), }".ljust(71) + "\n",
        "{'descr': [(u'1L', '<i4'), ('b', '<i4', (2L,))], 'fortran_order': False, 'shape': (2L,)}",
    ],
)
def test_headers_as_other_writers_spell_them(header, tmp_path):
    (tmp_path / "a").write_bytes(data := raw_npy(header, SIX))
    expected = quietly(np.load, io.BytesIO(data))
    for array in at.sync.load(tmp_path / "a"), *at.sync.load_dict(data * 3).values():
        assert_same(array, expected)
        assert array.flags.aligned


@pytest.mark.parametrize(
    ("fields", "version"),
    [
        ([(f"field{index}", "f4") for index in range(600)], 1),
        ([(f"field{index}", "f4") for index in range(5000)], 2),
        ([("温度", "f4")], 3),
    ],
    ids=["600 fields", "5000 fields", "Chinese"],
)
def test_headers_that_need_a_later_version_or_that_numpy_finds_too_long(fields, version):
    data = quietly(npy, array := noise(3, fields))
    assert data[6] == version
    assert_same(at.sync.load(data), array)
    assert_same_bytes(saved(array), data)


@pytest.mark.parametrize("version", [(1, 0), (2, 0), (3, 0)])
def test_every_version_of_a_simple_header(version):
    np.lib.format.write_array(file := io.BytesIO(), array := np.arange(3), version)
    assert_same(at.sync.load(file.getvalue()), array)


@pytest.mark.parametrize("dtype", ["bfloat16", "float8_e4m3fn", "float8_e5m2", [("a", "bfloat16")]])
def test_a_dtype_that_numpy_would_turn_into_void_is_refused(dtype, tmp_path):
    with pytest.raises(at.FormatError, match="safetensors"):
        at.sync.save(tmp_path / "a.npy", np.zeros(2, dtype))
    assert not list(tmp_path.iterdir())


def test_objects_are_neither_saved_nor_unpickled(tmp_path):
    class Marker:
        def __reduce__(self):
            return (tmp_path / "unpickled").touch, ()

    with pytest.raises(at.FormatError, match="objects"):
        saved(np.array([None]))
    for descr in "|O", [("a", "|O")]:
        with pytest.raises(at.FormatError, match="objects"):
            at.sync.load(npy_header((1,), descr) + pickle.dumps(Marker()))
    assert not (tmp_path / "unpickled").exists()


def nested(depth):
    return "<i4" if not depth else [("a", nested(depth - 1))]


BROKEN = {
    "an expression": raw_npy("{'descr': '<i4', 'fortran_order': False, 'shape': (2*3,)}"),
    "a call": raw_npy("{'descr': str('<i4'), 'fortran_order': False, 'shape': (6,)}"),
    "a missing key": raw_npy("{'descr': '<i4', 'shape': (6,)}"),
    "a number for the order": raw_npy("{'descr': '<i4', 'fortran_order': 1, 'shape': (6,)}"),
    "no dict": raw_npy("[1]"),
    "no text": raw_npy(""),
    "brackets": raw_npy("[" * 5000),
    "not UTF-8": raw_npy(b"{'\xff': 1}", version=3),
    "version 4": raw_npy("{}", version=4),
    "a negative size": npy_header((-1,)),
    "a bool for a size": npy_header((True,)),
    "a number for the shape": npy_header(6),
    "65 axes": npy_header((1,) * 65),
    "an overflow": npy_header((2**40, 2**40)),
    "an empty overflow": npy_header((0, 2**40, 2**40)),
    "an unknown dtype": npy_header((6,), "<q9"),
    "a deep dtype": npy_header((6,), nested(33)),
}


@pytest.mark.parametrize("fault", BROKEN)
def test_a_broken_header_is_a_format_error_with_the_path(fault, tmp_path):
    (tmp_path / "broken").write_bytes(BROKEN[fault] + SIX)
    with pytest.raises(at.FormatError, match=r"/broken'") as caught:
        at.sync.load(tmp_path / "broken")
    assert not isinstance(caught.value, at.TruncatedError)


def test_the_deepest_dtype_allowed_loads():
    assert at.sync.load(npy_header((6,), nested(32)) + SIX).tobytes() == SIX


def test_bytes_after_a_record_are_reported_with_their_offset():
    data = npy(np.arange(3))
    for load in at.sync.load, at.sync.load_dict:
        with pytest.raises(at.FormatError, match=f"offset {len(data)}"):
            load(data + b"something else")


@pytest.mark.parametrize("dtype", ["<M8[ns]", ">m8[D]", "<i2"])
@pytest.mark.parametrize("version", [(1, 0), (2, 0), (3, 0)])
@pytest.mark.parametrize("order", "CF")
def test_runs_of_records_in_any_version_and_with_any_unit(dtype, version, order, tmp_path):
    arrays = [noise((2, 3), dtype, seed).copy(order) for seed in range(70)]
    arrays[40:] = [array.view("<M8[s]" if "8" in dtype else "<u2") for array in arrays[40:]]
    with open(tmp_path / "a", "wb") as file:
        for array in arrays:
            np.lib.format.write_array(file, array, version)
    with at.sync.open_archive(tmp_path / "a") as archive, at.sync.open_reader(file.name) as reader:
        assert_same(reader.read_stack(99), np.stack(arrays[:40], dtype=dtype))
        for found in at.sync.load_dict(file.name).values(), map(archive.read, archive.specs):
            for array, expected in zip(found, arrays, strict=True):
                assert_same(array, expected)


def test_renaming_a_field_changes_no_other_result():
    data = npy(np.zeros(2, [("a", "u1")]))
    first, second = at.sync.load_dict(data * 2).values()
    first.dtype.names = ("b",)
    assert second.dtype.names == at.sync.load(data).dtype.names == ("a",)


@pytest.mark.parametrize("place", range(12))
def test_a_damaged_start_is_not_taken_for_the_header_before_it(place):
    record = raw_npy("{'descr':'<i4','fortran_order':False,'shape':(6,)}", SIX, version=2)
    damaged = bytearray(record)
    damaged[place] ^= 16
    with pytest.raises((at.FormatError, at.LimitError), match=f"offset {2 * len(record)}"):
        at.sync.load_dict(record * 2 + damaged + record)
