"""`Case` and `check_model`."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Literal

from .._api import to_device
from .._core import Array, quote
from .._devices import check_no_objects, operand
from .._runtime import together
from ._backends import BackendLike, Driver, Model, drivers, named_outputs, off_loop, said
from ._compare import Tolerance, differences, report

_ATOL = 0.001


@dataclass(frozen=True, eq=False, init=False)
class Case:
    """A model's inputs and the outputs expected of it, each in the model's order.

    Attributes:
        inputs, outputs: Lists of arrays.
        fails: The run must fail instead, and `outputs` is not looked at.
    """

    inputs: list[Array]
    outputs: list[Array]
    fails: bool

    def __init__(
        self, inputs: Sequence[Array], outputs: Sequence[Array], *, fails: bool = False
    ) -> None:
        for role, arrays in (("inputs", inputs), ("outputs", outputs)):
            if not isinstance(arrays, (list, tuple)):
                raise TypeError(f"{role} must be a list of arrays, not {type(arrays).__name__}")
            for index, array in enumerate(arrays):
                check_no_objects(operand(array, f"{role}[{index}]").dtype, f"{role}[{index}]")
            object.__setattr__(self, role, list(arrays))
        object.__setattr__(self, "fails", fails)


class _Trial:
    """What one back end makes of the model and its cases."""

    def __init__(self, driver: Driver, fails_at: str | None, tolerance: Tolerance) -> None:
        self.driver = driver
        self.problems: list[str] = []
        self.errors: list[Exception] = []
        self.missing: str | None = None
        self._fails_at = fails_at
        self._tolerance = tolerance

    def _note(self, problem: str, error: Exception | None = None) -> None:
        if error is not None:
            self.errors.append(error)
            problem += f": {said(error)}"
        self.problems.append(f"{self.driver.name}: {problem}")

    async def run(self, model: object, cases: list[Case]) -> None:
        try:
            async with self.driver:
                if await self._set_up(model):
                    for index, case in enumerate(cases):
                        await self._try(f"case {index}", case)
        except Exception as error:
            self._note("the back end broke", error)

    async def _set_up(self, model: object) -> bool:
        expected = self._fails_at
        try:
            await self.driver.set_up(model, prepare=expected != "load")
        except Exception as error:
            stage = self.driver.stage
            if isinstance(error, ModuleNotFoundError) and stage != "prepare":
                self.missing = str(error)
            elif stage != expected:
                instead = f", not at {expected}" if expected else ""
                self._note(f"failed at {stage}{instead}", error)
            return False
        if expected:
            self._note(f"{expected} succeeded, but was expected to fail")
        return not expected

    async def _try(self, label: str, case: Case) -> None:
        inputs = await self.driver.ready(case.inputs)
        try:
            result = await self.driver.run(inputs)
        except Exception as error:
            if not case.fails:
                self._note(f"{label}: the run failed", error)
            return
        if case.fails:
            self._note(f"{label}: the run succeeded, but was expected to fail")
            return
        try:
            outputs = await named_outputs(result)
        except TypeError as error:
            self._note(label, error)
            return
        if len(outputs) != len(case.outputs):
            self._note(
                f"{label}: the count of outputs is {len(outputs)}, expected {len(case.outputs)}"
            )
            return
        for index, (name, actual) in enumerate(outputs):
            expected = await to_device(case.outputs[index], None)
            where = f"{label}: output {index}" + ("" if name is None else f" ({quote(name)})")
            lines = differences(actual, expected, self._tolerance, where)
            if text := await off_loop(report, lines):
                self._note(text)


async def check_model(
    model: Model | Callable[..., object],
    cases: Iterable[Case],
    *,
    backends: Iterable[BackendLike] | None = None,
    fails_at: Literal["load", "prepare"] | None = None,
    rtol: float | None = None,
    atol: float | None = None,
    equal_nan: bool = False,
) -> dict[str, Literal["passed", "skipped"]]:
    """Load and prepare a model on each back end, all at once, and run every case on each.

    The three named back ends run on the CPU, each in a child process: a crash is a failure of its
    stage, and cancelling kills the child. ONNX Runtime's telemetry is off there, unless
    `ORT_DISABLE_TELEMETRY` is set.

    Args:
        model: A path or bytes; or a callable, which is then its own back end.
        cases: Each is a `Case`. Inputs are never cast, and an empty array stands for an optional
            one that is left out. Outputs are compared by position.
        backends: Each is "onnxruntime", "litert", "onert", a `Backend` or its class, or a callable
            that takes the inputs. By default, all of the three that read this kind of model.
        fails_at: The stage that must fail, "load" or "prepare". No case is run.
        rtol, atol, equal_nan: As for `assert_close`, but `rtol` is 0 and `atol` 0.001 by default.

    Returns:
        What became of each back end, by name. One that is not installed is skipped.

    Raises:
        AssertionError: With each back end's failures, or because no back end ran.
    """
    __tracebackhide__ = True
    cases = list(cases)
    if not all(isinstance(case, Case) for case in cases):
        raise TypeError("cases must be a list of Case")
    if fails_at not in (None, "load", "prepare"):
        raise ValueError(f'fails_at must be "load", "prepare" or None, not {quote(fails_at)}')
    if not cases and fails_at is None:
        raise ValueError("there is no case to check")
    tolerance = Tolerance(rtol or 0, _ATOL if atol is None else atol, equal_nan)
    trials = [_Trial(driver, fails_at, tolerance) for driver in await drivers(model, backends)]
    await together([partial(trial.run, model, cases) for trial in trials])
    skipped = [f"{t.driver.name}: skipped: {t.missing}" for t in trials if t.missing is not None]
    if failed := [report(iter(trial.problems)) for trial in trials if trial.problems]:
        cause = next((error for trial in trials for error in trial.errors), None)
        raise AssertionError("\n".join([*failed, *skipped])) from cause
    if len(skipped) == len(trials):
        raise AssertionError("\n".join(["no back end ran", *skipped]))
    return {t.driver.name: "passed" if t.missing is None else "skipped" for t in trials}
