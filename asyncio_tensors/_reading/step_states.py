"""A step's nested state, from the JSON of its manifest."""

import base64
from collections import Counter, OrderedDict
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple, NoReturn, TypeAlias

from .._core import FormatError, quote, yield_gil

StatePath: TypeAlias = tuple[Hashable, ...]

STATE_MAPPINGS = {"dict": dict, "ordered_dict": OrderedDict, "counter": Counter}
_KINDS = ("numpy", "scalar", "torch", "cupy")


class Leaf(NamedTuple):
    """An array in a stored state: its tensor's name, its type, and where it was."""

    tensor: str
    kind: str = "numpy"
    device: str = "cpu"


def _no_array(path: StatePath, leaf: Leaf) -> NoReturn:
    raise ValueError("a key holds an array")


def _decoded(node: Any, path: StatePath, leaf: Callable[[StatePath, Leaf], Any]) -> Any:
    yield_gil()
    match node:
        case list(items):
            return [_decoded(each, (*path, i), leaf) for i, each in enumerate(items)]
        case {"type": str(), "value": value}:  # the plain value stands for it
            return _decoded(value, path, leaf)
        case {"tuple": list(items)}:
            return tuple(_decoded(items, path, leaf))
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
                if (key := _decoded(encoded, path, _no_array)) in result:
                    raise ValueError(f"the key {quote(key)} comes twice")
                result[key] = _decoded(each, (*path, key), leaf)
            if "metadata" in node:
                result._metadata = _decoded(node["metadata"], (*path, "_metadata"), leaf)
            return result
    return node


def decode_state(node: Any, leaf: Callable[[StatePath, Leaf], Any] = lambda _, leaf: leaf) -> Any:
    """The state, with what `leaf` gives for each array. This may take long."""
    try:
        return _decoded(node, (), leaf)
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError) as error:
        raise FormatError(f"the manifest's state is damaged: {quote(str(error))}") from None
