"""Prefetches rows that are not in the page cache. All of this blocks."""

import os
import sys
import threading
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from time import perf_counter

from .._core import SourceChangedError, TensorIOError, yield_gil
from .._runtime import MACHINE, Future, Workers, all_done
from .files import reopen_store
from .table import Column, File, Indices

_ADVICE_BYTES = 128 << 10  # Linux ignores what one call asks for beyond the disk's read-ahead
_PROBES = 4
_SWEEP_THREADS = 4
_SWEEP_RUN_BYTES = 64 << 20
_SWEEP_STEP_BYTES = 8 << 20
_SWEEP_TURNS = 30
_LONGEST_TURN_SECONDS = 1.0


def warm_up_bytes() -> int:
    """How much the page cache holds with ease."""
    return MACHINE.memory // 4


def _disk_reads() -> int:
    if sys.platform != "linux":
        return 0
    import resource

    usage = resource.getrusage(resource.RUSAGE_THREAD)
    return usage.ru_inblock + usage.ru_majflt


class PageCacheProbe:
    """Whether rows have lately come from the disk, rather than from the page cache.

    Announcing cold rows lets the disk work on all of them at once. For warm rows it would take
    longer than copying them.

    Attributes:
        cold: None until a read has shown it.
        seconds: How long the last read took, if it was cold.
    """

    def __init__(self) -> None:
        self.cold: bool | None = None
        self.seconds = 0.0

    @contextmanager
    def watch(self) -> Iterator[bool]:
        """Gives whether to announce the rows that this thread is about to read."""
        before, began = _disk_reads(), perf_counter()
        yield self.cold is not False
        self.cold = _disk_reads() > before
        self.seconds = perf_counter() - began if self.cold else 0


def announce(fd: int, spans: Iterable[tuple[int, int]]) -> None:
    """Have the disk begin on each offset and length."""
    if sys.platform == "linux":
        for offset, nbytes in spans:
            for at in range(offset, offset + nbytes, _ADVICE_BYTES):
                length = min(_ADVICE_BYTES, offset + nbytes - at)
                os.posix_fadvise(fd, at, length, os.POSIX_FADV_WILLNEED)
            yield_gil()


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
    with closing(reopen_store(file)) as store, open(os.devnull, "wb", buffering=0) as nowhere:
        fd = store.file.fileno()
        os.posix_fadvise(fd, 0, 0, os.POSIX_FADV_SEQUENTIAL)
        for at in range(start, stop, _SWEEP_STEP_BYTES):
            if over.is_set():
                return
            os.sendfile(nowhere.fileno(), fd, at, min(_SWEEP_STEP_BYTES, stop - at))


def _on_disk(columns: Sequence[Column], rows: Indices) -> bool:
    """Whether reading the first byte of these rows takes the disk."""
    before = _disk_reads()
    for column in columns:
        for row in rows.tolist():
            [each] = column.cut(row, row + 1).segments
            if each.file.local and not each.coded:
                with suppress(SourceChangedError), closing(reopen_store(each.file)) as store:
                    os.pread(store.file.fileno(), 1, each.offset + each.first * each.stride)
    return _disk_reads() > before


class Sweep:
    """Reads an epoch's files front to back, if they are cold and fit the page cache with ease.

    A shuffled epoch needs every byte, and a disk gives them many times faster in order. Rows that
    are read before the sweep comes to them leave small pages, which break up its reads and slow
    every later copy, so the epoch's own reads wait for it.
    """

    def __init__(self, columns: Sequence[Column], threads: Workers) -> None:
        self._columns = columns if sys.platform == "linux" else []
        self._threads = threads
        self._lock = threading.RLock()
        self._probed = False
        self._over = threading.Event()
        self.jobs: list[Future[None]] = []

    def start(self) -> None:
        """Begin reading. Only the first call does anything."""
        with self._lock:
            columns, self._columns = self._columns, []
        if not columns or self._over.is_set():
            return
        runs = deque(_runs(columns))
        if runs and sum(stop - start for _, start, stop in runs) <= warm_up_bytes():
            self.jobs = [self._threads.submit(self._read, runs) for _ in range(_SWEEP_THREADS)]
            all_done(self.jobs).on_done(self.stop)

    def wait_before(self, rows: Indices, seconds: float) -> bool:
        """Before reading `rows`, leave the disk to the sweep. True if it ended meanwhile.

        The first call starts it if these rows are cold, and gives it a whole turn. The others
        wait for many times the `seconds` that the last read took.
        """
        with self._lock:
            first, self._probed = not self._probed, True
            if first and _on_disk(self._columns[:_PROBES], rows[:_PROBES]):
                self.start()
                return self._wait(_LONGEST_TURN_SECONDS)
        return self._wait(min(_SWEEP_TURNS * seconds, _LONGEST_TURN_SECONDS))

    def _wait(self, seconds: float) -> bool:
        return bool(self.jobs) and not self._over.is_set() and self._over.wait(seconds)

    def _read(self, runs: deque[tuple[File, int, int]]) -> None:
        # Whatever is wrong with a file is reported by the read that needs its rows.
        with suppress(IndexError, OSError, TensorIOError):
            while not self._over.is_set():
                _cache(*runs.popleft(), self._over)
                yield_gil()

    def stop(self) -> None:
        """This does not block. The `jobs` end soon after."""
        self._over.set()
