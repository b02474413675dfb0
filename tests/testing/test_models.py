"""`check_model` on back ends written in Python. The real ones are in test_runtimes.py."""

import threading

import anyio
import numpy as np
import pytest

import asyncio_tensors as at
from asyncio_tensors.testing import Case, check_model

from ..support.children import run_child
from ..support.peers import PATIENCE, cancel_when, until

pytestmark = pytest.mark.anyio

X = np.array([[1, 2], [3, 4]], "f4")
GOOD = Case([X, X], [X * 2])
BAD_SHAPES = Case([X, np.ones(3, "f4")], [], fails=True)


class Adder:
    input_specs = (at.TensorSpec("a", "f4", (2, 2)), at.TensorSpec("b", "f4", (2, 2)))

    def __init__(self, breaks=None, error=OSError):
        self.calls, self.threads = [], set()
        self._breaks, self._error = breaks, error

    def _note(self, call):
        self.calls.append(call)
        self.threads.add(threading.current_thread())
        if call == self._breaks:
            raise self._error(f"no {call}")

    def load(self, model):
        self.model = model
        self._note("load")

    def prepare(self):
        self._note("prepare")

    def run(self, inputs):
        self._note("run")
        return {"sum": inputs[0] + inputs[1]}

    def close(self):
        self._note("close")


async def complaint(*args, **options):
    with pytest.raises(AssertionError) as caught:
        await check_model(*args, **options)
    return str(caught.value)


async def test_each_back_end_loads_once_and_runs_every_case_on_its_own_thread():
    one, other = Adder(), Adder()
    result = await check_model(b"m", [GOOD, BAD_SHAPES, GOOD], backends=[one, other, Adder, np.add])
    assert result == dict.fromkeys(["Adder", "Adder #2", "Adder #3", "add"], "passed")
    for each in (one, other):
        assert (each.model, each.calls) == (b"m", ["load", "prepare", *["run"] * 3, "close"])
        assert len(each.threads) == 1
    assert len(one.threads | other.threads | {threading.current_thread()}) == 3
    await until(lambda: not any(thread.is_alive() for thread in one.threads | other.threads))


async def test_back_ends_run_at_the_same_time():
    barrier = threading.Barrier(3, timeout=PATIENCE)

    def meet(a, b):
        barrier.wait()
        return a + b

    assert len(await check_model(None, [GOOD], backends=[meet] * 3)) == 3


async def test_async_back_ends_stay_on_the_callers_loop():
    class Remote(Adder):
        async def load(self, model):
            self._note("load")

        async def prepare(self):
            self._note("prepare")

        async def run(self, inputs):
            return super().run(inputs)

        async def close(self):
            self._note("close")

    async def add(a, b):
        return a + b

    remote = Remote()
    await check_model("served", [GOOD], backends=[remote, add, lambda a, b: add(a, b)])
    assert remote.calls == ["load", "prepare", "run", "close"]
    assert remote.threads == {threading.current_thread()}


async def test_a_back_end_cannot_spoil_the_inputs(tensor_device):
    there = await at.to_device(X, tensor_device)
    case = Case([there, X.copy()], [await at.to_device(X * 2, tensor_device)])
    await check_model(lambda a, b: np.add(a, b, out=b), [case, case])


async def test_a_failure_names_the_back_end_the_case_the_output_and_the_element():
    wrong = X * 2
    wrong[1, 0] = 7
    assert await complaint(b"", [GOOD, Case([X, X], [wrong]), GOOD], backends=[Adder, np.add]) == (
        "\n".join(
            f"{where}: 1 of 4 float32 elements differ; "
            "the worst, at [1, 0], is 6.0, expected 7.0 (rtol=0, atol=0.001)"
            for where in ("Adder: case 1: output 0 ('sum')", "add: case 1: output 0")
        )
    )


@pytest.mark.parametrize(
    ("case", "message"),
    [
        (Case([X, X], [X.astype("f8") * 2]), "the dtype is float32, expected float64"),
        (Case([X, X], [X.ravel() * 2]), "the shape is (2, 2), expected (4,)"),
        (Case([X, X], [X * 2, X]), "the count of outputs is 1, expected 2"),
        (Case([X, X], []), "the count of outputs is 1, expected 0"),
        (Case([X], [X]), "the run failed: IndexError"),
        (Case([X, X], [X * 2], fails=True), "the run succeeded, but was expected to fail"),
    ],
)
async def test_each_check_of_a_case_can_fail(case, message):
    assert message in await complaint(b"", [case], backends=[Adder])


async def test_a_result_that_is_no_tensor_is_not_a_failed_run():
    assert "not NoneType" in await complaint(lambda a, b: None, [GOOD])
    assert "expected to fail" in await complaint(lambda a, b: None, [BAD_SHAPES])


async def test_tolerances():
    def check(actual, expected, **options):
        return check_model(lambda: actual, [Case([], [expected])], **options)

    await check(X + 0.0009, X)
    await check(X + 0.05, X, atol=0.1)
    await check(X * 1.01, X, rtol=0.02)
    await check(X * np.nan, X * np.nan, equal_nan=True)
    await check(np.array([2, 0], "u1").view("?"), np.array([True, False]))
    for actual, expected, options in [
        (X + 0.0011, X, {}),
        (np.float32(1e6 + 0.5), np.float32(1e6), {}),
        (X + 0.0001, X, {"atol": 0}),
        (X * np.nan, X * np.nan, {}),
        (np.uint8(1), np.uint8(2), {"atol": 5}),
    ]:
        with pytest.raises(AssertionError, match="elements differ"):
            await check(actual, expected, **options)


@pytest.mark.parametrize("expected", [None, "load", "prepare"])
@pytest.mark.parametrize("breaks", [None, "load", "prepare"])
async def test_only_the_expected_stage_may_fail(breaks, expected):
    backend = Adder(breaks)
    if breaks == expected:
        await check_model(b"", [GOOD], backends=[backend], fails_at=expected)
    else:
        message = await complaint(b"", [GOOD], backends=[backend], fails_at=expected)
        if expected == "load" or breaks is None:
            assert message == f"Adder: {expected} succeeded, but was expected to fail"
        else:
            assert message.startswith(f"Adder: failed at {breaks}")
            assert message.endswith(f"OSError: no {breaks}")
    assert backend.calls.count("close") == 1


async def test_a_failure_to_close_is_reported():
    assert "no close" in await complaint(b"", [GOOD], backends=[Adder("close")])


async def test_a_missing_back_end_is_skipped_but_one_must_run():
    missing = Adder("load", ModuleNotFoundError)
    result = await check_model(b"", [GOOD], backends=[missing, np.add])
    assert result == {"Adder": "skipped", "add": "passed"}
    for fails_at in (None, "load"):
        message = await complaint(b"", [GOOD], backends=[missing], fails_at=fails_at)
        assert message == "no back end ran\nAdder: skipped: no load"
    assert await complaint(b"", [GOOD], backends=[]) == "no back end ran"


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("raise ModuleNotFoundError(name='onnxruntime')", 'pip install ".[onnx]"'),
        ("import a_dependency_that_is_missing", "no back end ran"),
        ("raise ImportError('a broken install')", "failed at start, not at load: a broken install"),
        ("import os; os.abort()", "failed at start, not at load: the runtime crashed"),
    ],
)
@pytest.mark.slow
def test_a_runtime_that_cannot_be_imported_is_no_failure_to_load(source, message, tmp_path):
    (tmp_path / "onnxruntime.py").write_text(source)
    code = """
        sys.path.insert(0, sys.argv[1])
        from asyncio_tensors.testing import check_model
        try:
            asyncio.run(check_model(b"junk", [], fails_at="load"))
        except AssertionError as error:
            print(error)
    """
    assert message in run_child(code, tmp_path)


async def test_a_mistyped_path_is_no_failure_to_load(tmp_path):
    for backends in (None, ["onert"], [Adder("load")]):
        with pytest.raises(FileNotFoundError):
            await check_model(tmp_path / "typo.onnx", [], backends=backends, fails_at="load")


async def test_cancelling_leaves_a_stuck_back_end_to_finish_and_close():
    gate = threading.Event()

    class Stuck(Adder):
        def run(self, inputs):
            self._note("run")
            gate.wait(PATIENCE)

    backend = Stuck()
    await cancel_when(
        lambda: "run" in backend.calls, lambda: check_model(b"", [GOOD] * 2, backends=[backend])
    )
    assert backend.calls[-1] == "run"
    gate.set()
    await until(lambda: "close" in backend.calls)
    assert backend.calls == ["load", "prepare", "run", "close"]


async def test_cancelling_closes_an_async_back_end():
    class Stuck(Adder):
        async def run(self, inputs):
            self._note("run")
            await anyio.sleep_forever()

        async def close(self):
            await anyio.sleep(0)
            self._note("close")

    backend = Stuck()
    await cancel_when(
        lambda: "run" in backend.calls, lambda: check_model(b"", [GOOD], backends=[backend])
    )
    assert backend.calls[-1] == "close"


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: Case(X, [X]), TypeError, "inputs must be a list"),
        (lambda: Case([X], [[1]]), TypeError, r"outputs\[0\] must be"),
        (lambda: check_model(np.add, []), ValueError, "no case"),
        (lambda: check_model(np.add, [([X], [X])]), TypeError, "list of Case"),
        (lambda: check_model(np.add, [GOOD], fails_at="run"), ValueError, "fails_at"),
        (lambda: check_model(7, [GOOD]), TypeError, "a path or bytes"),
        (lambda: check_model(b"", [GOOD], backends="onert"), TypeError, "must be a list"),
        (lambda: check_model(b"", [GOOD], backends=["onrt"]), ValueError, "no back end 'onrt'"),
        (lambda: check_model(b"", [GOOD], backends=[7]), TypeError, "a back end is"),
    ],
)
async def test_bad_arguments(call, error, message):
    with pytest.raises(error, match=message):
        await call()
