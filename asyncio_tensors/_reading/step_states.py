"""A step's nested state, from the JSON of its manifest."""

import base64
from collections import Counter, OrderedDict
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple, NoReturn, TypeAlias

from .._core import FormatError, quote, yield_gil

StatePath: TypeAlias = tuple[Hashable, ...]

STATE_MAPPINGS = {"dict": dict, "ordered_dict": OrderedDict, "counter": Counter}
KEY = ...
"""In a path, it leads to a dict's keys, and not to one of its values."""
_KINDS = ("numpy", "scalar", "torch", "cupy")


class Leaf(NamedTuple):
    """An array in a stored state: its tensor's name, its type, and where it was."""

    tensor: str
    kind: str = "numpy"
    device: str = "cpu"


def _no_array(path: StatePath, leaf: Leaf) -> NoReturn:
    raise ValueError("a key holds an array")


_OnLeaf: TypeAlias = Callable[[StatePath, Leaf], Any]
_OnValue: TypeAlias = Callable[[StatePath, Any, Any], Any] | None


def rebuild_state(node: Any, leaf: _OnLeaf, made: _OnValue, path: StatePath = ()) -> Any:
    """As `decode_state`, for one that this has accepted.

    `made(path, node, plain)` gives what stands for each value and key, the innermost first. Paths
    are of plain keys.
    """
    yield_gil()
    plain = _decoded(node, leaf, made, path)
    return plain if made is None else made(path, node, plain)


def _decoded(node: Any, leaf: _OnLeaf, made: _OnValue, path: StatePath) -> Any:
    match node:
        case list(items):
            return [rebuild_state(each, leaf, made, (*path, i)) for i, each in enumerate(items)]
        case {"type": str(), "value": value}:  # the plain value stands for it
            return _decoded(value, leaf, made, path)
        case {"tuple": list(items)}:
            return tuple(_decoded(items, leaf, made, path))
        case {"tensor": str(name), "kind": kind, "device": str(device)} if kind in _KINDS:
            return leaf(path, Leaf(name, kind, device))
        case {"int": text}:
            return int(text, 16)
        case {"float": text}:
            return float(text)
        case {"bytes": text}:
            return base64.b64decode(text, validate=True)
        case dict():
            [tag] = node.keys() - {"metadata"}
            result = STATE_MAPPINGS[tag]()
            for encoded, each in node[tag]:
                own = key = _decoded(encoded, _no_array, None, path)
                if made is not None:
                    own = rebuild_state(encoded, _no_array, made, (*path, KEY))
                if own in result:
                    raise ValueError(f"the key {quote(key)} comes twice")
                result[own] = rebuild_state(each, leaf, made, (*path, key))
            if "metadata" in node:
                result._metadata = _decoded(node["metadata"], leaf, None, (*path, "_metadata"))
            return result
    return node


def decode_state(node: Any, leaf: _OnLeaf = lambda _, leaf: leaf) -> Any:
    """The state's plain values, with what `leaf` gives for each array. This may take long."""
    try:
        return rebuild_state(node, leaf, None)
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError) as error:
        raise FormatError(f"the manifest's state is damaged: {quote(str(error))}") from None
