"""The header that a `ShardWriter` gives its files.

The count of rows has a fixed place and width, so that it can be replaced where it lies.
"""

from collections.abc import Iterable

import numpy as np
from numpy.lib.format import descr_to_dtype, dtype_to_descr

from .._core.dtypes import DType
from .._core.spec import TensorSpec
from .._core.text import quote
from .._formats.literal import parse_literal
from .._formats.row_shards import columns, stored_dtype
from ._faults import MismatchError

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
    if len(header(dtype)) > MOST_HEADER_BYTES:
        raise MismatchError("a shard cannot hold so many columns, or such long names")
    return dtype


def count_field(rows: int) -> bytes:
    return b"%*d" % (_COUNT_WIDTH, rows)


def header(row: DType) -> bytes:
    rest = f",), 'fortran_order': False, 'descr': {dtype_to_descr(row)!a}, }}"
    text = _OPENING + count_field(0) + rest.encode()
    text += b" " * (-(len(_MAGIC) + 2 + len(text) + 1) % 64) + b"\n"
    return _MAGIC + min(len(text), 0xFFFF).to_bytes(2, "little") + text


def parse_header(head: bytes) -> tuple[DType, range]:
    """A row's dtype, and the bytes of the committed rows. Raises TypeError or ValueError."""
    start = len(_MAGIC) + 2 + int.from_bytes(head[len(_MAGIC) :][:2], "little")
    match parse_literal(head[len(_MAGIC) + 2 : start].decode()):
        case {"shape": (int(rows),), "descr": list(descr)} if rows >= 0:
            row = descr_to_dtype(descr)
            row_dtype(columns(row).values())  # or no writer made it
            return row, range(start, start + rows * row.itemsize)
    raise ValueError("it is not an array of rows")
