"""States to save, and ways to look at a folder of steps."""

import os
import warnings
from collections import Counter, OrderedDict

import ml_dtypes
import numpy as np
from numpy.testing import assert_array_equal

import asyncio_tensors as at

MANIFEST = "checkpoint.tensors.json"


def everything():
    tied = np.arange(6, dtype="f4").reshape(2, 3)
    return {
        "model": OrderedDict(embed=tied, head=tied, turned=tied.T),
        7: [None, True, -(2**200), 2**53, 1.0, -0.0, float("nan"), -float("inf"), b"\0\xff"],
        "7": ("名\ud800", (), [], {}, Counter({3: 1}), {"dict": [], "tensor": "x"}),
        "a/b": np.ones(2, ml_dtypes.bfloat16),
        "a": {"b": np.zeros((0, 3), "i2"), "\ud800": np.array(5, "u1")},
        "__metadata__": [np.float32(1.5), np.float64(2), np.array([1j]), np.array(["é"])],
        "odd": [np.array([1, 2], ">u2"), np.array([3], "M8[s]"), np.array([True])],
    }


def assert_same(found, expected):
    assert type(found) is type(expected)
    if isinstance(expected, dict):
        assert list(found) == list(expected)
        assert_same(list(found.values()), list(expected.values()))
    elif isinstance(expected, (list, tuple)):
        for pair in zip(found, expected, strict=True):
            assert_same(*pair)
    elif isinstance(expected, np.ndarray):
        assert_array_equal(found, expected, strict=True)
    else:
        assert repr(found) == repr(expected)


def numbered(step, size=1000):
    return {"step": step, "w": np.full(size, step, "f4"), "b": np.full(3, step)}


def tiles(folder):
    return sorted(folder.rglob("*.safetensors"))


def save(folder, *steps, **options):
    """As one run of a job does."""
    with at.sync.Checkpoints(folder, **options) as checkpoints:
        for step in steps:
            checkpoints.save(step, numbered(step, 2))


def scored(folder, losses, **options):
    """Each save is a run of its own, so that it knows only what the folder says."""
    for step, loss in losses.items():
        with at.sync.Checkpoints(folder, **{"best": "loss"} | options) as checkpoints:
            checkpoints.save(step, numbered(step, 2), None if loss is None else {"loss": loss})


def order(folder, **options):
    """The steps, once it is seen that the last is the one to be resumed."""
    with at.sync.Checkpoints(folder, **options) as checkpoints:
        steps = checkpoints.steps()
        assert_same(checkpoints.load(), numbered(steps[-1], 2))
    return steps


def a_child_sees(array):
    """Whether a forked child finds anything but zeros in it."""
    with warnings.catch_warnings(action="ignore"):  # of a fork with threads
        if not (child := os.fork()):
            os._exit(int(array.any()))
    return bool(os.waitpid(child, 0)[1])
