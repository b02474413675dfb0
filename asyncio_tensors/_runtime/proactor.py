"""An event loop on its own thread, with its workers, bound to one NUMA node."""

import asyncio
import threading
from collections.abc import Awaitable, Callable
from contextvars import Context
from functools import partial
from typing import Any, TypeVar

from .batching import Batcher
from .futures import Withdrawn
from .homes import LoopHome, current_loop, mark_library_thread
from .tasks import Task
from .topology import Node
from .workers import Lane, Workers

T = TypeVar("T")

_ABANDON_AFTER_SECONDS = 0.1


def new_loop() -> asyncio.AbstractEventLoop:
    try:
        import uvloop
    except ImportError:
        return asyncio.SelectorEventLoop()
    return uvloop.new_event_loop()


class Proactor:
    """Threads start on first use; a start that fails is tried again by the next task.

    Attributes:
        cores: How many threads can make progress here at once.
        workers: For calls that end by themselves, such as file I/O and copies.
        quick: For jobs of a few microseconds.
        batchers: Those that feed `quick`, by the function that they call.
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
        self.quick = Lane(self.workers, width)
        self.batchers: dict[object, Batcher[Any, Any]] = {}
        self.waiters = Workers(f"{self._name}-waiter", node, None)
        self._lock = threading.Lock()
        self._thread: threading.Thread | None = None
        self._closed = False
        self._home: LoopHome | None = None
        self._early: list[Task[Any]] = []
        self._started = threading.Event()
        self._stop: Callable[[], object] | None = None

    def start(self, task: Task[Any]) -> None:
        """From any thread: run `task` on this loop."""
        thread = None
        with self._lock:
            home, closed = self._home, self._closed
            if home is not None and not closed:
                home.post(partial(task.start, home))  # under the lock, so it precedes the stop
                return
            if not closed:
                self._early.append(task)
                if self._thread is None:
                    self._started.clear()
                    thread = threading.Thread(target=self._serve, name=self._name, daemon=True)
                    self._thread = thread
        if closed:
            task.fail(Withdrawn())
        elif thread is not None:
            try:
                thread.start()
            except RuntimeError as error:
                self._failed_to_start(error)

    def spawn(self, work: Callable[[], Awaitable[T]]) -> Task[T]:
        """From any thread: call `work` on this loop, with none of the caller's context."""
        task = Task(work, Context())
        self.start(task)
        return task

    def _failed_to_start(self, error: Exception) -> None:
        with self._lock:
            early, self._early, self._thread = self._early, [], None
            self._started.set()
        for task in early:
            task.fail(error)

    def _serve(self) -> None:
        mark_library_thread()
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
        home = current_loop()
        with self._lock:
            early, self._early, self._home = self._early, [], home
            self._stop = partial(home.post, stopped.set)
            self._started.set()
        while early:  # a variable here would keep a task's result for as long as the loop runs
            early.pop(0).start(home)
        await stopped.wait()

    def owns_this_thread(self) -> bool:
        return threading.current_thread() is self._thread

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
        self.waiters.close(patience=_ABANDON_AFTER_SECONDS)
