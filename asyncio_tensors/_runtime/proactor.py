"""An event loop on its own thread, with its workers, bound to one NUMA node."""

import asyncio
import os
import threading
from collections.abc import Awaitable, Callable
from contextlib import ExitStack, suppress
from enum import Enum
from functools import partial
from time import perf_counter
from typing import Any, TypeVar, TypeVarTuple, get_args

from .._core import blocked_since, this_thread
from .._native import Job, Lanes, Queue
from .completions import ThreadCompletions
from .free_threading import FREE_THREADED, WAKE_SECONDS, library_thread, work_context
from .futures import Cancelled, Future
from .lanes import Lane, current_lane
from .schedulers import LoopScheduler, current_loop, current_scheduler
from .tasks import Task, wait_or_cancel, wait_shielded
from .threadless import threadless_loop
from .topology import Node
from .workers import Workers

T = TypeVar("T")
Ts = TypeVarTuple("Ts")

_ABANDON_AFTER_SECONDS = 0.1
_MOST_STREAMS = 64  # their lanes spend much of their time waiting for a peer
_LOOP_DESCRIPTORS = 16  # twice what a loop takes, since other threads may open some meanwhile


def new_loop() -> asyncio.AbstractEventLoop:
    """Raises `OSError` if descriptors are short, where libuv would abort the process."""
    make: Callable[[], asyncio.AbstractEventLoop] = asyncio.SelectorEventLoop
    with suppress(ImportError):
        from uvloop import new_event_loop as make
    with ExitStack() as held:
        for _ in range(_LOOP_DESCRIPTORS // 2):
            for end in os.pipe():
                held.callback(os.close, end)
    return make()


class Place(Enum):
    """Where work runs."""

    LANE = "on a worker: all that it waits for ends by itself"
    POOL_LOOP = "on a proactor's loop, since it waits for a peer"
    CALLER_LOOP = "on the loop that its source or target belongs to"


class Proactor:
    """Threads start on first use; a start that fails is tried again by the next task.

    Attributes:
        cores: How many threads can make progress here at once.
        workers: For calls that end by themselves, such as file I/O and copies, and for new lanes.
        bulk: For lanes that run long. Small calls never queue behind them.
        waiters: For calls that may wait indefinitely. They are unbounded, so that a stalled
            device or file object cannot starve anything else.
        load: The number of operations that the pool has placed here.
    """

    def __init__(self, index: int, node: Node, cores: int) -> None:
        self.node = node
        self.cores = cores
        self.load = 0
        self._name = f"asyncio_tensors-{index}"
        width = min(max(4, 2 * cores), 64)
        self.workers = Workers(f"{self._name}-worker", node, width)
        self.bulk = Workers(f"{self._name}-bulk", node, width)
        self.waiters = Workers(f"{self._name}-waiter", node, None)
        limits = dict.fromkeys(get_args(Queue), width) | {"streams": _MOST_STREAMS}
        self._lanes = {queue: Lanes(limit, node.cpus) for queue, limit in limits.items()}
        self._completions = ThreadCompletions(self.waiters.submit_or_run)
        self._lock = threading.Lock()
        self._thread: threading.Thread | None = None
        self._closed = False
        self._scheduler: LoopScheduler | None = None
        self._early: list[Task[Any]] = []
        self._started = threading.Event()
        self._stop: Callable[[], object] | None = None

    def start(self, task: Task[Any]) -> None:
        """From any thread: run `task` on this loop."""
        thread = None
        with self._lock:
            scheduler, closed = self._scheduler, self._closed
            if scheduler is not None and not closed:
                scheduler.post(
                    partial(task.start, scheduler)
                )  # under the lock, so it precedes the stop
                return
            if not closed:
                self._early.append(task)
                if self._thread is None:
                    self._started.clear()
                    thread = library_thread(self._serve, self._name)
                    self._thread = thread
        if closed:
            task.fail(Cancelled())
        elif thread is not None:
            try:
                thread.start()
            except RuntimeError as error:
                self._failed_to_start(error)

    def spawn(self, work: Callable[[], Awaitable[T]]) -> Task[T]:
        """From any thread: call `work` on this loop, with none of the caller's context."""
        task = Task(work, work_context())
        self.start(task)
        return task

    def submit(self, job: Job[T], lanes: Lanes | None = None) -> Future[T]:
        """From any thread: start a job on the core's lanes, or on these if it may stall."""
        return self._completions.submit(lanes or self._lanes[job.queue], job)

    def submit_here(self, job: Job[T]) -> Future[T]:
        """As `submit`, for a job that this task will wait for. Its loop, if any, finishes it."""
        loop = current_scheduler()
        future = (
            loop.submit(self._lanes[job.queue], job) if isinstance(loop, LoopScheduler) else None
        )
        return future or self.submit(job)

    async def perform(self, job: Job[T]) -> T:
        """The result of a job. Cancellation stops it, and waits until it has stopped."""
        return await wait_or_cancel(self.submit_here(job))

    def start_lane(self, work: Callable[[], Awaitable[T]]) -> Lane[T]:
        """From any thread: call `work` on a lane."""
        return Lane(work, self.workers, self.bulk).start()

    async def on_lane(self, function: Callable[[*Ts], Awaitable[T]], *args: *Ts) -> T:
        """Await `function` on a lane: the current one, or else a new one."""
        if current_lane() is not None:
            return await function(*args)
        return await wait_or_cancel(self.start_lane(lambda: function(*args)))

    async def on_loop(self, function: Callable[[*Ts], Awaitable[T]], *args: *Ts) -> T:
        """Await `function` on an event loop: the current one, or else this proactor's."""
        if isinstance(current_scheduler(), LoopScheduler):
            return await function(*args)
        return await wait_or_cancel(self.spawn(lambda: function(*args)))

    async def on_loop_if(
        self, needed: bool, function: Callable[[*Ts], Awaitable[T]], *args: *Ts
    ) -> T:
        """For work on what a path has turned out to be: a pipe needs a loop, and a file none."""
        return await (self.on_loop(function, *args) if needed else function(*args))

    async def offload(self, function: Callable[[*Ts], T], *args: *Ts) -> T:
        """Make a blocking call that ends by itself: in place on a lane, and else on a worker."""
        if (lane := current_lane()) is None:
            return await wait_or_cancel(self.workers.submit(function, *args))
        await lane.checkpoint()
        began = perf_counter()
        result = function(*args)
        blocked_since(began)
        return result

    async def offload_shielded(self, function: Callable[[*Ts], T], *args: *Ts) -> T:
        """As `offload`, but it is made even after cancellation. This is for cleaning up."""
        if current_lane() is not None:
            return function(*args)
        return await wait_shielded(self.workers.submit(function, *args))

    def _failed_to_start(self, error: Exception) -> None:
        with self._lock:
            early, self._early, self._thread = self._early, [], None
            self._started.set()
        scheduler = threadless_loop(new_loop)
        for task in early:
            if scheduler is None:
                task.fail(error)
            else:
                scheduler.post(partial(task.start, scheduler))

    def _serve(self) -> None:
        this_thread.library = True
        self.node.bind_thread()
        try:
            loop = new_loop()
        except Exception as error:
            self._failed_to_start(error)
            return
        with asyncio.Runner(loop_factory=lambda: loop) as runner:
            runner.run(self._main())

    async def _main(self) -> None:
        stopped = asyncio.Event()
        scheduler = current_loop()
        with self._lock:
            early, self._early, self._scheduler = self._early, [], scheduler
            self._stop = partial(scheduler.post, stopped.set)
            self._started.set()
        while early:  # a variable here would keep a task's result for as long as the loop runs
            early.pop(0).start(scheduler)
        while FREE_THREADED and not stopped.is_set():
            with suppress(TimeoutError):
                await asyncio.wait_for(stopped.wait(), WAKE_SECONDS)
        await stopped.wait()

    def halt_loop(self) -> None:
        """Have the loop sleep for ever. This takes no lock, and does not wait."""
        if self._scheduler is not None and not self._closed:
            self._scheduler.post(threading.Event().wait)

    def owns_this_thread(self) -> bool:
        pools = self.workers, self.bulk, self.waiters
        on_loop = self._thread is threading.current_thread()  # an ended thread's id is reused
        return on_loop or any(threads.owns_this_thread() for threads in pools)

    def close(self) -> None:
        """End the threads. This blocks, and cancels the tasks that are still running."""
        with self._lock:
            thread, self._closed = self._thread, True
        if thread is not None:
            self._started.wait()
            if self._stop is not None:
                self._stop()
                thread.join()
        self.workers.close()
        self.bulk.close()
        for lanes in self._lanes.values():
            lanes.close()
        self.waiters.close(grace=_ABANDON_AFTER_SECONDS)
