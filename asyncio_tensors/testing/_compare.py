"""`assert_close`, and what kind of number a dtype holds."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from typing import Any, TypeAlias, cast

import ml_dtypes
import numpy as np

from .._core import DType, HostArray, Ragged, is_extension, is_text, listing, native, quote
from .._reading import Message
from ._values import Sparse, aligned, is_literal, on_host

finfo: Any = ml_dtypes.finfo
iinfo: Any = ml_dtypes.iinfo

_Locate: TypeAlias = Callable[..., Iterable[int]]
"""From an index into the values that are compared, the index into the user's tensor."""


def kind_of(dtype: DType) -> str:
    """As `dtype.kind`, which says nothing useful of bfloat16 or int4."""
    if dtype.names is not None or not is_extension(dtype):
        return dtype.kind
    with suppress(ValueError):
        return "i" if iinfo(dtype).min < 0 else "u"
    with suppress(ValueError):
        return "f" if finfo(dtype).dtype == dtype else "c"
    return "V"


_CHUNK = 1 << 16
_MOST_SHOWN = 20
_CONTEXT = 20  # characters that are shown before the first that differs
_DEFAULTS = {  # rtol and atol, as in torch, which compares the narrower floats exactly
    **dict.fromkeys(["float16", "complex32"], (1e-3, 1e-5)),
    **dict.fromkeys(["bfloat16", "bcomplex32"], (1.6e-2, 1e-5)),
    **dict.fromkeys(["float32", "complex64"], (1.3e-6, 1e-5)),
    **dict.fromkeys(["float64", "float128", "complex128", "complex256"], (1e-7, 1e-7)),
}


@dataclass(frozen=True)
class Tolerance:
    """How far values may differ. None stands for the dtype's default."""

    rtol: float | None = None
    atol: float | None = None
    equal_nan: bool = False

    def __post_init__(self) -> None:
        for name, value in (("rtol", self.rtol), ("atol", self.atol)):
            if value is not None and not value >= 0:
                raise ValueError(f"{name} must be at least 0, not {value!r}")

    def limits(self, array: HostArray) -> tuple[float, float]:
        rtol, atol = _DEFAULTS.get(array.dtype.name, (0, 0))
        return rtol if self.rtol is None else self.rtol, atol if self.atol is None else self.atol


_NUMBER_KINDS: dict[type, str] = {bool: "b", int: "iufc", float: "fc", complex: "c"}


def _typed_like(number: Any, dtype: DType) -> HostArray:
    """A Python number has no dtype, so as in NumPy it takes the other's, if that can hold it."""
    if kind_of(dtype) in _NUMBER_KINDS[type(number)]:
        with suppress(OverflowError, FloatingPointError), np.errstate(over="raise"):
            return np.array(number, dtype)
    return np.asarray(number)


def _truth(array: HostArray) -> HostArray:
    return array.view(np.uint8).astype(bool) if array.dtype.kind == "b" else array


def _float_gaps(
    actual: HostArray, expected: HostArray, tolerance: Tolerance
) -> tuple[HostArray, HostArray]:
    rtol, atol = tolerance.limits(expected)
    wide: Any = np.complex128 if kind_of(expected.dtype) == "c" else np.float64
    if expected.dtype.type in (np.longdouble, np.clongdouble):
        wide = native(expected.dtype)
    with np.errstate(all="ignore"):
        one, other = actual.astype(wide), expected.astype(wide)
        gaps = np.abs(one - other)
        close = np.isfinite(one) & np.isfinite(other) & (gaps <= atol + np.abs(rtol * other))
        close |= one == other
        if tolerance.equal_nan:
            close |= np.isnan(one) & np.isnan(other)
        return ~close, np.where(np.isnan(gaps), np.inf, gaps)


def find_gaps(
    actual: HostArray, expected: HostArray, tolerance: Tolerance
) -> tuple[HostArray, HostArray]:
    """Which elements differ, and by how much."""
    kind = kind_of(expected.dtype)
    if kind in "fc":
        return _float_gaps(actual, expected, tolerance)
    if kind in "iu":
        one, other = actual.astype(f"{kind}8"), expected.astype(f"{kind}8")
        gaps = np.maximum(one, other).view(np.uint64) - np.minimum(one, other).view(np.uint64)
        return gaps != 0, gaps
    if is_text(expected.dtype):  # NumPy's comparison stops at a NUL
        actual, expected = actual.astype(object), expected.astype(object)
    wrong = _truth(actual) != _truth(expected)
    if kind in "mM" and tolerance.equal_nan:
        wrong &= ~(np.isnat(actual) & np.isnat(expected))
    return wrong, wrong


def _show_value(value: Any) -> str:
    if not isinstance(value, np.generic):  # a literal, or an element of text
        return quote(value)
    kind = kind_of(value.dtype)
    if kind in "SUV":
        return quote(value.item())
    # ml_dtypes prints too few digits to tell all neighbours apart.
    return str(value.item() if kind in "fc" and value.dtype.itemsize <= 2 else value)


def show_pair(one: Any, other: Any) -> list[str]:
    """Two values. Strings that differ only beyond what is quoted are shown from near that place."""
    texts = [_show_value(one), _show_value(other)]
    if texts[0] != texts[1] or not isinstance(one, (str, bytes)) or one == other:
        return texts
    unequal = (place for place, (a, b) in enumerate(zip(one, other, strict=False)) if a != b)
    place = next(unequal, min(len(one), len(other)))
    start = max(0, place - _CONTEXT)
    while start < place and quote(one[start:]) == quote(other[start:]):  # escapes are wide
        start += 1
    return [f"[{start}:] {quote(each[start:])}" for each in (one, other)]


def _element_difference(
    actual: HostArray, expected: HostArray, tolerance: Tolerance, locate: _Locate, size: int
) -> str | None:
    ones, others = actual.reshape(-1), expected.reshape(-1)
    count, worst, widest = 0, 0, -1
    for start in range(0, ones.size, _CHUNK):
        wrong, gaps = find_gaps(
            ones[start : start + _CHUNK], others[start : start + _CHUNK], tolerance
        )
        places = np.flatnonzero(wrong)
        if places.size:
            count += places.size
            place = places[gaps[places].argmax()]
            if gaps[place].item() > widest:
                worst, widest = start + int(place), gaps[place].item()
    if not count:
        return None
    index = [int(each) for each in locate(*np.unravel_index(worst, expected.shape))]
    one, other = ones[worst], others[worst]
    dtype = "text" if is_text(expected.dtype) else expected.dtype.name
    found, wanted = show_pair(one, other)
    text = (
        f"{count:,} of {size:,} {dtype} elements differ; "
        f"the worst, at {index}, is {found}, expected {wanted}"
    )
    if kind_of(expected.dtype) not in "fc":
        return text
    if one != one and other != other:
        return text + " (NaN equals NaN only with equal_nan=True)"
    return text + " (rtol={:g}, atol={:g})".format(*tolerance.limits(expected))


def _array_differences(
    actual: HostArray,
    expected: HostArray,
    tolerance: Tolerance,
    name: str,
    locate: _Locate = lambda *index: index,
    size: int | None = None,
) -> Iterator[str]:
    """`locate` and `size` are for arrays that hold the values of a ragged or sparse tensor."""
    if native(actual.dtype) != native(expected.dtype):
        yield f"{name}: the dtype is {actual.dtype}, expected {expected.dtype}"
    elif actual.shape != expected.shape:
        yield f"{name}: the shape is {actual.shape}, expected {expected.shape}"
    elif expected.dtype.names is not None:
        for field in expected.dtype.names:
            inner = f"{name}[{quote(field)}]"
            yield from _array_differences(actual[field], expected[field], tolerance, inner, locate)
    elif text := _element_difference(actual, expected, tolerance, locate, size or expected.size):
        yield f"{name}: {text}"


def _ragged_differences(
    actual: Ragged, expected: Ragged, tolerance: Tolerance, name: str
) -> Iterator[str]:
    def locate(place: int, *within: int) -> Iterable[int]:
        row = int(np.searchsorted(expected.offsets, place, "right")) - 1
        return row, place - expected.offsets[row], *within

    ones, others = np.diff(actual.offsets), np.diff(expected.offsets)
    if len(ones) != len(others):
        yield f"{name}: the count of rows is {len(ones):,}, expected {len(others):,}"
    elif (rows := np.flatnonzero(ones != others)).size:
        yield (
            f"{name}: {rows.size:,} of {len(ones):,} rows differ in length; the first, at "
            f"[{rows[0]}], has {ones[rows[0]]:,}, expected {others[rows[0]]:,}"
        )
    else:
        yield from _array_differences(actual.values, expected.values, tolerance, name, locate)


def _tensor_differences(
    actual: Any, expected: Any, tolerance: Tolerance, name: str
) -> Iterator[str]:
    if isinstance(expected, Ragged):
        yield from _ragged_differences(actual, expected, tolerance, name)
    elif not isinstance(actual, Sparse) and not isinstance(expected, Sparse):
        yield from _array_differences(actual, expected, tolerance, name)
    elif actual.shape != expected.shape:
        yield f"{name}: the shape is {actual.shape}, expected {expected.shape}"
    elif isinstance(actual, Sparse) and isinstance(expected, Sparse):
        indices, ones, others = aligned(actual, expected)
        size = math.prod(expected.shape)
        yield from _array_differences(ones, others, tolerance, name, indices.__getitem__, size)
    else:
        one, other = (x.dense() if isinstance(x, Sparse) else x for x in (actual, expected))
        yield from _array_differences(one, other, tolerance, name)


def _form(value: object) -> str:
    if isinstance(value, Mapping):
        return "a mapping"
    if isinstance(value, (list, tuple)):
        return "a list"
    if isinstance(value, Ragged):
        return "a Ragged"
    if value is None:
        return "None"
    if isinstance(value, str):
        return "a string"
    if is_literal(value):
        return "bytes" if isinstance(value, bytes) else "an integer of over 64 bits"
    return "an array"


def given_like(value: Any, other: object, name: str) -> Any:
    """The library takes lists for a `Ragged`, and strings for text, so they equal what it gives."""
    if isinstance(value, Ragged) and isinstance(other, (list, tuple)):
        return [*cast(Ragged, on_host(value, name))]
    if isinstance(value, np.ndarray) and is_text(value.dtype):
        return value.tolist() if isinstance(other, (list, tuple, str)) else value
    return value


def differences(actual: Any, expected: Any, tolerance: Tolerance, name: str) -> Iterator[str]:
    """One line for each tensor that differs. This blocks."""
    actual, expected = given_like(actual, expected, name), given_like(expected, actual, name)
    if _form(actual) != _form(expected):
        yield f"{name}: found {_form(actual)}, expected {_form(expected)}"
    elif isinstance(expected, Mapping):
        if missing := [key for key in expected if key not in actual]:
            yield f"{name}: missing {listing(missing)}"
        if extra := [key for key in actual if key not in expected]:
            yield f"{name}: unexpected {listing(extra)}"
        for key, value in expected.items():
            if key in actual:
                yield from differences(actual[key], value, tolerance, f"{name}[{quote(key)}]")
        if isinstance(expected, Message):
            metadata = actual.metadata if isinstance(actual, Message) else {}
            yield from differences(metadata, expected.metadata, tolerance, f"{name}.metadata")
    elif isinstance(expected, (list, tuple)):
        if len(actual) != len(expected):
            yield f"{name}: the count is {len(actual):,}, expected {len(expected):,}"
            return
        for index, (one, other) in enumerate(zip(actual, expected, strict=True)):
            yield from differences(one, other, tolerance, f"{name}[{index}]")
    elif is_literal(expected):
        if actual != expected:
            found, wanted = show_pair(actual, expected)
            yield f"{name}: found {found}, expected {wanted}"
    else:
        one, other = on_host(actual, name), on_host(expected, f"what {name} is compared with")
        if isinstance(one, np.ndarray) and isinstance(other, np.ndarray):
            if type(actual) in _NUMBER_KINDS:
                one = _typed_like(actual, other.dtype)
            if type(expected) in _NUMBER_KINDS:
                other = _typed_like(expected, one.dtype)
        yield from _tensor_differences(one, other, tolerance, name)


def report(lines: Iterator[str]) -> str:
    """The first lines, and how many more there are."""
    shown = list(islice(lines, _MOST_SHOWN))
    more = sum(1 for _ in lines)
    return "\n".join([*shown, f"and {more:,} more"] if more else shown)


def assert_close(
    actual: object,
    expected: object,
    *,
    rtol: float | None = None,
    atol: float | None = None,
    equal_nan: bool = False,
) -> None:
    """Raise `AssertionError` unless `actual` and `expected` agree.

    They are arrays on any device, or nested lists and mappings of them. It also takes a `Ragged`,
    which equals the list of its rows; text, which equals its strings; torch's sparse and conjugated
    tensors; and all else that a checkpoint holds. Two sparse tensors are not made dense. If
    `expected` is a message, `actual` must have its metadata too.

    Dtypes and shapes must match; devices, strides, sparse layouts and byte orders need not, and a
    Python number takes the other's dtype. Integers are exact, and bools compare by truth. Floats
    agree where `abs(actual - expected) <= atol + rtol * abs(expected)`. This blocks.

    Args:
        rtol, atol: Each is by default that of `torch.testing.assert_close` for the dtype: 1.3e-6
            and 1e-5 for float32, 1e-3 and 1e-5 for float16, 1.6e-2 and 1e-5 for bfloat16, both 1e-7
            for float64, and both 0 for float8 and narrower. A complex dtype has those of its parts.
        equal_nan: Let NaN equal NaN.
    """
    __tracebackhide__ = True
    if text := report(differences(actual, expected, Tolerance(rtol, atol, equal_nan), "actual")):
        raise AssertionError(text)
