"""A time limit on a call of the ASGI server, which as a rule returns without waiting."""

import asyncio
import types
from collections.abc import Awaitable, Generator
from typing import Any, TypeVar

import anyio

from ..._runtime import AsyncioScheduler, Scheduler

T = TypeVar("T")


class ExpiredError(Exception):
    """The time is over, and the call has been cancelled."""


@types.coroutine
def _resume(steps: Generator[Any, Any, T], awaited: object) -> Generator[Any, Any, T]:
    """Await what has already taken its first step."""
    try:
        while True:
            try:
                reply = yield awaited
            except BaseException as error:
                awaited = steps.throw(error)
            else:
                awaited = steps.send(reply)
    except StopIteration as stop:
        result: T = stop.value
        return result


async def within(seconds: float, call: Awaitable[T], scheduler: Scheduler) -> T:
    """A cancel scope costs more than the rest of a small request, so asyncio's timer is set late.

    A scope could not be: it would have to enclose any that the call has entered by then.
    """
    if type(scheduler) is not AsyncioScheduler:
        with anyio.move_on_after(seconds):
            return await call
        raise ExpiredError
    steps = call.__await__()
    try:
        awaited = steps.send(None)
    except StopIteration as stop:
        result: T = stop.value
        return result
    timer = asyncio.timeout(None if seconds == float("inf") else seconds)
    try:
        async with timer:
            return await _resume(steps, awaited)
    except TimeoutError:
        if timer.expired():
            raise ExpiredError from None
        raise
