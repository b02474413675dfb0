"""Blocking calls: a coroutine that runs to its end on a thread whose waits block.

On the main thread, a signal handler can run between any two bytecodes, and raise or call us again.
So that thread takes no lock and leaves no state half-changed. A helper thread runs its call, while
it waits on a `SimpleQueue` and does only what must be done there, such as progress callbacks.
"""

import _thread
import asyncio
import os
import sys
import threading
from _queue import Empty, SimpleQueue  # gevent replaces that of `queue`
from collections.abc import Callable, Coroutine, Hashable
from contextlib import suppress
from contextvars import copy_context
from functools import partial, wraps
from typing import Any, Generic, TypeVar, TypeVarTuple

from .._core import start_slice, this_thread
from .free_threading import library_thread
from .futures import Future, Interrupt, release_frames
from .schedulers import Scheduler, use_scheduler
from .threadless import shutdown, turn_loop
from .workers import check_threads_are_real

T = TypeVar("T")
Ts = TypeVarTuple("Ts")

_SIGNAL_SECONDS = 0.2  # a signal that comes just before a wait does not interrupt it
_IDLE_SECONDS = 1.0
_LOCKING_MODULES = {f"{__package__}.{name}" for name in ("pool", "proactor", "workers", "limiters")}


class BlockingCall(Scheduler, Generic[T]):
    """One call. Its waits block, so its coroutine never suspends."""

    def __init__(self, work: Callable[[], Coroutine[Any, Any, T]]) -> None:
        self.key = _process
        self._caller = this_thread.caller
        self._spare_pool = False
        self._context = copy_context()
        self._work = [work]
        self._runner: dict[None, object] = {}  # whoever sets this runs it
        self._values: list[T] = []
        self._errors: list[BaseException] = []
        self._over = self._interrupted = False
        self._bell: SimpleQueue[None] = SimpleQueue()
        self._callers_bell: SimpleQueue[None] = SimpleQueue()
        self._requests: list[tuple[Callable[[], Any], Future[Any]]] = []
        self.known: dict[Hashable, Any] = {}

    def _sleep(self, future: Future[Any], *, shielded: bool) -> None:
        future.on_done(partial(self._bell.put, None))
        while not future.done and (shielded or not self._interrupted):
            if not turn_loop():
                with suppress(Empty):
                    self._bell.get(timeout=_SIGNAL_SECONDS)
        if self._interrupted and not shielded:
            raise Interrupt

    async def wait(self, future: Future[Any]) -> None:
        self._sleep(future, shielded=False)

    async def settle(self, future: Future[Any]) -> None:
        self._sleep(future, shielded=True)

    async def checkpoint(self) -> None:
        start_slice()
        if self._interrupted:
            raise Interrupt

    def run(self) -> None:
        """Run the call, on the thread that does the work."""
        work = self._work.pop()
        outer = use_scheduler(self)
        try:
            self._context.run(lambda: work().send(None))
            raise AssertionError("a coroutine of the blocking API tried to suspend")
        except StopIteration as stop:
            self._values.append(stop.value)
        except BaseException as error:
            self._errors.append(error)
        finally:
            use_scheduler(outer)

    def run_for_main(self, before_end: Callable[[], object]) -> None:
        if not self._claim():
            before_end()
            return
        this_thread.caller, this_thread.spare_pool = self._caller, self._spare_pool
        _helping.call = self
        _running.add(self)
        self.run()
        _running.discard(self)
        _helping.call = None
        self.known.clear()
        before_end()
        self._over = True
        self._callers_bell.put(None)

    def _claim(self) -> bool:
        return self._runner.setdefault(None, token := object()) is token

    def ask(self, function: Callable[[], T]) -> T:
        """On the helper: have the main thread call `function`."""
        reply: Future[T] = Future()
        self._requests.append((function, reply))
        for call in _running.copy():  # the main thread may be in a signal handler's call
            call._callers_bell.put(None)
        try:
            self._sleep(reply, shielded=False)
        finally:
            self._requests.clear()
        return reply.result()

    def _answer(self) -> None:
        try:
            function, reply = self._requests.pop()
        except IndexError:
            return
        try:
            value = function()
        except BaseException as error:
            reply.fail(error)
        else:
            reply.finish(value)

    def attend(self) -> None:
        """On the main thread: wait until the call is over. It may be interrupted anywhere."""
        while not self._over:
            if not self._runner:
                self._find_helper()
            for call in _running.copy():
                if call._requests and not call._interrupted:
                    call._answer()
            try:  # noqa: SIM105
                self._callers_bell.get(timeout=0 if self._over else _SIGNAL_SECONDS)
            except Empty:
                pass

    def _find_helper(self) -> None:
        self._spare_pool = _inside_runtime()
        try:
            _idle.pop().put(self)
        except IndexError:
            try:
                _thread.start_new_thread(_start_helper, (self,))  # Thread.start takes locks
            except RuntimeError:  # as at exit, from Python 3.12 on
                if self._claim():
                    try:
                        self.run()
                    finally:
                        self._over = True

    def stop(self) -> None:
        """On the main thread: cancel the call and wait for its end, whatever interrupts that."""
        later = None
        while not self._over:
            try:
                self._interrupted = True
                self._bell.put(None)
                self.attend()
            except (RecursionError, MemoryError):  # these would come again
                raise
            except BaseException as error:
                later = error
        self._values.clear()
        self._errors.clear()
        if later is not None:
            raise later

    def result(self) -> T:
        if self._errors:
            release_frames(self._errors[0])
            raise self._errors.pop()
        return self._values.pop()


class _Helping(threading.local):
    call: BlockingCall[Any] | None = None


_helping = _Helping()
_process = object()
_running: set[BlockingCall[Any]] = set()
_idle: list[SimpleQueue[BlockingCall[Any]]] = []


def _inside_runtime() -> bool:
    """Whether a signal handler has interrupted async code of ours that may hold a pool's lock."""
    frame = sys._getframe().f_back
    while frame is not None and frame.f_globals.get("__name__") not in _LOCKING_MODULES:
        frame = frame.f_back
    return frame is not None


def _start_helper(call: BlockingCall[Any]) -> None:
    inbox: SimpleQueue[BlockingCall[Any]] = SimpleQueue()
    inbox.put(call)
    try:
        library_thread(partial(_help, inbox), "tensors-helper").start()
    except RuntimeError:
        _help(inbox)


def _help(inbox: SimpleQueue[BlockingCall[Any]]) -> None:
    """A call that comes just as this ends is handed to another helper, by `attend`."""
    with suppress(Empty):
        while True:
            inbox.get(timeout=_IDLE_SECONDS).run_for_main(partial(_idle.append, inbox))
    with suppress(ValueError):
        _idle.remove(inbox)


def block_on(
    function: Callable[[*Ts], Coroutine[Any, Any, T]], *args: *Ts, brief: bool = False
) -> T:
    """The result of an async function that waits only through `current_scheduler()`.

    Whatever a signal handler raises cancels it, and is raised here once it has ended. Only a
    `brief` one, which waits for no loop, may be called on a loop of the pool.
    """
    if shutdown.threads_stopped:
        raise RuntimeError(
            "Python is shutting down and has stopped the threads that this call needs; make the "
            "call earlier, or from an atexit handler"
        )
    check_threads_are_real()
    if this_thread.library and not brief and asyncio._get_running_loop() is not None:
        raise RuntimeError("a blocking call would stall the pool's own loop; await it instead")
    call = BlockingCall(partial(function, *args))
    if threading.get_ident() != threading.main_thread().ident:
        call.run()
        return call.result()
    try:
        try:
            call.attend()
        finally:
            if not call._over:
                call.stop()
    except BaseException:  # a second signal may have come before `stop` began
        call.stop()
        raise
    return call.result()


def on_calling_thread(function: Callable[[*Ts], T], *args: *Ts) -> T:
    """Call the user's code on the thread that called the library, even from a helper."""
    call = _helping.call
    result: T = function(*args) if call is None else call.ask(partial(function, *args))
    return result


def thread_state(getter: Callable[[*Ts], T]) -> Callable[[*Ts], T]:
    """Decorates a function that reads the caller's thread-local state. A helper asks once."""

    @wraps(getter)
    def get(*args: *Ts) -> T:
        if (call := _helping.call) is None:
            return getter(*args)
        if (getter, args) not in call.known:
            call.known[getter, args] = on_calling_thread(getter, *args)
        result: T = call.known[getter, args]
        return result

    return get


def _after_fork() -> None:
    global _process, _running, _idle
    _process = object()  # the parent's readers and writers now belong to another scheduler
    _helping.call = None
    _running, _idle = set(), []


os.register_at_fork(after_in_child=_after_fork)
