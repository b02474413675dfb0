"""First-come, first-served waiting: for a lock, and for shares of something scarce."""

import threading
from abc import ABC, abstractmethod
from collections import deque
from typing import Generic, TypeVar

from .futures import Future
from .tasks import wait_detached, wait_shielded

A = TypeVar("A")
T = TypeVar("T")


class FifoLock:
    """A first-come, first-served lock for the tasks of one loop, or for blocking threads."""

    def __init__(self) -> None:
        self.line: deque[Future[None]] = deque()

    async def __aenter__(self) -> None:
        turn: Future[None] = Future()
        self.line.append(turn)
        try:
            if self.line[0] is not turn:
                await wait_detached(turn)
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
                await wait_shielded(turn)
        finally:
            await self.__aexit__()

    def _call_next(self) -> None:
        try:
            self.line[0].finish(None)
        except IndexError:
            return


class WaitQueue(ABC, Generic[A, T]):
    """Requests that wait for a grant, from any scheduler. A cancelled one loses nothing.

    Attributes:
        strict: A request that cannot be granted holds up those behind it.
    """

    strict = True

    def __init__(self) -> None:
        self.line: deque[tuple[A, Future[T]]] = deque()
        self._lock = threading.Lock()

    @abstractmethod
    def _take(self, request: A) -> T | None:
        """Under the lock: grant it if that is possible now."""

    @abstractmethod
    def release(self, grant: T) -> None:
        """From any thread. It must call `_serve`."""

    def try_acquire(self, request: A, *, ahead_of_line: bool = False) -> T | None:
        # Unless it is strict, whoever is still in line could not have been granted this.
        with self._lock:
            blocked = self.strict and self.line and not ahead_of_line
            return None if blocked else self._take(request)

    async def acquire(self, request: A) -> T:
        if (grant := self.try_acquire(request)) is not None:
            return grant
        granted: Future[T] = Future()
        with self._lock:
            self.line.append((request, granted))
        try:
            self._serve()
            return await wait_detached(granted)
        except BaseException:
            with self._lock:
                if waiting := (request, granted) in self.line:
                    self.line.remove((request, granted))
            if waiting:
                self._serve()
            else:
                granted.on_done(lambda: self.release(granted.result()))
            raise

    def _serve(self) -> None:
        grants, index = [], 0
        with self._lock:
            while index < len(self.line) and not self._exhausted():
                request, granted = self.line[index]
                if (grant := self._take(request)) is not None:
                    del self.line[index]
                    grants.append((granted, grant))
                elif self.strict:
                    break
                else:
                    index += 1
        for granted, grant in grants:
            granted.finish(grant)

    def _exhausted(self) -> bool:
        return False
