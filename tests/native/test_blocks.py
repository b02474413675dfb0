"""The cache of blocks. tests/runtime/test_host_memory.py has what results may rely on."""

import gc
import random
from mmap import PAGESIZE

import numpy as np
import pytest

from asyncio_tensors._native import Block, trim_blocks

ROOMY = 1 << 30


@pytest.fixture(autouse=True)
def empty_cache():
    gc.collect()
    trim_blocks()


def test_free_neighbours_are_merged():
    blocks = [Block(PAGESIZE, ROOMY) for _ in range(4)]
    first = blocks[0].address
    blocks[0] = blocks[2] = blocks[1] = None
    assert Block(3 * PAGESIZE, ROOMY).address == first


def test_the_smallest_free_block_that_fits_is_taken():
    blocks = [Block(pages * PAGESIZE, ROOMY) for pages in (9, 1, 3, 1, 5, 1)]
    smallest = blocks[2].address
    del blocks[::2]
    assert Block(2 * PAGESIZE, ROOMY).address == smallest


def test_the_number_of_free_blocks_is_bounded():
    blocks = [Block(PAGESIZE, ROOMY) for _ in range(4000)]
    del blocks[::2]
    assert 1000 <= trim_blocks() // PAGESIZE <= 1024


def test_a_block_that_cannot_be_mapped_has_no_address():
    assert Block(1 << 60, ROOMY).address == 0


@pytest.mark.parametrize("pages", [0, 5, 200])
def test_blocks_keep_their_values_whatever_the_size_of_the_cache(pages):
    rng, kept = random.Random(pages), {}
    for step in range(1500):
        array = np.asarray(Block(rng.randrange(1, 20 * PAGESIZE), pages * PAGESIZE))
        array[:] = step % 251
        old, mark = kept.get(place := rng.randrange(30), (array, step % 251))
        assert (old == mark).all()
        kept[place] = array, step % 251
    assert trim_blocks() <= pages * PAGESIZE
