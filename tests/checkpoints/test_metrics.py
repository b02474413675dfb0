"""Metrics, the best step, and removing a step."""

import errno
import math
import shutil

import numpy as np
import pytest

import asyncio_tensors as at
from asyncio_tensors._io import files

from .states import MANIFEST, assert_same, numbered, order, save, scored, tiles

pytestmark = pytest.mark.anyio


async def test_metrics_come_back_as_numbers_and_no_array_is_read(tmp_path):
    given = {"a": np.float32(0.5), "b": np.ones((1, 1), "bfloat16"), "c": 2**60, "d": -math.inf}
    async with at.Checkpoints(tmp_path) as checkpoints:
        assert await checkpoints.metrics() == {}
        await checkpoints.save(5, numbered(5), given)
        await checkpoints.save(2, numbered(2))
        await checkpoints.save(3, None, many := {f"loss/{each}": each for each in range(1000)})
        expected = {5: {"a": 0.5, "b": 1.0, "c": 2**60, "d": -math.inf}, 2: {}, 3: many}
        assert_same(await checkpoints.metrics(), expected)
        for path in tiles(tmp_path):
            path.unlink()
        assert await checkpoints.metrics() == expected


@pytest.mark.parametrize("metrics", [[1], {1: 1}, {"a": "1"}, {"a": 1j}, {"a": np.ones(2)}])
def test_other_metrics_are_refused_before_anything_is_written(tmp_path, metrics):
    with at.sync.Checkpoints(tmp_path) as checkpoints, pytest.raises(TypeError, match="metric"):
        checkpoints.save(1, numbered(1), metrics)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(("mode", "best"), [("min", 3), ("max", 2)])
@pytest.mark.parametrize("restarts", [False, True])
def test_the_best_step_is_kept_besides_the_last(tmp_path, mode, best, restarts):
    losses = {1: math.nan, 2: 9, 3: 1.0, 4: 1.0, 5: None, 6: 5, 7: math.nan}
    with at.sync.Checkpoints(tmp_path, keep=2, best="loss", best_mode=mode) as checkpoints:
        for step, loss in losses.items():
            if restarts:
                scored(tmp_path, {step: loss}, keep=2, best_mode=mode)
            else:
                checkpoints.save(step, numbered(step, 2), {} if loss is None else {"loss": loss})
        assert_same(checkpoints.load("best"), numbered(best, 2))
    assert order(tmp_path) == [best, 6, 7]


def test_the_metrics_of_a_step_that_was_saved_again_count_no_more(tmp_path):
    scored(tmp_path, {1: 0.0, 2: 5.0})
    shutil.copytree(tmp_path / "step-00000001", tmp_path / "old")
    scored(tmp_path, {1: 9.0})
    (tmp_path / "old").rename(tmp_path / "step-1")  # as a crash leaves a step of another name
    assert at.sync.Checkpoints(tmp_path, best="loss").load("best")["step"] == 2
    scored(tmp_path, {3: 7.0}, keep=1)
    assert order(tmp_path) == [2, 3]


def test_the_best_step_is_never_guessed(tmp_path):
    with pytest.raises(ValueError, match="best_mode"):
        at.Checkpoints(tmp_path, best="loss", best_mode="lowest")
    save(tmp_path / "plain", 1)
    with pytest.raises(ValueError, match="best="):
        at.sync.Checkpoints(tmp_path / "plain").load("best")
    with at.sync.Checkpoints(tmp_path, best="loss") as checkpoints:
        with pytest.raises(FileNotFoundError, match="no steps"):
            checkpoints.load("best")
        checkpoints.save(0, None, {"val_loss": 1})
        with pytest.raises(FileNotFoundError, match=r"'loss'.*are 'val_loss'"):
            checkpoints.load("best")
        scored(tmp_path, {1: 1.0, 2: 2.0})
        (tmp_path / "step-00000001" / MANIFEST).write_bytes(b"{")
        for call in checkpoints.metrics, lambda: checkpoints.load("best"):
            with pytest.raises(at.FormatError, match=r"step 1 cannot be read.*remove\(1\)"):
                call()
        checkpoints.remove(1)
        assert checkpoints.load("best")["step"] == 2


def accuracies(folder, values, **options):
    with at.sync.Checkpoints(folder, **{"keep": 1} | options) as checkpoints:
        for step, value in values.items():
            checkpoints.save(step, numbered(step, 2), {"acc": value})


def test_a_run_remembers_its_rule(tmp_path):
    accuracies(tmp_path, {0: 0.2, 1: 0.9, 2: 0.5}, best="acc", best_mode="max")
    accuracies(tmp_path, {3: 0.4}, keep=None)
    accuracies(tmp_path, {4: 0.1})
    assert order(tmp_path) == [1, 4]
    accuracies(tmp_path, {5: 0.95, 6: 0.3})  # no step of the first process is left
    assert at.sync.Checkpoints(tmp_path).load("best")["step"] == 5
    assert order(tmp_path) == [5, 6]


def test_the_rule_outlives_a_new_version_of_the_only_step(tmp_path):
    accuracies(tmp_path, {1: 0.9}, best="acc", best_mode="max")
    accuracies(tmp_path, {1: 0.8, 2: 0.1}, keep=None)
    assert at.sync.Checkpoints(tmp_path).load("best")["step"] == 1


@pytest.mark.parametrize("slip", [{"best": "acc"}, {"best": "ac", "best_mode": "max"}])
def test_another_rule_is_refused_before_anything_is_written(tmp_path, slip):
    accuracies(tmp_path, {1: 0.9, 2: 0.5}, best="acc", best_mode="max")
    for use in lambda c: c.__enter__(), lambda c: c.load("best"), lambda c: c.save(3, None):
        with pytest.raises(ValueError, match=r"saved with best='acc', best_mode='max'.*change_b"):
            use(at.sync.Checkpoints(tmp_path, keep=1, **slip))
    assert order(tmp_path) == [1, 2]


def test_the_rule_is_changed_on_purpose_and_an_open_writer_loses_neither_best(tmp_path):
    with pytest.raises(ValueError, match="needs the new rule"):
        at.Checkpoints(tmp_path, change_best=True)
    accuracies(tmp_path, {1: 0.9, 2: 0.1}, best="acc", best_mode="max")
    with at.sync.Checkpoints(tmp_path, keep=1, best="acc", best_mode="max") as earlier:
        accuracies(tmp_path, {3: 0.5}, best="acc", change_best=True, keep=None)
        earlier.save(4, numbered(4, 2))
    assert order(tmp_path) == [1, 2, 4]
    accuracies(tmp_path, {5: 0.5})
    assert order(tmp_path) == [2, 5]


def test_no_step_with_metrics_goes_until_one_has_the_metric(tmp_path, caplog):
    accuracies(tmp_path, {1: 0.1, 2: 0.5, 3: 0.9}, best="ac")
    assert len(caplog.records) == 1
    save(tmp_path, 4, 5, keep=1)
    assert order(tmp_path) == [1, 2, 3, 5]
    accuracies(tmp_path, {6: 0.7}, best="acc")  # a rule that fitted no step needs no flag
    assert order(tmp_path) == [1, 6]


def trained(weight, **more):
    return {"w": np.full(2, weight, "bfloat16"), **more}


@pytest.mark.parametrize("moved", [None, "step-3", "elsewhere"])
@pytest.mark.parametrize(
    ("first", "second", "same"),
    [
        (trained(1, rng=np.ones(2, "u1"), t=1), trained(1, rng=np.zeros(2, "u1"), t=2), True),
        (trained(1), trained(1, moments=np.ones(2)), True),
        (trained(1, frozen=np.ones(2)), trained(2, frozen=np.ones(2)), False),
        ({"n": 3, "i": np.arange(2)}, {"n": 3, "i": np.arange(2)}, True),
        ({"n": 3, "i": np.arange(2)}, {"n": 3, "i": -np.arange(2)}, False),
        ({"n": 3}, {"n": 4}, False),
    ],
)
def test_metrics_stay_with_the_weights_that_they_measured(tmp_path, first, second, same, moved):
    with at.sync.Checkpoints(tmp_path, best="acc", best_mode="max") as checkpoints:
        checkpoints.save(3, first, {"acc": 0.99, "loss": 1})
    if moved:
        (step := tmp_path / "step-00000003").rename(tmp_path / moved)
    if moved == "elsewhere":
        step.symlink_to(tmp_path / moved)
    with at.sync.Checkpoints(tmp_path, keep=1) as checkpoints:
        checkpoints.save(3, second, {"loss": 2})
        assert checkpoints.metrics() == {3: {"acc": 0.99, "loss": 2} if same else {"loss": 2}}
        checkpoints.save(4, first, {"acc": 0.1})
        assert list(checkpoints.metrics()) == ([3, 4] if same else [4])


def test_a_damaged_step_with_metrics_can_be_saved_again(tmp_path):
    scored(tmp_path, {1: 0.5})
    tiles(tmp_path)[0].write_bytes(b"x")
    scored(tmp_path, {1: None})
    assert order(tmp_path) == [1]


async def test_remove_waits_for_the_save_and_takes_only_the_step(tmp_path):
    async with at.Checkpoints(tmp_path) as checkpoints:
        for step in (1, 2, 3):
            await checkpoints.save(step, numbered(step))
        await checkpoints.remove(3)
        (notes := tmp_path / "step-00000001" / "notes.txt").touch()
        await checkpoints.remove(1)
        with pytest.raises(FileNotFoundError, match="no step 3; its last is 2"):
            await checkpoints.remove(3)
        assert_same(await checkpoints.load(), numbered(2))
    assert (len(tiles(tmp_path)), notes.exists()) == (1, True)


def test_remove_takes_every_name_of_a_step_and_follows_no_link(tmp_path):
    save(run := tmp_path / "run", 1, 2)
    save(other := tmp_path / "other", 2)
    (run / "step-2").symlink_to(other / "step-00000002")
    at.sync.Checkpoints(run).remove(2)
    assert (order(run), order(other)) == ([1], [2])


def test_a_step_is_not_removed_if_the_save_that_was_to_replace_it_has_failed(tmp_path, monkeypatch):
    def full(*args):
        raise OSError(errno.ENOSPC, "No space left on device")

    save(tmp_path, 1)
    monkeypatch.setattr(files, "write_at", full)
    with at.sync.Checkpoints(tmp_path) as checkpoints:
        checkpoints.save(2, numbered(2))
        with pytest.raises(OSError, match="No space"):
            checkpoints.remove(1)
    assert order(tmp_path) == [1]
