"""Divides what a sink returns among those who submitted its rows."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from .._api.call import Call
from .._devices.operands import operand
from .._runtime.tasks import join
from .._streams.base import INLINE_BYTES


def check_result(result: Any, rows: int) -> None:
    if isinstance(result, (Mapping, tuple)):
        for each in result.values() if isinstance(result, Mapping) else result:
            check_result(each, rows)
    elif result is not None:
        shape = (len(result),) if isinstance(result, list) else getattr(result, "shape", None)
        if shape is None or tuple(shape[:1]) != (rows,):
            found = type(result).__name__ if shape is None else f"the shape {tuple(shape)}"
            raise ValueError(f"the sink must return None or {rows} rows, but returned {found}")


async def share(call: Call, result: Any, index: int | slice) -> Any:
    """A copy, since the sink may use its arrays again, and a view would keep them all alive."""
    if isinstance(result, Mapping):
        return {name: await share(call, each, index) for name, each in result.items()}
    if isinstance(result, tuple):
        return tuple([await share(call, each, index) for each in result])
    if result is None or isinstance(result, list):
        return result and result[index]
    rows = result[index, ...]
    copy = rows.clone if hasattr(rows, "clone") else rows.copy
    if isinstance(rows, np.ndarray) and rows.nbytes <= INLINE_BYTES:
        return copy()
    await call.locate([source := operand(rows, "the sink's result")])
    if source.span.gpu is not None:
        return copy()  # it must follow the sink's kernels, on this thread's stream
    return await join(call.proactor.workers.submit(copy))
