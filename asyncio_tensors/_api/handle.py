"""What readers, writers and queues share: they are opened, belong to one loop, and close."""

import os
import sys
from abc import ABC, abstractmethod
from contextlib import AbstractAsyncContextManager
from typing import Any, ClassVar, Generic, Self, TypeVar

from .._runtime import (
    Future,
    Pool,
    Scheduler,
    current_scheduler,
    on_calling_thread,
    shutdown,
    wait_shielded,
)
from .operation import Operation

T = TypeVar("T")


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


def _with_article(kind: str) -> str:
    return f"{'an' if kind[0] in 'aeiou' else 'a'} {kind}"


class _Listed:
    """What the leak check of tests knows of: it is in its pool's ledger while it is open."""

    def __init__(self, pool: Pool) -> None:
        self._ledger = pool.ledger()
        self._made_at = None if self._ledger is None else on_calling_thread(_users_line)

    def _list(self, kind: str) -> None:
        if self._made_at and self._ledger is not None:
            self._ledger[self] = f"{_with_article(kind)} that was opened at {self._made_at}"

    def _unlist(self) -> None:
        (self._ledger or {}).pop(self, None)


class ListedContext(_Listed, Generic[T]):
    """An `asynccontextmanager` that the leak check sees until its user leaves it.

    The handles within it do not show that leak, since a loop that ends closes its generators.
    """

    def __init__(self, context: AbstractAsyncContextManager[T], kind: str, pool: Pool) -> None:
        super().__init__(pool)
        self._context, self._kind = context, kind

    async def __aenter__(self) -> T:
        value = await self._context.__aenter__()
        self._list(self._kind)
        return value

    async def __aexit__(self, *exception: Any) -> bool | None:
        self._unlist()
        return await self._context.__aexit__(*exception)


class Handle(_Listed, ABC):
    """The base of all that is used with `async with`.

    It holds no task group, so it may be opened and closed in different tasks.
    """

    _kind: ClassVar[str]
    _statement = "async with"
    _shutdown = shutdown  # a finalizer may find this module's globals cleared

    def __init__(self, operation: Operation) -> None:
        super().__init__(operation.pool)
        self._operation = operation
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

    def _left_to_exit(self, error: BaseException | None) -> bool:
        """Whether it is too late to close it, and the end of the process does as well.

        That is not so of a writer that would have finished its output, whose closing must fail.
        """
        if not self._shutdown.threads_stopped:
            return False
        is_open = self._scheduler is not None and self._closed is None
        return not (is_open and error is None and self._operation.meter.kind == "bytes_written")

    async def __aenter__(self) -> Self:
        if self._scheduler is not None or self._closed is not None:
            raise RuntimeError(f"{_with_article(self._kind)} can be opened only once")
        await self._open()
        self._scheduler, self._process = current_scheduler(), os.getpid()
        if self._closed is not None:  # by another task, meanwhile
            error = ValueError(f"the {self._kind} is closed")
            await self._close(error)
            raise error
        self._list(self._kind)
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
            self._unlist()
            ours.finish(None)

    async def aclose(self) -> None:
        """Close it, from any task of its loop. A second call only waits for the first."""
        await self.__aexit__(None, None, None)
