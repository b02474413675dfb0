"""The numbers that are saved with a step, and the choice of the best step by one of them."""

from collections.abc import Iterable, Mapping
from numbers import Integral, Real
from typing import Any, NamedTuple, TypeVar

import numpy as np

from .._api import Operation
from .._core import quote
from .._devices import Operand
from .._engine import ON_HOST
from .state import Encoder, kind_of

K = TypeVar("K")


class Best(NamedTuple):
    """The name of a metric, and whether its "min" or its "max" is best."""

    metric: str
    mode: str

    def __str__(self) -> str:
        return f"best={quote(self.metric)}, best_mode={quote(self.mode)}"

    def occurs_in(self, metrics: Iterable[Mapping[str, float]]) -> bool:
        """Until it does, the name may be a slip for that of any other metric."""
        return any(self.metric in own for own in metrics)

    def among(self, steps: Mapping[K, Mapping[str, float]]) -> K | None:
        """Of equal ones, the first. A step that lacks the metric, or has NaN, is never the best."""
        values = {step: own[self.metric] for step, own in steps.items() if self.metric in own}
        numbers = [step for step, value in values.items() if value == value]
        choose = min if self.mode == "min" else max
        return choose(numbers, key=values.__getitem__) if numbers else None


def checked_best(metric: object, mode: object, change: bool) -> Best | None:
    if not isinstance(metric, str | None):
        raise TypeError(f"best must be the name of a metric, not {type(metric).__name__}")
    if mode not in ("min", "max"):
        raise ValueError(f'best_mode must be "min" or "max", not {quote(mode)}')
    if change and metric is None:
        raise ValueError("change_best=True needs the new rule: best=, and best_mode=")
    return None if metric is None else Best(metric, mode)


async def _item(operation: Operation, array: Operand, role: str) -> Any:
    """Unlike a framework's own `item`, this waits for a GPU off the loop."""
    if array.nbytes != array.dtype.itemsize:
        raise TypeError(f"{role} must be one number, not an array of the shape {array.shape}")
    await operation.locate([array])
    await operation.copy(ON_HOST.own(host := np.empty(array.shape, array.dtype)), array)
    return host.item()


async def encode_metrics(operation: Operation, encoder: Encoder, given: object) -> dict[str, Any]:
    if not isinstance(given, Mapping):
        raise TypeError(f"metrics must be a mapping, not {type(given).__name__}")
    metrics = {}
    for name, value in dict(given).items():
        if not isinstance(name, str):
            raise TypeError(f"a metric's name must be a str, not {quote(name)}")
        role = f"metrics[{quote(name)}]"
        if kind := kind_of(value):
            value = await _item(operation, await encoder.operand(value, kind, role), role)
        if not isinstance(value, Real):
            raise TypeError(f"{role} must be a real number, not {type(value).__name__}")
        number = int(value) if isinstance(value, Integral) else float(value)
        metrics[str.__str__(name)] = await encoder.encode(number)
    return metrics
