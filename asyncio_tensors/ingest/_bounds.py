"""What a server allows its clients: memory and time."""

import math
import numbers
import threading
from collections import deque
from dataclasses import dataclass, replace
from typing import Any

from .._core.arguments import whole_number
from .._core.limits import Limits
from .._runtime.futures import Future
from .._runtime.tasks import wait
from ._faults import TooSlowError

TENSOR_BYTES = 256 << 20
BUFFERED_BYTES = 1 << 30
IDLE_SECONDS = 60.0
MIN_BYTES_PER_SECOND = 16 << 10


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
class Patience:
    timeout: float = math.inf
    rate: int = 0

    @classmethod
    def checked(cls, idle_timeout: float | None, min_bytes_per_second: int) -> "Patience":
        return cls(
            math.inf if idle_timeout is None else seconds("idle_timeout", idle_timeout),
            whole_number("min_bytes_per_second", min_bytes_per_second, least=0),
        )


class Allowance:
    """How long a peer may still keep us waiting. Waiting spends it, and bytes earn it back.

    It never exceeds the timeout, so a fast start does not pay for a long stall.
    """

    __slots__ = ("_patience", "left")

    def __init__(self, patience: Patience) -> None:
        self._patience = patience
        self.left = patience.timeout

    def renew(self) -> None:
        self.left = self._patience.timeout

    def earn(self, nbytes: int) -> None:
        timeout, rate = self._patience.timeout, self._patience.rate
        if nbytes:
            self.left = min(timeout, self.left + nbytes / rate) if rate else timeout

    def check(self, label: str, doing: str) -> None:
        if self.left <= 0:
            timeout, rate = self._patience.timeout, self._patience.rate
            raise TooSlowError(
                f"{label}: the client {doing} too slowly for idle_timeout={timeout:g} and "
                f"min_bytes_per_second={rate}"
            )


class Budget:
    """Bytes that tasks of any loop borrow, first come, first served.

    Attributes:
        standing: Bytes that are set aside without asking. They cannot shut out a lone borrower,
            who could otherwise wait for ever.
    """

    def __init__(self, limit: int) -> None:
        self.limit = whole_number("max_buffered_bytes", limit, least=1)
        self.lent = self.standing = 0
        self.line: deque[tuple[Future[None], int]] = deque()
        self._lock = threading.Lock()

    def _fits(self, nbytes: int) -> bool:
        return not self.lent or self.standing + self.lent + nbytes <= self.limit

    def change(self, *, lent: int = 0, standing: int = 0) -> None:
        with self._lock:
            self.lent += lent
            self.standing += standing
            while self.line and self._fits(self.line[0][1]):
                turn, nbytes = self.line.popleft()
                self.lent += nbytes
                turn.finish(None)

    def try_take(self, nbytes: int, *, ahead_of_line: bool = False) -> bool:
        with self._lock:
            granted = (ahead_of_line or not self.line) and self._fits(nbytes)
            self.lent += granted * nbytes
            return granted

    async def take(self, nbytes: int) -> None:
        turn: Future[None] = Future()
        with self._lock:
            self.line.append((turn, nbytes))
        self.change()
        try:
            await wait(turn)
        except BaseException:
            with self._lock:
                if not turn.done:
                    self.line.remove((turn, nbytes))
            self.change(lent=-nbytes * turn.done)
            raise
