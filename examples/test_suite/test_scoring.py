"""A small service's tests. Needs the extra `http`. Run: pytest examples/test_suite"""

import anyio
import numpy as np
import pytest

import asyncio_tensors as at
from asyncio_tensors import ingest, testing

pytestmark = pytest.mark.anyio


def softmax(logits):
    """The code under test."""
    powers = np.exp(logits - logits.max(axis=-1, keepdims=True))
    return powers / powers.sum(axis=-1, keepdims=True)


class Blob:
    """The service's own storage."""

    def __init__(self, data):
        self._data, self.size = data, len(data)

    async def read_ranges(self, ranges):
        for offset, buffer in ranges:
            buffer[:] = self._data[offset : offset + len(buffer)]


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture
def weights(tensor_rng):
    specs = [at.TensorSpec("w", "bfloat16", (256, 64)), at.TensorSpec("b", "float32", (64,))]
    return {spec.name: testing.random_tensor(spec, seed=tensor_rng) for spec in specs}


async def test_weights_survive_a_bad_network(weights, tensor_server, tensor_pool, tensor_device):
    url = tensor_server.put("model.safetensors", weights)
    tensor_server.refuse("model.safetensors")
    tensor_server.cut("model.safetensors", after=1000)
    loaded = await at.load_dict(url, device=tensor_device, pool=tensor_pool)
    testing.assert_close(loaded, weights, rtol=0, atol=0)


async def test_a_stalled_download_can_be_given_up(weights, tensor_server, tensor_pool):
    url = tensor_server.put("model.safetensors", weights)
    tensor_server.stall("model.safetensors", after=1000)
    async with anyio.create_task_group() as group:
        group.start_soon(lambda: at.load_dict(url, pool=tensor_pool))
        await tensor_server.wait_stalled()
        group.cancel_scope.cancel()
    assert tensor_pool.stats().in_flight == 0


async def test_a_cut_upload_is_an_error(weights):
    await at.save(file := at.VectoredStream(), weights)
    with pytest.raises(at.TruncatedError):
        await at.load_dict(testing.FaultyStream(file.getvalue(), max_read=100, cut_at=5000))


async def test_scores_are_stored_once_over_a_bad_network(tensor_proxy, tensor_pool, tmp_path):
    # tensor_pool also fails the test if it leaves the log, the server or the producer open.
    scores = softmax(np.eye(3, dtype="float32"))
    async with ingest.ShardWriter(tmp_path) as log, ingest.serve(ingest.store(log)) as server:
        link = await tensor_proxy.to("127.0.0.1", server.port)
        async with ingest.Producer(link.host, link.port, name="scorer") as producer:
            link.cut(after=20)  # in the middle of the batch
            await producer.send({"scores": scores[:1], "label": ["cat"]})
            await producer.flush()
            link.cut(sender="server")  # the batch is stored, but the reply is lost
            await producer.send({"scores": scores[1:], "label": ["dog", "eel"]})
    assert link.cuts == 2
    expected = {"scores": scores, "label": ["cat", "dog", "eel"]}
    testing.assert_close(await at.load_dict(tmp_path), expected)


async def test_our_storage_is_a_sound_source():
    await testing.check_range_readable(Blob)


async def test_softmax():
    # For a real model, give its path instead: "model.onnx", "model.tflite" or "model.circle".
    cases = [
        testing.Case([np.float32([[0, np.log(3)]])], [np.float32([[0.25, 0.75]])]),
        testing.Case([np.zeros((1, 0), "float32")], [], fails=True),
    ]
    await testing.check_model(softmax, cases)


def test_softmax_has_not_changed(tensor_golden):
    # After a change that is meant: pytest examples/test_suite --update-tensors
    tensor_golden({"scores": softmax(np.linspace(-4, 4, 16, dtype="float32").reshape(2, 8))})
