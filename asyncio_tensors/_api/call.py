"""What all calls share: their options, and the choice of the loop that does the work."""

from collections.abc import Awaitable, Callable, Iterable
from contextvars import Context
from functools import partial
from typing import Any, TypeVar

from .._core.limits import Limits
from .._devices import registry
from .._devices.base import Backend
from .._devices.operands import Operand
from .._runtime.futures import Future, Signal
from .._runtime.homes import LoopHome, current_home
from .._runtime.proactor import Proactor
from .._runtime.tasks import Task, join, stop, wait
from .._transfer.context import Meter, Transfer
from .._transfer.placement import Destination
from .pool import ProactorPool, inner_pool
from .progress import Progress, Reporter

T = TypeVar("T")

_DEFAULT_LIMITS = Limits()
_OPERANDS_PER_TURN = 2048


class Call:
    """One call's options, or those of an open reader, writer or queue.

    Attributes:
        signal: Fired whenever the caller has something new to look at.
    """

    def __init__(
        self, kind: str, pool: ProactorPool | None, limits: Limits | None, progress: Progress
    ) -> None:
        if limits is not None and not isinstance(limits, Limits):
            raise TypeError(f"limits must be a Limits, not {type(limits).__name__}")
        self.pool = inner_pool(pool)
        self.limits = limits or _DEFAULT_LIMITS
        self.meter = Meter(self.pool, kind)
        self.proactor: Proactor = self.pool.choose()
        self.signal = Signal()
        self._entered = False
        self.reporter = None
        if progress is not None and progress is not False:
            self.reporter = Reporter(progress, self.meter, self.proactor.waiters)
            self.meter.listener = self.signal.fire

    async def __aenter__(self) -> "Call":
        self.pool.enter()
        self._entered = True
        return self

    async def __aexit__(self, kind: object, *_: object) -> None:
        try:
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

    async def backend(self, name: str) -> Backend:
        """Opening a device holds none of the caller's memory, so cancellation abandons it."""
        backend = registry.known(name)
        if backend is not None:
            return backend
        return await wait(self.proactor.waiters.submit(registry.open_backend, name))

    def work_near(self, backend: Backend) -> None:
        if backend.node is not None:
            self.proactor = self.pool.choose(backend.node)

    async def locate(self, operands: Iterable[Operand], within: Destination | None = None) -> None:
        """Give each array its back end. With `within`, the arrays must be on that device."""
        for count, operand in enumerate(operands, 1):
            if not count % _OPERANDS_PER_TURN:
                await current_home().checkpoint()
            if operand.backend is None:
                operand.backend = await self.backend(f"cuda:{operand.span.gpu}")
                self.work_near(operand.backend)
            if within is None or operand.backend is within.backend:
                continue
            own, asked = operand.backend, within.backend
            if own.gpu != asked.gpu or (own.staged and asked.staged):
                raise ValueError(f"out is on {own.name}, but the device is {asked.name}")
            operand.backend = asked  # any host memory will do as that of `cpu:N`

    def transfer(self) -> Transfer:
        return Transfer(self.pool, self.proactor, self.limits, self.meter)

    def start(
        self, work: Callable[[], Awaitable[T]], *, tied: bool = False, background: bool = False
    ) -> Task[T]:
        """Start `work` on the proactor's loop, or on the caller's if it is `tied` to that."""
        home = current_home() if tied else None
        task = Task(work, None if isinstance(home, LoopHome) else Context())
        self.pool.track(
            task,
            self.proactor,
            background=background,
            home=home if isinstance(home, LoopHome) else None,
            in_call=self._entered,
        )
        task.on_done(self.signal.fire)
        if isinstance(home, LoopHome):
            task.start(home)
        else:
            self.proactor.start(task)
        return task

    async def join(self, work: Future[T]) -> T:
        """As `tasks.join`, reporting progress meanwhile. `work` must fire `signal` when done."""
        if self.reporter is None:
            return await join(work)
        try:
            while True:
                woken = self.signal.arm()
                if work.done:
                    return work.result()
                if self.meter.done:
                    self.reporter.report()
                await wait(woken)
        finally:
            await stop([work])

    async def run(
        self, work: Callable[[], Awaitable[T]], *, tied: bool = False, small: bool = False
    ) -> T:
        """Do `work` and wait for it. Work that is `small` is not worth a hop to another thread."""
        home = current_home()
        if small:
            await home.checkpoint()
            return await work()
        if tied and isinstance(home, LoopHome) and self.reporter is None:
            await home.checkpoint()
            task: Task[T] = Task(work)
            self.pool.track(task, self.proactor, background=False, in_call=self._entered)
            return await task.run_here(home)
        return await self.join(self.start(work, tied=tied))

    async def with_transfer(self, work: Callable[..., Awaitable[T]], *args: Any) -> T:
        """`work(transfer, *args)`, with all its device work complete."""
        async with self.transfer() as transfer:
            return await work(transfer, *args)

    def bound(self, work: Callable[..., Awaitable[T]], *args: Any) -> Callable[[], Awaitable[T]]:
        return partial(self.with_transfer, work, *args)
