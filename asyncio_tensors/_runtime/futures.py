"""Results that cross threads.

There is no lock: every step is one atomic operation on a list or an attribute, so a future is
safe in finalizers and after `fork`.
"""

import gc
import traceback
from collections.abc import Callable
from contextlib import suppress
from typing import Generic, TypeVar

T = TypeVar("T")

_PACKAGE = __name__.partition(".")[0] + "."


class Cancelled(RuntimeError):  # noqa: N818
    """The work was cancelled. A caller sees this only if its pool or reader closed under it."""

    def __init__(self) -> None:
        super().__init__("the operation was stopped, because what it ran on was closed")


class Interrupt(BaseException):
    """Raised at each wait and checkpoint of a lane or a blocking call that has been cancelled."""


class Future(Generic[T]):
    """The outcome of work that one thread finishes and any thread waits for."""

    __slots__ = ("_callbacks", "_value", "done", "error")
    _value: T

    def __init__(self) -> None:
        self.done = False
        self.error: BaseException | None = None
        self._callbacks: list[Callable[[], object]] = []

    def finish(self, value: T) -> None:
        self._value = value
        self.done = True
        self._notify()

    def fail(self, error: BaseException) -> None:
        self.error = error
        self.done = True
        self._notify()

    def result(self) -> T:
        if self.error is not None:
            raise self.error
        return self._value

    def cancel(self) -> None:
        """Ask the work to stop early. It is over only once `done` is set."""

    def on_done(self, callback: Callable[[], object]) -> None:
        """Call `callback` once, on the finishing thread, or now. It must not block or raise."""
        self._callbacks.append(callback)
        if self.done:
            self._notify()

    def forget(self, callback: Callable[[], object]) -> None:
        with suppress(ValueError):
            self._callbacks.remove(callback)

    def _notify(self) -> None:
        while self._callbacks:
            try:
                callback = self._callbacks.pop(0)
            except IndexError:  # the other thread took it
                return
            callback()


def finished(value: T) -> Future[T]:
    future: Future[T] = Future()
    future.finish(value)
    return future


class Wakeup:
    """Wakes one waiter. It calls `arm`, looks at the shared state, and only then waits."""

    __slots__ = ("_armed",)

    def __init__(self) -> None:
        self._armed: Future[None] | None = None

    def arm(self) -> Future[None]:
        armed = self._armed = Future()
        return armed

    def fire(self) -> None:
        armed = self._armed
        if armed is not None and not armed.done:
            armed.finish(None)


def release_frames(error: BaseException | None) -> None:
    """Drop the variables of our own finished frames in a traceback, so its arrays are freed now."""
    seen = set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        for frame, _ in traceback.walk_tb(error.__traceback__):
            # The collector tracks only finished frames. Clearing a suspended one would close it.
            if gc.is_tracked(frame) and frame.f_globals.get("__name__", "").startswith(_PACKAGE):
                with suppress(RuntimeError):
                    frame.clear()
        error = error.__cause__ or error.__context__
