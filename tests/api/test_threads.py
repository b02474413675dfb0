"""A blocking reader or writer that several threads share."""

import threading
from concurrent.futures import ThreadPoolExecutor, wait

import numpy as np
import pytest

import asyncio_tensors as at
from asyncio_tensors._api import blocking
from asyncio_tensors._reading.runs import Run

from ..support.arrays import npy


@pytest.mark.parametrize("take", [next, at.sync.Reader.read])
def test_a_thread_that_is_switched_out_in_a_read_keeps_its_tensor(take, monkeypatch):
    item, others = Run.item, []

    def switched_out(run, row):
        if row == 1 and not others:
            others.append(threads.submit(take, reader))
            wait(others, timeout=0.05)  # time for a read that must not happen yet
        return item(run, row)

    monkeypatch.setattr(Run, "item", switched_out)
    with ThreadPoolExecutor(1) as threads, at.sync.open_reader(npy(*np.arange(5))) as reader:
        taken = [take(reader), take(reader), others[0].result(), *reader]
    assert sorted(int(array) for _, array in taken) == [0, 1, 2, 3, 4]


def test_a_write_beside_a_close_is_stored_or_refused(tmp_path, monkeypatch):
    close, closing, go = blocking.BlockingHandle._close, threading.Event(), threading.Event()

    async def held_up(self, error):
        closing.set()
        go.wait()
        await close(self, error)

    monkeypatch.setattr(blocking.BlockingHandle, "_close", held_up)
    with ThreadPoolExecutor(1) as threads, at.sync.open_writer(tmp_path / "a.npy") as writer:
        writer.write(np.zeros(2))
        closed = threads.submit(writer.close)
        closing.wait()
        for _ in range(3):
            writer.write(np.zeros(2))
        go.set()
        closed.result()
        with pytest.raises(ValueError, match="closed"):
            writer.write(np.zeros(2))
    assert len(at.sync.load_dict(tmp_path / "a.npy")) == 4


def test_two_threads_that_close_at_once_end_the_file_once(tmp_path, monkeypatch):
    check, both = at.Writer._check_scheduler, threading.Barrier(2)

    def together(self):
        both.wait()
        check(self)

    path = tmp_path / "a.npz"
    with ThreadPoolExecutor(2) as threads, at.sync.open_writer(path) as writer:
        writer.write(np.arange(3), "a")
        monkeypatch.setattr(at.Writer, "_check_scheduler", together)
        for closed in [threads.submit(writer.close) for _ in range(2)]:
            closed.result()
    with np.load(path) as stored:
        assert stored["a"].tolist() == [0, 1, 2]
