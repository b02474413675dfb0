"""Input past each limit is refused within a second, under a memory cap of 1 GiB."""

import gc
import math
import multiprocessing
import re
import resource
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from asyncio_tensors._runtime.free_threading import FREE_THREADED

from . import memory
from .hostile import CASES

CAP_BYTES = 1 << 30


def add_options(options):
    options.add_argument("words", nargs="*", help="only the cases whose names have one of these")
    options.add_argument("--untimed", action="store_true", help="check only errors and memory")
    options.add_argument("--quick", action="store_true", help="leave out what takes seconds")


def attempt(case, *, timed):
    """Run one case, print how it went, and say what was wrong, if anything."""
    with tempfile.TemporaryDirectory() as folder:
        work = case.prepare(Path(folder, "input"))
        gc.collect()
        memory.reset_peak()
        began, outcome = time.perf_counter(), "no error"
        try:
            work()
        except Exception as error:
            outcome = f"{type(error).__name__}: {error}"
        seconds = time.perf_counter() - began
    allowed = case.seconds if timed else math.inf
    megabytes = memory.peak() // memory.MIB
    print(f"{case.name:<46}{seconds:7.3f} s of {case.seconds:<3}{megabytes:5} MiB", flush=True)
    if not re.match(case.outcome, outcome, re.DOTALL):
        return f"{case.name}: expected {case.outcome}, found {outcome[:300]}"
    return f"{case.name}: took {seconds:.1f} s" if seconds > allowed else None


def _attempt_apart(number, timed):
    return attempt(CASES[number], timed=timed)


def _isolated(case, timed):
    """A slow case leaves a large heap of small pieces, which would count against the next."""
    if case.seconds == 1:
        return attempt(case, timed=timed)
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(_attempt_apart, CASES.index(case), timed).result()


def run(words=(), untimed=False, quick=False):
    # Unlike RLIMIT_AS, this leaves out address space that is only reserved, as malloc's arenas are.
    # It does count the 1 GiB that a free-threaded Python's allocator maps as it starts.
    cap = CAP_BYTES + (1 << 30 if FREE_THREADED else 0)
    resource.setrlimit(resource.RLIMIT_DATA, (cap, cap))
    cases = [case for case in CASES if not words or any(word in case.name for word in words)]
    cases = [case for case in cases if case.seconds == 1 or not quick]
    if not cases:
        return ["there is no such case"]
    return [miss for case in cases if (miss := _isolated(case, not untimed))]
