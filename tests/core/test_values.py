"""The small public types."""

import dataclasses
import pickle

import numpy as np
import pytest

import asyncio_tensors as at


def test_a_spec_is_a_frozen_value():
    spec = at.TensorSpec("w", "bfloat16", [np.int64(2), 3])
    assert (spec.dtype.name, spec.shape, spec.nbytes) == ("bfloat16", (2, 3), 12)
    assert {spec} == {pickle.loads(pickle.dumps(spec))}
    with pytest.raises(dataclasses.FrozenInstanceError):
        spec.name = "x"


def test_a_subarray_dtype_becomes_axes():
    assert at.TensorSpec("w", ("f4", (3,)), 2) == at.TensorSpec("w", "f4", (2, 3))


@pytest.mark.parametrize(
    ("arguments", "error"),
    [
        ((1, "f4", ()), TypeError),
        (("w", "nonsense", ()), TypeError),
        (("w", "f4", (1.5,)), TypeError),
        (("w", "f4", (-1,)), ValueError),
    ],
)
def test_a_bad_spec_is_refused(arguments, error):
    with pytest.raises(error):
        at.TensorSpec(*arguments)


@pytest.mark.parametrize("name", ["max_header_bytes", "max_tensor_bytes", "max_tensors"])
@pytest.mark.parametrize(("value", "error"), [(-1, ValueError), ("1", TypeError)])
def test_a_bad_limit_is_named(name, value, error):
    with pytest.raises(error, match=name):
        at.Limits(**{name: value})


@pytest.mark.parametrize(
    ("error", "base"),
    [
        (at.FormatError, ValueError),
        (at.TruncatedError, at.FormatError),
        (at.ChecksumError, at.FormatError),
        (at.EndOfTensors, EOFError),
        (at.LimitError, Exception),
        (at.DeviceError, Exception),
        (at.SourceChangedError, Exception),
    ],
)
def test_errors_share_a_root_and_cross_processes(error, base):
    copy = pickle.loads(pickle.dumps(error("why")))
    assert (type(copy), str(copy)) == (error, "why")
    assert isinstance(copy, base)
    assert isinstance(copy, at.TensorIOError)
