"""Plain reads of rows from local files. All of this blocks."""

import os
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager

from ..._runtime.pacing import Pacer
from .files import check_unchanged, reopen_store
from .picks import Pick
from .table import File


def _disk_reads() -> int:
    if sys.platform != "linux":
        return 0
    import resource

    usage = resource.getrusage(resource.RUSAGE_THREAD)
    return usage.ru_inblock + usage.ru_majflt


class Weather:
    """Whether rows have lately come from the disk, rather than from the page cache.

    Announcing cold rows lets the disk work on all of them at once. For warm rows it would take
    longer than copying them.
    """

    def __init__(self) -> None:
        self.cold = sys.platform == "linux"

    @contextmanager
    def watch(self) -> Iterator[bool]:
        before = _disk_reads()
        yield self.cold
        self.cold = _disk_reads() > before


def announce(fd: int, spans: Iterable[tuple[int, int]]) -> None:
    """Have the disk begin on each offset and length."""
    if sys.platform == "linux":
        for offset, nbytes in spans:
            os.posix_fadvise(fd, offset, nbytes, os.POSIX_FADV_WILLNEED)


def read_local(wanted: Mapping[File, Sequence[Pick]], at_once: int, *, cold: bool) -> None:
    """No more than `at_once` files are open at a time, and none afterwards."""
    files, pacer = list(wanted), Pacer()
    step = at_once if cold else 1
    for start in range(0, len(files), step):
        with ExitStack() as cleanup:
            reads = []
            for file in files[start : start + step]:
                store = reopen_store(file)
                cleanup.callback(store.close)
                ranges = [each for pick in wanted[file] for each in pick.ranges()]
                if cold:
                    announce(store.file.fileno(), ((at, len(view)) for at, view in ranges))
                reads.append((file, store, ranges))
                pacer.breathe()
            for file, store, ranges in reads:
                store.read(ranges)
                check_unchanged(file, store)
                for pick in wanted[file]:
                    pick.finish()
