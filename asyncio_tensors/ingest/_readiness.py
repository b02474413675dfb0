"""Waits for a socket's input, with asyncio's own calls where it can, since they cost the least."""

import asyncio
import math
from collections.abc import Callable
from contextlib import suppress

import anyio

from .._runtime.homes import AsyncioHome, current_loop


class Readiness:
    """Has one wait at a time, on any loop. `interrupt` ends that, from any thread."""

    def __init__(self) -> None:
        self._interrupt: Callable[[], None] | None = None

    def interrupt(self) -> None:
        if (interrupt := self._interrupt) is not None:
            interrupt()

    async def watch(
        self, fd: int, timeout: float, arrived: Callable[[], bool], unless: Callable[[], bool]
    ) -> None:
        """Call `arrived` whenever `fd` has input, until it returns False or `timeout` is over.

        `unless` tells whether an interruption came before the wait began.
        """
        home = current_loop()
        if isinstance(home, AsyncioHome):
            loop = asyncio.get_running_loop()
            over = loop.create_future()

            def end() -> None:
                if not over.done():
                    over.set_result(None)

            # After a reset, uvloop calls `readable` once and never again. One `arrived` may get the
            # bytes that came before the reset, so it takes a second to get the error.
            told_again = isinstance(loop, asyncio.BaseEventLoop)

            def readable() -> None:
                if not over.done() and not (arrived() and (told_again or arrived())):
                    end()

            self._interrupt = lambda: home.post(end)
            if unless():
                return
            with suppress(NotImplementedError):  # the default loop of Windows
                loop.add_reader(fd, readable)
                timer = None if timeout == math.inf else loop.call_later(timeout, end)
                try:
                    await over
                finally:
                    loop.remove_reader(fd)
                    if timer is not None:
                        timer.cancel()
                return
        with anyio.move_on_after(timeout) as scope:
            self._interrupt = lambda: home.post(scope.cancel)
            going = not unless()
            while going:
                await anyio.wait_readable(fd)
                going = arrived()
