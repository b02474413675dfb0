"""The parts of an HDF5 file that are parsed here, since the library trusts them too far.

It may spin for ever on a damaged global heap, which holds the values of varying length, and it
takes as much memory as a value's reference to that heap says. Nor does it show those references.
"""

import io
import struct
from collections.abc import Iterator
from functools import cached_property
from typing import Any

import numpy as np

from .._core import DType, FormatError, HostArray, view_of, yield_gil
from .base import LibraryFile

SIGNATURE = b"\x89HDF\r\n\x1a\n"
_WINDOW = 32 << 10
_CACHED_HEAPS = 32
_HEAP_START = 4096  # the library reads this much of a global heap, and then the rest
_FILL, _LAYOUT, _ATTRIBUTE, _CONTINUATION = 5, 8, 12, 16
_SHARED, _VIRTUAL = 2, 3
_CHUNK_CHILDREN = 64
_WORD = 0xFFFFFFFF


def _number(data: bytes | bytearray, at: int, nbytes: int) -> int:
    return int.from_bytes(data[at : at + nbytes], "little")


def _padded(nbytes: int) -> int:
    return nbytes + -nbytes % 8


def _damaged(what: str, address: int) -> FormatError:
    return FormatError(f"the {what} at address {address:,} is damaged")


def _checksum(data: bytes | bytearray) -> int:
    """HDF5's own, which is Jenkins's lookup3."""

    def turned(word: int, bits: int) -> int:
        return (word << bits | word >> 32 - bits) & _WORD

    a = b = c = 0xDEADBEEF + len(data) & _WORD
    for at in range(0, len(data), 12):
        x, y, z = struct.unpack("<3I", data[at : at + 12].ljust(12, b"\0"))
        a, b, c = a + x & _WORD, b + y & _WORD, c + z & _WORD
        if at + 12 < len(data):
            for bits in 4, 6, 8, 16, 19, 4:
                a, b, c = b, c + b & _WORD, (a - c & _WORD) ^ turned(c, bits)
            yield_gil()
    for bits in 14, 11, 25, 16, 4, 14, 24:
        a, b, c = b, (c ^ b) - turned(b, bits) & _WORD, a
    return b


class Structures:
    """Reads them from a file of `size` bytes. An address counts from the file's superblock."""

    def __init__(self, file: LibraryFile, size: int) -> None:
        self.size = size
        self.base = 0
        self._file = file
        self._address_bytes = self._length_bytes = 8
        self._usual_trees = False
        self._levels: dict[int, int] = {}
        self._heaps: dict[int, HostArray] = {}

    def find_superblock(self) -> None:
        self.base = 0
        while self.base + 16 <= self.size:
            if (head := self.read(0, 16)).startswith(SIGNATURE):
                self._address_bytes, self._length_bytes = head[13:15] if head[8] < 2 else head[9:11]
                self._usual_trees = head[8] == 0  # later versions may set their width
                return
            self.base = max(512, 2 * self.base)

    def read(self, address: int, nbytes: int) -> bytearray:
        if self.base + address + nbytes > self.size:
            raise FormatError(f"{nbytes:,} bytes at address {address:,} lie past the file's end")
        self._file.read(self.base + address, view_of(data := bytearray(nbytes)))
        return data

    @cached_property
    def reference(self) -> DType:
        """How a dataset or an attribute stores a value of varying length."""
        if self._address_bytes not in (2, 4, 8):
            raise FormatError(f"its addresses have {self._address_bytes} bytes")
        return np.dtype([("count", "<u4"), ("heap", f"<u{self._address_bytes}"), ("item", "<u4")])

    def heap(self, address: int) -> HostArray:
        """The address and the size of each item of a global heap, by its number."""
        if address not in self._heaps:
            if len(self._heaps) == _CACHED_HEAPS:
                del self._heaps[next(iter(self._heaps))]
            self._heaps[address] = self._heap(address)
        return self._heaps[address]

    def _heap(self, address: int) -> HostArray:
        width = self._length_bytes
        head = _padded(8 + width)
        start, data = address, self.read(address, head)
        at, end = address + head, address + _number(data, 8, width)
        if not data.startswith(b"GCOL\1") or not at <= end <= self.size - self.base:
            raise _damaged("global heap", address)
        item = struct.Struct("<H6x" + {2: "H", 4: "I"}.get(width, "Q")).unpack_from
        items, reach = {0: (0, 0)}, at
        while at + head <= end:
            if at + head > reach:
                start, reach = at, min(at + _WINDOW, end)
                data = self.read(start, reach - start)
                yield_gil()
            number, nbytes = item(data, at - start)
            step = head + nbytes + -nbytes % 8 if number else nbytes  # item 0 is the free space
            if step < head or at + step > end or (number and number in items):
                raise _damaged("global heap", address)
            if number:
                items[number] = at + head, nbytes
            at += step
        table = np.zeros((max(items) + 2, 2), np.int64)
        table[list(items)] = list(items.values())
        return table

    def places(self, heap: int, references: HostArray, itemsize: int) -> HostArray:
        """The addresses of values that are not empty, and lie in one heap."""
        found = self.heap(heap).take(references["item"], 0, mode="clip")
        if (found[:, 1] != references["count"].astype(np.int64) * itemsize).any():
            raise FormatError(f"the global heap at address {heap:,} lacks a value, or its size")
        return found[:, 0]

    def _messages(self, address: int) -> Iterator[tuple[int, bytearray]]:
        """Those of an object's header, but for any that it shares with others."""
        start = self.read(address, 6)
        if old := not start.startswith(b"OHDR"):
            head, blocks = 8, [(address + 16, _number(self.read(address + 8, 4), 0, 4))]
        else:
            flags = start[5]
            at, width = address + 6 + 16 * (flags >> 5 & 1) + 4 * (flags >> 4 & 1), 1 << (flags & 3)
            head = 6 if flags & 4 else 4
            blocks = [(at + width, _number(self.read(at, width), 0, width))]
        total = 0
        for block in blocks:
            if (total := total + head + block[1]) > self.size:
                raise _damaged("header", address)
            data, at = self.read(*block), 0
            while at + head <= len(data):
                kind, nbytes = _number(data, at, 1 + old), _number(data, at + 1 + old, 2)
                flags, body = data[at + 3 + old], data[at + head : at + head + nbytes]
                at += head + nbytes
                if kind == _CONTINUATION:
                    where = _number(body, 0, self._address_bytes)
                    length = _number(body, self._address_bytes, self._length_bytes)
                    blocks.append((where, length) if old else (where + 4, max(0, length - 8)))
                elif not flags & _SHARED:
                    yield kind, body
                yield_gil()

    def check_object(self, address: int) -> None:
        """The library decodes a virtual dataset's sources before it looks at their checksum."""
        for kind, body in self._messages(address):
            if kind == _LAYOUT and _number(body, 0, 1) >= 3 and _number(body, 1, 1) == _VIRTUAL:
                heap, item = _number(body, 2, self._address_bytes), 2 + self._address_bytes
                if heap + 1 < 1 << 8 * self._address_bytes:
                    table = self.heap(heap)
                    data = self.read(*table.take(_number(body, item, 4), 0, mode="clip").tolist())
                    if len(data) <= 4 or _checksum(data[:-4]) != _number(data, len(data) - 4, 4):
                        raise _damaged("list of sources in the heap", heap)

    def check_names(self, address: int) -> None:
        """The library follows the free blocks of a group's local heap, even round in a circle."""
        width = self._length_bytes
        head = self.read(address + 8, 2 * width + self._address_bytes)
        size, free = _number(head, 0, width), _number(head, width, width)
        start, seen = _number(head, 2 * width, self._address_bytes), set()
        while free != 1 and free < size and free not in seen:
            seen.add(free)
            free = _number(self.read(start + free, width), 0, width)
            yield_gil()
        if free in seen or size > self.size:
            raise _damaged("local heap", address)

    def check_tree(self, address: int, node: bytes) -> None:
        """The library descends a B-tree until its stack ends, if a node leads back up."""
        width, level = self._address_bytes, _number(node, 5, 1)
        first = 8 + 2 * width
        key = (len(node) - first - _CHUNK_CHILDREN * width) // (_CHUNK_CHILDREN + 1)
        key = key if node[4] else self._length_bytes
        count = _number(node, 6, 2) if level and (self._usual_trees or not node[4]) else 0
        places = range(first + key, len(node), max(1, key + width))[:count]
        levels = [(address, level), *((_number(node, at, width), level - 1) for at in places)]
        if any(self._levels.setdefault(where, own) != own for where, own in levels):
            raise _damaged("B-tree", address)

    def attributes(self, address: int) -> dict[bytes, bytearray]:
        """The bytes of those in an object's own header. Any others are kept with a checksum."""
        found: dict[bytes, bytearray] = {}
        for kind, body in self._messages(address):
            if kind == _ATTRIBUTE and body:
                sizes, at = [_number(body, place, 2) for place in (2, 4, 6)], 8 + (body[0] == 3)
                end = at + sum(map(_padded, sizes) if body[0] == 1 else sizes)
                found.setdefault(bytes(body[at : at + sizes[0] - 1]).split(b"\0")[0], body[end:])
        return found

    def compact_values(self, address: int) -> bytearray:
        """The bytes of a dataset that keeps them in its header."""
        for kind, body in self._messages(address):
            if kind == _LAYOUT and _number(body, 0, 1) >= 3:
                return body[4 : 4 + _number(body, 2, 2)]
        raise FormatError("its compact layout is of an unknown version")

    def fill_value(self, address: int) -> bytearray:
        """What a dataset has where nothing was written; no bytes, for zeros."""
        for kind, body in self._messages(address):
            if kind == _FILL and len(body) > 4:
                at, defined = (4, body[3]) if body[0] < 3 else (2, body[1] & 32)
                return body[at + 4 : at + 4 + _number(body, at, 4) * bool(defined)]
        return bytearray()


class CheckedFile(io.RawIOBase):
    """The file as the library gets it: a read of a structure that is damaged fails.

    Attributes:
        checks_heaps: Off while a dataset's own values are read, which may look like anything.
    """

    def __init__(self, file: LibraryFile, structures: Structures) -> None:
        self.checks_heaps = True
        self._file, self._structures = file, structures
        self._position = 0
        self._rest_of_heap = -1

    def seek(self, offset: int, whence: int = 0) -> int:
        self._position = offset + (0, self._position, self._structures.size)[whence]
        return self._position

    def readinto(self, buffer: Any) -> int:
        view = view_of(buffer).cast("B")
        count = min(len(view), max(0, self._structures.size - self._position))
        self._file.read(self._position, view[:count])
        address = self._position - self._structures.base
        signature = bytes(view[:5]) if address != self._rest_of_heap else b""
        if signature == b"GCOL\1" and self.checks_heaps:
            self._structures.heap(address)
            self._rest_of_heap = address + _HEAP_START
        elif signature == b"HEAP\0" and self.checks_heaps:
            self._structures.check_names(address)
        elif signature in (b"TREE\0", b"TREE\1") and count <= _WINDOW:
            self._structures.check_tree(address, bytes(view))
        self._position += count
        return count
