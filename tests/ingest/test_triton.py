"""The stock Triton client against a real server."""

import asyncio

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import asyncio_tensors as at
from asyncio_tensors import ingest

from .tools import LOOPBACK, under_uvicorn

triton = pytest.importorskip("tritonclient.http")
triton_aio = pytest.importorskip("tritonclient.http.aio")
utils = pytest.importorskip("tritonclient.utils")

TENSORS = {
    **{
        code: np.arange(6).reshape(2, 3).astype(code)
        for code in ("?", "i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8", "f2", "f4", "f8")
    },
    "text": np.array([[b"ab", b""], [b"c", b"long" * 9]], object),
    "large": np.random.default_rng(0).random((300, 1000), np.float32),
    "empty": np.zeros((0, 3), "f4"),
}


def token():
    return {"Authorization": "Bearer sesame"}  # the client adds its own headers to this dict


async def identity(tensors):
    return tensors


@pytest.fixture(scope="module")
def url():
    with under_uvicorn(ingest.asgi_app(identity, token="sesame")) as port:
        yield f"{LOOPBACK}:{port}"


def inputs_of(tensors, binary=lambda index: True):
    inputs = []
    for index, (name, array) in enumerate(tensors.items()):
        inputs.append(
            triton.InferInput(name, list(array.shape), utils.np_to_triton_dtype(array.dtype))
        )
        inputs[-1].set_data_from_numpy(array, binary_data=binary(index))
    return inputs


def assert_echoed(result, tensors):
    for name, array in tensors.items():
        assert_array_equal(result.as_numpy(name), array, strict=True)


@pytest.mark.parametrize("compression", [None, "gzip", "deflate"])
def test_the_sync_client(url, compression):
    with triton.InferenceServerClient(url) as client:
        result = client.infer(
            "echo",
            inputs_of(TENSORS),
            model_version="1",
            request_id="seven",
            headers=token(),
            request_compression_algorithm=compression,
            response_compression_algorithm=compression,
        )
    assert_echoed(result, TENSORS)
    about = result.get_response()
    assert (about["model_name"], about["model_version"], about["id"]) == ("echo", "1", "seven")


@pytest.mark.parametrize("compression", [None, "gzip", "deflate"])
def test_the_aio_client(url, compression):
    tensors = {**TENSORS, "large": TENSORS["large"][:200]}  # aiohttp warns of bodies past 1 MiB

    async def main():
        async with triton_aio.InferenceServerClient(url) as client:
            assert await client.is_server_live()
            options = {"headers": token(), "request_compression_algorithm": compression}
            return await asyncio.gather(
                *(client.infer("echo", inputs_of(tensors), **options) for _ in range(4))
            )

    for result in asyncio.run(main()):
        assert_echoed(result, tensors)


@pytest.mark.parametrize("binary", [lambda index: False, lambda index: index % 2 == 0])
def test_json_and_binary_mixed_with_chosen_outputs(url, binary):
    outputs = [triton.InferRequestedOutput("f4"), triton.InferRequestedOutput("i8", False)]
    with triton.InferenceServerClient(url) as client:
        result = client.infer("echo", inputs_of(TENSORS, binary), headers=token())
        assert_echoed(result, TENSORS)
        result = client.infer("echo", inputs_of(TENSORS, binary), outputs=outputs, headers=token())
    assert_echoed(result, {name: TENSORS[name] for name in ("f4", "i8")})
    assert ["data" in each for each in result.get_response()["outputs"]] == [False, True]


def test_bfloat16(url):
    tensors = {"half": np.arange(4).astype(ml_dtypes.bfloat16)}
    with triton.InferenceServerClient(url) as client:
        assert_echoed(client.infer("echo", inputs_of(tensors), headers=token()), tensors)


def test_metadata_and_errors(url):
    app = ingest.asgi_app(identity, specs=[at.TensorSpec("x", "f4", (3,))])
    with under_uvicorn(app) as port, triton.InferenceServerClient(f"{LOOPBACK}:{port}") as client:
        assert client.is_server_ready()
        assert client.is_model_ready("any", "1")
        assert "binary_tensor_data" in client.get_server_metadata()["extensions"]
        expected = [{"name": "x", "datatype": "FP32", "shape": [-1, 3]}]
        assert client.get_model_metadata("any")["inputs"] == expected
        assert client.get_model_config("any")["input"][0]["data_type"] == "TYPE_FP32"
        with pytest.raises(utils.InferenceServerException, match=r"400.*'x' is float64"):
            client.infer("any", inputs_of({"x": np.ones((1, 3))}))
    with triton.InferenceServerClient(url) as client:
        with pytest.raises(utils.InferenceServerException, match=r"401.*bearer token"):
            client.infer("echo", inputs_of({"x": np.ones(1)}))
