"""An event loop with no thread of its own, for the pool's tasks while Python exits.

From 3.12 on, Python starts no thread in an exit handler. Workers then run each job in place, and
blocking callers turn this loop while they wait. After the last exit handler, no work can be done.
"""

import asyncio
import concurrent.futures.thread  # noqa: F401  # loops need it, and it cannot be imported at exit
import sys
import threading
from collections.abc import Callable

from .schedulers import AsyncioScheduler, use_scheduler

_TURN_SECONDS = 0.001

_loops: dict[None, asyncio.AbstractEventLoop] = {}
_turning = threading.Lock()


def python_is_exiting() -> bool:
    return not threading.main_thread().is_alive()


class _Shutdown:
    """Whether the pools' threads have stopped for good, perhaps in a job or with a lock held.

    Finalizers ask this, so it needs no global: Python may have cleared those.
    """

    loops_halted = False
    _finalizing = staticmethod(sys.is_finalizing)

    @property
    def threads_stopped(self) -> bool:
        return self.loops_halted or self._finalizing()


shutdown = _Shutdown()


def threadless_loop(make: Callable[[], asyncio.AbstractEventLoop]) -> AsyncioScheduler | None:
    """The loop, if Python is exiting and the caller will block; else None."""
    if not python_is_exiting() or asyncio._get_running_loop() not in (None, _loops.get(None)):
        return None
    return AsyncioScheduler(_loops.get(None) or _loops.setdefault(None, make()))


def turn_loop() -> bool:
    """Run the loop for a moment. False if there is none, or this thread cannot."""
    if not _loops or asyncio._get_running_loop() is not None:
        return False
    outer = use_scheduler(None)
    try:
        with _turning:
            _loops[None].run_until_complete(asyncio.sleep(_TURN_SECONDS))
    finally:
        use_scheduler(outer)
    return True
