"""The core's CRC-32, against zlib's."""

import zlib

import numpy as np
import pytest

from asyncio_tensors._native import crc32, crc_join

from .processors import CRC, WIDE_CRC, without

DATA = np.random.default_rng(0).bytes(1 << 20)


@pytest.mark.parametrize("lacking", [0, WIDE_CRC, CRC], ids=["best", "narrow", "portable"])
def test_every_length_and_alignment(lacking):
    with without(lacking):
        for length in [*range(530), 49_151, 49_152, 49_153, 100_001, 1_000_003]:
            for start in range(33) if length < 530 else (0, 1):
                piece, seed = memoryview(DATA)[start : start + length], start * 0x07654321
                assert crc32(piece, seed) == zlib.crc32(piece, seed), (start, length)


@pytest.mark.parametrize(
    "data",
    [
        b"",
        b"abc",
        bytearray(),
        bytearray(b"abc"),
        np.arange(6).reshape(2, 3).data,
        np.ones((2, 0)).data,
    ],
)
def test_any_packed_buffer(data):
    assert crc32(data) == zlib.crc32(data)
    assert crc32(data, 7) == zlib.crc32(data, 7)


@pytest.mark.parametrize("writable", [False, True])
def test_a_strided_buffer_is_refused(writable):
    with pytest.raises((BufferError, TypeError, ValueError), match="contiguous"):
        crc32(memoryview(bytearray(8) if writable else bytes(8))[::-2])


@pytest.mark.parametrize("split", [0, 1, 7, 4096, 777_777, len(DATA) - 1, len(DATA)])
def test_joining(split):
    first, second = zlib.crc32(DATA[:split]), zlib.crc32(DATA[split:])
    assert crc_join(first, second, len(DATA) - split) == zlib.crc32(DATA)


def test_joining_lengths_past_32_bits():
    for bits in range(19, 63):
        half = (1 << bits) + 5
        assert crc_join(123, 0, 2 * half) == crc_join(crc_join(123, 0, half), 0, half)
