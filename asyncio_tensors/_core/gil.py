"""Shares the GIL between the library's threads and the caller's.

A thread that waits for the GIL gets it only if the holder really sleeps, or holds it for 5 ms on
end. After a quick system call, the holder takes it back first, and those 5 ms start again.
"""

import threading
import time
from time import perf_counter

SLICE_SECONDS = 0.001
_YIELD_SECONDS = 1e-5
_HANDOVER_SECONDS = 1e-4
"""A thread that was away for this long has let any other have the GIL."""


class _ThreadState(threading.local):
    """What the library keeps for each thread.

    Attributes:
        library: The thread is one of the library's own.
        token: Tells it from every other, even from itself before a fork.
        caller: The id of the thread that it works for: its own, unless it runs a blocking call for
            the main thread.
        spare_pool: That call must keep off the default pool, whose locks the main thread may hold.
        yield_at, checkpoint_at: When it should next let other threads, and other tasks, run.
    """

    library = spare_pool = False
    yield_at = checkpoint_at = 0.0

    def __init__(self) -> None:
        self.token = object()
        self.caller = threading.get_ident()


class _Activity:
    """What the library's threads are doing, as a hint for a caller's loop.

    Attributes:
        steps: Rises whenever a library thread runs, so a paused caller can tell if one did.
        working: The threads that are in a job, each with whether that ends by itself.
        contended_until: Until then, library threads are taken to wait long for the GIL.
    """

    steps = 0
    contended_until = 0.0

    def __init__(self) -> None:
        self.working: dict[object, bool] = {}


this_thread = _ThreadState()
activity = _Activity()


def start_slice() -> None:
    """Note that this thread, or its current task, has just been woken."""
    this_thread.yield_at = this_thread.checkpoint_at = perf_counter() + SLICE_SECONDS
    activity.steps += this_thread.library


def blocked_since(began: float) -> float:
    """Note that a blocking call has returned, and give the seconds that it took."""
    now = perf_counter()
    if now - began > _HANDOVER_SECONDS:
        this_thread.yield_at = now + SLICE_SECONDS
    activity.steps += this_thread.library
    return now - began


def yield_gil() -> None:
    """In a long stretch of Python on a library thread, let others run once a millisecond."""
    if this_thread.library:
        activity.steps += 1
        if perf_counter() > this_thread.yield_at:
            time.sleep(_YIELD_SECONDS)
            this_thread.yield_at = perf_counter() + SLICE_SECONDS


def gil_is_contended() -> bool:
    """Whether a caller's loop is saturated, so that work should take fewer, longer steps."""
    return perf_counter() < activity.contended_until
