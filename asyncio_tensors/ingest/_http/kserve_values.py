"""Tensors' values in the KServe v2 protocol: datatypes, JSON lists, and BYTES. These block."""

import json
import math
import re
from collections.abc import Iterator
from typing import Any

import ml_dtypes
import numpy as np

from ..._core import (
    MAX_RANK,
    DType,
    FormatError,
    HostArray,
    JsonScanner,
    Limits,
    Shape,
    check_header_bytes,
    native,
    quote,
    yield_gil,
)

BYTES = np.dtype(object)
DTYPES: dict[str, DType] = {
    "BOOL": np.dtype("?"),
    **{f"INT{8 * size}": np.dtype(f"<i{size}") for size in (1, 2, 4, 8)},
    **{f"UINT{8 * size}": np.dtype(f"<u{size}") for size in (1, 2, 4, 8)},
    **{f"FP{8 * size}": np.dtype(f"<f{size}") for size in (2, 4, 8)},
    "BF16": np.dtype(ml_dtypes.bfloat16),
    "BYTES": BYTES,
}
_NAMES = {native(dtype): name for name, dtype in DTYPES.items()}
_KINDS: dict[str, set[type]] = {"b": {bool}, "i": {int}, "u": {int}, "O": {str}}
_RUN_CHARS = 32 << 10
_PLAIN = re.compile(r'[^][{"]{0,%d}' % _RUN_CHARS)  # noqa: UP031
_ROWS = re.compile(r'(?:[ \t\r\n]*+\[[ \t\r\n]*+[^][{"]++\][ \t\r\n]*+,)++')
_VALUES_PER_SLICE = 2048
_as_text = json.JSONEncoder(ensure_ascii=False).encode


def datatype(dtype: DType) -> str | None:
    return "BYTES" if dtype.kind in "SU" else _NAMES.get(native(dtype))


class RequestScanner(JsonScanner):
    """All that is not `data` is the request's header, and is held to that limit."""

    def __init__(self, text: memoryview, limits: Limits) -> None:
        super().__init__(text)
        self._limits = limits
        self._data_chars = 0
        self._in_data = False

    def _extend(self) -> bool:
        if not self._in_data:
            header_chars = self._passed + self._position - self._data_chars
            check_header_bytes(self._limits, header_chars, header_chars)
        return super()._extend()

    def data(self) -> list[bytearray]:
        """The values of a list, however nested, as runs of JSON separated by commas.

        They stay text until the datatype is known, which may come later in the request.
        """
        self._in_data = True
        self._data_chars -= self._passed + self._position
        runs: list[bytearray] = []
        for text in self._texts(0):
            if runs and len(runs[-1]) < _RUN_CHARS:  # an object for each would outweigh short rows
                runs[-1] += b","
            else:
                runs.append(bytearray())
            runs[-1] += text.encode("utf-8", "surrogatepass")
        self._data_chars += self._passed + self._position
        self._in_data = False
        return runs

    def _texts(self, depth: int) -> Iterator[str]:
        if depth > MAX_RANK:
            raise FormatError("the data is nested too deeply")
        for _ in self.elements():
            if self.peek() == "[" and (
                rows := _ROWS.match(self._text, self._position, self._position + _RUN_CHARS)
            ):
                self._position = rows.end()
                yield rows[0][:-1].replace("[", "").replace("]", "")
            if self.peek() == "[":
                yield from self._texts(depth + 1)
                continue
            if len(self._text) - self._position < _RUN_CHARS:  # or a number might be cut in two
                self._extend()
            plain = _PLAIN.match(self._text, self._position)
            assert plain is not None
            run = (
                plain[0] if self._text.startswith("]", plain.end()) else plain[0].rpartition(",")[0]
            )
            self._position += len(run)
            yield run or _as_text(self.value())


def from_json(name: str, runs: list[bytearray], dtype: DType, shape: Shape) -> HostArray:
    parts = [np.empty(0, dtype)]
    left = math.prod(shape)
    for text in runs:
        try:
            run = text.decode()
            values = json.loads(f"[{run}]")
            if not values or set(map(type, values)) - _KINDS.get(dtype.kind, {int, float}):
                raise ValueError(f"found {quote(run, 40)}")
            if dtype == BYTES:
                values = [value.encode() for value in values]
            with np.errstate(over="ignore"):
                parts.append(np.array(values, dtype))
        except (ValueError, OverflowError, TypeError, RecursionError) as error:
            message = f"the data of input {quote(name)} is not all {datatype(dtype)}: {error}"
            raise FormatError(message) from None
        if (left := left - len(values)) < 0:
            break
        yield_gil()
    if left:
        found = "more" if left < 0 else f"{math.prod(shape) - left:,}"
        raise FormatError(f"input {quote(name)} has the shape {shape}, but {found} values")
    return np.concatenate(parts).reshape(shape)


def _as_bytes(value: Any) -> bytes:
    if not isinstance(value, (bytes, str)):
        raise TypeError(f"a BYTES tensor holds bytes or str, not {type(value).__name__}")
    return value.encode() if isinstance(value, str) else value


def to_json(array: HostArray) -> bytes:
    flat, runs = array.reshape(-1), []
    for start in range(0, flat.size, _VALUES_PER_SLICE):
        values = flat[start : start + _VALUES_PER_SLICE].tolist()
        if datatype(array.dtype) == "BYTES":
            try:
                values = [_as_bytes(value).decode() for value in values]
            except UnicodeDecodeError:
                raise FormatError("an output is not UTF-8 text; ask for binary_data") from None
        runs.append(json.dumps(values, separators=(",", ":"))[1:-1].encode())
        yield_gil()
    return b"[%b]" % b",".join(runs)


def unpack_bytes(name: str, packed: HostArray, shape: Shape) -> HostArray:
    data, offset = packed.data, 0
    values = np.empty(math.prod(shape), BYTES)
    for index in range(values.size):
        start = offset + 4
        offset = start + int.from_bytes(data[offset:start], "little")
        values[index] = bytes(data[start:offset])
        if offset > len(data):
            break
        yield_gil()
    if offset != len(data):
        raise FormatError(f"the bytes of input {quote(name)} are not {values.size:,} strings")
    return values.reshape(shape)


def pack_bytes(array: HostArray) -> bytearray:
    packed = bytearray()
    for value in map(_as_bytes, array.flat):
        packed += len(value).to_bytes(4, "little")
        packed += value
        yield_gil()
    return packed
