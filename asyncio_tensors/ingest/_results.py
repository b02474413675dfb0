"""What a `Batcher`'s sink returns: its check, each submitter's share, and shares joined again."""

import sys
from collections.abc import Mapping
from typing import Any

import numpy as np

from .._api import Operation
from .._core import Ragged, is_text, offsets_of, used
from .._devices import operand
from .._io import INLINE_BYTES


def check_result(result: Any, rows: int) -> None:
    if isinstance(result, (Mapping, tuple)):
        for each in result.values() if isinstance(result, Mapping) else result:
            check_result(each, rows)
    elif result is not None:
        shape = (
            (len(result),) if isinstance(result, (list, Ragged)) else getattr(result, "shape", None)
        )
        if shape is None or tuple(shape[:1]) != (rows,):
            found = type(result).__name__ if shape is None else f"the shape {tuple(shape)}"
            raise ValueError(f"the sink must return None or {rows} rows, but returned {found}")


async def share(operation: Operation, result: Any, index: int | slice) -> Any:
    """A copy, since the sink may use its arrays again, and a view would keep them all alive."""
    if isinstance(result, Mapping):
        return {name: await share(operation, each, index) for name, each in result.items()}
    if isinstance(result, tuple):
        return tuple([await share(operation, each, index) for each in result])
    if result is None or isinstance(result, list):
        return result and result[index]
    if isinstance(result, Ragged):
        if not isinstance(index, slice):
            return await share(operation, result[index], slice(None))
        part = result[index]
        return Ragged(
            await share(operation, used(part), slice(None)), part.offsets - part.offsets[0]
        )
    rows = result[index, ...]
    copy = rows.clone if hasattr(rows, "clone") else rows.copy
    if isinstance(rows, np.ndarray) and (rows.nbytes <= INLINE_BYTES or is_text(rows.dtype)):
        return copy()
    await operation.locate([source := operand(rows, "the sink's result")])
    if source.span.gpu is not None:
        return copy()  # it must follow the sink's kernels, on this thread's stream
    return await operation.proactor.offload(copy)


def join_results(shares: list[Any]) -> Any:
    """The shares of a submission that was split, as one result. This blocks."""
    first = shares[0]
    if isinstance(first, Mapping):
        return {name: join_results([each[name] for each in shares]) for name in first}
    if isinstance(first, tuple):
        return tuple(join_results(list(parts)) for parts in zip(*shares, strict=True))
    if first is None or isinstance(first, list):
        return first and [row for each in shares for row in each]
    if isinstance(first, Ragged):
        lengths = np.concatenate([np.diff(each.offsets) for each in shares])
        return Ragged(join_results(list(map(used, shares))), offsets_of(lengths))
    return sys.modules["torch"].cat(shares) if hasattr(first, "clone") else np.concatenate(shares)
