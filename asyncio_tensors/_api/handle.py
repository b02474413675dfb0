"""What readers, writers and queues share: they are opened, belong to one loop, and close."""

import os
import sys
from abc import ABC, abstractmethod
from typing import ClassVar, Self

from .._runtime import Future, Scheduler, current_scheduler, on_calling_thread, wait_shielded
from .operation import Operation


def _users_line() -> str | None:
    """Where the library was called from; None in a task of its own."""
    frame = sys._getframe().f_back
    while frame is not None:
        package = frame.f_globals.get("__name__", "").partition(".")[0]
        if package not in (__name__.partition(".")[0], "contextlib"):
            return f"{frame.f_code.co_filename}:{frame.f_lineno}"
        if frame.f_code.co_qualname == "Task._run":
            break
        frame = frame.f_back
    return None


class Handle(ABC):
    """The base of all that is used with `async with`.

    It holds no task group, so it may be opened and closed in different tasks.
    """

    _kind: ClassVar[str]
    _statement = "async with"

    def __init__(self, operation: Operation) -> None:
        self._operation = operation
        self._ledger = operation.pool.ledger()
        self._made_at = None if self._ledger is None else on_calling_thread(_users_line)
        self._scheduler: Scheduler | None = None
        self._closed: Future[None] | None = None

    @abstractmethod
    async def _open(self) -> None: ...

    @abstractmethod
    async def _close(self, error: BaseException | None) -> None:
        """Release everything, even if cancelled. `error` is what ended the body."""

    def _describe(self, kind: type) -> str:
        public = next(each for each in kind.__mro__ if "._" not in each.__module__)
        state = "closed" if self._closed else "open" if self._scheduler else "not yet open"
        return f"<{public.__module__}.{public.__qualname__}, {state}>"

    def __repr__(self) -> str:
        return self._describe(type(self))

    def _not_open(self) -> RuntimeError:
        return RuntimeError(f"the {self._kind} is not open; enter it with `{self._statement}`")

    def _check_scheduler(self) -> None:
        if self._scheduler is None:
            raise self._not_open()
        if self._scheduler.key is not current_scheduler().key:
            raise RuntimeError(
                f"the {self._kind} belongs to the event loop and process that opened it, "
                "and cannot be used from another"
            )

    def _check_usable(self) -> None:
        if self._closed is not None:
            raise ValueError(f"the {self._kind} is closed")
        self._check_scheduler()

    async def __aenter__(self) -> Self:
        if self._scheduler is not None or self._closed is not None:
            raise RuntimeError(f"a {self._kind} can be opened only once")
        await self._open()
        self._scheduler, self._process = current_scheduler(), os.getpid()
        if self._closed is not None:  # by another task, meanwhile
            error = ValueError(f"the {self._kind} is closed")
            await self._close(error)
            raise error
        if self._made_at and self._ledger is not None:
            self._ledger[self] = f"a {self._kind} that was opened at {self._made_at}"
        return self

    async def __aexit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if self._closed is None and self._scheduler is not None:
            if error is not None and self._process != os.getpid():
                return  # a forked child is on its way out, and the handle is its parent's
            self._check_scheduler()
        ours: Future[None] = Future()
        self._closed = closed = vars(self).setdefault("_closer", ours)  # atomic, among threads
        if closed is not ours:
            await wait_shielded(closed)
            return
        try:
            if self._scheduler is not None:
                await self._close(error)
        finally:
            (self._ledger or {}).pop(self, None)
            ours.finish(None)

    async def aclose(self) -> None:
        """Close it, from any task of its loop. A second call only waits for the first."""
        await self.__aexit__(None, None, None)
