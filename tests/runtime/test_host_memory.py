import numpy as np

import asyncio_tensors as at
from asyncio_tensors._runtime.memory import HUGE_PAGE, worth_rounding

from ..support.arrays import assert_all_same, noise

MIB = 1 << 20


def test_the_longest_tails_are_rounded_up_within_a_twentieth_of_the_whole():
    assert worth_rounding([3 * MIB]) == set()
    assert worth_rounding([21 * MIB]) == {0}
    assert worth_rounding([3 * MIB, 18 * MIB, 4 * MIB - 1, MIB]) == {0, 2}
    assert worth_rounding([100 * MIB + 4096, 100 * MIB]) == set()
    sizes = np.random.default_rng(0).integers(12 * MIB, size=500).tolist()
    waste = sum(-sizes[index] % HUGE_PAGE for index in worth_rounding(sizes))
    assert 0.049 * sum(sizes) < waste <= 0.05 * sum(sizes)


def test_rounded_arrays_have_their_own_shape_and_order(tmp_path):
    arrays = {"c": noise((1023, 1024), "f4"), "fortran": noise((1023, 1024), "f4", 1).T}
    np.savez(tmp_path / "a.npz", **arrays)
    loaded = at.sync.load_dict(tmp_path / "a.npz")
    assert_all_same(loaded, arrays)
    assert [array.base.nbytes for array in loaded.values()] == [4 * MIB] * 2
