"""The life of one remote endpoint on its proactor's loop.

Connections belong to the loop that made them. One task there opens the endpoint, sleeps, and
cleans up when it is cancelled: by `aclose`, or by the loop itself when the pool closes first.
"""

import threading
from collections.abc import Awaitable, Callable
from contextlib import AsyncExitStack
from functools import partial
from typing import Any, TypeVar

import anyio

from ..._runtime import (
    Cancelled,
    Future,
    Proactor,
    Task,
    cancel_and_wait,
    wait_detached,
    wait_or_cancel,
)

T = TypeVar("T")


async def unchained(work: Callable[..., Awaitable[T]], *args: object) -> T:
    """The errors of HTTP libraries carry whole requests, so none may hang from one of ours."""
    try:
        return await work(*args)
    except Exception as error:
        error.__cause__ = error.__context__ = None
        raise


class Session:
    def __init__(self, proactor: Proactor, label: str) -> None:
        self.proactor = proactor
        self.label = label
        self._lock = threading.Lock()
        self._tasks: set[Task[Any]] = set()
        self._closed = False

    async def open(self, build: Callable[["Session", AsyncExitStack], Awaitable[T]]) -> T:
        """What `build` returns. What it leaves on the stack is undone when the session ends."""
        built: Future[T] = Future()
        keeper = self._keeper = self.proactor.spawn(partial(self._keep, build, built))
        keeper.on_done(lambda: None if built.done else built.fail(keeper.error or Cancelled()))
        try:
            return await wait_detached(built)
        except BaseException:
            await self.aclose()
            raise

    async def _keep(self, build: Callable[..., Awaitable[T]], built: Future[T]) -> None:
        cleanup = AsyncExitStack()
        try:
            built.finish(await unchained(build, self, cleanup))
            await anyio.sleep_forever()
        finally:
            with self._lock:
                self._closed, running = True, list(self._tasks)
            with anyio.CancelScope(shield=True):
                async with cleanup:
                    await cancel_and_wait(running)

    def start(self, work: Callable[..., Awaitable[T]], *args: object) -> Task[T]:
        """From any thread: begin `work`, which closing will cancel."""
        with self._lock:
            if self._closed:
                raise Cancelled
            task = self.proactor.spawn(partial(unchained, work, *args))
            self._tasks.add(task)
        task.on_done(partial(self._forget, task))
        return task

    def _forget(self, task: Task[Any]) -> None:
        with self._lock:
            self._tasks.discard(task)

    async def run(self, work: Callable[..., Awaitable[T]], *args: object) -> T:
        return await wait_or_cancel(self.start(work, *args))

    async def aclose(self) -> None:
        await cancel_and_wait([self._keeper])
