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
    with pytest.raises(ValueError, match="best="):
        at.sync.Checkpoints(tmp_path).load("best")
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
