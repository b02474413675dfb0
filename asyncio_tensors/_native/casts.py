"""Casts on the host: by the core's loop where it has one, or by NumPy, with the same bits."""

from ctypes import c_bool, c_char_p
from functools import cache
from typing import NamedTuple

import numpy as np

from .._core import DType, HostArray, Overflow, Span, cast_fault, quote
from .library import INT64, POINTER, SIZE, declare
from .overflow import any_suspect, astype, can_overflow, cast_values, has_nan, mend, suspects

_SHORT_BYTES = 256 << 10
"""To convert this much takes far less time than it may take to get the GIL back."""
_FRACTION_BITS = {"float64": 52, "float32": 23, "float16": 10, "bfloat16": 7}

_floats = declare("at_cast_floats", POINTER, c_char_p, c_char_p, c_bool, c_bool, c_bool)
_integers = declare("at_cast_integers", POINTER, c_char_p, c_char_p)
_table = declare("at_cast_table", POINTER, c_char_p, INT64, c_char_p)
_short = declare("at_cast_convert", c_bool, POINTER, POINTER, POINTER, SIZE)
_long = declare("at_cast_convert", c_bool, POINTER, POINTER, POINTER, SIZE, blocks=True)


class Kernel(NamedTuple):
    """The loop for a pair of dtypes. `handle` points to an `at_cast` that is never freed."""

    handle: int

    def convert(self, target: HostArray, source: HostArray) -> bool:
        """Fill one packed array from another. True if a value may be out of range."""
        run = _short if source.nbytes <= _SHORT_BYTES else _long
        suspect: bool = run(self.handle, target.ctypes.data, source.ctypes.data, source.size)
        return suspect


@cache
def kernel(into: DType, out_of: DType) -> Kernel | None:
    """The core's loop for a cast, if it has one."""
    if into == out_of or not (into.isnative and out_of.isnative) or cast_fault(out_of, into):
        return None
    if handle := _integers(into.name.encode(), out_of.name.encode()):
        return Kernel(handle)
    if into.name in _FRACTION_BITS and out_of.name in _FRACTION_BITS:
        handle = _floats(into.name.encode(), out_of.name.encode(), *_habits(into, out_of))
    elif out_of.itemsize == 1 and into.itemsize <= 8:
        values = np.arange(256, dtype=np.uint8).view(out_of)
        results, suspect = astype(values, into), suspects(values, into)
        handle = _table(results.tobytes(), into.itemsize, suspect.tobytes())
    else:
        return None
    if handle is None:
        raise MemoryError
    return Kernel(handle)


def _habits(into: DType, out_of: DType) -> tuple[bool, bool, bool]:
    """Whether `astype` keeps NaN's payload, makes it quiet, and rounds float64 to 16 bits once."""
    before, after = _FRACTION_BITS[out_of.name], _FRACTION_BITS[into.name]
    signalling = astype(np.array([np.inf]), out_of).view(f"u{out_of.itemsize}") | 1 << before - 2
    nan = int(astype(signalling.view(out_of), into).view(f"u{into.itemsize}")[0])
    past_a_tie = np.array([1 + 2.0 ** -(after + 1) + 2.0**-40])
    once = (out_of.itemsize, into.itemsize) == (8, 2) and float(astype(past_a_tie, into)[0]) > 1
    return bool(nan >> after - 2 & 1), bool(nan >> after - 1 & 1), once


def _array(elements: Span, dtype: DType) -> HostArray:
    return elements.array(f"|V{dtype.itemsize}").view(dtype)


def _packed_alike(target: HostArray, source: HostArray) -> bool:
    to, of = target.flags, source.flags
    packed = (to.c_contiguous and of.c_contiguous) or (to.f_contiguous and of.f_contiguous)
    return packed and to.writeable and target.shape == source.shape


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
        return self.overflow != "allow" and can_overflow(self.into, self.out_of)

    @property
    def shows_in_result(self) -> bool:
        """Whether all that is out of range becomes NaN or infinity."""
        return has_nan(self.into)

    def apply(self, target: HostArray, source: HostArray) -> None:
        """Fill `target`, which must lie apart. After a `CastError`, its content is unspecified."""
        if _packed_alike(target, source) and (loop := kernel(target.dtype, source.dtype)):
            suspect = loop.convert(target, source) and self.checks
        else:
            cast_values(target, source)
            suspect = self.checks and any_suspect(self._telling(target, source), self.into)
        if suspect:
            what = "the tensor" if self.name is None else f"tensor {quote(self.name)}"
            mend(target, source, self.overflow, f"{self.label}: {what}" if self.label else what)

    def on_host(self, target: Span, source: Span) -> None:
        """As `apply`, between host spans of elements, of one shape."""
        self.apply(_array(target, self.into), _array(source, self.out_of))

    def screened(self, source: Span) -> "Cast":
        """The cast for a device to make of these host values. Raises what that would raise."""
        if not self.checks or not any_suspect(values := _array(source, self.out_of), self.into):
            return self._replace(overflow="allow")
        self.apply(np.empty(values.shape, self.into), values)
        return self

    def may_have_overflowed(self, result: Span) -> bool:
        """Whether what a device has cast, where that `shows_in_result`, must be cast again."""
        return any_suspect(_array(result, self.into), self.into)

    def _telling(self, target: HostArray, source: HostArray) -> HostArray:
        """The smaller of those that show an overflow."""
        return target if self.shows_in_result and target.itemsize < source.itemsize else source
