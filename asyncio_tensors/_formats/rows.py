"""A `ShardWriter`'s file: one npy array with an element for each row and a field for each column.

The count of rows has a fixed place and width in its header, so that it can be replaced where it
lies. npy has no name for a dtype such as bfloat16, so its bits are held in a record with one member
of that name.
"""

from collections.abc import Iterable, Sequence
from contextlib import suppress

import ml_dtypes
import numpy as np
from numpy.lib.format import descr_to_dtype, dtype_to_descr

from .._core import (
    Blob,
    DType,
    Index,
    Layout,
    MismatchError,
    StoredTensor,
    TensorSpec,
    c_strides,
    index_of,
    is_extension,
    quote,
)
from .base import Encoder, Format, WriteOptions
from .npy import parse_literal

ROWS_SUFFIX = ".rows.npy"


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
    """What one row holds."""
    return {
        name: TensorSpec(name, _meant_dtype(row[name].base), row[name].shape)
        for name in row.names or ()
    }


_MAGIC = b"\x93NUMPY\x01\x00"
_OPENING = b"{'shape': ("
COUNT_AT = len(_MAGIC) + 2 + len(_OPENING)
_COUNT_WIDTH = 20
MOST_HEADER_BYTES = 10_000  # np.load refuses more by default


def _stored(spec: TensorSpec) -> DType:
    dtype = spec.dtype
    if not spec.name or dtype.hasobject or dtype.names is not None or not dtype.itemsize:
        raise MismatchError(f"a shard cannot hold the column {quote(spec.name)} of dtype {dtype}")
    return stored_dtype(dtype)


def row_dtype(specs: Iterable[TensorSpec]) -> DType:
    dtype = np.dtype([(spec.name, _stored(spec), spec.shape) for spec in specs])
    if len(rows_header(dtype)) > MOST_HEADER_BYTES:
        raise MismatchError("a shard cannot hold so many columns, or such long names")
    return dtype


def count_field(rows: int) -> bytes:
    return b"%*d" % (_COUNT_WIDTH, rows)


def rows_header(row: DType) -> bytes:
    rest = f",), 'fortran_order': False, 'descr': {dtype_to_descr(row)!a}, }}"
    text = _OPENING + count_field(0) + rest.encode()
    text += b" " * (-(len(_MAGIC) + 2 + len(text) + 1) % 64) + b"\n"
    return _MAGIC + min(len(text), 0xFFFF).to_bytes(2, "little") + text


def parse_rows_header(head: bytes) -> tuple[DType, range]:
    """A row's dtype, and the bytes of the committed rows. Raises TypeError or ValueError."""
    start = len(_MAGIC) + 2 + int.from_bytes(head[len(_MAGIC) :][:2], "little")
    match parse_literal(head[len(_MAGIC) + 2 : start].decode()):
        case {"shape": (int(rows),), "descr": list(descr)} if rows >= 0:
            row = descr_to_dtype(descr)
            row_dtype(row_columns(row).values())  # or no writer made it
            return row, range(start, start + rows * row.itemsize)
    raise ValueError("it is not an array of rows")


def rows_index(row: DType, committed: range) -> Index:
    """Each column of these rows as a strided tensor."""
    assert row.fields is not None
    blob, count = Blob(committed.start, len(committed)), len(committed) // max(1, row.itemsize)
    tensors = []
    for name, spec in row_columns(row).items():
        strides = (row.itemsize, *c_strides(spec.shape, spec.dtype.itemsize))
        layout = Layout.of(spec.dtype, (count, *spec.shape))
        tensors.append(StoredTensor(name, layout, blob, row.fields[name][1], strides))
    return index_of(Rows.name, tensors, committed.stop)


class Rows(Format):
    """A folder of these files. Its marker tells it, and only a `ShardWriter` writes it."""

    name = "rows"

    def recognises(self, head: bytes) -> bool:
        return False

    def encoder(
        self, specs: Sequence[TensorSpec] | None, options: WriteOptions, *, any_order: bool
    ) -> Encoder:
        raise ValueError("only a ShardWriter writes a folder of rows")


ROWS = Rows()
