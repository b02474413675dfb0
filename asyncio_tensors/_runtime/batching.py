"""Gathers the requests that a loop makes in one turn into a few jobs."""

from collections import deque
from collections.abc import Callable
from typing import Generic, TypeVar

from .futures import Future, Withdrawn
from .homes import Home, LoopHome
from .workers import Lane

A = TypeVar("A")
T = TypeVar("T")


class Request(Future[T], Generic[A, T]):
    """Cancelling stops it only if its batch has not begun."""

    __slots__ = ("claim",)
    claim: list[A]

    def cancel(self) -> None:
        try:
            self.claim.pop()
        except IndexError:
            return
        self.fail(Withdrawn())


class Batcher(Generic[A, T]):
    """`handle` takes a list of arguments on a worker, and gives a result for each.

    A worker that began at the first request would only trade the GIL with the loop that is making
    the others, so the jobs are submitted when the loop's turn is over.
    """

    def __init__(self, lane: Lane, handle: Callable[[list[A]], list[T]], size: int) -> None:
        self._lane = lane
        self._handle = handle
        self._size = size
        self._waiting: dict[Home, deque[Request[A, T]]] = {}

    def request(self, home: Home, argument: A) -> Request[A, T]:
        request: Request[A, T] = Request()
        request.claim = [argument]
        waiting = self._waiting.get(home)
        if waiting is not None:
            waiting.append(request)
        elif isinstance(home, LoopHome):
            self._waiting[home] = deque([request])
            home.soon(lambda: self._flush(home))
        else:
            self._submit([request])
        return request

    def _flush(self, home: Home) -> None:
        waiting = self._waiting.pop(home)
        while waiting:
            self._submit([waiting.popleft() for _ in range(min(self._size, len(waiting)))])

    def _submit(self, requests: list[Request[A, T]]) -> None:
        error = self._lane.submit(self._run, requests, weight=len(requests)).error
        if error is not None:
            for request in requests:
                request.fail(error)

    def _run(self, requests: list[Request[A, T]]) -> None:
        claimed, arguments = [], []
        for request in requests:
            try:
                arguments.append(request.claim.pop())
            except IndexError:
                continue
            claimed.append(request)
        try:
            results = self._handle(arguments)
        except BaseException as error:
            for request in claimed:
                request.fail(error)
        else:
            del arguments
            for request, result in zip(claimed, results, strict=True):
                request.finish(result)
