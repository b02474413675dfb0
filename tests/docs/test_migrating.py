"""Both sides of each row in docs/migrating.md are evaluated, as they are written there."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy

import asyncio_tensors as at
from asyncio_tensors.testing import assert_close

from .pages import ROOT, compiled, evaluate, table_rows

PAGE = ROOT / "docs" / "migrating.md"
ROWS = [[cell[0].content for cell in row] for row in table_rows(PAGE)]
X = np.arange(400, dtype=np.float32).reshape(100, 4)
Y = np.arange(100)
TENSORS = {"x": X, "y": Y}


@pytest.fixture
def inputs(tmp_path, monkeypatch):
    """The files and names that the rows use."""
    monkeypatch.chdir(tmp_path)
    np.save("x.npy", X)
    np.save("x2.npy", -X)
    np.savez("data.npz", **TENSORS)
    safetensors.numpy.save_file(TENSORS, "model.safetensors", {"step": "7"})
    with (
        safetensors.safe_open("model.safetensors", "np") as file,
        at.sync.open_archive("model.safetensors") as archive,
    ):
        yield {
            "at": at,
            "np": np,
            "safetensors": safetensors,
            "x": X,
            "tensors": TENSORS,
            "paths": ["x.npy", "x2.npy"],
            "raw": safetensors.numpy.save(TENSORS),
            "file": file,
            "archive": archive,
        }


def torch_inputs():
    torch = pytest.importorskip("torch")
    pytest.importorskip("safetensors.torch")
    model = torch.nn.Module()
    model.register_buffer("x", torch.zeros(100, 4))
    model.register_buffer("y", torch.zeros(100, dtype=torch.int64))
    return {
        "model": model,
        "DataLoader": torch.utils.data.DataLoader,
        "Subset": torch.utils.data.Subset,
        "rows": torch.utils.data.StackDataset(x=X, y=Y),
        "data": evaluate(compiled('await at.Dataset.scan("data.npz")', PAGE, "eval"), {"at": at}),
    }


def take_output():
    """What a call wrote, as the peer reads it."""
    (path,) = Path().glob("out.*")
    if path.suffix == ".npy":
        content = path.read_bytes()
    elif path.suffix == ".npz":
        with np.load(path) as file:
            content = dict(file), [member.compress_type for member in file.zip.infolist()]
    else:
        with safetensors.safe_open(path, "np") as file:
            content = safetensors.numpy.load_file(path), file.metadata()
    path.unlink()
    return content


def outcome(code, names):
    result = evaluate(compiled(code, PAGE, "eval"), names)
    if '"out.' in code:
        return take_output()
    if "load_model(" in code or "out=model" in code:
        return names["model"].state_dict()
    if "DataLoader" not in code and "iter_batches" not in code:
        return result
    batches = [{name: np.asarray(column) for name, column in batch.items()} for batch in result]
    if "shuffle=True" not in code:
        return batches
    x, y = (np.concatenate([batch[name] for batch in batches]) for name in "xy")
    assert not np.array_equal(y, Y)
    return {"x": x[y.argsort()], "y": np.sort(y), "sizes": [len(batch["y"]) for batch in batches]}


def assert_same(ours, theirs):
    if isinstance(theirs, Mapping):
        assert set(ours) == set(theirs)
        for key in theirs:
            assert_same(ours[key], theirs[key])
    elif isinstance(theirs, list | tuple):
        for pair in zip(ours, theirs, strict=True):
            assert_same(*pair)
    elif hasattr(theirs, "dtype"):
        assert isinstance(theirs, type(ours))
        assert_close(ours, theirs, rtol=0, atol=0)
    else:
        assert ours == theirs


@pytest.mark.parametrize(("theirs", "ours"), ROWS, ids=[row[0] for row in ROWS])
def test_both_sides_agree(theirs, ours, inputs):
    more = torch_inputs if "torch" in theirs or "DataLoader" in theirs else dict
    assert_same(outcome(ours, inputs | more()), outcome(theirs, inputs | more()))


def test_each_loop_has_a_new_order_on_both_sides(inputs):
    [row] = [row for row in ROWS if "shuffle=True" in row[0]]
    for code in row:
        loader = evaluate(compiled(code, PAGE, "eval"), inputs | torch_inputs())
        one, two = (np.concatenate([batch["y"] for batch in loader]).tolist() for _ in range(2))
        assert one != two
        assert sorted(one) == sorted(two) == Y.tolist()


def test_each_peer_has_rows():
    for peer in ("np.load", "safetensors", "DataLoader"):
        assert any(theirs.startswith(peer) for theirs, _ in ROWS)
