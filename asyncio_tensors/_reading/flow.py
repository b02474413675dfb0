"""The hooks by which a connection applies backpressure to its reader."""

from collections.abc import Callable

from .._engine import BUFFER_BYTES, Cursor
from .._io import Inbox


class FlowControl:
    """This one lets everything through. Marks are values of `ReadAhead.consumed`.

    Attributes:
        window: The most that is read into the buffer at once.
        min_bytes_before_alloc: How much of a large tensor must have come before `borrow`.
        large_read_ahead: What the budget may grow to for large tensors, which `borrow` covers.
        watchable: Whether it has `watch` and `receive_now`.
        mixed: Messages may come, from the first record on.
    """

    window = BUFFER_BYTES
    min_bytes_before_alloc = large_read_ahead = 0
    watchable = mixed = False

    @property
    def inbox(self) -> Inbox | None:
        """Where values lie that the peer passes through shared memory, if it may."""
        return None

    @property
    def crowded(self) -> bool:
        """Whether so many large tensors are on their way that memory matters more than speed."""
        return False

    async def next_record(self, cursor: Cursor) -> bool:
        """Called where a record would begin. False ends the source there."""
        return True

    async def borrow(self, nbytes: int) -> None:
        """Wait until there is room for large tensors. `repay` follows."""

    def lend(self, nbytes: int) -> bool:
        """As `borrow`, for whatever records may come, if nothing speaks against taking them."""
        return True

    def keep(self, mark: int, nbytes: int) -> None:
        """Of what was lent, this much is in use until `mark`, and so left out of `repay`."""

    def repay(self, mark: int | None) -> None:
        """Return borrowed bytes. They are done with at `mark`; or now, if that is None."""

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
