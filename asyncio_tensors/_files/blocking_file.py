"""A source as a blocking file, for a library that reads for itself on a thread."""

import io
from collections import OrderedDict
from contextvars import Context
from functools import partial
from typing import Any

from .._core import copy_bytes
from .._io import RangeSource, StoreSource
from .._runtime import Cancelled, Future, LoopScheduler, Task, block, current_scheduler

_BLOCK_BYTES = 64 << 10
_CACHED_BLOCKS = 64


class BlockingFile(io.RawIOBase):
    """Make it where `source` is driven.

    Attributes:
        failure: The source's own error, which the library may have wrapped or dropped.
    """

    def __init__(self, source: RangeSource) -> None:
        self.failure: BaseException | None = None
        self._source = source
        self._size = source.size - source.start
        self._scheduler = current_scheduler()
        self._position = 0
        self._blocks: OrderedDict[int, memoryview] = OrderedDict()
        self._task: Future[None] | None = None
        self._stopped = False

    def stop(self) -> None:
        """From any thread: make this read and all later ones fail."""
        self._stopped = True
        if self._task is not None:
            self._task.cancel()

    def seek(self, offset: int, whence: int = 0) -> int:
        self._position = offset + (0, self._position, self._size)[whence]
        return self._position

    def _fetch(self, offset: int, view: memoryview) -> None:
        source, ranges = self._source, [(self._source.start + offset, view)]
        if isinstance(source, StoreSource):
            if self._stopped:
                raise Cancelled
            source.store.read(ranges)
            return
        read, loop = partial(source.read_ranges, ranges, 0), self._scheduler
        task = self._task = Task(read, Context())
        if self._stopped:
            raise Cancelled
        if isinstance(loop, LoopScheduler):
            loop.post(partial(task.start, loop))
        else:
            source.proactor.start(task)
        block(task)

    def _block(self, index: int) -> memoryview:
        data = self._blocks.pop(index, None)
        if data is None:
            data = memoryview(bytearray(min(_BLOCK_BYTES, self._size - index * _BLOCK_BYTES)))
            self._fetch(index * _BLOCK_BYTES, data)
        self._blocks[index] = data
        if len(self._blocks) > _CACHED_BLOCKS:
            self._blocks.popitem(last=False)
        return data

    def readinto(self, buffer: Any) -> int:
        view = rest = memoryview(buffer).cast("B")[: max(0, self._size - self._position)]
        self.failure = None
        try:
            if len(view) >= _BLOCK_BYTES:
                self._fetch(self._position, view)
            while rest and len(view) < _BLOCK_BYTES:
                index, start = divmod(self._position + len(view) - len(rest), _BLOCK_BYTES)
                piece = self._block(index)[start : start + len(rest)]
                copy_bytes(rest[: len(piece)], piece)
                rest = rest[len(piece) :]
        except BaseException as error:
            self.failure = error
            raise
        self._position += len(view)
        return len(view)
