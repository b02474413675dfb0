"""The state behind a `ProactorPool`: proactors, rings, and the work in flight."""

import atexit
import os
import threading
import weakref
from collections import Counter, defaultdict
from collections.abc import Callable
from typing import Any, NamedTuple

from .._core import this_thread
from . import topology
from .futures import Future
from .proactor import Proactor
from .ring import Ring
from .schedulers import Scheduler
from .threadless import python_is_exiting, shutdown
from .workers import Job, Workers, check_threads_are_real

_STAGING_BYTES_PER_CORE = 16 << 20
_STAGING_BYTES_RANGE = (32 << 20, 256 << 20)


class _Tracked(NamedTuple):
    background: bool
    scheduler: Scheduler | None
    in_call: bool


class Pool:
    def __init__(
        self,
        loops: int | None = None,
        staging_bytes: int | None = None,
        direct_io: bool | None = None,
    ) -> None:
        self.ledger: Callable[[], dict[object, str] | None] = type(None)
        """Where a reader, server or the like that is made now is to be listed while it is open.

        The leak check of tests replaces it.
        """
        self._direct_io = direct_io
        self._loops = loops
        self._staging_bytes = staging_bytes
        self._closed: Future[None] | None = None
        self._build()
        _pools.add(self)

    def _build(self) -> None:
        nodes = topology.MACHINE.usable()
        self.proactors = [
            Proactor(index, node, topology.MACHINE.cores(node))
            for index in range(self._loops or len(nodes))
            for node in [nodes[index % len(nodes)]]
        ]
        self.rings: dict[int, Ring] = {}
        self.totals: defaultdict[str, float] = defaultdict(int)
        self.lock = threading.RLock()
        self._idle = threading.Condition(self.lock)
        self._tasks: dict[Future[Any], _Tracked] = {}
        self._calls: Counter[int] = Counter()
        self._ended = self._closed is not None

    def choose(self, node: int | None = None) -> Proactor:
        """The least busy proactor, on `node` if there is one there."""
        if len(self.proactors) == 1:
            return self.proactors[0]
        near = [proactor for proactor in self.proactors if proactor.node.number == node]
        return min(near or self.proactors, key=lambda proactor: proactor.load)

    def ring(self, node: int | None) -> Ring:
        """The ring of a GPU's node. Everything else shares that of the first proactor."""
        near = next((p for p in self.proactors if p.node.number == node), self.proactors[0])
        with self.lock:
            if near.node.number not in self.rings:
                least, most = _STAGING_BYTES_RANGE
                default = min(max(least, near.cores * _STAGING_BYTES_PER_CORE), most)
                self.rings[near.node.number] = Ring(self._staging_bytes or default, near.node.cpus)
            return self.rings[near.node.number]

    def bypasses_page_cache(self, nbytes: int) -> bool:
        """Whether a load of this size reads cold files straight into the ring."""
        if self._direct_io is None:
            return nbytes > topology.MACHINE.memory // 4 > 0
        return self._direct_io

    def owns_this_thread(self) -> bool:
        return any(proactor.owns_this_thread() for proactor in self.proactors)

    def check_open(self) -> None:
        check_threads_are_real()
        if self._closed is not None:
            raise RuntimeError("the pool is closed")

    def has_calls_on_this_loop(self) -> bool:
        return self._calls[this_thread.caller] > 0

    def enter(self) -> None:
        """Count a call as in flight. Closing waits for its `leave`, on the same thread."""
        with self.lock:
            self.check_open()
            self._calls[this_thread.caller] += 1

    def leave(self) -> None:
        with self.lock:
            thread = this_thread.caller
            self._calls[thread] -= 1
            if not self._calls[thread]:
                del self._calls[thread]
            if self._closed is not None:
                self._idle.notify_all()

    def track(
        self,
        task: Future[Any],
        proactor: Proactor,
        *,
        background: bool,
        scheduler: Scheduler | None = None,
        in_call: bool = False,
    ) -> None:
        """Hold the pool open for a task that is about to start.

        Closing cancels a `background` task, such as a reader's read-ahead, which may otherwise
        wait for its peer for ever. `scheduler` is the caller's loop, if the task runs there. A task
        `in_call` is part of a call that `enter` has counted as in flight.
        """
        with self.lock:
            if self._ended or background:
                self.check_open()
            self._tasks[task] = _Tracked(background, scheduler, in_call)
            proactor.load += 1

        def untrack() -> None:
            with self.lock:
                self._tasks.pop(task, None)
                proactor.load -= 1
                if self._closed is not None:
                    self._idle.notify_all()

        task.on_done(untrack)

    @property
    def in_flight(self) -> int:
        """It takes no lock, since a signal handler may interrupt it."""
        return self._calls.total() + sum(
            not (how.in_call or task.done) for task, how in self._tasks.copy().items()
        )

    def add(self, total: str, amount: float) -> None:
        with self.lock:
            self.totals[total] += amount

    def cancel(self, *, everything: bool) -> None:
        with self.lock:
            tasks = [task for task, how in self._tasks.items() if how.background or everything]
        for task in tasks:
            task.cancel()

    def close(self) -> Future[None]:
        """Refuse new calls, and end the threads once the work in flight is done."""
        with self.lock:
            if self._closed is not None:
                return self._closed
            job = self._closed = Job[None](self._shut_down, ())
        closer = Workers("asyncio_tensors-closer", self.proactors[0].node, 1)
        closer.close()
        return closer.start(job)

    def _is_idle(self) -> bool:
        # A read-ahead on the caller's loop ends by itself, and that loop may be the one closing.
        return self._calls.total() <= 0 and all(
            how.background and how.scheduler for how in self._tasks.values()
        )

    def _shut_down(self) -> None:
        self.cancel(everything=False)
        with self.lock:
            self._idle.wait_for(self._is_idle)
            self._ended = True
        for proactor in self.proactors:
            proactor.close()
        while self.rings:
            self.rings.popitem()[1].close()


_pools: weakref.WeakSet[Pool] = weakref.WeakSet()
_default: dict[bool, Pool] = {}
_inherited: list[object] = []


def default_pool() -> Pool:
    """The pool of calls that name none. Its threads are daemons, and it is never closed."""
    spare = this_thread.spare_pool
    return _default.get(spare) or _default.setdefault(spare, Pool())


class _LastExitHandler:
    """Python drops its exit handlers once all have run, and any of them may still use a pool.

    A loop that woke later, while C libraries run their own, would call into a Python that is gone.
    """

    called = False

    def __call__(self) -> None:
        self.called = True

    def __del__(self) -> None:
        if self.called and python_is_exiting():
            shutdown.loops_halted = True
            for pool in list(_pools):
                for proactor in pool.proactors:
                    proactor.halt_loop()


atexit.register(_LastExitHandler())


def _after_fork() -> None:
    for pool in _pools:
        # The parent's loops share kernel objects with it, so they must never be finalized here.
        _inherited.append(vars(pool).copy())
        pool._build()


os.register_at_fork(after_in_child=_after_fork)
