"""Reports a call's progress to the caller."""

import inspect
from collections.abc import Callable
from typing import Any, TypeAlias

from .._runtime.homes import current_home
from .._runtime.workers import Lane, Workers
from .._transfer.context import Meter

Progress: TypeAlias = bool | Callable[[int, int | None], object] | None


class _Bar:
    """Drawn on a thread, since importing tqdm is slow and a terminal can block."""

    def __init__(self, threads: Workers) -> None:
        self._lane = Lane(threads)
        self._latest: tuple[int, int | None] = (0, None)
        self._drawing = self._lane.submit(self._open)

    def _open(self) -> None:
        from tqdm import tqdm

        unmonitored: Any = type("tqdm", (tqdm,), {"monitor_interval": 0})  # no thread of its own
        self._bar = unmonitored(unit="B", unit_scale=True, miniters=1)

    def _draw(self) -> None:
        done, self._bar.total = self._latest
        self._bar.update(done - self._bar.n)

    def _close(self) -> None:
        self._draw()
        self._bar.close()

    def __call__(self, done: int, total: int | None) -> None:
        self._latest = (done, total)
        if self._drawing.done:
            self._drawing = self._lane.submit(self._draw)

    async def aclose(self) -> None:
        await current_home().settle(self._lane.submit(self._close))


class Reporter:
    """Passes on what a meter has counted. Use it only where the caller's code may run."""

    def __init__(self, progress: Progress, meter: Meter, threads: Workers) -> None:
        if progress is not True and not callable(progress):
            raise TypeError(f"progress must be a bool or a callable, not {type(progress).__name__}")
        if inspect.iscoroutinefunction(progress):
            raise TypeError("progress must be a plain function: it is called, and not awaited")
        self._meter = meter
        self._threads = threads
        self._callback = progress if callable(progress) else None
        self._reported: tuple[int, int | None] | None = None

    def report(self) -> None:
        now = (self._meter.done, self._meter.total)
        if now != self._reported:
            self._reported = now
            if self._callback is None:
                self._callback = _Bar(self._threads)
            self._callback(*now)

    async def aclose(self) -> None:
        if isinstance(self._callback, _Bar):
            await self._callback.aclose()
