"""NumPy's npz: a zip archive of npy files, stored or compressed.

Members that are not arrays are not loaded. They count as a loss for `convert`, unless an archiver
added them, as it does `__MACOSX`.
"""

import struct
import zlib
from collections.abc import Sequence

from .._core import (
    NOTHING,
    Blob,
    Checksum,
    FormatError,
    Layout,
    LimitError,
    Limits,
    StoredTensor,
    TensorSpec,
    check_header_bytes,
    index_of,
    listing,
    prefixed,
    quote,
    view_of,
    yield_gil,
)
from . import zips
from .base import Encoder, Format, Parser, Reading, Record, WriteOptions, utf8
from .npy import MAGIC, LongHeaders, Npy, check_dtype, npy_header
from .torch import check_alone, checkpoint_folders, checkpoint_index
from .zips import CENTRAL, END, END64, LOCAL, LOCATOR, MAX32, Member, Opening, is_litter

_PEEK_BYTES = 1024  # nearly always holds a member's own header and its npy header
_MEMBERS_PER_READ = 128
_HEADER_RATIO = 128  # parsing is slow, so by default a small member may not unfold a huge header
_MOST_PADDING = 1 << 20
_DATE = 0x21  # 1980-01-01, so that equal tensors give equal files


def _inner_header(opening: Opening, limits: Limits, long: LongHeaders) -> Reading[StoredTensor]:
    parser = Npy().parse(0, None, limits)
    data = None
    while True:
        try:
            want = parser.send(data)
        except StopIteration as stop:
            stored: StoredTensor = stop.value.tensors[0]
            return stored
        assert isinstance(want, tuple)
        check_header_bytes(limits, want[1], _HEADER_RATIO * opening.stored)
        long.add(want[1])
        yield from opening.need(sum(want))
        if len(opening.data) < sum(want):
            raise FormatError("it ends inside its npy header")
        data = view_of(opening.data[want[0] : sum(want)])


def _open(member: Member, head: bytes) -> Reading[Opening | None]:
    """The start of the member, or None if it is not an array."""
    opening = Opening(member, head)
    yield from opening.need(len(MAGIC))
    if not opening.data.startswith(MAGIC):
        if member.name.endswith(".npy") and member.size > len(MAGIC) and not is_litter(member.name):
            raise FormatError(f"expected an npy record, found {quote(bytes(opening.data[:8]))}")
        return None
    return opening


def _array(
    member: Member, opening: Opening, limits: Limits, long: LongHeaders
) -> Reading[tuple[StoredTensor, bool]]:
    """The member's tensor, and whether another may follow it there."""
    inner = yield from _inner_header(opening, limits, long)
    offset, codec = opening.offset, opening.codec
    name, end = member.name.removesuffix(".npy"), inner.start + inner.layout.nbytes
    extra = member.size - end
    if not 0 <= extra <= _MOST_PADDING or (codec is None and member.stored != member.size):
        raise FormatError(f"its npy header calls for {end:,} bytes, found {member.size:,}")
    if codec is None:
        padding = bytes((yield offset + end, extra)) if extra else b""
        checksum = Checksum(member.crc, zlib.crc32(opening.data[: inner.start]), padding)
        blob = Blob(offset + inner.start, inner.layout.nbytes, None, checksum)
        return StoredTensor(name, inner.layout, blob), padding.startswith(MAGIC)
    opening.check_sizes()
    if (more := extra > len(MAGIC)) and end <= _MOST_PADDING:
        yield from opening.need(end + len(MAGIC))
        more = opening.data.startswith(MAGIC, end)
    blob = Blob(offset, member.stored, codec, Checksum(member.crc))
    return StoredTensor(name, inner.layout, blob, inner.start), more


class _NpzEncoder(Encoder):
    def __init__(
        self, specs: Sequence[TensorSpec] | None, options: WriteOptions, *, any_order: bool
    ) -> None:
        super().__init__(specs, options, any_order=any_order)
        self.shrinks = options.compress
        self._method = zips.DEFLATED if options.compress else zips.STORED
        self._directory: list[bytes] = []
        self._patches: list[tuple[int, bytes]] = []
        self._names: set[str] = set()

    def check(self, spec: TensorSpec) -> None:
        check_dtype(spec)
        if len(name := _member_name(spec)) > 0xFFFF or b"\0" in name:
            raise ValueError(f"a zip member cannot have the name {quote(spec.name)}")

    def start(self, *, rewritable: bool) -> bytes:
        # Where the header cannot be completed later, the sizes follow the data.
        self._flags = zips.UTF8 | (0 if rewritable else zips.DESCRIPTOR)
        return b""

    def _common(self, wide: bool) -> tuple[int, ...]:
        return (45 if wide else 20), self._flags, self._method, 0, _DATE

    def _local(self, spec: TensorSpec, inner: bytes, crc: int = 0, stored: int = 0) -> bytes:
        name, size = _member_name(spec), len(inner) + spec.nbytes
        wide = _is_wide(size)
        sizes = (stored, size if stored else 0)
        extra = struct.pack("<HHQQ", 1, 16, *sizes[::-1]) if wide else b""
        fields = (crc, *((MAX32, MAX32) if wide else sizes), len(name), len(extra))
        return LOCAL.pack(b"PK\3\4", *self._common(wide), *fields) + name + extra

    def record(self, spec: TensorSpec, position: int, *, fortran: bool) -> Record:
        if spec.name in self._names:
            raise ValueError(f"tensor {quote(spec.name)} has been written already")
        self.check(spec)
        inner = npy_header(spec.dtype, spec.shape, fortran=fortran)
        layout = Layout(spec.dtype, spec.shape, spec.nbytes, fortran)
        return Record(self._local(spec, inner), layout, inner, True, self._method == zips.DEFLATED)

    def seal(self, spec: TensorSpec, record: Record, position: int, crc: int, stored: int) -> bytes:
        self._names.add(spec.name)
        name, size = _member_name(spec), len(record.inner) + spec.nbytes
        wide = _is_wide(size) or position >= MAX32
        extra = struct.pack("<HHQQQ", 1, 24, size, stored, position) if wide else b""
        sizes, offset = ((MAX32, MAX32), MAX32) if wide else ((stored, size), position)
        fields = (crc, *sizes, len(name), len(extra), 0, 0, 0, 0o100644 << 16, offset)
        made_by = 3 << 8 | 45  # on Unix, for the permissions above
        self._directory += (
            CENTRAL.pack(b"PK\1\2", made_by, *self._common(wide), *fields),
            name,
            extra,
        )
        if self._flags & zips.DESCRIPTOR:
            return struct.pack(
                "<4sIQQ" if _is_wide(size) else "<4sIII", b"PK\7\x08", crc, stored, size
            )
        self._patches.append((position, self._local(spec, record.inner, crc, stored)))
        return b""

    def finish(self, position: int) -> tuple[bytes, list[tuple[int, bytes]]]:
        count, size = len(self._names), sum(map(len, self._directory))
        end = b""
        if count >= 0xFFFF or max(size, position) >= MAX32:
            end = END64.pack(b"PK\6\6", END64.size - 12, 45, 45, 0, 0, count, count, size, position)
            end += LOCATOR.pack(b"PK\6\7", 0, position + size, 1)
        short = min(count, 0xFFFF)
        end += END.pack(b"PK\5\6", 0, 0, short, short, min(size, MAX32), min(position, MAX32), 0)
        return b"".join([*self._directory, end]), self._patches


def _member_name(spec: TensorSpec) -> bytes:
    return utf8(spec.name + ".npy")


def _is_wide(size: int) -> bool:
    """Whether a member needs zip64. It is decided before deflating, which may add a little."""
    return size + size // 100 + 1024 >= MAX32


class Npz(Format):
    name = "npz"
    suffixes = (".npz",)
    options = ("checksum", "compress")
    needs_seeking = True
    signature = zips.ZIP_SIGNATURE
    encoder = _NpzEncoder

    def parse(self, start: int, size: int | None, limits: Limits) -> Parser:
        assert size is not None
        members, end = yield from zips.read_directory(start, size, limits)
        yield from check_alone(end, size)
        if checkpoint_folders(members):  # only its members tell a torch file from an npz
            return (yield from checkpoint_index(members, end, limits))
        tensors: dict[str, StoredTensor] = {}
        others, left_out = [], {}
        long = LongHeaders(limits)
        for first in range(0, len(members), _MEMBERS_PER_READ):
            batch = members[first : first + _MEMBERS_PER_READ]
            heads = yield [(m.offset, min(m.limit - m.offset, _PEEK_BYTES)) for m in batch]
            for member, head in zip(batch, list(map(bytes, heads)), strict=True):
                name, opening, stored = member.name.removesuffix(".npy"), None, None
                try:
                    if opening := (yield from _open(member, head)):
                        stored, more = yield from _array(member, opening, limits, long)
                        if more:
                            left_out[member.name] = (
                                "goes on after its first array, which alone is read"
                            )
                except LimitError as error:
                    raise prefixed(f"member {quote(member.name)}", error) from None
                except FormatError as error:
                    if opening or name != member.name:  # an array, by its content or its name
                        stored = StoredTensor.at(
                            name, NOTHING, member.offset, f"cannot be read: {error}"
                        )
                if stored is not None:
                    if tensors.pop(name, None):  # of two with one name, zipfile reads the later
                        left_out[member.name] = "is there twice, and only the later one is read"
                    tensors[name] = stored
                elif not is_litter(member.name):
                    others.append(f"member {quote(member.name)}")
                yield_gil()
        if members and not tensors:
            names = listing([member.name for member in members])
            raise FormatError(f"this zip archive holds no arrays, only {names}")
        return index_of(self.name, list(tensors.values()), end, left_out=left_out, skipped=others)
