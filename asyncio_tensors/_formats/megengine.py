"""MegEngine's tensor dump: ten 32-bit numbers, a name, then the values of one tensor."""

import re
import struct
from collections.abc import Sequence

import numpy as np

from .._core import (
    DType,
    FormatError,
    Layout,
    Limits,
    StoredTensor,
    TensorSpec,
    check_header_bytes,
    checked_layout,
    index_of,
    native,
    quote,
)
from .base import Encoder, Format, Parser, Record, WriteOptions, unstorable, utf8

_FIELDS = struct.Struct("<10I")
_RANK = 7
_NAME_LIMIT = 1 << 16
_PLAIN = {
    0: "float32", 1: "uint8", 2: "int8", 3: "int16", 4: "int32", 9: "float16", 11: "bfloat16",
    12: "bool", 13: "uint16", 14: "complex64",
}  # fmt: skip
_AS_INTEGERS = {8: "uint8", 100000: "uint8", 100001: "int32", 100002: "int8", 100005: "int16"}
"""Raw bytes, and quantized types, whose scales are not stored."""
_PACKED = {
    5: "IntB1", 6: "IntB2", 7: "IntB4", 10: "UintB4", 100003: "Quantized4Asymm",
    100004: "QuantizedS4", 100006: "QuantizedS1",
}  # fmt: skip
_DTYPES: dict[int, DType] = {code: np.dtype(name) for code, name in (_PLAIN | _AS_INTEGERS).items()}
_CODES = {np.dtype(name): code for code, name in _PLAIN.items()}
_ANY_CODE = b"|".join(re.escape(struct.pack("<I", code)) for code in (*_DTYPES, *_PACKED))


def _prefix(spec: TensorSpec) -> bytes:
    code = _CODES.get(native(spec.dtype))
    if code is None:
        raise unstorable("megengine", spec)
    if not 1 <= len(spec.shape) <= _RANK or not all(0 < size < 2**32 for size in spec.shape):
        raise FormatError(
            f"megengine cannot store the shape {spec.shape} of tensor {quote(spec.name)}: "
            f"it takes 1 to {_RANK} axes, none of them empty"
        )
    name = utf8(spec.name)
    if len(name) >= _NAME_LIMIT:
        raise ValueError(f"the name {quote(spec.name)} is too long for megengine")
    padding = (0,) * (_RANK - len(spec.shape))
    return _FIELDS.pack(len(name), code, _RANK, *spec.shape, *padding) + name


class _DumpEncoder(Encoder):
    def __init__(
        self, specs: Sequence[TensorSpec] | None, options: WriteOptions, *, any_order: bool
    ) -> None:
        if specs is not None and len(specs) != 1:
            raise ValueError(f"a megengine dump holds one tensor, not {len(specs):,}")
        super().__init__(specs, options, any_order=any_order)

    def check(self, spec: TensorSpec) -> None:
        _prefix(spec)

    def record(self, spec: TensorSpec, position: int, *, fortran: bool) -> Record:
        if position:
            raise ValueError("a megengine dump holds one tensor, and that has been written")
        return Record(_prefix(spec), Layout(native(spec.dtype), spec.shape, spec.nbytes))

    def finish(self, position: int) -> tuple[bytes, list[tuple[int, bytes]]]:
        if not position:
            raise ValueError("a megengine dump holds one tensor, and none has been written")
        return b"", []


class MegEngine(Format):
    name = "megengine"
    needs_specs = True
    # There is no magic number: a short name's length, a known dtype, and the fixed rank.
    signature = re.compile(b"..\0\0(?:%b)%c\0" % (_ANY_CODE, _RANK), re.DOTALL)
    encoder = _DumpEncoder

    def parse(self, start: int, size: int | None, limits: Limits) -> Parser:
        name_bytes, code, rank, *shape = _FIELDS.unpack((yield start, _FIELDS.size))
        if rank != _RANK:
            raise FormatError(f"expected a greatest rank of {_RANK}, found {rank}")
        if code not in _DTYPES:
            raise FormatError(f"the dtype {_PACKED.get(code, code)} has no equal in NumPy")
        check_header_bytes(limits, name_bytes, _NAME_LIMIT)
        name = str((yield start + _FIELDS.size, name_bytes), "utf-8", "replace")
        while len(shape) > 1 and not shape[-1]:
            shape.pop()
        offset = start + _FIELDS.size + name_bytes
        stored = StoredTensor.at(name or "arr_0", checked_layout(_DTYPES[code], shape), offset)
        return index_of(self.name, [stored], stored.end)
