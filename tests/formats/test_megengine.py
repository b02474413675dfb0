import io
import struct

import ml_dtypes
import numpy as np
import pytest

import asyncio_tensors as at

from ..support.arrays import assert_all_same, assert_same, noise
from ..support.endpoints import cut, iterate

pytestmark = pytest.mark.anyio

CODES = {0: "f4", 1: "u1", 2: "i1", 3: "i2", 4: "i4", 9: "f2", 12: "?", 13: "u2", 14: "c8"}


def dump(name, code, array):
    shape = (*array.shape, *[0] * (7 - array.ndim))
    return struct.pack("<10I", len(name), code, 7, *shape) + name + array.tobytes()


@pytest.mark.parametrize(("code", "dtype"), [*CODES.items(), (11, ml_dtypes.bfloat16)])
async def test_a_named_tensor_goes_both_ways(code, dtype):
    array = noise((3, 2, 4), dtype).T
    await at.save(file := io.BytesIO(), {"conv{1}": array}, format="megengine")
    assert file.getvalue() == dump(b"conv{1}", code, array)
    assert_all_same(await at.load_dict(iterate(cut(file.getvalue(), 7))), {"conv{1}": array})


async def test_quantized_values_are_read_as_their_integers():
    array = noise(5, "i1")
    assert_same(await at.load(dump(b"q", 100002, array), format="megengine"), array)
    with pytest.raises(at.FormatError, match="QuantizedS4"):
        await at.load(dump(b"q", 100004, array))


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (np.zeros(2), "float64"),
        (np.zeros((), "f4"), "shape"),
        (np.zeros((2, 0), "f4"), "shape"),
        (np.zeros((1,) * 8, "f4"), "shape"),
        ({"a": np.zeros(1, "f4"), "b": np.zeros(1, "f4")}, "one tensor"),
    ],
)
async def test_what_it_cannot_hold_is_refused(data, cause):
    with pytest.raises(ValueError, match=cause):
        await at.save(file := io.BytesIO(), data, format="megengine")
    assert file.getvalue() == b""


async def test_a_short_dump_gives_both_sizes():
    with pytest.raises(at.TruncatedError, match="expected 49 bytes, found 48"):
        await at.load(dump(b"x", 0, np.zeros(2, "f4"))[:-1])
