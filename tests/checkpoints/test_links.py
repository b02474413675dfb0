"""Nothing is written or removed through a link to another run's step."""

import os
import shutil

import pytest

from asyncio_tensors._io import Folder

from .states import order, save

STEP = "step-00000005"


@pytest.fixture
def other(tmp_path):
    def contents():
        return {each: each.read_bytes() for each in folder.rglob("*") if each.is_file()}

    save(folder := tmp_path / "other", 5)
    before = contents()
    yield folder
    assert contents() == before


@pytest.fixture(params=["folder", "short name", "files"])
def run(request, tmp_path, other):
    (run := tmp_path / "run").mkdir()
    if request.param == "files":
        shutil.copytree(other, run, copy_function=os.symlink, dirs_exist_ok=True)
    else:
        (run / (STEP if request.param == "folder" else "step-5")).symlink_to(other / STEP)
    return run


def test_keep_removes_only_the_link(run):
    save(run, 6, keep=1)
    assert sorted(os.listdir(run)) == [".last-commit", "step-00000006"]


def test_saving_the_step_again_replaces_the_link(run):
    save(run, 4, 5)
    assert order(run) == [4, 5]
    assert sorted(os.listdir(run)) == [".last-commit", "step-00000004", STEP]
    assert not any(each.is_symlink() for each in run.rglob("*"))


def test_a_save_that_fails_leaves_the_link(run, monkeypatch):
    async def fail(*args):
        raise OSError("no space")

    before = sorted(run.rglob("*"))
    monkeypatch.setattr(Folder, "put", fail)
    with pytest.raises(OSError, match="no space"):
        save(run, 5)
    assert (order(run), sorted(run.rglob("*"))) == ([5], before)
