"""Coroutines that run apart from whoever waits for them, and the ways to wait.

The rule that makes cancellation clean: whoever starts work on a buffer does not return before
that work is done. `wait_or_cancel` and `cancel_and_wait` keep it under cancel scopes and repeated
`Task.cancel()`.
"""

import threading
from collections import deque
from collections.abc import Awaitable, Callable, Iterable, Sequence
from contextvars import Context
from typing import Any, Generic, Self, TypeVar, TypeVarTuple

import anyio

from .blocking import BlockingCall
from .futures import Cancelled, Future, Wakeup, release_frames
from .lanes import Lane, current_lane
from .schedulers import LoopScheduler, current_loop, current_scheduler

A = TypeVar("A")
T = TypeVar("T")
Ts = TypeVarTuple("Ts")


class Task(Future[T]):
    """A call of an async function, which any thread may cancel."""

    __slots__ = ("_call", "_cancelled", "_context", "_scheduler", "_scope")

    def __init__(self, call: Callable[[], Awaitable[T]], context: Context | None = None) -> None:
        super().__init__()
        self._call: Callable[[], Awaitable[T]] | None = call
        self._context = context
        self._cancelled = False
        self._scheduler: LoopScheduler | None = None
        self._scope: anyio.CancelScope | None = None

    def start(self, scheduler: LoopScheduler) -> None:
        """Call this on `scheduler` itself."""
        self._scheduler = scheduler
        scheduler.spawn(self._main, self._context, self._ended)

    def _ended(self) -> None:
        if not self.done:
            self._call = None
            self.fail(Cancelled())

    async def run_here(self, scheduler: LoopScheduler) -> T:
        """Instead of `start`: run it as part of the calling task."""
        self._scheduler = scheduler
        try:
            return await self._run()
        finally:
            self.fail(Cancelled())

    def cancel(self) -> None:
        self._cancelled = True
        if self._scheduler is not None and not self.done:
            self._scheduler.post(self._cancel_scope)

    def _cancel_scope(self) -> None:
        if self._scope is not None:
            self._scope.cancel()

    async def _run(self) -> T:
        call, self._call = self._call, None
        if call is not None and not self._cancelled:
            with anyio.CancelScope() as self._scope:
                try:
                    return await call()
                except BaseException as error:
                    release_frames(error)
                    raise
        raise Cancelled

    async def _main(self) -> None:
        cancelled = anyio.get_cancelled_exc_class()
        try:
            value = await self._run()
        except (cancelled, GeneratorExit):  # the loop itself is shutting down
            self.fail(Cancelled())
            raise
        except Cancelled:
            self.fail(Cancelled())
        except BaseException as error:
            self.fail(error)
        else:
            self.finish(value)


async def wait_detached(future: Future[T]) -> T:
    """The result of `future`. Cancellation leaves the work running."""
    if not future.done:
        await current_scheduler().wait(future)
    return future.result()


def block(future: Future[T]) -> T:
    """The result of `future`, for plain calls that are allowed to block."""
    if not future.done:
        done = threading.Lock()
        done.acquire()
        future.on_done(done.release)
        done.acquire()
    return future.result()


async def wait_or_cancel(future: Future[T]) -> T:
    """The result of `future`. Cancellation stops the work, and waits until it has stopped."""
    scheduler = current_scheduler()
    try:
        await scheduler.wait(future)
    except BaseException:
        future.cancel()
        await scheduler.settle(future)
        raise
    return future.result()


async def acquire(future: Future[T], release: Callable[[T], Awaitable[object]]) -> T:
    """As `wait_or_cancel`, for work that opens something; a late cancellation releases that."""
    try:
        return await wait_or_cancel(future)
    except BaseException:
        if future.error is None:
            await release(future.result())
        raise


async def wait_shielded(future: Future[T]) -> T:
    """The result of `future`. Cancellation waits for it: this is for cleaning up."""
    if not future.done:
        await current_scheduler().settle(future)
    return future.result()


def all_done(futures: Iterable[Future[Any]]) -> Future[None]:
    """A future that finishes when all of `futures` are done, however they end."""
    result: Future[None] = Future()
    waiting = list(futures)

    def step() -> None:
        while waiting:
            future = waiting.pop()
            if not future.done:
                future.on_done(step)
                return
        result.finish(None)

    step()
    return result


async def cancel_and_wait(futures: Iterable[Future[Any]]) -> None:
    """Cancel some work and wait until it is over, dropping its results and errors."""
    running = [future for future in futures if not future.done]
    for future in running:
        future.cancel()
    await wait_shielded(all_done(running))


def spawn(function: Callable[[*Ts], Awaitable[T]], *args: *Ts) -> Future[T]:
    """Start a task on the current loop, or a lane beside the current one. Wait for it later."""
    work = lambda: function(*args)  # noqa: E731
    if (lane := current_lane()) is not None:
        return Lane(work, lane.bulk, lane.bulk).start()
    task = Task(work)
    task.start(current_loop())
    return task


async def together(
    calls: Sequence[Callable[[], Awaitable[object]]], *, helpers: bool = False
) -> None:
    """Run `calls` concurrently. The first error stops the rest, and is raised bare.

    On a lane they run in parallel, the first on that very lane. A blocking caller, who does only
    small work itself, runs them in turn. With `helpers`, the others only share the first one's
    work, so a lane does not wait for those that have found no thread by its end.
    """
    scheduler = current_scheduler()
    if len(calls) == 1 or isinstance(scheduler, BlockingCall):
        for call in calls:
            await call()
        return
    own = calls[:1] if isinstance(scheduler, Lane) else ()
    wakeup = Wakeup()
    tasks = [spawn(call) for call in calls[len(own) :]]
    try:
        for call in own:
            await call()
        if helpers and own:
            tasks = [task for task in tasks if not (isinstance(task, Lane) and task.withdraw())]
        for task in tasks:
            task.on_done(wakeup.fire)
        while True:
            woken = wakeup.arm()
            if len([task.result() for task in tasks if task.done]) == len(tasks):
                return
            await wait_detached(woken)
    finally:
        await cancel_and_wait(tasks)


async def map_bounded(
    function: Callable[[A], Awaitable[T]], items: Iterable[A], width: int
) -> list[T]:
    """The results of `function` for each item, in order, with up to `width` running `together`."""
    waiting = deque(enumerate(items))
    results: list[Any] = [None] * len(waiting)

    async def work() -> None:
        try:
            while True:
                try:
                    index, item = waiting.popleft()
                except IndexError:
                    return
                results[index] = await function(item)
        finally:
            waiting.clear()

    await together([work] * min(width, len(waiting)), helpers=True)
    return results


class Prefetcher(Generic[T]):
    """Keeps up to `depth` pieces of work running, and gives their results in order.

    `start` begins the next piece, or gives None at the end. A cancelled wait loses nothing.
    """

    def __init__(self, start: Callable[[], Future[T] | None], depth: int) -> None:
        self.running: deque[Future[T]] = deque()
        self._start = start
        self.depth = depth

    def fill(self) -> None:
        while len(self.running) < self.depth and (future := self._start()) is not None:
            self.running.append(future)

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> T:
        self.fill()
        if not self.running:
            raise StopAsyncIteration
        result = await wait_detached(self.running[0])
        if self.running:  # unless it was closed meanwhile
            self.running.popleft()
        return result

    async def aclose(self) -> None:
        try:
            await cancel_and_wait(self.running)
        finally:
            self.running.clear()
