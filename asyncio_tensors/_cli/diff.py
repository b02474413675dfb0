"""`diff`: pairs the tensors of two sources, and compares their values a piece at a time."""

from argparse import Namespace
from contextlib import aclosing
from dataclasses import dataclass
from functools import partial
from itertools import zip_longest
from typing import Any, TypeAlias

import numpy as np

from .._core import DType, HostArray, Shape, StoredTensor, cast_fault, is_extension, native, quote
from .._engine import Transfer
from ..testing._compare import Tolerance, find_gaps, kind_of, show_pair
from . import terminal
from .contents import Contents, PieceReader, PieceStream
from .process import run_transfer
from .selection import Selection, check_losses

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
        texts = show_pair(a[0], b[0])
    except (ValueError, SystemError):  # a string that is not Unicode
        texts = ["a string"] * 2
    if texts[0] == texts[1] and a.itemsize <= 16:
        for side, array in enumerate((a, b)):
            texts[side] += " (0x" + "".join(f"{word:x}" for word in _bits(array)[0]) + ")"
    return " and ".join(texts)


def _common_dtype(a: DType, b: DType) -> DType:
    """One that holds the values of two types of number."""
    return np.result_type(*(np.float64 if is_extension(each) else each for each in (a, b)))


@dataclass
class _Tally:
    count: int = 0
    first: int = 0
    values: str = ""
    widest: Any = 0


class Comparison:
    """Compares the values of two tensors.

    Without a `tolerance`, values must have the same bits. Byte order and padding never count.
    """

    def __init__(self, shape: Shape, tolerance: Tolerance | None, *, fortran: bool) -> None:
        self._shape = shape
        self._tolerance = tolerance
        self._fortran = fortran
        self._done = 0
        self._tallies: dict[str, _Tally] = {}

    def add(self, a: HostArray, b: HostArray) -> None:
        """The next values of each, as flat arrays of one length. This blocks."""
        step, wide = max(1, _CHUNK_BYTES // a.itemsize), None
        if a.dtype != b.dtype and _essence(a.dtype) != _essence(b.dtype):
            wide = _common_dtype(a.dtype, b.dtype)
        for start in range(0, len(a), step):
            one, other = a[start : start + step], b[start : start + step]
            if wide is not None:
                with np.errstate(invalid="ignore"):
                    one, other = one.astype(wide), other.astype(wide)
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


Pair: TypeAlias = tuple[StoredTensor | None, StoredTensor | None]

_THE_REST = "compare the rest"
_INLINE_BYTES = 64 << 10


async def _pairs(options: Namespace, a: Contents, b: Contents) -> list[Pair]:
    left, right = [{each.name: each for each in await side.tensors()} for side in (a, b)]
    selection = Selection(options, a, b)
    check_losses(options, a.omitted(selection.takes) + b.omitted(selection.takes), _THE_REST)
    for name in [*a.unreadable, *b.unreadable]:
        left.pop(name, None)
        right.pop(name, None)
    if options.ignore_names and len(left) == len(right):  # so that the places do not shift
        pairs = zip(left.values(), right.values(), strict=True)
        return [(one, other) for one, other in pairs if selection.takes(one.name, other.name)]
    left, right = (
        # Patterns that choose among the names of one side say nothing of an npy file on the other.
        own
        if options.ignore_names
        and not side.format.stores_names
        and not any(map(selection.takes, own))
        else {name: tensor for name, tensor in own.items() if selection.takes(name)}
        for side, own in ((a, left), (b, right))
    )
    if options.ignore_names:
        return list(zip_longest(left.values(), right.values()))
    return [(left.get(name), right.get(name)) for name in left | right]


def _essence(dtype: DType) -> object:
    """A dtype without its byte order and its padding."""
    if dtype.subdtype is not None:
        return _essence(dtype.base), dtype.shape
    if dtype.names is not None:
        return tuple((name, _essence(dtype[name])) for name in dtype.names)
    return str(native(dtype))


def _mismatch(a: StoredTensor | None, b: StoredTensor | None, *, tolerant: bool) -> str | None:
    """What the headers already show. With a tolerance, numbers may differ in dtype."""
    if a is None or b is None:
        return f"only in {'B' if a is None else 'A'}"
    found = []
    one, other = a.layout.dtype, b.layout.dtype
    if a.packed or b.packed:
        alike = (a.packed and a.packed.name) == (b.packed and b.packed.name)
    else:
        numbers = tolerant and not (cast_fault(one, other) and cast_fault(other, one))
        alike = one == other or numbers or _essence(one) == _essence(other)
    if not alike:
        kinds = (each.packed.name if each.packed else each.layout.dtype for each in (a, b))
        found.append("the dtypes are {} and {}".format(*kinds))
    if a.layout.shape != b.layout.shape:
        found.append(f"the shapes are {list(a.layout.shape)} and {list(b.layout.shape)}")
    return "; ".join(found) or None


async def _compare(
    transfer: Transfer, comparison: Comparison, left: PieceStream, right: PieceStream
) -> None:
    """The two may be cut at different places. Both are read to the end, where damage shows."""
    async with aclosing(left), aclosing(right):
        a, b = await anext(left, None), await anext(right, None)
        while a is not None and b is not None:
            count = min(len(a), len(b))
            if count * a.itemsize <= _INLINE_BYTES:
                comparison.add(a[:count], b[:count])
            else:
                await transfer.proactor.offload(comparison.add, a[:count], b[:count])
            a = a[count:] if count < len(a) else await anext(left, None)
            b = b[count:] if count < len(b) else await anext(right, None)


async def _diff(
    options: Namespace, tolerance: Tolerance | None, left: Contents, right: Contents
) -> tuple[list[str], int, int]:
    """The lines, how many tensors differ, and how many there are."""
    transfer = left.records.transfer
    pairs = await _pairs(options, left, right)
    # One pipe can set the order of reading.
    side = 1 if left.seekable and not right.seekable else 0
    await (right, left)[side].make_seekable()
    found: dict[int, list[tuple[str, str]]] = {}
    alike: list[tuple[int, StoredTensor, StoredTensor]] = []
    for place, (a, b) in enumerate(pairs):
        if a is not None and b is not None:
            left.records.check(a)
            right.records.check(b)
        if (mismatch := _mismatch(a, b, tolerant=tolerance is not None)) is not None:
            found[place] = [("", mismatch)]
        elif a is not None and b is not None:
            alike.append((place, a, b))
    alike.sort(key=lambda each: (each[2] if side else each[1]).start)
    transfer.meter.expect(sum(a.layout.nbytes + b.layout.nbytes for _, a, b in alike))
    ours = PieceReader(left, [a for _, a, _ in alike])
    theirs = PieceReader(right, [b for _, _, b in alike])
    for place, a, b in alike:
        fortran = a.layout.fortran and b.layout.fortran
        comparison = Comparison(a.layout.shape, None if a.packed else tolerance, fortran=fortran)
        await _compare(transfer, comparison, ours.pieces(a, fortran), theirs.pieces(b, fortran))
        if differences := comparison.differences():
            found[place] = differences
    for contents in (left, right):
        await contents.check_end()
        check_losses(options, contents.records.stray, _THE_REST)
    lines = []
    nameless = left.format.stores_names != right.format.stores_names
    if found and nameless and not alike and not options.ignore_names:
        lines.append("npy holds no names; --ignore-names pairs tensors by their order")
    for place in sorted(found):
        name = next(terminal.name(each.name) for each in pairs[place] if each is not None)
        lines += [f"{name}{path}: {text}" for path, text in found[place]]
    return lines, len(found), len(pairs)


def run(options: Namespace) -> int:
    if options.a == options.b == "-":
        raise ValueError("only one of A and B can be standard input")
    tolerance = None
    if options.rtol is not None or options.atol is not None:
        tolerance = Tolerance(options.rtol or 0, options.atol or 0, equal_nan=True)
    work = partial(_diff, options, tolerance)
    lines, different, count = run_transfer(options, work, options.a, options.b)
    tensors = terminal.counted(count, "tensor")
    if different:
        terminal.show([*lines, f"different: {different:,} of {tensors}"])
    else:
        terminal.show([f"{'identical' if tolerance is None else 'within tolerance'}: {tensors}"])
    return 1 if different else 0
