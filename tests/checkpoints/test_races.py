"""A load while another process saves with `keep`."""

import os
import shutil

import numpy as np
import pytest

import asyncio_tensors as at
from asyncio_tensors._checkpoints import checkpoints as module
from asyncio_tensors._io import LocalFolder
from asyncio_tensors._reading import sharded
from asyncio_tensors._runtime.pool import default_pool

pytestmark = pytest.mark.anyio


@pytest.fixture
def run(tmp_path):
    """It has step 1, and step 2 lies ready outside."""
    for step, folder in (1, "run"), (2, "next"):
        with at.sync.Checkpoints(tmp_path / folder) as checkpoints:
            checkpoints.save(step, {"x": np.full(3, step)})
    return tmp_path / "run"


def move_on(run):
    if (old := run / "step-00000001").exists():
        (run.parent / "next" / "step-00000002").rename(run / "step-00000002")
        shutil.rmtree(old)


@pytest.fixture(params=["manifest", "index", "tiles"])
def racing(request, run, monkeypatch):
    """Step 2 replaces step 1 just before a load opens that."""
    owner, name = {
        "manifest": (module.Restore, "run"),
        "index": (module.Restore, "_read"),
        "tiles": (sharded, "_open_shard"),
    }[request.param]
    real = getattr(owner, name)

    async def late(*arguments):
        await default_pool().choose(None).offload(move_on, run)
        return await real(*arguments)

    monkeypatch.setattr(owner, name, late)


async def test_the_last_step_is_chosen_again(run, racing):
    async with at.Checkpoints(run) as checkpoints:
        state = await checkpoints.load(out={"x": (out := np.zeros(3, int))})
    assert state["x"] is out
    assert out.tolist() == [2, 2, 2]


async def test_a_step_that_was_asked_for_is_said_to_be_removed(run, racing):
    async with at.Checkpoints(run) as checkpoints:
        with pytest.raises(FileNotFoundError, match=r"step 1 was removed during the load.*keep"):
            await checkpoints.load(1)


async def test_a_folder_is_not_taken_for_empty_between_two_steps(run, monkeypatch):
    def listed(folder):
        names = os.listdir(folder.where)
        move_on(run)
        return names

    monkeypatch.setattr(LocalFolder, "_names", listed)
    async with at.Checkpoints(run) as checkpoints:
        assert await checkpoints.steps() == [2]


async def test_a_load_that_is_always_overtaken_ends(run, monkeypatch):
    async def overtaken(*_):
        raise at.SourceChangedError("it was replaced")

    monkeypatch.setattr(module.Restore, "run", overtaken)
    monkeypatch.setattr(module, "_ATTEMPTS", 3)
    async with at.Checkpoints(run) as checkpoints:
        with pytest.raises(at.SourceChangedError, match="larger `keep`"):
            await checkpoints.load()
