"""Windows, selections, ragged columns, ranks that resume, and transforms."""

import pickle
import threading

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.lib.stride_tricks import sliding_window_view

import asyncio_tensors as at

from .support import WRITERS, column, epoch, numbers, table, write, write_shards

pytestmark = pytest.mark.anyio
TOKENS = [at.TensorSpec("tokens", "uint16", ())]


@pytest.fixture
def shards(tmp_path):
    parts = np.split(np.arange(5000, dtype="u2"), [2000, 2003])
    for number, part in zip((1, 2, 10), parts, strict=True):
        (tmp_path / f"train_{number}.bin").write_bytes(b"header" + part.tobytes())
    return parts


@pytest.mark.parametrize("mmap", [True, False])
@pytest.mark.parametrize(("length", "stride"), [(8, None), (9, 8), (1500, 1), (4, 700)])
async def test_windows_never_span_two_files(tmp_path, shards, length, stride, mmap):
    data = await at.Dataset.raw({tmp_path / "train_*.bin": TOKENS}, header_bytes=6)
    views = [sliding_window_view(part, length)[:: stride or length] for part in shards[::2]]
    windows, expected = data.windows(length, stride=stride), np.concatenate(views)
    assert windows.specs["tokens"].shape == (length,)
    assert np.array_equal(await column(windows, "tokens"), expected)
    shuffled = await column(windows, "tokens", shuffle=True, mmap=mmap)
    assert np.array_equal(shuffled[np.argsort(shuffled[:, 0])], expected)
    tail = await column(data.split(0.5)[1].windows(length, stride=stride), "tokens")
    assert np.array_equal(tail[0], np.arange(2500, 2500 + length))


async def test_windows_of_columns_that_are_sharded_differently(tmp_path, server):
    for name, values in {"a0": range(5), "a1": range(5, 12), "b": range(12)}.items():
        np.save(tmp_path / f"{name}.npy", values)
    remote = server.put("b.npy", tmp_path / "b.npy")
    data = await at.Dataset.scan({"a": tmp_path / "a?.npy", "b": remote})
    [batch] = await epoch(data.windows(4, stride=2), 9)
    assert batch["a"][:, 0].tolist() == [0, 5, 7]
    assert np.array_equal(batch["a"], batch["b"])
    packed = await at.Dataset.scan(write(tmp_path / "c.deflated.npz", table(9)))
    with pytest.raises(ValueError, match="uncompressed"):
        packed.windows(2)
    with pytest.raises(ValueError, match="take windows first"):
        data.select([1]).windows(1)


def test_raw_shards_in_a_given_order_without_a_loop(tmp_path, shards):
    files = {(tmp_path / "train_2.bin", tmp_path / "train_1.bin"): TOKENS}
    [batch] = at.sync.raw(files, header_bytes=6).iter_batches(9999)
    assert np.array_equal(batch["tokens"], np.concatenate(shards[1::-1]))
    with pytest.raises(at.FormatError, match="after its header"):
        at.sync.raw(files, header_bytes=5)
    with pytest.raises(at.FormatError, match="fewer than a header"):
        at.sync.raw(files, header_bytes=20)


@pytest.mark.parametrize("suffix", WRITERS)
@pytest.mark.parametrize("ids", [[0, 0, 2], [39, -1, 3, 3, 20, 4] * 3, range(5, 40, 2), []])
async def test_select_gives_those_rows_in_that_order(tmp_path, suffix, ids):
    data = await at.Dataset.scan(write_shards(tmp_path, [15, 25], suffix))
    chosen, expected = pickle.loads(pickle.dumps(data.select(ids))), [each % 40 for each in ids]
    for mmap in (True, False):
        assert numbers(await epoch(chosen, 3, mmap=mmap)) == expected
    assert sorted(numbers(await epoch(chosen, 4, shuffle=True))) == sorted(expected)
    assert numbers(await epoch(chosen.shard(1, 2), 4)) == expected[-(-len(ids) // 2) :]


async def test_select_takes_a_mask_and_refuses_other_rows(tmp_path):
    data = await at.Dataset.scan(write_shards(tmp_path, [6]))
    assert numbers(await epoch(data.select(np.arange(6) > 2).select([2, 0]), 9)) == [5, 3]
    for wrong in ([6], [-7], [1.0], [[1]], [True]):
        with pytest.raises(IndexError, match="row"):
            data.select(wrong)


@pytest.mark.parametrize("form", ["one file", "named", "two files"])
async def test_values_and_offsets_make_a_ragged_column(tmp_path, form):
    values, offsets = np.arange(9, dtype="i2"), np.array([0, 2, 2, 9], "u4")
    np.savez(path := tmp_path / "a.npz", tokens=values, edges=offsets, y=np.arange(3))
    np.save(tmp_path / "v.npy", values), np.save(tmp_path / "o.npy", offsets)
    source = {
        "one file": [path, path],
        "named": {"tokens": [path, path], "y": [path, path]},
        "two files": {"tokens": [tmp_path / "v.npy"] * 2, "edges": [tmp_path / "o.npy"] * 2},
    }[form]
    data = await at.Dataset.scan(source, ragged={"tokens": "edges"})
    assert "edges" not in data.specs
    [batch] = await epoch(data.select([5, 0, 1, 0]), 9)
    assert [row.tolist() for row in batch["tokens"]] == [[*range(2, 9)], [0, 1], [], [0, 1]]
    [last] = await epoch(data, 1, rank=4, world_size=6, device="cpu:0")
    assert [len(row) for row in last["tokens"]] == [0]
    with pytest.raises(KeyError, match="has no tensor"):
        await at.Dataset.scan(source, ragged={"tokens": "other"})


@pytest.fixture(scope="module")
def paths(tmp_path_factory):
    return write_shards(tmp_path_factory.mktemp("ranks"), [40, 61])


@pytest.fixture
def hundred(paths):
    return at.sync.scan(paths)


@settings(max_examples=40, deadline=None, derandomize=True)
@given(st.lists(st.tuples(*[st.integers(2, 6)] * 3), max_size=3), st.integers(1, 2), st.booleans())
def test_an_epoch_resumes_on_any_ranks_and_size(paths, runs, last_world_size, shuffle):
    hundred = at.sync.scan(paths)
    whole, seen = hundred.iter_batches(101, shuffle=shuffle, epoch=3), []
    state, order = whole.state_dict(), numbers([*whole])
    for size, world_size, steps in [*runs, (2, last_world_size, 999)]:
        if 101 - len(seen) < world_size:
            continue
        options = {"world_size": world_size, "resume": state}
        ranks = [hundred.iter_batches(size, rank=r, **options) for r in range(world_size)]
        taken = []
        for batches in ranks:
            with batches:
                taken.append([batch for _, batch in zip(range(steps), batches, strict=False)])
        for step in zip(*taken, strict=True):
            sizes = [len(batch["y"]) for batch in step]
            seen += numbers(step)
            assert 0 < min(sizes) >= max(sizes) - 1
        state = ranks[0].state_dict()
        assert all(batches.state_dict() == state for batches in ranks)
        assert {batches.position for batches in ranks} == {len(seen)}
    assert seen == order


async def test_position_counts_what_was_given_not_what_was_prefetched(hundred):
    options = {"rank": 1, "world_size": 3, "start_row": 10, "start_batch": 1, "drop_last": True}
    async with hundred.batches(5, **options) as batches:
        assert (batches.position, len(batches)) == (25, 6)
        assert numbers([await anext(batches), await batches.get(0)])[::5] == [30, 15]
        assert batches.position == 40
        assert len([each async for each in batches]) == 4
    assert batches.position == 100
    async with hundred.batches(5, rank=2, world_size=3, start_row=85) as batches:
        assert numbers([await batches.get(0, out={"y": np.zeros(5, "i8")})]) == [91, 92]


async def test_transforms_run_ahead_on_workers_and_keep_the_order(hundred, rig):
    second = threading.Event()

    def transform(batch):
        assert threading.current_thread() is not threading.main_thread()
        assert batch["y"][0] != 0 or second.wait(30)
        second.set()
        return {"z": batch["x"][:, ::-1, 0] / 2}

    found = await epoch(hundred, 10, transform=transform, device=rig.name, dtype={"z": "f4"})
    expected = (table(101)["x"][:, ::-1, 0] / 2).astype("f4")
    assert all(rig.owns(each["z"]) for each in found)
    assert np.array_equal(np.concatenate([rig.get(each["z"]) for each in found]), expected)


@pytest.mark.parametrize("error", [ZeroDivisionError, StopIteration, StopAsyncIteration])
async def test_a_transforms_error_comes_in_its_batchs_turn(hundred, error):
    def transform(batch):
        if batch["y"][0] == 50:
            raise error
        return batch

    async with hundred.batches(10, transform=transform) as batches:
        assert len(numbers([await anext(batches) for _ in range(5)])) == 50
        with pytest.raises(error if error is ZeroDivisionError else RuntimeError):
            await anext(batches)
        assert batches.position == 50
    with pytest.raises(TypeError, match="must return a mapping"):
        await epoch(hundred, 10, transform=len)


async def test_a_shard_whose_ragged_rows_are_all_empty(tmp_path):
    for name, boxes in ("a", 0), ("b", 1):
        rows = {"boxes": [np.ones((boxes, 4), "f4")] * 2, "text": ["x" * boxes] * 2}
        await at.save(tmp_path / f"{name}.safetensors", rows)
    async with (await at.Dataset.scan(tmp_path)).batches(4) as batches:
        batch = await anext(batches)
    assert [row.shape for row in batch["boxes"]] == [(0, 4), (0, 4), (1, 4), (1, 4)]
    assert batch["text"].tolist() == ["", "", "x", "x"]


async def test_a_dtype_for_a_name_that_the_transform_lacks_is_refused(tmp_path):
    await at.save(tmp_path / "a.npz", {"x": np.ones(2)})
    data = await at.Dataset.scan(tmp_path)
    async with data.batches(2, transform=dict, dtype={"y": "f2"}) as batches:
        with pytest.raises(KeyError, match="'y'"):
            await anext(batches)
