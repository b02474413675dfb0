"""A device with a slow link."""

import threading
import time
from functools import partial
from typing import Any

from .._api import Device
from .._devices import Copies, CpuDevice, HostStream, Stream
from .._runtime import Workers


class _Link(CpuDevice):
    def __init__(self, bytes_per_second: float) -> None:
        super().__init__("simulated")
        self._rate = bytes_per_second
        self._lock = threading.Lock()
        self._free_at = 0.0

    def book(self, nbytes: int, queued: float) -> float:
        """When a copy will end. All streams share the link."""
        with self._lock:
            self._free_at = max(self._free_at, queued) + nbytes / self._rate
            return self._free_at

    def stream(self, threads: Workers) -> Stream:
        return _SlowStream(self, threads)


class _SlowStream(HostStream):
    _backend: _Link

    def copy(self, copies: Copies) -> None:
        self._submit(partial(self._copy_slowly, time.perf_counter(), copies))

    def _copy_slowly(self, queued: float, copies: Copies) -> None:
        # As on a copy engine, queued copies follow without a gap, however late this thread wakes.
        end = self._backend.book(sum(target.nbytes for target, *_ in copies), queued)
        self._copy(copies)
        time.sleep(max(0, end - time.perf_counter()))


class SimulatedDevice(Device):
    """A device like `cpu:N`, whose copies together go no faster than `bytes_per_second`.

    It shows whether a pipeline overlaps its transfers. Its timings say nothing about a GPU.
    """

    def __init__(self, *, bytes_per_second: float = 10e9) -> None:
        if not bytes_per_second > 0:
            raise ValueError(f"bytes_per_second must be positive, not {bytes_per_second!r}")
        super().__init__(_Link(bytes_per_second))
        self._rate = bytes_per_second

    def __reduce__(self) -> tuple[Any, ...]:
        return partial(type(self), bytes_per_second=self._rate), ()
