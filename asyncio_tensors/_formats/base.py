"""What every format gives the engine. Formats describe bytes; they never move them."""

import re
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Generator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, NamedTuple, Protocol, TypeAlias, TypeVar

from .._core import FormatError, Index, Layout, Limits, TensorSpec, quote

SNIFF_BYTES = 10
"""Enough to tell the formats apart, and no more than the shortest record of any of them."""


JSON_FAULTS = (
    ValueError, TypeError, LookupError, AttributeError, RecursionError, SyntaxError, ArithmeticError
)  # fmt: skip
"""What is raised in using parsed JSON that has another structure than expected."""

T = TypeVar("T")

Want: TypeAlias = tuple[int, int]
Reading: TypeAlias = Generator[Want, Any, T]
"""A part of a `Parser`."""
Parser: TypeAlias = Generator[Want | list[Want], Any, Index]
"""Yields an offset and a length, and is sent exactly those bytes, valid until it yields again.

A format that needs seeking may yield a list of them in ascending order, and is sent a list.
"""

Steps: TypeAlias = Generator[None, None, T]
"""Work in a format's library. It yields whenever bytes are missing."""


class LibraryFile(Protocol):
    """A source's bytes for a format's own library. A read never waits for a peer.

    Attributes:
        missing: Bytes that a read has failed for, because they must first be fetched.
        failure: The source's own latest error, which the library may have wrapped or dropped.
    """

    missing: Want | None
    failure: BaseException | None

    def read(self, offset: int, view: memoryview) -> None:
        """Fill `view`, which ends within the file. This blocks."""

    def run(self, steps: Steps[T]) -> Awaitable[T]:
        """Take the steps on the library's thread, and fetch what is `missing` between them."""

    def release(self) -> None:
        """A call of the library has got all its bytes, so they need not be kept."""


class Library(Protocol):
    """A file that the format's own library holds open. Only that file's thread may use it."""

    def __init__(self, file: LibraryFile, start: int, size: int) -> None:
        """`file` has the source's bytes from `start` to `size`."""

    def index(self, limits: Limits) -> Steps[Index]: ...

    def close(self) -> None: ...


@dataclass(frozen=True, slots=True)
class WriteOptions:
    """How the caller wants a file written."""

    metadata: Mapping[str, str] = field(default_factory=dict)
    checksum: bool = False
    compress: bool = False
    layout: str | None = None


class Record(NamedTuple):
    """How to write one tensor: `prefix`, then `inner`, then its values.

    Attributes:
        needs_crc: `Encoder.seal` must be told of `inner` and the values.
        deflated: They are compressed.
        back_at: They belong at this earlier offset, in room that was left for them.
    """

    prefix: bytes
    layout: Layout
    inner: bytes = b""
    needs_crc: bool = False
    deflated: bool = False
    back_at: int | None = None


class Encoder(ABC):
    """Gives the bytes that go around the tensors of one file.

    Making one refuses what the file cannot hold, and may block. With `any_order`, the tensors are
    all at hand, and the encoder chooses their order.

    Attributes:
        order: The tensors as they must be written, where they were declared.
        needs_two_passes: A target that cannot seek needs a first pass without output.
        shrinks: The file may be smaller than its tensors.
        bare: Native values in C order are written as they are, with nothing between them.
        seals_later: `seal` adds no bytes, so later tensors may be written before it is called.
    """

    needs_two_passes = shrinks = bare = seals_later = False

    def __init__(
        self, specs: Sequence[TensorSpec] | None, options: WriteOptions, *, any_order: bool
    ) -> None:
        self.order = specs
        for spec in specs or ():
            self.check(spec)

    def check(self, spec: TensorSpec) -> None:  # noqa: B027
        """Raise if the file cannot hold this tensor."""

    def start(self, *, rewritable: bool) -> bytes:
        """What comes first. Raises if the format must seek, and the target cannot."""
        return b""

    @abstractmethod
    def record(self, spec: TensorSpec, position: int, *, fortran: bool) -> Record:
        """How to write a tensor.

        `fortran` says how the values lie in memory. This changes no state.
        """

    def seal(self, spec: TensorSpec, record: Record, position: int, crc: int, stored: int) -> bytes:
        """What follows a tensor whose record began at `position`, and took `stored` bytes."""
        return b""

    def finish(self, position: int) -> tuple[bytes, list[tuple[int, bytes]]]:
        """What comes last, and the earlier bytes that are now to be replaced."""
        return b"", []


class Format:
    name: ClassVar[str]
    signature: ClassVar[re.Pattern[bytes]]
    """Matches the start of its data, given `SNIFF_BYTES` bytes or all that there are."""
    encoder: ClassVar[type[Encoder]]
    """Begins a file, if the format is `writable`."""
    library: ClassVar[type[Library]]
    """Opens a file, if the format `has_library`."""
    suffixes: ClassVar[tuple[str, ...]] = ()
    repeats: ClassVar[bool] = False
    """Whether a file is a sequence of records, each a header and one tensor."""
    stores_names: ClassVar[bool] = True
    needs_specs: ClassVar[bool] = False
    """Whether writing needs every tensor's spec before the first one's values."""
    shardable: ClassVar[bool] = False
    """Whether a folder of its files may be one checkpoint, through an index."""
    needs_seeking: ClassVar[bool] = False
    """Whether it can be read only from a source that seeks."""
    has_library: ClassVar[bool] = False
    """Whether `library` gives its header, rather than `parse`."""
    options: ClassVar[tuple[str, ...]] = ()
    """The fields of `WriteOptions` that it honours."""
    later_starts: ClassVar[Sequence[int]] = ()
    """Where else it may be recognised, behind bytes that are the user's own."""

    def recognises(self, head: bytes) -> bool:
        return self.signature.match(head) is not None

    def parse(self, start: int, size: int | None, limits: Limits) -> Parser:
        """Read the header of the record at `start`, in a source that ends at `size`."""
        raise NotImplementedError

    def parse_cached(self, data: memoryview, limits: Limits) -> tuple[int, Layout] | None:
        """The header's length and meaning, if `data` begins with one that needs no parsing."""
        return None

    def other_parts(self, name: str, index: Index) -> list[str]:
        """If the file of this name is the first part of a split one, the names of the rest."""
        return []

    @property
    def writable(self) -> bool:
        return hasattr(self, "encoder")

    def declared(self, specs: Sequence[TensorSpec] | None) -> Sequence[TensorSpec]:
        return declared(self.name, specs)


def declared(format: str, specs: Sequence[TensorSpec] | None) -> Sequence[TensorSpec]:
    if specs is None:
        raise ValueError(
            f"{format} lists every tensor before the first one's values; "
            "pass specs=[TensorSpec(name, dtype, shape), ...]"
        )
    return specs


def utf8(text: str) -> bytes:
    try:
        return text.encode()
    except UnicodeEncodeError:
        raise ValueError(f"{quote(text)} is not valid Unicode") from None


def unstorable(format: str, spec: TensorSpec) -> FormatError:
    dtype = quote(str(spec.dtype))
    return FormatError(f"{format} cannot store the dtype {dtype} of tensor {quote(spec.name)}")
