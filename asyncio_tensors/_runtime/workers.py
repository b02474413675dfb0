"""Thread pools for blocking calls, and a way to feed them in order."""

import _thread
import os
import signal
import threading
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from time import perf_counter
from types import BuiltinFunctionType
from typing import Any, TypeVar, TypeVarTuple

from .._core import activity, start_slice, this_thread, yield_gil
from .free_threading import (
    CONTEXT_AWARE_WARNINGS,
    FREE_THREADED,
    WAKE_SECONDS,
    library_thread,
    work_context,
)
from .futures import Cancelled, Future, release_frames
from .threadless import python_is_exiting
from .topology import Node

T = TypeVar("T")
Ts = TypeVarTuple("Ts")

_SIGNAL_MASK = signal.pthread_sigmask(signal.SIG_BLOCK, ())
"""A thread that a lane of the core starts would inherit its mask, as would its subprocesses."""

_IDLE_SECONDS = 30.0


def check_threads_are_real() -> None:
    """Ours wait in C. As greenlets, they would stop all the others, their caller included."""
    if type(_thread.get_ident) is not BuiltinFunctionType:
        raise RuntimeError(
            "asyncio_tensors needs real threads, but they have been replaced with greenlets; "
            "under gevent, call patch_all(thread=False)"
        )


def _wake_politely() -> None:
    # A worker that took the CPU from whoever woke it would leave that thread holding the GIL.
    if hasattr(os, "SCHED_BATCH"):
        with suppress(OSError):
            if os.sched_getscheduler(0) == os.SCHED_OTHER:
                os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))


def _sleep(bell: threading.Lock) -> bool:
    """Wait to be rung. Return False if the thread has been idle for long enough to end."""
    naps = max(1, round(_IDLE_SECONDS / WAKE_SECONDS)) if FREE_THREADED else 1
    return any(bell.acquire(timeout=_IDLE_SECONDS / naps) for _ in range(naps))


class Job(Future[T]):
    """A blocking call. Once it has begun, cancelling stops it only at a `job_checkpoint`."""

    __slots__ = ("_claim", "cancelled")

    def __init__(self, function: Callable[..., T], args: tuple[object, ...]) -> None:
        super().__init__()
        if CONTEXT_AWARE_WARNINGS:
            function, args = work_context().run, (function, *args)
        self._claim = [(function, args)]  # whoever pops this decides the outcome
        self.cancelled = False

    def run(self) -> None:
        try:
            function, args = self._claim.pop()
        except IndexError:
            return
        start_slice()
        outer, _current.job = _current.job, self
        try:
            value = function(*args)
        except BaseException as error:
            del function, args
            release_frames(error)
            self.fail(error)
        else:
            del function, args  # let go of the caller's buffers before it wakes
            self.finish(value)
        finally:
            _current.job = outer

    def cancel(self) -> None:
        self.cancelled = True
        self.refuse(Cancelled())

    def refuse(self, error: BaseException) -> None:
        try:
            self._claim.pop()
        except IndexError:
            return
        self.fail(error)


class _Current(threading.local):
    job: Job[Any] | None = None


_current = _Current()


def job_checkpoint() -> None:
    """In a long job: let other threads run, and raise `Cancelled` if it has been cancelled."""
    yield_gil()
    if _current.job is not None and _current.job.cancelled:
        raise Cancelled


class Workers:
    """Up to `limit` daemon threads on one node, started on demand and ended when idle.

    After `close`, a thread ends as soon as it has no job, but jobs still run: a file that
    outlives its pool can be closed.
    """

    def __init__(self, name: str, node: Node, limit: int | None) -> None:
        self.limit = limit
        self._name = name
        self._node = node
        self._lock = threading.Lock()
        self._jobs: deque[Job[Any]] = deque()
        self._threads: set[threading.Thread] = set()
        self._idle: dict[threading.Thread, threading.Lock] = {}
        self._closed = False

    @property
    def has_backlog(self) -> bool:
        return bool(self._jobs)

    def submit(self, function: Callable[[*Ts], T], *args: *Ts) -> Job[T]:
        return self.start(Job(function, args))

    def submit_or_run(self, function: Callable[[*Ts], T], *args: *Ts) -> Job[T]:
        """For cleaning up: if no thread can be started, it is called here."""
        return self.start(Job(function, args), or_run=True)

    def start(self, job: Job[T], *, or_run: bool = False) -> Job[T]:
        thread = None
        with self._lock:
            self._jobs.append(job)
            if self._idle:
                self._idle.popitem()[1].release()  # the one that slept last is the warmest
            elif self.limit is None or len(self._threads) < self.limit:
                thread = library_thread(self._serve, self._name)
                self._threads.add(thread)
        if thread is not None:
            try:
                thread.start()
            except RuntimeError as error:
                with self._lock:
                    self._threads.discard(thread)
                    stranded = self.limit is None or not self._threads
                    if stranded and job in self._jobs:
                        self._jobs.remove(job)
                if stranded and (or_run or python_is_exiting()):
                    job.run()
                elif stranded:
                    job.refuse(error)
        return job

    def owns_this_thread(self) -> bool:
        return threading.current_thread() in self._threads

    def _serve(self) -> None:
        this_thread.library = True
        signal.pthread_sigmask(signal.SIG_SETMASK, _SIGNAL_MASK)
        self._node.bind_thread()
        _wake_politely()
        me = threading.current_thread()
        bell = threading.Lock()
        bell.acquire()
        expired = False
        while True:
            with self._lock:
                if expired and self._idle.pop(me, None) is None:
                    bell.acquire()  # it was rung just after the time ran out
                job = self._jobs.popleft() if self._jobs else None
                if job is None:
                    if expired or self._closed:
                        self._threads.discard(me)
                        return
                    self._idle[me] = bell
            if job is None:
                expired = not _sleep(bell)
            else:
                activity.working[me] = self.limit is not None
                job.run()
                activity.working.pop(me, None)
                job, expired = None, False

    def close(self, *, grace: float | None = None) -> None:
        """End the threads. Those still in a job after `grace` seconds are left to finish it."""
        with self._lock:
            self._closed = True
            threads = self._threads - {threading.current_thread()}
            while self._idle:
                self._idle.popitem()[1].release()
        deadline = None if grace is None else perf_counter() + grace
        for thread in threads:
            if thread.is_alive():
                thread.join(None if deadline is None else max(0, deadline - perf_counter()))


class SerialExecutor:
    """Jobs that run strictly in order, on a thread that is borrowed until none is left."""

    def __init__(self, workers: Workers) -> None:
        self._workers = workers
        self._lock = threading.Lock()
        self._jobs: deque[Job[Any]] = deque()
        self._running = False

    def submit(self, function: Callable[[*Ts], T], *args: *Ts) -> Job[T]:
        job = Job(function, args)
        with self._lock:
            self._jobs.append(job)
            borrow, self._running = not self._running, True
        if borrow and (error := self._workers.submit(self._drain).error) is not None:
            with self._lock:
                stranded, self._jobs, self._running = self._jobs, deque(), False
            for each in stranded:
                each.refuse(error)
        return job

    def _drain(self) -> None:
        while True:
            with self._lock:
                if not self._jobs:
                    self._running = False
                    return
                job = self._jobs.popleft()
            job.run()
