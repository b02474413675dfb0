"""The files of `tensor_golden`. test_plugin.py runs the fixture itself."""

from pathlib import Path

import numpy as np
import pytest

import asyncio_tensors as at
from asyncio_tensors.testing._snapshots import Snapshots
from asyncio_tensors.testing._values import Sparse

STORED = Path(__file__).with_name("stored")
ROWS = at.Ragged(np.arange(6).astype("int4"), [1, 3, 3, 6])
VERSIONS = {
    1: {"a": np.arange(3, dtype="f4")},
    2: {"a": [np.array(["x", "yz"]), None, "text"], "b": {1: 0.5}},
    3: at.Message(
        {
            "rows": ROWS,
            "text": np.array([["名", ""]], "T"),
            "sparse": Sparse((2, 3), np.array([[1, 2]]), np.float32([4])),
            "state": [b"\0\xff", 1 << 100],
        },
        {"k": "v"},
    ),
}


def compare(path, value, updates=None):
    Snapshots(lambda name: path, updates=updates)(value)


@pytest.mark.parametrize("version", VERSIONS)
def test_a_stored_file_of_each_version(version):
    compare(STORED / f"version_{version}.safetensors", VERSIONS[version])


def check_round_trip(folder, value, other, message):
    compare(path := folder / "golden.safetensors", value, updates=folder)
    compare(path, value)
    with pytest.raises(AssertionError, match=message):
        compare(path, other)


@pytest.mark.parametrize(
    ("value", "other", "message"),
    [
        (ROWS, at.Ragged(ROWS.values, [1, 2, 3, 6]), "rows differ in length"),
        (ROWS[:0], ROWS, "the count of rows is 3, expected 0"),
        (np.array("a", "T"), np.array("b", "T"), "is 'b', expected 'a'"),
        (np.empty((0, 2), "T"), np.empty((0, 3), "T"), "the shape is"),
        (at.Message({"x": np.ones(1)}), at.Message({"x": np.ones(1)}, {"k": ""}), "unexpected 'k'"),
        (at.Message({"x": np.ones(1)}, {"k": "v"}), {"x": np.ones(1)}, "metadata: missing 'k'"),
        (np.array(["a\0b"], "T"), np.array(["a\0c"], "T"), "1 of 1 text"),
        (["a", "b"], np.array(["a", "c"], "T"), "found 'c', expected 'b'"),
        (ROWS, [*ROWS[:2]], "missing 'arr_2'"),
        ({"map": b""}, {"map": b"a"}, "found b'a', expected b''"),
    ],
)
def test_what_is_written_matches_only_itself(tmp_path, value, other, message):
    check_round_trip(tmp_path, value, other, message)


@pytest.mark.parametrize("count", [0, 1, 2])
@pytest.mark.parametrize("whole", [ROWS, np.array(["a", "b"], "T"), np.array([["a"], ["b"]], "T")])
def test_rows_match_their_list(tmp_path, whole, count):
    whole = whole[:count]
    rows = [*whole] if isinstance(whole, at.Ragged) else whole.tolist()
    for case, (stored, actual) in enumerate(
        [(whole, rows), (rows, whole), ([whole], [rows]), ([rows], [whole])]
    ):
        compare(path := tmp_path / f"{case}.safetensors", stored, updates=tmp_path)
        compare(path, actual)


def test_a_sparse_tensor_is_stored_sparse(tmp_path):
    torch = pytest.importorskip("torch")

    def vast(value):
        tensor = torch.sparse_coo_tensor([[7]], [value], [10**12], check_invariants=True)
        return {"sparse": tensor, "conjugated": torch.tensor(1j).conj()}

    check_round_trip(tmp_path, vast(1.0), vast(2.0), r"at \[7\], is 2.0, expected 1.0")
