"""Serves a format's own library, such as h5py, the bytes of a source.

The library's thread reads a local source itself. Any other is fetched between two of its calls, so
that the thread never waits for a peer, and a cancelled call can wait for it to leave the library.
"""

from collections import OrderedDict
from contextlib import AsyncExitStack
from typing import TypeVar

from .._core import Index, view_of
from .._engine import Transfer
from .._formats import Format, Steps, Want
from .._io import LocalSource, RangeSource
from .._native import copy_bytes
from .._runtime import SerialExecutor, scratch, wait_or_cancel, wait_shielded
from .headers import with_source_name

T = TypeVar("T")

_BLOCK_BYTES = 64 << 10
_CACHED_BLOCKS = 64


def _cover(want: Want, size: int) -> Want:
    """What to fetch for a read: whole blocks around a small one."""
    offset, nbytes = want
    if nbytes >= _BLOCK_BYTES:
        return want
    start, end = offset - offset % _BLOCK_BYTES, offset + nbytes
    return start, min(end + -end % _BLOCK_BYTES, size) - start


class SourceFile:
    """The formats' `LibraryFile`."""

    def __init__(self, source: RangeSource) -> None:
        self.missing: Want | None = None
        self.failure: BaseException | None = None
        self.executor = SerialExecutor(source.proactor.waiters)
        self._source = source
        self._size = source.size - source.start
        self._blocks: OrderedDict[int, memoryview] = OrderedDict()
        self._held: dict[Want, memoryview] = {}  # all that the current call has read so far

    def release(self) -> None:
        self._held.clear()

    def _keep(self, want: Want, fetched: memoryview) -> None:
        if want[1] >= _BLOCK_BYTES:
            self._held[want] = fetched
            return
        for at in range(0, len(fetched), _BLOCK_BYTES):
            self._blocks[(want[0] + at) // _BLOCK_BYTES] = fetched[at : at + _BLOCK_BYTES]
        self._from_blocks(want)
        while len(self._blocks) > _CACHED_BLOCKS:
            self._blocks.popitem(last=False)

    def _from_blocks(self, want: Want) -> memoryview | None:
        offset, nbytes = want
        numbers = range(offset // _BLOCK_BYTES, (offset + nbytes - 1) // _BLOCK_BYTES + 1)
        if nbytes >= _BLOCK_BYTES or any(number not in self._blocks for number in numbers):
            return None
        data = b""
        for number in numbers:
            self._blocks.move_to_end(number)
            data += self._blocks[number][max(0, offset - number * _BLOCK_BYTES) :][
                : nbytes - len(data)
            ]
        held = view_of(data)
        if not isinstance(self._source, LocalSource):
            self._held[want] = held
        return held

    def read(self, offset: int, view: memoryview) -> None:
        if not view:
            return
        source, want = self._source, (offset, len(view))
        data = self._held.get(want) or self._from_blocks(want)
        if data is None:
            if not isinstance(source, LocalSource):
                self.missing = self.missing or want
                raise BlockingIOError
            start, nbytes = _cover(want, self._size)
            fetched = view if len(view) >= _BLOCK_BYTES else view_of(bytearray(nbytes))
            try:
                source.read_blocking([(source.start + start, fetched)])
            except BaseException as error:
                self.failure = error
                raise
            if fetched is view:
                return
            self._keep(want, fetched)
            data = fetched[offset - start :][: len(view)]
        copy_bytes(view, data)

    def _resume(
        self, steps: Steps[T], held: dict[Want, memoryview], fetched: tuple[Want, memoryview] | None
    ) -> Want | list[T]:
        """The bytes that are missing, or the result."""
        self._held, self.missing, self.failure = held, None, None
        try:
            if fetched is not None:
                self._keep(*fetched)
            next(steps)
        except StopIteration as stop:
            return [stop.value]
        finally:
            self._held = {}
        assert self.missing is not None
        return self.missing

    async def run(self, steps: Steps[T]) -> T:
        held: dict[Want, memoryview] = {}
        source, submit, fetched = self._source, self.executor.submit, None
        try:
            while True:
                step = await wait_or_cancel(submit(self._resume, steps, held, fetched))
                if isinstance(step, list):
                    return step[0]
                offset, nbytes = _cover(step, self._size)
                fetched = step, scratch(nbytes)
                await source.read_ranges([(source.start + offset, fetched[1])], 0)
        except BaseException:
            await wait_shielded(submit(steps.close))  # its handles are dropped on that thread
            raise


async def library_header(
    transfer: Transfer, source: RangeSource, format: Format, cleanup: AsyncExitStack
) -> Index:
    """The index from the format's own library. `cleanup` closes that."""
    file = SourceFile(source)
    library = format.library(file, source.start, source.size)
    cleanup.push_async_callback(lambda: wait_shielded(file.executor.submit(library.close)))
    with with_source_name(source):
        return await file.run(library.index(transfer.limits))
