"""Steps that releases have stored, and steps that are written here as the manual describes."""

import json
import shutil
import zlib
from collections import Counter, OrderedDict
from pathlib import Path

import numpy as np
import pytest

import asyncio_tensors as at

from .states import MANIFEST, assert_same, everything, numbered, save, tiles

HERE = Path(__file__).parent
"""Each version's folder holds `everything()` as step 7. Every later release must open them."""

ARRAY = {"tensor": "w", "kind": "numpy", "device": "cpu"}
W = numbered(1, 2)["w"]


def typed(kind, value, **more):
    return {"type": kind, "value": value, **more}


TYPED = [
    (typed("stateful", {"ordered_dict": [["w", ARRAY]]}), OrderedDict(w=W)),
    (typed("named_tuple", {"tuple": [3, ARRAY]}, fields=["count", "mean"]), (3, W)),
    (typed("dataclass", {"dict": [["rate", 0.5]]}, **{"class": "os.system"}), {"rate": 0.5}),
    (typed("enum", "lora", name="LORA"), "lora"),
    (typed("path", "runs/a"), "runs/a"),
    (typed("dtype", "bfloat16", framework="torch"), "bfloat16"),
    (typed("jax", ARRAY), W),
    (typed("subclass", {"tuple": [2, 3]}, **{"class": "torch.Size"}), (2, 3)),
    (typed("one that is yet to come", typed("path", "x"), more=[1]), "x"),
    (
        {"counter": [[50.0, 1], [{"float": "inf"}, 2], [typed("numpy_scalar", 7, dtype="<i8"), 3]]},
        Counter({50.0: 1, float("inf"): 2, 7: 3}),
    ),
    (
        {"dict": [[None, 0], [True, 1], [{"tuple": [1, "a"]}, 2], [typed("enum", "k"), 3]]},
        {None: 0, True: 1, (1, "a"): 2, "k": 3},
    ),
]


def rewrite(step, **changes):
    found = json.loads((step / MANIFEST).read_bytes()) | changes
    body = json.dumps({key: found.pop(key) for key in ("tensors", "state", "dcp")})[1:].encode()
    del found["head_crc32"]
    line = json.dumps(found | {"body_crc32": zlib.crc32(body)})[:-1].encode() + b", "
    (step / MANIFEST).write_bytes(line + b'"head_crc32": %d,\n' % zlib.crc32(line) + body)


@pytest.fixture
def step(tmp_path):
    save(tmp_path, 1)
    return tmp_path / "step-00000001"


@pytest.mark.parametrize("version", [1, 2])
def test_each_version_opens(version):
    assert_same(at.sync.Checkpoints(HERE / f"version_{version}").load(7), everything())


def test_the_stored_step_of_typed_values_and_metrics_opens():
    assert_same(at.sync.Checkpoints(HERE / "version_2").load(), [plain for _, plain in TYPED])
    assert at.sync.Checkpoints(HERE / "version_2").steps() == [7, 1]


@pytest.mark.parametrize("version", [1, 2])
def test_a_later_version_is_refused(tmp_path, version):
    shutil.copytree(HERE / f"version_{version}" / "step-00000007", step := tmp_path / "step")
    (step / MANIFEST).write_text(
        json.dumps(json.loads((step / MANIFEST).read_text()) | {"version": 3})
    )
    with pytest.raises(at.FormatError, match="version 3"):
        at.sync.load_dict(step)


@pytest.mark.parametrize(("node", "plain"), TYPED)
def test_a_typed_value_comes_back_as_the_plain_one_that_it_holds(step, node, plain):
    rewrite(step, state=[node])
    assert_same(at.sync.Checkpoints(step.parent).load(), [plain])


def test_an_array_in_a_typed_value_fills_out(step):
    rewrite(step, state=typed("named_tuple", {"tuple": [3, typed("jax", ARRAY)]}))
    at.sync.Checkpoints(step.parent).load(out=(0, out := np.zeros(2, "f4")))
    assert_same(out, W)


@pytest.mark.parametrize("pairs", [[[1, 0], [typed("enum", 1), 0]], [[ARRAY, 0]], [[[], 0]]])
def test_keys_that_would_lose_a_value_are_damage(step, pairs):
    rewrite(step, state={"dict": pairs})
    with pytest.raises(at.FormatError, match="state is damaged"):
        at.sync.Checkpoints(step.parent).load()


@pytest.mark.parametrize("count", [1, 1000])
def test_metrics_of_any_length_leave_a_step_in_its_place(step, count):
    save(step.parent, 9, 1)
    rewrite(step, metrics={f"loss/{each}": {"float": "nan"} for each in range(count)})
    assert at.sync.Checkpoints(step.parent).steps() == [9, 1]
    assert_same(at.sync.Checkpoints(step.parent).load(), numbered(1, 2))


@pytest.mark.parametrize(
    "change", [{"commit": 0}, {"commit": "1"}, {"commit": 2**53}, {"metrics": 1}]
)
def test_a_head_that_breaks_the_rules_is_damage(step, change):
    rewrite(step, **change)
    with pytest.raises(at.FormatError, match="step 1 is damaged"):
        at.sync.Checkpoints(step.parent).load()


def test_a_recorded_rule_chooses_the_best_step(step):
    rewrite(step, metrics={"acc": 0.9}, best={"metric": "acc", "mode": "max"})
    with at.sync.Checkpoints(step.parent, keep=1) as checkpoints:
        checkpoints.save(2, None, {"acc": 0.1})
        assert_same(checkpoints.load("best"), numbered(1, 2))


def test_bytes_after_a_files_last_tensor_do_not_matter(step):
    [path] = tiles(step)
    path.write_bytes(path.read_bytes() * 2)
    assert_same(at.sync.Checkpoints(step.parent).load(), numbered(1, 2))
    assert_same(at.sync.load(step, "w"), W)


def test_packed_bytes_keep_their_type_or_are_refused(tmp_path):
    def packed(name):
        return (
            np.arange(6, dtype="u1").reshape(2, 3).view(np.dtype("u1", metadata={"packed": name}))
        )

    with at.sync.Checkpoints(tmp_path) as checkpoints:
        checkpoints.save(1, {"w": packed("F4")})
        found = checkpoints.load()["w"]
        assert found.dtype.metadata == {"packed": "F4"}
        with pytest.raises(TypeError, match="packed as Q4_K"):
            checkpoints.save(2, {"w": packed("Q4_K")})
    assert_same(found, packed("F4"))
    with at.sync.open_archive(tmp_path / "step-00000001") as archive:
        assert archive.packed == {"w": "F4"}
