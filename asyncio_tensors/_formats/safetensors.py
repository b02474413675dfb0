"""safetensors: a length, a JSON index, then little-endian values in C order with no gaps.

Our checksums go in its metadata, which other readers ignore. In their version 1,
"asyncio_tensors.checksums" is "1", and "asyncio_tensors.crc32.NAME" is the CRC-32 of that tensor's
bytes, as eight hexadecimal digits.
"""

import io
import json
import math
import operator
import re
import sys
from array import array
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import partial
from itertools import islice, repeat
from json.encoder import encode_basestring

import ml_dtypes
import numpy as np
import numpy.typing as npt

from .._core import (
    NOTHING,
    Blob,
    Checksum,
    DType,
    FormatError,
    Index,
    JsonScanner,
    Layout,
    Limits,
    Packed,
    Shape,
    SourceChangedError,
    StoredTensor,
    TensorSpec,
    check_header_bytes,
    check_metadata_count,
    check_tensor_count,
    checked_layout,
    index_of,
    member_pattern,
    native,
    packed_dtype,
    packed_type,
    prefixed,
    quote,
    yield_gil,
)
from .base import Encoder, Format, Parser, Record, WriteOptions, declared, unstorable, utf8

_PREFIX = "asyncio_tensors."
_VERSION_KEY = _PREFIX + "checksums"
_CRC_KEY = _PREFIX + "crc32."
_CRC = re.compile(r"[0-9a-f]{8}")


def _check_free(metadata: Mapping[str, str]) -> None:
    for key in metadata:
        if key == _VERSION_KEY or key.startswith(_CRC_KEY):
            raise ValueError(f"the metadata key {quote(key)} is kept for checksum=True")


def _as_metadata(crcs: Mapping[str, int]) -> dict[str, str]:
    return {_VERSION_KEY: "1"} | {_CRC_KEY + name: f"{crc:08x}" for name, crc in crcs.items()}


_HEADER_LIMIT = 100_000_000
_SHARED_LAYOUTS = 4096
_RUN_TENSORS = 2048
_METADATA = "__metadata__"
_NUMBER = "(?:0|[1-9][0-9]{0,17}+)"
_USUAL_ENTRY = member_pattern(
    rf' ?"(?!{_METADATA}")([^"\\\x00-\x1f]*+)": ?\{{"dtype": ?("[A-Z0-9_]{{1,16}}+", ?"shape": ?'
    rf"\[(?:{_NUMBER}(?:, ?{_NUMBER}){{0,63}}+)?\]), ?"
    rf'"data_offsets": ?\[({_NUMBER}), ?({_NUMBER})\]\}},'
)
"""As writers spell a tensor: its name, its dtype and shape together, and its two offsets."""
_UNKNOWN = NOTHING._replace(nbytes=-(2**62))
_NBYTES = operator.attrgetter("nbytes")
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
PACKED_BITS = {"F4": 4, "F6_E2M3": 6, "F6_E3M2": 6}


def _packed(code: str, shape: Shape) -> tuple[Layout, Packed]:
    """Its bytes keep the leading axes, if each row is a whole number of them."""
    bits, values = PACKED_BITS[code], math.prod(shape)
    if values * bits % 8:
        raise FormatError(f"{values:,} values of {code} are not a whole number of bytes")
    if shape[-1] * bits % 8:
        shape = (values,)
    return Layout.of(packed_dtype(code), (*shape[:-1], shape[-1] * bits // 8)), Packed(code, values)


def _entry(name: str, entry: object) -> tuple[Layout, int, Packed | str | None]:
    """A tensor's layout, its offset, and its packed type or why it cannot be read."""
    try:
        match entry:
            case {"dtype": str(code), "shape": list(shape), "data_offsets": [begin, end]} if (
                type(begin) is type(end) is int and 0 <= begin <= end < 2**62
            ):
                pass
            case _:
                raise FormatError(f"expected dtype, shape and data_offsets, found {quote(entry)}")
        packed = None
        if code in PACKED_BITS:
            layout, packed = _packed(code, checked_layout(_DTYPES["U8"], shape).shape)
        elif code in _DTYPES:
            layout = checked_layout(_DTYPES[code], shape)
        else:
            opaque = checked_layout(_DTYPES["U8"], [end - begin])
            return opaque, begin, f"has the dtype {quote(code)}, unknown to NumPy"
        if layout.nbytes != end - begin:
            raise FormatError(
                f"{code} of shape {quote(shape)} takes {layout.nbytes:,} bytes, "
                f"but its data_offsets span {end - begin:,}"
            )
    except FormatError as error:
        raise prefixed(f"tensor {quote(name)}", error) from None
    return layout, begin, packed


def _metadata(scanner: JsonScanner, limits: Limits) -> dict[str, str]:
    if scanner.peek() == "n" and scanner.value() is None:
        return {}
    return dict(scanner.strings(None, partial(check_metadata_count, limits)))


class _Entries:
    """A header's tensors, as columns. Most are taken in runs, with no Python step for each."""

    def __init__(self, limits: Limits) -> None:
        self.names: list[str] = []
        self.layouts: list[Layout] = []
        self.errors: dict[str, str] = {}
        self.packed: dict[str, Packed] = {}
        self.begins, self.sizes = array("q"), array("q")
        self._limits = limits
        self._seen: set[str] = set()
        self._known: dict[str, Layout] = {}  # fewer objects make the collector's pauses shorter

    def claim(self, name: str) -> None:
        if name in self._seen:
            raise FormatError(f"the header lists {quote(name)} twice")
        self._seen.add(name)

    def add(self, name: str, entry: object) -> None:
        check_tensor_count(self._limits, len(self.names) + 1)
        layout, begin, remark = _entry(name, entry)
        if isinstance(remark, Packed):
            self.packed[name] = remark
        elif remark is not None:
            self.errors[name] = remark
        self.names.append(name)
        self.layouts.append(layout)
        self.begins.append(begin)
        self.sizes.append(layout.nbytes)

    def add_run(
        self, names: list[str], kinds: list[str], begins: list[str], ends: list[str]
    ) -> None:
        """The groups of `_USUAL_ENTRY`."""
        if len(self._known) > _SHARED_LAYOUTS:
            self._known.clear()
        for kind in set(kinds).difference(self._known):
            with suppress(KeyError, ValueError):
                code, _, shape = json.loads(f"[{kind.replace(':', ',')}]")
                self._known[kind] = checked_layout(_DTYPES[code], shape)
        layouts = list(map(self._known.get, kinds, repeat(_UNKNOWN)))
        starts, sizes = list(map(int, begins)), list(map(_NBYTES, layouts))
        usual = list(map(operator.add, starts, sizes)) == list(map(int, ends))
        if usual and len(fresh := set(names)) == len(names) and fresh.isdisjoint(self._seen):
            check_tensor_count(self._limits, len(self.names) + len(names))
            self._seen |= fresh
            self.names += names
            self.layouts += layouts
            self.begins.extend(starts)
            self.sizes.extend(sizes)
            return
        for name, kind, begin, end in zip(names, kinds, begins, ends, strict=True):
            self.claim(name)
            self.add(name, json.loads(f'{{"dtype":{kind},"data_offsets":[{begin},{end}]}}'))

    def tensors(self, blob: Blob) -> list[StoredTensor]:
        errors, packed = map(self.errors.get, self.names), map(self.packed.get, self.names)
        fields = zip(
            self.names,
            self.layouts,
            repeat(blob),
            self.begins,
            repeat(None),
            errors,
            packed,
            repeat(False),
        )
        tensors: list[StoredTensor] = []
        while len(tensors) < len(self.names):
            tensors += map(tuple.__new__, repeat(StoredTensor), islice(fields, _RUN_TENSORS))
            yield_gil()
        return tensors

    def byte_order(self, base: int) -> npt.NDArray[np.intp] | None:
        """The order of the tensors' bytes, which must have no gaps; None if it is that listed."""
        begins, sizes = np.asarray(self.begins), np.asarray(self.sizes)
        if not len(begins) or (not begins[0] and np.array_equal((begins + sizes)[:-1], begins[1:])):
            return None
        order = np.lexsort((sizes, begins))
        expected = np.concatenate(([0], (begins + sizes)[order[:-1]]))
        for wrong in np.flatnonzero(begins[order] != expected)[:1]:
            name, found = self.names[order[wrong]], int(begins[order[wrong]])
            fault = "leaves a gap" if found > expected[wrong] else "overlaps another"
            raise FormatError(
                f"tensor {quote(name)} {fault}: it starts at offset {base + found:,}, "
                f"expected {base + int(expected[wrong]):,}"
            )
        return order


def _with_checksums(tensors: list[StoredTensor], metadata: dict[str, str]) -> dict[str, str]:
    """Move the checksums to the tensors, and give the rest of the metadata."""
    version = metadata.pop(_VERSION_KEY, None)
    if version is None:
        return metadata
    if version != "1":
        raise FormatError(
            f"its checksums have the version {quote(version)}, expected '1'; "
            "a later release of asyncio_tensors wrote it, or it is damaged"
        )
    for place, stored in enumerate(tensors):
        crc = metadata.pop(_CRC_KEY + stored.name, None)
        if crc is not None:  # another program may have added the tensor
            if not _CRC.fullmatch(crc):
                raise FormatError(f"tensor {quote(stored.name)} has the checksum {quote(crc)}")
            blob = Blob(stored.start, stored.layout.nbytes, None, Checksum(int(crc, 16)))
            tensors[place] = stored._replace(blob=blob, offset=0)
        yield_gil()
    return {key: value for key, value in metadata.items() if not key.startswith(_CRC_KEY)}


def _index(text: memoryview, base: int, limits: Limits) -> Index:
    scanner, entries, metadata = JsonScanner(text), _Entries(limits), {}
    for _ in scanner.elements("{}"):
        while columns := scanner.members(_USUAL_ENTRY):
            entries.add_run(*columns)
        entries.claim(name := scanner.key())
        if name == _METADATA:
            metadata = _metadata(scanner, limits)
            continue
        try:
            entry = scanner.value()
        except FormatError as error:
            raise prefixed(f"tensor {quote(name)}", error) from None
        entries.add(name, entry)
    scanner.end()
    order = entries.byte_order(base)
    blob = Blob(base, sum(entries.sizes))
    stored = tensors = entries.tensors(blob)
    metadata = _with_checksums(tensors, metadata)
    if order is not None:
        stored = list(map(tensors.__getitem__, order.tolist()))
    return index_of(Safetensors.name, tensors, base + blob.size, stored=stored, metadata=metadata)


def safetensors_holds(dtype: DType) -> bool:
    """Whether an array of it comes back with this very dtype."""
    return dtype in _CODES


def holds_packed(format: Format, packed: str) -> bool:
    """Whether a file of this format can say that bytes are of that type."""
    return isinstance(format, Safetensors) and packed in PACKED_BITS


def _code(spec: TensorSpec) -> str:
    code = _CODES.get(native(spec.dtype))
    if code is None:
        raise unstorable("safetensors", spec)
    return code


def _described(spec: TensorSpec) -> tuple[str, Shape]:
    """Its dtype and shape, as the header gives them."""
    if (packed := packed_type(spec.dtype)) is None:
        return _code(spec), spec.shape
    bits = PACKED_BITS[packed]
    *rows, width = spec.shape or (1,)
    if width * 8 % bits:
        raise FormatError(
            f"tensor {quote(spec.name)} has rows of {width:,} bytes, which are not a whole number "
            f"of {packed} values"
        )
    return packed, (*rows, width * 8 // bits)


def _string(text: str) -> bytes:
    return utf8(encode_basestring(text))


class _SafetensorsEncoder(Encoder):
    seals_later = True

    def __init__(
        self, specs: Sequence[TensorSpec] | None, options: WriteOptions, *, any_order: bool
    ) -> None:
        self.order = specs = declared(Safetensors.name, specs)
        _check_free(options.metadata)
        self.needs_two_passes = options.checksum
        self.bare = not options.checksum and sys.byteorder == "little"
        self._metadata = options.metadata
        self._crcs: dict[str, int] = {}
        self._entries: list[bytes] = []
        # Readers that map the file need every tensor aligned, and the format allows no padding.
        if not self._list_entries() and any_order:
            self.order = sorted(specs, key=lambda spec: -spec.dtype.itemsize)
            self._list_entries(specs)
        self._first = self._header()

    def _list_entries(self, listed: Sequence[TensorSpec] = ()) -> bool:
        """For tensors that are written in `order`. True if they are all aligned."""
        kinds: dict[object, tuple[str, int, int]] = {}
        entries, offset, aligned = {}, 0, True
        for spec in self.order or ():
            key = spec.dtype, spec.shape, packed_type(spec.dtype)
            if (kind := kinds.get(key)) is None:
                code, shape = _described(spec)
                text = f':{{"dtype":"{code}","shape":[{",".join(map(str, shape))}],"data_offsets":['
                kind = kinds[key] = text, spec.nbytes, spec.dtype.itemsize
            text, nbytes, itemsize = kind
            if offset % itemsize and nbytes:
                aligned = False
            entry = f"{encode_basestring(spec.name)}{text}{offset},{offset + nbytes}]}}"
            try:
                entries[spec.name] = entry.encode()
            except UnicodeEncodeError:
                _string(spec.name)
            offset += nbytes
            yield_gil()
        if _METADATA in entries:
            raise ValueError(f"safetensors keeps the name {_METADATA!r} for itself")
        self._names = list(entries)
        self._entries = [entries[spec.name] for spec in listed] or list(entries.values())
        return aligned

    def _header(self) -> bytes:
        """Its length does not depend on the checksums, so it can be replaced where it lies."""
        metadata, members = dict(self._metadata), self._entries
        if self.needs_two_passes:
            metadata |= _as_metadata({name: self._crcs.get(name, 0) for name in self._names})
        pairs = []
        for key, value in metadata.items():
            pairs.append(_string(key) + b":" + _string(value))
            yield_gil()
        if pairs:
            members = [b"%b:{%b}" % (_string(_METADATA), b",".join(pairs)), *members]
        text = b"{%b}" % b",".join(members)
        padding = b" " * (-len(text) % 8)
        return b"".join([(len(text) + len(padding)).to_bytes(8, "little"), text, padding])

    def start(self, *, rewritable: bool) -> bytes:
        self._summing = self.needs_two_passes and len(self._crcs) < len(self._names)
        if self._summing and not rewritable:
            raise io.UnsupportedOperation("safetensors stores checksums before the tensors")
        return self._header() if self._crcs else self._first

    def record(self, spec: TensorSpec, position: int, *, fortran: bool) -> Record:
        layout = Layout(_DTYPES[_code(spec)], spec.shape, spec.nbytes)
        return Record(b"", layout, needs_crc=self.needs_two_passes)

    def seal(self, spec: TensorSpec, record: Record, position: int, crc: int, stored: int) -> bytes:
        if not self._summing and crc != self._crcs[spec.name]:
            raise SourceChangedError(
                f"tensor {quote(spec.name)} changed while it was being saved, so it does not match "
                "the checksum that was sent ahead of it"
            )
        self._crcs[spec.name] = crc
        return b""

    def finish(self, position: int) -> tuple[bytes, list[tuple[int, bytes]]]:
        return b"", [(0, self._header())] if self._summing else []


class Safetensors(Format):
    name = "safetensors"
    suffixes = (".safetensors",)
    options = ("metadata", "checksum")
    needs_specs = shardable = True
    # There is no magic number: a length of under a terabyte, then the start of a JSON object.
    signature = re.compile(rb"(?!\0{5}).{5}\0{3}[{ \t\r\n]", re.DOTALL)
    encoder = _SafetensorsEncoder

    def parse(self, start: int, size: int | None, limits: Limits) -> Parser:
        length = int.from_bytes((yield start, 8), "little")
        check_header_bytes(limits, length, _HEADER_LIMIT)
        return _index((yield start + 8, length), start + 8 + length, limits)
