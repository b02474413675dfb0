"""Model cases and golden files on ONNX Runtime, LiteRT and onert."""

import os
import signal
import tempfile
from dataclasses import dataclass

import numpy as np
import pytest

from asyncio_tensors.testing import Case, assert_close, check_model, read_golden, write_golden
from asyncio_tensors.testing._child import ChildBackend

from ..support.children import python
from ..support.peers import cancel_when, on_one_loop, open_files
from .models import MODULES, adder, build, need, onnx_model

pytestmark = pytest.mark.anyio

X = np.array([[1, 2], [3, 4]], "f4")
GOOD = Case([X, X], [X * 2])


@dataclass
class Runtime:
    name: str
    suffix: str

    async def check(self, model, cases=(), **options):
        result = await check_model(model, cases, backends=[self.name], **options)
        assert result == {self.name: "passed"}

    async def complaint(self, model, cases=(), **options):
        with pytest.raises(AssertionError, match=f"^{self.name}: ") as caught:
            await check_model(model, cases, backends=[self.name], **options)
        return str(caught.value)


@pytest.fixture(params=["onnxruntime.onnx", "litert.tflite", "onert.circle"])
def runtime(request):
    name, suffix = os.path.splitext(request.param)
    need(MODULES[name])
    return Runtime(name, suffix)


@on_one_loop
@pytest.mark.parametrize(
    ("suffix", "names"),
    [(".onnx", ["onnxruntime"]), (".tflite", ["litert", "onert"]), (".circle", ["onert"])],
)
async def test_a_models_content_chooses_its_back_ends(suffix, names, tmp_path):
    for name in names:
        need(MODULES[name])
    (tmp_path / "model.bin").write_bytes(adder(suffix))
    for model in (adder(suffix), tmp_path / "model.bin"):
        assert await check_model(model, [GOOD]) == dict.fromkeys(names, "passed")


@on_one_loop
async def test_mixed_dtypes(runtime):
    inputs = [("f", "f4", (2, 2)), ("g", "f4", (2, 2)), ("i", "i4", (3,)), ("q", "u1", (2,))]
    outputs = [
        ("less", "?", (2, 2), "Less", ["f", "g"]),
        ("square", "i4", (3,), "Mul", ["i", "i"]),
        ("twice", "u1", (2,), "Add", ["q", "q"]),
        ("gap", "f4", (2, 2), "Sub", ["f", "g"]),
    ]
    i, q = np.array([-3, 0, 40_000], "i4"), np.array([3, 100], "u1")
    model = build(runtime.suffix, inputs, outputs)
    given = [X.astype(">f4"), X.T, i, q]
    await runtime.check(model, [Case(given, [X < X.T, i * i, q * 2, X - X.T + 0.0005])])
    wrong = [X <= X.T, i * i + 1, q * 2 + 1, X - X.T + 0.002]
    lines = (await runtime.complaint(model, [Case(given, wrong)])).splitlines()
    assert [line.split(": ")[2] for line in lines] == [
        f"output {index} ({each[0]!r})" for index, each in enumerate(outputs)
    ]


@on_one_loop
async def test_each_check_of_a_case_can_fail(runtime):
    cases = {
        Case([X, X], [X * 2 + (X == 3)]): "the worst, at [1, 0], is 6.0, expected 7.0",
        Case([X, X], [X.astype("f8") * 2]): "the dtype is float32, expected float64",
        Case([X, X], [X.ravel() * 2]): "the shape is (2, 2), expected (4,)",
        Case([X, X], [X * 2, X]): "the count of outputs is 1, expected 2",
        Case([X], [X * 2]): "the count of inputs is 1, expected 2",
        Case([X, X.astype("f8")], [X * 2]): "input 1 ('b'): the dtype is float64",
        Case([X.astype("bfloat16"), X], [X * 2]): "input 0 ('a'): the dtype is bfloat16",
        Case([X[:1], X[:1]], [X[:1] * 2]): "the run failed",
        Case([X, X], [], fails=True): "the run succeeded, but was expected to fail",
    }
    message = await runtime.complaint(adder(runtime.suffix), [*cases, GOOD])
    _, *parts = message.split(f"{runtime.name}: case ")
    for index, (part, expected) in enumerate(zip(parts, cases.values(), strict=True)):
        assert part.startswith(f"{index}: ")
        assert expected in part


@on_one_loop
async def test_dynamic_sizes_and_cases_after_an_expected_failure(runtime):
    def case(size):
        array = np.arange(size, dtype="f4")
        return Case([array, array], [array * 2])

    clash = Case([np.ones(2, "f4"), np.ones(3, "f4")], [], fails=True)
    cases = [case(3), clash, case(100_000), clash, case(1), case(3)]
    await runtime.check(adder(runtime.suffix, (None,), (None,)), cases)


@on_one_loop
async def test_an_input_may_be_empty(runtime):
    inputs = [("a", "f4", (2, 2)), ("nothing", "f4", (0, 2))]
    model = build(runtime.suffix, inputs, [("both", "f4", (2, 2), "Concat", ["a", "nothing"])])
    await runtime.check(model, [Case([X, X[:0]], [X])])


@on_one_loop
async def test_onnx_optional_inputs_and_strings():
    need("onnxruntime")
    inputs = [("maybe", "f4", (2, 2)), ("text", "O", (2,))]
    outputs = [
        ("given", "?", (), "OptionalHasElement", ["maybe"]),
        ("same", "O", (2,), "Identity", ["text"]),
    ]
    text = np.array(["a", "ßç"])
    cases = [Case([X, text], [np.True_, text]), Case([np.empty(0, "f4"), text], [np.False_, text])]
    await check_model(onnx_model(inputs, outputs, optional=["maybe"]), cases)


@on_one_loop
async def test_a_failure_at_load(runtime, tmp_path):
    path = tmp_path / f"cut{runtime.suffix}"
    path.write_bytes(adder(runtime.suffix)[:40])
    await runtime.check(path, fails_at="load")
    await runtime.check(b"not a model at all", fails_at="load")
    assert "failed at load, not at prepare" in await runtime.complaint(path, fails_at="prepare")
    assert "load succeeded" in await runtime.complaint(adder(runtime.suffix), fails_at="load")


@on_one_loop
async def test_a_failure_at_prepare(runtime):
    if runtime.suffix == ".onnx":  # valid, but with no kernel for the dtype
        model = onnx_model([("a", "bfloat16", (2,))], [("b", "bfloat16", (2,), "Erf", ["a"])])
    else:
        model = adder(runtime.suffix, (2, 2), (2, 3))
    await runtime.check(model, fails_at="prepare")
    assert "failed at prepare: " in await runtime.complaint(model, [GOOD])
    assert "prepare succeeded" in await runtime.complaint(adder(runtime.suffix), fails_at="prepare")


_STAND_IN = """
import os
from types import SimpleNamespace

class Refusal(Exception):
    pass

class InferenceSession:
    def __init__(self, path, providers):
        if path.read_bytes() == b"broken":
            raise Refusal("Load model from there failed")

    def get_inputs(self):
        return [SimpleNamespace(name="x", type="tensor(bfloat16)", shape=["n", 2])]

    def get_outputs(self):
        return [SimpleNamespace(name="y"), SimpleNamespace(name="text")]

    def run(self, names, feed):
        import numpy as np
        x = feed["x"]
        assert x.flags.c_contiguous and x.flags.writeable
        print("a line of the runtime's", flush=True)
        if not x.size:
            os._exit(3)
        return [x + x, np.array(["a", "bc"], object)]
"""


@on_one_loop
async def test_the_child_with_a_stand_in_for_its_runtime(tmp_path, monkeypatch):
    (tmp_path / "onnxruntime.py").write_text(_STAND_IN)
    (tmp_path / "sitecustomize.py").write_text("print('Using a talkative site', flush=True)")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    runtime, x = Runtime("onnxruntime", ".onnx"), np.asfortranarray(X.astype("bfloat16"))
    good = Case([x], [x + x, np.array(["a", "bc"])])
    await runtime.check(b"broken", fails_at="load")
    before = open_files()
    message = await runtime.complaint(b"whole", [good, Case([x[:0]], []), good, Case([X], [])])
    assert message.splitlines() == [
        "onnxruntime: case 1: the run failed: the runtime crashed (exit status 3)",
        "    a line of the runtime's",
        "onnxruntime: case 3: the run failed: input 0 ('x'): the dtype is float32, "
        "expected bfloat16",
    ]
    assert open_files() == before


@pytest.fixture
def signalled(monkeypatch):
    """Given a signal, has it sent to each child before its first run. Gives those children."""
    children, run = [], ChildBackend.run

    def arm(number):
        def run_signalled(self, inputs):
            if not children:
                self._process.send_signal(number)
                children.append(self._process)
            return run(self, inputs)

        monkeypatch.setattr(ChildBackend, "run", run_signalled)
        return children

    return arm


@on_one_loop
async def test_later_cases_run_after_a_crash(signalled):
    need("onert")
    signalled(signal.SIGKILL)
    message = await Runtime("onert", ".circle").complaint(adder(".circle"), [GOOD, GOOD])
    assert message.startswith("onert: case 0: the run failed: the runtime crashed (Killed")
    assert "case 1" not in message


async def test_cancelling_ends_a_stuck_runtime(signalled, tmp_path, monkeypatch):
    need("onert")
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    model, children, before = adder(".circle"), signalled(signal.SIGSTOP), open_files()
    await cancel_when(lambda: children, check_model, model, [GOOD])
    assert children[0].returncode == -signal.SIGKILL
    assert (open_files(), os.listdir(tmp_path)) == (before, [])


@on_one_loop
async def test_golden_files(runtime, tmp_path):
    need("h5py")
    import h5py

    inputs = [("a", "f4", (None, 50)), ("b:1", "f4", (None, 50)), ("count", "i4", (None,))]
    outputs = [
        ("sum", "f4", (None, 50), "Add", ["a", "b:1"]),
        ("less", "?", (None, 50), "Less", ["a", "b:1"]),
        ("square", "i4", (None,), "Mul", ["count", "count"]),
    ]
    model = tmp_path / f"net.v2{runtime.suffix}"
    model.write_bytes(build(runtime.suffix, inputs, outputs))
    written = await write_golden(model, seed=7, shapes={"a": (40, 50), "b:1": (40, 50)})
    a, b, count = written.inputs
    assert (a.shape, count.shape) == ((40, 50), (1,))
    assert (a != b).all()
    assert (a.mean(), a.std()) == pytest.approx((0, 2), abs=0.15)
    for suffix, names, values in [
        ("input", [b"a:0", b"b:1", b"count:0"], [a, b, count]),
        ("expected", [b"sum:0", b"less:0", b"square:0"], [a + b, (a < b).astype("u1"), count**2]),
    ]:
        with h5py.File(tmp_path / f"net.v2.{suffix}.h5") as file:
            assert list(file["name"].attrs.values()) == names
            assert_close([dataset[()] for dataset in file["value"].values()], values)
    await runtime.check(model, [await read_golden(tmp_path / "net.v2")])


def test_no_golden_files_for_a_model_that_does_not_load(runtime, tmp_path):
    model = tmp_path / f"cut{runtime.suffix}"
    model.write_bytes(adder(runtime.suffix)[:40])
    code = (
        "import asyncio, sys; from asyncio_tensors.testing import write_golden; "
        "asyncio.run(write_golden(sys.argv[1]))"
    )
    result = python("-c", code, model, text=True)
    assert result.returncode == 1
    assert f"RuntimeError: {runtime.name} could not load {str(model)!r}: " in result.stderr
    assert os.listdir(tmp_path) == [model.name]
