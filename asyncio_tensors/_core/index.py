"""What a file holds, as plain data: the formats make it, and the engine reads by it."""

import math
import sys
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np

from .dtypes import DType, HostArray, Shape, TensorSpec, trusted_spec
from .errors import FormatError, quote
from .limits import MAX_RANK


class Layout(NamedTuple):
    """How a tensor's values lie in its bytes."""

    dtype: DType
    shape: Shape
    nbytes: int
    fortran: bool = False

    @staticmethod
    def of(dtype: DType, shape: Shape, fortran: bool = False) -> "Layout":
        return Layout(dtype, shape, math.prod(shape) * dtype.itemsize, fortran)

    @property
    def stored_shape(self) -> Shape:
        """The shape of the C-order array that has the same bytes."""
        return self.shape[::-1] if self.fortran else self.shape


NOTHING = Layout(np.dtype(np.uint8), (0,), 0)
"""For a tensor whose own description cannot be read."""


class Checksum(NamedTuple):
    """The CRC-32 of a blob's plain bytes, continued from `seed`, and then of `padding`."""

    crc: int
    seed: int = 0
    padding: bytes = b""


class Compressed(NamedTuple):
    """The codec of a blob that inflates to `plain_size` bytes. The methods are as in a zip file."""

    plain_size: int
    method: Literal["deflate", "bzip2", "LZMA"]


class LibraryCodec(NamedTuple):
    """The codec of a blob that only the format's library can read.

    Attributes:
        read: Gives a part of the tensor. None once its file is closed.
        rows: It is best read in multiples of this many positions of the first axis.
        checked: The library verifies a checksum of its own.
    """

    read: Callable[[tuple[slice, ...]], Awaitable[HostArray]] | None
    rows: int
    checked: bool = False


class Blob(NamedTuple):
    """`size` bytes at `offset` in a source. Several tensors may share one."""

    offset: int
    size: int
    codec: Compressed | LibraryCodec | None = None
    checksum: Checksum | None = None


class Packed(NamedTuple):
    """A type whose values share bytes, such as "Q4_K", and how many values a tensor has of it."""

    name: str
    values: int


class StoredTensor(NamedTuple):
    """One tensor in a source.

    Attributes:
        name: Empty until the record is numbered, where the format stores no names.
        offset: Of its first value, in the blob's plain bytes.
        strides: In bytes, and not negative, unless its values lie densely in `layout`'s order.
        error: Why this tensor cannot be read. The others still can.
        packed: Its real type, if `layout` describes only its bytes.
        swapped: It is stored in the other byte order than `layout`'s.
    """

    name: str
    layout: Layout
    blob: Blob
    offset: int = 0
    strides: Shape | None = None
    error: str | None = None
    packed: Packed | None = None
    swapped: bool = False

    @staticmethod
    def at(name: str, layout: Layout, offset: int, error: str | None = None) -> "StoredTensor":
        """One whose values lie at this offset of the source, as they are."""
        return StoredTensor(name, layout, Blob(offset, layout.nbytes), 0, None, error)

    @property
    def plain(self) -> bool:
        """Whether its values lie in the source as they are."""
        return self.blob.codec is None

    @property
    def dense(self) -> bool:
        """Whether its plain bytes are exactly those of an array with its `layout`."""
        return self.strides is None and not self.swapped

    @property
    def fills_blob(self) -> bool:
        """Whether reading its bytes in order passes all that its blob's checksum covers."""
        whole = self.blob.codec is not None or self.layout.nbytes == self.blob.size
        return whole and self.strides is None

    @property
    def stored_dtype(self) -> DType:
        return self.layout.dtype.newbyteorder() if self.swapped else self.layout.dtype

    @property
    def start(self) -> int:
        """The offset in the source where reading it begins."""
        return self.blob.offset + (self.offset if self.blob.codec is None else 0)

    @property
    def end(self) -> int:
        one_run = self.blob.codec is None and self.strides is None
        return self.start + self.layout.nbytes if one_run else self.blob.offset + self.blob.size

    @property
    def checked(self) -> bool:
        """Whether reading all of it verifies a checksum."""
        codec = self.blob.codec
        return codec.checked if isinstance(codec, LibraryCodec) else self.blob.checksum is not None

    @property
    def spec(self) -> TensorSpec:
        return trusted_spec(self.name, self.layout.dtype, self.layout.shape)


@dataclass(frozen=True, slots=True)
class Index:
    """What one header says. Make one with `index_of`.

    Attributes:
        tensors: In the order that the header lists them.
        stored: The same, in the order that a reader gives them. Where the format needs no
            seeking, that is the order of their bytes.
        end: The offset just past the last byte that it describes.
        left_out: Tensors that the file holds and `tensors` lacks, each with the reason.
        skipped: What else the file holds, in words, for a caller that must lose nothing.
        reshaped: What is given in another form than the file's own, so that a copy in the same
            format would differ: the name that it belongs to, and what it is.
    """

    format: str
    tensors: Sequence[StoredTensor]
    stored: Sequence[StoredTensor]
    end: int
    metadata: Mapping[str, str]
    left_out: Mapping[str, str]
    skipped: Sequence[str]
    reshaped: Sequence[tuple[str, str]] = ()

    @property
    def unreadable(self) -> dict[str, str]:
        """Why each tensor that cannot be read is so, whether it is listed or left out."""
        return {**self.left_out, **{each.name: each.error for each in self.tensors if each.error}}

    @property
    def packed(self) -> dict[str, str]:
        """The real type of each tensor that comes as its bytes."""
        return {each.name: each.packed.name for each in self.tensors if each.packed}


def index_of(
    format: str,
    tensors: Sequence[StoredTensor],
    end: int,
    *,
    stored: Sequence[StoredTensor] | None = None,
    metadata: Mapping[str, str] | None = None,
    left_out: Mapping[str, str] | None = None,
    skipped: Sequence[str] = (),
) -> Index:
    stored = tensors if stored is None else stored
    return Index(format, tensors, stored, end, metadata or {}, left_out or {}, skipped)


def checked_layout(dtype: DType, shape: object, *, fortran: bool = False) -> Layout:
    """A layout from a header's untrusted shape."""
    if not isinstance(shape, (tuple, list)):
        raise FormatError(f"the shape {quote(shape)} is not a sequence")
    if len(shape) > MAX_RANK:
        raise FormatError(f"the shape has {len(shape):,} axes; an array has at most {MAX_RANK}")
    for size in shape:
        if type(size) is not int or not 0 <= size <= sys.maxsize:
            raise FormatError(f"the shape {quote(shape)} has a dimension that is not a size")
    nbytes = math.prod(shape) * dtype.itemsize
    if (nbytes or math.prod(filter(None, shape)) * max(1, dtype.itemsize)) > sys.maxsize:
        raise FormatError(f"the shape {quote(shape)} is too large for any array")
    return Layout(dtype, tuple(shape), nbytes, fortran)
