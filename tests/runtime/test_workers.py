import sys
import threading
import time

import pytest

from asyncio_tensors._runtime import workers as module
from asyncio_tensors._runtime.futures import Cancelled, Future
from asyncio_tensors._runtime.tasks import all_done, block
from asyncio_tensors._runtime.topology import MACHINE
from asyncio_tensors._runtime.workers import SerialExecutor, Workers

from ..support.peers import PATIENCE


@pytest.fixture
def workers():
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)  # so that threads meet in the middle of things
    workers = Workers("test", MACHINE.usable()[0], 3)
    yield workers
    workers.close()
    sys.setswitchinterval(interval)


def test_jobs_run_side_by_side_up_to_the_limit(workers):
    barrier = threading.Barrier(3, timeout=PATIENCE)
    jobs = [workers.submit(lambda: (barrier.wait(), threading.get_ident())) for _ in range(9)]
    assert len({block(job)[1] for job in jobs}) == 3


def test_only_a_job_that_has_not_begun_is_cancelled(workers):
    began, release, ran = threading.Event(), threading.Event(), []
    lane = SerialExecutor(workers)
    first = lane.submit(lambda: began.set() or release.wait(PATIENCE))
    second = lane.submit(ran.append, 1)
    assert began.wait(PATIENCE)
    first.cancel()
    second.cancel()
    assert not first.done
    release.set()
    assert block(first)
    with pytest.raises(Cancelled):
        block(second)
    assert block(lane.submit(len, ran)) == 0


def test_a_lane_keeps_order(workers):
    lane, order = SerialExecutor(workers), []
    block(all_done([lane.submit(order.append, index) for index in range(2000)]))
    assert order == list(range(2000))


def test_no_job_is_lost_to_a_thread_that_is_just_retiring(workers, monkeypatch):
    monkeypatch.setattr(module, "_IDLE_SECONDS", 1e-4)
    for index in range(500):
        assert block(workers.submit(abs, -index)) == index
        time.sleep(index % 10 * 2e-5)


def test_a_callback_is_called_once_whichever_thread_is_first(workers):
    calls = []
    for index in range(1000):
        future = Future()
        job = workers.submit(future.finish, None)
        future.on_done(lambda index=index: calls.append(index))
        block(job)
    assert calls == list(range(1000))
