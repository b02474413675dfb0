"""Local files: very many of them, and those that change under an epoch."""

import os
from collections import Counter
from contextlib import ExitStack, contextmanager

import numpy as np
import pytest

import asyncio_tensors as at
from asyncio_tensors._dataset import gather
from asyncio_tensors._runtime.tasks import block

from ..support.children import run_child
from ..support.system import replaced
from .support import held, numbers, write_shards


@contextmanager
def system_calls():
    calls = Counter()

    def counting(name):
        return lambda real, *arguments: calls.update([name]) or real(*arguments)

    with ExitStack() as patches:
        for name in "open", "map", "stat", "preadv":
            patches.enter_context(replaced(name, counting(name)))
        yield calls


@pytest.mark.parametrize("ragged", [False, True])
def test_a_shuffle_maps_each_of_many_files_once_and_holds_none_open(tmp_path, monkeypatch, ragged):
    monkeypatch.setattr(gather, "file_allowance", lambda: 2)
    for first in range(0, 6000, 100):
        rows = np.arange(first, first + 100)
        values = at.Ragged(np.repeat(rows, rows % 3), np.cumsum([0, *rows % 3]))
        at.sync.save(
            tmp_path / f"{first}.safetensors", {"y": rows, "x": values if ragged else rows}
        )
    data, descriptors = at.sync.scan(tmp_path), len(os.listdir("/proc/self/fd"))
    with data.iter_batches(2000, shuffle=True, read_ahead=0) as batches, system_calls() as calls:
        found = list(batches)
        assert len(held(tmp_path)) == 60
        assert len(os.listdir("/proc/self/fd")) < descriptors + 30
    assert calls == {"open": 60, "map": 60, "stat": 60 * 3 * (2 + ragged)}
    assert sorted(row for batch in found for row in batch["y"]) == [*range(6000)]
    for x, y in ((batch["x"], batch["y"]) for batch in found):
        assert np.array_equal(x.values, np.repeat(y, y % 3)) if ragged else np.array_equal(x, y)


def test_without_mappings_rows_that_lie_close_together_are_read_at_once(tmp_path):
    data = at.sync.scan(write_shards(tmp_path, [500] * 4))
    with data.iter_batches(1000, shuffle=True, mmap=False, read_ahead=0) as batches:
        with system_calls() as calls:
            assert sorted(numbers(list(batches))) == [*range(2000)]
    assert (calls["map"], calls["preadv"]) == (0, 4 * 2 * 2)


@pytest.mark.parametrize("change", [os.mkdir, os.mkfifo])
@pytest.mark.parametrize("shuffle", [False, True])
def test_something_else_in_a_files_place(tmp_path, change, shuffle):
    data = at.sync.scan(paths := write_shards(tmp_path, [5, 5]))
    paths[1].unlink()
    change(paths[1])
    with pytest.raises(at.SourceChangedError, match=r"part-1.*replaced"):
        list(data.iter_batches(4, shuffle=shuffle))


def test_a_file_that_is_cut_just_as_rows_are_copied_from_its_mapping(tmp_path):
    code = """
        import faulthandler
        from tests.support.system import replaced

        def cut(real, *arguments):
            address = real(*arguments)
            os.truncate(path, 0)
            return address

        def epoch(**options):
            return lambda data: list(data.iter_batches(64, shuffle=True, **options))

        def get(data):
            with data.iter_batches(64, shuffle=True) as batches:
                batches.get(3, out={"x": np.empty((64, 768), "f4")})

        faulthandler.enable()
        path, x = sys.argv[1], np.ones((1000, 768), "f4")
        ragged = at.Ragged(x, np.arange(0, 1001, 10))
        uses = epoch(), epoch(device="cpu:0"), epoch(transform=dict), get
        for values, use in [*((x, use) for use in uses), (ragged, epoch())]:
            at.sync.save(path, {"x": values})
            data = at.sync.scan(path)
            with replaced("map", cut):
                try:
                    use(data)
                except at.SourceChangedError as error:
                    print(error)
    """
    lines = run_child(code, tmp_path / "a.safetensors").splitlines()
    assert len(lines) == 5
    assert all("a.safetensors" in line and "bytes, found 0" in line for line in lines)


def test_a_consumer_that_finds_the_lanes_idle_gets_a_deeper_queue(tmp_path):
    np.save(tmp_path / "a.npy", np.arange(40_000))
    with at.sync.scan(tmp_path).iter_batches(8, shuffle=True) as batches:
        handle, rows = batches._handle, []
        for batch in batches:
            rows += batch["arr_0"].tolist()
            for read in list(handle._reads.running):
                block(read)
            assert batches.position == len(rows)
        assert handle._reads.depth == 4 * handle._usual_reads
    assert sorted(rows) == [*range(40_000)]


def test_lack_of_memory_for_a_later_batch_loses_no_earlier_one(tmp_path, monkeypatch):
    real, rows = gather.Gatherer._allocate, []

    def allocate(self, order, given):
        if order.starts[0] >= 30:
            raise MemoryError
        return real(self, order, given)

    monkeypatch.setattr(gather.Gatherer, "_allocate", allocate)
    np.save(tmp_path / "a.npy", np.arange(1000))
    with at.sync.scan(tmp_path).iter_batches(10) as batches:
        with pytest.raises(MemoryError):
            rows.extend(row for batch in batches for row in batch["arr_0"])
        assert (rows, batches.position) == ([*range(30)], 30)
