"""Thread pools for blocking calls, and two ways to feed them: in order, and in batches."""

import os
import threading
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from time import perf_counter
from typing import Any, Generic, TypeVar, TypeVarTuple

from .._core import activity, start_slice, this_thread, yield_gil
from .free_threading import (
    CONTEXT_AWARE_WARNINGS,
    FREE_THREADED,
    WAKE_SECONDS,
    library_thread,
    work_context,
)
from .futures import Cancelled, Future, release_frames
from .schedulers import LoopScheduler, Scheduler
from .threadless import python_is_exiting
from .topology import Node

T = TypeVar("T")
Ts = TypeVarTuple("Ts")

_IDLE_SECONDS = 30.0
_SLOW_SECONDS = 250e-6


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

    def start(self, job: Job[T]) -> Job[T]:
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
                if stranded and python_is_exiting():
                    job.run()
                elif stranded:
                    job.refuse(error)
        return job

    def owns_this_thread(self) -> bool:
        return threading.current_thread() in self._threads

    def _serve(self) -> None:
        this_thread.library = True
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
    """Jobs that share one borrowed worker; with a `width` of 1, they run strictly in order.

    Quick jobs are fastest on one thread, since two would trade the GIL at every system call. A
    wider one borrows more workers only while its jobs are slow, as on cold or remote storage.
    """

    def __init__(self, workers: Workers, width: int = 1) -> None:
        self._workers = workers
        self._width = width
        self._lock = threading.Lock()
        self._jobs: deque[tuple[Job[Any], float]] = deque()
        self._running = 0
        self._overdue = 0.0

    def submit(self, function: Callable[[*Ts], T], *args: *Ts, weight: int = 1) -> Job[T]:
        """Queue a job. `weight` is the number of quick operations that the job stands for."""
        job = Job(function, args)
        with self._lock:
            self._jobs.append((job, weight * _SLOW_SECONDS))
            borrow = not self._running or (
                self._running < self._width and perf_counter() > self._overdue
            )
            if borrow:
                self._running += 1
                self._overdue = perf_counter() + 0.01
        if borrow:
            self._borrow()
        return job

    def _borrow(self) -> None:
        error = self._workers.submit(self._drain).error
        if error is not None:
            with self._lock:
                self._running -= 1
                stranded = [] if self._running else [job for job, _ in self._jobs]
            for job in stranded:
                job.refuse(error)

    def _drain(self) -> None:
        slow = None  # how many jobs in a row; one alone may just have waited for the GIL
        while True:
            with self._lock:
                if not self._jobs or (slow == 0 and self._running > 1):
                    self._running -= 1
                    return
                job, allowance = self._jobs.popleft()
                borrow = bool((slow or 0) > 1 and self._jobs and self._running < self._width)
                self._running += borrow
                due = perf_counter() + allowance
                self._overdue = due + 0.01
            if borrow:
                self._borrow()
            job.run()
            slow = (slow or 0) + 1 if perf_counter() > due else 0
            if self._jobs and self._workers.limit is not None and self._workers.has_backlog:
                self._borrow()  # at the back of the queue
                return


A = TypeVar("A")


class BatchedJob(Future[T], Generic[A, T]):
    """One request in a batch. Cancelling stops it only if its batch has not begun."""

    __slots__ = ("claim",)
    claim: list[A]

    def cancel(self) -> None:
        try:
            self.claim.pop()
        except IndexError:
            return
        self.fail(Cancelled())


class JobBatcher(Generic[A, T]):
    """Coalesces small requests into jobs.

    `handle` takes a list of arguments on a worker, and gives a result for each.

    A worker that began on each request would only trade the GIL with the loop that is making them,
    so they go when its turn is over. Unless the last turn was short, the first goes at once.
    """

    def __init__(
        self, lane: SerialExecutor, handle: Callable[[list[A]], list[T]], size: int
    ) -> None:
        self._lane = lane
        self._handle = handle
        self._size = size
        self._short_turns = False
        self._waiting: dict[Scheduler, deque[BatchedJob[A, T]]] = {}

    def request(self, scheduler: Scheduler, argument: A) -> BatchedJob[A, T]:
        request: BatchedJob[A, T] = BatchedJob()
        request.claim = [argument]
        waiting = self._waiting.get(scheduler)
        if waiting is None and isinstance(scheduler, LoopScheduler):
            self._waiting[scheduler] = deque()
            scheduler.soon(partial(self._flush, scheduler, perf_counter()))
            waiting = self._waiting[scheduler] if self._short_turns else None
        if waiting is None:
            self._submit([request])
        else:
            waiting.append(request)
        return request

    def _flush(self, scheduler: Scheduler, began: float) -> None:
        waiting = self._waiting.pop(scheduler)
        self._short_turns = perf_counter() - began < _SLOW_SECONDS
        while waiting:
            self._submit([waiting.popleft() for _ in range(min(self._size, len(waiting)))])

    def _submit(self, requests: list[BatchedJob[A, T]]) -> None:
        error = self._lane.submit(self._run, requests, weight=len(requests)).error
        if error is not None:
            for request in requests:
                request.fail(error)

    def _run(self, requests: list[BatchedJob[A, T]]) -> None:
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
