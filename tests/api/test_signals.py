"""A signal handler runs at each line of a blocking call in turn, and raises or calls us again."""

import asyncio
import itertools
import signal
import sys
import threading
from contextlib import contextmanager
from functools import partial
from traceback import walk_stack

import numpy as np
import pytest

import asyncio_tensors as at
from asyncio_tensors import ingest

from ..support.arrays import assert_same, noise, npy
from ..support.peers import open_under

A = noise(300_000)


@contextmanager
def handler_at(number, handler):
    """Gives a list, which is not empty if the library ran that many lines on this thread."""
    lines, fired = itertools.count(), []

    def trace(frame, event, _):
        ours = frame.f_globals.get("__name__", "").startswith("asyncio_tensors")
        if not ours or any(each.f_code.co_name == "__del__" for each, _ in walk_stack(frame)):
            return None  # Python swallows whatever a finalizer raises
        if event in ("call", "line") and next(lines) == number:
            fired.append(frame.f_lineno)
            handler()
        return trace

    outer = sys.gettrace()
    sys.settrace(trace)
    try:
        yield fired
    finally:
        sys.settrace(outer)


def ctrl_c():
    raise KeyboardInterrupt


def interrupted(call, number):
    """Whether Ctrl-C came, and else the result."""
    try:
        with handler_at(number, ctrl_c) as fired:
            # A tracer that raises in an `except` block leaves its error set, but for a generator.
            result = next(call() for _ in range(1))
    except KeyboardInterrupt:
        return True, None
    assert not fired, "Ctrl-C was swallowed"
    return False, result


def at_every_line(call):
    """Yields after each interrupted call, until one is not."""
    for number in itertools.count():
        if not interrupted(call, number)[0]:
            assert number > 2
            return
        yield number


@pytest.mark.parametrize("progress", [None, lambda *_: None])
@pytest.mark.parametrize("device", [None, "cpu:0"])
def test_an_interrupted_load_is_over_when_it_raises(tmp_path, pool, device, progress):
    at.sync.save(path := tmp_path / "a.safetensors", {"a": A})
    out = at.get_device(device).empty(A.shape, A.dtype)
    for _ in at_every_line(partial(at.sync.load, path, out=out, pool=pool, progress=progress)):
        stats = pool.stats()
        assert (stats.in_flight, stats.slots_in_use, open_under(tmp_path)) == (0, 0, [])
    assert_same(out, A)


def test_an_interrupted_save_leaves_one_whole_file(tmp_path, pool):
    np.save(path := tmp_path / "a.npy", A[:5])
    for _ in at_every_line(partial(at.sync.save, path, A, pool=pool)):
        assert (list(tmp_path.iterdir()), open_under(tmp_path)) == ([path], [])
        assert_same(found := np.load(path), A[: len(found)])
    assert_same(np.load(path), A)


@pytest.mark.parametrize("size", [1, 20_000])
@pytest.mark.parametrize(
    ("step", "takes"),
    [
        (lambda reader: [next(reader)[1][0]], 1),
        (lambda reader: [reader.read()[1][0]], 1),
        (lambda reader: reader.read_stack(3)[:, 0].tolist(), 3),
        (lambda reader: reader.skip(), 1),
    ],
    ids=["next", "read", "read_stack", "skip"],
)
@pytest.mark.slow
def test_an_interrupted_read_loses_nothing(tmp_path, pool, size, step, takes):
    (path := tmp_path / "a.npy").write_bytes(npy(*(np.full(size, n, "i4") for n in range(12))))
    for number in itertools.count():
        with at.sync.open_reader(path, pool=pool) as reader:
            before = [reader.read()[1][0] for _ in range(number % 3)]
            hit, got = interrupted(partial(step, reader), number // 3)
            got = step(reader) if hit else got
            taken = list(range(len(before), len(before) + takes)) if got is None else got
            assert [*before, *taken, *(array[0] for _, array in reader)] == list(range(12))
        if not hit and not number % 3:
            break


def test_an_interrupted_epoch_loses_no_batch(tmp_path, pool):
    np.save(path := tmp_path / "a.npy", np.arange(1000))
    data = asyncio.run(at.Dataset.scan(path))
    for number in itertools.count():
        with data.iter_batches(100, pool=pool) as batches:
            hit, first = interrupted(batches.__next__, number)
            rows = [batch["arr_0"] for batch in [*([] if hit else [first]), *batches]]
        assert_same(np.concatenate(rows), np.arange(1000))
        if not hit:
            break


def test_a_recording_that_is_ended_by_ctrl_c_keeps_its_records(tmp_path, pool):
    path = tmp_path / "a.npy"
    for before in 0, 5:
        for number in itertools.count():
            with at.sync.open_writer(path, pool=pool) as writer:
                for value in range(before):
                    writer.write(np.array(value))
                hit, _ = interrupted(partial(writer.write, np.array(before)), number)
            found = (
                [int(a) for a in at.sync.load_dict(path).values()] if path.stat().st_size else []
            )
            assert found in (list(range(before + 1)), hit and list(range(before)))
            if not hit:
                break


def test_an_interrupted_opening_leaves_nothing_open(tmp_path, pool):
    np.save(path := tmp_path / "a.npy", A)
    opened = []
    for _ in at_every_line(
        lambda: opened.append(at.sync.open_archive(path, pool=pool).__enter__())
    ):
        assert not open_under(tmp_path)
    opened.pop().close()


def test_an_interrupted_closing_can_be_repeated(tmp_path, pool):
    np.save(path := tmp_path / "a.npy", np.arange(3))
    for number in itertools.count():
        with at.sync.open_writer(path, pool=pool) as writer:
            for _ in range(3):
                writer.write(A[:9])
            hit, _ = interrupted(writer.close, number)
        assert (list(tmp_path.iterdir()), open_under(tmp_path)) == ([path], [])
        assert len(at.sync.load_dict(path)) in ((1, 3) if hit else (3,))
        if not hit:
            break


@pytest.mark.parametrize(
    "call",
    [
        lambda path: at.sync.load(path),
        lambda path: at.sync.load(path, device="cpu:0", progress=lambda *_: None),
        lambda path: asyncio.run(at.load(path)),
    ],
    ids=["plain", "with progress", "awaited"],
)
@pytest.mark.slow
def test_a_signal_handler_can_save_at_any_line(tmp_path, call):
    np.save(path := tmp_path / "a.npy", A)
    call(path)
    for number in itertools.count():
        save = partial(at.sync.save, tmp_path / "b.npy", np.array(number))
        with handler_at(number, save) as fired:
            result = call(path)
        assert_same(result, A)
        if not fired:
            break
        assert np.load(tmp_path / "b.npy") == number


@pytest.mark.parametrize("progress", [None, lambda *_: None])
@pytest.mark.slow
def test_a_signal_handler_can_flush_the_writer_that_it_interrupts(tmp_path, progress):
    with at.sync.open_writer(tmp_path / "a.npy", progress=progress) as writer:
        for number in itertools.count():
            with handler_at(number, writer.flush) as fired:
                writer.write(np.full(1 + number % 2, number))
            if not fired:
                break
    assert [a[0] for a in at.sync.load_dict(tmp_path / "a.npy").values()] == [*range(number + 1)]


def test_a_real_signal_saves_a_checkpoint_during_a_wait(tmp_path):
    saved = threading.Event()

    class Source:
        size = len(data := npy(A))

        async def read_ranges(self, ranges):
            if not saved.is_set():
                signal.pthread_kill(threading.main_thread().ident, signal.SIGTERM)
                await asyncio.to_thread(saved.wait)
            for offset, view in ranges:
                view[:] = self.data[offset : offset + len(view)]

    old = signal.signal(signal.SIGTERM, lambda *_: at.sync.save(tmp_path / "a", A) or saved.set())
    try:
        assert_same(at.sync.load(Source()), A)
    finally:
        signal.signal(signal.SIGTERM, old)
    assert_same(np.load(tmp_path / "a"), A)


@pytest.mark.parametrize("size", [3, 40 << 20])
def test_a_progress_callback_can_flush_its_writer(tmp_path, size):
    path, array, stored = tmp_path / "a.npy", np.ones(size, "u1"), []

    def flush(*_):
        writer.flush()
        stored.append(path.stat().st_size)

    with at.sync.open_writer(path, atomic=False, progress=flush) as writer:
        writer.write(array)
    assert set(stored) == {path.stat().st_size}
    assert_same(np.load(path), array)


def test_a_progress_callback_cannot_close_its_writer(tmp_path):
    writer = at.sync.open_writer(tmp_path / "a.npy", progress=lambda *_: writer.close())
    with pytest.raises(RuntimeError, match="progress callback"), writer:
        writer.write(A)
    assert not list(tmp_path.iterdir())


def test_a_progress_callback_cannot_read():
    reader = at.sync.open_reader(npy(A), progress=lambda *_: reader.peek())
    with pytest.raises(RuntimeError, match="progress callback"), reader:
        reader.read()


@pytest.mark.parametrize("read", [lambda r: r.read()[1], lambda r: r.read_stack(1)[0]])
def test_a_reader_that_its_progress_callback_closes_ends_the_call_first(tmp_path, read):
    (path := tmp_path / "a.npy").write_bytes(npy(A, A))
    with at.sync.open_reader(path, progress=lambda *_: reader.close()) as reader:
        assert_same(read(reader), A)
        assert not open_under(tmp_path)
        with pytest.raises(ValueError, match="closed"):
            reader.read()


@pytest.mark.anyio
async def test_a_sink_can_close_its_batcher_but_not_submit_to_it():
    async def sink(batch):
        with pytest.raises(RuntimeError, match="the sink cannot"):
            await batcher.submit(batch)
        await batcher.aclose()
        return batch["x"]

    specs = [at.TensorSpec("x", "u1", (2,))]
    async with ingest.Batcher(sink, specs, max_rows=1, max_delay=0) as batcher:
        assert_same(await batcher.submit({"x": A[:2]}), A[:2])
        with pytest.raises(ValueError, match="closed"):
            await batcher.submit({"x": A[:2]})


@pytest.mark.anyio
async def test_a_queued_function_cannot_close_its_pool(pool):
    async with at.get_device("cpu:0").queue(pool=pool) as queue:
        with pytest.raises(RuntimeError, match="its own threads"):
            await queue.call(pool.close)


def test_the_users_iterables_run_on_the_calling_thread(tmp_path):
    threads = set()

    def given(*items):
        threads.add(threading.current_thread())
        yield from items

    with at.sync.open_writer(tmp_path / "a", specs=given(at.TensorSpec("a", "u1", 3))) as writer:
        writer.write(A[:3])
    at.sync.load_many(given(tmp_path / "a"))
    at.sync.load_dict(tmp_path / "a", given("a"))
    assert threads == {threading.current_thread()}
