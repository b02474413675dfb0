"""Under uvloop, a cancel scope passes over a task whose descriptor is ready at every turn."""

import socket
from contextlib import closing

import anyio
import pytest

from asyncio_tensors._io.channels import ChannelSink, Readiness, SocketChannel
from asyncio_tensors._runtime import default_pool

pytestmark = pytest.mark.anyio


async def test_cancellation_reaches_waits_for_input_that_is_always_there():
    ours, theirs = socket.socketpair()
    with ours, theirs, anyio.CancelScope() as scope:
        theirs.send(b"!")
        scope.cancel()
        for _ in range(100):
            await Readiness().wait(ours.fileno())
    assert scope.cancelled_caught


async def test_cancellation_reaches_a_write_that_has_room_as_soon_as_it_waits():
    class Drained(SocketChannel):
        """Its peer makes room just after each attempt."""

        attempts = 0

        def send(self, views):
            self.attempts += 1
            if self.attempts < 100:
                raise BlockingIOError
            return len(views[0])

    ours, theirs = socket.socketpair()
    with closing(Drained(ours)) as channel, theirs, anyio.CancelScope() as scope:
        scope.cancel()
        await ChannelSink(channel, "a socket", default_pool().choose()).write([memoryview(b"!")])
    assert scope.cancelled_caught
