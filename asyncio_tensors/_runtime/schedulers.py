"""Where a coroutine runs: an asyncio loop, a trio run, a lane, or a thread that may block.

Code that waits only through `current_scheduler()` runs on any of them. Other threads reach a loop
through `post`, which wakes it once for a whole batch.
"""

import asyncio
import importlib
import os
import sys
import threading
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Awaitable, Callable, Coroutine
from contextlib import suppress
from contextvars import Context, copy_context
from functools import partial
from time import perf_counter
from typing import Any, TypeAlias

import anyio
import anyio.lowlevel

from .._core import SLICE_SECONDS, activity, start_slice, this_thread, yield_gil
from .completions import LoopCompletions
from .futures import Future
from .relief import GilRelief

Main: TypeAlias = Callable[[], Coroutine[Any, Any, None]]

_POSTS_PER_TURN = 128
_BUSY_TURN_SECONDS = 1.5e-4

with suppress(ImportError):  # anyio would import this on first use, holding the loop for 20 ms
    importlib.import_module("anyio._backends._asyncio")


class Scheduler(ABC):
    key: object
    """The same for all schedulers of one loop."""

    @abstractmethod
    async def wait(self, future: Future[Any]) -> None:
        """Wait for `future`. Cancellation ends the wait and leaves the future alone."""

    @abstractmethod
    async def settle(self, future: Future[Any]) -> None:
        """Wait for `future` whatever happens; an interruption is raised afterwards."""

    @abstractmethod
    async def checkpoint(self) -> None:
        """Let other tasks run, and notice cancellation."""


class LoopScheduler(Scheduler, LoopCompletions):
    def __init__(self, key: object, call_soon: Callable[[Callable[[], None]], object]) -> None:
        super().__init__()
        self.key = key
        self._call_soon = call_soon
        self._inbox: deque[Callable[[], object]] = deque()
        self._woken = False
        self._relief = None if this_thread.library else GilRelief()

    def post(self, callback: Callable[[], object]) -> None:
        """From any thread: run `callback` on this loop."""
        self._inbox.append(callback)
        self._wake()

    def soon(self, callback: Callable[[], object]) -> None:
        """On this loop: run `callback` after the tasks that are ready now."""
        self.post(callback)

    def _wake(self) -> None:
        if not self._woken:
            self._woken = True
            with suppress(RuntimeError):  # the loop has ended, so nobody is waiting
                self._call_soon(self._drain)

    def _drain(self) -> None:
        self._woken = False
        activity.steps += self._relief is None
        for _ in range(min(len(self._inbox), _POSTS_PER_TURN)):
            self._inbox.popleft()()
        if self._inbox:
            self._wake()

    @abstractmethod
    def spawn(self, main: Main, context: Context | None, ended: Callable[[], None]) -> None:
        """On this loop: start `main`, which must not raise, outside every task group.

        Where a task can be cancelled before its first step, `ended` is called after it.
        """

    async def checkpoint(self) -> None:
        began = perf_counter()
        await self._pass_turn()
        now = perf_counter()
        # Among other busy tasks, this one takes no more than they do.
        turn = now - began if now - began > _BUSY_TURN_SECONDS else SLICE_SECONDS
        this_thread.checkpoint_at = now + min(turn, SLICE_SECONDS)

    @abstractmethod
    def _pass_turn(self) -> Awaitable[None]: ...

    @abstractmethod
    def _plan_check(self, relief: GilRelief) -> None:
        """Have `relief.check` called after its interval, and so on for as long as it has one."""

    async def _suspend(
        self, future: Future[Any], woken: Awaitable[object], wake: Callable[[], object]
    ) -> None:
        relief, post = (
            (None, wake) if self.finishes(future) else (self._relief, partial(self.post, wake))
        )
        if relief is not None:
            relief.waiters += 1
            if relief.hasten():
                self._plan_check(relief)
        future.on_done(post)
        try:
            await woken
        except BaseException:
            future.forget(post)
            raise
        finally:
            if relief is not None:
                relief.waiters -= 1
        start_slice()

    async def settle(self, future: Future[Any]) -> None:
        interruption = None
        with anyio.CancelScope(shield=True):
            while not future.done:
                try:
                    await self.wait(future)
                except (asyncio.CancelledError, KeyboardInterrupt) as error:
                    interruption = error  # Task.cancel() goes through a shield
        if interruption is not None:
            raise interruption


def _resolve(waiter: asyncio.Future[None]) -> None:
    if not waiter.done():
        waiter.set_result(None)


class AsyncioScheduler(LoopScheduler):
    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        super().__init__(loop, loop.call_soon_threadsafe)
        self._loop = loop
        self._tasks: set[asyncio.Task[None]] = set()
        self._timer: asyncio.Handle | None = None

    def soon(self, callback: Callable[[], object]) -> None:
        self._loop.call_soon(callback)

    async def wait(self, future: Future[Any]) -> None:
        waiter = self._loop.create_future()
        await self._suspend(future, waiter, partial(_resolve, waiter))

    def _watch(self, fd: int) -> None:
        Context().run(self._loop.add_reader, fd, self._finish_complete)

    def _unwatch(self, fd: int) -> None:
        self._loop.remove_reader(fd)

    @property
    def _loop_is_closed(self) -> bool:
        return self._loop.is_closed()

    def _pass_turn(self) -> Awaitable[None]:
        return asyncio.sleep(0)

    def _plan_check(self, relief: GilRelief) -> None:
        if self._timer is not None:
            self._timer.cancel()
        if relief.interval is not None:
            self._timer = self._loop.call_later(
                relief.interval, self._check, relief, context=Context()
            )

    def _check(self, relief: GilRelief) -> None:
        self._timer = None
        try:
            relief.check()
        finally:
            self._plan_check(relief)

    def spawn(self, main: Main, context: Context | None, ended: Callable[[], None]) -> None:
        task = self._loop.create_task(main(), name="asyncio_tensors", context=context)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        task.add_done_callback(lambda _: ended())


class TrioScheduler(LoopScheduler):
    _watching: object = None

    async def wait(self, future: Future[Any]) -> None:
        event = sys.modules["trio"].Event()
        await self._suspend(future, event.wait(), event.set)

    def _watch(self, fd: int) -> None:
        trio, self._watching = sys.modules["trio"], object()

        async def watch(mine: object) -> None:
            with trio.CancelScope(shield=True):  # the tasks that wait for these jobs need it
                while self._watching is mine:
                    await trio.lowlevel.wait_readable(fd)
                    self._finish_complete()

        trio.lowlevel.spawn_system_task(watch, self._watching, context=Context())

    def _unwatch(self, fd: int) -> None:
        self._watching = None
        sys.modules["trio"].lowlevel.notify_closing(fd)

    def _pass_turn(self) -> Awaitable[None]:
        return anyio.lowlevel.checkpoint()

    def _plan_check(self, relief: GilRelief) -> None:
        sys.modules["trio"].lowlevel.add_instrument(self)  # a timer would move a test's mock clock

    def before_io_wait(self, timeout: float) -> None:
        """trio calls this on its instruments once a turn."""
        if not timeout and self._relief is not None and self._relief.due:
            self._relief.check()
            if self._relief.interval is None:
                sys.modules["trio"].lowlevel.remove_instrument(self)

    def spawn(self, main: Main, context: Context | None, ended: Callable[[], None]) -> None:
        context = copy_context() if context is None else context
        sys.modules["trio"].lowlevel.spawn_system_task(main, context=context)


class _Local(threading.local):
    loop: LoopScheduler | None = None
    other: Scheduler | None = None


_local = _Local()


def current_scheduler() -> Scheduler:
    return _local.other or current_loop()


def use_scheduler(scheduler: Scheduler | None) -> Scheduler | None:
    """Make it this thread's, in place of any loop, and return the one before."""
    outer, _local.other = _local.other, scheduler
    return outer


async def pace() -> None:
    """In a long stretch of Python, let other tasks and threads run once a millisecond."""
    if perf_counter() > this_thread.checkpoint_at:
        await current_scheduler().checkpoint()
        yield_gil()


def current_loop() -> LoopScheduler:
    scheduler = _local.loop
    loop = asyncio._get_running_loop()
    trio = sys.modules.get("trio.lowlevel")
    if trio is not None and (loop is None or asyncio.current_task(loop) is None):
        with suppress(RuntimeError):
            token = trio.current_trio_token()
            if scheduler is None or scheduler.key is not token:
                scheduler = _local.loop = TrioScheduler(token, token.run_sync_soon)
            return scheduler
    if loop is None:
        raise RuntimeError("no event loop is running; for blocking code, use asyncio_tensors.sync")
    if scheduler is None or scheduler.key is not loop:
        scheduler = _local.loop = AsyncioScheduler(loop)
    return scheduler


def _after_fork() -> None:
    _local.loop = _local.other = None
    this_thread.library, this_thread.token = False, object()
    activity.working = {}  # not `clear`: without the GIL, a thread that is gone may hold its lock


os.register_at_fork(after_in_child=_after_fork)
