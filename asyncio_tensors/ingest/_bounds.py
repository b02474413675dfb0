"""What a server allows its clients: memory and time."""

import math
import numbers
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from .._core import Limits, whole_number
from ._faults import TooSlowError

TENSOR_BYTES = 256 << 20
BUFFERED_BYTES = 1 << 30
IDLE_SECONDS = 60.0
MIN_BYTES_PER_SECOND = 16 << 10
_SHORTEST_MOMENT_SECONDS = 0.25


def seconds(name: str, value: Any, *, zero: bool = False) -> float:
    if not isinstance(value, numbers.Real):
        raise TypeError(f"{name} must be a number of seconds, not {type(value).__name__}")
    if not (float(value) > 0 or (zero and value == 0)):
        raise ValueError(f"{name} must be {'0 or ' * zero}more than 0, not {value}")
    return float(value)


def server_limits(limits: Limits | None, budget: int, *, tensor: int, header: int) -> Limits:
    """`limits` with a server's default sizes. No tensor may be larger than the whole budget."""
    if limits is not None and not isinstance(limits, Limits):
        raise TypeError(f"limits must be a Limits, not {type(limits).__name__}")
    limits = limits or Limits()
    if limits.max_header_bytes is None:
        limits = replace(limits, max_header_bytes=header)
    if (most := limits.max_tensor_bytes) is None:
        return replace(limits, max_tensor_bytes=min(tensor, budget))
    if most > budget:
        raise ValueError(f"max_tensor_bytes={most:,} is more than max_buffered_bytes={budget:,}")
    return limits


@dataclass(frozen=True, slots=True)
class TimeoutPolicy:
    timeout: float = math.inf
    rate: int = 0

    @classmethod
    def checked(cls, idle_timeout: float | None, min_bytes_per_second: int) -> "TimeoutPolicy":
        return cls(
            math.inf if idle_timeout is None else seconds("idle_timeout", idle_timeout),
            whole_number("min_bytes_per_second", min_bytes_per_second, least=0),
        )


class Allowance:
    """How long a peer may still keep us waiting. Waiting spends it, and bytes earn it back.

    It never exceeds the timeout, so a fast start does not pay for a long stall. A peer that has
    `queued` for memory gets that much less while others wait in turn, or those who stall would each
    take a whole timeout, one after another. It keeps a moment, the shorter the more are waiting.
    """

    __slots__ = ("_left", "_queued", "_timeouts", "_waiting")

    def __init__(self, timeouts: TimeoutPolicy) -> None:
        self._timeouts = timeouts
        self._left = timeouts.timeout
        self._queued = 0.0
        self._waiting: Callable[[], int] = int

    def queued(self, seconds: float, waiting: Callable[[], int] = int) -> None:
        self._queued, self._waiting = seconds, waiting

    def _forfeit(self, waiting: int) -> float:
        if not self._queued or not waiting or (timeout := self._timeouts.timeout) == math.inf:
            return 0
        moment = max(timeout / (8 + 2 * waiting), min(timeout / 100, _SHORTEST_MOMENT_SECONDS))
        return min(self._queued, timeout - moment)

    @property
    def left(self) -> float:
        return self._left - self._forfeit(self._waiting()) if self._queued else self._left

    def spend(self, seconds: float) -> None:
        self._left -= seconds

    def renew(self) -> None:
        self._left = self._timeouts.timeout

    def earn(self, nbytes: int) -> None:
        timeout, rate = self._timeouts.timeout, self._timeouts.rate
        if nbytes:
            self._left = min(timeout, self._left + nbytes / rate) if rate else timeout

    def check(self, label: str, doing: str) -> None:
        if self.left <= 0:
            raise self.too_slow(label, doing)

    def too_slow(self, label: str, doing: str) -> TooSlowError:
        timeout, rate = self._timeouts.timeout, self._timeouts.rate
        return TooSlowError(
            f"{label}: the client {doing} too slowly for idle_timeout={timeout:g} and "
            f"min_bytes_per_second={rate}"
        )
