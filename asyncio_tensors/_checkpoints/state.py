"""Nested state as JSON, with each array replaced by its name."""

import base64
import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from .._core import packed_type, quote, yield_gil
from .._devices import Operand, is_instance
from .._formats import fits_a_step
from .._reading import STATE_MAPPINGS, Leaf, StatePath
from .._runtime import pace
from .tensors import operand_of

_TAGS: dict[type, str] = {kind: tag for tag, kind in STATE_MAPPINGS.items()}
_DEEPEST = 64
_NODES_PER_TURN = 128


def kind_of(value: object) -> str | None:
    """The kind of array that it is, or None for any other value."""
    if isinstance(value, (np.ndarray, np.generic)):
        return "numpy" if isinstance(value, np.ndarray) else "scalar"
    if is_instance(value, "torch", "Tensor"):
        return "torch"
    return "cupy" if is_instance(value, "cupy", "ndarray") else None


def is_module_state(value: object) -> bool:
    """Whether it is what a torch module's `state_dict` gave."""
    return getattr(value, "_metadata", None) is not None


def described(path: StatePath, root: str = "state") -> str:
    return root + "".join(f"[{quote(key)}]" for key in path)


class Names:
    """Gives each path a name of its own: its keys joined by "/", as a rule."""

    def __init__(self) -> None:
        self._taken = {"__metadata__"}

    def __call__(self, path: StatePath) -> str:
        joined = "/".join(map(str, path)) if path else "arr_0"
        name = usual = joined.encode(errors="backslashreplace").decode()
        for number in range(2, len(self._taken) + 3):
            if name not in self._taken:
                break
            name = f"{usual}~{number}"
        self._taken.add(name)
        return name


def _plain(value: Any, path: StatePath) -> Any:
    kind = type(value)
    if value is None or kind in (bool, str):
        return value
    if kind is int:
        return value if abs(value) < 2**53 else {"int": hex(value)}
    if kind is float:
        return value if math.isfinite(value) else {"float": repr(value)}
    if kind is bytes:
        return {"bytes": base64.b64encode(value).decode()}
    if kind is Leaf:
        return value._asdict()
    raise TypeError(
        f"{described(path)} is a {kind.__name__}; a state holds dicts, lists, tuples, arrays, "
        "None, bools, ints, floats, strings and bytes"
    )


class Walk:
    """Goes through a state on the caller's loop, and gives other tasks their turns.

    They may change the current streams. So no turn comes between GPU arrays that are close
    together, and those of one GPU and framework all get the stream that the first had.
    """

    def __init__(self) -> None:
        self._count = 0
        self._streams: dict[tuple[str, int], object] = {}

    def turn_is_due(self) -> bool:
        """Call it for each value."""
        self._count += 1
        return not self._count % _NODES_PER_TURN

    def operand(self, value: Any, kind: str, role: str, *, writable: bool = False) -> Operand:
        array = operand_of(value, role, writable=writable)
        if (gpu := array.span.gpu) is not None:
            self._count = 0
            array.producer = self._streams.setdefault((kind, gpu), array.producer)
        return array


class Encoder:
    """Turns a state into JSON. `arrays` then has its arrays, by name."""

    def __init__(self) -> None:
        self.arrays: dict[str, Operand] = {}
        self._names, self._walk = Names(), Walk()

    def _array(self, value: Any, kind: str, path: StatePath) -> Leaf:
        try:
            array = self._walk.operand(value, kind, described(path))
        except ValueError as error:
            raise TypeError(*error.args) from None
        if not fits_a_step(array.dtype):
            packed = packed_type(array.dtype)
            what = f"is packed as {packed}" if packed else f"has the dtype {array.dtype}"
            raise TypeError(f"{described(path)} {what}, which is not stored")
        self.arrays[name := self._names(path)] = array
        gpu = array.span.gpu
        return Leaf(name, kind, "cpu" if gpu is None else f"cuda:{gpu}")

    async def encode(self, value: Any, path: StatePath = ()) -> Any:
        if self._walk.turn_is_due():
            await pace()
        if len(path) > _DEEPEST:
            raise ValueError(f"{described(path[:4])} contains itself, or is nested too deeply")
        if type(value) in (list, tuple):
            items = [await self.encode(each, (*path, i)) for i, each in enumerate(value)]
            return items if type(value) is list else {"tuple": items}
        if (tag := _TAGS.get(type(value))) is None:
            kind = kind_of(value)
            return _plain(self._array(value, kind, path) if kind else value, path)
        pairs = []
        for key, each in dict(value).items():
            if type(key) not in (str, int):
                raise TypeError(f"{described(path)} has the key {quote(key)}, not a str or an int")
            pairs.append([_plain(key, path), await self.encode(each, (*path, key))])
        node = {tag: pairs}
        if is_module_state(value):
            node["metadata"] = await self.encode(value._metadata, (*path, "_metadata"))
        return node


def children(value: Any) -> Iterator[tuple[Any, Any]]:
    """The keys and values of a dict, list or tuple; none for anything else."""
    if isinstance(value, (dict, list, tuple)) and not isinstance(value, Leaf):
        for pair in dict(value).items() if isinstance(value, dict) else enumerate(value):
            yield pair
            yield_gil()


def leaves(value: Any, path: StatePath = ()) -> Iterator[tuple[StatePath, Any]]:
    """All in a state that is no dict, list or tuple."""
    if isinstance(value, Leaf) or not isinstance(value, (dict, list, tuple)):
        yield path, value
    elif len(path) > _DEEPEST:
        raise ValueError(f"{described(path[:4])} contains itself, or is nested too deeply")
    else:
        for key, each in children(value):
            yield from leaves(each, (*path, key))
