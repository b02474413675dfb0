import asyncio
import threading

import anyio
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import asyncio_tensors as at
from asyncio_tensors import ingest
from asyncio_tensors._devices import host, known_backend

from ..support.cancelling import every_way
from .tools import until

pytestmark = pytest.mark.anyio
SPECS = [at.TensorSpec("x", "f4", (3,)), at.TensorSpec("id", "i8", ())]
NEVER = 1000.0


def rows(*ids):
    ids = np.array(ids, np.int64)
    return {"x": np.repeat(ids.astype("f4")[:, None], 3, 1), "id": ids}


class Sink:
    def __init__(self, held=False):
        self.batches, self.go = [], anyio.Event()
        if not held:
            self.go.set()

    async def __call__(self, batch):
        self.batches.append(batch)
        await self.go.wait()
        if -1 in batch["id"]:
            raise KeyError("a bad batch")
        return {"twice": 2 * batch["id"]}

    @property
    def ids(self):
        return [batch["id"].tolist() for batch in self.batches]


@pytest.mark.parametrize("device", [None, "pinned", "cpu:0"])
async def test_each_submitter_gets_its_own_rows(device, pool):
    sink, got = Sink(), {}

    async def submit(first):
        ids = range(first, first + 1 + first % 3)
        got[ids] = await batcher.submit(rows(*ids))

    batcher = ingest.Batcher(sink, SPECS, max_rows=8, max_delay=0.002, device=device, pool=pool)
    async with batcher, anyio.create_task_group() as tasks:
        for first in range(0, 1000, 10):
            tasks.start_soon(submit, first)
    assert len(got) == 100
    for ids, result in got.items():
        assert result["twice"].tolist() == [2 * each for each in ids]
    assert sorted(i for ids in sink.ids for i in ids) == sorted(i for ids in got for i in ids)
    assert max(map(len, sink.ids)) <= 8
    assert len(sink.ids) < 100
    for batch in sink.batches:  # the sink has kept them all, and none was written over
        assert_array_equal(batch["x"], rows(*batch["id"])["x"])
    assert batcher.stats() == ingest.Stats(tensors=200, bytes=20 * sum(map(len, got)))


@pytest.mark.parametrize(("max_rows", "max_delay"), [(2, NEVER), (100, 0.01), (100, 0)])
async def test_a_batch_goes_by_size_or_by_delay(max_rows, max_delay):
    async with ingest.Batcher(Sink(), SPECS, max_rows=max_rows, max_delay=max_delay) as batcher:
        assert (await batcher.submit(rows(1, 2)))["twice"].tolist() == [2, 4]
        if max_delay != NEVER:
            one = await batcher.submit({"x": np.ones(3, "f4"), "id": np.int64(4)})
            assert_array_equal(one["twice"], np.array(8), strict=True)


async def test_a_batch_fills_on_while_the_sink_is_busy():
    sink = Sink(held=True)
    async with ingest.Batcher(sink, SPECS, max_rows=10, max_delay=0) as batcher:
        async with anyio.create_task_group() as tasks:
            for each in range(4):
                tasks.start_soon(batcher.submit, rows(each))
                await until(lambda n=each: sink.ids and batcher.stats().queue_depth == n)
            sink.go.set()
    assert sink.ids == [[0], [1, 2, 3]]


async def test_a_slow_sink_bounds_the_batches():
    sink = Sink(held=True)
    async with ingest.Batcher(sink, SPECS, max_rows=2, max_delay=NEVER) as batcher:
        async with anyio.create_task_group() as tasks:
            for each in range(20):
                tasks.start_soon(batcher.submit, rows(each))
            await until(lambda: batcher.stats().queue_depth == 18)
            await anyio.wait_all_tasks_blocked()
            assert (batcher.stats().active, batcher.stats().tensors, len(sink.ids)) == (3, 12, 1)
            sink.go.set()
    assert len(sink.ids) == 10


async def test_the_next_batch_fills_during_an_upload(monkeypatch):
    began, go, copy = threading.Event(), threading.Event(), host.HostStream._copy
    monkeypatch.setattr(known_backend("cpu:0"), "driver", None)
    monkeypatch.setattr(host.HostStream, "_copy", lambda *a: (began.set(), go.wait(30), copy(*a)))
    sink = Sink()
    async with ingest.Batcher(sink, SPECS, max_rows=2, max_delay=NEVER, device="cpu:0") as batcher:
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(batcher.submit, rows(0, 1))
            await until(began.is_set)
            tasks.start_soon(batcher.submit, rows(2, 3))
            await until(lambda: batcher.stats().tensors == 4)
            assert not sink.batches
            go.set()
    assert sink.ids == [[0, 1], [2, 3]]
    assert host.backend_of(sink.batches[0]["x"]).name == "cpu:0"


@pytest.mark.parametrize(
    ("bad", "message"),
    [
        ({**rows(9), "x": np.ones((1, 3))}, r"'x' is float64 \(1, 3\).*float32 \(3,\)"),
        ({**rows(9), "x": np.ones((1, 4), "f4")}, r"'x' is float32 \(1, 4\)"),
        ({**rows(9), "x": np.ones((2, 3), "f4")}, "differ in their number of rows"),
        ({"x": rows(9)["x"]}, "expected the tensors 'x', 'id', found 'x'"),
        ({**rows(9), "y": np.ones(1)}, "found 'x', 'id', 'y'"),
        (rows(), "found 0"),
        (rows(7, 8, 9), "max_rows=2"),
        ({**rows(9), "id": [9]}, "not list"),
    ],
)
async def test_a_wrong_submission_fails_alone(bad, message):
    sink = Sink()
    async with ingest.Batcher(sink, SPECS, max_rows=2, max_delay=NEVER) as batcher:
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(batcher.submit, rows(1))
            await until(lambda: batcher.stats().tensors)
            with pytest.raises((ValueError, TypeError), match=message):
                await batcher.submit(bad)
            await batcher.submit(rows(2))
    assert (sink.ids, batcher.stats().refusals) == ([[1, 2]], 1)


async def test_a_failing_sink_fails_that_batch_alone():
    async def fails(each):
        with pytest.raises(KeyError, match="a bad batch"):
            await batcher.submit(rows(each))

    async with ingest.Batcher(Sink(), SPECS, max_rows=2, max_delay=NEVER) as batcher:
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(fails, -1)
            tasks.start_soon(fails, 5)
        assert (await batcher.submit(rows(1, 2)))["twice"].tolist() == [2, 4]
    assert batcher.stats().failures == 1


async def test_results_are_split_and_copied_whatever_their_kind():
    large = np.ones((1, 1 << 20))
    results = [None, ["a"], (large, {"n": None}), np.ones(2), 5]

    async def sink(batch):
        return results.pop(0)

    async with ingest.Batcher(sink, SPECS, max_rows=1, max_delay=NEVER) as batcher:
        assert await batcher.submit(rows(1)) is None
        assert await batcher.submit(rows(1)) == ["a"]
        array, mapping = await batcher.submit(rows(1))
        large[...] = 0
        assert (array.shape, array.all(), mapping) == (large.shape, True, {"n": None})
        for found in (r"the shape \(2,\)", "int"):
            with pytest.raises(ValueError, match=f"1 rows, but returned {found}"):
                await batcher.submit(rows(1))


async def test_accepted_rows_survive_cancellation_and_closing():
    sink, mine = Sink(), rows(1)
    async with ingest.Batcher(sink, SPECS, max_rows=9, max_delay=NEVER) as batcher:
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(batcher.submit, mine)
            await until(lambda: batcher.stats().tensors)
            tasks.cancel_scope.cancel()
            await batcher.submit(rows(2))
        mine["id"][0] = 99
    assert sink.ids == [[1]]
    with pytest.raises(ValueError, match="closed"):
        await batcher.submit(rows(1))


async def test_cancelling_the_block_stops_the_sink_and_tells_the_submitters():
    async def submit(each):
        with pytest.raises((RuntimeError, ValueError), match=r"cancelled|closed"):
            await batcher.submit(rows(each))

    async with anyio.create_task_group() as tasks:
        with anyio.CancelScope() as scope:
            async with ingest.Batcher(Sink(held=True), SPECS, max_rows=1, max_delay=0) as batcher:
                for each in range(6):
                    tasks.start_soon(submit, each)
                await until(lambda: batcher.stats().queue_depth == 5)
                scope.cancel()
                await anyio.sleep_forever()
    assert (batcher.stats().active, batcher.stats().queue_depth) == (0, 0)


@every_way
async def test_a_cancelled_large_submission_is_whole_or_absent(canceller, pool):
    seen, specs = [], [at.TensorSpec(name, "u1", 1 << 20) for name in "ab"]

    async def sink(batch):
        seen.extend(
            (a.min(), a.max(), b.min(), b.max()) for a, b in zip(*batch.values(), strict=True)
        )

    async with ingest.Batcher(sink, specs, max_rows=4, max_delay=0, pool=pool) as batcher:
        for step in canceller.steps():
            array = np.full((2, 1 << 20), step + 1, "u1")
            await canceller.cancels(step, lambda a=array: batcher.submit({"a": a, "b": a}))
            array[...] = 0
    assert seen
    assert all(len(set(row)) == 1 and row[0] for row in seen)


async def test_torch_tensors_go_in_and_come_out():
    torch = pytest.importorskip("torch")

    async def sink(batch):
        return at.to_torch(batch)["x"] + 1

    async with ingest.Batcher(sink, SPECS, max_rows=2, max_delay=0) as batcher:
        result = await batcher.submit(at.to_torch(rows(1, 2)))
    assert torch.equal(result[:, 0], torch.tensor([2.0, 3.0]))


@pytest.mark.skipif(not hasattr(asyncio, "eager_task_factory"), reason="needs Python 3.12")
def test_no_delay_with_tasks_that_begin_at_once():
    async def main():
        asyncio.get_running_loop().set_task_factory(asyncio.eager_task_factory)
        async with ingest.Batcher(Sink(), SPECS, max_rows=4, max_delay=0) as batcher:
            return [(await batcher.submit(rows(each)))["twice"].tolist() for each in (1, 2)]

    assert asyncio.run(main()) == [[2], [4]]
