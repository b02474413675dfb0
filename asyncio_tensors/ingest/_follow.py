"""`follow`: a log's rows, as they are committed."""

import os
import threading
from typing import Self, TypeAlias

from .._api import DeviceChoice, DeviceLike, Handle, Operation, ProactorPool
from .._core import whole_number
from .._engine import Transfer, place_columns
from .._files import Tail
from .._io import local_path
from .._runtime import FifoLock, Future, Place, all_done, pace, wait_detached, wait_shielded
from ._bounds import Tensors

_POLL_SECONDS = 0.004

Step: TypeAlias = tuple[int, Tensors]


class Follower(Handle):
    """Gives `(offset, batch)` for ever, with `async for`; get one from `follow`.

    A cancelled step loses nothing. Closing it from another task ends the iteration.
    """

    _kind = "follower"

    def __init__(self, _operation: Operation, _tail: Tail, _most: int, _device: DeviceLike) -> None:
        super().__init__(_operation)
        self._tail, self._most, self._choice = _tail, _most, DeviceChoice(_device)
        self._mutex = FifoLock()
        self._stop = threading.Event()
        self._next: Future[Step | None] | None = None

    async def _open(self) -> None:
        operation = self._operation
        operation.pool.check_open()
        self._destination = await self._choice.open(operation)
        first = self._next = operation.proactor.waiters.submit(self._tail.poll, self._most)
        await wait_shielded(first)  # a wrong offset or folder fails here

    async def _close(self, error: BaseException | None) -> None:
        self._stop.set()
        try:
            await wait_shielded(all_done([self._next] if self._next else []))
        finally:
            await self._mutex.idle()
            self._next = None

    def _wait_for_rows(self) -> Step | None:
        while not self._stop.is_set():
            self._operation.pool.check_open()
            if (step := self._tail.poll(self._most)) is not None:
                return step
            self._stop.wait(_POLL_SECONDS)
        return None

    async def _upload(self, transfer: Transfer, batch: Tensors) -> Tensors:
        return (await place_columns(transfer, self._destination, [batch]))[0]

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Step:
        self._check_usable()
        operation = self._operation
        async with self._mutex:
            await pace()
            while not self._stop.is_set():
                self._next = self._next or operation.proactor.waiters.submit(self._wait_for_rows)
                if (step := await wait_detached(self._next)) is not None:
                    offset, batch = step
                    if not self._destination.takes_as_stored:
                        batch = await operation.run(Place.LANE, self._upload, batch)
                    self._next = None
                    return offset, batch
                self._next = None
        raise StopAsyncIteration


def follow(
    folder: str | os.PathLike[str],
    *,
    start: int | None = 0,
    max_rows: int = 1024,
    device: DeviceLike = None,
    pool: ProactorPool | None = None,
) -> Follower:
    """A reader of a `ShardWriter`'s folder that waits for more rows, to use with `async with`.

    The writer may be in another process, and the folder may be empty or not there yet. Each step
    gives the offset of a batch's first row, and the batch. To resume, start from that offset plus
    the batch's length.

    Args:
        start: The first row's offset; None for the oldest row that is kept.
        max_rows: The most in one batch.
        device: Where batches go. Text, and the offsets of a `Ragged`, stay on the host.
        pool: As for `load`.

    Raises:
        OffsetError: Retention has removed the next row.
    """
    path = os.fsdecode(local_path(folder) or folder)
    if "://" in path:
        raise ValueError("the folder must be local, not a URL")
    offset = None if start is None else whole_number("start", start, least=0)
    most = whole_number("max_rows", max_rows, least=1)
    tail = Tail(os.path.expanduser(path), offset)
    return Follower(Operation("bytes_read", pool, None, None), tail, most, device)
