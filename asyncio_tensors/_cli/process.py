"""Runs one command: its signals, its warnings and errors, and its exit status."""

import importlib
import os
import signal
import sys
import threading
import time
import warnings
from argparse import Namespace
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import AsyncExitStack, contextmanager, suppress
from typing import TypeVar

from .._api import Operation
from .._core import Limits, Overflow, TensorIOError, quote_path
from .._engine import Transfer
from .._reading import MissingShardError
from .._runtime import Place, block_on
from .arguments import parser
from .contents import open_contents
from .terminal import endpoint, show, tell, wants_progress

T = TypeVar("T")

_FAILED = 2
_BROKEN_PIPE = 141  # as if by SIGPIPE
_UNDO_SECONDS = 3
"""For this long, a second signal does not cut short the undoing of the work."""
_SIGNALS = [signal.SIGINT, signal.SIGTERM, signal.SIGHUP]
_EXPECTED = (TensorIOError, OSError, ValueError, RuntimeError, ImportError, MemoryError)
_ADVICE = {
    "limits": "pass --no-limits",
    "format": "use safetensors",
    "overflow": "pass --overflow saturate, or --overflow allow",
    "skip_unreadable": "name the tensors to take",
}
"""The library's messages speak of its own arguments."""


class _Signalled(KeyboardInterrupt):
    def __init__(self, number: int) -> None:
        self.number = number


def _die_of(number: int) -> None:
    """A shell stops its script only if the signal itself has ended the command."""
    signal.signal(number, signal.SIG_DFL)
    signal.raise_signal(number)


@contextmanager
def _interruptible() -> Iterator[None]:
    """Each signal that asks for the end acts as Ctrl-C, so that the work is undone first."""

    first: float | None = None

    def interrupt(number: int, _: object) -> None:
        nonlocal first
        if first is None:
            first = time.monotonic()
            raise _Signalled(number)
        if time.monotonic() - first > _UNDO_SECONDS:
            _die_of(number)

    handled = _SIGNALS if threading.current_thread() is threading.main_thread() else []
    before = {n: old for n in handled if (old := signal.getsignal(n)) not in (signal.SIG_IGN, None)}
    try:
        for number in before:
            signal.signal(number, interrupt)
        yield
    finally:
        for number, old in before.items():
            signal.signal(number, old)


def explain(error: BaseException) -> str:
    """An error as one line."""
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    text = str(error)
    if isinstance(error, OSError) and error.strerror:
        path = None if isinstance(error, MissingShardError) else error.filename
        text = error.strerror if path is None else f"{quote_path(path)}: {error.strerror}"
    if isinstance(error, TensorIOError) and (advice := _ADVICE.get(error._advice[0])):
        text = text.removesuffix(error._advice[1]) + advice
    if not text or not isinstance(error, _EXPECTED):
        text = f"{type(error).__name__}: {text}".removesuffix(": ")
    return "; ".join(line.strip() for line in text.split("\n") if line.strip())


def _drop_output() -> None:
    """Python would try again at exit, and complain."""
    try:
        show([])
    except OSError:
        with suppress(OSError), open(os.devnull, "wb") as nowhere:
            os.dup2(nowhere.fileno(), sys.stdout.fileno())


def _run(argv: Sequence[str] | None) -> int:
    try:
        try:
            options = parser().parse_args(argv)
        except SystemExit:  # --help or --version
            show([])
            return 0
        command = importlib.import_module(f".{options.command}", __package__)
        return int(command.run(options))
    except BrokenPipeError:
        _drop_output()
        return _BROKEN_PIPE
    except Exception as error:
        tell("error", explain(error))
        _drop_output()
        return _FAILED


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command, and return its exit status."""
    try:
        with _interruptible(), warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: tell("warning", str(message))
            return _run(argv)
    except _Signalled as stop:
        _die_of(stop.number)
        return 128 + stop.number


def limits_of(options: Namespace) -> Limits:
    """A tensor is never in memory whole, so its size needs no limit."""
    most = sys.maxsize
    if getattr(options, "no_limits", False):
        return Limits(max_header_bytes=most, max_tensor_bytes=most, max_tensors=most)
    return Limits(max_tensor_bytes=most)


def run_transfer(
    options: Namespace, work: Callable[..., Awaitable[T]], *given: str, progress: bool = True
) -> T:
    """`work` on the pool's loop, with the open `Contents` of each source that is `given`.

    A signal cancels it, and waits for its end.
    """
    sources = [endpoint(each, writing=False) for each in given]

    async def read(transfer: Transfer) -> T:
        async with AsyncExitStack() as stack:
            enter = stack.enter_async_context
            return await work(*[await enter(open_contents(transfer, each)) for each in sources])

    async def supervise() -> T:
        bar = progress and wants_progress()
        overflow: Overflow = getattr(options, "overflow", "error")
        async with Operation("bytes_read", None, limits_of(options), bar, overflow) as operation:
            return await operation.run(Place.POOL_LOOP, read)

    return block_on(supervise)
