"""Counters and the log; whose fault an error is, and what the client may be told of it."""

import errno
import logging
import os
import threading
from contextvars import copy_context
from dataclasses import dataclass, fields
from functools import partial
from traceback import walk_tb
from typing import TypeVar

from .._core import FormatError, LimitError, MismatchError, TensorIOError, quote
from .._runtime import Proactor, wait_detached

E = TypeVar("E", bound=BaseException)

log = logging.getLogger("asyncio_tensors.ingest")


@dataclass(frozen=True, slots=True, kw_only=True)
class Stats:
    """A service's totals since it was made, and its state now.

    Attributes:
        tensors, bytes: What it has taken in. `bytes` counts tensors' values.
        refusals: Connections, requests or submissions that were bad, too slow, or past a limit.
        failures: Calls of the handler or sink, or commits, that failed.
        duplicates: Numbered batches that a log had stored before.
        conflicts: Numbered batches that a log refused for their number, and producers that it
            fenced off.
        active: Connections, requests, batches or commits in progress.
        queue_depth: Tensors or requests that wait for memory; for a `Batcher` or a `ShardWriter`,
            rows that wait for the sink or the disk.
        buffered_bytes: The memory that is set aside now.
    """

    tensors: int = 0
    bytes: int = 0
    refusals: int = 0
    failures: int = 0
    duplicates: int = 0
    conflicts: int = 0
    active: int = 0
    queue_depth: int = 0
    buffered_bytes: int = 0


class Counters:
    """The fields of `Stats`, which any thread may add to."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._values = {field.name: 0 for field in fields(Stats)}

    def add(self, **amounts: int) -> None:
        with self._lock:
            for name, amount in amounts.items():
                self._values[name] += amount

    def took(self, tensors: int, nbytes: int) -> None:
        with self._lock:
            self._values["tensors"] += tensors
            self._values["bytes"] += nbytes

    def snapshot(self, **gauges: int) -> Stats:
        with self._lock:
            return Stats(**self._values | gauges)


class TooSlowError(TimeoutError):
    """The peer was idle, or sent or took bytes too slowly."""


class BusyError(Exception):
    """There is no room now."""


class PeerGoneError(ConnectionError):
    """The client left. Unlike a bare ConnectionError, it cannot come from the handler's own I/O."""


class ColumnsError(MismatchError):
    """A batch is not of a folder's columns. It is the server's fault if it fitted its `specs`."""

    fitted_specs = False


class RefusedError(TensorIOError, ValueError):
    """A server has refused a producer or its batch. Sending the same again would not help."""


class ConflictError(TensorIOError, ValueError):
    """A batch's number has been used for other rows, or the log cannot tell whether it has."""


class OverloadedError(TensorIOError):
    """Rows have waited for a `Batcher`'s `max_wait`, and are dropped. They may be sent again."""


class TokenError(RefusedError):
    """A request lacks the token."""

    def __init__(self, message: str = "a valid bearer token is needed") -> None:
        super().__init__(message)


class OriginError(RefusedError):
    """A browser has sent a request for a page that may not use this server."""


class NumberingError(RefusedError):
    """A request is numbered, and its handler would store it again if it were sent again."""

    def __init__(
        self,
        message: str = "this handler does not honour Tensor-Producer and Tensor-Sequence; send the "
        "request without them, or have the handler pass it to ingest.store first",
    ) -> None:
        super().__init__(message)


_REFUSALS: dict[type[Exception], int] = {
    TokenError: 401,
    OriginError: 403,
    NumberingError: 400,
    ConflictError: 409,
    OverloadedError: 429,
    MismatchError: 400,
    PeerGoneError: 400,
    TooSlowError: 408,
    BusyError: 503,
}
"""The library raises these only about a client, or its rows."""
_BAD_DATA: dict[type[Exception], int] = {LimitError: 413, FormatError: 400, RefusedError: 400}
"""These it raises about any source or server, the handler's own too."""


def blame(error: E, client: str | None) -> E:
    """Note that it arose from what this client sent or did. With None, it is the server's own."""
    vars(error)["_blamed"] = client
    return error


def _is_handlers_own(error: BaseException) -> bool:
    """Whether the user's code has raised it, and not a call that this made of the library."""
    if type(error.__cause__).__name__.endswith("RemoteTraceback"):  # in a process pool: who knows
        return False
    modules = [frame.f_globals.get("__name__") for frame, _ in walk_tb(error.__traceback__)]
    return bool(modules) and str(modules[-1]).partition(".")[0] != __name__.partition(".")[0]


def refusal_status(error: BaseException, client: str) -> int | None:
    """The HTTP status of an error that is this client's fault, which it may be told in full."""
    statuses = _REFUSALS | _BAD_DATA
    kind = next((each for each in statuses if isinstance(error, each)), None)
    if kind is None or (isinstance(error, ColumnsError) and error.fitted_specs):
        return None
    if "_blamed" in vars(error):
        return statuses[kind] if vars(error)["_blamed"] == client else None
    return statuses[kind] if kind in _REFUSALS or _is_handlers_own(error) else None


def refuse(error: BaseException, client: str, counters: Counters) -> str:
    counters.add(refusals=1)
    log.info("refused %s: %s", client, quote(str(error), 1000))
    return str(error)


async def log_failure(proactor: Proactor, message: str, error: BaseException) -> None:
    """Off the loop, since formatting a traceback reads source files."""
    emit = partial(log.error, "%s", message, exc_info=error)
    await wait_detached(proactor.waiters.submit(copy_context().run, emit))


async def report(
    proactor: Proactor, error: BaseException, client: str, counters: Counters
) -> tuple[int, str]:
    """Log and count what ended a client's work; return an HTTP status and a reason for it."""
    while isinstance(error, BaseExceptionGroup) and len(error.exceptions) == 1:
        error = error.exceptions[0]
    if (status := refusal_status(error, client)) is not None:
        return status, refuse(error, client, counters)
    counters.add(failures=1)
    await log_failure(proactor, f"failed while serving {client}", error)
    return 503, f"the server failed: {_kind_of_failure(error)}"


def _kind_of_failure(error: BaseException) -> str:
    """All that a client learns of it, since messages may hold paths, addresses and secrets."""
    if isinstance(error, OSError) and error.errno is not None and error.errno in errno.errorcode:
        cause = os.strerror(error.errno)
        if cause in str(error):  # TLS has numbers of its own
            return cause
    return type(error).__name__
