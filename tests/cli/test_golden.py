from pathlib import Path

import h5py
import numpy as np

from asyncio_tensors._cli import golden

from ..testing.models import need, onnx_model
from .files import listed


def values(path):
    with h5py.File(path) as file:
        return file["value/0"][...]


def test_the_printed_seed_repeats_a_run(cli):
    need("onnxruntime")
    model = onnx_model([("x:0", "f4", [None, 3])], [("y", "f4", [None, 3], "Neg", ["x:0"])])
    Path("m.onnx").write_bytes(model)
    first, second = cli("golden", "m.onnx", "--shape", "x:0:4x3").succeeded().out.splitlines()
    assert first.startswith("m.input.h5: 1 input, seed ")
    assert second.startswith("m.expected.h5: 1 output, seed ")
    inputs = values("m.input.h5")
    assert inputs.shape == (4, 3)
    np.testing.assert_array_equal(values("m.expected.h5"), -inputs)
    flags = ["--seed", first.split()[-1], "--shape", "x:0:4,3", "--prefix", "again"]
    cli("golden", "-", *flags, stdin=model).succeeded()
    np.testing.assert_array_equal(values("again.input.h5"), inputs)


def test_a_model_that_does_not_load(cli):
    need("onnxruntime")
    Path("m.onnx").write_bytes(b"not a model")
    cli("golden", "m.onnx").failed("could not load 'm.onnx'")
    assert listed() == ["m.onnx"]


def test_each_missing_runtime_is_named_on_one_line(cli, monkeypatch):
    async def without_runtimes(*_, **__):
        raise ModuleNotFoundError("litert needs one thing\nonert needs another")

    monkeypatch.setattr(golden, "write_golden", without_runtimes)
    cli("golden", "m.tflite").failed("litert needs one thing; onert needs another")


def test_wrong_arguments(cli):
    cli("golden", "missing.onnx").failed("'missing.onnx': No such file")
    cli("golden", "m.onnx", "--seed", "-1").failed("--seed")
    cli("golden", "m.onnx", "--shape", "1x3").failed("NAME:SHAPE")
    cli("golden", "-").failed("--prefix")
