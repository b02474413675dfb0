import inspect
import os
import signal
import socket
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from operator import attrgetter

import numpy as np
import pytest

import asyncio_tensors as at

from ..support.arrays import assert_all_same, assert_same, noise, npy
from ..support.endpoints import cut, iterate
from ..support.peers import PATIENCE, on_host_and_device, open_under

A = noise(300_000)


@pytest.mark.parametrize(
    "name",
    [
        *["load", "load_dict", "load_many", "load_model", "save", "open_reader", "open_writer"],
        *["Archive.read", "Reader.peek", "Checkpoints", "Checkpoints.save", "Checkpoints.load"],
    ],
)
def test_the_blocking_calls_take_the_same_arguments(name):
    blocking, awaited = (inspect.signature(attrgetter(name)(each)) for each in (at.sync, at))
    assert blocking.parameters == awaited.parameters


@on_host_and_device
def test_every_call_works_with_no_loop(device, tmp_path, pool):
    path, options = tmp_path / "a", {"device": device, "pool": pool}
    at.sync.save(path, A, pool=pool)
    assert_all_same(at.sync.load_many([path, npy(A[:3])], **options), [A, A[:3]])
    assert_same(array := at.sync.load(iterate(cut(npy(A), 9999)), **options), A)
    with at.sync.open_writer(path, pool=pool) as writer:
        for each in array, array[:5], *[array] * 4:
            writer.write(each)
        writer.flush()
    assert len(at.sync.load_dict(path, **options)) == 6
    with at.sync.open_reader(path, **options) as reader:
        assert reader.peek() == at.TensorSpec("arr_0", "u1", A.shape)
        assert_same(reader.read(np.zeros_like(A))[1], A)
        reader.skip()
        assert_same(reader.read_stack(2), np.stack([A, A]))
        assert_all_same(dict(reader), {"arr_4": A, "arr_5": A})
        with pytest.raises(at.EndOfTensors):
            reader.read()


@pytest.mark.anyio
async def test_it_works_on_a_thread_that_runs_a_loop():
    assert_same(at.sync.load(npy(A), device="cpu:0"), A)
    assert_same(await at.load(npy(A)), A)


def test_progress_runs_on_the_calling_thread():
    threads = set()
    at.sync.load(npy(A), progress=lambda *_: threads.add(threading.current_thread()))
    assert threads == {threading.current_thread()}


def test_threads_that_share_a_reader_get_each_record_once():
    data = npy(*map(np.array, range(3000)))
    with at.sync.open_reader(data) as reader, ThreadPoolExecutor(4) as threads:
        shares = list(threads.map(lambda _: [array.item() for _, array in reader], range(4)))
    assert sorted(value for share in shares for value in share) == list(range(3000))


def when(condition, action):
    def watch():
        deadline = time.monotonic() + PATIENCE
        while not condition() and time.monotonic() < deadline:
            time.sleep(0.001)
        action()

    threading.Thread(target=watch, daemon=True).start()


def press_ctrl_c_once_waiting(condition=lambda: True):
    """Interrupt the main thread when it is parked in a wait of the blocking API."""
    main = threading.main_thread().ident

    def parked():
        frame = sys._current_frames()[main]
        if not condition() or frame.f_code.co_qualname != "BlockingCall.attend":
            return False
        time.sleep(0.05)  # CPython sleeps through a signal that comes just as a lock's wait begins
        return sys._current_frames()[main] is frame

    when(parked, lambda: signal.pthread_kill(main, signal.SIGINT))


@pytest.fixture
def sockets():
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell may ignore it
    ours, theirs = socket.socketpair()
    with ours, theirs:
        yield ours, theirs
    signal.signal(signal.SIGINT, handler)


def test_another_thread_can_close_a_reader_that_waits(sockets, pool):
    with at.sync.open_reader(sockets[0], pool=pool) as reader:
        when(lambda: pool.stats().in_flight, reader.close)
        with pytest.raises(ValueError, match="closed"):
            reader.read()


def test_ctrl_c_stops_a_load_before_it_returns(sockets, pool):
    ours, theirs = sockets
    theirs.sendall(npy(A)[:1000])
    out = np.zeros_like(A)
    press_ctrl_c_once_waiting(out.any)
    with pytest.raises(KeyboardInterrupt):
        at.sync.load(ours, out=out, pool=pool)
    theirs.sendall(b"still here")
    pool.close()
    assert ours.recv(100) == b"still here"


def test_ctrl_c_in_a_read_loses_nothing(sockets, pool):
    ours, theirs = sockets
    data = npy(A[:1000])
    theirs.sendall(data[:500])
    with at.sync.open_reader(ours, pool=pool) as reader:
        press_ctrl_c_once_waiting()
        with pytest.raises(KeyboardInterrupt):
            reader.read()
        theirs.sendall(data[500:])
        assert_same(reader.read()[1], A[:1000])


@pytest.mark.usefixtures("sockets")
def test_ctrl_c_in_a_save_leaves_the_old_file(tmp_path, pool, monkeypatch):
    writing, pressed = threading.Event(), threading.Event()

    def interrupt(*_):
        pressed.set()
        raise KeyboardInterrupt

    signal.signal(signal.SIGINT, interrupt)
    monkeypatch.setattr(os, "fsync", lambda _: writing.set() or pressed.wait(PATIENCE))
    (tmp_path / "a").write_bytes(b"old")
    press_ctrl_c_once_waiting(writing.is_set)
    with pytest.raises(KeyboardInterrupt):
        at.sync.save(tmp_path / "a", A, durable=True, pool=pool)
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [b"old"]
    assert not open_under(tmp_path)
