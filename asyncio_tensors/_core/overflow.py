"""The conversion of values on the host, and the one check of a cast's range.

Rounding is not overflow: a value is in range if `astype` rounds it to a finite float, or truncates
it to an integer that the target has. NaN and infinity are in range where the target has them.

The least and the greatest value settle nearly every cast. Only where they do not is each value
looked at. A device makes no check of its own: it leaves suspect values to the host.
"""

import math
from functools import cache
from typing import Any, Literal, NamedTuple, TypeAlias, get_args

import ml_dtypes
import numpy as np

from .casts import is_complex, is_float
from .dtypes import DType, HostArray, is_extension, native
from .errors import CastError, advising, quote
from .spans import Span

Overflow: TypeAlias = Literal["error", "saturate", "allow"]
"""What a cast does with a value that is outside its target's range."""

_ml_dtypes: Any = ml_dtypes  # which only some versions annotate


def checked_overflow(overflow: Overflow) -> Overflow:
    if overflow not in get_args(Overflow):
        raise ValueError(f'overflow must be "error", "saturate" or "allow", not {quote(overflow)}')
    return overflow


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
def _can_overflow(into: DType, out_of: DType) -> bool:
    room, needed = _range(into), _range(out_of)
    lacks = needed.nan > room.nan or needed.infinity > room.infinity
    return bool(lacks or needed.low < room.low or needed.high > room.high)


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
    kept = (low <= wide) & (wide <= high) | np.isnan(wide) & nan | np.isinf(wide) & infinity
    suspect: HostArray = ~kept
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


def _array(elements: Span, dtype: DType) -> HostArray:
    return elements.array(f"|V{dtype.itemsize}").view(dtype)


class Cast(NamedTuple):
    """A conversion of values, and what becomes of those that are out of range.

    Attributes:
        label, name: The source or target, and the tensor, as far as they are known.
    """

    into: DType
    out_of: DType
    overflow: Overflow
    label: str = ""
    name: str | None = None

    @property
    def checks(self) -> bool:
        """Whether it must look at the values. Otherwise it is `astype`, and costs no more."""
        return self.overflow != "allow" and _can_overflow(self.into, self.out_of)

    @property
    def shows_in_result(self) -> bool:
        """Whether all that is out of range becomes NaN or infinity."""
        return _range(self.into).nan

    def apply(self, target: HostArray, source: HostArray) -> None:
        """Fill `target`. After a `CastError`, its content is unspecified."""
        cast_values(target, source)
        if self.checks and source.size:
            by_result = self.shows_in_result and target.itemsize < source.itemsize
            if self._suspect(target if by_result else source):
                with np.errstate(all="ignore"):
                    self._mend(_parts(target), _widened(_parts(_readable(source))))

    def on_host(self, target: Span, source: Span) -> None:
        """As `apply`, between host spans of elements, of one shape. They must not overlap."""
        self.apply(_array(target, self.into), _array(source, self.out_of))

    def screened(self, source: Span) -> "Cast":
        """The cast for a device to make of these host values. Raises what that would raise."""
        if not self.checks or not self._suspect(values := _array(source, self.out_of)):
            return self._replace(overflow="allow")
        self.apply(np.empty(values.shape, self.into), values)
        return self

    def may_have_overflowed(self, result: Span) -> bool:
        """Whether what a device has cast, where that `shows_in_result`, must be cast again."""
        return self._suspect(_array(result, self.into))

    def _suspect(self, values: HostArray) -> bool:
        least, greatest = _extremes(_parts(_readable(values)))
        low, high, _, _ = _range(self.into)
        return not low <= least <= greatest <= high

    def _outside(self, result: HostArray, values: HostArray) -> HostArray:
        low, high, nan, _ = _range(self.into)
        if nan:
            result = _widened(result)
            kept = np.isfinite(result) | np.isnan(values) | (np.isinf(result) & np.isinf(values))
        elif is_float(self.into):  # `astype` saturates to float4 and float6
            tie = high + 2.0 ** (math.frexp(high)[1] - _ml_dtypes.finfo(self.into).nmant - 2)
            kept = (-tie < values) & (values < tie)
        elif self.into.kind == "b":
            kept = (values >= low) & (values <= high)
        else:  # a float has these two bounds exactly, and may lack `high`
            whole = np.trunc(values) if values.dtype.kind == "f" else values
            kept = (whole >= low) & (whole < high + 1)
        outside: HostArray = ~kept
        return outside

    def _mend(self, result: HostArray, values: HostArray) -> None:
        low, high, nan, _ = _range(self.into)
        result = result[..., : values.shape[-1]]
        outside = self._outside(result, values)
        refused = outside if self.overflow == "error" else outside & np.isnan(values)
        if refused.any():
            raise self._error(values[np.unravel_index(refused.argmax(), refused.shape)])
        # `astype` also makes 0 of what only truncates into an int4, such as 7.5.
        for end, beyond in ((low, values <= low), (high, values >= high)):
            where = beyond & outside if nan else beyond
            np.copyto(result, astype(np.array(end), result.dtype), where=where)

    def _error(self, value: Any) -> CastError:
        low, high, _, _ = _range(self.into)
        what = "the tensor" if self.name is None else f"tensor {quote(self.name)}"
        fault = (
            f"{self.label}{': ' * bool(self.label)}{what} has the value {value!s}, which is "
            f"outside the range of {native(self.into).name}, {low:,} to {high:,}"
        )
        if np.isnan(value):
            error = CastError(f"{fault}, and cannot be saturated; ")
            return advising(error, "overflow", 'pass overflow="allow" not to check')
        advice = 'pass overflow="saturate" for the nearest value in range, or "allow" not to check'
        return advising(CastError(f"{fault}; "), "overflow", advice)
