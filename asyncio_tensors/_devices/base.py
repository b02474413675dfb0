"""What the engine needs of a device. Everything here blocks unless it says otherwise."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import TypeAlias

from .._core.dtypes import Array, DType, Shape
from .._core.errors import DeviceError
from .._core.spans import Span
from .._runtime.futures import Future, Withdrawn, finished
from .._runtime.ring import Ring
from .._runtime.workers import Lane, Workers

Copies: TypeAlias = Sequence[tuple[Span, Span]]
"""Pairs of a target and a source, of one shape."""


class Completion(Future[None]):
    __slots__ = ("_then",)

    def __init__(self, then: Callable[[], object] | None) -> None:
        super().__init__()
        self._then = then

    def report(self, failure: BaseException | None) -> None:
        then, self._then = self._then, None
        if then is not None:
            then()
        if failure is None:
            self.finish(None)
        else:
            self.fail(failure)


class Stream(ABC):
    """Work for one device, done in order on a borrowed thread. No public method waits.

    A future is done only when the device has stopped touching that work's memory, whether it
    succeeded or not. After one failure, all later work fails too.
    """

    def __init__(self, backend: "Backend", threads: Workers) -> None:
        self.last: Future[None] = finished(None)
        self._backend = backend
        self._lane = Lane(threads)
        self._failure: BaseException | None = None

    def copy(self, copies: Copies, then: Callable[[], object] | None = None) -> Future[None]:
        """`then` is called when the copies are over, before the future is done."""
        return self._enqueue(self._copy, copies, then)

    def check(self) -> None:
        if self._failure is not None:
            raise self._failure

    def follow(self, producer: object) -> Future[None]:
        """Put later work behind all that is queued on a framework's stream."""
        return self._enqueue(self._follow, producer)

    def abandon(self) -> None:
        """Skip the work that has not begun."""
        self._failure = self._failure or Withdrawn()

    def _enqueue(
        self, step: Callable[..., None], argument: object, then: Callable[[], object] | None = None
    ) -> Future[None]:
        done = self.last = Completion(then)
        job = self._lane.submit(self._issue, step, argument, done)
        if job.error is not None:  # no thread could be started
            self._failure = self._failure or job.error
            done.report(job.error)
        return done

    def _issue(self, step: Callable[..., None], argument: object, done: Completion) -> None:
        if self._failure is None:
            try:
                step(argument)
            except Exception as error:
                self._fail(error)
        self._issued(argument, done)

    def _fail(self, error: Exception) -> None:
        if self._failure is None:
            self._failure = self._backend.explain(error)

    @abstractmethod
    def _copy(self, copies: Copies) -> None: ...

    def _follow(self, producer: object) -> None:  # noqa: B027
        pass

    def _issued(self, operands: object, done: Completion) -> None:
        """Finish `done` once the device has; keep `operands` until then."""
        done.report(self._failure)


class Backend(ABC):
    """One device.

    Attributes:
        staged: Bytes reach its memory only through the ring.
        pinned: Its memory is on the host, and a GPU can copy straight to and from it.
        instant: Allocating is quick enough for a loop.
        gpu: Its CUDA ordinal.
        node: The NUMA node that it is attached to.
    """

    name: str
    staged = True
    pinned = False
    instant = True
    gpu: int | None = None
    node: int | None = None

    def holds(self, dtype: DType) -> DType:
        """The dtype that values of `dtype` have here. This does not block."""
        return dtype

    @abstractmethod
    def empty(
        self, shape: Shape, dtype: DType, consumer: object, strides: Shape | None = None
    ) -> Array:
        """A new array, whose memory belongs to the framework stream `consumer`."""

    @abstractmethod
    def stream(self, threads: Workers) -> Stream:
        """This does not block."""

    def adopt(self, ring: Ring) -> None:  # noqa: B027
        """Make `ring` fit for this device's copies."""

    def reaches(self, span: Span) -> bool:
        """Whether copies can use this host memory as it is, without the ring."""
        return False

    def call(self, function: Callable[[], object]) -> None:
        """Run the user's function, and wait for what it gives the device to do."""
        function()

    def warm_up(self) -> None:  # noqa: B027
        """Do now what would slow the first transfer."""

    def explain(self, error: Exception) -> Exception:
        """The error to report for a failure of this device."""
        if isinstance(error, DeviceError):
            return error
        failure = DeviceError(f"{self.name}: {type(error).__name__}: {error}")
        failure.__cause__ = error
        return failure


def strided_bytes(shape: Shape, dtype: DType, strides: Shape | None) -> int:
    """The size of the allocation behind a C-order array whose rows may be padded."""
    if strides and all(shape):
        return max(size * stride for size, stride in zip(shape, strides, strict=True))
    return math.prod(shape) * dtype.itemsize
