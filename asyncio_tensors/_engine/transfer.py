"""A transfer's context, and its count of bytes."""

import threading
from collections.abc import Callable
from time import perf_counter
from typing import Any, Self, TypeVar

from .._core import Limits, Overflow
from .._devices import DeviceBackend, Stream
from .._runtime import (
    Future,
    Pool,
    Proactor,
    Ring,
    all_done,
    wait_detached,
    wait_or_cancel,
    wait_shielded,
)

T = TypeVar("T")

_WATCHED_BYTES = 32 << 20


class Meter:
    """Counts a call's payload bytes, for its progress and for the pool's totals."""

    __slots__ = ("_lock", "_pool", "done", "kind", "listener", "shared", "total")

    def __init__(self, pool: Pool, kind: str) -> None:
        self.done = 0
        self.shared = False
        self.total: int | None = None
        self.listener: Callable[[], None] | None = None
        self._pool = pool
        self.kind = kind
        self._lock = threading.Lock()

    def expect(self, nbytes: int) -> None:
        """Say how many bytes there are in all, unless other sources share this meter."""
        if not self.shared:
            self.total = nbytes

    def at_once(self, most: int) -> int:
        """How much to move between two counts: `most`, or less if somebody watches the progress."""
        return most if self.listener is None else min(most, _WATCHED_BYTES)

    def add(self, nbytes: int) -> None:
        with self._lock:
            self.done += nbytes
        self._pool.add(self.kind, nbytes)
        if self.listener is not None:
            self.listener()


class Transfer:
    """One call's context. Leaving the `async with` waits until no device touches its memory."""

    def __init__(
        self, pool: Pool, proactor: Proactor, limits: Limits, meter: Meter, overflow: Overflow
    ) -> None:
        self.overflow = overflow
        self.pool = pool
        self.proactor = proactor
        self.limits = limits
        self.meter = meter
        self._rings: dict[DeviceBackend, Ring] = {}
        self._copying: dict[Future[None], Callable[[], None]] = {}  # each with what stops it
        self._failure: BaseException | None = None

    def counting(self, kind: str) -> "Transfer":
        """Another for the same call, whose bytes are not the call's progress."""
        return Transfer(
            self.pool, self.proactor, self.limits, Meter(self.pool, kind), self.overflow
        )

    def ring(self, device: DeviceBackend) -> Ring:
        if device not in self._rings:
            self._rings[device] = self.pool.ring(device.node)
        return self._rings[device]

    async def pinned_ring(self, device: DeviceBackend) -> Ring:
        ring = self.ring(device)
        if device.gpu is not None and not ring.pin_tried:
            await wait_or_cancel(self.proactor.waiters.submit(ring.pin, device.pin))
        return ring

    def track(self, copies: Future[Any], stop: Callable[[], None] | None = None) -> None:
        """Have the transfer wait for some copies, and fail if they do."""
        done: Future[None] = Future()
        self._copying[done] = stop or copies.cancel

        def ended() -> None:
            self._failure = self._failure or copies.error
            del self._copying[done]
            done.finish(None)

        copies.on_done(ended)

    def finish_later(self, stream: Stream, finish: Callable[[], None]) -> None:
        """Have another thread wait for the rest of a stream's copies, by calling `finish`."""
        self.track(self.proactor.waiters.submit_or_run(finish), stream.abandon)

    def check(self) -> None:
        if self._failure is not None:
            raise self._failure

    def copies_done(self) -> Future[None]:
        """Done when the devices have made the copies queued so far; it fails if any has."""
        result: Future[None] = Future()
        all_done(list(self._copying)).on_done(
            lambda: result.fail(self._failure) if self._failure else result.finish(None)
        )
        return result

    async def wait_for_device(self, future: Future[T]) -> T:
        began = perf_counter()
        result = await wait_detached(future)
        self.pool.add("device_wait", perf_counter() - began)
        return result

    async def drain(self) -> None:
        if self._copying:
            await self.wait_for_device(self.copies_done())
        self.check()

    async def aclose(self) -> None:
        copying = self._copying.copy()
        for stop in copying.values():
            stop()
        try:
            await wait_shielded(all_done(copying))
        finally:
            self._failure = None

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, kind: object, *_: object) -> None:
        if self._rings or self._copying or self._failure:
            try:
                if kind is None:
                    await self.drain()
            finally:
                await self.aclose()
