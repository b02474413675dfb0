"""Plain reads of rows from local files. All of this blocks."""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack

from ..._runtime.pacing import Pacer
from .cold import announce
from .files import check_unchanged, reopen_store
from .picks import Pick
from .table import File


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
