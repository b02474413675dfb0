"""What every format gives the engine. Formats describe bytes; they never move them."""

import math
import sys
from abc import ABC, abstractmethod
from collections.abc import Generator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import ClassVar, NamedTuple, TypeAlias

from .._core.dtypes import DType, Shape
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


@dataclass(slots=True)
class Header:
    """What one header says.

    Attributes:
        extents: In the order that the header lists them.
        stored: The same, in the order of their bytes.
        end: The offset just past the last byte that it describes.
    """

    extents: list[Extent]
    stored: list[Extent]
    end: int
    metadata: dict[str, str] = field(default_factory=dict)


Parser: TypeAlias = Generator[tuple[int, int], memoryview, Header]
"""Yields an offset and a length, and is sent exactly those bytes, valid until it yields again."""


class Encoder(ABC):
    """Gives the bytes that go around the tensors of one file."""

    def start(self) -> bytes:
        """What comes before the first tensor."""
        return b""

    @abstractmethod
    def record(self, spec: TensorSpec, *, fortran: bool) -> tuple[bytes, Layout]:
        """What comes before this tensor's values, and how to lay them out.

        `fortran` says that they lie in memory in Fortran order.
        """


class Format(ABC):
    name: ClassVar[str]
    suffixes: ClassVar[tuple[str, ...]]
    repeats: ClassVar[bool]
    """Whether each header describes one nameless tensor, and another record may follow."""

    @abstractmethod
    def recognises(self, head: bytes) -> bool:
        """`head` has `SNIFF_BYTES` bytes, or all that there are."""

    @abstractmethod
    def parse(self, start: int, limits: Limits) -> Parser:
        """Read the header at offset `start`, never asking for a byte that follows it."""

    def recall(self, data: memoryview, limits: Limits) -> tuple[int, Layout] | None:
        """The header's length and meaning, if `data` begins with one that needs no parsing."""
        return None

    def arrange(self, specs: Sequence[TensorSpec]) -> Sequence[TensorSpec]:
        """The best order to store tensors in, where the caller leaves that open."""
        return specs

    @abstractmethod
    def encoder(
        self,
        specs: Sequence[TensorSpec] | None,
        stored: Sequence[TensorSpec] | None,
        metadata: Mapping[str, str],
    ) -> Encoder:
        """Begin a file, refusing what it cannot hold. `stored` is `specs` in writing order."""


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
