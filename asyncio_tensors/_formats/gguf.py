"""GGUF 2 and 3, the format of llama.cpp: typed keys, a table of tensors, then their bytes."""

import math
import re
import struct
import sys
from collections.abc import Callable, Mapping
from itertools import pairwise
from typing import Any

import numpy as np

from .._core import (
    MAX_NESTING,
    MAX_RANK,
    NOTHING,
    Blob,
    FormatError,
    Index,
    Limits,
    Packed,
    StoredTensor,
    TruncatedError,
    check_header_bytes,
    check_metadata_count,
    check_tensor_count,
    checked_layout,
    index_of,
    packed_dtype,
    prefixed,
    quote,
    yield_gil,
)
from .base import Format, Parser, Reading
from .metadata import LazyMetadata, array_json, as_json, decoded

_HEADER_LIMIT = 100_000_000
_FIRST_WINDOW, _WIDEST_WINDOW = 64 << 10, 4 << 20
_STRING, _ARRAY = 8, 9
_SCALARS = dict(zip((0, 1, 2, 3, 4, 5, 6, 7, 10, 11, 12), "BbHhIif?Qqd", strict=True))
_PLAIN = {0: "f4", 1: "f2", 24: "i1", 25: "i2", 26: "i4", 27: "i8", 28: "f8", 30: "bfloat16"}
_BLOCKS = {
    2: ("Q4_0", 32, 18), 3: ("Q4_1", 32, 20), 6: ("Q5_0", 32, 22), 7: ("Q5_1", 32, 24),
    8: ("Q8_0", 32, 34), 9: ("Q8_1", 32, 36), 10: ("Q2_K", 256, 84), 11: ("Q3_K", 256, 110),
    12: ("Q4_K", 256, 144), 13: ("Q5_K", 256, 176), 14: ("Q6_K", 256, 210),
    15: ("Q8_K", 256, 292), 16: ("IQ2_XXS", 256, 66), 17: ("IQ2_XS", 256, 74),
    18: ("IQ3_XXS", 256, 98), 19: ("IQ1_S", 256, 50), 20: ("IQ4_NL", 32, 18),
    21: ("IQ3_S", 256, 110), 22: ("IQ2_S", 256, 82), 23: ("IQ4_XS", 256, 136),
    29: ("IQ1_M", 256, 56), 34: ("TQ1_0", 256, 54), 35: ("TQ2_0", 256, 66),
    39: ("MXFP4", 32, 17), 40: ("NVFP4", 64, 36), 41: ("Q1_0", 128, 18), 42: ("Q2_0", 64, 18),
}  # fmt: skip
"""Each quantized type's name, and the values and bytes of one block, as ggml has them."""
_WIDE_Q8_1 = 40
"""The bytes of a block of Q8_1 as the gguf package writes it."""
_FIRST_PART = re.compile(r"(.*)-00001-of-(\d{5})(\.gguf)", re.IGNORECASE | re.DOTALL)


class _Header:
    """Reads fields front to back.

    Attributes:
        data: The file's first bytes, which are kept for the sake of its arrays.
        position: That of the next field in them.
    """

    def __init__(self, start: int, size: int, limits: Limits) -> None:
        self.order = "<"
        self.data = bytearray()
        self.position = 0
        self._start, self._size, self._limits = start, size, limits
        self._window = _FIRST_WINDOW

    def _check_reach(self, end: int) -> None:
        if self._start + end > self._size:
            raise TruncatedError(f"the data ends at offset {self._size:,}, inside the gguf header")
        check_header_bytes(self._limits, end, _HEADER_LIMIT, "the header has at least")

    def _need(self, nbytes: int) -> Reading[int]:
        """Have `nbytes` from the position on in `data`, and give the position."""
        self._check_reach(self.position + nbytes)
        while len(self.data) < self.position + nbytes:
            offset = self._start + len(self.data)
            self.data += yield offset, min(self._window, self._size - offset)
            self._window = min(4 * self._window, _WIDEST_WINDOW)
        return self.position

    def numbers(self, codes: str) -> Reading[tuple[Any, ...]]:
        nbytes = struct.calcsize(codes := self.order + codes)
        at = yield from self._need(nbytes)
        self.position += nbytes
        return struct.unpack_from(codes, self.data, at)

    def text(self) -> Reading[str]:
        [nbytes] = yield from self.numbers("Q")
        at = yield from self._need(nbytes)
        self.position += nbytes
        return decoded(self.data[at : at + nbytes])

    def value(self, kind: int) -> Reading[str | Callable[[], str]]:
        """Its text. A vocabulary takes long to decode, so an array is decoded on request."""
        if kind == _ARRAY:
            start = self.position
            yield from self._skip_array()
            return lambda: _array(self.data, start, self.order)[0]
        if kind == _STRING:
            return (yield from self.text())
        [number] = yield from self.numbers(code := _scalar(kind))
        return str(np.float32(number) if code == "f" else number).lower()

    def _skip_strings(self, count: int) -> Reading[None]:
        length = struct.Struct(self.order + "Q").unpack_from
        while count:
            at = yield from self._need(8)
            data, last, step = self.data, len(self.data) - 8, min(count, 4096)
            count -= step
            while step and at <= last:
                at += 8 + length(data, at)[0]
                step -= 1
            self.position, count = at, count + step
            yield_gil()

    def _skip_array(self, depth: int = 0) -> Reading[None]:
        kind, count = yield from self.numbers("IQ")
        least = 8 if kind == _STRING else 12 if kind == _ARRAY else struct.calcsize(_scalar(kind))
        self._check_reach(self.position + count * least)
        if kind == _STRING:
            yield from self._skip_strings(count)
        elif kind != _ARRAY:
            self.position += count * least
        elif depth == MAX_NESTING:
            raise FormatError(f"its arrays are nested more than {MAX_NESTING} deep")
        else:
            for _ in range(count):
                yield from self._skip_array(depth + 1)
                yield_gil()
        yield from self._need(0)


def _scalar(kind: int) -> str:
    if kind not in _SCALARS:
        raise FormatError(f"the type {kind} is not one of GGUF's")
    return _SCALARS[kind]


def _array(data: bytearray, at: int, order: str) -> tuple[str, int]:
    """The JSON of an array that has been checked, and where it ends."""
    kind, count = struct.unpack_from(order + "IQ", data, at)
    at += 12
    if kind in _SCALARS:
        values = np.frombuffer(data, order + _SCALARS[kind], count, at)
        return array_json(values), at + values.nbytes
    items, length = [], struct.Struct(order + "Q").unpack_from
    for _ in range(count):
        if kind == _ARRAY:
            text, at = _array(data, at, order)
        else:
            start, at = at + 8, at + 8 + length(data, at)[0]
            text = as_json(decoded(data[start:at]))
        items.append(text)
        yield_gil()
    return f"[{', '.join(items)}]", at


def _keys(header: _Header, count: int) -> Reading[tuple[Mapping[str, str], list[str]]]:
    """The metadata, and what was skipped: of two values with one key, the later counts."""
    entries: dict[str, str | Callable[[], str]] = {}
    places: dict[str, slice] = {}
    skipped = []
    for _ in range(count):
        key = yield from header.text()
        start = header.position
        try:
            [kind] = yield from header.numbers("I")
            entries[key] = yield from header.value(kind)
        except FormatError as error:
            raise prefixed(f"key {quote(key)}", error) from None
        place = slice(start, header.position)
        if key in places and header.data[places[key]] != header.data[place]:
            skipped.append(f"an earlier value of the key {quote(key)}")
        places[key] = place
        yield_gil()
    return LazyMetadata(entries), skipped


def _described(name: str, kind: int, shape: tuple[int, ...], swapped: bool) -> StoredTensor:
    """With no place yet."""
    nowhere = Blob(0, 0)
    if kind in _PLAIN:
        layout = checked_layout(np.dtype(_PLAIN[kind]), shape)
        return StoredTensor(name, layout, nowhere, swapped=swapped and layout.dtype.itemsize > 1)
    if kind not in _BLOCKS:
        return StoredTensor(name, NOTHING, nowhere, error=f"has the unknown GGML type {kind}")
    type_name, values, nbytes = _BLOCKS[kind]
    if not shape or shape[-1] % values:
        why = f"is {type_name} {shape}, whose rows are not whole blocks of {values}"
        return StoredTensor(name, NOTHING, nowhere, error=why)
    layout = checked_layout(packed_dtype(type_name), (*shape[:-1], shape[-1] // values * nbytes))
    return StoredTensor(name, layout, nowhere, packed=Packed(type_name, math.prod(shape)))


def _table(header: _Header, count: int) -> Reading[dict[str, StoredTensor]]:
    tensors: dict[str, StoredTensor] = {}
    swapped = (header.order == "<") != (sys.byteorder == "little")
    for _ in range(count):
        name = yield from header.text()
        if name in tensors:
            raise FormatError(f"the header lists {quote(name)} twice")
        try:
            [rank] = yield from header.numbers("I")
            if rank > MAX_RANK:
                raise FormatError(f"it has {rank:,} axes; an array has at most {MAX_RANK}")
            *sizes, kind, offset = yield from header.numbers(f"{rank}QIQ")
            tensor = _described(name, kind, tuple(sizes[::-1]), swapped)
        except FormatError as error:
            raise prefixed(f"tensor {quote(name)}", error) from None
        tensors[name] = tensor._replace(offset=offset if tensor.layout.nbytes else 0)
        yield_gil()
    return tensors


def _fit_q8_1(table: dict[str, StoredTensor], size: int, align: int) -> None:
    """Widen the blocks of each Q8_1 tensor whose room, in `size` bytes, shows that they are."""
    order = sorted((each for each in table.values() if each.layout.nbytes), key=lambda t: t.offset)
    for tensor, end in zip(order, [*(each.offset for each in order[1:]), size], strict=False):
        if tensor.packed and tensor.packed.name == "Q8_1":
            (*rows, width), room = tensor.layout.shape, end - tensor.offset
            wide = checked_layout(tensor.layout.dtype, (*rows, width // _BLOCKS[9][2] * _WIDE_Q8_1))
            if 0 <= room - wide.nbytes < align <= room - tensor.layout.nbytes:
                table[tensor.name] = tensor._replace(layout=wide)


class Gguf(Format):
    name = "gguf"
    needs_seeking = True
    signature = re.compile(b"GGUF")

    def parse(self, start: int, size: int | None, limits: Limits) -> Parser:
        assert size is not None
        header = _Header(start, size, limits)
        _, version = yield from header.numbers("4sI")
        if not version & 0xFFFF:
            header.order, version = ">", int.from_bytes(version.to_bytes(4, "little"), "big")
        if version not in (2, 3):
            raise FormatError(f"expected GGUF version 2 or 3, found {version}")
        count, keys = yield from header.numbers("QQ")
        check_tensor_count(limits, count)
        check_metadata_count(limits, keys)
        metadata, skipped = yield from _keys(header, keys)
        table = yield from _table(header, count)
        text = metadata.get("general.alignment", "32")
        if not re.fullmatch("[1-9][0-9]{0,8}", text):
            raise FormatError(f"general.alignment is {quote(text)}, not a size")
        align = int(text)
        del header.data[header.position :]
        base = start + header.position + -header.position % align
        _fit_q8_1(table, size - base, align)
        used = max((each.offset + each.layout.nbytes for each in table.values()), default=0)
        blob = Blob(base if used else start + header.position, used)
        tensors = [each._replace(blob=blob) for each in table.values()]
        stored = sorted(tensors, key=lambda each: each.offset)
        for one, other in pairwise(each for each in stored if each.layout.nbytes):
            if one.end > other.start:
                raise FormatError(f"tensor {quote(other.name)} overlaps {quote(one.name)}")
        end = blob.offset + used
        if 0 < size - end < align or any(each.error for each in tensors):  # padding, or their bytes
            end = max(end, size)
        return index_of(self.name, tensors, end, stored=stored, metadata=metadata, skipped=skipped)

    def other_parts(self, name: str, index: Index) -> list[str]:
        count = index.metadata.get("split.count", "1")
        if count in ("0", "1") or index.metadata.get("split.no") != "0":
            return []
        match = _FIRST_PART.fullmatch(name)
        if match is None or str(int(match[2])) != count:
            raise FormatError(
                f"this is the first of {quote(count)} parts, and the others cannot be found, "
                "since its name is not of the form NAME-00001-of-0000N.gguf"
            )
        return [f"{match[1]}-{n:05}-of-{match[2]}{match[3]}" for n in range(2, int(count) + 1)]
