"""Casts give what NumPy's `astype` gives: on the host, on devices, and in the kernel itself."""

import asyncio
import itertools
from functools import partial

import ml_dtypes
import numpy as np
import pytest

import asyncio_tensors as at
from asyncio_tensors._core import Span
from asyncio_tensors._devices import cast_kernel

from .host_kernels import cast_on_the_host
from .rigs import npy, same

pytestmark = pytest.mark.anyio

SMALL_FLOATS = ["float8_e4m3fn", "float8_e5m2", "float8_e4m3fnuz", "float8_e5m2fnuz"]
FLOATS = ["f8", "f4", "f2", "bfloat16", *SMALL_FLOATS]
INTEGERS = ["?", "i1", "u1", "i2", "u2", "i4", "u4", "i8", "u8"]


def astype(array, dtype):
    with np.errstate(all="ignore"):
        return array.astype(dtype)


def hard_values(dtype):
    """All values of a narrow dtype. Of a wide one, the narrower ones' ties, and neighbours."""
    dtype = np.dtype(dtype)
    if dtype.kind == "b":
        return np.array([False, True])
    if dtype.itemsize <= 2:
        return np.arange(256**dtype.itemsize).astype(f"u{dtype.itemsize}").view(dtype)
    parts = [np.frombuffer(np.random.default_rng(0).bytes(80_000), dtype)]
    for narrow in FLOATS[2:]:
        exact = astype(hard_values(narrow), "f8")
        exact = np.unique(exact[np.isfinite(exact)])
        beyond = 1.5 * exact[-1] - 0.5 * exact[-2]
        ties = astype(np.append((exact[1:] + exact[:-1]) / 2, [beyond, -beyond]), dtype)
        bits = ties.view(f"u{dtype.itemsize}")
        parts += [ties, (bits + 1).view(dtype), (bits - 1).view(dtype)]
    edges = [0, -0.0, np.inf, -np.inf, np.nan, 2**-149, 2**-150, 1 + 2**-24, 3.4028235677973366e38]
    return np.concatenate([*parts, astype(np.array(edges), dtype)])


def assert_cast(actual, source, dtype):
    """Bit for bit, but that any NaN will do for another."""
    expected = astype(source, dtype)
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    width = f"V{expected.itemsize}"
    with np.errstate(invalid="ignore"):
        wrong = (actual.view(width) != expected.view(width)) & ~(
            np.isnan(actual) & np.isnan(expected)
        )
    assert not wrong.any(), (
        f"{source[wrong][:5]} became {actual[wrong][:5]}, not {expected[wrong][:5]}"
    )


@pytest.mark.parametrize(("stored", "wanted"), [*itertools.product(FLOATS + INTEGERS, FLOATS)])
def test_the_kernel_itself(stored, wanted):
    source = hard_values(stored)
    if not np.can_cast(source.dtype, wanted, "unsafe"):
        pytest.skip("this ml_dtypes has no such cast")
    target = np.empty(source.shape, wanted)
    spans = Span.of(target[::-1]).elements(), Span.of(source[::-1]).elements()
    cast_on_the_host(*cast_kernel.launch_arguments(*spans, target.dtype, source.dtype))
    assert_cast(target, source, wanted)


PAIRS = [
    *(("f4", wanted) for wanted in ["bfloat16", "f2", "f8", "float8_e4m3fn", "c8"]),
    *(("f8", "bfloat16"), ("bfloat16", "f4"), ("f2", "bfloat16"), ("u1", "f2"), ("i8", "f4")),
    *(("i8", "i2"), ("i4", "?"), ("float8_e5m2", "f4")),
]


@pytest.mark.parametrize(("stored", "wanted"), PAIRS)
async def test_loading_and_saving(rig, pool, stored, wanted, tmp_path):
    source, path = hard_values(stored), tmp_path / "a.safetensors"
    await at.save(path, {"a": source})
    for device in None, rig.name:
        array = await at.load(path, dtype=wanted, overflow="allow", device=device, pool=pool)
        assert_cast(rig.get(array), source, wanted)
    await at.save(path, {"a": rig.put(source)}, dtype={"a": wanted}, overflow="allow", pool=pool)
    assert_cast(await at.load(path), source, wanted)


@pytest.mark.parametrize("stored", ["<f4", ">f4"])
async def test_strided_arrays(rig, pool, stored, tmp_path):
    source = np.arange(300 * 200).reshape(300, 200).astype(stored)
    np.save(path := tmp_path / "a.npy", source)
    whole = rig.put(np.zeros((200, 600), ml_dtypes.bfloat16))
    await at.load(path, out=(view := whole.T[::-2]), cast=True, pool=pool)
    assert_cast(rig.get(view), source, "bfloat16")
    assert not rig.get(whole)[:, ::2].any()
    await at.save(path, view, dtype=stored, pool=pool)
    assert_cast(np.load(path), astype(source, "bfloat16"), stored)


async def test_a_gpu_does_the_cast_itself(fake, pool, tmp_path, monkeypatch):
    np.save(path := tmp_path / "a.npy", source := np.linspace(-6e4, 6e4, 200_000, dtype="f4"))
    monkeypatch.setattr("asyncio_tensors._native.Cast.on_host", None)
    array = await at.load(path, dtype="f2", device=fake.name, pool=pool)
    assert fake.double.calls["RawKernel"]
    assert fake.double.gpus[0].peak <= array.nbytes + (256 << 10)
    assert_cast(fake.get(array), source, "f2")
    await at.save(path, fake.put(source), dtype="f2", pool=pool)
    assert_cast(np.load(path), source, "f2")


@pytest.mark.parametrize("opened", [False, True])
async def test_the_kernel_is_built_once(fake, pool, opened):
    if opened:
        await at.open_device(fake.name, pool=pool)
        fake.double.calls.clear()
    data = npy(np.ones(1 << 20, "f4"))
    await asyncio.gather(*(at.load(data, dtype="f2", device=fake.name, pool=pool) for _ in "abc"))
    assert fake.double.calls["RawKernel.compile"] == (not opened)


OVERFLOWS = [
    ("f4", "f2", 70_000, 65504),
    ("bfloat16", "f2", -(2**17), -65504),
    ("f4", "float8_e4m3fn", np.inf, 448),
    ("float8_e5m2", "float8_e4m3fn", 512, 448),
    ("i4", "u2", 70_000, 65535),
    ("i1", "u1", -3, 0),
]


@pytest.mark.parametrize(("stored", "wanted", "value", "nearest"), OVERFLOWS)
async def test_a_value_out_of_range(rig, pool, tmp_path, stored, wanted, value, nearest):
    source, path = (np.arange(150_000) % 4).astype(stored), tmp_path / "a.safetensors"
    expected = source.astype(wanted)
    source[100_001], expected[100_001] = value, nearest
    await at.save(path, {"a": source})
    load = partial(at.load, path, device=rig.name, pool=pool)
    with pytest.raises(at.CastError, match=rf"a\.safetensors': tensor 'a' has the value {value}"):
        await load(dtype=wanted)
    with pytest.raises(at.CastError):
        await load(out=rig.put(expected)[::-1], cast=True)
    assert rig.holds(await load(dtype=wanted, overflow="saturate"), expected)

    save = partial(at.save, path, {"a": rig.put(source)}, dtype={"a": wanted}, pool=pool)
    with pytest.raises(at.CastError, match=rf"a\.safetensors': .* has the value {value}"):
        await save()
    assert same(await at.load(path), source)
    await save(overflow="saturate")
    assert same(await at.load(path), expected)


async def test_stored_nan_and_infinity_are_no_overflow(rig, pool, tmp_path):
    source, path = np.array([1, np.nan, np.inf, -np.inf, 65519], "f4"), tmp_path / "a.npy"
    np.save(path, source)
    array = await at.load(path, dtype="f2", device=rig.name, pool=pool)
    assert_cast(rig.get(array), source, "f2")
    await at.save(path, rig.put(source), dtype="f2", pool=pool)
    assert_cast(np.load(path), source, "f2")
