import threading
from functools import partial

import pytest

import asyncio_tensors as at
from asyncio_tensors._api.operation import Operation
from asyncio_tensors._runtime import Future
from asyncio_tensors.testing import FaultyStream

from ..support.arrays import noise, npy, safetensors
from ..support.peers import cancel_when, on_host_and_device, open_under, read_all

pytestmark = pytest.mark.anyio

ARRAYS = {"small": noise(10), "large": noise(5 << 20)}
TOTAL = sum(array.nbytes for array in ARRAYS.values())


@pytest.fixture
def calls(tmp_path, pool):
    """Each call, with the payload that it moves and the total that it can know."""
    for name, array in ARRAYS.items():
        (tmp_path / name).write_bytes(npy(array))
    (path := tmp_path / "all").write_bytes(safetensors(ARRAYS))

    async def read(**options):
        async with at.open_reader(path, **options) as reader:
            await read_all(reader)

    async def write(**options):
        specs = [at.TensorSpec(name, "u1", array.shape) for name, array in ARRAYS.items()]
        async with at.open_writer(path, specs=specs, **options) as writer:
            for array in ARRAYS.values():
                await writer.write(array)

    yield {
        "small file": (partial(at.load, tmp_path / "small"), 10, 10),
        "load": (partial(at.load, path, "large"), 5 << 20, 5 << 20),
        "load_dict": (partial(at.load_dict, path, device="cpu:0"), TOTAL, TOTAL),
        "stream": (partial(at.load_dict, FaultyStream(npy(*ARRAYS.values()))), TOTAL, None),
        "load_many": (partial(at.load_many, [tmp_path / name for name in ARRAYS]), TOTAL, None),
        "save": (partial(at.save, path, ARRAYS), TOTAL, TOTAL),
        "reader": (read, TOTAL, TOTAL),
        "writer": (write, TOTAL, TOTAL),
    }
    assert not open_under(tmp_path)


every_call = pytest.mark.parametrize(
    "name", ["small file", "load", "load_dict", "stream", "load_many", "save", "reader", "writer"]
)


@every_call
async def test_progress_rises_to_the_payload_on_the_callers_thread(name, calls, pool):
    call, payload, total = calls[name]
    reports = []
    await call(pool=pool, progress=lambda *report: reports.append((*report, threading.get_ident())))
    done, totals, threads = zip(*reports, strict=True)
    assert list(done) == sorted(done)
    assert (done[-1], totals[-1]) == (payload, total)
    assert set(threads) == {threading.get_ident()}


@every_call
async def test_a_callbacks_error_stops_the_call_cleanly(name, calls, pool, tmp_path):
    inode = (tmp_path / "all").stat().st_ino
    with pytest.raises(ZeroDivisionError):
        await calls[name][0](pool=pool, progress=lambda *_: 1 / 0)
    assert (tmp_path / "all").stat().st_ino == inode


@on_host_and_device
async def test_progress_is_reported_while_the_source_stalls(device, pool):
    reports = []
    feed = FaultyStream(npy(noise(12 << 20)), stall_at=9 << 20)
    load = partial(at.load, feed, device=device, pool=pool, progress=lambda *r: reports.append(r))
    await cancel_when(lambda: reports and reports[-1][0] >= 8 << 20, load)
    assert {total for _, total in reports} == {12 << 20}


async def test_a_call_returns_if_its_work_ends_while_its_callback_waits_too(pool):
    def flush(*_):
        work.finish("written")
        operation.wakeup.arm()  # as a blocking flush does, before the work's end has fired it

    work, operation = Future(), Operation("written", pool, None, flush)
    operation.meter.done = 1
    assert await operation.wait(work) == "written"


async def test_true_draws_a_bar_on_stderr(calls, capsys):
    pytest.importorskip("tqdm")
    await calls["load_dict"][0](progress=True)
    captured = capsys.readouterr()
    assert "100%" in captured.err
    assert not captured.out
