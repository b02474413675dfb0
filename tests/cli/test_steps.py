"""`info` of a run and of a step, and `convert --subtree`."""

import json
import math
from pathlib import Path

import numpy as np
import pytest
import safetensors

import asyncio_tensors as at

STEP = "run/step-00000003"
TIED = np.arange(6, dtype="f4")
MODEL = {"embed": TIED, "none": np.ones(0), "nor": np.ones(0), "head": TIED}


@pytest.fixture(autouse=True)
def run(cli):
    state = {"model": MODEL, "model_ema": {"embed": -TIED}, "to": Path("a"), "seen": [*range(500)]}
    state["optimizer"] = {"groups": [{"betas": (0.9, math.inf), "m": TIED}], "blob": b"abc"}
    with at.sync.Checkpoints("run") as checkpoints:
        checkpoints.save(20, None, {"loss": math.nan})
        checkpoints.save(3, state, {"loss": 0.25, "top 1": 7})


def test_info_of_a_run_lists_its_steps_and_metrics(cli):
    assert cli("info", "run").succeeded().out.splitlines() == [
        "run, 2 steps, in the order of their commits",
        "step  folder         loss  top 1",
        "20    step-00000020  nan",
        "3     step-00000003  0.25  7",
    ]
    Path("run/step-00000020/checkpoint.tensors.json").write_text("{")
    assert "unreadable: the manifest of step 20" in cli("info", "run").out
    assert json.loads(cli("info", "run", "--json").out)["steps"] == [
        {"step": 20, "folder": "step-00000020", "metrics": None},
        {"step": 3, "folder": "step-00000003", "metrics": {"loss": 0.25, "top 1": 7}},
    ]
    cli("verify", "run").failed("is a run", "'step-00000003'")
    cli("info", "nothing").failed("No such file")


def test_info_of_a_step_lists_its_plain_values(cli):
    lines = cli("info", STEP).succeeded().out.splitlines()
    assert {"metric: loss = 0.25", "value: optimizer/groups/0/betas = (0.9, inf)"} <= set(lines)
    assert max(map(len, lines)) < 300
    assert json.loads(cli("info", STEP, "--json").out)["values"] == {
        "to": "a",
        "seen": [*range(500)],
        "optimizer/groups/0/betas": [0.9, "inf"],
        "optimizer/blob": "<3 bytes>",
    }


def test_a_subtree_goes_to_a_folder_with_tied_tensors_once(cli):
    done = cli("convert", STEP, "model-v1.5", "--subtree", "model", "--dtype", "float16")
    assert (done.status, "keep their stored names" in done.err) == (0, True)
    with safetensors.safe_open("model-v1.5/model.safetensors", "np") as file:
        assert set(file.keys()) == {"embed", "none", "nor"}
        assert (file.metadata()["head"], file.metadata()["format"]) == ("embed", "pt")
        np.testing.assert_array_equal(file.get_tensor("embed"), TIED.astype("f2"), strict=True)


def test_a_subtree_goes_to_a_file_which_has_all_names_if_it_cannot_note_ties(cli):
    cli("convert", STEP, "a.npz", "--subtree", "model/", "--exclude", "model/no*").succeeded()
    with np.load("a.npz") as file:
        assert list(file) == ["embed", "head"]


def test_a_subtree_of_dotted_names_keeps_its_text(cli):
    at.sync.save("a.safetensors", {"net.labels": np.array(["a", "bc"], "T"), "network": TIED})
    cli("convert", "a.safetensors", "b.safetensors", "--subtree", "net").succeeded()
    assert {k: v.tolist() for k, v in at.sync.load_dict("b.safetensors").items()} == {
        "labels": ["a", "bc"]
    }


def test_a_subtree_that_is_absent_or_holds_more_than_tensors_is_refused(cli):
    cli("convert", STEP, "out", "--subtree", "net").failed("under 'net'", "'model', 'model_ema'")
    cli("convert", STEP, "out", "--subtree=model", "--only=model_ema/*").failed("leave no tensor")
    cli("convert", STEP, "out", "--subtree", "optimizer").failed("optimizer/blob", "--allow-loss")
    assert not Path("out").exists()
    assert cli("convert", STEP, "out", "--subtree", "optimizer", "--allow-loss").status == 0
    assert list(at.sync.load_dict("out")) == ["groups/0/m"]
