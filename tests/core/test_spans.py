import numpy as np
import pytest

from asyncio_tensors._core.buffers import byte_view, drop_bytes
from asyncio_tensors._core.spans import Span
from asyncio_tensors._native import copy_on_host

from ..support.arrays import assert_same, noise, random_array


def test_blocks_cover_any_range_of_any_array_in_order():
    rng = np.random.default_rng(0)
    for _ in range(300):
        array = random_array(rng, most=2000)
        start, stop = sorted(map(int, rng.integers(array.nbytes + 1, size=2)))
        for span in Span.of(array), Span.of(array).merged():
            blocks = list(span.blocks(start, stop))
            assert b"".join(b.array().tobytes() for b in blocks) == array.tobytes()[start:stop]
            assert len(blocks) <= 2 * len(span.shape)


def test_a_copy_between_any_strides_keeps_every_bit():
    rng = np.random.default_rng(1)
    for _ in range(300):
        source = random_array(rng, most=2000)
        target = np.zeros(source.shape, source.dtype, order=rng.choice(["C", "F"]))
        copy_on_host(Span.of(target), Span.of(source))
        assert_same(target, source)


@pytest.mark.parametrize(("dtype", "unit"), [("i2", 2), ("f4", 4), ("u8", 8), ("c8", 4)])
def test_a_swapped_span_is_the_other_byte_order(dtype, unit):
    source = noise((5, 4), dtype)[:, ::2]
    target = np.zeros(source.shape, dtype)
    swapped = Span.of(source).swapped(unit)
    copy_on_host(Span.of(target).packed(0, swapped.shape), swapped)
    assert_same(target, source.byteswap())


def test_overlap_counts_reversed_views_and_not_neighbours():
    array = np.arange(10)
    assert Span.of(array[5::-1]).may_overlap(Span.of(array[:1]))
    assert not Span.of(array[4::-1]).may_overlap(Span.of(array[5:]))
    assert not Span.of(array[2:2]).may_overlap(Span.of(array))


@pytest.mark.parametrize("count", range(7))
def test_dropping_bytes_from_a_list_of_buffers(count):
    views = [memoryview(piece) for piece in (b"ab", b"", b"c", b"def")]
    drop_bytes(views, count)
    assert b"".join(views) == b"abcdef"[count:]


def test_only_plain_contiguous_memory_is_a_buffer():
    assert bytes(byte_view(np.ones(1, "bfloat16"))) == b"\x80\x3f"
    with pytest.raises(ValueError, match="contiguous"):
        byte_view(np.arange(4)[::2])
    with pytest.raises(TypeError, match="objects"):
        byte_view(np.array([None]))
    with pytest.raises(TypeError, match="read-only"):
        byte_view(b"a", writable=True)
