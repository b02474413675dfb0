"""Nested state as JSON, with each array replaced by its name."""

import base64
import math
import sys
from collections.abc import Iterator
from typing import Any

import numpy as np

from .._core import packed_type, quote, yield_gil
from .._devices import Operand, is_instance
from .._formats import fits_a_step
from .._reading import STATE_MAPPINGS, Leaf, StatePath
from .._runtime import Workers, on_calling_thread, pace, wait_detached
from .pretrained import pretrained_record
from .tensors import operand_of
from .typed import (
    PLAIN_TYPES,
    as_typed,
    as_typed_key,
    class_label,
    is_jax_key,
    is_stateful,
    plain_key,
)

_TAGS: dict[type, str] = {kind: tag for tag, kind in STATE_MAPPINGS.items()}
_DEEPEST = 64
_NODES_PER_TURN = 128


def kind_of(value: object) -> str | None:
    """The kind of array that it is, or None for any other value."""
    if isinstance(value, (np.ndarray, np.generic)):
        return "numpy" if isinstance(value, np.ndarray) else "scalar"
    if is_instance(value, "torch", "Tensor"):
        return "torch"
    if is_instance(value, "cupy", "ndarray"):
        return "cupy"
    if is_instance(value, "jax", "Array"):
        return "jax"
    return "dlpack" if hasattr(type(value), "__dlpack__") else None


def is_module_state(value: object) -> bool:
    """Whether it is what a torch module's `state_dict` gave."""
    return getattr(value, "__dict__", {}).get("_metadata") is not None


def described(path: StatePath, root: str = "state") -> str:
    return root + "".join(f"[{quote(key)}]" for key in path)


def check_depth(path: StatePath, root: str = "state") -> None:
    if len(path) > _DEEPEST:
        raise ValueError(f"{described(path[:4], root)} contains itself, or is nested too deeply")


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
    advice = (
        '; in a dataclass, mark a function with field(metadata={"static": True}), and `out` '
        "supplies it"
    )
    raise TypeError(
        f"{described(path)} is of type {kind.__name__}; a state holds arrays, objects with "
        "state_dict, dicts, lists, tuples, dataclasses, enums, paths, dtypes, None, bools, ints, "
        f"floats, strings and bytes{advice * callable(value)}"
    )


def _key(key: Any, path: StatePath) -> Any:
    if type(key) is str:
        return key
    if typed := as_typed_key(key):
        return {**typed.about, "value": _key(typed.value, path)}
    if type(key) is tuple:
        return {"tuple": [_key(each, path) for each in key]}
    if type(key) not in PLAIN_TYPES or isinstance(key, dict | list) or key != key:
        raise TypeError(
            f"{described(path)} has the key {quote(key)}; a key is a string, a number other than "
            "NaN, bytes, None, an enum, a path, a dtype, or a tuple of these"
        )
    return _plain(key, path)


def _jax_values(array: Any) -> Any:
    """This blocks."""
    jax = sys.modules["jax"]
    return jax.block_until_ready(jax.random.key_data(array) if is_jax_key(array) else array)


def state_of(value: Any, role: str) -> Any:
    """What the `state_dict` of a stateful object gives, on the caller's thread."""
    if is_stateful(state := on_calling_thread(value.state_dict)):
        raise TypeError(f"the state_dict of {role} gives another stateful object, not its state")
    return state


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
        if kind == "torch" and is_instance(value, "torch.distributed.tensor", "DTensor"):
            raise TypeError(
                f"{role} is a DTensor, of which this rank has only a shard; use "
                "torch.distributed.checkpoint with asyncio_tensors.dcp, or its full_tensor()"
            )
        array = operand_of(value, role, writable=writable)
        if (gpu := array.span.gpu) is not None:
            self._count = 0
            array.producer = self._streams.setdefault((kind, gpu), array.producer)
        return array


class Encoder:
    """Turns a state into JSON. `arrays` then has its arrays, by name.

    Args:
        waiters: Threads on which to wait for JAX. Without them it refuses all typed values, as it
            must for what no `out` will give its types back.
    """

    def __init__(self, waiters: Workers | None = None) -> None:
        self.arrays: dict[str, Operand] = {}
        self._names, self._walk, self._waiters = Names(), Walk(), waiters

    async def operand(self, value: Any, kind: str, role: str) -> Operand:
        if kind == "jax" and self._waiters and (is_jax_key(value) or not value.is_ready()):
            value = await wait_detached(self._waiters.submit(_jax_values, value))
        try:
            array = self._walk.operand(value, kind, role)
        except ValueError as error:
            raise TypeError(*error.args) from None
        if not fits_a_step(array.dtype):
            packed = packed_type(array.dtype)
            what = f"is packed as {packed}" if packed else f"has the dtype {array.dtype}"
            raise TypeError(f"{role} {what}, which is not stored")
        return array

    async def _array(self, value: Any, kind: str, path: StatePath) -> Any:
        array = await self.operand(value, kind, described(path))
        self.arrays[name := self._names(path)] = array
        if kind not in ("jax", "dlpack"):
            gpu = array.span.gpu
            return Leaf(name, kind, "cpu" if gpu is None else f"cuda:{gpu}")._asdict()
        if kind == "dlpack":
            return Leaf(name)._asdict()
        node: dict[str, Any] = {"type": "jax", "value": Leaf(name)._asdict()}
        if is_jax_key(value):
            return node | {"prng": str(sys.modules["jax"].random.key_impl(value))}
        return node | {"weak": True} if value.weak_type else node

    async def _mapping(self, value: Any, tag: str, path: StatePath) -> Any:
        pairs, keys = [], dict[Any, Any]()
        for key, each in dict(value).items():
            encoded, plain = _key(key, path), plain_key(key)
            if keys.setdefault(plain, key) is not key:
                raise TypeError(
                    f"{described(path)} has the keys {quote(keys[plain])} and {quote(key)}, which "
                    "would be stored as the same"
                )
            pairs.append([encoded, await self.encode(each, (*path, plain))])
        node = {tag: pairs}
        if is_module_state(value):
            node["metadata"] = await self.encode(value._metadata, (*path, "_metadata"))
        return node

    async def encode(self, value: Any, path: StatePath = ()) -> Any:
        if self._walk.turn_is_due():
            await pace()
        check_depth(path)
        if type(value) in (list, tuple):
            items = [await self.encode(each, (*path, i)) for i, each in enumerate(value)]
            return items if type(value) is list else {"tuple": items}
        if tag := _TAGS.get(type(value)):
            return await self._mapping(value, tag, path)
        if type(value) in PLAIN_TYPES or type(value) is Leaf:
            return _plain(value, path)
        if kind := kind_of(value):
            return await self._array(value, kind, path)
        if self._waiters and is_stateful(value):
            node = await self.encode(state := state_of(value, described(path)), path)
            more = await pretrained_record(value, state, self._waiters)
            return {"type": "stateful", "class": class_label(value), **more, "value": node}
        if self._waiters and (typed := as_typed(value)):
            try:
                return typed.about | {"value": await self.encode(typed.value, path)}
            except TypeError as error:
                if "attributes" in typed.about:
                    error.add_note(
                        f"{described(path)} is a dataclass, which is saved with all its "
                        "attributes; for its fields alone, save dataclasses.asdict() of it"
                    )
                raise
        return _plain(value, path)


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
    else:
        check_depth(path)
        for key, each in children(value):
            yield from leaves(each, (*path, key))
