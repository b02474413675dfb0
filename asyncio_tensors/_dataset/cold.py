"""Prefetches files that are not in the page cache. All of this blocks."""

import os
import sys
import threading
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import closing, suppress

from .._core import TensorIOError, yield_gil
from .._runtime import MACHINE, Future, Workers, all_done
from .files import reopen_file
from .table import Column, File

_THREADS = 4
_SWEEP_RUN_BYTES = 64 << 20
_SWEEP_STEP_BYTES = 8 << 20
_SWEEP_TURNS = 30
_LONGEST_TURN_SECONDS = 1.0


def warm_up_bytes() -> int:
    """How much the page cache holds with ease."""
    return MACHINE.memory // 4


def _runs(columns: Sequence[Column]) -> Iterator[tuple[File, int, int]]:
    """The local bytes that hold these columns' plain rows, each once."""
    spans: dict[File, list[tuple[int, int]]] = {}
    for column in columns:
        for each in column.segments:
            if each.file.local and not each.coded:
                start = each.offset + each.first * each.stride
                stop = start + (each.rows - 1) * each.stride + column.width
                spans.setdefault(each.file, []).append((start, stop))
            yield_gil()
    for file, own in spans.items():
        done = 0
        for start, stop in sorted(own):
            for at in range(max(start, done), stop, _SWEEP_RUN_BYTES):
                yield file, at, min(stop, at + _SWEEP_RUN_BYTES)
            done = max(done, stop)
        yield_gil()


def _cache(file: File, start: int, stop: int, over: threading.Event) -> None:
    """Bring these bytes into the page cache. Sending them nowhere copies none of them."""
    with closing(reopen_file(file)) as source, open(os.devnull, "wb", buffering=0) as nowhere:
        fd = source.file.fileno()
        os.posix_fadvise(fd, 0, 0, os.POSIX_FADV_SEQUENTIAL)
        for at in range(start, stop, _SWEEP_STEP_BYTES):
            if over.is_set():
                return
            os.sendfile(nowhere.fileno(), fd, at, min(_SWEEP_STEP_BYTES, stop - at))


class Sweep:
    """Reads an epoch's files front to back, if they are cold and fit the page cache with ease.

    A shuffled epoch needs every byte, and a disk gives them many times faster in order. Rows that
    are read before the sweep comes to them leave small pages, which break up its reads and slow
    every later copy, so the epoch's own reads wait for it.
    """

    def __init__(self, columns: Sequence[Column], threads: Workers) -> None:
        self._columns, self._threads = columns, threads
        self._lock = threading.Lock()
        self._over = threading.Event()
        self.jobs: list[Future[None]] = []
        if not columns or sys.platform != "linux":
            self.stop()

    @property
    def over(self) -> bool:
        return self._over.is_set()

    def wait(self, seconds: float) -> None:
        """Before reading cold rows, leave the disk to the sweep.

        The first call starts it, and gives it a whole turn. The others wait for many times the
        `seconds` that the last read took.
        """
        with self._lock:
            if not self.jobs and not self.over:
                runs = deque(_runs(self._columns))
                if sum(stop - start for _, start, stop in runs) <= warm_up_bytes():
                    self.jobs = [self._threads.submit(self._read, runs) for _ in range(_THREADS)]
                all_done(self.jobs).on_done(self.stop)
                self._over.wait(_LONGEST_TURN_SECONDS)
                return
        self._over.wait(min(_SWEEP_TURNS * seconds, _LONGEST_TURN_SECONDS))

    def _read(self, runs: deque[tuple[File, int, int]]) -> None:
        # Whatever is wrong with a file is reported by the read that needs its rows.
        with suppress(IndexError, OSError, TensorIOError):
            while not self._over.is_set():
                _cache(*runs.popleft(), self._over)
                yield_gil()

    def stop(self) -> None:
        """This does not block. The `jobs` end soon after."""
        self._over.set()
