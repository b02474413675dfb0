"""What every format gives the engine. Formats describe bytes; they never move them."""

import math
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, NamedTuple, Protocol, TypeAlias

import numpy as np

from .._core.dtypes import DType, HostArray, Shape
from .._core.errors import FormatError
from .._core.limits import MAX_RANK, Limits
from .._core.spec import TensorSpec
from .._core.text import quote

SNIFF_BYTES = 10
"""Enough to tell the formats apart, and no more than the shortest record of any of them."""


class Layout(NamedTuple):
    """How a tensor's values lie in its bytes."""

    dtype: DType
    shape: Shape
    nbytes: int
    fortran: bool = False


NOTHING = Layout(np.dtype(np.uint8), (0,), 0)
"""For a tensor whose own description cannot be read."""


class Checksum(NamedTuple):
    """The CRC-32 of the values, continued from `seed`."""

    crc: int
    seed: int = 0


class Deflated(NamedTuple):
    """`size` bytes at the extent's offset inflate to `skip` bytes and then the values."""

    size: int
    skip: int
    crc: int


class Decoded(NamedTuple):
    """Only the format's library can read it, best in multiples of `rows` of its first axis."""

    read: Callable[[tuple[slice, ...]], HostArray]
    rows: int
    checked: bool = False


@dataclass(slots=True)
class Extent:
    """One tensor in a source.

    Attributes:
        name: Empty until the engine numbers it, where the format stores no names.
        refusal: Why this tensor cannot be read. The others still can.
    """

    name: str
    layout: Layout
    offset: int
    refusal: str | None = None
    coding: Checksum | Deflated | Decoded | None = None

    @property
    def raw(self) -> bool:
        """Whether its values lie at its offset as they are."""
        return not isinstance(self.coding, (Deflated, Decoded))

    @property
    def checked(self) -> bool:
        """Whether reading all of it verifies a checksum."""
        return self.coding.checked if isinstance(self.coding, Decoded) else self.coding is not None


@dataclass(slots=True)
class Header:
    """What one header says.

    Attributes:
        extents: In the order that the header lists them.
        stored: The same, in the order that a reader gives them. Where the format needs no
            seeking, that is the order of their bytes.
        end: The offset just past the last byte that it describes.
        passed_over: What else the file holds, in words, for a caller that must lose nothing.
    """

    extents: list[Extent]
    stored: list[Extent]
    end: int
    metadata: dict[str, str] = field(default_factory=dict)
    passed_over: list[str] = field(default_factory=list)


Want: TypeAlias = tuple[int, int]
Parser: TypeAlias = Generator[Want | list[Want], Any, Header]
"""Yields an offset and a length, and is sent exactly those bytes, valid until it yields again.

A format that needs seeking may yield a list of them in ascending order, and is sent a list.
"""


class Library(Protocol):
    """A file that the format's own library holds open. Its methods block."""

    def index(self, limits: Limits) -> Header: ...

    def close(self) -> None: ...


@dataclass(frozen=True, slots=True)
class Options:
    """How the caller wants a file written."""

    metadata: Mapping[str, str] = field(default_factory=dict)
    checksum: bool = False
    compress: bool = False
    layout: str | None = None


class Record(NamedTuple):
    """How to write one tensor: `prefix`, then `inner`, then its values.

    Attributes:
        sealed: `Encoder.seal` must be told of `inner` and the values.
        deflated: They are compressed.
        back_at: They belong at this earlier offset, in room that was left for them.
    """

    prefix: bytes
    layout: Layout
    inner: bytes = b""
    sealed: bool = False
    deflated: bool = False
    back_at: int | None = None


class Encoder(ABC):
    """Gives the bytes that go around the tensors of one file.

    Attributes:
        order: The tensors as they must be written, where they were declared.
        rehearses: It can write to a target that cannot seek only after a run without output.
        shrinks: The file may be smaller than its tensors.
    """

    order: Sequence[TensorSpec] | None = None
    rehearses = shrinks = False

    def start(self, *, rewritable: bool) -> bytes:
        """What comes first. Raises if the format must seek, and the target cannot."""
        return b""

    @abstractmethod
    def record(self, spec: TensorSpec, position: int, *, fortran: bool) -> Record:
        """`fortran` says how the values lie in memory. This changes no state."""

    def seal(self, spec: TensorSpec, record: Record, position: int, crc: int, stored: int) -> bytes:
        """What follows a tensor whose record began at `position`, and took `stored` bytes."""
        return b""

    def finish(self, position: int) -> tuple[bytes, list[tuple[int, bytes]]]:
        """What comes last, and the earlier bytes that are now to be replaced."""
        return b"", []


class Format(ABC):
    name: ClassVar[str]
    suffixes: ClassVar[tuple[str, ...]] = ()
    repeats: ClassVar[bool] = False
    """Whether each header describes one nameless tensor, and another record may follow."""
    needs_seeking: ClassVar[bool] = False
    """To be read."""
    has_library: ClassVar[bool] = False
    """Whether `library` gives its header, rather than `parse`."""
    options: ClassVar[tuple[str, ...]] = ()
    """The fields of `Options` that it honours."""
    later_starts: ClassVar[Sequence[int]] = ()
    """Where else it may be recognised, behind bytes that are the user's own."""

    @abstractmethod
    def recognises(self, head: bytes) -> bool:
        """`head` has `SNIFF_BYTES` bytes, or all that there are."""

    def parse(self, start: int, size: int | None, limits: Limits) -> Parser:
        """Read the header of the record at `start`, in a source that ends at `size`."""
        raise NotImplementedError

    def library(self, file: Any, start: int, size: int) -> Library:
        """`file` is a blocking file of the source's bytes from `start` to `size`.

        Its `stop()` makes reads fail, and its `failure` is the source's own latest error.
        """
        raise NotImplementedError

    def recall(self, data: memoryview, limits: Limits) -> tuple[int, Layout] | None:
        """The header's length and meaning, if `data` begins with one that needs no parsing."""
        return None

    @abstractmethod
    def encoder(
        self, specs: Sequence[TensorSpec] | None, options: Options, *, any_order: bool
    ) -> Encoder:
        """Begin a file, refusing what it cannot hold. This may block.

        With `any_order`, the tensors are all at hand, and the encoder chooses their order.
        """

    def declared(self, specs: Sequence[TensorSpec] | None) -> Sequence[TensorSpec]:
        if specs is None:
            raise ValueError(
                f"{self.name} lists every tensor before the first one's values; "
                "pass specs=[TensorSpec(name, dtype, shape), ...]"
            )
        return specs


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


def utf8(text: str) -> bytes:
    try:
        return text.encode()
    except UnicodeEncodeError:
        raise ValueError(f"{quote(text)} is not valid Unicode") from None


def unstorable(format: str, spec: TensorSpec) -> FormatError:
    dtype = quote(str(spec.dtype))
    return FormatError(f"{format} cannot store the dtype {dtype} of tensor {quote(spec.name)}")
