"""Work that Python's exit waits for, and whose failure, if nobody collects it, fails the process.

An exit handler cannot set the status, short of `os._exit`, which would skip the other handlers and
lose buffered output. But Python exits with 120 if its last flush of `sys.stderr` raises, and a
child of `multiprocessing` with 1. So, once everything else has run, that flush is made to raise.
"""

import atexit
import logging
import os
import sys
import threading
import weakref
from contextlib import suppress
from typing import Any

from .._runtime import Future, all_done, block, python_is_exiting

_POLL_SECONDS = 0.1

_log = logging.getLogger("asyncio_tensors.checkpoints")


class _Failure:
    """It holds only text, since an error's traceback would keep the snapshot alive."""

    def __init__(self) -> None:
        self.process, self.message, self.collected = os.getpid(), "", False
        self.abandoned = False

    def abandon(self) -> None:
        """Nobody is left to collect it, so it is logged, once it has happened."""
        self.abandoned = True
        if self.message and not self.collected and self.process == os.getpid():
            message, self.message = self.message, ""
            _log.error(message)


_failures: list[_Failure] = []


def _uncollected() -> list[_Failure]:
    return [each for each in _failures if not each.collected and each.process == os.getpid()]


class _FailingStderr:
    """Stands in for `sys.stderr` until the main thread next flushes it."""

    closed = False

    def __init__(self) -> None:
        self._stream, sys.stderr = sys.stderr, self

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def flush(self) -> None:
        last = threading.get_ident() == threading.main_thread().ident
        if last:
            sys.stderr = self._stream
        with suppress(AttributeError, ValueError):  # there is none, or it is closed
            self._stream.flush()
        if last and _uncollected():
            raise OSError("a checkpoint was not saved")


class _AfterExitHandlers:
    """`atexit` lets go of its handlers' arguments only after the last handler."""

    def __del__(self) -> None:
        if _uncollected():
            _FailingStderr()


def _watch(failure: _Failure) -> None:
    """Until Python exits, or a later failure's thread takes over."""
    _failures.append(failure)
    while _uncollected() and _failures[-1] is failure:
        if python_is_exiting():
            for each in _uncollected():
                each.abandon()
            children = sys.modules.get("multiprocessing.process")
            if children is not None and children.parent_process() is not None:
                _FailingStderr()  # such a process may run no exit handlers
            else:
                atexit.register(id, _AfterExitHandlers())
            return
        threading.main_thread().join(_POLL_SECONDS)


def _hold(works: list[Future[None]], what: str, failure: _Failure) -> None:
    block(all_done(works))
    if (error := works.pop().error) is not None:
        failure.message = f"{what} failed, and nothing waited for it: {error}"
        del error
        if failure.abandoned:
            failure.abandon()
        _watch(failure)


class Background:
    """`work` that has begun. `what` is for messages. If this is dropped, a failure is logged."""

    def __init__(self, work: Future[None], what: str) -> None:
        self.work, self._what, self._failure = work, what, _Failure()
        weakref.finalize(self, self._failure.abandon).atexit = False

    def hold_exit(self) -> bool:
        """Have Python's exit wait for it. False if it is too late for that."""
        if python_is_exiting():
            return False
        arguments = [self.work], self._what, self._failure
        try:  # the pool's threads are daemons
            threading.Thread(target=_hold, args=arguments, daemon=False).start()
        except RuntimeError:
            return False
        return True

    def collect(self) -> None:
        """Once it is done, raise its failure, which is the caller's from then on."""
        self._failure.collected = True
        if (error := self.work.error) is not None:
            error.add_note(f"while {self._what}")
            raise error
