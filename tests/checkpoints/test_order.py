"""A folder's steps go by the order of their commits."""

import os
import shutil
import time
from collections import Counter
from pathlib import Path

import pytest

import asyncio_tensors as at
from asyncio_tensors._checkpoints.steps import Step

from .states import MANIFEST, order, save

VERSION_1 = Path(__file__).with_name("version_1") / "step-00000007"


@pytest.fixture(params=["forwards", "backwards"])
def clock(request, monkeypatch):
    if request.param == "backwards":
        ticks = iter(range(10**18, 0, -(10**12)))
        monkeypatch.setattr(time, "time_ns", lambda: next(ticks))


def folder_of(run, step):
    return run / f"step-{step:08}"


def test_after_a_rollback_the_last_commit_is_resumed_and_kept(tmp_path, clock):
    save(tmp_path, 100, 200, keep=3)
    save(tmp_path, 110, keep=3)
    assert order(tmp_path) == [100, 200, 110]
    save(tmp_path, 100)
    assert order(tmp_path) == [200, 110, 100]
    save(tmp_path, 120, keep=2)
    assert order(tmp_path) == [100, 120]


@pytest.mark.parametrize("counter", ["copied", "left out", "stale", "empty"])
def test_a_copy_resumes_from_the_same_step_and_goes_on(tmp_path, clock, counter):
    save(run := tmp_path / "run", 100)
    stale = (run / ".last-commit").read_bytes()
    save(run, 300, 200, 110)
    shutil.copytree(run, copy := tmp_path / "copy", copy_function=shutil.copyfile)
    if counter == "left out":
        (copy / ".last-commit").unlink()
    elif counter != "copied":
        (copy / ".last-commit").write_bytes(stale * (counter == "stale"))
    with at.sync.Checkpoints(copy) as checkpoints:
        if counter == "stale":
            assert checkpoints.load()["step"] == 110
        checkpoints.save(120, at.sync.Checkpoints(run).load() | {"step": 120})
    assert at.sync.Checkpoints(copy).steps() == [100, 300, 200, 110, 120]


def test_steps_from_two_folders_fall_in_the_order_of_time(tmp_path):
    save(tmp_path / "a", 1, 2, 9)
    save(tmp_path / "b", 3)
    shutil.copytree(tmp_path / "b", tmp_path / "a", dirs_exist_ok=True)
    assert order(tmp_path / "a") == [1, 2, 9, 3]


def test_steps_that_the_user_deletes_are_neither_resumed_nor_counted(tmp_path, clock):
    with at.sync.Checkpoints(tmp_path, keep=4) as checkpoints:
        for step in (9, 1, 3, 2):
            checkpoints.save(step, step)
        checkpoints.wait()
        for step in (2, 3):
            shutil.rmtree(folder_of(tmp_path, step))
        assert checkpoints.load() == 1
        checkpoints.save(4, 4)
        checkpoints.wait()
        assert checkpoints.steps() == [9, 1, 4]


def test_keep_sees_what_another_writer_has_saved_again(tmp_path, clock):
    with at.sync.Checkpoints(tmp_path, keep=2) as checkpoints:
        for step in (1, 2):
            checkpoints.save(step, step)
        checkpoints.wait()
        save(tmp_path, 1)
        checkpoints.save(3, 3)
    assert at.sync.Checkpoints(tmp_path).steps() == [1, 3]


def test_steps_of_version_1_come_first_in_the_order_of_their_numbers(tmp_path):
    for name in ("step-00000200", "step-30", "step-00000100"):
        shutil.copytree(VERSION_1, tmp_path / name)
    assert at.sync.Checkpoints(tmp_path).steps() == [30, 100, 200]
    save(tmp_path, 110, 30)
    assert order(tmp_path) == [100, 200, 110, 30]
    save(tmp_path, 40, keep=4)
    assert order(tmp_path) == [200, 110, 30, 40]


def test_a_damaged_manifest_is_never_passed_over_if_it_may_be_the_last(tmp_path):
    save(tmp_path, 100, 200, 110)
    (folder_of(tmp_path, 110) / MANIFEST).write_bytes(b"")
    with pytest.raises(at.FormatError, match="step 110 is damaged, and step 200 is the one before"):
        order(tmp_path)
    save(tmp_path, 50, keep=2)
    assert order(tmp_path) == [110, 200, 50]


@pytest.mark.parametrize("damaged", [1, 2])
def test_a_damaged_manifest_of_version_1_goes_by_its_number(tmp_path, damaged):
    for step in (1, 2):
        shutil.copytree(VERSION_1, folder_of(tmp_path, step))
    (folder_of(tmp_path, damaged) / MANIFEST).write_bytes(b"")
    assert at.sync.Checkpoints(tmp_path).steps() == [1, 2]


def test_a_step_that_gives_way_while_the_folder_is_read_is_followed(tmp_path, monkeypatch):
    async def late(self, transfer, read=Step.head):
        if folder_of(tmp_path, 1).exists():
            folder_of(tmp_path, 1).rename(tmp_path / "gone")
            (tmp_path / "next").rename(folder_of(tmp_path, 2))
        return await read(self, transfer)

    save(tmp_path, 1, 2)
    folder_of(tmp_path, 2).rename(tmp_path / "next")
    monkeypatch.setattr(Step, "head", late)
    assert order(tmp_path) == [2]


def test_keep_removes_the_remains_of_earlier_saves(tmp_path):
    save(tmp_path, 1, 5)
    for step in (1, 5):
        (folder_of(tmp_path, step) / MANIFEST).unlink()
    save(tmp_path, 2, keep=3)
    assert sorted(path.name[-1] for path in tmp_path.glob("step-*")) == ["2", "5"]


def test_a_save_looks_at_no_other_step_and_keep_reads_each_once(tmp_path, monkeypatch):
    def counted(name, real):
        def call(path, *args, **options):
            calls[name] += "step-0000001" in str(path) or (name, path) == ("listdir", str(tmp_path))
            return real(path, *args, **options)

        return call

    save(tmp_path, *range(10, 20))
    calls = Counter()
    for name in ("listdir", "stat", "open"):
        monkeypatch.setattr(os, name, counted(name, getattr(os, name)))
    save(tmp_path, 20, 21)
    assert not calls.total()
    save(tmp_path, 22, 23, 24, keep=100)
    assert calls["open"] == 10
