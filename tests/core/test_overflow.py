"""The check of a cast's range, for every pair of dtypes, against exact arithmetic."""

import math
from fractions import Fraction
from functools import cache

import ml_dtypes
import numpy as np
import pytest

import asyncio_tensors as at
from asyncio_tensors._core import cast_fault
from asyncio_tensors._native import Cast, overflow

EXTENSIONS = [
    name for name in dir(ml_dtypes) if name.startswith(("float", "bfloat", "int", "uint"))
]
REALS = [np.dtype(each) for each in [*"?bBhHiIqQefdg", *EXTENSIONS]]


def astype(values, dtype):
    with np.errstate(all="ignore"):
        return np.asarray(values).astype(dtype)


def exact(values):
    """Fractions, and floats for what is not finite."""
    if values.dtype.kind in "biu":
        return [Fraction(int(each)) for each in values]
    wide = values if values.dtype.char == "g" else astype(values, "f8")
    return [Fraction(*x.as_integer_ratio()) if np.isfinite(x) else float(x) for x in wide]


def comparable(numbers):
    return [each if each == each else None for each in numbers]


@cache
def ends(dtype):
    if dtype.kind == "b":
        return Fraction(0), Fraction(1)
    info = ml_dtypes.finfo(dtype) if is_float(dtype) else ml_dtypes.iinfo(dtype)
    return tuple(exact(np.array([info.min, info.max], dtype)))


def is_float(dtype):
    return "float" in dtype.name


def near_the_ends(stored, wanted):
    low, high = (np.longdouble(float(min(max(end, -1e308), 1e308))) for end in ends(wanted))
    with np.errstate(all="ignore"):
        points = [end * k + step for end in (low, high) for k, step in [
            (1, 0), (1, 0.5), (1, -0.5), (1, 1), (1, -1), (1.0001, 0), (1.002, 0), (1.04, 0),
            (1.1, 0), (1.2, 0), (3, 0), (1e30, 0),
        ]]  # fmt: skip
        points = astype(np.array([*points, 0, 1, -1, np.inf, -np.inf, np.nan], "g"), "f8")
    if stored.kind in "iu":
        least, most = map(int, ends(stored))
        whole = [int(x) + step for x in points if np.isfinite(x) for step in (-1, 0, 1)]
        return np.unique(np.array([min(max(x, least), most) for x in whole], stored))
    info = [] if stored.kind == "b" else [ml_dtypes.finfo if is_float(stored) else ml_dtypes.iinfo]
    own = [np.array([each(stored).min, each(stored).max], stored) for each in info]
    return np.concatenate([astype(points, stored), *own])


def in_range(value, result, wanted):
    low, high = ends(wanted)
    if isinstance(value, float):
        return repr(value) == repr(result)
    if wanted.kind == "b":
        return low <= value <= high
    if not is_float(wanted):
        return low <= math.trunc(value) <= high
    if wanted.name.startswith(("float4", "float6")):
        below = exact((astype([high], "f8").astype(wanted).view("u1") - 1).view(wanted))[0]
        return abs(value) < high + (high - below) / 2
    return low <= value <= high or isinstance(result, Fraction)


def cast(values, wanted, how):
    result = np.empty(values.shape, wanted)
    Cast(result.dtype, values.dtype, how).apply(result, values)
    return result


@pytest.mark.parametrize("wanted", REALS, ids=str)
def test_every_pair(wanted):
    low, high = ends(wanted)
    for stored in REALS:
        if stored == wanted or cast_fault(stored, wanted):
            continue
        values = near_the_ends(stored, wanted)
        rounded = exact(astype(values, wanted))
        pairs = list(zip(exact(values), rounded, strict=True))
        fits = np.array([in_range(*pair, wanted) for pair in pairs])
        nearest = [
            result if fit and isinstance(value, float) else
            value if value != value else
            low if value < low else high if value > high else result
            for (value, result), fit in zip(pairs, fits, strict=True)
        ]  # fmt: skip
        kept = np.array([fit or each == each for fit, each in zip(fits, nearest, strict=True)])
        for how, chosen in ("error", fits), ("saturate", kept):
            expected = [each for each, take in zip(nearest, chosen, strict=True) if take]
            found = exact(cast(values[chosen], wanted, how))
            assert comparable(found) == comparable(expected), (stored, how)
            for value in values[~chosen]:
                with pytest.raises(at.CastError):
                    cast(np.append(values[fits][:1], np.array([value], stored)), wanted, how)
        assert comparable(exact(cast(values, wanted, "allow"))) == comparable(rounded)


@pytest.mark.parametrize(
    ("values", "stored", "wanted", "saturated"),
    [
        ([65519.9, -65520], "f4", "f2", [65504, -65504]),
        ([464, 465, -np.inf], "f4", "float8_e4m3fn", [448, 448, -448]),
        ([np.inf, 7e4], ">f4", "f2", [np.inf, 65504]),
        ([-0.9, -1], "f8", "u1", [0, 0]),
        ([2.0**63], "f4", "i8", [2**63 - 1]),
        ([2**63], "u8", "i8", [2**63 - 1]),
        ([-1], "i8", "u8", [0]),
        ([7.5, 8], "f4", "int4", [7, 7]),
        ([-1, 0, 2], "i4", "?", [False, False, True]),
        ([0, 4], "f4", "float8_e8m0fnu", [2.0**-127, 4]),
        ([1e39], "f8", "c8", [float(np.finfo("f4").max)]),
        ([1 - 1e39j], ">c16", "c8", [complex(1, np.finfo("f4").min)]),
    ],
)
def test_the_edges(values, stored, wanted, saturated):
    values = np.array(values, stored)
    with pytest.raises(at.CastError, match=f"outside the range of {np.dtype(wanted).name}"):
        cast(values, wanted, "error")
    assert cast(values, wanted, "saturate").tolist() == saturated


@pytest.mark.parametrize("orders", ["CC", "FF", "CF", "FC"])
@pytest.mark.parametrize("step", [1, 2, -1])
def test_any_layout(orders, step):
    values = np.array([[1, 2, 3], [4, -7e4, 6], [7, 8, 9]], "f4", order=orders[0])[:, ::step]
    result = np.empty(values.shape, "f2", order=orders[1])
    Cast(result.dtype, values.dtype, "saturate").apply(result, values)
    assert result.tolist() == values.clip(-65504).tolist()
    values[0, 0] = 7e4
    with pytest.raises(at.CastError, match=r"^a\.npz: tensor 'w' has the value 70000\.0, which"):
        Cast(result.dtype, values.dtype, "error", "a.npz", "w").apply(result, values)


def test_nan_has_no_nearest_value():
    with pytest.raises(at.CastError, match=r'the value nan.*overflow="allow"'):
        cast(np.array([1e9, np.nan]), "i2", "saturate")


@pytest.mark.parametrize(
    ("stored", "wanted"),
    [("f2", "bfloat16"), ("bfloat16", "f4"), ("i8", "f4"), ("u1", "i2"), ("?", "u1"), ("f4", "c8")],
)
def test_a_cast_that_cannot_overflow_looks_at_no_value(stored, wanted, monkeypatch):
    monkeypatch.setattr(overflow, "_extremes", None)
    assert cast(np.ones(6, stored)[::2], wanted, "error").all()
