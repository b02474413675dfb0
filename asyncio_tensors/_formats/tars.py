"""Tar archives: torch's first format, and one around a torch file, as NeMo's .nemo is."""

import re
import struct
import tarfile
from collections.abc import Collection
from dataclasses import replace
from typing import Any, NamedTuple

from .._core import (
    MAX_RANK,
    Blob,
    FormatError,
    Limits,
    TruncatedError,
    check_header_bytes,
    check_tensor_count,
    listing,
    prefixed,
    quote,
    yield_gil,
)
from .base import SNIFF_BYTES, Format, Parser, Reading
from .metadata import decoded
from .pickles import Global, Node, Persistent, is_small_int, read_pickle
from .torch import Torch, read_pickles
from .torch_index import PICKLE_LIMIT, Tree
from .torch_tensors import Storage
from .zips import is_litter

_BLOCK = tarfile.BLOCKSIZE
_MAGIC_AT = 257
_MOST_HEADERS = 1000
_EXTENSION_BYTES = 64 << 10
_PADDING_STEP = 1 << 20
_PAX_FIELD = re.compile(rb"(?:^|\n)[0-9]{1,9} (path|size)=([^\n]*)")
_FIRST_FORMAT = ("storages", "tensors", "pickle")


class _Member(NamedTuple):
    name: str
    start: int
    end: int
    head: bytes


def _padding_end(at: int, size: int) -> Reading[int]:
    """The first block from `at` on that is not all zeros."""
    while at < size:
        data = bytes((yield at, min(_PADDING_STEP, size - at)))
        if rest := len(data.lstrip(b"\0")):
            return at + (len(data) - rest) // _BLOCK * _BLOCK
        at += len(data)
    return size


def _members(at: int, size: int) -> Reading[tuple[list[_Member], int | None]]:
    """The files in it, and where it ends; None if there are too many to list."""
    members: list[_Member] = []
    extended: dict[bytes, bytes] = {}
    for _ in range(_MOST_HEADERS):
        data = bytes((yield at, min(_BLOCK + SNIFF_BYTES, size - at))) if at < size else b""
        if ended := not any(data[:_BLOCK]):  # another archive may follow
            at = yield from _padding_end(at, size)
            data = bytes((yield at, min(_BLOCK + SNIFF_BYTES, size - at))) if at < size else b""
        if ended and not data.startswith(b"ustar", _MAGIC_AT):
            return members, at
        try:
            info = tarfile.TarInfo.frombuf(data[:_BLOCK], "utf-8", "backslashreplace")
            nbytes = int(extended.get(b"size", info.size))
            if nbytes < 0:
                raise ValueError
        except (tarfile.HeaderError, ValueError):
            kind = TruncatedError if len(data) < _BLOCK else FormatError
            raise kind(f"the tar archive has no whole header at offset {at:,}") from None
        start, name = at + _BLOCK, decoded(extended.get(b"path", b"")) or info.name
        if start + nbytes > size:
            raise TruncatedError(f"the tar archive ends inside its member {quote(name)}")
        at = start + nbytes + -nbytes % _BLOCK
        if info.type in (tarfile.XHDTYPE, tarfile.GNUTYPE_LONGNAME):
            text = bytes((yield start, min(nbytes, _EXTENSION_BYTES)))
            long_name = info.type == tarfile.GNUTYPE_LONGNAME
            extended |= [(b"path", text.rstrip(b"\0"))] if long_name else _PAX_FIELD.findall(text)
        elif info.type not in (tarfile.XGLTYPE, tarfile.GNUTYPE_LONGLINK):
            extended = {}
            if not info.isdir() and not is_litter(name):
                head = data[_BLOCK:][:nbytes]
                members.append(_Member(name.removeprefix("./"), start, start + nbytes, head))
    return members, None


def _count(value: Any, limits: Limits) -> int:
    if type(value) is not int or not 0 <= value < 1 << 63:
        raise FormatError("it does not begin with a count")
    check_tensor_count(limits, value)
    return value


def _content(member: _Member, limits: Limits) -> Reading[bytes]:
    check_header_bytes(limits, member.end - member.start, PICKLE_LIMIT)
    return bytes((yield member.start, member.end - member.start))


class _FirstFormat:
    """Tables of storages and of tensors, by number, and a pickle that refers to those numbers.

    Each is turned into what a later pickle would have in its place.
    """

    def __init__(self, limits: Limits) -> None:
        self._limits = limits
        self._objects: dict[str, Any] = {}
        self._blobs: dict[str, Blob] = {}

    def _storages(self, member: _Member) -> Reading[None]:
        at = member.start

        def next_value() -> Reading[Any]:
            nonlocal at
            [pickle] = yield from read_pickles(1, at, member.end, self._limits, _BLOCK)
            at += pickle.end
            return pickle.value

        for _ in range(_count((yield from next_value()), self._limits)):
            match (yield from next_value()):
                case (int(key), _, Global() as kind) if is_small_int(key) and at + 8 <= member.end:
                    count = int.from_bytes((yield at, 8), "little")
                    reference = Persistent(("storage", kind, str(key), None, count))
                case _:
                    raise FormatError("a storage is not described")
            storage = Storage.of(reference)
            if storage is None or storage.dtype is None or at + 8 + storage.nbytes > member.end:
                raise FormatError(f"the storage at offset {at:,} is too large, or of no known kind")
            self._objects[storage.key] = reference
            self._blobs[storage.key], at = Blob(at + 8, storage.nbytes), at + 8 + storage.nbytes
        views = yield from next_value()
        for view in views if type(views) is list else [None]:
            match view:
                case (key, root, int(skip), count) if is_small_int(key) and is_small_int(root):
                    if skip >= 0 and str(root) in self._blobs:
                        whole = self._objects[str(root)].id[:5]
                        self._objects[str(key)] = Persistent((*whole, (key, skip, count)))
                        continue
            raise FormatError("a view of a storage is not described")

    def _tensors(self, data: bytes) -> None:
        count, _, at, _ = read_pickle(data, 0, self._limits)
        for _ in range(_count(count, self._limits)):
            value, _, at, _ = read_pickle(data, at, self._limits)
            rank = int.from_bytes(data[at : at + 4], "little")
            match value:
                case (key, root, _) if (
                    is_small_int(key) and is_small_int(root) and rank <= MAX_RANK
                ):
                    if at + 16 * (rank + 1) > len(data):
                        raise TruncatedError("it ends inside a tensor")
                case _:
                    raise FormatError("a tensor is not described")
            *sizes, offset = struct.unpack_from(f"<{2 * rank + 1}q", data, at + 8)
            at += 16 * (rank + 1)
            shape, strides = sizes[:rank] or [0], sizes[rank:] or [1]  # no axes meant no values
            view = self._objects.get(str(root)), offset, tuple(shape), tuple(strides)
            self._objects[str(key)] = Node(Global("torch._utils", "_rebuild_tensor"), view)
            yield_gil()

    def _resolve(self, reference: Any) -> Any:
        if type(reference) is tuple:  # a module's class, with its source
            return reference[0]
        named = type(reference) is str or is_small_int(reference)
        return self._objects[str(reference) if named else ""]

    def parse(self, members: dict[str, _Member], end: int) -> Parser:
        limits, name = self._limits, "storages"
        try:
            yield from self._storages(members[name])
            self._tensors((yield from _content(members[name := "tensors"], limits)))
            data = yield from _content(members[name := "pickle"], limits)
            pickle = read_pickle(data, 0, limits, self._resolve)
        except FormatError as error:
            raise prefixed(f"member {quote(name)}", error) from None
        tree = Tree(pickle._replace(persistents=list(self._objects.values())), limits)
        others = members.keys() - {"sys_info", *_FIRST_FORMAT}
        tree.skipped += (f"member {quote(name)}" for name in sorted(others))
        return tree.index(self._blobs, "little", Blob(members["pickle"].start, 0), end)


class Tar(Format):
    """Read as `torch`, if it holds no other file of the `formats`."""

    name = "tar"
    needs_seeking = True
    later_starts = (_MAGIC_AT,)
    signature = re.compile(b"ustar(?:  )?\0")

    def __init__(self, formats: Collection[Format]) -> None:
        self._formats = formats

    def parse(self, start: int, size: int | None, limits: Limits) -> Parser:
        assert size is not None
        members, end = yield from _members(start, size)
        named = {each.name: each for each in members}
        if end is not None and len(named) == len(members) and named.keys() >= {*_FIRST_FORMAT}:
            return (yield from _FirstFormat(limits).parse(named, end))
        files = [each for each in members if any(f.recognises(each.head) for f in self._formats)]
        what = f"this is a tar archive of {listing([each.name for each in members])}"
        if end is None or len(files) != 1 or not Torch.signature.match(files[0].head):
            more = ", at least" * (end is None)
            raise FormatError(f"{what}{more}; unpack it, and load the files in it")
        [file] = files
        try:
            index = yield from Torch().parse(file.start, file.end, limits)
            if index.end != file.end:
                kind = TruncatedError if index.end > file.end else FormatError
                raise kind(
                    f"expected {index.end - file.start:,} bytes, found {file.end - file.start:,}"
                )
        except FormatError as error:
            raise prefixed(f"{what}; its member {quote(file.name)}", error) from None
        others = [f"member {quote(each.name)}" for each in members if each is not file]
        return replace(index, end=end, skipped=[*index.skipped, *others])
