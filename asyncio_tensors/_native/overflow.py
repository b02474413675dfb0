"""The range of a cast, and what becomes of the values outside it.

Rounding is not overflow: a value is in range if `astype` rounds it to a finite float, or truncates
it to an integer that the target has. NaN and infinity are in range where the target has them.

Nearly every cast is cleared by the core's loop, or else by its least and greatest value. Only where
one is suspect is each value looked at. A device leaves suspect values to the host.
"""

import math
from functools import cache
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

from .._core import (
    CastError,
    DType,
    HostArray,
    Overflow,
    advising,
    is_complex,
    is_extension,
    is_float,
    native,
)

_ml_dtypes: Any = ml_dtypes  # which only some versions annotate


class _Range(NamedTuple):
    """The finite values of a dtype, or of a complex one's parts, and which others it has."""

    low: Any
    high: Any
    nan: bool = False
    infinity: bool = False


@cache
def _real(dtype: DType) -> DType:
    if not is_complex(dtype):
        return dtype
    part: DType = _ml_dtypes.finfo(native(dtype)).dtype
    return part if dtype.isnative else part.newbyteorder()


@cache
def _range(dtype: DType) -> _Range:
    dtype = native(_real(dtype))
    if dtype.kind == "b":
        return _Range(0, 1)
    if not is_float(dtype):
        return _Range(int(_ml_dtypes.iinfo(dtype).min), int(_ml_dtypes.iinfo(dtype).max))
    info, exact = _ml_dtypes.finfo(dtype), float if dtype.itemsize <= 8 else dtype.type
    nan, infinity = map(float, astype(np.array([math.nan, math.inf]), dtype))
    return _Range(exact(info.min), exact(info.max), math.isnan(nan), math.isinf(infinity))


@cache
def can_overflow(into: DType, out_of: DType) -> bool:
    room, needed = _range(into), _range(out_of)
    lacks = needed.nan > room.nan or needed.infinity > room.infinity
    return bool(lacks or needed.low < room.low or needed.high > room.high)


def has_nan(dtype: DType) -> bool:
    return _range(dtype).nan


def _readable(values: HostArray) -> HostArray:
    if values.dtype.isnative or not is_extension(values.dtype):
        return values
    # An old ml_dtypes ignores the byte order.
    return values.view(f"u{values.itemsize}").byteswap().view(values.dtype.type)


def cast_values(target: HostArray, source: HostArray) -> None:
    """As `astype`, with no check and no warning. The GIL is released."""
    with np.errstate(all="ignore"):
        np.copyto(target, _readable(source), "unsafe")


def astype(values: HostArray, dtype: DType) -> HostArray:
    cast_values(result := np.empty(values.shape, dtype), values)
    return result


def _parts(values: HostArray) -> HostArray:
    """A view with one more axis: of the real part, and the imaginary one if there is one."""
    return values[..., None].view(_real(values.dtype))


def _widened(values: HostArray) -> HostArray:
    """The same values, in a dtype that NumPy compares quickly."""
    narrow = is_extension(values.dtype) or values.dtype.char in "e?"
    return astype(values, np.dtype(np.float32)) if narrow else values


def _extremes(values: HostArray) -> tuple[Any, Any]:
    """Bounds on some values, which are NaN if any is."""
    dtype, width = values.dtype, values.itemsize
    if width <= 2 and dtype.isnative and _range(dtype).nan:
        # Either sign's bits ascend with the magnitude, up to NaN. Some float8s have that for -0.
        signed = values.view(f"i{width}")
        ends = [signed.max(), values.view(f"u{width}").max(), 0, signed.min() if width == 1 else 0]
        values = np.array(ends).astype(f"u{width}").view(dtype)
    values = _widened(values)
    return values.min().item(), values.max().item()


def suspects(values: HostArray, into: DType) -> HostArray:
    """Which may be out of range, of some values that float64 has exactly."""
    low, high, nan, infinity = _range(into)
    wide = astype(_widened(values), np.dtype(np.float64))
    inside = [low <= value <= high for value in wide.tolist()]  # NumPy would round 2**63 - 1
    suspect: HostArray = ~(np.isnan(wide) & nan | np.isinf(wide) & infinity | inside)
    return suspect


def first_rounded(integers: HostArray, into: DType) -> int | None:
    """The first that would become another finite number, in a floating-point or complex dtype."""
    result = _widened(_parts(astype(integers, into)))[..., 0]
    # A float has the bound exactly. Casting that back may saturate to the very integer.
    changed = (astype(result, integers.dtype) != integers) | (
        result >= float(_range(integers.dtype).high + 1)
    )
    rounded = integers[changed & np.isfinite(result)]
    return int(rounded[0]) if rounded.size else None


def any_suspect(values: HostArray, into: DType) -> bool:
    """Whether any may be out of range."""
    if not values.size:
        return False
    least, greatest = _extremes(_parts(_readable(values)))
    low, high, _, _ = _range(into)
    return not low <= least <= greatest <= high


def _outside(result: HostArray, values: HostArray, into: DType) -> HostArray:
    low, high, nan, _ = _range(into)
    if nan:
        result = _widened(result)
        kept = np.isfinite(result) | np.isnan(values) | (np.isinf(result) & np.isinf(values))
    elif is_float(into):  # `astype` saturates to float4 and float6
        tie = high + 2.0 ** (math.frexp(high)[1] - _ml_dtypes.finfo(into).nmant - 2)
        kept = (-tie < values) & (values < tie)
    elif into.kind == "b":
        kept = (values >= low) & (values <= high)
    else:  # a float has these two bounds exactly, and may lack `high`
        whole = np.trunc(values) if values.dtype.kind == "f" else values
        kept = (whole >= low) & (whole < high + 1)
    outside: HostArray = ~kept
    return outside


@np.errstate(all="ignore")
def mend(target: HostArray, source: HostArray, overflow: Overflow, what: str) -> None:
    """After `cast_values`, saturate what was out of range, or raise an error about `what`."""
    low, high, nan, _ = _range(target.dtype)
    values = _widened(_parts(_readable(source)))
    result = _parts(target)[..., : values.shape[-1]]
    outside = _outside(result, values, target.dtype)
    refused = outside if overflow == "error" else outside & np.isnan(values)
    if refused.any():
        raise _error(what, values[np.unravel_index(refused.argmax(), refused.shape)], target.dtype)
    # `astype` also makes 0 of what only truncates into an int4, such as 7.5.
    for end, beyond in ((low, values <= low), (high, values >= high)):
        where = beyond & outside if nan else beyond
        np.copyto(result, astype(np.array(end), result.dtype), where=where)


def _error(what: str, value: Any, into: DType) -> CastError:
    low, high, _, _ = _range(into)
    fault = (
        f"{what} has the value {value!s}, which is "
        f"outside the range of {native(into).name}, {low:,} to {high:,}"
    )
    if np.isnan(value):
        error = CastError(f"{fault}, and cannot be saturated; ")
        return advising(error, "overflow", 'pass overflow="allow" not to check')
    advice = 'pass overflow="saturate" for the nearest value in range, or "allow" not to check'
    return advising(CastError(f"{fault}; "), "overflow", advice)
