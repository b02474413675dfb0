"""Lanes: coroutines that run on worker threads, and make their blocking calls in place.

A lane needs no loop between two reads, so it takes the GIL only for its own steps. It holds no
thread while it waits for a future, and goes to the back of the queue when other lanes need one.
"""

from collections.abc import Awaitable, Callable, Coroutine, Generator
from functools import partial
from time import perf_counter
from typing import Any, Self, TypeVar

from .._core import SLICE_SECONDS, activity, this_thread
from .free_threading import work_context
from .futures import Cancelled, Future, Interrupt, release_frames
from .schedulers import Scheduler, current_scheduler, use_scheduler
from .workers import Workers

T = TypeVar("T")

_TURN_SECONDS = 0.005


class _Park:
    """Suspends a lane until `future` is done or it is cancelled; with None, until its next turn."""

    __slots__ = ("future", "shielded")

    def __init__(self, future: Future[Any] | None, *, shielded: bool = False) -> None:
        self.future, self.shielded = future, shielded

    def __await__(self) -> Generator["_Park", None, None]:
        yield self


class Lane(Future[T], Scheduler):
    """Runs `work()` on `threads`, once it is started. Any thread may cancel it.

    It moves to `bulk` once it has run for a few milliseconds, which keeps the first pool free for
    small calls. Its waits and checkpoints are the only places where it can be cancelled.
    """

    def __init__(self, work: Callable[[], Awaitable[T]], threads: Workers, bulk: Workers) -> None:
        super().__init__()
        self.key = None
        self.bulk = bulk
        self.threads = threads
        self._coroutine: Coroutine[Any, Any, T] | None = None
        self._context = work_context()
        self._unstarted = [work]  # whoever pops this decides whether it runs
        self._parked: list[None] = []  # whoever pops from this schedules the next turn
        self._cancelled = False
        self._stranded: BaseException | None = None
        self._turn_ends = 0.0

    def start(self) -> Self:
        self._schedule()
        return self

    def cancel(self) -> None:
        self._cancelled = True
        if not self.withdraw():
            self._wake(self._parked)

    def withdraw(self) -> bool:
        """Cancel it only if it has not begun."""
        return self._refuse(Cancelled())

    def _refuse(self, error: BaseException) -> bool:
        try:
            self._unstarted.pop()
        except IndexError:
            return False
        self.fail(error)
        return True

    def _wake(self, parked: list[None]) -> None:
        try:
            parked.pop()
        except IndexError:
            return
        self._schedule()

    def _schedule(self) -> None:
        error = self.threads.submit(self._run).error
        if error is not None and not self._refuse(error) and not self.done:
            # No thread can be started, but it must clean up somewhere.
            self._cancelled, self._stranded = True, error
            self._run()

    def _run(self) -> None:
        if self._coroutine is None:
            try:
                self._coroutine = _awaited(self._unstarted.pop())
            except IndexError:
                return
        self._turn_ends = perf_counter() + _TURN_SECONDS
        outer = use_scheduler(self)
        try:
            park: _Park = self._context.run(self._coroutine.send, None)
        except StopIteration as stop:
            self.finish(stop.value)
        except (Interrupt, Cancelled) as error:
            release_frames(error)
            self.fail(self._stranded or Cancelled())
        except BaseException as error:
            release_frames(error)
            self.fail(error)
        else:
            self._park(park)
        finally:
            use_scheduler(outer)

    def _park(self, park: _Park) -> None:
        if park.future is None:
            self._schedule()
            return
        parked: list[None] = [None]
        if not park.shielded:
            self._parked = parked
        park.future.on_done(partial(self._wake, parked))
        if self._cancelled and not park.shielded:
            self._wake(parked)

    async def wait(self, future: Future[Any]) -> None:
        if not future.done and not self._cancelled:
            await _Park(future)
        if self._cancelled:
            raise Interrupt

    async def settle(self, future: Future[Any]) -> None:
        if not future.done:
            await _Park(future, shielded=True)

    async def checkpoint(self) -> None:
        now = perf_counter()
        this_thread.checkpoint_at = now + SLICE_SECONDS
        activity.steps += 1
        over = now > self._turn_ends and self.threads.limit is not None and not self._cancelled
        if over and (self.threads is not self.bulk or self.bulk.has_backlog):
            self.threads = self.bulk
            await _Park(None)
        if self._cancelled:
            raise Interrupt

    async def move_to(self, threads: Workers) -> None:
        """Go on in another pool of threads."""
        if threads is not self.threads:
            self.threads = threads
            await _Park(None)


async def _awaited(work: Callable[[], Awaitable[T]]) -> T:
    return await work()


def current_lane() -> Lane[Any] | None:
    scheduler = current_scheduler()
    return scheduler if isinstance(scheduler, Lane) else None
