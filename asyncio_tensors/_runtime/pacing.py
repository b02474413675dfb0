"""Keeps long stretches of Python from holding a loop, or the GIL that the loop needs."""

import time
from time import perf_counter

from .homes import current_home, on_library_thread

SLICE_SECONDS = 0.001
_YIELD_SECONDS = 1e-5


class Pacer:
    """Gives way once a millisecond."""

    __slots__ = ("deadline",)

    def __init__(self) -> None:
        self.deadline = perf_counter() + SLICE_SECONDS

    def breathe(self) -> None:
        """On a library thread, let other threads have the GIL.

        A thread that wants it would otherwise wait 5 ms each time. Only a real sleep hands it
        over: after a quick system call, the same thread takes it back.
        """
        if perf_counter() > self.deadline:
            if on_library_thread():
                time.sleep(_YIELD_SECONDS)
            self.deadline = perf_counter() + SLICE_SECONDS

    async def step(self) -> None:
        """Let other tasks and threads run, if it is time to."""
        if (now := perf_counter()) > self.deadline:
            home = current_home()
            if now < home.resumed + SLICE_SECONDS and not on_library_thread():
                self.deadline = home.resumed + SLICE_SECONDS  # a wait has given way already
                return
            await home.checkpoint()
            self.breathe()
