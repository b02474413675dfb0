"""`open_reader`: the consumer's side of a `ReadAhead`."""

from collections.abc import Awaitable, Callable, Mapping
from contextlib import AsyncExitStack, suppress
from functools import partial
from threading import get_ident
from time import perf_counter
from typing import Any, Self

from .._core.arguments import whole_number
from .._core.dtypes import Array
from .._core.errors import EndOfTensors, TensorIOError
from .._core.limits import Limits
from .._core.spec import TensorSpec
from .._core.text import quote
from .._devices.operands import Operand, operand
from .._formats.base import Extent, Layout
from .._runtime.futures import Withdrawn
from .._runtime.homes import current_home
from .._runtime.pacing import Pacer
from .._runtime.tasks import Task, Turns, stop, wait
from .._streams.base import Source
from .._streams.opener import Opener
from .._streams.remote import Access
from .._streams.resolve import resolve_source
from .._transfer.placement import mismatch
from .._transfer.read_ahead import ReadAhead, cost
from .._transfer.records import Records
from .._transfer.runs import Run
from .call import Call
from .copying import allocate, copy_operands
from .devices import DeviceChoice, DeviceLike
from .handle import Handle
from .load import SourceLike, expected_format
from .pool import ProactorPool
from .progress import Progress
from .stacking import Stack

READ_AHEAD_BYTES = 16 << 20


class Reader(Handle):
    """Gives a source's tensors front to back. Calls from several tasks take turns.

    A cancelled call loses nothing: the next goes on with that tensor. The exception is a
    `read(out=...)` that had begun to move values, which breaks the reader. A tensor that is
    refused, for its dtype or a limit, stays next until `skip` passes over it.
    """

    _kind = "reader"

    def __init__(
        self,
        _call: Call,
        _opener: Opener[Source],
        _device: DeviceLike,
        _format: str | None,
        _budget: int,
    ) -> None:
        super().__init__()
        self._call = _call
        self._opener = _opener
        self._choice = DeviceChoice(_device)
        self._format = expected_format(_format)
        self._budget = _budget
        self._turns = Turns()
        self._pacer = Pacer()
        self._thread: int | None = None
        self._task: Task[Any] | None = None

    async def _open(self) -> None:
        call = self._call
        call.pool.check_open()
        await current_home().checkpoint()
        destination = await self._choice.open(call)
        source = await self._opener.open(call.proactor)
        records = Records(call.transfer(), source, self._format, frugal=False)
        self._ahead = ReadAhead(records, destination, self._budget, call.signal)
        self._position = source.start

    async def _close(self, error: BaseException | None) -> None:
        self._thread = None
        ahead = self._ahead
        self._call.signal.fire()
        async with AsyncExitStack() as steps:  # each is taken even if one before it is interrupted
            steps.push_async_callback(self._call.finish_report, complete=error is None)
            steps.push_async_callback(ahead.records.aclose)
            steps.callback(self._forget)
            steps.push_async_callback(ahead.records.transfer.aclose)
            steps.push_async_callback(self._stop_task)  # one that a blocking caller just started
            steps.push_async_callback(self._turns.idle)
            steps.push_async_callback(self._stop_task)

    async def _stop_task(self) -> None:
        await stop([self._task] if self._task else [])

    def _forget(self) -> None:
        ready = self._ahead.ready
        if ready:
            self._position = ready[0].start + ready[0].taken * ready[0].stride
        self._ahead.records.opened.position = self._position
        ready.clear()

    def _start(self, work: Callable[[], Awaitable[None]]) -> Task[None]:
        self._check_usable()
        task = self._task = self._call.start(work, tied=self._opener.tied, background=True)
        if self._closed is not None:  # by another thread, since the check
            task.cancel()
        return task

    async def _front(
        self, *, eager: bool, glance: bool = False, alike: Layout | None = None
    ) -> Run | Extent | None:
        """The next tensor, or None at the end.

        It is a complete run if `eager`. Else it may be just an extent, and then no task is
        running, unless a `glance` at it was all that was asked for. With `alike`, a header of
        another dtype or shape counts as the end.
        """
        ahead, call = self._ahead, self._call
        ahead.eager = eager
        await self._pacer.step()
        mine = None
        while True:
            woken = call.signal.arm()
            self._check_usable()
            self._thread = get_ident()
            # Read in this order, these are consistent whatever the task does meanwhile.
            idle = self._task is None or self._task.done
            upcoming = ahead.upcoming
            if call.meter.done:
                call.report()
            if ahead.ready:
                run = ahead.ready[0]
                if run.ready is not None and not glance:
                    await self._await_device(run)
                return run
            if idle and ahead.failure is not None:
                call.pool.check_open()
                raise ahead.failure
            if upcoming is not None and not eager and (idle or glance):
                return upcoming
            if upcoming and alike and upcoming.layout[:2] != alike[:2]:
                return None
            if idle and ahead.ended:
                return None
            if idle:
                if mine is not None:
                    mine.result()
                mine = self._start(ahead.fill)
            await wait(woken)

    async def _await_device(self, run: Run) -> None:
        assert run.ready is not None
        try:
            await self._ahead.records.transfer.device(run.ready)
        finally:
            if run.ready.done:
                self._check_usable()
        run.ready = None

    async def _next(self, *, eager: bool, glance: bool = False) -> Run | Extent:
        front = await self._front(eager=eager, glance=glance)
        if front is None:
            raise EndOfTensors(f"{self._ahead.records.source.label}: there are no more tensors")
        return front

    def _advance(self, run: Run, count: int) -> None:
        run.taken += count
        if run.taken < run.count:
            return
        ahead = self._ahead
        ahead.ready.popleft()
        ahead.consumed += cost(run)
        self._position = run.start + run.count * run.stride
        task = self._task
        if (
            ahead.eager
            and ahead.produced - ahead.consumed <= ahead.budget // 2
            and ahead.budget
            and task is not None
            and task.done
            and task.error is None
            and not ahead.ended
            and ahead.failure is None
            and self._closed is None
        ):
            with suppress(RuntimeError):  # a closed pool is reported when its work is needed
                self._start(ahead.fill)

    def _take_if_ready(self) -> tuple[str, Array] | None:
        """The way of most small records: no wait, no lock, and a checkpoint only when it is due."""
        if get_ident() != self._thread or self._turns.line or perf_counter() > self._pacer.deadline:
            return None
        ready = self._ahead.ready
        if not ready or (run := ready[0]).ready is not None or run.borrowed:
            return None
        item = run.item(run.taken)
        self._advance(run, 1)
        return item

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
                raise EndOfTensors(f"{self._ahead.records.source.label}: there are no more tensors")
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
                ahead.failure = TensorIOError(
                    f"{ahead.records.source.label}: the reader is broken, because reading tensor "
                    f"{quote(extent.name)} into an array was cancelled part-way"
                )
            if isinstance(error, Withdrawn):
                self._check_usable()
            raise
        self._position = ahead.records.boundary

    async def peek(self) -> TensorSpec:
        """The next tensor's spec, as soon as its header is here. The tensor stays next."""
        self._check_usable()
        async with self._turns:
            front = await self._next(eager=False, glance=True)
            if isinstance(front, Run):
                return TensorSpec(front.next_name, *front.layout[:2])
            if front.refusal is not None:
                self._ahead.records.check(front)
            return TensorSpec(front.name, *front.layout[:2])

    async def skip(self) -> None:
        """Pass over the next tensor."""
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

    On closing, a stream that can seek is left at the first record that was not handed out.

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
    )
