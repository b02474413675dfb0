"""The core's jobs as futures."""

import errno
import threading
from typing import TypeVar

from .._core import start_slice
from .._native import Job, Lanes, Port
from .futures import Cancelled, Future, release_frames
from .workers import Workers

T = TypeVar("T")


class _Running(Future[T]):
    __slots__ = ("_job",)

    def __init__(self, job: Job[T]) -> None:
        super().__init__()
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


class Completions:
    """Submits jobs to `lanes`. While any is in flight, one of `threads` finishes their futures."""

    def __init__(self, lanes: Lanes, threads: Workers) -> None:
        self._lanes, self._threads = lanes, threads
        self._port = Port()
        self._lock = threading.Lock()
        self._in_flight = 0

    def submit(self, job: Job[T]) -> Future[T]:
        future = _Running(job)
        try:
            with self._lock:
                self._lanes.submit(job, self._port, future.complete)
                self._in_flight += 1
                first = self._in_flight == 1
        except RuntimeError as error:
            future.fail(error)
            return future
        if first and self._threads.submit(self._finish_all).error is not None:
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
            complete.reverse()
            while complete:
                complete.pop()()
