"""The one place where the owner of a connection has a say in how a reader takes from it."""

from collections.abc import Callable
from contextlib import AbstractAsyncContextManager, nullcontext

from .._core.dtypes import HostArray
from .._formats.base import Layout
from .._runtime.pacing import Pacer
from .cursor import BUFFER_BYTES, Cursor


class Gate:
    """This one lets everything through. Marks are values of `ReadAhead.consumed`.

    Attributes:
        window: The most that is read into the buffer at once.
        earnest: How many bytes of a large tensor must have come before `admit` is asked.
        watchable: Whether it has `watch` and `receive_now`.
        pacer: For all who decode from the source.
    """

    window = BUFFER_BYTES
    earnest = 0
    watchable = False

    def __init__(self) -> None:
        self.pacer = Pacer()

    async def next_record(self, cursor: Cursor) -> bool:
        """Called where a record would begin. False ends the source there."""
        return True

    def admit(self, nbytes: int, mark: int) -> AbstractAsyncContextManager[None]:
        """Around the reading of a large tensor, which has been handed out at `mark`."""
        return nullcontext()

    def host_array(self, layout: Layout) -> HostArray | None:
        """Memory for a large tensor that was admitted, if the usual kind will not do."""
        return None

    def count(self, tensors: int, nbytes: int) -> None:
        """These have been read whole."""

    def release(self, mark: float) -> None:
        """The consumer is done with the tensors up to `mark`."""

    def set_wanted(self, wanted: bool) -> None:
        """Whether the consumer is waiting for a tensor."""

    async def watch(self, arrived: Callable[[], bool]) -> None:
        """On the consumer's loop, between records: call `arrived` whenever there is input.

        It ends when `arrived` returns False, or sooner if `next_record` has something to decide.
        """
        raise NotImplementedError

    def receive_now(self, view: memoryview) -> int:
        """As the source's `readinto`, but it raises `BlockingIOError` in place of waiting."""
        raise NotImplementedError
