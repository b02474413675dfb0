"""Rows of varying length and text, and how they are stored as plain tensors.

Either is stored as its values, under its own name, and a tensor of n + 1 offsets. A metadata key
joins the two: "asyncio_tensors.ragged.NAME" or, for UTF-8 text, "asyncio_tensors.text.NAME" has the
name of the offsets. Text of another rank than 1 has its shape in "asyncio_tensors.shape.NAME".
"""

import json
import math
import operator
from collections.abc import Collection, Iterator, Mapping, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt

from .dtypes import Array, DType, HostArray, Shape, TensorSpec
from .errors import FormatError, quote
from .gil import yield_gil
from .index import checked_layout
from .views import view_of

TEXT: DType = np.dtypes.StringDType()
_RAGGED_KEY, _TEXT_KEY, _SHAPE_KEY = (f"asyncio_tensors.{k}." for k in ("ragged", "text", "shape"))
_STRINGS_PER_STEP = 2048
_QUICK_ROWS, _QUICK_BYTES = 256, 64 << 10


class Ragged:
    """Rows of varying length, in Arrow's layout: row i is `values[offsets[i]:offsets[i + 1]]`.

    It has a `len`, and can be iterated. An integer gives a view of a row, and a slice a `Ragged`.

    Attributes:
        values: All rows end to end, along the first axis, on any device.
        offsets: One more than there are rows, as a NumPy array of int64.
    """

    __slots__ = {
        "offsets": "Where each row starts, and where the last one ends.",
        "values": "All rows end to end.",
    }

    def __init__(self, values: Array, offsets: npt.ArrayLike) -> None:
        self.values: Array = values if hasattr(values, "shape") else np.asarray(values)
        given = np.asarray(offsets)
        if given.dtype.kind not in "iu":
            raise TypeError(f"offsets must be integers, not {given.dtype}")
        if given.ndim != 1 or not len(given) or not len(self.values.shape):
            raise ValueError("values needs an axis, and offsets one axis with at least one entry")
        self.offsets: npt.NDArray[np.int64] = given.astype(np.int64, copy=False)
        first, last, count = self.offsets[0], self.offsets[-1], len(self.values)
        if not 0 <= first <= last <= count or (self.offsets[1:] < self.offsets[:-1]).any():
            raise ValueError(f"offsets must not fall, and must lie within the {count:,} values")

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def __getitem__(self, index: int | slice) -> Any:
        if isinstance(index, slice):
            rows = range(len(self))[index]
            if rows.step != 1:
                raise IndexError("a slice of a Ragged cannot have a step")
            return Ragged(self.values, self.offsets[rows.start : rows.start + len(rows) + 1])
        if not -len(self) <= (row := operator.index(index)) < len(self):
            raise IndexError(f"there is no row {row:,} among {len(self):,}")
        row %= len(self)
        return self.values[int(self.offsets[row]) : int(self.offsets[row + 1])]

    def __iter__(self) -> Iterator[Array]:
        return (self.values[start:stop] for start, stop in pairwise(self.offsets.tolist()))

    def __repr__(self) -> str:
        row = (None, *self.values.shape[1:])
        return f"<Ragged of {len(self):,} rows, {self.values.dtype} {row}>"

    @property
    def nbytes(self) -> int:
        """The size of its rows' values."""
        return int(used(self).nbytes)

    def padded(self, fill: Any = 0) -> Array:
        """A new array with a row for each, as long as the longest, and `fill` after the shorter."""
        values, lengths = used(self), np.diff(self.offsets)
        mask = np.arange(lengths.max(initial=0)) < lengths[:, None]
        shape = (*mask.shape, *values.shape[1:])
        if hasattr(values, "new_full"):  # torch
            result = values.new_full(shape, fill)
        else:
            result = np.full_like(values, fill, shape=shape)
        result[mask] = values
        return result


def used(rows: Ragged) -> Array:
    """The values that belong to a row."""
    return rows.values[int(rows.offsets[0]) : int(rows.offsets[-1])]


def offsets_of(lengths: npt.ArrayLike) -> npt.NDArray[np.int64]:
    return np.concatenate(([0], np.cumsum(lengths, dtype=np.int64)))


def is_text(dtype: object) -> bool:
    return isinstance(dtype, np.dtypes.StringDType)


def is_variable_spec(spec: TensorSpec) -> bool:
    """Whether its rows vary in size."""
    return is_text(spec.dtype) or None in spec.shape


def is_variable(value: object) -> bool:
    """Whether it is anything that `as_variable` takes."""
    return isinstance(value, (Ragged, list, str)) or is_text(getattr(value, "dtype", None))


def is_quick(value: Any) -> bool:
    """Whether it takes less time to convert or copy it than to hop to a thread."""
    if isinstance(value, list):
        return len(value) <= _QUICK_ROWS and all(map(is_quick, value))
    if type(value) is np.ndarray and is_text(value.dtype):  # `nbytes` leaves out the strings
        return value.size <= _QUICK_ROWS
    return (len(value) if isinstance(value, str) else getattr(value, "nbytes", 0)) <= _QUICK_BYTES


def as_variable(name: str, value: Any) -> Ragged | HostArray:
    """A `Ragged` or an array of text, from that, a string, or a list of arrays or of strings."""
    if isinstance(value, str) or (isinstance(value, list) and {*map(type, value)} == {str}):
        return np.array(value, TEXT)
    if not isinstance(value, list):
        variable: Ragged | HostArray = value
        return variable
    if not all(isinstance(row, np.ndarray) and row.ndim for row in value):
        raise TypeError(
            f"tensor {quote(name)} is a list, which must hold only strings, or only NumPy arrays "
            "with an axis"
        )
    if len({(row.dtype, row.shape[1:]) for row in value}) != 1:
        raise ValueError(
            f"tensor {quote(name)} needs rows of one dtype, alike after the first axis"
        )
    return Ragged(np.concatenate(value, dtype=value[0].dtype), offsets_of([*map(len, value)]))


def join_rows(parts: Sequence[Any]) -> Any:
    """Host arrays or `Ragged`s end to end, in new memory."""
    if not isinstance(parts[0], Ragged):
        return np.concatenate(parts, dtype=parts[0].dtype)
    lengths = np.concatenate([part.offsets[1:] - part.offsets[:-1] for part in parts])
    return Ragged(join_rows([used(part) for part in parts]), offsets_of(lengths))


def encode_text(array: HostArray) -> Ragged:
    """Each string's UTF-8 bytes."""
    flat, pieces = array.reshape(-1), []
    lengths: list[int] = []
    for start in range(0, len(flat), _STRINGS_PER_STEP):
        encoded = list(map(str.encode, flat[start : start + _STRINGS_PER_STEP].tolist()))
        pieces.append(b"".join(encoded))
        lengths += map(len, encoded)
        yield_gil()
    return Ragged(np.frombuffer(bytearray().join(pieces), np.uint8), offsets_of(lengths))


def decode_text(rows: Ragged) -> HostArray:
    """The strings of these rows of bytes. Raises `ValueError` unless they are UTF-8."""
    if rows.values.dtype != np.uint8 or rows.values.ndim != 1:
        raise ValueError("text must be stored as uint8, with one axis")
    data, result = view_of(np.ascontiguousarray(rows.values)), np.empty(len(rows), TEXT)
    for start in range(0, len(rows), _STRINGS_PER_STEP):
        edges = rows.offsets[start : start + _STRINGS_PER_STEP + 1].tolist()
        result[start : start + len(edges) - 1] = [
            str(data[a:b], "utf-8") for a, b in pairwise(edges)
        ]
        yield_gil()
    return result


class Variable(NamedTuple):
    """How a stored tensor of values is put together again."""

    offsets: str
    text: bool

    def key(self, name: str) -> str:
        return (_TEXT_KEY if self.text else _RAGGED_KEY) + name


def flatten(tensors: Mapping[str, Any]) -> tuple[dict[str, Array], dict[str, str]]:
    """Plain tensors for these, and the metadata that joins them."""
    flat: dict[str, Array] = {}
    marks = {}
    for name, given in tensors.items():
        if not is_variable(given):
            flat[name] = given
            continue
        value = as_variable(name, given)
        how = Variable(f"{name}.offsets", not isinstance(value, Ragged))
        if how.offsets in tensors:
            raise ValueError(f"the name {quote(how.offsets)} is needed for {quote(name)}")
        if not isinstance(value, Ragged):
            if value.ndim != 1:
                marks[_SHAPE_KEY + name] = json.dumps(value.shape)
            value = encode_text(value)
        flat[name], flat[how.offsets] = used(value), value.offsets - value.offsets[0]
        marks[how.key(name)] = how.offsets
    return flat, marks


def variables(metadata: Mapping[str, str]) -> dict[str, Variable]:
    return {
        key.removeprefix(prefix): Variable(metadata[key], prefix is _TEXT_KEY)
        for key in metadata
        for prefix in (_RAGGED_KEY, _TEXT_KEY)
        if key.startswith(prefix)
    }


def stored_shape_of_text(
    name: str, metadata: Mapping[str, str], count: int
) -> tuple[Shape | None, str | None]:
    """The shape of `count` strings, or None if it does not fit them; and its JSON, if stored."""
    stored = metadata.get(_SHAPE_KEY + name)
    try:
        shape = checked_layout(TEXT, [count] if stored is None else json.loads(stored)).shape
    except (ValueError, RecursionError):
        return None, stored
    return shape if math.prod(shape) == count else None, stored


def without_marks(metadata: Mapping[str, str], kept: Collection[str] = ()) -> dict[str, str]:
    """The metadata that is the user's own, and the marks of the tensors that are `kept`."""
    marks = _RAGGED_KEY, _TEXT_KEY, _SHAPE_KEY
    return {
        key: value
        for key, value in metadata.items()
        if not key.startswith(marks) or key.split(".", 2)[2] in kept
    }


def assemble(
    arrays: dict[str, Array], wanted: Mapping[str, Variable], metadata: Mapping[str, str]
) -> dict[str, Array]:
    """The reverse of `flatten`, for those that are `wanted`. Offsets and text are on the host."""
    whole: dict[str, Array] = {}
    for name, how in wanted.items():
        try:
            whole[name] = rows = Ragged(arrays[name], arrays[how.offsets])
            if how.text:
                shape = json.loads(metadata.get(_SHAPE_KEY + name, "-1"))
                whole[name] = decode_text(rows).reshape(shape)
        except (KeyError, TypeError, ValueError, RecursionError) as error:
            why = f"there is no tensor {error}" if isinstance(error, KeyError) else error
            raise FormatError(f"the rows of tensor {quote(name)} are damaged: {why}") from None
    spent = {how.offsets for how in wanted.values()} - whole.keys()
    return {name: whole.get(name, each) for name, each in arrays.items() if name not in spent}
