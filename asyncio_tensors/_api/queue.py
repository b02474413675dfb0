"""Queues of device work, and their events."""

import inspect
import threading
from collections import deque
from collections.abc import Awaitable, Callable, Generator, Iterable
from functools import partial
from itertools import islice
from typing import Any, NamedTuple, TypeAlias

from .._core import Array
from .._devices import DeviceBackend, Operand, matched_operands
from .._engine import copy_values, issue_direct
from .._runtime import (
    Future,
    Place,
    cancel_and_wait,
    current_scheduler,
    finished,
    pace,
    wait_detached,
)
from .handle import Handle
from .operation import Operation
from .pool import ProactorPool

_COPIES_AT_ONCE = 64


class _Copy(NamedTuple):
    target: Operand
    source: Operand


_Step: TypeAlias = _Copy | Callable[[], Awaitable[object]]


class _Outcome:
    """Whether anybody has been told of a queue's failure."""

    seen = False


class Event:
    """A point in a queue. Await it, from any loop, to wait for all the work before it.

    If that work failed, awaiting raises its error. Cancelling the wait leaves the work running.
    """

    def __init__(self, _future: Future[None], _outcome: _Outcome) -> None:
        self._future = _future
        self._outcome = _outcome

    @property
    def done(self) -> bool:
        """Whether the work before it is over, by success or failure."""
        return self._future.done

    async def _wait(self) -> None:
        await current_scheduler().wait(self._future)
        if self._future.error is not None:
            self._outcome.seen = True
            raise self._future.error

    def __await__(self) -> Generator[Any, None, None]:
        return self._wait().__await__()


def checked_events(events: Event | Iterable[Event]) -> list[Event]:
    listed = [events] if isinstance(events, Event) else list(events)
    for event in listed:
        if not isinstance(event, Event):
            raise TypeError(f"expected an Event, not {type(event).__name__}")
    return listed


class Queue(Handle):
    """Work that is done in order, from `Device.queue`. No method waits; each gives an `Event`.

    A queue keeps its operands until it has used them. After a failure the rest is skipped, and
    every later event fails too. Leaving the `async with` waits for all the work, and raises a
    failure that no event has; cancellation drops the work that has not begun.
    """

    _kind = "queue"

    def __init__(self, _backend: DeviceBackend, _pool: ProactorPool | None) -> None:
        super().__init__(Operation("bytes_copied", _pool, None, None))
        self._backend = _backend
        self._operation.work_near(_backend)
        self._lock = threading.Lock()
        self._steps: deque[tuple[_Step, Future[None]]] = deque()
        self._runner: Future[None] | None = None
        self._running = False
        self._failure: BaseException | None = None
        self._last: Future[None] = finished(None)
        self._outcome = _Outcome()

    async def _open(self) -> None:
        self._operation.pool.check_open()
        await current_scheduler().checkpoint()

    async def _close(self, error: BaseException | None) -> None:
        try:
            if error is None or isinstance(error, Exception):
                await current_scheduler().wait(self._last)
        finally:
            await cancel_and_wait([self._runner] if self._runner else [])
            await current_scheduler().settle(self._last)
        if error is None and self._failure is not None and not self._outcome.seen:
            raise self._failure

    def _add(self, step: _Step) -> Event:
        self._check_usable()
        self._operation.pool.check_open()
        done: Future[None] = Future()
        with self._lock:
            failure = self._failure
            start = failure is None and not self._running
            if failure is None:
                self._steps.append((step, done))
                self._running = True
        self._last = done
        if failure is not None:
            done.fail(failure)
        elif start:
            runner = self._runner = self._operation.start(Place.LANE, self._run)
            runner.on_done(partial(self._ended, runner))
        return Event(done, self._outcome)

    async def _run(self) -> None:
        while await self._do_next():
            await pace()

    async def _do_next(self) -> bool:
        """Do one step, or a run of copies. The result is whether more steps are left."""
        step = self._steps[0][0]
        if not isinstance(step, _Copy):
            await step()
            return self._advance()
        copies = self._next_copies()
        await self._operation.locate(each for copy in copies for each in copy)
        async with self._operation.transfer() as transfer:
            issued = await issue_direct(transfer, copies)
            if not issued:
                await copy_values(transfer, *step)
            for over in issued[:-1]:
                await transfer.wait_for_device(over)
                self._advance()
        return self._advance()  # only now, since the queue may close at once

    def _next_copies(self) -> list[_Copy]:
        copies = []
        with self._lock:
            for step, _ in islice(self._steps, _COPIES_AT_ONCE):
                if not isinstance(step, _Copy):
                    break
                copies.append(step)
        return copies

    def _advance(self) -> bool:
        with self._lock:
            step, done = self._steps.popleft()
            more = self._running = bool(self._steps)
        if isinstance(step, _Copy):
            self._operation.meter.add(step.target.nbytes)
        done.finish(None)
        return more

    def _ended(self, runner: Future[None]) -> None:
        if runner.error is not None:
            with self._lock:
                self._failure = runner.error
                skipped, self._steps = self._steps, deque()
            for _, done in skipped:
                done.fail(runner.error)

    def copy(self, dst: Array, src: Array) -> Event:
        """Copy `src` into `dst`, as `asyncio_tensors.copy` does. They may be on any devices."""
        return self._add(_Copy(*matched_operands(dst, src)))

    def call(self, fn: Callable[[], object]) -> Event:
        """Call `fn()` on a library thread. Its error fails the queue.

        On a GPU's queue it runs with that device and a private CuPy stream current, and the
        kernels that it launches there count as part of it. Cancellation does not wait for a
        function that has begun.
        """
        if not callable(fn) or inspect.iscoroutinefunction(fn):
            raise TypeError(f"fn must be a plain function, not {fn!r}")
        threads = self._operation.proactor.waiters
        return self._add(lambda: wait_detached(threads.submit(self._backend.call, fn)))

    def record(self) -> Event:
        """An event for all the work that has been queued so far."""
        self._check_usable()
        return Event(self._last, self._outcome)

    def wait(self, event: Event) -> Event:
        """Hold later work until `event`, of any queue or device. Its failure fails this queue."""
        [event] = checked_events([event])
        return self._add(event._wait)
