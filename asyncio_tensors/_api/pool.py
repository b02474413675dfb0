"""The public pool."""

import sys
from collections.abc import Awaitable, Callable
from contextvars import copy_context
from dataclasses import dataclass
from functools import partial
from typing import Self, TypeVar, TypeVarTuple

from .._core import whole_number
from .._runtime import (
    Pool,
    Task,
    block_on,
    current_scheduler,
    default_pool,
    shutdown,
    wait_or_cancel,
)

T = TypeVar("T")
Ts = TypeVarTuple("Ts")


@dataclass(frozen=True, slots=True, kw_only=True)
class PoolStats:
    """A pool's totals since it was made, and its state now.

    Attributes:
        loops: How many proactors it has, started or not.
        bytes_read, bytes_written, bytes_copied: Tensors' values loaded, saved, and copied between
            arrays.
        in_flight: Calls, writes, read-aheads and queues that are at work.
        slots, slots_in_use, staging_bytes, pinned_bytes: Of the staging ring; 0 until it is used.
        source_wait, device_wait: Seconds spent waiting for sources, and for devices or slots,
            summed over everything that ran at once. The larger one is the bottleneck.
    """

    loops: int
    bytes_read: int
    bytes_written: int
    bytes_copied: int
    in_flight: int
    slots: int
    slots_in_use: int
    staging_bytes: int
    pinned_bytes: int
    source_wait: float
    device_wait: float


class ProactorPool:
    """Event loops on their own threads, with their I/O workers and a staging ring.

    Use it with `async with` or a plain `with`. Nothing starts until it is needed. Leaving waits
    for the calls in flight, or cancels them if the body failed, and then ends the threads.

    Args:
        loops: How many loops; by default, one for each NUMA node that the process may use.
        staging_bytes: The size of the ring; by default 16 MiB for each core, from 32 to 256 MiB.
            GPUs on different NUMA nodes get a ring each.
        direct_io: Whether a load to a device reads cold files with `O_DIRECT`. That takes less
            CPU, but they stay cold for the next load. By default it does so only for a load of over
            a quarter of the memory of the machine or the container.
    """

    def __init__(
        self,
        loops: int | None = None,
        *,
        staging_bytes: int | None = None,
        direct_io: bool | None = None,
    ) -> None:
        if loops is not None:
            loops = whole_number("loops", loops, least=1)
        if staging_bytes is not None:
            staging_bytes = whole_number("staging_bytes", staging_bytes, least=1)
        self._pool = Pool(loops, staging_bytes, direct_io)

    async def run(self, async_fn: Callable[[*Ts], Awaitable[T]], *args: *Ts) -> T:
        """Await `async_fn(*args)` on the least busy loop, which is an asyncio loop.

        Its result or error comes back. Cancelling this call cancels it, and waits until it ends.
        """
        if not callable(async_fn):
            raise TypeError(f"expected an async function, not {type(async_fn).__name__}")
        context = copy_context()
        if (sniffio := sys.modules.get("sniffio")) is not None:  # it would name the caller's loop
            context.run(sniffio.current_async_library_cvar.set, None)
        task = Task(partial(async_fn, *args), context)
        pool = self._pool
        pool.enter()
        try:
            proactor = pool.choose()
            pool.track(task, proactor, background=False, in_call=True)
            proactor.start(task)
            return await wait_or_cancel(task)
        finally:
            pool.leave()

    def stats(self) -> PoolStats:
        """Its `PoolStats`, as they are now. Any thread may call this."""
        pool = self._pool
        totals, rings = pool.totals.copy(), list(pool.rings.values())
        return PoolStats(
            loops=len(pool.proactors),
            bytes_read=int(totals["bytes_read"]),
            bytes_written=int(totals["bytes_written"]),
            bytes_copied=int(totals["bytes_copied"]),
            in_flight=pool.in_flight,
            slots=sum(ring.count for ring in rings),
            slots_in_use=sum(ring.in_use for ring in rings),
            staging_bytes=sum(ring.nbytes for ring in rings),
            pinned_bytes=sum(ring.nbytes for ring in rings if ring.pinned),
            source_wait=float(totals["source_wait"]),
            device_wait=float(totals["device_wait"]),
        )

    async def _close(self, *, cancel: bool) -> None:
        if self._pool.owns_this_thread():
            raise RuntimeError("a pool cannot be closed from one of its own threads")
        closed = self._pool.close()
        if cancel:
            self._pool.cancel(everything=True)
        try:
            await current_scheduler().wait(closed)
        except BaseException:
            self._pool.cancel(everything=True)
            await current_scheduler().settle(closed)
            raise
        closed.result()

    async def aclose(self) -> None:
        """Wait for the calls in flight, then end the threads. Cancelling this cancels them."""
        await self._close(cancel=False)

    def close(self) -> None:
        """The blocking form of `aclose`."""
        self._close_blocking(cancel=False)

    def _close_blocking(self, *, cancel: bool) -> None:
        if shutdown.threads_stopped:
            return
        if self._pool.has_calls_on_this_loop():
            raise RuntimeError(
                "calls on this thread's loop are using the pool, and blocking until they end "
                "would never return; use `async with` or `await pool.aclose()`"
            )
        block_on(partial(self._close, cancel=cancel))

    async def __aenter__(self) -> Self:
        return self.__enter__()

    async def __aexit__(self, kind: object, *_: object) -> None:
        await self._close(cancel=kind is not None)

    def __enter__(self) -> Self:
        self._pool.check_open()
        return self

    def __exit__(self, kind: object, *_: object) -> None:
        self._close_blocking(cancel=kind is not None)


def inner_pool(pool: ProactorPool | None) -> Pool:
    if pool is None:
        return default_pool()
    if not isinstance(pool, ProactorPool):
        raise TypeError(f"pool must be a ProactorPool, not {type(pool).__name__}")
    return pool._pool
