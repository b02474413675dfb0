"""NumPy's npy, versions 1.0 to 3.0, with any number of records back to back.

A header is a Python literal, which is parsed here: `ast.literal_eval` compiles its input under the
GIL (a second for the largest header), has no bound on nesting, and refuses Python 2's `2L`.
"""

import ast
import re
from functools import lru_cache

import numpy as np
from numpy.lib.format import descr_to_dtype, dtype_to_descr

from .._core import (
    MAX_NESTING,
    MAX_RANK,
    DType,
    FormatError,
    Layout,
    Limits,
    Shape,
    StoredTensor,
    TensorSpec,
    advising,
    check_header_bytes,
    checked_layout,
    index_of,
    is_extension,
    quote,
    yield_gil,
)
from .base import Encoder, Format, Parser, Record

_TOKEN = re.compile(
    r"""\s*+(?:
        (?P<field>\('(?P<name>[^'\\\n]*+)',\ ?'(?P<dtype>[^'\\\n]*+)'\))
      | (?P<mark>[][(){}:,])
      | (?P<string>[uUbB]?(?:'(?:[^'\\\n]++|\\.)*+'|"(?:[^"\\\n]++|\\.)*+"))
      | (?P<number>[-+]?[0-9]{1,30})[lL]?
      | (?P<word>True|False|None)
      | (?P<end>\0*+\s*+\Z)
    )""",
    re.VERBOSE,
)
_WORDS = {"True": True, "False": False, "None": None}
_MAX_DEPTH = 2 * MAX_NESTING + 2  # a list and a tuple for each level of a dtype


class _Reader:
    def __init__(self, text: str) -> None:
        self._text = text
        self._position = 0
        self.advance()

    def advance(self) -> None:
        self._start = self._position
        match = _TOKEN.match(self._text, self._position)
        if match is None or match.lastgroup is None:
            raise self.unexpected()
        self.kind, self._token = match.lastgroup, match[match.lastgroup]
        self._match, self._position = match, match.end()

    def unexpected(self) -> FormatError:
        found = quote(self._text[self._start : self._start + 24])
        return FormatError(f"the header is not a literal: {found} at character {self._start}")

    def _take(self, mark: str) -> bool:
        if self._token != mark:
            return False
        self.advance()
        return True

    def value(self, depth: int = 0) -> object:
        field = self.kind == "field"  # nearly all of a large header, so it is one token
        if depth + field > _MAX_DEPTH:
            raise FormatError(f"the header's dtype is nested more than {MAX_NESTING} deep")
        yield_gil()
        if field:
            pair = self._match.group("name", "dtype")
            self.advance()
            return pair
        if self._take("["):
            return self._items("]", depth)[0]
        if self._take("("):
            items, comma = self._items(")", depth)
            return items[0] if len(items) == 1 and not comma else tuple(items)
        if self._take("{"):
            items = self._items("}", depth)[0]
            return dict(zip(items[::2], items[1::2], strict=True))
        value = self._scalar()
        self.advance()
        return value

    def _scalar(self) -> object:
        token = self._token
        if self.kind == "number":
            return int(token)
        if self.kind == "word":
            return _WORDS[token]
        if self.kind != "string":
            raise self.unexpected()
        if token[0] in "'\"" and "\\" not in token:
            return token[1:-1]
        try:
            return ast.literal_eval(token)  # one string, for its escapes
        except (SyntaxError, ValueError):
            raise self.unexpected() from None

    def _items(self, closer: str, depth: int) -> tuple[list[object], bool]:
        items: list[object] = []
        comma = True
        while not self._take(closer):
            if not comma:
                raise self.unexpected()
            items.append(self.value(depth + 1))
            if closer == "}":
                if not isinstance(items[-1], str) or not self._take(":"):
                    raise self.unexpected()
                items.append(self.value(depth + 1))
            elif len(items) > MAX_RANK and type(items[-1]) is int:
                raise FormatError(f"a shape has too many axes; an array has at most {MAX_RANK}")
            comma = self._take(",")
        return items, comma


def parse_literal(text: str) -> object:
    reader = _Reader(text)
    value = reader.value()
    if reader.kind != "end":
        raise reader.unexpected()
    return value


MAGIC = b"\x93NUMPY"
_HEADER_LIMIT = 1 << 20
_ORDINARY_BYTES = 1024
_ALIGN = 64
_GROWTH_DIGITS = 21  # NumPy leaves room for the outermost axis to grow in place
_VERSIONS = {1: (2, "latin1"), 2: (4, "latin1"), 3: (4, "utf8")}
"""The size of the length field, and the encoding of the text."""

_PLAIN = re.compile(
    rb"\x93NUMPY\x01\0..\{'descr': '([<>|][biufcSUV]\d{1,9})', 'fortran_order': (True|False), "
    rb"'shape': \((|\d{1,18},|\d{1,18}(?:, \d{1,18})+)\), \} *\n",
    re.DOTALL,
)
"""As `np.save` spells a simple dtype, which is quicker to match than to parse."""

_SHORT_BYTES = 512


@lru_cache(maxsize=4096)
def _short_layout(header: bytes) -> Layout | None:
    """A short header's layout.

    None if the parser must say what is wrong, or if arrays could not share the dtype.

    The names of a structured one can be changed in place.
    """
    try:
        if match := _PLAIN.fullmatch(header):
            shape = [int(size) for size in match[3].split(b",") if size]
            return checked_layout(np.dtype(match[1].decode()), shape, fortran=match[2] == b"True")
        width, encoding = _VERSIONS[header[6]]
        text = header[8 + width :]
        if header != MAGIC + bytes([header[6], 0]) + len(text).to_bytes(width, "little") + text:
            return None
        layout = _layout(text.decode(encoding))
    except (TypeError, ValueError, KeyError):
        return None
    return layout if layout.dtype.names is None else None


def npy_layout(header: bytes, limits: Limits) -> Layout | None:
    """The layout, if these bytes are exactly one header, and a short and ordinary one."""
    length, allowed = header[8] | header[9] << 8, limits.max_header_bytes
    size = length + (10 if header[6] == 1 else 12)
    if length > _SHORT_BYTES or size != len(header) or (allowed is not None and length > allowed):
        return None
    return _short_layout(header)


def _layout(text: str) -> Layout:
    fields = parse_literal(text)
    if not isinstance(fields, dict) or fields.keys() != {"descr", "fortran_order", "shape"}:
        raise FormatError(f"expected descr, fortran_order and shape, found {quote(text.strip())}")
    fortran, shape = fields["fortran_order"], fields["shape"]
    if not isinstance(fortran, bool):
        raise FormatError(f"fortran_order is {quote(fortran)}, not True or False")
    try:
        dtype = descr_to_dtype(fields["descr"])
    except Exception as error:  # NumPy raises many kinds for an arbitrary value
        descr = quote(fields["descr"])
        raise FormatError(f"the dtype {descr} is not valid: {quote(str(error))}") from None
    if dtype.hasobject:
        raise FormatError("the array holds pickled Python objects, which are never loaded")
    if dtype.subdtype is not None:
        raise FormatError(f"the dtype {quote(fields['descr'])} is itself an array")
    return checked_layout(dtype, shape, fortran=fortran)


class LongHeaders:
    """Holds the npy headers of one archive or request to one limit, but for the start of each.

    A structured dtype takes some twenty times the memory of its text, for as long as its array.
    """

    def __init__(self, limits: Limits) -> None:
        self._limits = limits
        self._nbytes = 0

    def add(self, nbytes: int) -> None:
        if nbytes > _ORDINARY_BYTES:
            self._nbytes += nbytes - _ORDINARY_BYTES
            check_header_bytes(
                self._limits, self._nbytes, self._nbytes, "the headers together have"
            )


def npy_header(dtype: DType, shape: Shape, *, fortran: bool) -> bytes:
    """The header that `np.save` writes."""
    descr = _simple_descr(dtype) if dtype.names is None else repr(dtype_to_descr(dtype))
    text = f"{{'descr': {descr}, 'fortran_order': {fortran}, 'shape': {shape}, }}"
    if shape:
        text += " " * (_GROWTH_DIGITS - len(str(shape[-1 if fortran else 0])))
    for version, (width, encoding) in _VERSIONS.items():
        try:
            body = text.encode(encoding)
        except UnicodeEncodeError:
            continue
        body += b" " * (_ALIGN - (len(MAGIC) + 2 + width + len(body) + 1) % _ALIGN) + b"\n"
        if len(body) < 256**width:
            return MAGIC + bytes([version, 0]) + len(body).to_bytes(width, "little") + body
    raise ValueError(f"npy cannot describe the dtype {quote(dtype)}")


@lru_cache(maxsize=64)
def _simple_descr(dtype: DType) -> str:
    return repr(dtype_to_descr(dtype))


def check_dtype(spec: TensorSpec) -> None:
    if spec.dtype.hasobject:
        raise FormatError(f"tensor {quote(spec.name)} holds Python objects, which are never saved")
    if is_extension(spec.dtype):
        error = FormatError(
            f"npy cannot store the dtype {spec.dtype} of tensor {quote(spec.name)}, which NumPy "
            "would read back as raw bytes; "
        )
        raise advising(error, "format", 'use format="safetensors"')
    try:
        _ = spec.dtype.names is None or spec.dtype.descr
    except ValueError:
        raise FormatError(
            f"npy cannot store the dtype of tensor {quote(spec.name)}, whose fields overlap or are "
            "out of order"
        ) from None


class _NpyEncoder(Encoder):
    def check(self, spec: TensorSpec) -> None:
        check_dtype(spec)

    def record(self, spec: TensorSpec, position: int, *, fortran: bool) -> Record:
        check_dtype(spec)
        layout = Layout(spec.dtype, spec.shape, spec.nbytes, fortran)
        return Record(npy_header(spec.dtype, spec.shape, fortran=fortran), layout)


class Npy(Format):
    name = "npy"
    suffixes = (".npy",)
    signature = re.compile(rb"\x93NUMPY|(\x93(N|NU|NUM|NUMP)?)?\Z")  # or cut short within that
    encoder = _NpyEncoder
    repeats = True
    stores_names = False

    def parse_cached(self, data: memoryview, limits: Limits) -> tuple[int, Layout] | None:
        if len(data) < 10:
            return None
        size = (data[8] | data[9] << 8) + (10 if data[6] == 1 else 12)
        layout = npy_layout(data[: min(size, _ORDINARY_BYTES)].tobytes(), limits)
        return None if layout is None else (size, layout)

    def parse(self, start: int, size: int | None, limits: Limits) -> Parser:
        head = bytes((yield start, 8))
        if not head.startswith(MAGIC):
            raise FormatError(f"expected an npy record, found {quote(head)}")
        if head[6] not in _VERSIONS or head[7]:
            raise FormatError(f"npy version {head[6]}.{head[7]} is not one of 1.0, 2.0 and 3.0")
        width, encoding = _VERSIONS[head[6]]
        length = int.from_bytes((yield start + 8, width), "little")
        check_header_bytes(limits, length, _HEADER_LIMIT)
        try:
            text = bytes((yield start + 8 + width, length))
            whole = head + length.to_bytes(width, "little") + text
            known = _short_layout(whole) if length <= _SHORT_BYTES else None
            layout = known or _layout(text.decode(encoding))
        except UnicodeDecodeError as error:
            raise FormatError(f"the header is not UTF-8: {error}") from None
        stored = StoredTensor.at("", layout, start + 8 + width + length)
        return index_of(self.name, [stored], stored.end)
