"""The consumer's side of a `ReadAhead`: it starts the task, and waits for what that gives."""

import math
from collections.abc import Awaitable, Callable
from contextlib import AsyncExitStack, suppress
from functools import partial
from threading import get_ident
from time import perf_counter
from typing import Any

from .._core.dtypes import Array
from .._core.errors import EndOfTensors
from .._formats.base import Extent, Layout
from .._runtime.homes import current_home, current_loop
from .._runtime.pacing import Pacer
from .._runtime.tasks import Task, Turns, stop, wait
from .._streams.base import Source
from .._streams.opener import Opener
from .._transfer.gate import Gate
from .._transfer.read_ahead import ReadAhead, cost
from .._transfer.records import Records
from .._transfer.runs import Run
from .call import Call
from .devices import DeviceChoice, DeviceLike
from .handle import Handle
from .load import expected_format


class Consumer(Handle):
    """At most one task works on the source at a time, and a wait for it can always be cancelled."""

    _kind = "reader"

    def __init__(
        self,
        _call: Call,
        _opener: Opener[Source],
        _device: DeviceLike,
        _format: str | None,
        _budget: int,
        _gate: Gate,
    ) -> None:
        super().__init__()
        self._call = _call
        self._opener = _opener
        self._choice = DeviceChoice(_device)
        self._format = expected_format(_format)
        self._budget = _budget
        self._gate = _gate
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
        self._ahead = ReadAhead(records, destination, self._budget, call.signal, self._gate)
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
        self._gate.release(math.inf)

    def _start(self, work: Callable[[], Awaitable[None]], *, here: bool = False) -> Task[None]:
        self._check_usable()
        tied = here or self._opener.tied
        task = self._task = self._call.start(work, tied=tied, background=True)
        if self._closed is not None:  # by another thread, since the check
            task.cancel()
        return task

    def _start_decoding(self) -> Task[None]:
        ahead = self._ahead
        task = self._start(ahead.follow, here=True) if ahead.following else self._start(ahead.fill)
        if self._gate.watchable:  # each of the two ends so that the other may go on
            task.on_done(partial(current_loop().post, self._resume))
        return task

    async def _front(
        self, *, eager: bool, glance: bool = False, alike: Layout | None = None
    ) -> Run | Extent | None:
        """The next tensor, or None at the end.

        It is a complete run if `eager`. Else it may be just an extent, and then no task is
        running, unless a `glance` at it was all that was asked for. With `alike`, a header of
        another dtype or shape counts as the end.
        """
        ahead, call, gate = self._ahead, self._call, self._gate
        ahead.eager = eager
        gate.release(ahead.consumed)
        if ahead.ready or ahead.upcoming or ahead.ended or ahead.failure is not None:
            await self._pacer.step()  # otherwise there is a wait, which gives way
        mine = None
        gate.set_wanted(True)
        try:
            while True:
                woken = call.signal.arm()
                if self._closed is not None:  # the caller has checked the rest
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
                    call.pool.check_open()
                    if mine is not None:
                        mine.result()
                    mine = self._start_decoding()
                await (self._pacer.step() if woken.done else wait(woken))
        finally:
            gate.set_wanted(False)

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
        ahead.consumed += cost(run)
        self._position = run.start + run.count * run.stride
        self._resume()

    def _resume(self) -> None:
        """Go on reading ahead, if that has stopped and there is room."""
        ahead, task = self._ahead, self._task
        if (
            task is not None
            and task.done
            and task.error is None
            and ahead.eager
            and ahead.produced - ahead.consumed <= ahead.budget // 2
            and ahead.budget
            and not ahead.ended
            and ahead.failure is None
            and self._closed is None
        ):
            with suppress(RuntimeError):  # a closed pool is reported when its work is needed
                self._start_decoding()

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
