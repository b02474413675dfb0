"""What the `tensor_pool` fixture checks."""

import threading
from collections.abc import Awaitable, Callable
from functools import wraps
from typing import Any

from .._api import ProactorPool, inner_pool
from .._runtime import Future, current_scheduler, default_pool, spawn

_CLOSE_SECONDS = 2.0


def watch_default_pool(ledger: Callable[[], dict[object, str] | None]) -> Callable[[], None]:
    """Have its handles list themselves in `ledger()` while open. Returns what undoes this."""
    pool = default_pool()
    before, pool.ledger = pool.ledger, ledger
    return lambda: setattr(pool, "ledger", before)


class LeakWatch:
    """Finds what a test has left in a pool.

    An event loop that shuts down cancels its tasks, which would hide them. So if the pool is busy
    when the test's body ends, a task watches it until the fixtures have cleaned up; if that task
    is cancelled first, what it last saw was leaked.
    """

    def __init__(self, pool: ProactorPool) -> None:
        self._pool = pool
        self._open: dict[object, str] = {}
        inner_pool(pool).ledger = lambda: self._open
        self._seen = ""
        self._watcher: Future[None] | None = None

    def _leaks(self) -> str:
        stats = self._pool.stats()
        counts = {"calls or readers running": stats.in_flight, "slots in use": stats.slots_in_use}
        return ", ".join(f"{what}: {count}" for what, count in counts.items() if count)

    async def _watch(self) -> None:
        while self._seen:
            await current_scheduler().checkpoint()
            self._seen = self._leaks()

    def watched(self, test: Callable[..., Awaitable[Any]]) -> Callable[..., Awaitable[Any]]:
        @wraps(test)
        async def run(*args: object, **kwargs: object) -> Any:
            __tracebackhide__ = True
            try:
                return await test(*args, **kwargs)
            finally:
                self._seen = self._leaks()
                if self._seen:
                    self._watcher = spawn(self._watch)

        return run

    def finish(self) -> str:
        """Close the pool, and say what was leaked, if anything."""
        watcher = self._watcher
        leaks = self._seen if watcher is not None and watcher.done else ""
        unclosed = [f"not closed: {each}" for each in self._open.values()]
        leaks = ", ".join(filter(None, [leaks or self._leaks(), *unclosed]))
        if watcher is not None:
            watcher.cancel()
        if not leaks:
            self._pool.close()
            return ""
        # A call on a loop that no longer runs never ends, so the wait has a limit.
        pool, closed = inner_pool(self._pool), threading.Event()
        pool.close().on_done(closed.set)
        pool.cancel(everything=True)
        closed.wait(_CLOSE_SECONDS)
        return leaks
