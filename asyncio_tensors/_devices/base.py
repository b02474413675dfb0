"""What the engine needs of a device. Everything here blocks unless it says otherwise."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from .._core import Array, CastError, DeviceError, DType, Layout, Shape, Span
from .._native import Cast, Driver
from .._runtime import Workers

Copy: TypeAlias = tuple[Span, Span] | tuple[Span, Span, Cast]
"""A target and a source, of one shape. For a cast, they are spans of elements."""
Copies: TypeAlias = Sequence[Copy]


Fence: TypeAlias = Callable[[], object]
"""Blocks until some work on a device is over, and raises its failure. Call it once."""


class Consumer(NamedTuple):
    """The framework stream that will use a result, and the allocator of the thread that asked."""

    stream: Any = None
    allocator: Any = None


class Stream(ABC):
    """Copies that one device makes in order. One library thread at a time may use it.

    Attributes:
        handles: What its device's driver calls it, and two events that are for that driver.
    """

    handles = (0, 0, 0)

    @abstractmethod
    def copy(self, copies: Copies) -> None:
        """Queue them. Their memory must stay until a later fence, or `close`, has returned."""

    @abstractmethod
    def record(self) -> Fence:
        """A fence behind all that is queued."""

    @abstractmethod
    def close(self) -> None:
        """Wait until the device has stopped, even after a failure, and then raise that."""

    def put_back(self) -> None:  # noqa: B027
        """Instead of `close`, where all its work is known to be over. This does not block."""

    def follow(self, producer: object) -> None:  # noqa: B027
        """Put later copies behind all that is queued on a framework's stream."""

    def abandon(self) -> None:  # noqa: B027
        """From any thread: skip the copies that have not begun, where that is possible."""


class DeviceBackend(ABC):
    """One device.

    Attributes:
        staged: Bytes reach its memory only through the ring.
        pinned: Its memory is on the host, and a GPU can copy straight to and from it.
        instant: Allocating is quick enough for a loop.
        alignment: That of arrays which share an allocation, in bytes.
        driver: How the core copies runs of bytes to it. Without one, it calls back a `Stream`.
        gpu: Its CUDA ordinal.
        node: The NUMA node that it is attached to.
    """

    name: str
    staged = True
    pinned = False
    instant = True
    alignment = 16
    driver: Driver | None = None
    gpu: int | None = None
    node: int | None = None

    def device_dtype(self, dtype: DType) -> DType:
        """The dtype that values of `dtype` have here. This does not block."""
        return dtype

    @abstractmethod
    def empty(
        self, shape: Shape, dtype: DType, consumer: Consumer, strides: Shape | None = None
    ) -> Array:
        """A new array, whose memory belongs to `consumer`."""

    def reserve(self, sizes: Sequence[int], consumer: Consumer) -> None:  # noqa: B027
        """Say that arrays of these many bytes are about to be made."""

    def views(self, block: Array, places: Iterable[tuple[Layout, int]]) -> list[Array]:
        """Arrays at these offsets in an array of bytes. This does not block."""
        return [
            np.ndarray(shape, dtype, block, offset, None, "F" if fortran else "C")
            for (dtype, shape, _, fortran), offset in places
        ]

    def fence(self, producer: object) -> Fence | None:
        """A fence behind all that is queued on a framework's stream, or None if that is idle."""
        return None

    @abstractmethod
    def stream(self, threads: Workers) -> Stream: ...

    def spare_stream(self, threads: Workers) -> Stream | None:
        """A stream, if getting one does not block."""
        return self.stream(threads)

    def driver_error(self, code: int) -> Exception:
        """The error to report for a code that its driver gave. This does not block."""
        return DeviceError(f"{self.name}: its driver gave the error {code}")

    def pin(self, span: Span) -> Callable[[], None]:
        """For a GPU: page-lock host memory, and give the function that undoes that."""
        raise NotImplementedError

    def may_be_pinned(self, span: Span) -> bool:
        """Whether both ends of some host memory are pinned. If its middle is not, a copy fails."""
        return False

    def call(self, function: Callable[[], object]) -> None:
        """Run the user's function, and wait for what it gives the device to do."""
        function()

    def warm_up(self) -> None:  # noqa: B027
        """Do now what would slow the first transfer."""

    def explain(self, error: Exception) -> Exception:
        """The error to report for a failure of this device."""
        if isinstance(error, (DeviceError, CastError)):
            return error
        failure = DeviceError(f"{self.name}: {type(error).__name__}: {error}")
        failure.__cause__ = error
        return failure


def strided_bytes(shape: Shape, dtype: DType, strides: Shape | None) -> int:
    """The size of the allocation behind a C-order array whose rows may be padded."""
    if strides and all(shape):
        return max(size * stride for size, stride in zip(shape, strides, strict=True))
    return math.prod(shape) * dtype.itemsize
