"""Public objects go by their public names."""

import copy
import inspect
import pickle

import numpy as np
import pytest

import asyncio_tensors as at
from asyncio_tensors import testing
from asyncio_tensors._core import modules as extras

from ..support.arrays import npy


def test_pickles_name_no_private_module():
    values = [at.TensorSpec("w", "f4", 2), at.Limits(), at.get_device("cpu:1"), at.sync.load]
    for value in [*values, at.ProactorPool().stats()]:
        pickled = pickle.dumps(value)
        assert b"asyncio_tensors._" not in pickled
        assert pickle.loads(pickled) == value


def test_a_copied_device_is_the_same_device():
    device = at.get_device("cpu:0")
    assert copy.deepcopy(device) == device
    assert repr(device) == "<asyncio_tensors.Device cpu:0>"


def test_a_pickled_simulated_device_keeps_its_rate():
    device = pickle.loads(pickle.dumps(testing.SimulatedDevice(bytes_per_second=4)))
    assert device._backend.book(8, 0) == 2


@pytest.mark.anyio
async def test_a_handle_shows_its_name_and_state():
    reader = at.open_reader(npy(np.arange(3)))
    assert repr(reader) == "<asyncio_tensors.Reader, not yet open>"
    async with reader:
        assert repr(reader) == "<asyncio_tensors.Reader, open>"
    assert repr(reader) == "<asyncio_tensors.Reader, closed>"


def test_a_blocking_handle_speaks_of_itself():
    archive = at.sync.open_archive(b"")
    assert repr(archive) == "<asyncio_tensors.sync.Archive, not yet open>"
    assert inspect.signature(at.sync.open_archive).return_annotation is at.sync.Archive
    with pytest.raises(RuntimeError, match="enter it with `with`"):
        archive.read("w")


@pytest.mark.parametrize(("kind", "way"), [(at.Device, "get_device"), (at.FileStream, "open")])
def test_a_class_that_is_not_called_says_what_to_call(kind, way):
    with pytest.raises(TypeError, match=way):
        kind("cuda:0")


def test_a_missing_extra_can_be_installed_outside_a_checkout(monkeypatch):
    lines = ["numpy>=2", "left>=1; extra == 'hdf5'", 'right; (os_name > "") and extra == "hdf5"']
    monkeypatch.setattr("importlib.metadata.requires", lambda name: [*lines, "x; extra == 'hf'"])
    with pytest.raises(ModuleNotFoundError, match=r'run: pip install "left>=1" "right" \(or in'):
        extras.require("no_such_module", "hdf5", "HDF5")
