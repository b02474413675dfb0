"""A blocking reader that several threads share."""

from concurrent.futures import ThreadPoolExecutor, wait

import numpy as np
import pytest

import asyncio_tensors as at
from asyncio_tensors._files.runs import Run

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
