"""What `torch.save` writes: a pickle that describes tensors as views of storages, and those.

Since torch 1.6 they are members of a zip archive. Before, they followed five pickles. The form
before that is in `tars`.
"""

import re
import sys
import zlib
from collections.abc import Generator, Sequence
from typing import Any

from .._core import (
    Blob,
    Checksum,
    ChecksumError,
    FormatError,
    Limits,
    TruncatedError,
    check_header_bytes,
    listing,
    prefixed,
    quote,
    yield_gil,
)
from .base import SNIFF_BYTES, Format, Parser, Reading, Want
from .pickled_values import Path
from .pickles import Unpickled, read_pickle
from .torch_index import PICKLE_LIMIT, TORCH, Tree
from .zips import LOCAL, ZIP_SIGNATURE, Member, Opening, is_litter, read_directory, several_files

_FIRST_WINDOW = 128 << 10
_READS_PER_STEP = 1024

_MAGIC = 0x1950A86A20F9469CFC6C
_LEGACY_STARTS = (
    (b"L%d" % _MAGIC)[:10],
    *(b"\x80%c\x8a\x0a\x6c\xfc\x9c\x46\xf9\x20" % protocol for protocol in (2, 3)),
    *(b"\x80%c\x95\x0d\0\0\0\0\0\0" % protocol for protocol in (4, 5)),
)
_BOOKKEEPING = {
    "byteorder", "version", ".format_version", ".storage_alignment", ".data/serialization_id",
    ".data/version",
}  # fmt: skip
_CONSTANTS = "../constants/"
"""Leads from the folder of a zip's storages to that of TorchScript's constants."""


def _content(member: Member, limits: Limits) -> Reading[bytes]:
    check_header_bytes(limits, member.size, PICKLE_LIMIT)
    try:
        opening = Opening(member, bytes((yield member.offset, LOCAL.size)))
        yield from opening.need(member.size)
    except FormatError as error:
        raise prefixed(f"member {quote(member.name)}", error) from None
    if member.crc not in (0, found := zlib.crc32(opening.data)):
        raise ChecksumError(
            f"member {quote(member.name)} is damaged: expected the CRC-32 {member.crc:08x}, "
            f"found {found:08x}"
        )
    return bytes(opening.data)


def _blob(member: Member, head: bytes) -> Blob | str:
    try:
        opening = Opening(member, head)
        opening.check_sizes()
    except FormatError as error:
        return f"cannot be read: {error}"
    checksum = Checksum(member.crc) if member.crc else None  # torch can be told to write none
    return Blob(opening.offset, member.stored, opening.codec, checksum)


def read_pickles(
    count: int, start: int, size: int, limits: Limits, window: int = _FIRST_WINDOW
) -> Reading[list[Unpickled]]:
    """Pickles back to back, whose ends count from `start`. Those show only as they are read."""
    found: list[Unpickled] = []
    most = PICKLE_LIMIT if limits.max_header_bytes is None else limits.max_header_bytes
    while True:
        data = bytes((yield start, min(window, size - start, most)))
        try:
            while len(found) < count:
                found.append(read_pickle(data, found[-1].end if found else 0, limits))
            return found
        except TruncatedError:
            if len(data) == size - start:
                raise
            check_header_bytes(limits, len(data) + 1, PICKLE_LIMIT, "the header has at least")
            window *= 8


def _heads(offsets: Sequence[int], nbytes: int) -> Generator[list[Want], Any, list[bytes]]:
    """That many bytes at each of these ascending offsets."""
    heads: list[bytes] = []
    for first in range(0, len(offsets), _READS_PER_STEP):
        heads += map(
            bytes, (yield [(at, nbytes) for at in offsets[first : first + _READS_PER_STEP]])
        )
    return heads


def _legacy(start: int, size: int, limits: Limits) -> Parser:
    [magic] = yield from read_pickles(1, start, size, limits, 64)
    if type(magic.value) is not int or magic.value != _MAGIC:
        raise FormatError("this is a pickle, but not one that torch.save wrote")
    *_, body, keys = yield from read_pickles(5, start, size, limits)
    tree, end = Tree(body, limits), start + keys.end
    blobs: dict[str, Blob] = {}
    counts: dict[int, int] = {}
    key: Any
    for key in keys.value if type(keys.value) is list else [0]:
        storage = tree.storages.get(key) if isinstance(key, str) else None
        if storage is None or storage.dtype is None or key in blobs:
            raise FormatError("its list of storages does not fit its tensors")
        if end + 8 <= size:  # else the file's size is found to be short
            counts[end] = storage.nbytes // storage.dtype.itemsize
        blobs[key], end = Blob(end + 8, storage.nbytes), end + 8 + storage.nbytes
        if end > sys.maxsize:
            raise FormatError(f"the storage {quote(key)} is too large for any file")
    for (offset, count), head in zip(
        counts.items(), (yield from _heads([*counts], 8)), strict=True
    ):
        if (found := int.from_bytes(head, "little")) != count:
            raise FormatError(
                f"the storage at offset {offset:,} has {found:,} values, expected {count:,}"
            )
        yield_gil()
    return tree.index(blobs, "little", Blob(start, 0), end)


def checkpoint_folders(members: Sequence[Member]) -> list[str]:
    """Those that hold a checkpoint."""
    names = (each.name for each in members if each.name.endswith("/data.pkl"))
    return [name.removesuffix("data.pkl") for name in names if not is_litter(name)]


def _note_others(tree: Tree, members: Sequence[Member], folder: str, used: set[int]) -> None:
    """Report the members whose offsets are not among those `used`."""
    has_code = False
    for member in members:
        yield_gil()
        name = member.name.removeprefix(folder)
        if member.offset in used or name in _BOOKKEEPING or is_litter(member.name):
            continue
        if name.startswith(("code/", "constants/")):
            has_code = True
        elif name.endswith((".npy", ".npz", ".pt", ".pth", ".ckpt", ".safetensors")):
            tree.left_out[member.name] = "is another file in the zip archive; unpack it"
        else:
            tree.skipped.append(f"member {quote(member.name)}")
    tree.skipped += ["its TorchScript code"] * has_code


def checkpoint_index(
    members: Sequence[Member], end: int, limits: Limits, root: Path = None
) -> Parser:
    """That of a zip archive, whose directory has been read. Its names go on from `root`."""
    if not (folders := checkpoint_folders(members)):
        raise FormatError("expected torch, found a zip archive with no data.pkl")
    if len(folders) > 1:
        raise FormatError(
            f"this zip archive holds {len(folders):,} torch checkpoints, in "
            f"{listing(folders)}; put each folder in a zip archive of its own"
        )
    named = {each.name.removeprefix(folders[0]): each for each in members}
    order, used = "little", [pickle := named["data.pkl"]]
    if "byteorder" in named:
        order = (yield from _content(named["byteorder"], limits)).decode("latin-1")
        if order not in ("little", "big"):
            raise FormatError(f"expected the byte order little or big, found {quote(order)}")
    tree = Tree(read_pickle((yield from _content(pickle, limits)), 0, limits), limits, root)
    if "constants.pkl" in named:
        used.append(named["constants.pkl"])
        constants = read_pickle((yield from _content(used[-1], limits)), 0, limits)
        tree.add_constants(Tree(constants, limits), _CONSTANTS)
    paths = {key: f"data/{key}".removeprefix("data/../") for key in tree.storages}
    held = {key: named[path] for key, path in paths.items() if path in named}
    _note_others(tree, members, folders[0], {member.offset for member in (*used, *held.values())})
    keys, blobs = sorted(held, key=lambda key: held[key].offset), {}
    heads = yield from _heads([held[key].offset for key in keys], LOCAL.size)
    for key, head in zip(keys, heads, strict=True):
        blobs[key] = _blob(held[key], head)
        yield_gil()
    place = Blob(pickle.offset, 0, None, Checksum(pickle.crc) if pickle.crc else None)
    return tree.index(blobs, order, place, end)


def check_alone(end: int, size: int) -> Reading[None]:
    """Raise if a zip archive or a torch file follows the one that ends at `end`."""
    if end < size and Torch.signature.match((yield end, min(SNIFF_BYTES, size - end))):
        raise several_files(f"another starts at offset {end:,}")


def main_pickle(start: int, size: int, limits: Limits) -> Reading[Unpickled | None]:
    """That of a file which has been parsed before. None for one in a tar archive."""
    head = bytes((yield start, min(SNIFF_BYTES, size - start)))
    if head.startswith(_LEGACY_STARTS):
        return (yield from read_pickles(4, start, size, limits))[-1]
    if not ZIP_SIGNATURE.match(head):
        return None
    members, _ = yield from read_directory(start, size, limits)
    name = f"{checkpoint_folders(members)[0]}data.pkl"
    data = yield from _content(next(each for each in members if each.name == name), limits)
    return read_pickle(data, 0, limits)


class Torch(Format):
    name = TORCH
    needs_seeking = shardable = True
    signature = re.compile(b"|".join([ZIP_SIGNATURE.pattern, *map(re.escape, _LEGACY_STARTS)]))

    def parse(self, start: int, size: int | None, limits: Limits) -> Parser:
        assert size is not None
        if ZIP_SIGNATURE.match((yield start, min(4, size - start))):
            members, end = yield from read_directory(start, size, limits)
            yield from check_alone(end, size)
            return (yield from checkpoint_index(members, end, limits))
        index = yield from _legacy(start, size, limits)
        yield from check_alone(index.end, size)
        return index
