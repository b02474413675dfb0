"""The core's jobs, the lanes that do them, and the ports where they come back."""

import ctypes
import errno
import os
from abc import ABC, abstractmethod
from array import array
from collections.abc import Callable, Collection, Iterator
from typing import Any, ClassVar, Generic, Literal, TypeAlias, TypeVar

from .library import INT, POINTER, SIZE, declare

T = TypeVar("T")
Queue: TypeAlias = Literal["small", "reads", "writes", "streams"]

_error = declare("at_job_error", INT, POINTER)
_cancel = declare("at_job_cancel", None, POINTER)
_run = declare("at_job_run", None, POINTER, blocks=True)
_run_briefly = declare("at_job_run", None, POINTER)
_new_lanes = declare("at_lanes_new", POINTER, INT, POINTER, SIZE)
_submit = declare("at_submit", INT, POINTER, POINTER, POINTER)
_close = declare("at_lanes_close", None, POINTER, blocks=True)
_new_port = declare("at_port_new", POINTER)
_open_port = declare("at_port_open", INT, POINTER)
_close_port = declare("at_port_close", None, POINTER)
_expected = declare("at_port_expected", INT, POINTER)
_peek = declare("at_port_peek", POINTER, POINTER)
_take = declare("at_port_take", POINTER, POINTER)
_wait = declare("at_port_wait", None, POINTER, blocks=True)

_in_flight: dict[int, tuple["Job[Any]", "Port", Callable[[], object]]] = {}
# Lanes go on while Python shuts down, so the memory that they fill must never be freed by that.
ctypes.pythonapi.Py_IncRef(ctypes.py_object(_in_flight))


def fault() -> OSError:
    return OSError(errno.EFAULT, "The memory is a mapped file that was cut short, or is unreadable")


class Owned:
    """An object of the core. A forked child leaves its parent's alone: their locks may be held."""

    _free: ClassVar[Callable[[int], None]]
    _current_process: ClassVar[object] = object()
    _process: object = None

    def __init__(self, handle: int | None) -> None:
        if handle is None:
            raise MemoryError
        self.handle, self._process = handle, Owned._current_process

    @property
    def inherited(self) -> bool:
        return self._process is not self._current_process

    def __del__(self) -> None:
        if not self.inherited:
            type(self)._free(self.handle)


class Job(Owned, ABC, Generic[T]):
    """Work for the core, which is done once. It must refer to all the memory that it touches.

    Attributes:
        queue: Each has lanes of its own, so that a disk that is slow to write holds up no read,
            and large reads no small one.
    """

    _free = declare("at_job_free", None, POINTER)
    queue: ClassVar[Queue] = "reads"
    lanes: "Lanes | None" = None

    @property
    def error(self) -> int:
        """The errno that stopped it, which is `ECANCELED` after `cancel`; or 0."""
        code: int = _error(self.handle)
        return code

    def check(self) -> None:
        """Raise its error, if it has one."""
        code = self.error
        if code == errno.ENOMEM:
            raise MemoryError
        if code == errno.EFAULT:
            raise fault()
        if code:
            raise OSError(code, os.strerror(code))

    @abstractmethod
    def result(self) -> T:
        """Once it is complete, and unless it was cancelled: its value, or raise its error."""

    def run(self) -> T:
        """Do it on this thread, which is quicker for a short one. This blocks."""
        _run(self.handle)
        return self.result()

    def run_briefly(self) -> T:
        """As `run`, for work so short that it is not worth a turn at the GIL."""
        _run_briefly(self.handle)
        return self.result()

    def cancel(self) -> None:
        """Have it stop after the steps that have begun."""
        if not self.inherited:
            _cancel(self.handle)


class Port(Owned):
    _free = declare("at_port_free", None, POINTER)

    def __init__(self) -> None:
        super().__init__(_new_port())

    def open(self) -> int | None:
        """With no job in flight: open a descriptor that is readable while one is complete."""
        fd: int = _open_port(self.handle)
        return None if fd < 0 else fd

    def close(self) -> None:
        """With no job in flight: close that descriptor."""
        _close_port(self.handle)

    @property
    def busy(self) -> bool:
        """Whether any job has been submitted, and not yet taken."""
        return bool(_expected(self.handle))

    def cancel_all(self) -> None:
        for job, port, _ in _in_flight.copy().values():
            if port is self:
                job.cancel()

    def call_back(self) -> None:
        """Call what `take` would give. A signal handler may raise at any point, and loses none:
        that callback is called again the next time."""
        while handle := _peek(self.handle):
            _in_flight[handle][2]()
            _take(self.handle)
            del _in_flight[handle]

    def wait(self) -> None:
        """Block until a job is complete, or none is in flight."""
        _wait(self.handle)

    def take(self) -> Iterator[Callable[[], object]]:
        """The callbacks of the jobs that are complete."""
        while handle := _take(self.handle):
            yield _in_flight.pop(handle)[2]


class Lanes(Owned):
    """Up to `limit` threads of the core, which keep to `cpus` if any are given."""

    _free = declare("at_lanes_free", None, POINTER)

    def __init__(self, limit: int, cpus: Collection[int] = ()) -> None:
        numbers = array("q", cpus or [0])
        super().__init__(_new_lanes(limit, numbers.buffer_info()[0], len(cpus)))
        self.limit = limit

    def submit(self, job: Job[Any], port: Port, callback: Callable[[], object]) -> None:
        """Start a job. Once it is complete, `port` gives the callback. This does not block."""
        job.lanes = self
        _in_flight[job.handle] = job, port, callback
        if code := _submit(self.handle, job.handle, port.handle):
            del _in_flight[job.handle]
            raise RuntimeError(f"can't start new thread: {os.strerror(code)}")

    def close(self) -> None:
        """Block until the threads have ended. A later job still runs."""
        _close(self.handle)


def _after_fork() -> None:
    global _in_flight
    Owned._current_process = object()
    _in_flight = {}  # without the GIL, a thread that is gone may hold the old one's lock
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(_in_flight))


os.register_at_fork(after_in_child=_after_fork)
