"""`follow`: a log's rows, as they are committed."""

import os
from functools import partial
from pathlib import Path
from typing import Self, TypeAlias

from .._api import DeviceChoice, DeviceLike, Handle, Operation, ProactorPool
from .._core import whole_number
from .._engine import place_columns
from .._io import Access, local_path
from .._log import Tail, log_folder
from .._runtime import (
    Cancelled,
    FifoLock,
    Future,
    Place,
    cancel_and_wait,
    current_scheduler,
    pace,
    wait_or_cancel,
)
from ._columns import Tensors

Step: TypeAlias = tuple[int, Tensors]


class Follower(Handle):
    """Gives `(offset, batch)` for ever, with `async for`; get one from `follow`.

    A cancelled step loses nothing. Closing it from another task ends the iteration.
    """

    _kind = "follower"

    def __init__(
        self, _operation: Operation, _path: str, _start: int | None, _most: int, _device: DeviceLike
    ) -> None:
        super().__init__(_operation)
        folder = log_folder(Path(_path), Access(None, None), _operation.proactor)
        self._tail, self._most, self._choice = Tail(folder, _start), _most, DeviceChoice(_device)
        self._mutex = FifoLock()
        self._next: Future[Step | None] | None = None

    async def _open(self) -> None:
        operation = self._operation
        operation.pool.check_open()
        self._destination = await self._choice.open(operation)
        first = self._next = operation.start(Place.LANE, partial(self._tail.poll, self._most))
        await wait_or_cancel(first)  # a wrong offset or folder fails here

    async def _close(self, error: BaseException | None) -> None:
        try:
            await cancel_and_wait([self._next] if self._next else [])
        finally:
            await self._mutex.idle()
            self._next = None
            await self._operation.proactor.offload_shielded(self._tail.close)

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Step:
        self._check_usable()
        operation = self._operation
        async with self._mutex:
            await pace()
            while self._closed is None:
                operation.pool.check_open()
                more = partial(self._tail.next, self._most)
                work = self._next = self._next or operation.start(Place.LANE, more, background=True)
                await current_scheduler().wait(work)
                stopped = self._closed is not None or isinstance(work.error, Cancelled)
                if not stopped and (step := work.result()):
                    (offset, batch), to = step, self._destination
                    if not to.takes_as_stored:
                        [batch] = await operation.run(Place.LANE, place_columns, to, [batch])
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
    """A reader of a `ShardWriter`'s `folder` that waits for more rows, to use with `async with`.

    The writer may be in another process, and the folder may be empty or not there yet. Each step
    gives the offset of a batch's first row, and the batch. To resume, start from that offset plus
    the batch's length.

    Args:
        start: The first row's offset; None for the oldest row that is kept.
        max_rows: The most in one batch.
        device: Where batches go. Text, and the offsets of a `Ragged`, stay on the host.
        pool: As for `load`.

    Raises:
        OffsetError: Retention has removed the next row, or `start` is past the log's end.
        ChecksumError: The next rows are damaged.
    """
    if (path := local_path(folder)) is None:
        raise ValueError("the folder must be a local path")
    offset = None if start is None else whole_number("start", start, least=0)
    most = whole_number("max_rows", max_rows, least=1)
    return Follower(
        Operation("bytes_read", pool, None, None), os.fsdecode(path), offset, most, device
    )
