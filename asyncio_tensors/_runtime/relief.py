"""Keeps a saturated event loop from starving the library's threads of the GIL.

A loop that is always runnable drops the GIL only to poll, and takes it back before another thread
can wake. So while it waits for the library, it is checked about once a millisecond. If it has been
busy, it sleeps for as long as library threads keep running, up to the time that it had for itself.
Checks that help nobody come ever less often, so an idle loop pays next to nothing.
"""

import time
from time import perf_counter, thread_time

from .._core import activity

_PAUSE_SECONDS = 5e-5
_LONGEST_PAUSE_SECONDS = 0.002
_LEAST_INTERVAL, _MOST_INTERVAL = 0.001, 0.032
_BUSY_SHARE = 0.3
"""A loop that gets this much of a core is busy: it may be sharing the core with our own lanes."""
_CONTENDED_SECONDS = 0.02


class GilRelief:
    """For one loop, on that loop's thread.

    Attributes:
        waiters: How many of its tasks are waiting for the library.
        interval: The seconds from the last check to the next; None if no check is planned.
    """

    def __init__(self) -> None:
        self.waiters = 0
        self.interval: float | None = None
        self._since = self._cpu = 0.0
        self._steps = 0

    def _restart(self, interval: float | None) -> None:
        self.interval = interval
        self._since, self._cpu, self._steps = perf_counter(), thread_time(), activity.steps

    def hasten(self) -> bool:
        """A wait begins. True if the next check must be planned anew."""
        if self.interval == _LEAST_INTERVAL:
            return False
        self._restart(_LEAST_INTERVAL)
        return True

    @property
    def due(self) -> bool:
        return self.interval is not None and perf_counter() - self._since >= self.interval

    def check(self) -> None:
        assert self.interval is not None
        elapsed = perf_counter() - self._since
        busy = thread_time() - self._cpu > _BUSY_SHARE * elapsed
        if busy and _pause(min(elapsed, _LONGEST_PAUSE_SECONDS)):
            activity.contended_until = perf_counter() + _CONTENDED_SECONDS
        if busy and activity.steps != self._steps:
            self._restart(_LEAST_INTERVAL)
        elif self.interval < _MOST_INTERVAL:
            self._restart(min(self.interval * (1.5 if busy else 4), _MOST_INTERVAL))
        else:
            self._restart(_MOST_INTERVAL if self.waiters else None)


def _pause(most: float) -> bool:
    """Sleep until library threads stop running. True if any ran."""
    end, first = perf_counter() + most, activity.steps
    while True:
        before = activity.steps
        time.sleep(_PAUSE_SECONDS)
        if activity.steps == before or perf_counter() > end:
            return activity.steps != first
