"""What the state dicts in a torch file hold beside tensors: plain values, and modules' versions.

Values are rebuilt from the inert pickle, and only those that come out exactly as they were saved.
"""

import re
from bisect import bisect_left
from collections import OrderedDict
from collections.abc import Callable, Collection, Iterator
from functools import partial
from typing import Any, NamedTuple, TypeAlias

from .._core import FormatError, Limits, index_of, quote, yield_gil
from .base import Parser
from .pickled_values import MAX_DEPTH, unwrapped
from .pickles import Global, Node, is_small_int
from .torch import Torch, main_pickle
from .torch_tensors import TENSOR_MAKERS

EXTRA_STATE = re.compile(r"(?:^|[./])_extra_state(?=/|$)")
"""Ends at the end of the name of a module's extra state, in that name or in one of a part."""

SavedValue: TypeAlias = Callable[[Callable[[str], Any]], Any]
"""Rebuilds a value, given what makes a tensor from its name. Raises `FormatError` if it cannot."""

_ORDERED = Global("collections", "OrderedDict")
_SCALARS = (type(None), bool, int, float, str, bytes)


class SavedDict(NamedTuple):
    """A dict that holds tensors, or the outermost one.

    Attributes:
        prefix: What its keys follow in their names.
        names: Those of its tensors and its `values`.
        values: By name, extra state that is not a tensor, and all else that holds no tensor.
        versions: Its `_metadata`, by the path of each module.
    """

    prefix: str
    names: list[str]
    values: dict[str, SavedValue]
    versions: dict[str, Any]


def _pairs(value: Any) -> list[tuple[Any, Any]] | None:
    """The items of a dict or an OrderedDict."""
    if type(value) is not Node or value.maker not in (None, _ORDERED):
        return None
    pairs = unwrapped(value).pairs
    return None if value.args else list(zip(pairs[::2], pairs[1::2], strict=True))


def _is_key(key: Any) -> bool:
    return is_small_int(key) or key is None or type(key) in (str, bool)


class _Values:
    """The values of one pickle."""

    def __init__(self, tensors: Collection[str], has_sets: bool) -> None:
        self._tensors = sorted(tensors)
        self._built: dict[int, Any] = {}
        self._has_sets = has_sets

    def _following(self, name: str) -> str:
        place = bisect_left(self._tensors, name)
        return self._tensors[place] if place < len(self._tensors) else "\0"

    def _holds_tensors(self, name: str) -> bool:
        return any(self._following(name + joint).startswith(name + joint) for joint in "/.")

    def dicts(self, value: Any, prefix: str, depth: int = 0) -> Iterator[SavedDict]:
        pairs = _pairs(value)
        saved = SavedDict(prefix, [], {}, {})
        for key, item in enumerate(value) if type(value) in (list, tuple) else pairs or ():
            if not _is_key(key):
                continue
            if self._following(name := f"{prefix}{key}") == name:
                saved.names.append(name)
            elif EXTRA_STATE.search(name) or not self._holds_tensors(name):
                saved.names.append(name)
                saved.values[name] = partial(self.build, item, name, 0)
            elif depth < MAX_DEPTH:
                yield from self.dicts(item, f"{name}/", depth + 1)
            yield_gil()
        if pairs is not None:
            yield saved._replace(versions=self._versions(value))

    def _versions(self, node: Node) -> dict[str, Any]:
        found = next((item for key, item in _pairs(node.state) or () if key == "_metadata"), None)
        versions = {}
        for path, own in _pairs(found) or ():
            if type(path) is str:  # `load_state_dict(assign=True)` leaves its own mark in there
                versions[path] = {
                    key: item
                    for key, item in _pairs(own) or ()
                    if type(key) is str and key != "assign_to_params_buffers"
                    if type(item) in _SCALARS
                }
            yield_gil()
        return versions

    def build(self, value: Any, name: str, depth: int, tensor: Callable[[str], Any]) -> Any:
        if type(value) in _SCALARS:
            return value
        if depth == MAX_DEPTH:
            raise FormatError(f"it holds itself, or is nested more than {MAX_DEPTH} deep")
        if id(value) not in self._built:
            self._built[id(value)] = self._build_new(value, name, depth + 1, tensor)
        yield_gil()
        return self._built[id(value)]

    def _build_new(self, value: Any, name: str, depth: int, tensor: Callable[[str], Any]) -> Any:
        def part(key: Any, item: Any) -> Any:
            if not _is_key(key):
                raise FormatError(f"a key in {quote(name)} is not a string or a small integer")
            return self.build(item, f"{name}/{key}", depth, tensor)

        if type(value) in (list, tuple):
            if self._has_sets:
                raise FormatError(f"{quote(name)} may be a set")
            return type(value)(part(*each) for each in enumerate(value))
        if (pairs := _pairs(value)) is not None and value.state is None:
            return (OrderedDict if value.maker else dict)((k, part(k, item)) for k, item in pairs)
        match maker := value.maker if type(value) is Node else value:
            case Global("torch._utils", kind) if type(value) is Node and kind in TENSOR_MAKERS:
                return tensor(name)
        kind = f"{maker.module}.{maker.name}" if type(maker) is Global else "an object"
        raise FormatError(f"{quote(name)} needs {quote(kind)}, and nothing in a file is called")


class StateDicts(Torch):
    """Parses a torch file whose tensors have these names. It gives `found`, and an empty index."""

    def __init__(self, tensors: Collection[str]) -> None:
        self.found: list[SavedDict] = []
        self._tensors = tensors

    def parse(self, start: int, size: int | None, limits: Limits) -> Parser:
        assert size is not None
        if pickle := (yield from main_pickle(start, size, limits)):
            self.found += _Values(self._tensors, pickle.has_sets).dicts(pickle.value, "")
        return index_of(self.name, (), size)
