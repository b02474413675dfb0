"""Where a coroutine runs: an asyncio loop, a trio run, or a thread that may block.

This is the only module that tells them apart. Other threads reach a home through `post`, which
wakes it once for a whole batch.
"""

import asyncio
import importlib
import os
import sys
import threading
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Coroutine
from contextlib import suppress
from contextvars import Context, copy_context
from functools import partial
from time import perf_counter
from typing import Any, TypeAlias, TypeVar

import anyio
import anyio.lowlevel

from .futures import Future

T = TypeVar("T")
Main: TypeAlias = Callable[[], Coroutine[Any, Any, None]]

_POSTS_PER_TURN = 128
_SIGNAL_SECONDS = 0.2  # a Ctrl-C that comes just before a wait does not interrupt it

with suppress(ImportError):  # anyio would import this on first use, holding the loop for 20 ms
    importlib.import_module("anyio._backends._asyncio")


class Home(ABC):
    key: object
    """The same for all homes of one loop."""

    resumed = 0.0
    """When a `wait` last ended. The task that is running now has not held its loop for longer."""

    @abstractmethod
    async def wait(self, future: Future[Any]) -> None:
        """Wait for `future`. Cancellation ends the wait and leaves the future alone."""

    @abstractmethod
    async def settle(self, future: Future[Any]) -> None:
        """Wait for `future` whatever happens; an interruption is raised afterwards."""

    @abstractmethod
    async def checkpoint(self) -> None:
        """Let other tasks run, and notice cancellation."""


class LoopHome(Home):
    def __init__(self, key: object, call_soon: Callable[[Callable[[], None]], object]) -> None:
        self.key = key
        self._call_soon = call_soon
        self._inbox: deque[Callable[[], object]] = deque()
        self._woken = False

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
        await anyio.lowlevel.checkpoint()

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


class AsyncioHome(LoopHome):
    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        super().__init__(loop, loop.call_soon_threadsafe)
        self._loop = loop
        self._tasks: set[asyncio.Task[None]] = set()

    def soon(self, callback: Callable[[], object]) -> None:
        self._loop.call_soon(callback)

    async def wait(self, future: Future[Any]) -> None:
        waiter = self._loop.create_future()
        wake = partial(self.post, partial(_resolve, waiter))
        future.on_done(wake)
        try:
            await waiter
        except BaseException:
            future.forget(wake)
            raise
        self.resumed = perf_counter()

    def spawn(self, main: Main, context: Context | None, ended: Callable[[], None]) -> None:
        task = self._loop.create_task(main(), name="asyncio_tensors", context=context)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        task.add_done_callback(lambda _: ended())


class TrioHome(LoopHome):
    async def wait(self, future: Future[Any]) -> None:
        event = sys.modules["trio"].Event()
        wake = partial(self.post, event.set)
        future.on_done(wake)
        try:
            await event.wait()
        except BaseException:
            future.forget(wake)
            raise
        self.resumed = perf_counter()

    def spawn(self, main: Main, context: Context | None, ended: Callable[[], None]) -> None:
        context = copy_context() if context is None else context
        sys.modules["trio"].lowlevel.spawn_system_task(main, context=context)


class ThreadHome(Home):
    """The blocking API. Its waits block, so its coroutines never suspend."""

    def __init__(self) -> None:
        self.key = self

    async def wait(self, future: Future[Any]) -> None:
        lock = threading.Lock()
        lock.acquire()
        future.on_done(lock.release)
        while not lock.acquire(timeout=_SIGNAL_SECONDS):
            pass

    async def settle(self, future: Future[Any]) -> None:
        interruption = None
        while not future.done:
            try:
                await self.wait(future)
            except BaseException as error:  # whatever a signal handler raises
                interruption = error
        if interruption is not None:
            raise interruption

    async def checkpoint(self) -> None:
        pass


class _Local(threading.local):
    loop: LoopHome | None = None
    blocking = False
    library = False


_local = _Local()
_threads = ThreadHome()


def current_home() -> Home:
    return _threads if _local.blocking else current_loop()


def current_loop() -> LoopHome:
    home = _local.loop
    loop = asyncio._get_running_loop()
    trio = sys.modules.get("trio.lowlevel")
    if trio is not None and (loop is None or asyncio.current_task(loop) is None):
        with suppress(RuntimeError):
            token = trio.current_trio_token()
            if home is None or home.key is not token:
                home = _local.loop = TrioHome(token, token.run_sync_soon)
            return home
    if loop is None:
        raise RuntimeError("no event loop is running; for blocking code, use asyncio_tensors.sync")
    if home is None or home.key is not loop:
        home = _local.loop = AsyncioHome(loop)
    return home


def mark_library_thread() -> None:
    _local.library = True


def on_library_thread() -> bool:
    return _local.library


def block_on(coroutine: Coroutine[Any, Any, T]) -> T:
    """Run on this thread a coroutine that waits only through `current_home()`."""
    if _local.library and asyncio._get_running_loop() is not None:
        coroutine.close()
        raise RuntimeError("a blocking call would stall the pool's own loop; await it instead")
    outer, _local.blocking = _local.blocking, True
    try:
        coroutine.send(None)
    except StopIteration as stop:
        result: T = stop.value
        return result
    finally:
        _local.blocking = outer
    raise AssertionError("a coroutine of the blocking API tried to suspend")


def _after_fork() -> None:
    global _threads
    _threads = ThreadHome()  # readers and writers of the parent now belong to another home
    _local.loop = None
    _local.blocking = _local.library = False


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
