"""Keeps a saturated event loop from starving the library's threads of the GIL.

A loop that is always runnable drops the GIL only to poll, and takes it back before another thread
can wake. So while it waits for the library, it is checked about once a millisecond. If it has been
busy, it sleeps for as long as library threads keep running, but no longer than its own turn took.
Checks that help nobody come ever less often, so an idle loop pays next to nothing.
"""

import time
from time import perf_counter, thread_time

from .._core import activity, gil_is_contended

_PAUSE_SECONDS = 5e-5
_QUIET_SECONDS = 6e-4
"""A thread that has just run, and still has its job, is likely to be back within this."""
_LONGEST_PAUSE_SECONDS = 0.01
_LEAST_INTERVAL, _MOST_INTERVAL = 0.001, 0.032
_BUSY_SHARE, _SATURATED_SHARE = 0.3, 0.75
"""Of a core. A saturated loop may get only the first, where it shares that core with our lanes."""
_LONG_TURN_SECONDS = 0.004
_CONTENDED_SECONDS = 0.05


class GilRelief:
    """Decides when one loop should pause for the library's threads. It runs on that loop.

    Attributes:
        waiters: How many of its tasks are waiting for the library.
        interval: The seconds from the last check to the next; None if no check is planned.
    """

    def __init__(self) -> None:
        self.waiters = 0
        self.interval: float | None = None
        self._since = self._cpu = 0.0
        self._steps = self._streak = 0

    def _restart(self, interval: float | None) -> None:
        self.interval = interval
        self._since, self._cpu, self._steps = perf_counter(), thread_time(), activity.steps

    def hasten(self) -> bool:
        """A wait begins. True if the next check must be planned anew."""
        if self.interval is not None and self.interval <= 4 * _LEAST_INTERVAL:
            return False
        self._restart(_LEAST_INTERVAL)
        return True

    @property
    def due(self) -> bool:
        return self.interval is not None and perf_counter() - self._since >= self.interval

    def check(self) -> None:
        assert self.interval is not None
        elapsed = max(perf_counter() - self._since, 1e-9)
        share, turn = (
            (thread_time() - self._cpu) / elapsed,
            elapsed - self.interval + _LEAST_INTERVAL,
        )
        suspect = activity.steps == self._steps or turn > _LONG_TURN_SECONDS
        saturated = share > (_BUSY_SHARE if suspect else _SATURATED_SHARE)
        self._streak = self._streak + 1 if saturated else 0
        if self._streak > 1:  # once may have been a single long step of the caller's
            activity.contended_until = perf_counter() + _CONTENDED_SECONDS
        if saturated and _pause(min(turn, _LONGEST_PAUSE_SECONDS)):
            self._restart(_LEAST_INTERVAL)
        elif saturated and any(activity.working.copy().values()):
            self._restart(2 * _LEAST_INTERVAL)
        elif self.interval < _MOST_INTERVAL:
            growth = 1.5 if saturated or gil_is_contended() else 4
            self._restart(min(self.interval * growth, _MOST_INTERVAL))
        else:
            self._restart(_MOST_INTERVAL if self.waiters else None)


def _pause(most: float) -> bool:
    """Sleep until library threads stop running. True if any ran."""
    end, first = perf_counter() + most, activity.steps
    seen, quiet = first, 0.0
    while True:
        time.sleep(_PAUSE_SECONDS)
        now = perf_counter()
        if activity.steps != seen:
            seen, quiet = activity.steps, now + _QUIET_SECONDS
        elif now > quiet or not activity.working:
            return seen != first
        if now > end:
            return True
