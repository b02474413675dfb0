"""Checkpoints of JAX's arrays. They run in a child, since JAX's threads do not survive a fork."""

from importlib.util import find_spec
from pathlib import Path

import pytest

from ..support.children import python


@pytest.mark.skipif(find_spec("optax") is None, reason="optax is not installed")
def test_an_optax_state_resumes_bit_for_bit_and_arrays_come_back_as_they_were(tmp_path):
    result = python(Path(__file__).with_name("jax_states.py"), tmp_path, text=True)
    assert result.returncode == 0, result.stderr
