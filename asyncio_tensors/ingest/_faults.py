"""Counters and the log; whose fault an error is, and what the client may be told of it."""

import logging
import os
import threading
import traceback
from contextvars import ContextVar, copy_context
from dataclasses import dataclass, fields
from functools import partial

from .._core import FormatError, LimitError, MismatchError, TensorIOError, quote
from .._runtime import Proactor, wait_detached

log = logging.getLogger("asyncio_tensors.ingest")


@dataclass(frozen=True, slots=True, kw_only=True)
class Stats:
    """A service's totals since it was made, and its state now.

    Attributes:
        tensors, bytes: What it has taken in. `bytes` counts tensors' values.
        refusals: Connections, requests or submissions that were bad, too slow, or past a limit.
        failures: Calls of the handler or sink, or commits, that failed.
        active: Connections, requests, batches or commits in progress.
        queue_depth: Tensors or requests that wait for memory; for a `Batcher` or a `ShardWriter`,
            rows that wait for the sink or the disk.
        buffered_bytes: The memory that is set aside now.
    """

    tensors: int = 0
    bytes: int = 0
    refusals: int = 0
    failures: int = 0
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


class Client:
    """Whoever the current task is serving."""

    gone = False


current_client: ContextVar[Client | None] = ContextVar("asyncio_tensors_client", default=None)


def _is_servers_fault(error: BaseException) -> bool:
    """As for a broken file of the handler's. The library's messages begin with its quoted path."""
    if isinstance(error, ColumnsError):
        return error.fitted_specs
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    ours = bool(frames) and frames[-1].f_code.co_filename.startswith(_PACKAGE_FOLDER)
    return ours and str(error).startswith(("'", '"'))


_PACKAGE_FOLDER = os.path.join(os.path.dirname(os.path.dirname(__file__)), "")
_REFUSALS: tuple[tuple[type[Exception], int], ...] = (
    (LimitError, 413),
    (FormatError, 400),
    (MismatchError, 400),
    (RefusedError, 400),
    (PeerGoneError, 400),
    (TooSlowError, 408),
    (BusyError, 503),
)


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
    for kind, status in _REFUSALS:
        if isinstance(error, kind) and not _is_servers_fault(error):
            return status, refuse(error, client, counters)
    counters.add(failures=1)
    await log_failure(proactor, f"failed while serving {client}", error)
    # Messages may hold paths and secrets, so the client gets only the kind of failure.
    cause = error.strerror if isinstance(error, OSError) else None
    return 503, f"the server failed: {cause or type(error).__name__}"
