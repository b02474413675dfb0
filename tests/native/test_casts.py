"""The core's casts, against NumPy's `astype`, bit for bit."""

from functools import cache
from itertools import permutations, product

import numpy as np
import pytest

from asyncio_tensors._core import cast_fault
from asyncio_tensors._native import kernel

from ..core.test_overflow import REALS, astype, ends, exact, in_range
from .processors import VECTORS, without

FLOATS = [np.dtype(each) for each in ("f8", "f4", "f2", "bfloat16")]
INTEGERS = [np.dtype(each) for each in ("?", "i1", "u1", "i2", "u2", "i4", "u4", "i8")]
WIDE = [np.dtype(each) for each in ("i4", "i8", "f4", "f8")]
PAIRS = [
    *permutations(FLOATS, 2),
    *[pair for pair in product(INTEGERS, WIDE) if pair[0] != pair[1] and pair != ("u4", "i4")],
    *[(np.dtype("float8_e4m3fn"), np.dtype(each)) for each in ("?", "bfloat16", "f4", "f8")],
]


@pytest.fixture(autouse=True, params=[0, VECTORS], ids=["best", "portable"])
def processor(request):
    with without(request.param):
        kernel.cache_clear()
        yield
    kernel.cache_clear()


@cache
def patterns(dtype):
    """Every value of a narrow dtype. Of a wide one, those beside each tie, and random ones."""
    bits, unsigned = 8 * dtype.itemsize, np.dtype(f"u{dtype.itemsize}")
    if bits <= 16:
        return np.arange(1 << bits).astype(unsigned).view(dtype)
    tops = np.arange(1 << 16, dtype=unsigned) << bits - 16
    centres = [tops, tops | 1 << bits - 17, np.array([1 << k for k in range(bits)], unsigned)]
    centres.append(-centres[-1])
    if dtype.kind == "f":
        for narrow in FLOATS[2:]:
            steps = astype(patterns(narrow)[: 1 << 15], "f8")
            steps = steps[np.isfinite(steps)]
            ties = steps + np.diff(steps, append=2 * steps[-1] - steps[-2]) / 2
            centres += [astype(sign * ties, dtype).view(unsigned) for sign in (1, -1)]
        centres.append(astype([2.0**128 - 2.0**103, 2.0**-150], dtype).view(unsigned))
    centre = np.concatenate(centres)
    random = np.frombuffer(np.random.default_rng(0).bytes(1 << 18), unsigned)
    return np.concatenate([centre - 1, centre, centre + 1, random]).view(dtype)


def convert(values, into):
    result = np.empty(values.shape, into)
    return result, kernel(into, values.dtype).convert(result, values)


def assert_as_numpy(values, result):
    expected, bits = astype(values, result.dtype), f"u{result.itemsize}"
    wrong = np.flatnonzero(result.view(bits) != expected.view(bits))[:3]
    assert not wrong.size, [each[wrong].tobytes().hex() for each in (values, result, expected)]


@pytest.mark.parametrize(("out_of", "into"), PAIRS, ids=str)
def test_values(out_of, into):
    assert_as_numpy(patterns(out_of), convert(patterns(out_of), into)[0])


@pytest.mark.parametrize(("out_of", "into"), PAIRS, ids=str)
def test_every_alignment_and_tail(out_of, into):
    values = np.random.default_rng(0).choice(patterns(out_of), 2100)
    expected, run = astype(values, into).tobytes(), kernel(into, out_of).convert
    for count in [*range(70), 1023, 1024, 1025, 2100]:
        for shift in range(8):
            before, after = shift + 8 * (count % 4), (shift * 3 + count) % 32
            source = np.frombuffer(bytes(before) + values[:count].tobytes(), out_of, count, before)
            memory = bytearray(b"\xa5" * (after + count * into.itemsize + 64))
            run(np.frombuffer(memory, into, count, after), source)
            assert memory == b"\xa5" * after + expected[: count * into.itemsize] + b"\xa5" * 64


@pytest.mark.parametrize(
    ("out_of", "into"), [*permutations(FLOATS, 2), (WIDE[1], WIDE[0])], ids=str
)
def test_only_what_is_out_of_range_is_suspect(out_of, into):
    values = patterns(out_of)
    before, after = astype(values, "f8"), astype(astype(values, into), "f8")
    outside = before != after if into.kind == "i" else np.isfinite(before) & np.isinf(after)
    assert not convert(values[~outside], into)[1]
    ordered = values[outside][np.argsort(before[outside])]
    negative = np.count_nonzero(before[outside] < 0)
    for culprit in ordered[[0, negative - 1, negative, -1]] if negative else []:
        for place in [*range(40), 1023, 1024, 1060]:
            block = np.zeros(1061, out_of)
            block[place] = culprit
            assert convert(block, into)[1], (culprit, place)


@pytest.mark.parametrize("out_of", [each for each in REALS if each.itemsize == 1], ids=str)
def test_every_byte(out_of):
    values = patterns(out_of)
    for into in [*REALS, np.dtype("c8")]:
        if into != out_of and into.itemsize <= 8 and not cast_fault(out_of, into):
            assert_as_numpy(values, convert(values, into)[0])


@pytest.mark.parametrize("into", ["f2", "f4", "u1", "i8", "float8_e4m3fn", "float4_e2m1fn"])
@pytest.mark.parametrize("out_of", ["float8_e5m2", "float8_e8m0fnu", "i1"])
def test_which_bytes_are_suspect(out_of, into):
    values, into = patterns(np.dtype(out_of)), np.dtype(into)
    if cast_fault(values.dtype, into):
        assert kernel(into, values.dtype) is None
        return
    low, high = ends(into)
    for place, (value, result) in enumerate(
        zip(exact(values), exact(astype(values, into)), strict=True)
    ):
        suspect = convert(values[place : place + 1], into)[1]
        if not in_range(value, result, into):
            assert suspect, value
        elif isinstance(value, float) or low <= value <= high:
            assert not suspect, value


@pytest.mark.parametrize(
    ("out_of", "into"),
    [("f4", "f4"), (">f4", "f2"), ("u1", ">f4"), ("f4", "i4"), ("S1", "f4"), ("u1", "c16")],
)
def test_other_casts_are_left_to_numpy(out_of, into):
    assert kernel(np.dtype(into), np.dtype(out_of)) is None
