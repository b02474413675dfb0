"""Coroutines that run apart from whoever waits for them, and the ways to wait.

The rule that makes cancellation clean: whoever starts work on a buffer does not return before
that work is done. `join` and `stop` keep it under cancel scopes and repeated `Task.cancel()`.
"""

import threading
from collections import deque
from collections.abc import Awaitable, Callable, Iterable, Sequence
from contextvars import Context
from functools import partial
from typing import Any, TypeVar

import anyio

from .futures import Future, Signal, Withdrawn
from .homes import LoopHome, current_home, current_loop

T = TypeVar("T")


class Task(Future[T]):
    """A call of an async function, which any thread may cancel."""

    __slots__ = ("_call", "_cancelled", "_context", "_home", "_scope")

    def __init__(self, call: Callable[[], Awaitable[T]], context: Context | None = None) -> None:
        super().__init__()
        self._call: Callable[[], Awaitable[T]] | None = call
        self._context = context
        self._cancelled = False
        self._home: LoopHome | None = None
        self._scope: anyio.CancelScope | None = None

    def start(self, home: LoopHome) -> None:
        """Call this on `home` itself."""
        self._home = home
        home.spawn(self._main, self._context, self._ended)

    def _ended(self) -> None:
        if not self.done:
            self._call = None
            self.fail(Withdrawn())

    async def run_here(self, home: LoopHome) -> T:
        """Instead of `start`: run it as part of the calling task."""
        self._home = home
        try:
            return await self._run()
        finally:
            self.fail(Withdrawn())

    def cancel(self) -> None:
        self._cancelled = True
        if self._home is not None and not self.done:
            self._home.post(self._cancel_scope)

    def _cancel_scope(self) -> None:
        if self._scope is not None:
            self._scope.cancel()

    async def _run(self) -> T:
        call, self._call = self._call, None
        if call is not None and not self._cancelled:
            with anyio.CancelScope() as self._scope:
                return await call()
        raise Withdrawn

    async def _main(self) -> None:
        cancelled = anyio.get_cancelled_exc_class()
        try:
            value = await self._run()
        except (cancelled, GeneratorExit):  # the loop itself is shutting down
            self.fail(Withdrawn())
            raise
        except Withdrawn:  # its traceback would keep the call's arrays until the collector runs
            self.fail(Withdrawn())
        except BaseException as error:
            self.fail(error)
        else:
            self.finish(value)


def spawn(function: Callable[..., Awaitable[T]], *args: object) -> Task[T]:
    """Start a task on the current loop. The caller must `join` or `stop` it."""
    task = Task(partial(function, *args))
    task.start(current_loop())
    return task


async def wait(future: Future[T]) -> T:
    """The result of `future`. Cancellation leaves the work running."""
    if not future.done:
        await current_home().wait(future)
    return future.result()


def block(future: Future[T]) -> T:
    """The result of `future`, for plain calls that are allowed to block."""
    done = threading.Event()
    future.on_done(done.set)
    done.wait()
    return future.result()


async def join(future: Future[T]) -> T:
    """The result of `future`. Cancellation stops the work, and waits until it has stopped."""
    home = current_home()
    try:
        await home.wait(future)
    except BaseException:
        future.cancel()
        await home.settle(future)
        raise
    return future.result()


async def acquire(future: Future[T], release: Callable[[T], Awaitable[object]]) -> T:
    """As `join`, for work that opens something. If cancellation comes too late, release that."""
    try:
        return await join(future)
    except BaseException:
        if future.error is None:
            await release(future.result())
        raise


async def complete(future: Future[T]) -> T:
    """The result of `future`. Cancellation waits for it: this is for cleaning up."""
    if not future.done:
        await current_home().settle(future)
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


async def stop(futures: Iterable[Future[Any]]) -> None:
    """Cancel some work and wait until it is over, dropping its results and errors."""
    running = [future for future in futures if not future.done]
    for future in running:
        future.cancel()
    await complete(all_done(running))


async def together(calls: Sequence[Callable[[], Awaitable[object]]]) -> None:
    """Run `calls` concurrently on this loop. The first error stops the rest and is raised bare.

    A blocking caller, who does only small work itself, runs them in turn.
    """
    if len(calls) == 1 or not isinstance(current_home(), LoopHome):
        for call in calls:
            await call()
        return
    signal = Signal()
    tasks = [spawn(call) for call in calls]
    for task in tasks:
        task.on_done(signal.fire)
    try:
        while True:
            woken = signal.arm()
            if len([task.result() for task in tasks if task.done]) == len(tasks):
                return
            await wait(woken)
    finally:
        await stop(tasks)


class Turns:
    """A first-come, first-served lock for the tasks of one loop, or for blocking threads."""

    def __init__(self) -> None:
        self.line: deque[Future[None]] = deque()

    async def __aenter__(self) -> None:
        turn: Future[None] = Future()
        self.line.append(turn)
        try:
            if self.line[0] is not turn:
                await wait(turn)
        except BaseException:
            self.line.remove(turn)
            self._call_next()
            raise

    async def __aexit__(self, *_: object) -> None:
        self.line.popleft()
        self._call_next()

    async def idle(self) -> None:
        """Wait, even if cancelled, until those now in line have had their turns."""
        turn: Future[None] = Future()
        self.line.append(turn)
        try:
            if self.line[0] is not turn:
                await complete(turn)
        finally:
            await self.__aexit__()

    def _call_next(self) -> None:
        try:
            self.line[0].finish(None)
        except IndexError:
            return
