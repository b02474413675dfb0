"""What the commands show of a run, and of a step besides its tensors."""

import math
from argparse import Namespace
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from .._api import Operation
from .._checkpoints import History
from .._io import Access, folder_at
from .._reading import Leaf, StatePath
from .._runtime import block_on
from .process import limits_of


class Listed(NamedTuple):
    """A step of a run. Its `metrics` are None if its manifest cannot be read."""

    step: int
    folder: str
    metrics: Mapping[str, float] | None


def steps_of(options: Namespace) -> list[Listed]:
    """Those in the source, in the order of their commits."""

    async def look() -> list[Listed]:
        folder = folder_at(options.source, Access())
        async with Operation("bytes_read", None, limits_of(options), None) as operation:
            steps = await operation.run(folder.place, History(folder).listed)
        return [Listed(step, name, head and head.metrics) for step, (name, head) in steps.items()]

    return block_on(look)


def name_of(path: StatePath) -> str:
    return "/".join(map(str, path))


def _is_flat(value: Any) -> bool:
    if type(value) in (list, tuple):
        return all(map(_is_flat, value))
    return not isinstance(value, dict | Leaf)


def plain_values(state: Any, path: StatePath = ()) -> Iterator[tuple[str, Any]]:
    """All in a state but its arrays, named as those are. A list of plain values is one."""
    if _is_flat(state):
        yield name_of(path), state
    elif not isinstance(state, Leaf):
        for key, each in state.items() if isinstance(state, dict) else enumerate(state):
            yield from plain_values(each, (*path, key))


def as_json(value: Any) -> Any:
    """JSON has no NaN, infinity or bytes, so those become strings."""
    if isinstance(value, Mapping):
        return {name: as_json(each) for name, each in value.items()}
    if isinstance(value, list | tuple):
        return [as_json(each) for each in value]
    if isinstance(value, bytes):
        return f"<{len(value):,} bytes>"
    return repr(value) if isinstance(value, float) and not math.isfinite(value) else value
