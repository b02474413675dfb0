"""What all calls share: their options, their progress, and the choice of where their work runs."""

import inspect
from collections.abc import Awaitable, Callable, Iterable
from functools import partial
from typing import Any, TypeAlias, TypeVar, TypeVarTuple

import numpy as np

from .._core import (
    Array,
    Layout,
    Limits,
    Overflow,
    Span,
    checked_overflow,
    this_thread,
)
from .._devices import HOST, DeviceBackend, Operand, known_backend, known_gpu, open_backend
from .._engine import Destination, Meter, Transfer, copy_values
from .._io import INLINE_BYTES, PIECE_BYTES
from .._native import copy_on_host
from .._runtime import (
    Future,
    Lane,
    LoopScheduler,
    Place,
    Proactor,
    SerialExecutor,
    Task,
    Wakeup,
    Workers,
    cancel_and_wait,
    current_scheduler,
    on_calling_thread,
    release_frames,
    wait_detached,
    wait_or_cancel,
    work_context,
)
from .pool import ProactorPool, inner_pool

Progress: TypeAlias = bool | Callable[[int, int | None], object] | None


class _Bar:
    """A progress bar, drawn on a thread: importing tqdm is slow, and a terminal can block."""

    def __init__(self, threads: Workers) -> None:
        self._lane = SerialExecutor(threads)
        self._latest: tuple[int, int | None] = (0, None)
        self._drawing = self._lane.submit(self._open)

    def _open(self) -> None:
        from tqdm import tqdm

        unmonitored: Any = type("tqdm", (tqdm,), {"monitor_interval": 0})  # no thread of its own
        self._bar = unmonitored(unit="B", unit_scale=True, miniters=1)

    def _draw(self) -> None:
        done, self._bar.total = self._latest
        self._bar.update(done - self._bar.n)

    def _close(self) -> None:
        self._draw()
        self._bar.close()

    def __call__(self, done: int, total: int | None) -> None:
        self._latest = (done, total)
        if self._drawing.done:
            self._drawing = self._lane.submit(self._draw)

    async def aclose(self) -> None:
        await current_scheduler().settle(self._lane.submit(self._close))


class Reporter:
    """Passes on what a meter has counted. Use it only where the caller's code may run.

    Attributes:
        callers: The threads that are in the user's callback, or are about to be.
    """

    def __init__(self, progress: Progress, meter: Meter, threads: Workers) -> None:
        if progress is not True and not callable(progress):
            raise TypeError(f"progress must be a bool or a callable, not {type(progress).__name__}")
        if inspect.iscoroutinefunction(progress):
            raise TypeError("progress must be a plain function: it is called, and not awaited")
        self.callers: list[int] = []
        self._meter = meter
        self._threads = threads
        self._callback = progress if callable(progress) else None
        self._reported: tuple[int, int | None] | None = None

    def report(self) -> None:
        now = (self._meter.done, self._meter.total)
        if now != self._reported and this_thread.caller not in self.callers:
            self._reported = now
            if self._callback is None:
                self._callback = _Bar(self._threads)
            self.callers.append(this_thread.caller)
            try:
                if isinstance(self._callback, _Bar):
                    self._callback(*now)
                else:
                    on_calling_thread(self._callback, *now)
            finally:
                self.callers.remove(this_thread.caller)

    async def aclose(self) -> None:
        if isinstance(self._callback, _Bar):
            await self._callback.aclose()


T = TypeVar("T")
Ts = TypeVarTuple("Ts")

_DEFAULT_LIMITS = Limits()
_OPERANDS_PER_TURN = 2048


class Operation:
    """One call's options, or those of an open reader, writer or queue.

    Attributes:
        wakeup: Fired whenever the caller has something new to look at.
    """

    def __init__(
        self,
        kind: str,
        pool: ProactorPool | None,
        limits: Limits | None,
        progress: Progress,
        overflow: Overflow = "error",
    ) -> None:
        if limits is not None and not isinstance(limits, Limits):
            raise TypeError(f"limits must be a Limits, not {type(limits).__name__}")
        self.overflow = overflow if overflow == "error" else checked_overflow(overflow)
        self.pool = inner_pool(pool)
        self.limits = limits or _DEFAULT_LIMITS
        self.meter = Meter(self.pool, kind)
        self.proactor: Proactor = self.pool.choose()
        self.wakeup = Wakeup()
        self._entered = False
        self.reporter = None
        if progress is not None and progress is not False:
            self.reporter = Reporter(progress, self.meter, self.proactor.waiters)
            self.meter.listener = self.wakeup.fire

    async def __aenter__(self) -> "Operation":
        self.pool.enter()
        self._entered = True
        return self

    async def __aexit__(self, kind: object, error: BaseException | None, _: object) -> None:
        try:
            release_frames(error)
            if self.reporter is not None:
                await self.finish_report(complete=kind is None)
        finally:
            self._entered = False
            self.pool.leave()

    def report(self) -> None:
        if self.reporter is not None:
            self.reporter.report()

    async def finish_report(self, *, complete: bool) -> None:
        if self.reporter is not None:
            try:
                if complete:
                    self.reporter.report()
            finally:
                await self.reporter.aclose()

    async def backend(self, name: str, current: int | None = None) -> DeviceBackend:
        """Opening a device holds none of the caller's memory, so cancellation abandons it."""
        backend = known_backend(name) or known_gpu(name, current)
        if backend is not None:
            return backend
        return await wait_detached(self.proactor.waiters.submit(open_backend, name, current))

    def work_near(self, backend: DeviceBackend) -> None:
        if backend.node is not None:
            self.proactor = self.pool.choose(backend.node)

    async def locate(self, operands: Iterable[Operand], within: Destination | None = None) -> None:
        """Give each array its back end. With `within`, the arrays must be on that device."""
        for count, operand in enumerate(operands, 1):
            if not count % _OPERANDS_PER_TURN:
                await current_scheduler().checkpoint()
            if operand.backend is None and operand.span.gpu is None:
                gathering = self.proactor.waiters.submit(np.asarray, operand.array)
                operand.span, operand.backend = Span.of(await wait_detached(gathering)), HOST
            elif operand.backend is None:
                operand.backend = await self.backend(f"cuda:{operand.span.gpu}")
                self.work_near(operand.backend)
            if within is None or operand.backend is within.backend:
                continue
            own, asked = operand.backend, within.backend
            if own.gpu != asked.gpu or (own.staged and asked.staged):
                raise ValueError(f"out is on {own.name}, but the device is {asked.name}")
            operand.backend = asked  # any host memory will do as that of `cpu:N`

    def transfer(self) -> Transfer:
        return Transfer(self.pool, self.proactor, self.limits, self.meter, self.overflow)

    async def wait(self, work: Future[T]) -> T:
        """As `wait_or_cancel`, for work from `start`, reporting progress meanwhile."""
        if self.reporter is None:
            return await wait_or_cancel(work)
        try:
            while True:
                woken = self.wakeup.arm()
                if work.done:
                    return work.result()
                if self.meter.done:
                    self.reporter.report()
                if not work.done:  # a callback that waited for it has armed the wakeup anew
                    await wait_detached(woken)
        finally:
            await cancel_and_wait([work])

    def start(
        self, place: Place, work: Callable[[], Awaitable[T]], *, background: bool = False
    ) -> Future[T]:
        """Start `work` there. A blocking caller has no loop, and borrows the proactor's."""
        proactor = self.proactor
        loop = current_scheduler() if place is Place.CALLER_LOOP else None
        loop = loop if isinstance(loop, LoopScheduler) else None
        task: Lane[T] | Task[T]
        if place is Place.LANE:
            task = Lane(work, proactor.workers, proactor.bulk)
        else:
            task = Task(work, None if loop else work_context())
        self.pool.track(
            task, proactor, background=background, scheduler=loop, in_call=self._entered
        )
        task.on_done(self.wakeup.fire)
        if isinstance(task, Lane):
            task.start()
        elif loop is not None:
            task.start(loop)
        else:
            proactor.start(task)
        return task

    async def execute(
        self, place: Place, work: Callable[[], Awaitable[T]], *, small: bool = False
    ) -> T:
        """Do `work` and wait for it. Work that is `small` is not worth a hop to another thread."""
        scheduler = current_scheduler()
        if small:
            await scheduler.checkpoint()
            return await work()
        if (
            place is Place.CALLER_LOOP
            and isinstance(scheduler, LoopScheduler)
            and not self.reporter
        ):
            await scheduler.checkpoint()
            task: Task[T] = Task(work)
            self.pool.track(task, self.proactor, background=False, in_call=self._entered)
            return await task.run_here(scheduler)
        return await self.wait(self.start(place, work))

    async def with_transfer(self, work: Callable[[Transfer, *Ts], Awaitable[T]], *args: *Ts) -> T:
        """`work(transfer, *args)`, here, with all its device work complete."""
        async with self.transfer() as transfer:
            return await work(transfer, *args)

    async def run(
        self,
        place: Place,
        work: Callable[[Transfer, *Ts], Awaitable[T]],
        *args: *Ts,
        small: bool = False,
    ) -> T:
        """`execute` it `with_transfer`."""
        return await self.execute(place, partial(self.with_transfer, work, *args), small=small)

    async def allocate(self, destination: Destination, layout: Layout) -> Array:
        [array] = await self.with_transfer(destination.allocate, [layout])
        return array

    async def copy(
        self, target: Operand, source: Operand, label: str = "", name: str | None = None
    ) -> None:
        """As `copy_values`. A small copy on the host is made at once, with no checkpoint."""
        into, out_of = target.span, source.span
        plain = all(each.backend and not each.backend.staged for each in (target, source))
        if plain and target.dtype == source.dtype and not into.may_overlap(out_of):
            flat = into.nbytes <= PIECE_BYTES and into.merged().flat and out_of.merged().flat
            if flat or into.nbytes <= INLINE_BYTES:
                copy_on_host(into, out_of)
                return
        await self.run(Place.LANE, partial(copy_values, label=label, name=name), target, source)
