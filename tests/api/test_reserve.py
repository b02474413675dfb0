"""`Writer.reserve`, where there is no shared memory."""

import io

import numpy as np
import pytest
import safetensors.numpy

import asyncio_tensors as at

from ..support.arrays import assert_all_same, npy

pytestmark = pytest.mark.anyio


async def test_it_works_with_specs_names_and_casts(tmp_path):
    specs = [at.TensorSpec("a", "f4", (2, 3)), at.TensorSpec("b", "f4", 400_000)]
    async with at.open_writer(tmp_path / "m.safetensors", specs=specs, dtype="f2") as writer:
        for spec in specs:
            async with writer.reserve(spec.shape, spec.dtype, spec.name) as array:
                array[...] = 1.5
            assert (array.dtype, array.flags.writeable) == (spec.dtype, False)
    expected = {spec.name: np.full(spec.shape, 1.5, "f2") for spec in specs}
    assert_all_same(safetensors.numpy.load_file(tmp_path / "m.safetensors"), expected)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ((3, object), TypeError, "Python objects"),
        ((-1, "f4"), ValueError, "dimension"),
        (((None, 2), "f4"), ValueError, "varies in length"),
        ((1000, "f4"), at.LimitError, "max_tensor_bytes"),
        ((3, "f4", "weight"), ValueError, "cannot store the name"),
    ],
)
async def test_what_cannot_be_written_is_refused_before_it_is_filled(arguments, error, message):
    async with at.open_writer(io.BytesIO(), limits=at.Limits(max_tensor_bytes=100)) as writer:
        with pytest.raises(error, match=message):
            writer.reserve(*arguments)
    with pytest.raises(ValueError, match="closed"):
        writer.reserve(3, "f4")


def test_a_blocking_writer_keeps_the_order_and_skips_a_block_that_fails(tmp_path):
    with at.sync.open_writer(tmp_path / "a.npy") as writer:
        for number in range(3):
            writer.write(np.full(2, number))
            with writer.reserve(2, int) as array:
                array[:] = -number
        with pytest.raises(KeyError), writer.reserve(2, int):
            raise KeyError
    assert not array.flags.writeable
    expected = [np.full(2, sign * number) for number in range(3) for sign in (1, -1)]
    assert (tmp_path / "a.npy").read_bytes() == npy(*expected)
