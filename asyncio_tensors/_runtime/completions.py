"""The core's jobs as futures, which are finished by an event loop or by a thread."""

import errno
import os
from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any, TypeVar

from .._core import start_slice
from .._native import Job, Lanes, Port
from .futures import Cancelled, Future, release_frames
from .memory import start_bare_thread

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
        """If this is interrupted, it may be called again."""
        job = self._job
        if job is None:
            self._notify()
            return
        try:
            if job.error == errno.ECANCELED:
                raise Cancelled
            self._value = job.result()
        except BaseException as error:
            release_frames(error)
            self.error = error
        del job
        self._job, self.done = None, True  # it lets go of the caller's buffers before that wakes
        self._notify()


def _finish_all(port: Port) -> None:
    while port.busy:
        port.wait()
        start_slice()
        complete = list(port.take())[::-1]
        while complete:
            complete.pop()()


class ThreadCompletions:
    """While any job is in flight, a thread waits in the core, and finishes their futures.

    `start` has a function called, by a new thread if it can. Two do no harm, so there is no lock.
    """

    def __init__(self, start: Callable[[Callable[[], None]], Future[None]]) -> None:
        self._start = start
        self._port = Port()
        self._serving: list[None] = []

    def submit(self, lanes: Lanes, job: Job[T]) -> Future[T]:
        future = _Running(job, self._port)
        try:
            lanes.submit(job, self._port, future.complete)
        except RuntimeError as error:
            future.fail(error)
            return future
        if not self._serving:
            self._start(partial(self._serve, serving := [None]))
            self._serving = serving
        return future

    def _serve(self, serving: list[None]) -> None:
        _finish_all(self._port)
        serving.clear()
        _finish_all(self._port)  # those that came just before


class LoopCompletions(ABC):
    """While any job is in flight, an event loop watches one descriptor, and finishes their futures.

    No other thread needs the GIL for that. Use it only on that loop.
    """

    def __init__(self) -> None:
        self._port = Port()
        self._fd: int | None = None

    @abstractmethod
    def _watch(self, fd: int) -> None:
        """Call `_finish_complete` whenever `fd` is readable, until `_unwatch`."""

    @abstractmethod
    def _unwatch(self, fd: int) -> None: ...

    @property
    def _loop_is_closed(self) -> bool:
        return False

    def submit(self, lanes: Lanes, job: Job[T]) -> Future[T] | None:
        """None if the process has no descriptor or thread to spare."""
        if self._fd is None:
            _clean_up_after_closed_loops()
            if (fd := self._port.open()) is None:
                return None
            self._watch(fd)
            _watching[self] = self._fd = fd
        future = _Running(job, self._port)
        try:
            lanes.submit(job, self._port, future.complete)
        except RuntimeError:
            self._finish_complete()
            return None
        return future

    def finishes(self, future: Future[Any]) -> bool:
        return isinstance(future, _Running) and future.port is self._port

    def _finish_complete(self) -> None:
        self._port.call_back()
        if not self._port.busy and (fd := self._fd) is not None:
            self._fd = None
            _watching.pop(self, None)
            self._unwatch(fd)
            self._port.close()


_watching: dict[LoopCompletions, int] = {}


def _clean_up_after_closed_loops() -> None:
    """A loop may be closed under its tasks, and then never takes their jobs."""
    for each in _watching.copy():
        if each._loop_is_closed and _watching.pop(each, None) is not None:
            each._port.cancel_all()
            start_bare_thread(partial(_drain, each._port))


def _drain(port: Port) -> None:
    while port.busy:
        with suppress(RuntimeError):  # from waking a task of that loop
            port.wait()
            port.call_back()
    port.close()


def _after_fork() -> None:
    global _watching
    _watching = {}


os.register_at_fork(after_in_child=_after_fork)
