"""The core's jobs as futures, which are finished by an event loop or by a thread."""

import errno
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, TypeVar

from .._core import start_slice
from .._native import Job, Lanes, Port
from .futures import Cancelled, Future, release_frames

T = TypeVar("T")


class _Running(Future[T]):
    __slots__ = ("_job", "port")

    def __init__(self, job: Job[T], port: Port) -> None:
        super().__init__()
        self.port = port
        self._job: Job[T] | None = job

    def cancel(self) -> None:
        if (job := self._job) is not None:
            job.cancel()

    def complete(self) -> None:
        job, self._job = self._job, None
        assert job is not None
        try:
            if job.error == errno.ECANCELED:
                raise Cancelled
            value = job.result()
        except BaseException as error:
            del job
            release_frames(error)
            self.fail(error)
        else:
            del job  # let go of the caller's buffers before it wakes
            self.finish(value)


def _call_all(callbacks: list[Callable[[], object]]) -> None:
    callbacks.reverse()
    while callbacks:
        callbacks.pop()()


class ThreadCompletions:
    """While any job is in flight, a thread waits in the core, and finishes their futures.

    `start` has a thread call a function.
    """

    def __init__(self, start: Callable[[Callable[[], None]], Future[None]]) -> None:
        self._start = start
        self._port = Port()
        self._lock = threading.Lock()
        self._in_flight = 0

    def submit(self, lanes: Lanes, job: Job[T]) -> Future[T]:
        future = _Running(job, self._port)
        try:
            with self._lock:
                lanes.submit(job, self._port, future.complete)
                self._in_flight += 1
                first = self._in_flight == 1
        except RuntimeError as error:
            future.fail(error)
            return future
        if first and self._start(self._finish_all).error is not None:
            self._finish_all()  # no thread can be started, and the job has begun
        return future

    def _finish_all(self) -> None:
        left = 1
        while left:
            self._port.wait()
            start_slice()
            complete = list(self._port.take())
            with self._lock:
                left = self._in_flight = self._in_flight - len(complete)
            _call_all(complete)


class LoopCompletions(ABC):
    """While any job is in flight, an event loop watches one descriptor, and finishes their futures.

    No other thread needs the GIL for that. Use it only on that loop.
    """

    def __init__(self) -> None:
        self._port = Port()
        self._in_flight = 0
        self._fd: int | None = None

    @abstractmethod
    def _watch(self, fd: int) -> None:
        """Call `_finish_complete` whenever `fd` is readable, until `_unwatch`."""

    @abstractmethod
    def _unwatch(self, fd: int) -> None: ...

    def submit(self, lanes: Lanes, job: Job[T]) -> Future[T] | None:
        """None if the process has no descriptor or thread to spare."""
        future, watched = _Running(job, self._port), self._fd is not None
        if self._fd is None:
            self._fd = self._port.open()
        if self._fd is None:
            return None
        try:
            lanes.submit(job, self._port, future.complete)
        except RuntimeError:
            if not watched:
                self._close()
            return None
        self._in_flight += 1
        if not watched:
            self._watch(self._fd)
        return future

    def finishes(self, future: Future[Any]) -> bool:
        return isinstance(future, _Running) and future.port is self._port

    def _close(self) -> None:
        self._fd = None
        self._port.close()

    def _finish_complete(self) -> None:
        complete = list(self._port.take())
        self._in_flight -= len(complete)
        if not self._in_flight and self._fd is not None:
            self._unwatch(self._fd)
            self._close()
        _call_all(complete)
