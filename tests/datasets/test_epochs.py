"""Which epoch a pass is, resuming, and how ranks share an epoch's last rows."""

import json
import pickle
from itertools import islice, product

import numpy as np
import pytest

import asyncio_tensors as at
from asyncio_tensors._dataset.order import Schedule

from .support import epoch, held, numbers, table, write
from .test_batches import documented_order

ROWS = 41


def order(number, seed=0, rows=ROWS):
    return documented_order(rows, seed, number)


def rows_of(batches, most=None):
    return numbers(list(islice(batches, most)))


@pytest.fixture
def path(tmp_path):
    return write(tmp_path / "a.safetensors", table(ROWS))


@pytest.fixture
def data(path):
    return at.sync.scan(path)


@pytest.mark.anyio
async def test_each_pass_is_the_next_epoch(path):
    data = await at.Dataset.scan(path)
    early = data.batches(8, shuffle=True)
    for number in range(3):
        assert numbers(await epoch(data, 8, shuffle=True)) == order(number)
    assert early.state_dict()["epoch"] == 3
    async with early:
        assert numbers([await anext(early) for _ in range(len(early))]) == order(3)
    assert numbers(await epoch(data, 99, shuffle=True)) == order(4)
    assert numbers(await epoch(data, 99, shuffle=True)) == order(5)


@pytest.mark.parametrize(("given", "epochs"), [(None, [0, 1, 2]), (0, [0, 0]), (7, [7, 7])])
def test_each_loop_is_the_next_epoch_or_the_given_one(data, tmp_path, given, epochs):
    batches = data.iter_batches(8, shuffle=True, epoch=given)
    kept = iter(batches)
    next(kept)
    for number in epochs:
        assert rows_of(batches) == order(number)
        assert batches.state_dict()["epoch"] == number + 1
    del kept
    assert held(tmp_path) == []


def test_a_with_block_is_one_pass(data):
    with data.iter_batches(8) as batches:
        assert len(rows_of(batches)) == ROWS
        with pytest.raises(ValueError, match="pass is over"):
            list(batches)
    with data.iter_batches(8) as batches:
        assert [len(rows_of(batches, 4)) for _ in range(3)] == [32, 9, 0]
    with pytest.raises(ValueError, match="pass is over"):
        list(batches)


def test_passes_that_are_left_early_do_not_repeat(data):
    for number in range(3):
        assert rows_of(data.iter_batches(4, shuffle=True), 2) == order(number)[:8]
    firsts = [rows_of(data.iter_batches(4, shuffle=True), 1) for _ in range(4)]
    assert firsts == [order(number)[:4] for number in (3, 3, 4, 5)]


def test_ranks_stay_in_step_whatever_one_does_alone(path):
    ranks = [at.sync.scan(path) for _ in range(2)]
    loaders = [ranks[r].iter_batches(4, shuffle=True, rank=r, world_size=2) for r in range(2)]
    for number in range(3):
        next(iter(loaders[0]))
        with ranks[0].iter_batches(4, shuffle=True, rank=0, world_size=2) as batches:
            batches.get(3)
        for other in {"world_size": 1}, {"seed": 1}, {"shuffle": False}, {"epoch": 9}:
            list(ranks[0].iter_batches(9, **{"shuffle": True, "world_size": 2} | other))
        list(ranks[0].split(0.5)[1].iter_batches(9, shuffle=True, world_size=2))
        steps = zip(*loaders, strict=True)
        assert numbers([batch for step in steps for batch in step]) == order(number)


def test_ranks_may_share_one_dataset(data):
    for number in range(2):
        ranks = [list(data.iter_batches(4, shuffle=True, rank=r, world_size=3)) for r in range(3)]
        assert numbers([b for step in zip(*ranks, strict=True) for b in step]) == order(number)


def test_a_part_that_is_taken_anew_goes_on_counting(data):
    parts = [
        lambda: data.shard(0, 2),
        lambda: data.select(range(21)),
        lambda: data.split(0.1)[0].select(np.arange(37) < 21),
    ]
    for number, part in product(range(2), parts):
        assert rows_of(part().iter_batches(8, shuffle=True)) == order(number, rows=21)
    for number in range(2):
        [batch] = data.windows(2).iter_batches(99, shuffle=True)
        assert (batch["y"][:, 0] // 2).tolist() == order(number, rows=20)


def test_a_pickle_counts_on_by_itself(data):
    list(data.iter_batches(8, shuffle=True))
    for each in (pickle.loads(pickle.dumps(data)), data):
        assert [rows_of(each.iter_batches(8, shuffle=True)) for _ in "ab"] == [order(1), order(2)]


def test_a_position_is_given_only_if_it_would_resume(data):
    with data.iter_batches(8, shuffle=True) as batches:
        rows_of(batches, 3)
    rest = data.iter_batches(5, shuffle=True, start_row=batches.position)
    assert rows_of(rest) == order(0)[24:]
    with data.iter_batches(8, shuffle=True) as batches:
        with pytest.raises(ValueError, match=r"epoch 1, .*state_dict"):
            _ = batches.position
    for options in ({"shuffle": True, "epoch": 1}, {}, {}):
        batches = data.iter_batches(8, **options)
        assert len(rows_of(batches)) == batches.position


@pytest.mark.parametrize("drop_last", [False, True])
@pytest.mark.parametrize("shuffle", [False, True])
def test_a_run_resumes_from_any_step_and_goes_on_with_later_epochs(path, shuffle, drop_last):
    batches = at.sync.scan(path).iter_batches(16, shuffle=shuffle, seed=3, drop_last=drop_last)
    whole, states = [], [(0, batches.state_dict())]
    for _ in range(3):
        for batch in batches:
            whole += numbers([batch])
            states.append((len(whole), json.loads(json.dumps(batches.state_dict()))))
    for done, state in states[:-1]:
        one_object = at.sync.scan(path).iter_batches(16, resume=state, drop_last=drop_last)
        next(iter(one_object)) if len(one_object) > 1 else None
        data, seen, calls = at.sync.scan(path), [], []
        for number in range(state["epoch"], 3):
            count, batches = len(one_object), [*one_object]
            assert count == len(batches)
            seen += numbers(batches)
            start = {"resume": state if number == state["epoch"] else None}
            calls += data.iter_batches(16, shuffle=shuffle, seed=3, drop_last=drop_last, **start)
        assert seen == numbers(calls) == whole[done:]


@pytest.mark.anyio
async def test_a_state_goes_through_a_checkpoint(path, tmp_path):
    data, seed = await at.Dataset.scan(path), 2**70
    async with data.batches(8, shuffle=True, seed=seed, epoch=2, world_size=2) as batches:
        await anext(batches)
    state = {"shuffle": True, "seed": seed, "epoch": 2, "position": 16, "length": ROWS}
    assert batches.state_dict() == state
    async with at.Checkpoints(tmp_path / "run") as checkpoints:
        await checkpoints.save(1, {"data": batches.state_dict()})
    async with at.Checkpoints(tmp_path / "run") as checkpoints:
        loaded = (await checkpoints.load())["data"]
    assert numbers(await epoch(data, 5, resume=loaded)) == order(2, seed)[16:]
    assert numbers(await epoch(data, 5, shuffle=True, seed=seed)) == order(3, seed)


@pytest.mark.parametrize("shuffle", [False, True])
def test_a_state_resumes_once(data, shuffle):
    state = {"shuffle": shuffle, "seed": 0, "epoch": 1, "position": 8, "length": ROWS}
    next(iter(data.iter_batches(4, resume=state)))
    for number, first in (1, 8), (2, 0), (3, 0):
        with data.iter_batches(4, resume=state) as batches:
            assert rows_of(batches) == (order(number) if shuffle else list(range(ROWS)))[first:]
    with pytest.raises(ValueError, match=r"already resumed.*scan"):  # this may be a rollback
        data.iter_batches(4, resume=dict(state))
    assert len(rows_of(data.iter_batches(4, resume=state | {"position": 9}))) == ROWS - 9


def test_looks_from_inside_a_loop_move_neither_its_state_nor_the_epoch(data):
    loader, kept = data.iter_batches(4, shuffle=True), []
    for number in range(2):
        for step, _ in enumerate(islice(loader, 9), 1):
            if step in (1, 3, 4):
                next(iter(loader))
            state = loader.state_dict()
            assert (state["epoch"], state["position"]) == (number, 4 * step)
            if step == 6:
                kept.append(iter(loader))
                next(kept[-1])


def test_a_state_from_an_epochs_last_batch_suits_either_number(data):
    batches = data.iter_batches(8, shuffle=True, epoch=4)
    state = [batches.state_dict() for _ in batches][-1]
    assert (state["epoch"], state["position"]) == (5, 0)
    assert rows_of(data.iter_batches(8, epoch=4, resume=state)) == []
    assert rows_of(data.iter_batches(8, epoch=5, resume=state)) == order(5)


def test_a_state_that_does_not_fit_is_refused(data):
    state = {"shuffle": True, "seed": 1, "epoch": 2, "position": 8, "length": ROWS}
    for options, kind, message in [
        ({"resume": state | {"length": 30}}, ValueError, "of 30 rows, .* has 41, .*epoch=3"),
        ({"resume": state | {"position": 42}}, ValueError, "at row 42"),
        ({"resume": state | {"epoch": "2"}}, TypeError, r"resume\['epoch'\]"),
        ({"resume": {"position": 8}}, ValueError, "lacks 'shuffle'"),
        ({"resume": 8}, TypeError, "state_dict"),
        ({"resume": state, "seed": 5}, ValueError, "seed is 5, but resume has 1"),
        ({"resume": state, "epoch": 1}, ValueError, "epoch is 1, but resume has 2"),
        ({"resume": state | {"shuffle": False}, "shuffle": True}, ValueError, "shuffle is True"),
        ({"resume": state, "start_row": 8}, ValueError, "leave out start_row"),
        ({"shuffle": True, "start_batch": 1}, ValueError, "needs epoch="),
    ]:
        with pytest.raises(kind, match=message):
            data.batches(8, **options)


def test_every_rank_has_rows_in_every_step_or_it_is_refused():
    for rows, size, ranks in product(range(40), range(1, 5), range(1, 7)):
        schedules = [Schedule(rows, size, rank, ranks) for rank in range(ranks)]
        if rows % ranks and (size == 1 or rows < ranks):
            with pytest.raises(ValueError, match="drop_last=True"):
                schedules[0].check()
            continue
        schedules[0].check()
        steps = range(schedules[0].steps)
        batches = [each.batch(step) for step in steps for each in schedules]
        assert [at for batch in batches for at in batch] == list(range(rows))
        assert all(0 < len(batch) <= size for batch in batches)
        assert sum(each.count(steps) for each in schedules) == rows


@pytest.mark.parametrize("rows", [17, 25, 33, 41])
def test_the_last_two_steps_share_their_rows(data, rows):
    data = data.select(range(rows))
    ranks = [list(data.iter_batches(4, rank=rank, world_size=2)) for rank in range(2)]
    assert [[len(batch["y"]) for batch in own[-2:]] for own in ranks] == [[3, 2], [2, 2]]
    assert numbers([b for step in zip(*ranks, strict=True) for b in step]) == list(range(rows))
    whole = data.iter_batches(4, rank=1, world_size=2, drop_last=True)
    assert [len(batch["y"]) for batch in whole] == [4] * (rows // 8)
    with pytest.raises(ValueError, match="drop_last=True to leave out the last 1"):
        data.batches(1, world_size=2)


def test_a_cast_that_overflows(tmp_path):
    np.save(tmp_path / "x.npy", np.array([1, 70_000], "f4"))
    data = at.sync.scan(tmp_path)
    for options in ({}, {"device": "cpu:0"}, {"transform": dict}):
        with pytest.raises(at.CastError, match=r"'arr_0'.*overflow="):
            list(data.iter_batches(2, dtype="f2", **options))
        for overflow, value in ("saturate", 65504), ("allow", np.inf):
            [batch] = data.iter_batches(2, dtype="f2", overflow=overflow, **options)
            assert batch["arr_0"].tolist() == [1, value]
    with pytest.raises(ValueError, match="overflow"):
        data.iter_batches(2, overflow="wrap")
