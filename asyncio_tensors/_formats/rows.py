"""A `ShardWriter`'s file: one npy array with an element for each row and a field for each column.

The count of rows has a fixed place and width in its header, so that it can be replaced where it
lies. npy has no name for a dtype such as bfloat16, so its bits are held in a record with one member
of that name. A column of varying length or of text holds where each row starts and stops in a file
of values.
"""

from collections.abc import Iterable
from contextlib import suppress
from functools import lru_cache

import ml_dtypes
import numpy as np
from numpy.lib.format import descr_to_dtype, dtype_to_descr

from .._core import (
    DType,
    MismatchError,
    Shape,
    TensorSpec,
    is_extension,
    is_text,
    is_variable_spec,
    quote,
)
from .base import Format
from .npy import parse_literal


def stored_dtype(dtype: DType) -> DType:
    return np.dtype([(dtype.name, f"u{dtype.itemsize}")]) if is_extension(dtype) else dtype


def _meant_dtype(stored: DType) -> DType:
    if stored.names is not None and len(stored.names) == 1:
        with suppress(TypeError, AttributeError):
            named: DType = np.dtype(getattr(ml_dtypes, stored.names[0]))
            if named.itemsize == stored.itemsize:
                return named
    return stored


def row_columns(row: DType) -> dict[str, TensorSpec]:
    """What one row holds. Only its folder knows the columns of varying length."""
    return {
        name: TensorSpec(name, _meant_dtype(row[name].base), row[name].shape)
        for name in row.names or ()
    }


_MAGIC = b"\x93NUMPY\x01\x00"
_OPENING = b"{'shape': ("
COUNT_AT = len(_MAGIC) + 2 + len(_OPENING)
_COUNT_WIDTH = 20
MOST_HEADER_BYTES = 10_000  # np.load refuses more by default


_SPAN = np.dtype([("start", "<i8"), ("stop", "<i8")])
_HEADER_START = len(_MAGIC) + 2


def is_span_field(field: DType) -> bool:
    return field == _SPAN


def value_spec(spec: TensorSpec) -> TensorSpec:
    """The spec of one value of a column of varying length; for text, of one byte."""
    if is_text(spec.dtype):
        return TensorSpec(spec.name, np.uint8, ())
    return TensorSpec(spec.name, spec.dtype, spec.shape[1:])


def _field(spec: TensorSpec) -> tuple[str, DType, Shape]:
    if not is_variable_spec(spec):
        return spec.name, _stored(spec), spec.shape
    _stored(each := value_spec(spec))
    if not each.nbytes or (is_text(spec.dtype) and spec.shape):
        raise MismatchError(f"a shard cannot hold the column {quote(spec.name)} of {spec.shape}")
    return spec.name, _SPAN, ()


def _stored(spec: TensorSpec) -> DType:
    dtype = spec.dtype
    if not spec.name or dtype.hasobject or dtype.names is not None or not dtype.itemsize:
        raise MismatchError(f"a shard cannot hold the column {quote(spec.name)} of dtype {dtype}")
    return stored_dtype(dtype)


def row_dtype(specs: Iterable[TensorSpec]) -> DType:
    return _row_dtype(tuple(specs))


@lru_cache(maxsize=64)
def _row_dtype(specs: tuple[TensorSpec, ...]) -> DType:
    dtype = np.dtype(list(map(_field, specs)))
    for spec in filter(is_variable_spec, specs):
        if (taken := f"{spec.name}.offsets") in (dtype.names or ()):
            raise MismatchError(f"the name {quote(taken)} is needed for {quote(spec.name)}")
    if len(rows_header(dtype)) > MOST_HEADER_BYTES:
        raise MismatchError("a shard cannot hold so many columns, or such long names")
    return dtype


def count_field(rows: int) -> bytes:
    return b"%*d" % (_COUNT_WIDTH, rows)


def rows_header(row: DType, inner: Shape = ()) -> bytes:
    sizes = "".join(f" {size}," for size in inner)
    rest = f",{sizes}), 'fortran_order': False, 'descr': {dtype_to_descr(row)!a}, }}"
    text = _OPENING + count_field(0) + rest.encode()
    text += b" " * (-(_HEADER_START + len(text) + 1) % 64) + b"\n"
    return _MAGIC + min(len(text), 0xFFFF).to_bytes(2, "little") + text


@lru_cache(maxsize=64)
def values_header(value: TensorSpec) -> bytes:
    return rows_header(stored_dtype(value.dtype), value.shape)


@lru_cache(maxsize=64)
def _parse_row(text: bytes) -> DType:
    match parse_literal(text.decode()):
        case {"shape": (0,), "descr": list(descr)} if descr:
            row: DType = descr_to_dtype(descr)
            fixed = [s for name, s in row_columns(row).items() if not is_span_field(row[name])]
            row_dtype(fixed)  # or no writer made it
            return row
    raise ValueError("it is not an array of rows")


def parse_rows_header(head: bytes) -> tuple[DType, int, int]:
    """A row's dtype, where the rows start, and their number. Raises TypeError or ValueError."""
    start = _HEADER_START + int.from_bytes(head[len(_MAGIC) : _HEADER_START], "little")
    count, rest = head[COUNT_AT : COUNT_AT + _COUNT_WIDTH], head[COUNT_AT + _COUNT_WIDTH : start]
    begins = head.startswith(_MAGIC) and head[_HEADER_START:COUNT_AT] == _OPENING
    if not begins or not count.strip().isdigit() or len(head) < start:
        raise ValueError("it is not an array of rows")
    return _parse_row(_OPENING + b"0" + rest), start, int(count)


class Rows(Format):
    """A folder of these files. Its marker tells it, and only a `ShardWriter` writes it."""

    name = "rows"


ROWS = Rows()
