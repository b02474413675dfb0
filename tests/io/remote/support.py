import io
import traceback
from contextlib import asynccontextmanager

import anyio
import numpy as np
import safetensors.numpy

from asyncio_tensors._io import Access
from asyncio_tensors._io.remote import open_url
from asyncio_tensors._runtime.pool import default_pool

KIB, MIB = 1 << 10, 1 << 20
SECRET = "s3cr3t" + "-do-not-show"


def noise(nbytes, seed=0):
    return np.random.default_rng(seed).integers(0, 256, nbytes, np.uint8)


def npy(*arrays):
    file = io.BytesIO()
    for array in arrays:
        np.save(file, array)
    return file.getvalue()


def checkpoint(seed=0):
    """Tensors, large enough for several requests at once, and their safetensors file."""
    tensors = {
        "big": noise(9 * MIB, seed).view(np.int32).reshape(-1, 1024),
        "empty": np.zeros((0, 3), np.float32),
        **{f"small.{i}": noise(1000 + i, seed + i) for i in range(20)},
    }
    return tensors, safetensors.numpy.save(tensors)


@asynccontextmanager
async def opened(url, **storage_options):
    source = await open_url(url, Access(None, storage_options), default_pool().choose())
    try:
        yield source
    finally:
        await source.aclose()


async def read(source, *spans):
    """The bytes at each (offset, length)."""
    ranges = [(offset, memoryview(bytearray(length))) for offset, length in spans]
    await source.read_ranges(ranges, 0)
    return [bytes(view) for _, view in ranges]


async def until(event):
    assert await anyio.to_thread.run_sync(event.wait, 60)


async def assert_idle(server):
    assert await anyio.to_thread.run_sync(server.wait_idle, 30)


def everything_in(error):
    """All the text that an error tracker could find, hidden links of the chain included."""
    texts = traceback.format_exception(error)
    while error is not None:
        texts += [repr(error), repr(vars(error))]
        error = error.__cause__ or error.__context__
    return "\n".join(texts)
