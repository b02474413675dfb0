"""safetensors: a length, a JSON index, then little-endian values in C order with no gaps."""

import io
import json
from array import array
from collections.abc import Sequence
from functools import partial

import ml_dtypes
import numpy as np

from .._core.dtypes import DType, native
from .._core.errors import FormatError
from .._core.limits import Limits, check_header_bytes, check_metadata_count, check_tensor_count
from .._core.spec import TensorSpec
from .._core.text import quote
from .._runtime.pacing import Pacer
from . import checksums
from .base import (
    SNIFF_BYTES,
    Encoder,
    Extent,
    Format,
    Header,
    Layout,
    Options,
    Parser,
    Record,
    checked_layout,
    unstorable,
    utf8,
)
from .jsonscan import JsonScanner

_HEADER_LIMIT = 100_000_000
_SHARED_LAYOUTS = 4096
_METADATA = "__metadata__"
_DTYPES: dict[str, DType] = {
    "BOOL": np.dtype("?"),
    **{
        f"{kind.upper()}{8 * size}": np.dtype(f"<{kind}{size}")
        for kind, sizes in {"u": (1, 2, 4, 8), "i": (1, 2, 4, 8), "f": (2, 4, 8), "c": (8,)}.items()
        for size in sizes
    },
    "BF16": np.dtype(ml_dtypes.bfloat16),
    "F8_E4M3": np.dtype(ml_dtypes.float8_e4m3fn),
    "F8_E4M3FNUZ": np.dtype(ml_dtypes.float8_e4m3fnuz),
    "F8_E5M2": np.dtype(ml_dtypes.float8_e5m2),
    "F8_E5M2FNUZ": np.dtype(ml_dtypes.float8_e5m2fnuz),
    "F8_E8M0": np.dtype(ml_dtypes.float8_e8m0fnu),
}
_CODES = {native(dtype): code for code, dtype in _DTYPES.items()}


def _extent(name: str, entry: object, base: int) -> Extent:
    match entry:
        case {"dtype": str(code), "shape": list(shape), "data_offsets": [begin, end]} if (
            type(begin) is type(end) is int and 0 <= begin <= end < 2**62
        ):
            pass
        case _:
            raise FormatError(f"expected dtype, shape and data_offsets, found {quote(entry)}")
    if code not in _DTYPES:
        opaque = checked_layout(_DTYPES["U8"], [end - begin])
        return Extent(name, opaque, base + begin, f"has the dtype {quote(code)}, unknown to NumPy")
    layout = checked_layout(_DTYPES[code], shape)
    if layout.nbytes != end - begin:
        raise FormatError(
            f"{code} of shape {quote(shape)} takes {layout.nbytes:,} bytes, "
            f"but its data_offsets span {end - begin:,}"
        )
    return Extent(name, layout, base + begin)


def _metadata(scanner: JsonScanner, limits: Limits) -> dict[str, str]:
    if scanner.peek() == "n" and scanner.value() is None:
        return {}
    return dict(scanner.strings("the metadata", partial(check_metadata_count, limits)))


def _index(text: memoryview, base: int, limits: Limits) -> Header:
    scanner = JsonScanner(text)
    header = Header([], [], base)
    names, layouts = set(), dict[Layout, Layout]()
    offsets, sizes = array("q"), array("q")
    for name in scanner.keys():  # noqa: SIM118
        if name in names:
            raise FormatError(f"the header lists {quote(name)} twice")
        names.add(name)
        if name == _METADATA:
            header.metadata = _metadata(scanner, limits)
            continue
        check_tensor_count(limits, len(header.extents) + 1)
        try:
            extent = _extent(name, scanner.value(), base)
        except FormatError as error:
            raise FormatError(f"tensor {quote(name)}: {error}") from None
        if len(layouts) < _SHARED_LAYOUTS:  # fewer objects make the collector's pauses shorter
            extent.layout = layouts.setdefault(extent.layout, extent.layout)
        header.extents.append(extent)
        offsets.append(extent.offset)
        sizes.append(extent.layout.nbytes)
    scanner.end()
    pacer = Pacer()
    for index in np.lexsort((sizes, offsets)):
        extent = header.extents[index]
        if extent.offset != header.end:
            fault = "leaves a gap" if extent.offset > header.end else "overlaps another"
            raise FormatError(
                f"tensor {quote(extent.name)} {fault}: it starts at offset {extent.offset:,}, "
                f"expected {header.end:,}"
            )
        header.stored.append(extent)
        header.end += extent.layout.nbytes
        pacer.breathe()
    return header


def _code(spec: TensorSpec) -> str:
    code = _CODES.get(native(spec.dtype))
    if code is None:
        raise unstorable("safetensors", spec)
    return code


def _string(text: str) -> bytes:
    return utf8(json.dumps(text, ensure_ascii=False))


def _aligned_order(specs: Sequence[TensorSpec]) -> Sequence[TensorSpec]:
    """Readers that map the file need every tensor aligned, and the format allows no padding."""
    offset = 0
    pacer = Pacer()
    for spec in specs:
        if spec.nbytes and offset % spec.dtype.itemsize:
            return sorted(specs, key=lambda spec: -spec.dtype.itemsize)
        offset += spec.nbytes
        pacer.breathe()
    return specs


class _SafetensorsEncoder(Encoder):
    def __init__(
        self, specs: Sequence[TensorSpec], order: Sequence[TensorSpec], options: Options
    ) -> None:
        checksums.check_free(options.metadata)
        self.order = order
        self.rehearses = options.checksum
        self._metadata = options.metadata
        self._crcs: dict[str, int] = {}
        pacer = Pacer()
        begins, offset = {}, 0
        for spec in order:
            begins[spec.name] = offset
            offset += spec.nbytes
            pacer.breathe()
        if _METADATA in begins:
            raise ValueError(f"safetensors keeps the name {_METADATA!r} for itself")
        self._entries = []
        for spec in specs:
            begin, shape = begins[spec.name], ",".join(map(str, spec.shape))
            entry = f':{{"dtype":"{_code(spec)}","shape":[{shape}],'
            entry += f'"data_offsets":[{begin},{begin + spec.nbytes}]}}'
            self._entries.append(_string(spec.name) + entry.encode())
            pacer.breathe()
        self._names = list(begins)
        self._first = self._header()

    def _header(self) -> bytes:
        """Its length does not depend on the checksums, so it can be replaced where it lies."""
        metadata, members, pacer = dict(self._metadata), self._entries, Pacer()
        if self.rehearses:
            metadata |= checksums.as_metadata(
                {name: self._crcs.get(name, 0) for name in self._names}
            )
        pairs = []
        for key, value in metadata.items():
            pairs.append(_string(key) + b":" + _string(value))
            pacer.breathe()
        if pairs:
            members = [b"%b:{%b}" % (_string(_METADATA), b",".join(pairs)), *members]
        text = b"{%b}" % b",".join(members)
        padding = b" " * (-len(text) % 8)
        return b"".join([(len(text) + len(padding)).to_bytes(8, "little"), text, padding])

    def start(self, *, rewritable: bool) -> bytes:
        self._summing = self.rehearses and len(self._crcs) < len(self._names)
        if self._summing and not rewritable:
            raise io.UnsupportedOperation("safetensors stores checksums before the tensors")
        return self._header() if self._crcs else self._first

    def record(self, spec: TensorSpec, position: int, *, fortran: bool) -> Record:
        layout = Layout(_DTYPES[_code(spec)], spec.shape, spec.nbytes)
        return Record(b"", layout, sealed=self._summing)

    def seal(self, spec: TensorSpec, record: Record, position: int, crc: int, stored: int) -> bytes:
        self._crcs[spec.name] = crc
        return b""

    def finish(self, position: int) -> tuple[bytes, list[tuple[int, bytes]]]:
        return b"", [(0, self._header())] if self._summing else []


class Safetensors(Format):
    name = "safetensors"
    suffixes = (".safetensors",)
    options = ("metadata", "checksum")

    def recognises(self, head: bytes) -> bool:
        # There is no magic number: a length of under a terabyte, then the start of a JSON object.
        if len(head) < SNIFF_BYTES - 1:
            return False
        return head[5:8] == bytes(3) and any(head[:5]) and head[8] in b"{ \t\r\n"

    def parse(self, start: int, size: int | None, limits: Limits) -> Parser:
        length = int.from_bytes((yield start, 8), "little")
        check_header_bytes(limits, length, _HEADER_LIMIT)
        header = _index((yield start + 8, length), start + 8 + length, limits)
        checksums.attach(header)
        return header

    def encoder(
        self, specs: Sequence[TensorSpec] | None, options: Options, *, any_order: bool
    ) -> Encoder:
        specs = self.declared(specs)
        return _SafetensorsEncoder(specs, _aligned_order(specs) if any_order else specs, options)
