"""What a power cut could leave, at every step of a save, of a save again, and of `keep`."""

import itertools
import time

import pytest

import asyncio_tensors as at

from ..support.disk import DONE, Disk, needs_model
from .states import assert_same, numbered, order, save, scored

pytestmark = needs_model


def replay(tmp_path, monkeypatch, write, saves, keep=None):
    """`write(folder, step, state)` makes each of these saves, as the clock runs backwards."""
    ticks = itertools.count(10**18, -(10**12))
    monkeypatch.setattr(time, "time_ns", lambda: next(ticks))
    (root := tmp_path / "disk").mkdir()
    with Disk(root) as disk:
        for count, step in enumerate(saves):
            if count == 1:  # as a save leaves it that is killed at once
                (root / "a" / "run" / f"step-{step:08}").mkdir(exist_ok=True)
            write(root / "a" / "run", step, numbered(count, 2))
            disk.mark(count)
    for cut in disk.cuts(tmp_path):
        acknowledged = len([each for each in cut.marks if isinstance(each, int)])
        with at.sync.Checkpoints(cut.folder / "a" / "run") as checkpoints:
            counts = []
            for step in checkpoints.steps():
                state = checkpoints.load(step)
                counts.append(count := int(state["b"][0]))
                assert saves[count] == step, cut
                assert_same(state["w"], numbered(count, 2)["w"])
            assert counts == sorted(counts), cut
            made = max(counts, default=-1) + 1
            assert made in (acknowledged, acknowledged + 1), cut
            latest = sorted({step: count for count, step in enumerate(saves[:made])}.values())
            assert set(counts) >= set(latest[-keep:] if keep else latest), cut
        with at.sync.Checkpoints(cut.folder / "a" / "run") as checkpoints:
            checkpoints.save(0, "next")
            assert checkpoints.load() == "next", cut


@pytest.mark.parametrize(
    ("saves", "options"),
    [([9, 9], {"snapshot_bytes": 64}), ([9, 5], {}), ([9, 5], {"keep": 1})],
    ids=["again", "another", "keep"],
)
def test_every_step_is_whole_and_the_last_that_was_acknowledged_is_resumed(
    tmp_path, monkeypatch, saves, options
):
    def write(folder, step, state):
        with at.sync.Checkpoints(folder, **options) as checkpoints:
            checkpoints.save(step, state)

    replay(tmp_path, monkeypatch, write, saves, options.get("keep"))


def test_the_best_step_gives_way_only_to_a_better_one_that_is_whole(tmp_path):
    (root := tmp_path / "disk").mkdir()
    scored(root, {1: 2.0, 2: 3.0})
    with Disk(root) as disk:
        scored(root, {3: 1.0}, keep=1)
    for cut in disk.cuts(tmp_path):
        best = at.sync.Checkpoints(cut.folder, best="loss").load("best")
        assert best["step"] in ((3,) if DONE in cut.marks else (1, 3)), cut


def test_a_removed_step_is_whole_or_gone_for_good(tmp_path):
    (root := tmp_path / "disk").mkdir()
    save(root, 1, 2)
    with Disk(root) as disk:
        at.sync.Checkpoints(root).remove(2)
    for cut in disk.cuts(tmp_path):
        assert order(cut.folder) in ([[1]] if DONE in cut.marks else [[1], [1, 2]]), cut
