"""The zip container, zip64 included, which several formats share."""

import re
import struct
from dataclasses import dataclass
from typing import Literal

from .._core import (
    Compressed,
    Decompressor,
    FormatError,
    Limits,
    TruncatedError,
    check_header_bytes,
    check_tensor_count,
    quote,
    view_of,
    yield_gil,
)
from .base import Reading

ZIP_SIGNATURE = re.compile(b"PK\3\4|PK\5\6")
STORED, DEFLATED = 0, 8
ENCRYPTED, DESCRIPTOR, UTF8 = 0x1, 0x8, 0x800
MAX32 = 0xFFFFFFFF

LOCAL = struct.Struct("<4sHHHHHIIIHH")
CENTRAL = struct.Struct("<4sHHHHHHIIIHHHHHII")
END = struct.Struct("<4sHHHHIIH")
END64 = struct.Struct("<4sQHHIIQQQQ")
LOCATOR = struct.Struct("<4sIQI")

TAIL_BYTES = END64.size + LOCATOR.size + END.size + 0xFFFF  # with the longest comment
_DIRECTORY_LIMIT = 256 << 20
_COUNT_BYTES = 256 << 10
_LEAST_READ = 64 << 10
_DEFLATE_RATIO = 1032  # the most that deflate can expand
_METHODS: dict[int, Literal["deflate", "bzip2", "LZMA"]] = {
    DEFLATED: "deflate",
    12: "bzip2",
    14: "LZMA",
}


@dataclass(slots=True)
class Member:
    """A member of an archive.

    `offset` is that of its local header, and `limit` that of whatever comes next.
    """

    name: str
    flags: int
    method: int
    crc: int
    stored: int
    size: int
    offset: int
    limit: int = 0


def is_litter(name: str) -> bool:
    """Whether a member is a folder, or something that an archiver or a desktop adds by itself."""
    leaf = name.rpartition("/")[2]
    return leaf in ("", ".DS_Store", "Thumbs.db") or leaf.startswith("._") or "__MACOSX/" in name


def several_files(where: str) -> FormatError:
    return FormatError(
        f"this is several files back to back, as after two saves to one file or in a .distcp: "
        f"{where}; load each from its own bytes, or give a .distcp's folder"
    )


def _end_record(tail: bytes) -> tuple[int, int, int, int]:
    """Where in `tail` the archive and its directory end, and the latter's size and own offset."""
    last = len(tail) - END.size + 4
    at = first = tail.rfind(b"PK\5\6", 0, max(0, last))
    while at >= 0 and at + END.size + END.unpack_from(tail, at)[-1] != len(tail):
        at = tail.rfind(b"PK\5\6", 0, at)  # those bytes were part of the comment
    at = first if at < 0 else at
    if at < 0:
        raise TruncatedError(
            "the zip archive has no directory at its end, so it was cut short, or other data "
            "follows it, as after two saves to one file"
        )
    size, offset, comment_bytes = END.unpack_from(tail, at)[5:]
    end = at + END.size + comment_bytes
    end = end if tail[end:].strip(b"\0") else len(tail)  # padding
    before = at - LOCATOR.size - END64.size
    if before >= 0 and tail.startswith(b"PK\6\7", at - LOCATOR.size):
        fields = END64.unpack_from(tail, before)
        if fields[0] != b"PK\6\6":
            raise FormatError("the zip64 end record is missing")
        return end, before, fields[-2], fields[-1]
    return end, at, size, offset


def _widened(extra: memoryview, values: list[int]) -> list[int]:
    """Replace the values that overflowed with those of the zip64 extra field."""
    while len(extra) >= 4:
        tag, size = struct.unpack_from("<HH", extra)
        body, extra = extra[4 : 4 + size], extra[4 + size :]
        if tag == 1:
            wide = iter(struct.unpack_from(f"<{len(body) // 8}Q", body))
            return [next(wide, value) if value == MAX32 else value for value in values]
    return values


def _count(directory: memoryview) -> int:
    """No fewer than there are entries, at once. The end record's count cannot be trusted."""
    count = 0
    for at in range(0, len(directory), _COUNT_BYTES):
        count += bytes(directory[at : at + _COUNT_BYTES + 3]).count(b"PK\1\2")
        yield_gil()
    return count


def _members(directory: memoryview, shift: int) -> list[Member]:
    members: list[Member] = []
    at = 0
    while at < len(directory):
        if len(directory) - at < CENTRAL.size or bytes(directory[at : at + 4]) != b"PK\1\2":
            raise FormatError(f"the zip directory is broken at its entry {len(members):,}")
        fields = CENTRAL.unpack_from(directory, at)
        flags, method, _, _, crc, stored, size, name_bytes, extra_bytes, comment_bytes = fields[
            3:13
        ]
        at += CENTRAL.size + name_bytes
        name = str(directory[at - name_bytes : at], "utf-8" if flags & UTF8 else "cp437", "replace")
        if "\0" in name:
            raise FormatError(f"the name of the zip member {quote(name)} is damaged")
        size, stored, offset = _widened(
            directory[at : at + extra_bytes], [size, stored, fields[-1]]
        )
        at += extra_bytes + comment_bytes
        members.append(Member(name, flags, method, crc, stored, size, offset + shift))
        yield_gil()
    return members


def read_directory(start: int, size: int, limits: Limits) -> Reading[tuple[list[Member], int]]:
    """The members in the order of their bytes, none overlapping the next; and the archive's end."""
    tail_at = max(start, size - TAIL_BYTES)
    tail = bytes((yield tail_at, size - tail_at))
    end, ends_at, nbytes, declared = _end_record(tail)
    begin = tail_at + ends_at - nbytes
    if begin < start:
        raise FormatError(f"the zip directory claims {nbytes:,} bytes, more than the file has")
    check_header_bytes(limits, nbytes, _DIRECTORY_LIMIT)
    if begin >= tail_at:
        directory = view_of(tail)[begin - tail_at : ends_at]
    else:
        directory = yield begin, nbytes
    check_tensor_count(limits, _count(directory))
    members = sorted(_members(directory, begin - declared), key=lambda each: each.offset)
    for member in reversed(members):
        member.limit, begin = begin, member.offset
        if member.offset < start or member.offset + LOCAL.size + member.stored > member.limit:
            raise FormatError(f"the zip member at offset {member.offset:,} overlaps its neighbours")
    if begin > start:
        raise several_files(f"the zip archive at its end starts only at offset {begin:,}")
    return members, tail_at + end


class Opening:
    """The first bytes of a member's content, fetched and inflated as they are needed.

    `head` is its local header, and any of the bytes that follow.
    """

    def __init__(self, member: Member, head: bytes) -> None:
        signature, *_, name_bytes, extra_bytes = LOCAL.unpack_from(head)
        skip = LOCAL.size + name_bytes + extra_bytes
        self.offset, self.stored = member.offset + skip, member.stored
        if signature != b"PK\3\4" or self.offset + member.stored > member.limit:
            raise FormatError("its zip header is broken")
        if member.flags & ENCRYPTED:
            raise FormatError("it is encrypted")
        if (method := _METHODS.get(member.method)) is None and member.method != STORED:
            raise FormatError(
                f"its zip method is {member.method}, not stored, deflate, bzip2 or LZMA"
            )
        self.codec = None if method is None else Compressed(member.size, method)
        self.data = bytearray()
        self._member = member
        self._inflater = None if self.codec is None else Decompressor(self.codec)
        self._input = head[skip : skip + member.stored]
        self._next, self._end = self.offset + len(self._input), self.offset + member.stored

    def check_sizes(self) -> None:
        """Raise if it cannot hold as many bytes as it declares."""
        stored, size, method = self.stored, self._member.size, self._member.method
        if (method == DEFLATED and size > stored * _DEFLATE_RATIO) or (
            method == STORED and size != stored
        ):
            raise FormatError(f"{stored:,} bytes cannot inflate to the {size:,} declared")

    def need(self, nbytes: int) -> Reading[None]:
        inflater = self._inflater
        while len(self.data) < nbytes and not (inflater and inflater.eof):
            hungry = inflater is None or inflater.needs_input
            if hungry and not self._input:
                size = min(max(nbytes, _LEAST_READ), self._end - self._next)
                self._input = bytes((yield self._next, size)) if size else b""
                self._next += size
            feed, self._input = self._input, b""
            piece = feed if inflater is None else inflater.decompress(feed, nbytes - len(self.data))
            self.data += piece
            if hungry and not feed and not piece:
                return
