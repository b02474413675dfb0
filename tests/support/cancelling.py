"""Cancels a call at one step after another.

A step is any wait, checkpoint or blocking job of the library, on whichever thread, and in a lane
also each chunk that it takes or the core moves, and each copy that it queues or waits for. A
library thread is held at the chosen step while the cancellation arrives, so a call that returned
without waiting for its work would be caught by the write that follows.
"""

import asyncio
import itertools
import threading
import time

import anyio
import pytest

from asyncio_tensors._engine import download, plan
from asyncio_tensors._runtime import lanes, schedulers, workers

_WAYS = [
    ("asyncio", "scope"),
    ("trio", "scope"),
    ("asyncio", "task"),
    ("uvloop", "repeated"),
]
_HOLD_SECONDS = 0.003

every_way = pytest.mark.parametrize(("anyio_backend", "canceller"), _WAYS, indirect=True)


class Canceller:
    def __init__(self, way, monkeypatch):
        self._way = way
        self._trap = None
        self._reached = True
        for owner, name in [
            (schedulers.AsyncioScheduler, "wait"),
            (schedulers.TrioScheduler, "wait"),
            (schedulers.LoopScheduler, "checkpoint"),
            (lanes.Lane, "wait"),
            (lanes.Lane, "checkpoint"),
            (lanes.Lane, "move_to"),
            (plan.Plan, "take"),
            (download.Download, "begin"),
            (download.Download, "wait"),
        ]:
            monkeypatch.setattr(owner, name, self._stepping(getattr(owner, name)))
        init = workers.Job.__init__
        monkeypatch.setattr(
            workers.Job, "__init__", lambda job, call, args: init(job, self._stepping(call), args)
        )

    def system_call(self, real, *arguments):
        """For `system.replaced`: makes a step of each chunk that the core moves."""
        if (trap := self._trap) is not None:
            trap()
        return real(*arguments)

    def _stepping(self, function):
        def call(*args, **options):
            if (trap := self._trap) is not None:
                trap()
            return function(*args, **options)

        return call

    def steps(self):
        """0, 1, 2, ... until a call ends without having reached its step."""
        for step in itertools.takewhile(lambda _: self._reached, itertools.count()):
            yield step
        assert step > 0, "the call took no step"

    async def cancels(self, step, call):
        """Whether `call()` ended by cancellation. Any error of its own is raised."""
        home, counter, thread = schedulers.current_loop(), itertools.count(), threading.get_ident()

        def trap():
            if next(counter) != step:
                return
            self._reached = True
            if threading.get_ident() != thread:
                home.post(cancel)
                time.sleep(_HOLD_SECONDS)
            else:
                cancel()

        def cancel(times=0):
            if self._way == "scope":
                scope.cancel()
            elif task.cancel() and self._way == "repeated":
                task.get_loop().call_later(0.001 * (times > 5), cancel, times + 1)

        self._reached, self._trap = False, trap
        try:
            if self._way == "scope":
                with anyio.CancelScope() as scope:
                    await call()
                return scope.cancelled_caught
            task = asyncio.create_task(call())
            await asyncio.wait([task])
            if not task.cancelled():
                task.result()
            return task.cancelled()
        finally:
            self._trap = None
