"""A source or sink that is yet to be opened."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from functools import partial
from typing import Generic, TypeVar

import anyio

from .._runtime.proactor import Proactor
from .._runtime.tasks import acquire
from .base import Endpoint

E = TypeVar("E", bound=Endpoint)

_FIFO_POLL_SECONDS = 0.01  # nothing can be waited on for a FIFO's reader to arrive


class NoReaderYet(Exception):  # noqa: N818
    """The path is a FIFO that nobody has opened for reading."""


@dataclass(frozen=True, slots=True)
class Opener(Generic[E]):
    """How to open it. If `open` is cancelled, nothing stays open.

    Attributes:
        tied: It belongs to the caller's loop, so no other loop may drive it.
        small: All of it can be handled in less time than a hop to another thread.
        name: Its file name, if it has one.
    """

    open: Callable[[Proactor], Awaitable[E]]
    tied: bool = False
    small: bool = False
    name: str = ""


def _attached(make: Callable[[], E], proactor: Proactor) -> E:
    endpoint = make()
    endpoint.proactor = proactor
    return endpoint


async def _make(make: Callable[[], E], proactor: Proactor) -> E:
    return _attached(make, proactor)


def at_once(
    make: Callable[[], E], *, tied: bool = False, small: bool = False, name: str = ""
) -> Opener[E]:
    """For a `make` that does not block."""
    return Opener(partial(_make, make), tied, small, name)


async def _make_on_worker(make: Callable[[], E], proactor: Proactor) -> E:
    while True:
        try:
            job = proactor.workers.submit(lambda: _attached(make, proactor))
            return await acquire(job, lambda made: made.aclose())
        except NoReaderYet:
            await anyio.sleep(_FIFO_POLL_SECONDS)


def on_worker(make: Callable[[], E], *, name: str = "") -> Opener[E]:
    """For a `make` that blocks, but never on a peer."""
    return Opener(partial(_make_on_worker, make), name=name)
