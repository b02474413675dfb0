"""`open_reader`."""

from collections.abc import Mapping
from functools import partial
from typing import Any, Self

from .._core.arguments import whole_number
from .._core.dtypes import Array
from .._core.errors import TensorIOError
from .._core.limits import Limits
from .._core.spec import TensorSpec
from .._devices.operands import Operand, operand
from .._formats.base import Extent, Layout
from .._runtime.futures import Withdrawn
from .._runtime.tasks import wait
from .._streams.remote import Access
from .._streams.resolve import resolve_source
from .._transfer.gate import Gate
from .._transfer.placement import mismatch
from .._transfer.read_ahead import cost, reading_into
from .._transfer.runs import Run
from .call import Call
from .consumer import Consumer
from .copying import allocate, copy_operands
from .devices import DeviceLike
from .load import SourceLike
from .pool import ProactorPool
from .progress import Progress
from .stacking import Stack

READ_AHEAD_BYTES = 16 << 20


class Reader(Consumer):
    """Gives a source's tensors front to back; get one from `open_reader`.

    `async for name, array in reader` reads them all. Calls from several tasks take turns.

    A cancelled call loses nothing: the next goes on with that tensor. The exception is a
    `read(out=...)` that had begun to move values, which breaks the reader. A tensor that is
    refused, for its dtype or a limit, stays next until `skip` passes over it.
    """

    async def _read_new(self) -> tuple[str, Array] | None:
        self._check_usable()
        async with self._turns:
            run = await self._front(eager=True)
            if not isinstance(run, Run):
                return None
            name, array = run.item(run.taken)
            if run.borrowed:
                array = await self._own_copy(array)
            self._advance(run, 1)
            return name, array

    async def _own_copy(self, array: Array) -> Array:
        layout = Layout(array.dtype, array.shape, array.nbytes)
        destination = self._ahead.destination
        result = await allocate(self._call, destination, layout)
        await copy_operands(self._call, destination.own(result), destination.own(array))
        return result

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> tuple[str, Array]:
        item = self._take_if_ready() or await self._read_new()
        if item is None:
            raise StopAsyncIteration
        return item

    async def read(self, out: Array | None = None) -> tuple[str, Array]:
        """The next tensor's name and values. Raises `EndOfTensors` at a clean end.

        Args:
            out: An array to fill. If it does not match, the tensor stays next.
        """
        if out is None:
            item = self._take_if_ready() or await self._read_new()
            if item is None:
                raise self._no_more()
            return item
        self._check_usable()
        target = operand(out, "out", writable=True)
        async with self._turns:
            await self._call.locate(
                [target], self._ahead.destination if self._choice.given else None
            )
            front = await self._next(eager=False)
            name = front.next_name if isinstance(front, Run) else front.name
            if isinstance(front, Extent):
                self._ahead.records.check(front)
            if fault := mismatch(target, name, front.layout.dtype, front.layout.shape):
                raise ValueError(f"{self._ahead.records.source.label}: {fault}")
            if isinstance(front, Run):
                values = self._ahead.destination.own(front.item(front.taken)[1])
                await copy_operands(self._call, target, values)
                self._advance(front, 1)
            else:
                await self._read_into(front, target)
            return name, out

    async def _read_into(self, extent: Extent, out: Operand) -> None:
        ahead = self._ahead
        try:
            # Until the first byte is here, the wait goes on by itself and cancelling is harmless.
            if extent.layout.nbytes and ahead.records.source.size is None:
                await wait(self._start(partial(ahead.buffer, extent, 1)))
            await self._call.join(self._start(partial(ahead.read_into, extent, out)))
        except BaseException as error:
            if ahead.upcoming is None and ahead.failure is None:
                ahead.interrupted(reading_into(extent))
            if isinstance(error, Withdrawn):
                self._check_usable()
            raise
        self._position = ahead.records.boundary

    async def peek(self) -> TensorSpec:
        """The next tensor's spec, as soon as its header is here. The tensor stays next.

        Raises `EndOfTensors` at a clean end.
        """
        self._check_usable()
        async with self._turns:
            front = await self._next(eager=False, glance=True)
            if isinstance(front, Run):
                return TensorSpec(front.next_name, *front.layout[:2])
            if front.refusal is not None:
                self._ahead.records.check(front)
            return TensorSpec(front.name, *front.layout[:2])

    async def skip(self) -> None:
        """Pass over the next tensor. Raises `EndOfTensors` if there is none."""
        self._check_usable()
        async with self._turns:
            front = await self._next(eager=False)
            if isinstance(front, Run):
                self._advance(front, 1)
            else:
                self._ahead.upcoming = None
                self._ahead.records.drop()
                self._position = self._ahead.records.boundary

    async def read_stack(self, n: int) -> Array:
        """The next `n` tensors along a new first axis.

        There are fewer if the dtype or shape changes, or the source ends or fails; the next call
        then raises `EndOfTensors` or the error.
        """
        n = whole_number("n", n, least=1)
        self._check_usable()
        async with self._turns:
            run = await self._next(eager=True)
            assert isinstance(run, Run)
            if run.count - run.taken >= n and not run.borrowed and not run.layout.fortran:
                rows = run.rows(n)
                self._advance(run, n)
                return rows
            size = self._ahead.records.source.size
            most = None if size is None else (size - run.start) // max(1, run.layout.nbytes)
            stack = Stack(self._call, self._ahead.destination, run.layout, n, most)
            try:
                more: Run | None = run
                del run
                while more is not None:
                    self._advance(more, await stack.add(more))
                    more = None if stack.full else await self._more_like(more.layout)
                return await stack.result()
            except BaseException:
                returned = stack.give_back()
                self._ahead.consumed -= sum(map(cost, returned))
                self._ahead.ready.extendleft(reversed(returned))
                raise

    async def _more_like(self, layout: Layout) -> Run | None:
        try:
            front = await self._front(eager=True, alike=layout)
        except Exception as error:
            if error is self._ahead.failure or isinstance(error, TensorIOError):
                return None
            raise
        return front if isinstance(front, Run) and front.layout[:2] == layout[:2] else None


def open_reader(
    source: SourceLike,
    *,
    device: DeviceLike = None,
    read_ahead: int = READ_AHEAD_BYTES,
    headers: Mapping[str, str] | None = None,
    storage_options: Mapping[str, Any] | None = None,
    format: str | None = None,
    limits: Limits | None = None,
    pool: ProactorPool | None = None,
    progress: Progress = None,
) -> Reader:
    """A reader of `source`, to use with `async with`. It needs no seeking.

    On closing, a stream that can seek is left at the first record that was not handed out. The
    arguments that are not listed here are those of `load`.

    Args:
        read_ahead: Decoding runs ahead of the consumer until this many bytes are waiting.
    """
    budget = whole_number("read_ahead", read_ahead, least=0)
    return Reader(
        Call("bytes_read", pool, limits, progress),
        resolve_source(source, Access(headers, storage_options)),
        device,
        format,
        budget,
        Gate(),
    )
