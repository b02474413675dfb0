"""Values of the types that JSON lacks: the plain value that each holds, and the way back.

A class is stored only as a label. The way back needs an example of it from the caller, so nothing
is imported or looked up by a name from a file.
"""

import copy
import dataclasses
import sys
from collections import Counter, OrderedDict
from collections.abc import Callable, Mapping
from enum import Enum, Flag
from functools import cached_property, partial
from pathlib import Path, PurePath
from typing import Any, NamedTuple

import numpy as np

from .._core import Ragged, listing, quote, used
from .._devices import is_instance

_BASES: dict[type, Callable[[Any], Any]] = {
    OrderedDict: OrderedDict,
    Counter: Counter,
    dict: dict,
    list: list,
    tuple: tuple,
    str: str.__str__,
    bytes: bytes.__bytes__,
    int: int.__int__,
    float: float.__float__,
}
PLAIN_TYPES = frozenset([*_BASES, bool, type(None)])


class Typed(NamedTuple):
    """The plain `value` that stands for another, and what the manifest says `about` that."""

    value: Any
    about: dict[str, Any]


def class_label(value: object) -> str:
    return f"{type(value).__module__}.{type(value).__qualname__}"


def is_stateful(value: object) -> bool:
    return callable(getattr(type(value), "state_dict", None))


def is_jax(value: object) -> bool:
    """What `jax.eval_shape` gives counts too, since it describes an array well enough for `out`."""
    return is_instance(value, "jax", "Array") or is_instance(value, "jax", "ShapeDtypeStruct")


def is_jax_key(array: Any) -> bool:
    dtypes = sys.modules["jax"].dtypes
    return bool(dtypes.issubdtype(array.dtype, dtypes.prng_key))


def _attributes(value: object) -> set[str]:
    return set(getattr(value, "__dict__", ()))


def _all_attributes(value: object) -> dict[str, Any]:
    """Those in its slots too."""
    state: Any = object.__getstate__(value)
    own, slots = state if isinstance(state, tuple) else (state, {})
    return {name: each for name, each in ((own or {}) | slots).items() if name != "__orig_class__"}


def _is_code(value: Any) -> bool:
    """Whether it is a function, or a bundle of them, as an optimizer of optax is."""
    if isinstance(value, tuple | list):
        return bool(value) and all(map(_is_code, value))
    if type(value) in PLAIN_TYPES or is_stateful(value) or as_typed(value):
        return False
    return callable(value) or any(map(callable, getattr(value, "__dict__", {}).values()))


def _members(value: Any) -> tuple[dict[str, Any], dict[str, list[str]]]:
    """What is stored of a dataclass; and which are other `attributes`, and `static` fields."""
    members, static = {}, []
    for each in dataclasses.fields(value):
        if hasattr(value, each.name):
            member, marks = getattr(value, each.name), each.metadata
            if (marks.get("static") or marks.get("pytree_node") is False) and _is_code(member):
                static.append(each.name)
            else:
                members[each.name] = member
    others = {
        name: each
        for name, each in _all_attributes(value).items()
        if name not in members
        and name not in static
        and not isinstance(getattr(type(value), name, None), cached_property)
    }
    about = {"attributes": list(others), "static": static}
    return members | others, {key: names for key, names in about.items() if names}


def _dtype(value: Any) -> tuple[str, str] | None:
    """Its framework and its name. NumPy's and JAX's scalar types are used as dtypes too."""
    if is_instance(value, "torch", "dtype"):
        return "torch", str(value).removeprefix("torch.")
    if isinstance(value, type) and type(value).__module__.startswith("jax."):
        return "jax", value.__name__
    if isinstance(value, type) and issubclass(value, np.generic):
        value = np.dtype(value)
    if isinstance(value, np.dtype) and value.kind != "T" and not (value.names or value.shape):
        return "numpy", str(value)
    return None


def as_typed(value: Any) -> Typed | None:
    """None unless it is of one of these types. Arrays and stateful objects are not."""

    def typed(kind: str, plain: Any, **more: Any) -> Typed:
        return Typed(plain, {"type": kind, "class": class_label(value), **more})

    if type(value) in PLAIN_TYPES or isinstance(value, np.generic):
        return None
    if isinstance(value, Enum):
        return typed("enum", value.value, name=value.name)
    if isinstance(value, tuple) and hasattr(value, "_fields") and not _attributes(value):
        return typed("named_tuple", tuple(value), fields=list(value._fields))
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        members, about = _members(value)
        return typed("dataclass", members, **about)
    if isinstance(value, Ragged):
        return typed("ragged", {"values": used(value), "offsets": value.offsets - value.offsets[0]})
    if isinstance(value, PurePath):
        return typed("path", str(value))
    if dtype := _dtype(value):
        return typed("dtype", dtype[1], framework=dtype[0])
    base = next((each for each in _BASES if isinstance(value, each)), None)
    # Attributes would be lost, unless they are a dict's own items.
    if base and not _attributes(value).difference(value if isinstance(value, dict) else ()):
        return typed("subclass", _BASES[base](value))
    return None


def as_typed_key(key: Any) -> Typed | None:
    """As `as_typed`, but a NumPy scalar is no array here."""
    if isinstance(key, np.generic) and key.dtype.kind not in "mM":
        if type(plain := key.item()) in PLAIN_TYPES:
            about = {"type": "numpy_scalar", "class": class_label(key), "dtype": str(key.dtype)}
            return Typed(plain, about)
        return None
    return as_typed(key)


def plain_key(key: Any, note: Callable[[Any, Typed], object] = lambda *_: None) -> Any:
    """A key as it comes back by default. `note` is told of each typed value in it."""
    if typed := as_typed_key(key):
        note(key, typed)
        return plain_key(typed.value, note)
    return tuple(plain_key(each, note) for each in key) if type(key) is tuple else key


def usual_example(about: Mapping[str, Any]) -> Any:
    """One that need not come from the caller, since the type is no class of theirs; or None."""
    torch = sys.modules.get("torch")
    match about:
        case {"type": "path"}:
            return Path()
        case {"type": "numpy_scalar" | "dtype"}:
            return np.dtype(float)
        case {"type": "subclass", "class": "torch.Size"}:
            return torch and torch.Size()
    return None


def _dataclass(example: Any, members: Mapping[str, Any]) -> Any:
    """It is constructed only if it has attributes that the step lacks, so that they are derived."""
    fields = dataclasses.fields(example)
    if _all_attributes(example).keys() - members.keys() - {each.name for each in fields}:
        given = (each.name for each in fields if each.init and each.name in members)
        made = dataclasses.replace(example, **{name: members[name] for name in given})
    else:
        made = copy.copy(example)
    for name, value in members.items():
        object.__setattr__(made, name, value)
    return made


def _subclass(example: Any, plain: Any) -> Any:
    if not isinstance(example, dict) or _attributes(example):
        return type(example)(plain)
    made = copy.copy(example)  # which keeps the factory of a `defaultdict`
    made.clear()
    made.update(plain)
    return made


def _found_dtype(example: Any, framework: object, name: str) -> Any:
    """Only a module that is imported already is looked at, and only a dtype is taken from it."""
    if framework == "numpy":
        return np.dtype(name).type if isinstance(example, type) else np.dtype(name)
    module = sys.modules.get("jax.numpy" if framework == "jax" else "torch")
    if _dtype(found := getattr(module, "__dict__", {}).get(name)) is None:
        raise ValueError(f"{framework} is not imported, or has no dtype {quote(name)}")
    return found


def _member(example: Enum, name: object, value: Any) -> Enum:
    if (member := type(example).__members__.get(str(name))) is not None:
        return member
    if isinstance(example, Flag):
        return type(example)(value)
    raise ValueError(f"it has no member {quote(name)}")


def maker(example: Any, node: Mapping[str, Any], plain: Any) -> Callable[[Any], Any]:
    """What gives this node's `plain` value the type of `example`, once its arrays are read.

    Raises:
        ValueError: That type cannot hold it.
    """
    kind = node["type"]
    if kind == "numpy_scalar":
        return np.dtype(str(node.get("dtype"))).type
    if kind in ("enum", "dtype"):
        if kind == "enum":
            same = _member(example, node.get("name"), plain)
        else:
            same = _found_dtype(example, node.get("framework"), str(plain))
        return lambda _: same
    own = as_typed(example)
    assert own is not None
    if type(own.value) is not type(plain):
        raise ValueError(f"it is no {type(plain).__name__}")
    if kind in ("path", "subclass"):
        return partial(_subclass, example)
    if kind == "dataclass":
        names = [each.name for each in dataclasses.fields(example)]  # some may not be set yet
        fields = sorted(name for name in names if name in own.value or name in plain)
        others = set(node.get("attributes", ())).difference(names)
        stored = sorted(str(name) for name in plain if name not in others)
        for name in node.get("static", ()):
            if name not in own.about.get("static", ()):
                raise ValueError(f"it must supply the static field {quote(name)}, as a function")
    else:
        fields, stored = own.about["fields"], node.get("fields", [])
    if fields != stored:
        raise ValueError(f"it has the fields {listing(fields, 64)}, not {listing(stored, 64)}")
    return partial(_dataclass, example) if kind == "dataclass" else type(example)._make


def jax_array(example: Any, node: Mapping[str, Any], values: Any) -> Any:
    """A JAX array that is placed as `example` is, or on the default device. This blocks."""
    jax = sys.modules["jax"]
    # One that JAX may still move must stay so, or it could not meet sharded ones in a computation.
    sharding = getattr(example, "sharding", None) if getattr(example, "committed", True) else None
    array = jax.device_put(values, None if "prng" in node else sharding)
    if array.dtype != values.dtype:
        raise ValueError(f"JAX would narrow {values.dtype} to {array.dtype}; set jax_enable_x64")
    if "prng" in node:
        array = jax.device_put(jax.random.wrap_key_data(array, impl=str(node["prng"])), sharding)
    elif node.get("weak"):  # it promotes as a Python number does; only an update keeps that
        weak = jax.numpy.full(array.shape, array.dtype.type(0).item())
        if weak.dtype == array.dtype:
            array = jax.device_put(weak.at[...].set(array), sharding)
    return jax.block_until_ready(array)
