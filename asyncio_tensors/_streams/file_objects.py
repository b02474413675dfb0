"""The caller's binary file objects.

One of the standard library's own, over a regular file or a pipe, is read through its descriptor.
Any other is a foreign call that may block for ever: it gets a private buffer, and a thread that
cancellation abandons.
"""

import errno
import io
import os
from collections.abc import Callable
from typing import Any, TypeVar

from .._runtime.proactor import Proactor
from .._runtime.tasks import wait

T = TypeVar("T")

_STANDARD = (io.FileIO, io.BufferedReader, io.BufferedWriter, io.BufferedRandom)
_ASYNC = (("anyio", "AsyncFile"), ("trio", "AsyncIOWrapper"))


def blocking_form(given: Any) -> Any:
    """The file in an async file of anyio or trio, which can be read faster, and seek and sync."""
    kind = type(given)  # by name, since anyio would import its class here, on the caller's loop
    return given.wrapped if (kind.__module__.partition(".")[0], kind.__name__) in _ASYNC else given


def unwrapped(file: Any) -> Any:
    """The real file of what `tempfile.NamedTemporaryFile` gives."""
    return file.file if type(file).__name__ == "_TemporaryFileWrapper" else file


def plain_mode(file: Any) -> int:
    """The kind of file under an object that is known to pass its bytes through, else 0."""
    if type(file) in _STANDARD and type(getattr(file, "raw", file)) is io.FileIO:
        return os.fstat(file.fileno()).st_mode
    return 0


async def abandonable(proactor: Proactor, call: Callable[..., T], *args: object) -> T:
    job = proactor.waiters.submit(call, *args)
    try:
        return await wait(job)
    finally:
        job.cancel()


def blocked(label: str) -> BlockingIOError:
    return BlockingIOError(errno.EAGAIN, f"{label} is in non-blocking mode")
