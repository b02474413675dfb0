"""`BlockingProducer`, against a server on a loop of its own."""

import os
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import anyio.from_thread
import numpy as np
import pytest

import asyncio_tensors as at
from asyncio_tensors import ingest

from .test_producers import rows, storing
from .tools import stored, until


@pytest.fixture
def portal():
    with anyio.from_thread.start_blocking_portal() as portal:
        yield portal


@pytest.fixture
def port(portal, tmp_path):
    with portal.wrap_async_context_manager(storing(tmp_path, "secret")) as port:
        yield port


def test_it_works_between_calls_and_resumes(portal, port, tmp_path, pool):
    with ingest.BlockingProducer(port=port, name="p", token="secret", pool=pool) as producer:
        assert (producer.sequence, producer.acknowledged) == (0, None)
        producer.send(rows(0))
        portal.call(until, lambda: producer.acknowledged == 0)
        producer.send(rows(1), sequence=5)
        producer.flush()
        assert producer.acknowledged == 5
        with pytest.raises(ValueError, match="6 or more"):
            producer.send(rows(9), sequence=5)
        producer.send(rows(2))
    with pytest.raises(ValueError, match="closed"):
        producer.send(rows(9))
    with ingest.BlockingProducer(port=port, name="p", token="secret") as producer:
        assert producer.sequence == 7
    assert stored(tmp_path)["id"].tolist() == [0, 1, 2]


def test_threads_share_one(port, tmp_path):
    with ingest.BlockingProducer(port=port, name="p", token="secret") as producer:
        with ThreadPoolExecutor(4) as threads:
            list(threads.map(producer.send, map(rows, range(100))))
    assert sorted(stored(tmp_path)["id"]) == list(range(100))


def test_refusals_and_misuse_are_raised(port, pool):
    producer = ingest.BlockingProducer(port=port, name="p", pool=pool)
    for use in (producer.flush, lambda: producer.sequence):
        with pytest.raises(RuntimeError, match="enter it with `with`"):
            use()
    with pytest.raises(ingest.RefusedError, match="token"):
        producer.__enter__()
    producer = ingest.BlockingProducer(port=port, name="p", token="secret", pool=pool).__enter__()
    producer.send(rows(0))
    producer.send({"id": np.ones(1)})
    with pytest.raises(ingest.RefusedError, match="batch 1"):
        producer.close()


def test_it_closes_after_its_pool(port):
    with at.ProactorPool() as pool:
        producer = ingest.BlockingProducer(port=port, name="p", token="secret", pool=pool)
        producer.__enter__()
    with pytest.raises(RuntimeError, match="closed"):
        producer.send(rows(0))
    producer.__exit__(KeyError, KeyError(), None)


@pytest.mark.parametrize("greets", [False, True], ids=["entering", "leaving"])
def test_ctrl_c_ends_a_wait_and_the_connection(portal, pool, greets):
    async def silent(reader, writer):
        await reader.receive()
        if greets:
            await writer.send({"__sequence__": np.array(-1)})
            await reader.receive()
            await until(lambda: producer._handle._closed)
        os.kill(os.getpid(), signal.SIGINT)
        try:
            await reader.receive()
        finally:
            ended.set()

    ended = threading.Event()
    with portal.wrap_async_context_manager(ingest.serve(silent)) as server:
        producer = ingest.BlockingProducer(port=server.port, name="p", pool=pool)
        with pytest.raises(KeyboardInterrupt), producer:
            producer.send(rows(0))
        assert ended.wait(30)
