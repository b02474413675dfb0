"""`open_reader` and `Reader`: the consuming side, which takes runs from a `ReadAhead`."""

import math
from collections import deque
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Mapping
from contextlib import AsyncExitStack, suppress
from functools import partial
from time import perf_counter
from typing import Any, Self, TypeAlias

import anyio
import numpy as np

from .._core import (
    SLICE_SECONDS,
    Array,
    Casts,
    DTypes,
    EndOfTensors,
    FormatError,
    Layout,
    Limits,
    Overflow,
    StoredTensor,
    TensorIOError,
    TensorSpec,
    gil_is_contended,
    is_variable,
    quote,
    this_thread,
    trusted_spec,
    whole_number,
)
from .._devices import Operand, operand
from .._engine import mismatch
from .._formats import expected_format
from .._io import Access, Opener, Source
from .._reading import (
    READ_AHEAD_BYTES,
    FlowControl,
    Message,
    ReadAhead,
    RecordStream,
    Run,
    reading_into,
    source_opener,
)
from .._runtime import (
    Cancelled,
    FifoLock,
    Future,
    LoopScheduler,
    Place,
    cancel_and_wait,
    current_scheduler,
    pace,
    wait_detached,
)
from .devices import DeviceChoice, DeviceLike
from .handle import Handle
from .loading import SourceLike, name_list
from .operation import Operation, Progress
from .pool import ProactorPool
from .stack import Stack

_MOST_OFFERS = 1024

Undo: TypeAlias = Callable[[], None]
Offers: TypeAlias = deque[tuple[Any, Undo]]
"""Results for a blocking caller, who claims the first with one atomic `popleft`.

The next call takes back those that are left, so a caller that is interrupted loses none.
"""


class Reader(Handle):
    """Gives a source's tensors front to back; get one from `open_reader`.

    `async for name, array in reader` reads them all. Calls from several tasks take turns.

    A cancelled call loses nothing: the next goes on with that tensor. The exception is a
    `read(out=...)` that had begun to move values, which breaks the reader. A tensor that is
    refused, for its dtype or a limit, stays next until `skip` is called.
    """

    _kind = "reader"

    def __init__(
        self,
        _operation: Operation,
        _opener: Opener[Source],
        _device: DeviceLike,
        _format: str | None,
        _budget: int,
        _flow: FlowControl,
        _names: list[str] | None = None,
        _casts: Casts | None = None,
        _skip_unreadable: bool = False,
    ) -> None:
        super().__init__(_operation)
        self._names, self._casts = _names, _casts
        self._skip_unreadable = _skip_unreadable
        self._opener = _opener
        self._choice = DeviceChoice(_device)
        self._format = expected_format(_format)
        self._budget = _budget
        self._flow = _flow
        self._mutex = FifoLock()
        self._thread: object = None
        self._task: Future[Any] | None = None
        self._offers: Offers = deque()
        self._offer_count = 1
        self._opening_skips: int | None = 0  # None once a call has asked for a tensor

    async def _open(self) -> None:
        operation = self._operation
        operation.pool.check_open()
        await current_scheduler().checkpoint()
        destination = await self._choice.open(operation, self._casts)
        source = await self._opener.open(operation.proactor)
        names = None if self._names is None else set(self._names)
        records = RecordStream(
            operation.transfer(),
            source,
            self._format,
            names=names,
            skip_unreadable=self._skip_unreadable,
        )
        loop = current_scheduler()
        consumer = (loop, self._resume) if isinstance(loop, LoopScheduler) else None
        self._ahead = ReadAhead(
            records, destination, self._budget, operation.wakeup, self._flow, self._names, consumer
        )
        self._position = source.start
        piped = self._opener.place is Place.LANE and not source.local
        self._place = Place.POOL_LOOP if piped else self._opener.place

    async def _close(self, error: BaseException | None) -> None:
        self._thread = None
        ahead = self._ahead
        self._operation.wakeup.fire()
        async with AsyncExitStack() as steps:  # each is taken even if one before it is interrupted
            steps.push_async_callback(self._operation.finish_report, complete=error is None)
            steps.push_async_callback(ahead.records.aclose)
            steps.callback(self._forget)
            steps.push_async_callback(ahead.records.transfer.aclose)
            steps.push_async_callback(ahead.prefetch.aclose)
            steps.push_async_callback(self._stop_task)  # one that a blocking caller just started
            steps.push_async_callback(self._mutex.idle)
            steps.push_async_callback(self._stop_task)

    async def _stop_task(self) -> None:
        await cancel_and_wait([self._task] if self._task else [])

    def _forget(self) -> None:
        self._withdraw()
        ready = self._ahead.ready
        if ready:
            self._position = ready[0].start + ready[0].taken * ready[0].stride
        self._ahead.records.opened.position = self._position
        ready.clear()
        self._flow.release(math.inf)

    def _start(self, work: Callable[[], Awaitable[None]], *, here: bool = False) -> Future[None]:
        self._check_usable()
        task = self._task = self._operation.start(
            Place.CALLER_LOOP if here else self._place, work, background=True
        )
        if self._closed is not None:  # by another thread, since the check
            task.cancel()
        return task

    def _start_decoding(self) -> Future[None]:
        ahead = self._ahead
        task = self._start(ahead.follow, here=True) if ahead.following else self._start(ahead.fill)
        task.on_done(ahead.resume_soon)  # it may have ended so that another way can go on
        return task

    async def _front(
        self,
        *,
        eager: bool,
        glance: bool = False,
        alike: Layout | None = None,
        messages: bool | None = False,
        deadline: Future[None] | None = None,
    ) -> Run | StoredTensor | None:
        """The next tensor, or None at the end.

        It is a complete run if `eager`. Else it may be just a header, and then no task is
        running, unless a `glance` at it was all that was asked for. With `alike`, a header of
        another dtype or shape counts as the end, and so does a wait past the `deadline`. `messages`
        says whether it must be a message, or must not.
        """
        ahead, operation, flow = self._ahead, self._operation, self._flow
        if self._offers:
            self._withdraw()
        ahead.eager = eager
        if messages is False:
            self._opening_skips = None
        flow.release(ahead.consumed)
        if ahead.ready or ahead.upcoming or ahead.ended or ahead.failure is not None:
            await pace()  # otherwise there is a wait, which yields
        mine, polled = None, False
        flow.set_wanted(True)
        try:
            while True:
                woken = operation.wakeup.arm()
                if self._closed is not None:  # the caller has checked the rest
                    self._check_usable()
                self._thread = this_thread.token
                # Read in this order, these are consistent whatever the task does meanwhile.
                idle = self._task is None or self._task.done
                if idle and ahead.prefetch.active and ahead.failure is None and not ahead.ready:
                    ahead.take_turn()
                upcoming = ahead.upcoming
                if operation.meter.done:
                    operation.report()
                if ahead.ready:
                    run = ahead.ready[0]
                    if messages is not None and run.is_message != messages:
                        raise self._wrong_kind(run)
                    if run.ready is not None and not glance:
                        await self._await_device(run)
                    return run
                if idle and ahead.failure is not None:
                    operation.pool.check_open()
                    raise ahead.failure
                if upcoming is not None and not eager and (idle or glance):
                    return upcoming
                if upcoming and alike and ahead.destination.layout(upcoming)[:2] != alike[:2]:
                    return None
                if idle and ahead.ended:
                    return None
                if deadline is not None and deadline.done:
                    return None
                prefetching = idle and ahead.prefetch.active
                if idle and not prefetching:
                    operation.pool.check_open()
                    if mine is not None:
                        mine.result()
                    mine = self._start_decoding()
                ahead.widen()
                # Where the GIL is contended, this takes one long turn at it, and a wait several.
                if (prefetching or gil_is_contended()) and not polled:
                    began = perf_counter()
                    await current_scheduler().checkpoint()
                    polled = not prefetching or perf_counter() - began < SLICE_SECONDS
                elif prefetching and deadline is None:  # a loop hears of that with no other thread
                    await ahead.prefetch.wait()
                else:
                    await (pace() if woken.done else wait_detached(woken))
        finally:
            flow.set_wanted(False)

    def _wrong_kind(self, run: Run) -> FormatError:
        what = "expected a message, found a lone tensor, which read() takes"
        if run.is_message:
            what = "expected npy, found safetensors: a message, which receive() takes"
        return FormatError(f"{self._ahead.records.source.label} at offset {run.start:,}: {what}")

    async def _await_device(self, run: Run) -> None:
        assert run.ready is not None
        try:
            await self._ahead.records.transfer.wait_for_device(run.ready)
        finally:
            if run.ready.done:
                self._check_usable()
        run.ready = None

    async def _next(
        self, *, eager: bool, glance: bool = False, messages: bool | None = False
    ) -> Run | StoredTensor:
        front = await self._front(eager=eager, glance=glance, messages=messages)
        if front is None:
            raise self._no_more()
        return front

    def _no_more(self) -> EndOfTensors:
        return EndOfTensors(f"{self._ahead.records.source.label}: there are no more tensors")

    def _advance(self, run: Run, count: int) -> None:
        run.taken += count
        if run.taken < run.count:
            return
        ahead = self._ahead
        ahead.ready.popleft()
        ahead.consumed += run.cost
        self._position = run.end
        self._resume()

    def _retreat(self, run: Run, count: int) -> None:
        if run.taken == run.count:
            self._ahead.ready.appendleft(run)
            self._ahead.consumed -= run.cost
        run.taken -= count

    def _withdraw(self) -> None:
        """Take back the offers that have not been claimed, the last first."""
        with suppress(IndexError):
            while True:
                self._offers.pop()[1]()
                self._offer_count = 1

    def _resume(self) -> None:
        """Go on reading ahead, if that has stopped and there is room."""
        ahead, task = self._ahead, self._task
        if task is None or not task.done or ahead.failure is not None or self._closed is not None:
            return
        if ahead.prefetch.active and ahead.prefetch.due(ahead.consumed - ahead.turned_at):
            ahead.take_turn()
        if (
            not ahead.prefetch.active
            and ahead.failure is None
            and task.error is None
            and ahead.eager
            and ahead.produced - ahead.consumed <= ahead.budget // 2
            and ahead.budget
            and not ahead.ended
        ):
            with suppress(RuntimeError):  # a closed pool is reported when its work is needed
                self._start_decoding()

    def _take_if_ready(self) -> tuple[str, Array] | None:
        """The way of most small records: no wait, no lock, and a checkpoint only when it is due."""
        if (
            this_thread.token is not self._thread
            or self._mutex.line
            or perf_counter() > this_thread.checkpoint_at
        ):
            return None
        ready = self._ahead.ready
        if not ready or (run := ready[0]).ready is not None or run.borrowed:
            return None
        item = run.item(run.taken)
        self._advance(run, 1)
        return item

    async def _take_new(self) -> tuple[tuple[str, Array], Undo] | None:
        run = await self._front(eager=True)
        if not isinstance(run, Run):
            return None
        name, array = run.item(run.taken)
        if run.borrowed:
            array = await self._own_copy(array)
        self._advance(run, 1)
        return (name, array), partial(self._retreat, run, 1)

    async def _read_new(self) -> tuple[str, Array] | None:
        self._check_usable()
        async with self._mutex:
            taken = await self._take_new()
            return None if taken is None else taken[0]

    async def _offer(self, offers: Offers, take: Callable[[], Awaitable[tuple[Any, Undo]]]) -> None:
        self._check_usable()
        async with self._mutex:
            offers.append(await take())
            self._offers = offers

    async def _offer_tensors(self, offers: Offers) -> bool:
        """The next tensor, and more of those that are ready each time. False at the end."""
        self._check_usable()
        async with self._mutex:
            if offers:  # another thread was first
                return True
            if (first := await self._take_new()) is None:
                return False
            made, ready, room = [first], self._ahead.ready, self._budget // 4
            while ready and len(made) < self._offer_count:
                run = ready[0]
                if run.ready is not None or run.borrowed or (room := room - run.layout.nbytes) < 0:
                    break
                made.append((run.item(run.taken), partial(self._retreat, run, 1)))
                self._advance(run, 1)
            offers.extend(made)
            self._offers, self._offer_count = offers, min(2 * self._offer_count, _MOST_OFFERS)
            return True

    async def _close_after_offer(self) -> None:
        """Close, and leave the first offer for the call that made it to claim."""
        while len(self._offers) > 1:
            self._offers.pop()[1]()
        self._offers = deque()
        await self.aclose()

    async def _own_copy(self, array: Array) -> Array:
        layout = Layout(array.dtype, array.shape, array.nbytes)
        destination = self._ahead.destination
        result = await self._operation.allocate(destination, layout)
        await self._operation.copy(destination.own(result), destination.own(array))
        return result

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> tuple[str, Array]:
        item = self._take_if_ready() or await self._read_new()
        if item is None:
            raise StopAsyncIteration
        return item

    async def read(self, out: Array | None = None, *, cast: bool = False) -> tuple[str, Array]:
        """The next tensor's name and values. Raises `EndOfTensors` at a clean end.

        Args:
            out: An array to fill. If it does not match, the tensor stays next.
            cast: Let `out` have another dtype, to which the values are cast.
        """
        if out is None:
            item = self._take_if_ready() or await self._read_new()
            if item is None:
                raise self._no_more()
            return item
        self._check_usable()
        target = operand(out, "out", writable=True, cast=cast)
        async with self._mutex:
            await self._operation.locate(
                [target], self._ahead.destination if self._choice.given else None
            )
            front = await self._next(eager=False)
            records, packed = self._ahead.records, None
            if isinstance(front, StoredTensor):
                records.check(front)
                name, layout = front.name, self._ahead.destination.layout(front)
            else:
                name, layout = front.next_name, front.layout
            if layout.dtype == np.uint8 != target.dtype:
                packed = next((t.packed for t in records.index.tensors if t.name == name), None)
            if fault := mismatch(target, name, layout.dtype, layout.shape, packed):
                raise ValueError(f"{records.source.label}: {fault}")
            if front.layout.dtype != layout.dtype != target.dtype:  # as if it had been read ahead
                front = await self._next(eager=True)
            if isinstance(front, Run):
                values = self._ahead.destination.own(front.item(front.taken)[1])
                await self._operation.copy(target, values, records.source.label, name)
                self._advance(front, 1)
            else:
                await self._read_into(front, target)
            return name, out

    async def _read_into(self, tensor: StoredTensor, out: Operand) -> None:
        ahead = self._ahead
        try:
            # Until the first byte is here, the wait goes on by itself and cancelling is harmless.
            if tensor.layout.nbytes and ahead.records.source.size is None:
                await wait_detached(self._start(partial(ahead.buffer, tensor, 1)))
            await self._operation.wait(self._start(partial(ahead.read_into, tensor, out)))
        except BaseException as error:
            if ahead.upcoming is None and ahead.failure is None:
                ahead.interrupted(reading_into(tensor))
            if isinstance(error, Cancelled):
                self._check_usable()
            raise
        self._position = ahead.records.boundary

    async def peek(self) -> TensorSpec:
        """The next tensor's spec, as soon as its header is here. The tensor stays next.

        Raises `EndOfTensors` at a clean end.
        """
        self._check_usable()
        async with self._mutex:
            front = await self._next(eager=False, glance=True)
            if isinstance(front, Run):
                return trusted_spec(front.next_name, *front.layout[:2])
            if front.error is not None:
                self._ahead.records.check(front)
            return TensorSpec(front.name, *self._ahead.destination.layout(front)[:2])

    async def skip(self) -> None:
        """Skip the next tensor or message. Raises `EndOfTensors` if there is none."""
        self._check_usable()
        async with self._mutex:
            await self._take_skipped()

    async def _take_skipped(self) -> tuple[None, Undo]:
        front = await self._next(eager=False, messages=None)
        before = self._opening_skips
        if before is not None and self._in_opening(front):
            self._opening_skips, self._thread = before + 1, None
        put_back = self._drop(front)

        def undo() -> None:
            self._opening_skips = before
            put_back()

        return None, undo

    def _drop(self, front: Run | StoredTensor) -> Undo:
        ahead = self._ahead
        if isinstance(front, Run):
            self._advance(front, 1)
            return partial(self._retreat, front, 1)
        boundary, position = ahead.records.boundary, self._position
        ahead.upcoming = None
        ahead.records.take()
        self._position = ahead.records.boundary

        def undo() -> None:
            ahead.records.untake(front, boundary)
            ahead.upcoming, self._position = front, position

        return undo

    def _in_opening(self, front: Run | StoredTensor) -> bool:
        if isinstance(front, Run):
            return not front.is_message and front.start + front.stride <= self._ahead.opening_end
        return front.end <= self._ahead.opening_end

    async def _skip_messages(self) -> None:
        """Each `skip` so far was meant for a message, but some took tensors of the first."""
        while self._opening_skips:
            front = await self._next(eager=False, messages=None)
            if not self._in_opening(front):
                self._opening_skips -= 1
            if self._opening_skips:
                self._drop(front)

    async def receive(self) -> Message:
        """The next message, as `Writer.send` writes it. Raises `EndOfTensors` at a clean end.

        Raises:
            FormatError: The next record is a lone tensor. It stays next.
        """
        self._check_usable()
        async with self._mutex:
            return (await self._take_message())[0]

    async def _take_message(self) -> tuple[Message, Undo]:
        if self._names is not None:
            raise ValueError("a reader with names gives tensors, and no messages")
        self._ahead.mixed = True
        await self._skip_messages()
        run = await self._next(eager=True, messages=True)
        assert isinstance(run, Run)
        self._advance(run, 1)
        return run.block, partial(self._retreat, run, 1)

    def messages(self) -> AsyncIterator[Message]:
        """Every message from here on, for `async for`."""
        return _Messages(self)

    async def read_stack(self, n: int, *, max_delay: float | None = None) -> Array:
        """The next `n` tensors along a new first axis.

        There are fewer if the dtype or shape changes, or the source ends or fails; the next call
        then raises `EndOfTensors` or the error.

        Args:
            max_delay: Once it has the first tensor, it waits at most this many seconds for more.
        """
        n, delay = whole_number("n", n, least=1), checked_delay(max_delay)
        self._check_usable()
        async with self._mutex:
            return (await self._take_stack(n, delay))[0]

    async def _take_stack(self, n: int, delay: float | None = None) -> tuple[Array, Undo]:
        run = await self._next(eager=True)
        assert isinstance(run, Run)
        if is_variable(run.block):
            raise TypeError(f"tensor {quote(run.name)} varies in length; use read, not read_stack")
        if run.count - run.taken >= n and not run.borrowed and not run.layout.fortran:
            rows = run.rows(n)
            self._advance(run, n)
            return rows, partial(self._retreat, run, n)
        size = self._ahead.records.source.size
        most = None if size is None else (size - run.start) // max(1, run.layout.nbytes)
        stack = Stack(self._operation, self._ahead.destination, run.layout, n, most)
        timer = None
        if delay is not None:
            timer = self._operation.proactor.spawn(partial(anyio.sleep, delay))
            timer.on_done(self._operation.wakeup.fire)
        try:
            more: Run | None = run
            del run
            while more is not None:
                self._advance(more, await stack.add(more))
                more = None if stack.full else await self._more_like(more.layout, timer)
            return await stack.result(), partial(self._unstack, stack)
        except BaseException:
            self._unstack(stack)
            raise
        finally:
            if timer is not None:
                timer.cancel()

    def _unstack(self, stack: Stack) -> None:
        returned = stack.give_back()
        self._ahead.consumed -= sum([run.cost for run in returned])
        self._ahead.ready.extendleft(reversed(returned))

    async def _more_like(self, layout: Layout, deadline: Future[None] | None) -> Run | None:
        try:
            front = await self._front(eager=True, alike=layout, deadline=deadline)
        except Exception as error:
            if error is self._ahead.failure or isinstance(error, (TensorIOError, TypeError)):
                return None
            raise
        return front if isinstance(front, Run) and front.layout[:2] == layout[:2] else None


class _Messages:
    """The iterator of `Reader.messages`. A generator would be finalized late if abandoned."""

    def __init__(self, reader: Reader) -> None:
        self._reader = reader

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Message:
        try:
            return await self._reader.receive()
        except EndOfTensors:
            raise StopAsyncIteration from None


def checked_delay(max_delay: float | None) -> float | None:
    if max_delay is not None and not max_delay >= 0:
        raise ValueError(f"max_delay must be 0 or more seconds, not {max_delay}")
    return max_delay


def open_reader(
    source: SourceLike,
    *,
    names: Iterable[str] | None = None,
    skip_unreadable: bool = False,
    device: DeviceLike = None,
    dtype: DTypes = None,
    overflow: Overflow = "error",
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
        names: Give only these tensors, in the source's order. One that is not there is a
            `KeyError`: at the first read, or for npy records, at their end.
        skip_unreadable: Without `names`, leave out what cannot be read. By default that is a
            `FormatError`, at the latest in place of the end.
        dtype: As for `load_dict`; but in npy, which has no names, one dtype applies to all.
        read_ahead: Decoding runs ahead of the consumer until this many bytes are waiting.
    """
    budget = whole_number("read_ahead", read_ahead, least=0)
    return Reader(
        Operation("bytes_read", pool, limits, progress, overflow),
        source_opener(source, Access(headers, storage_options)),
        device,
        format,
        budget,
        FlowControl(),
        None if names is None else name_list(names),
        Casts.of(dtype, floats_only=True),
        skip_unreadable,
    )
