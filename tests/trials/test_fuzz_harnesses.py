"""The harnesses run without atheris, so that they cannot rot."""

import importlib
import random

import numpy as np
import pytest

import asyncio_tensors as at
from trials.fuzz import PARSERS, common

pytest.importorskip("safetensors")


@pytest.fixture(params=PARSERS)
def harness(request):
    return importlib.import_module(f"trials.fuzz.{request.param}")


@pytest.fixture
def loop_is_never_blocked():
    """The harnesses block on purpose."""


def test_every_seed_is_accepted(harness):
    assert {harness.check(seed) for seed in harness.seeds()} == {True}


@pytest.mark.slow
def test_mutants_are_read_rightly_or_refused(harness):
    choice, seeds = random.Random(0), harness.seeds()

    def bytewise(part):
        start = choice.randrange(len(part) + 1)
        return part[:start] + choice.randbytes(1) + part[start + 1 :]

    mutants = [harness.mutate(choice.choice(seeds), bytewise, choice) for _ in range(150)]
    assert set(map(harness.check, mutants)) == {True, False}


@pytest.mark.parametrize("parser", [each for each in PARSERS if each != "kserve"])
def test_a_harness_notices_wrong_values(parser, monkeypatch):
    def reversing(*args, **kwargs):
        loaded = load_dict(*args, **kwargs).items()
        return {name: array[::-1] for name, array in loaded if isinstance(array, np.ndarray)}

    harness, load_dict = importlib.import_module(f"trials.fuzz.{parser}"), at.sync.load_dict
    seed = harness.seeds()[0]
    monkeypatch.setattr(common.at.sync, "load_dict", reversing)
    with pytest.raises(AssertionError):
        harness.check(seed)


def test_the_files_that_the_hdf5_harness_damages_are_whole():
    pytest.importorskip("h5py")
    harness = importlib.import_module("trials.fuzz.hdf5")
    for data in harness.seeds().values():
        assert common.loaded(data, "hdf5")
        assert harness.damages(data, [1])
