"""The lanes and ports, driven by moves whose reads are held, counted or failed."""

import ctypes
import errno
import gc
import os
import random
import signal
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from queue import SimpleQueue

import numpy as np
import pytest

from asyncio_tensors._native import Lanes, Port
from asyncio_tensors._native.moves import Extent, MoveJob, Pieces

from ..support.children import run_child
from ..support.system import replaced

MIB = 1 << 20
PATIENCE = 60
FIRST_FD = 1 << 20  # from here on, descriptors are only names for `pretending`
A, B, C = range(FIRST_FD, FIRST_FD + 3)
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="needs /proc and affinities")


def move(fd, nbytes=64 * MIB, width=1, *, into=None, offset=0):
    """By default it takes several steps, each of one read."""
    pieces = Pieces()
    target = np.empty(nbytes, "u1") if into is None else into
    pieces.add(Extent(fd, offset, nbytes), memoryview(target))
    return MoveJob(pieces, width)


@contextmanager
def pretending(on_read):
    """Reads touch nothing. Each calls `on_read(fd)` on its lane, which may give an errno."""

    def preadv(real, fd, parts, count, offset):
        if fd < FIRST_FD:
            return real(fd, parts, count, offset)
        code = on_read(fd)
        return -code if code else sum((ctypes.c_size_t * (2 * count)).from_address(parts)[1::2])

    with replaced("preadv", preadv):
        yield


class Gate:
    """Holds each read until the test lets it go."""

    def __init__(self):
        self._arrivals = SimpleQueue()

    def __call__(self, fd):
        self._arrivals.put((fd, release := threading.Event()))
        assert release.wait(PATIENCE)

    def next(self, fd):
        """Wait for a read, which must be of `fd`, and give the function that lets it go."""
        found, release = self._arrivals.get(timeout=PATIENCE)
        assert found == fd
        return release.set


class Desk:
    """Lanes, and a port at which each job comes back as itself."""

    def __init__(self, limit, cpus=()):
        self.lanes, self.port = Lanes(limit, cpus), Port()

    def submit(self, job):
        self.lanes.submit(job, self.port, lambda: job)
        return job

    def take(self):
        return [callback() for callback in self.port.take()]

    def wait(self, count=1):
        complete = []
        while len(complete) < count:
            self.port.wait()
            complete += self.take()
        return complete


def test_jobs_take_turns_and_a_short_one_overtakes():
    desk, order, submitted = Desk(1), [], threading.Event()

    def on_read(fd):
        assert submitted.wait(PATIENCE)
        order.append(fd)

    with pretending(on_read):
        jobs = [desk.submit(job) for job in (move(A), move(B), move(C, 8))]
        submitted.set()
        assert desk.wait(3)[0] is jobs[2]
    assert order[:7] == [A, B, C, A, B, A, B]
    assert [job.error for job in jobs] == [0, 0, 0]


def test_a_wide_job_gives_up_a_lane_to_a_later_one():
    desk = Desk(2)
    with pretending(gate := Gate()):
        wide = desk.submit(move(A, width=2))
        first, second = gate.next(A), gate.next(A)
        short = desk.submit(move(B, 8))
        first()
        gate.next(B)()
        third = gate.next(A)
        assert desk.wait() == [short]
        wide.cancel()
        second()
        third()
        assert desk.wait() == [wide]


@pytest.mark.parametrize(("limit", "width"), [(1, 4), (3, 4), (4, 1), (4, 3)])
def test_as_many_lanes_work_as_the_limit_and_the_width_allow(limit, width):
    desk, most = Desk(limit), min(limit, width)
    changed, inside, counts = threading.Condition(), set(), []

    def on_read(fd):
        with changed:
            inside.add(threading.get_ident())
            counts.append(len(inside))
            changed.notify_all()
            assert changed.wait_for(lambda: most in counts, PATIENCE)
            changed.wait(0.002)  # leave room for one too many
            inside.remove(threading.get_ident())

    with pretending(on_read):
        desk.submit(move(A, width=width))
        desk.wait()
    assert max(counts) == most


def test_a_blocked_job_holds_up_no_other():
    desk = Desk(2)
    with pretending(gate := Gate()):
        blocked = desk.submit(move(A, 8))
        release = gate.next(A)
        for _ in range(50):  # the other lane is asleep, or about to be
            other = desk.submit(move(B, 8))
            gate.next(B)()
            assert desk.wait() == [other]
        release()
        assert desk.wait() == [blocked]


def test_a_cancel_at_any_step_lets_no_other_begin():
    desk, reads, target = Desk(2), [], np.empty(64 * MIB, "u1")
    with pretending(reads.append):
        move(A, into=target).run()
    assert len(reads) > 4
    for last in range(len(reads)):
        with pretending(gate := Gate()):
            job = desk.submit(move(A, into=target))
            for _ in range(last):
                gate.next(A)()
            release = gate.next(A)
            job.cancel()
            release()
            assert desk.wait() == [job]  # a further read would wait at the gate, and fail
        assert job.error == errno.ECANCELED


@pytest.mark.parametrize("queued", [False, True])
def test_a_job_that_is_cancelled_before_its_turn_reads_nothing(queued):
    desk, job = Desk(1), move(B)
    with pretending(gate := Gate()):
        ahead = desk.submit(move(A, 8))
        release = gate.next(A)
        if not queued:
            job.cancel()
        desk.submit(job)
        if queued:
            job.cancel()
        release()
    assert set(desk.wait(2)) == {ahead, job}
    assert (ahead.error, job.error) == (0, errno.ECANCELED)


def test_a_cancelled_job_is_complete_only_when_its_last_lane_has_left():
    desk = Desk(2)
    with pretending(gate := Gate()):
        job = desk.submit(move(A, width=2))
        first, second = gate.next(A), gate.next(A)
        job.cancel()
        first()
        later = desk.submit(move(B, 8))  # it can run only on the lane that has left
        gate.next(B)()
        assert desk.wait() == [later]
        second()
        assert desk.wait() == [job]


def test_an_error_ends_its_own_job_and_outlasts_a_cancel():
    desk, reads = Desk(2), []

    def on_read(fd):
        reads.append(fd)
        return errno.EIO if fd == A and reads.count(A) == 2 else 0

    with pretending(on_read):
        bad, good = desk.submit(move(A)), desk.submit(move(B))
        desk.wait(2)
    bad.cancel()
    assert (bad.error, good.error, reads.count(A)) == (errno.EIO, 0, 2)


def test_each_job_of_many_submitters_comes_back_once_to_its_own_port(tmp_path):
    data = np.random.default_rng(0).integers(1, 256, 4 * MIB, "u1")
    data.tofile(tmp_path / "data")
    lanes = Lanes(3)

    def submitter(seed):
        rng, port = random.Random(seed), Port()
        for _ in range(12):
            jobs, back = [], []
            for number in range(rng.randint(1, 8)):
                nbytes = 3 * MIB if rng.random() < 0.1 else rng.randint(1, 5000)
                offset, target = rng.randrange(MIB), np.zeros(nbytes, "u1")
                job = move(file.fileno(), nbytes, 3, into=target, offset=offset)
                lanes.submit(job, port, lambda number=number: number)
                jobs.append((job, target, data[offset : offset + nbytes]))
            (cancelled := rng.choice(jobs)[0]).cancel()
            while len(back) < len(jobs):
                port.wait()
                back += [callback() for callback in port.take()]
            assert sorted(back) == list(range(len(jobs)))
            for job, target, expected in jobs:
                assert job is cancelled or not job.error
                assert job.error or np.array_equal(target, expected)

    with open(tmp_path / "data", "rb") as file, ThreadPoolExecutor(6) as threads:
        list(threads.map(submitter, range(6)))


def test_a_job_in_flight_keeps_its_memory_and_lanes_until_it_is_taken():
    lanes, port, target = Lanes(1), Port(), np.empty(8, "u1")
    watched = weakref.ref(lanes), weakref.ref(target)
    with pretending(gate := Gate()):
        lanes.submit(move(A, 8, into=target), port, int)
        release = gate.next(A)
        del lanes, target
        gc.collect()
        assert all(each() is not None for each in watched)
        release()
        port.wait()
    assert list(port.take()) == [int]
    assert all(each() is None for each in watched)


def test_closing_waits_for_every_job_and_a_later_one_still_runs():
    desk = Desk(1)
    with pretending(gate := Gate()), ThreadPoolExecutor(1) as thread:
        jobs = [desk.submit(move(A, 8)), desk.submit(move(B, 8))]
        closing = thread.submit(lambda: (desk.lanes.close(), desk.take())[1])
        gate.next(A)()
        gate.next(B)()
        assert closing.result() == jobs
        later = desk.submit(move(C, 8))
        gate.next(C)()
        assert desk.wait() == [later]
    desk.lanes.close()


def on_a_lane(function, cpus=()):
    desk, results = Desk(1, cpus), []
    with pretending(lambda fd: results.append(function())):
        desk.submit(move(A, 8))
        desk.wait()
    return results[0]


def test_a_lane_takes_its_own_faults_and_no_other_signal():
    def blocked():
        return signal.pthread_sigmask(signal.SIG_BLOCK, [])

    before, on_lane = blocked(), on_a_lane(blocked)
    assert on_lane >= {signal.SIGINT, signal.SIGTERM, signal.SIGALRM, signal.SIGCHLD}
    assert not on_lane & {signal.SIGBUS, signal.SIGSEGV}
    assert blocked() == before


@on_linux
def test_lanes_keep_to_their_cpus():
    allowed = os.sched_getaffinity(0)
    assert on_a_lane(lambda: os.sched_getaffinity(0), [max(allowed)]) == {max(allowed)}
    assert on_a_lane(lambda: os.sched_getaffinity(0)) == os.sched_getaffinity(0) == allowed


CHILD = """
import errno, signal, time
from asyncio_tensors._native import Lanes, Port
from asyncio_tensors._native.moves import Extent, MoveJob, Pieces

noise = os.open("/dev/urandom", os.O_RDONLY)

def start(lanes, repeats, kind=np.ndarray):
    "A job that has begun. With 20,000 repeats, it takes minutes."
    target, pieces, port = np.zeros(8 << 20, "u1").view(kind), Pieces(), Port()
    view = memoryview(target)
    for _ in range(repeats):
        pieces.add(Extent(noise, 0, target.nbytes), view)
    lanes.submit(job := MoveJob(pieces), port, int)
    while not any(view[:16]):
        time.sleep(0.001)
    return job, port

def finish(job, port):
    port.wait()
    assert list(port.take()) == [int]
    return job.error
"""


def test_exit_neither_waits_for_a_job_nor_frees_its_memory():
    code = """
class Loud(np.ndarray):
    def __del__(self, write=os.write):
        write(1, b"freed")

start(Lanes(2), 20_000, Loud)
"""
    assert run_child(CHILD + code) == ""


def test_a_forked_child_leaves_its_parents_jobs_alone_and_runs_its_own():
    code = """
lanes = Lanes(2)
job, port = start(lanes, 20_000)
for _ in range(3):
    if not (pid := os.fork()):
        job.cancel()
        assert not job.error
        del job, port, lanes
        sys.exit(finish(*start(Lanes(2), 1)))
    assert os.waitpid(pid, 0)[1] == 0
assert not job.error and not list(port.take())
job.cancel()
print(finish(job, port) == errno.ECANCELED)
"""
    assert run_child(CHILD + code) == "True"


def test_a_signal_waits_for_the_thread_that_wants_it(monkeypatch):
    """A lane that had it unblocked would take it, and end the process."""
    monkeypatch.setenv("OPENBLAS_NUM_THREADS", "1")  # so would one of NumPy's threads
    code = """
job, port = start(Lanes(1), 20_000)
signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
os.kill(os.getpid(), signal.SIGTERM)
print(signal.sigwait([signal.SIGTERM]) == signal.SIGTERM)
"""
    assert run_child(CHILD + code) == "True"


@on_linux
@pytest.mark.parametrize("how", ["lanes.close()", "del lanes, job"])
def test_no_thread_is_left_once_lanes_are_closed_or_dropped(how):
    code = f"""
def count():
    found = 0
    for task in os.listdir("/proc/self/task"):
        try:
            with open(f"/proc/self/task/{{task}}/comm") as file:
                found += file.read() == "tensors-lane\\n"
        except OSError:
            pass
    return found

lanes = Lanes(4)
print(count())
job, port = start(lanes, 1)
finish(job, port)
print(count())
{how}
deadline = time.monotonic() + 20  # before an idle lane would end by itself
while count() and time.monotonic() < deadline:
    time.sleep(0.001)
print(count())
"""
    assert run_child(CHILD + code).split() == ["0", "1", "0"]
