import ml_dtypes
import numpy as np
import pytest

from asyncio_tensors import TensorSpec
from asyncio_tensors.testing import assert_close, random_tensor

from ..support.arrays import NUMBERS

EXTENSIONS = [
    name
    for name in ml_dtypes.__all__
    if isinstance(kind := getattr(ml_dtypes, name), type) and issubclass(kind, np.generic)
]


def draw(dtype, shape=20_000, seed=0, **options):
    return random_tensor(TensorSpec("x", dtype, shape), seed=seed, **options)


@pytest.mark.parametrize("dtype", [*NUMBERS, *EXTENSIONS, "g", "G", ">f4", ">i2", ">c8"])
@pytest.mark.parametrize("bounds", [None, "some"])
def test_every_numeric_dtype(dtype, bounds):
    bounds = bounds and {"float8_e8m0fnu": (1, 4), "int1": (-1, 0)}.get(dtype, (0, 1))
    for shape in [(), (0, 3), (10, 20)]:
        array = draw(dtype, shape, bounds=bounds)
        assert (type(array), array.dtype, array.shape) == (np.ndarray, np.dtype(dtype), shape)
        assert array.flags.writeable
        assert_close(draw(dtype, shape, bounds=bounds), array, rtol=0, atol=0)
    wide = array.astype("c16")
    assert np.isfinite(wide).all()
    assert len(np.unique(wide)) > 1


def test_the_values_are_normal_and_then_cast():
    normal = draw("f8")
    assert abs(normal.mean()) < 0.05
    assert abs(normal.std() - 2) < 0.05
    assert_close(draw("i4"), np.trunc(normal).astype("i4"))
    assert_close(draw("u1"), np.trunc(abs(normal)).astype("u1"))
    assert_close(draw("int2"), np.clip(np.trunc(normal), -2, 1).astype("i1").astype("int2"))
    assert_close(draw("?"), normal > 0)
    assert_close(draw("c16", 10_000), normal.view("c16"))


def test_seeds(tensor_rng):
    for first, second in [(1, 2), (None, None), (tensor_rng, tensor_rng)]:
        assert (draw("f4", seed=first) != draw("f4", seed=second)).mean() > 0.99


@pytest.mark.parametrize(
    ("dtype", "bounds", "values"),
    [
        ("i1", (-2, 1), {-2, -1, 0, 1}),
        ("i4", (0.5, 2.5), {1, 2}),
        ("u8", (2**64 - 2, 2**64 - 1), {2**64 - 2, 2**64 - 1}),
        ("?", (1, 1), {True}),
        ("bfloat16", (256.5, 261.5), {258, 260}),
        ("float4_e2m1fn", (0.1, 1.9), {0.5, 1, 1.5}),
    ],
)
def test_bounds_are_included_and_never_passed(dtype, bounds, values):
    assert set(draw(dtype, bounds=bounds).tolist()) == values


def test_the_widest_bounds():
    most = float(np.finfo("f8").max)
    values = draw("f8", bounds=(-most, most)) / most
    assert -1 <= values.min() < -0.99 < 0.99 < values.max() <= 1


@pytest.mark.parametrize(
    ("dtype", "bounds"),
    [
        ("u1", (-1, 3)),
        ("i1", (0, 128)),
        ("f2", (0, 1e6)),
        ("f4", (2, 1)),
        ("f4", (0, np.nan)),
        ("i4", (0.2, 0.8)),
        ("bfloat16", (256.5, 257.5)),
    ],
)
def test_impossible_bounds(dtype, bounds):
    with pytest.raises(ValueError, match="bounds"):
        draw(dtype, bounds=bounds)


def test_other_dtypes_and_arguments_are_refused():
    for dtype in ["U3", "M8[s]", "O", "f4,f4"]:
        with pytest.raises(TypeError, match="numeric dtype"):
            draw(dtype)
    with pytest.raises(TypeError, match="TensorSpec"):
        random_tensor((2, 3))
