"""Whose fault an error is, and what the client may be told of it."""

from contextvars import copy_context
from functools import partial

from .._core.errors import FormatError, LimitError
from .._core.text import quote
from .._runtime.proactor import Proactor
from .._runtime.tasks import wait
from ._stats import Counters, log


class MismatchError(ValueError):
    """Tensors are not those that the specs call for."""


class TooSlowError(TimeoutError):
    """The peer was idle, or sent or took bytes too slowly."""


class BusyError(Exception):
    """There is no room now."""


class PeerGoneError(ConnectionError):
    """The client left. Unlike a bare ConnectionError, it cannot come from the handler's own I/O."""


_REFUSALS: tuple[tuple[type[Exception], int], ...] = (
    (LimitError, 413),
    (FormatError, 400),
    (MismatchError, 400),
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
    await wait(proactor.waiters.submit(copy_context().run, emit))


async def report(
    proactor: Proactor, error: BaseException, client: str, counters: Counters
) -> tuple[int, str]:
    """Log and count what ended a client's work; return an HTTP status and a reason for it."""
    while isinstance(error, BaseExceptionGroup) and len(error.exceptions) == 1:
        error = error.exceptions[0]
    for kind, status in _REFUSALS:
        if isinstance(error, kind):
            return status, refuse(error, client, counters)
    counters.add(failures=1)
    await log_failure(proactor, f"failed while serving {client}", error)
    # Messages may hold paths and secrets, so the client gets only the kind of failure.
    cause = error.strerror if isinstance(error, OSError) else None
    return 503, f"the server failed: {cause or type(error).__name__}"
