"""What one transfer works with."""

from collections.abc import Callable
from dataclasses import dataclass
from time import perf_counter
from typing import Any, Self

from .._core.limits import Limits
from .._devices.base import Backend, Stream
from .._runtime.futures import Future
from .._runtime.pool import Pool
from .._runtime.proactor import Proactor
from .._runtime.ring import Ring, Slot
from .._runtime.tasks import all_done, complete, join, wait


class Meter:
    """Counts a call's payload bytes, for its progress and for the pool's totals."""

    __slots__ = ("_kind", "_pool", "done", "listener", "shared", "total")

    def __init__(self, pool: Pool, kind: str) -> None:
        self.done = 0
        self.shared = False
        self.total: int | None = None
        self.listener: Callable[[], None] | None = None
        self._pool = pool
        self._kind = kind

    def expect(self, nbytes: int) -> None:
        """Say how many bytes there are in all, unless other sources share this meter."""
        if not self.shared:
            self.total = nbytes

    def add(self, nbytes: int) -> None:
        with self._pool.lock:
            self.done += nbytes
            self._pool.totals[self._kind] += nbytes
        if self.listener is not None:
            self.listener()


@dataclass(frozen=True, slots=True)
class Route:
    """The way between the ring and one device."""

    backend: Backend
    ring: Ring
    stream: Stream


class Transfer:
    """Leaving the `async with` waits until no device touches this transfer's memory."""

    def __init__(self, pool: Pool, proactor: Proactor, limits: Limits, meter: Meter) -> None:
        self.pool = pool
        self.proactor = proactor
        self.limits = limits
        self.meter = meter
        self._streams: dict[Backend, Stream] = {}

    def stream(self, backend: Backend) -> Stream:
        if backend not in self._streams:
            self._streams[backend] = backend.stream(self.proactor.waiters)
        return self._streams[backend]

    async def route(self, backend: Backend) -> Route:
        ring = self.pool.ring(backend.node)
        if backend.gpu is not None and not ring.pin_tried:
            await join(self.proactor.waiters.submit(backend.adopt, ring))
        return Route(backend, ring, self.stream(backend))

    async def slot(self, route: Route) -> Slot:
        slot = route.ring.try_acquire(route.backend)
        if slot is None:
            began = perf_counter()
            slot = await route.ring.acquire(route.backend)
            self.pool.add("device_wait", perf_counter() - began)
        return slot

    async def device(self, future: Future[Any]) -> None:
        """Wait for work on a device."""
        began = perf_counter()
        await wait(future)
        self.pool.add("device_wait", perf_counter() - began)

    async def drain(self) -> None:
        for stream in list(self._streams.values()):
            await self.device(stream.last)

    async def aclose(self) -> None:
        streams, self._streams = self._streams.values(), {}
        for stream in streams:
            stream.abandon()
        await complete(all_done(stream.last for stream in streams))

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, kind: object, *_: object) -> None:
        if self._streams:
            try:
                if kind is None:
                    await self.drain()
            finally:
                await self.aclose()
