"""Compares the values of two tensors, a piece at a time."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from .._core import HostArray, Shape, native, quote
from ..testing._compare import Tolerance, find_gaps, kind_of, show_value

_CHUNK_BYTES = 256 << 10


def _bits(array: HostArray) -> HostArray:
    """One row of unsigned integers for each element."""
    width = next(size for size in (8, 4, 2, 1) if array.itemsize % size == 0)
    own = np.ascontiguousarray(array, native(array.dtype))
    return own.view(f"u{width}").reshape(len(array), -1)


def _not_identical(a: HostArray, b: HostArray) -> HostArray:
    wrong: HostArray
    if a.dtype.type is np.clongdouble:
        wrong = _not_identical(a.real, b.real) | _not_identical(a.imag, b.imag)
    elif a.dtype.type is np.longdouble:  # some of its bytes are padding
        wrong = ((a != b) & ~(np.isnan(a) & np.isnan(b))) | (np.signbit(a) != np.signbit(b))
    else:
        wrong = np.asarray((_bits(a) != _bits(b)).any(axis=1))
    return wrong


def _shown(a: HostArray, b: HostArray) -> str:
    """Two elements, with their bits if they would read the same, as NaNs do."""
    try:
        texts = [show_value(a[0]), show_value(b[0])]
    except (ValueError, SystemError):  # a string that is not Unicode
        texts = ["a string"] * 2
    if texts[0] == texts[1] and a.itemsize <= 16:
        for side, array in enumerate((a, b)):
            texts[side] += " (0x" + "".join(f"{word:x}" for word in _bits(array)[0]) + ")"
    return " and ".join(texts)


@dataclass
class _Tally:
    count: int = 0
    first: int = 0
    values: str = ""
    widest: Any = 0


class Comparison:
    """Without a `tolerance`, values must have the same bits. Byte order and padding never count."""

    def __init__(self, shape: Shape, tolerance: Tolerance | None, *, fortran: bool) -> None:
        self._shape = shape
        self._tolerance = tolerance
        self._fortran = fortran
        self._done = 0
        self._tallies: dict[str, _Tally] = {}

    def add(self, a: HostArray, b: HostArray) -> None:
        """The next values of each, as flat arrays of one length. This blocks."""
        step = max(1, _CHUNK_BYTES // a.itemsize)
        for start in range(0, len(a), step):
            one, other = a[start : start + step], b[start : start + step]
            if one.dtype != other.dtype or one.tobytes() != other.tobytes():
                self._field("", one, other, self._done + start)
        self._done += len(a)

    def _field(self, path: str, a: HostArray, b: HostArray, start: int) -> None:
        for name in a.dtype.names or ():
            self._field(f"{path}[{quote(name)}]", a[name], b[name], start)
        if a.dtype.names is not None or not a.nbytes:
            return
        each = a.size // len(a)  # a field may be an array
        a, b = a.reshape(-1), b.reshape(-1)
        places = np.flatnonzero(_not_identical(a, b))
        if not places.size:
            return
        kind, tolerance, gaps = kind_of(a.dtype), self._tolerance, None
        if kind in "iufc" or (kind == "b" and tolerance is not None):
            wrong, gaps = find_gaps(a[places], b[places], tolerance or Tolerance(0, 0))
            if tolerance is not None:
                if kind in "iu":  # the testing kit holds integers exact
                    rtol, atol = tolerance.limits(b)
                    wrong &= gaps > atol + rtol * np.abs(b[places].astype(np.float64))
                places, gaps = places[wrong], gaps[wrong]
        if places.size:
            first = int(places[0])
            if path not in self._tallies:
                values = _shown(a[first : first + 1], b[first : first + 1])
                self._tallies[path] = _Tally(0, start + first // each, values)
            tally = self._tallies[path]
            tally.count += places.size
            if gaps is not None and kind != "b":
                tally.widest = max(tally.widest, gaps[np.isfinite(gaps)].max(initial=0))

    def differences(self) -> list[tuple[str, str]]:
        """For the tensor, or each of its fields that differs: the field's path, and how."""
        found = []
        for path, tally in self._tallies.items():
            index = np.unravel_index(tally.first, self._shape, "F" if self._fortran else "C")
            text = f"{tally.count:,} of {self._done:,} values differ"
            if path:
                text = f"{tally.count:,} {'value differs' if tally.count == 1 else 'values differ'}"
            if tally.widest:
                text += f", by up to {tally.widest:.6g}"
            found.append((path, f"{text}; at {list(map(int, index))}, {tally.values}"))
        return found
