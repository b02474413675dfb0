"""`random_tensor`."""

import math
from typing import Any, TypeAlias

import numpy as np

from .._core import DType, HostArray, Shape, TensorSpec, native
from ._compare import finfo, iinfo, kind_of

Seed: TypeAlias = "int | np.random.Generator | None"

_DEVIATION = 2


def _extent(dtype: DType, kind: str) -> tuple[Any, Any]:
    if kind == "b":
        return 0, 1
    if kind in "iu":
        return int(iinfo(dtype).min), int(iinfo(dtype).max)
    info = finfo(np.float64 if dtype.type is np.longdouble else dtype)
    return float(info.min), float(info.max)


def _normal(rng: "np.random.Generator", shape: Shape, dtype: DType, kind: str) -> HostArray:
    values = rng.normal(0, _DEVIATION, shape)
    if kind == "b":
        return values > 0
    least, most = _extent(dtype, kind)
    values = np.clip(np.abs(values) if least >= 0 else values, float(least), float(most))
    return np.asarray(values if kind == "f" else values.astype(np.int64)).astype(dtype)


def _float_within(bound: float, toward: float, dtype: DType) -> float:
    """The value of `dtype` nearest to `bound`, on the side of `toward`."""
    value = np.array(bound).astype(dtype)
    if (float(value) - bound) * toward < 0:
        value = np.nextafter(value, np.array(_extent(dtype, "f")[toward > 0]).astype(dtype))
    return float(value)


def _uniform(
    rng: "np.random.Generator", shape: Shape, dtype: DType, kind: str, low: float, high: float
) -> HostArray:
    least, most = _extent(dtype, kind)
    if not least <= low <= high <= most:
        raise ValueError(
            f"bounds must be in order and within {least} to {most} for {dtype}, not {(low, high)}"
        )
    if kind == "f":
        first, last = _float_within(float(low), 1, dtype), _float_within(float(high), -1, dtype)
    else:
        first, last = (math.ceil(low), math.floor(high)) if low % 1 or high % 1 else (low, high)
    if first > last:
        raise ValueError(f"no {dtype} value lies within the bounds {(low, high)}")
    if kind != "f":
        wide = np.int64 if kind == "i" else np.uint64
        return rng.integers(int(first), int(last), shape, wide, endpoint=True).astype(dtype)
    share = rng.random(shape)  # `last - first` could overflow
    return np.asarray(np.clip(first * (1 - share) + last * share, first, last)).astype(dtype)


def random_tensor(
    spec: TensorSpec, *, seed: Seed = None, bounds: tuple[float, float] | None = None
) -> HostArray:
    """A NumPy array of random numbers: normal, with mean 0 and deviation 2.

    Integers are rounded towards zero, unsigned dtypes take the absolute value, and a value beyond
    a narrow dtype becomes its limit. Half of the bools are true. A complex number's two parts are
    drawn apart.

    Args:
        spec: Its `TensorSpec`, of any numeric dtype.
        seed: A number, or a generator to draw from. Without one, every call differs.
        bounds: Draw uniformly from the first to the second, both included, instead.
    """
    if not isinstance(spec, TensorSpec):
        raise TypeError(f"spec must be a TensorSpec, not {type(spec).__name__}")
    dtype, rng = native(spec.dtype), np.random.default_rng(seed)
    kind, shape = kind_of(dtype), (math.prod(spec.shape),)
    if kind not in "biufc":
        raise TypeError(f"random values need a numeric dtype, not {spec.dtype}")
    if kind == "c":
        dtype, kind, shape = np.dtype(finfo(dtype).dtype), "f", (2 * shape[0],)
    if bounds is None:
        values = _normal(rng, shape, dtype, kind)
    else:
        values = _uniform(rng, shape, dtype, kind, *bounds)
    return values.view(native(spec.dtype)).reshape(spec.shape).astype(spec.dtype, copy=False)
