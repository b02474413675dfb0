"""What a pickle holds besides tensors: its keys as names, and its plain values as metadata.

Plain values may add up to 32 times the pickle and 1 MiB more, as text. Further ones are left out.
"""

from collections.abc import Iterator, Mapping
from typing import Any

from .._core import quote, yield_gil
from .metadata import as_json, decoded, free_name, listed
from .pickled_numpy import PickledNumpy
from .pickles import Global, Node, Persistent
from .torch_tensors import Described

MAX_DEPTH = 100
_KEY_PARTS, _KEY_BYTES = 64, 4096
_INT_BITS = 2000  # Python may refuse to print more than 640 digits
_STEP_COST, _FREE_TEXT, _TEXT_RATIO, _MOST_TEXT = 16, 1 << 20, 32, 256 << 20
"""The memo can repeat a value countless times, so the text is bounded by the pickle's size."""

_HOLDERS = {
    *(Global(m, name) for m in ("builtins", "__builtin__") for name in ("set", "frozenset")),
    *(Global("collections", name) for name in ("Counter", "deque")),
    Global("torch", "Size"),
}
"""Containers that are made from a list or a dict."""
_DICTS = Global("collections", "OrderedDict"), Global("collections", "defaultdict")
_NAMESPACES = Global("argparse", "Namespace"), Global("types", "SimpleNamespace")
_OURS = "asyncio_tensors."

Path = tuple["Path", str, str] | None
"""A value's parent's path, what joins its name to the parent's, and its key."""


def path_name(path: Path) -> str:
    parts: list[str] = []
    while path is not None:
        path, joint, key = path
        parts += key, joint
    return "".join(parts[-2::-1]) if parts else "arr_0"


def class_of(node: Node) -> Global | None:
    match node.maker.id if type(node.maker) is Persistent else None:
        case ("module", Global() as kind, *_):  # with its source, in a legacy file
            return kind
    match node.maker, node.args:
        case Global("copyreg" | "copy_reg", "_reconstructor"), (Global() as kind, *_):
            return kind
    return node.maker if type(node.maker) is Global else None


def unwrapped(value: Any) -> Any:
    """The list or dict that a set, a Counter or a typed container of TorchScript's stands for."""
    if type(value) is not Node or type(maker := value.maker) is not Global or value.pairs:
        return value
    if maker in _HOLDERS or maker.module == "torch.jit._pickle":
        inner = value.args[0] if value.args and not value.items else value.items
        return inner if type(inner) in (list, tuple, Node) else value
    match value.args:
        case [list(pairs)] if maker == _DICTS[0] and not value.items:  # Python 2's
            if all(type(pair) in (list, tuple) and len(pair) == 2 for pair in pairs):
                value.args, value.pairs = (), [each for pair in pairs for each in pair]
    return value


def attribute_dicts(state: Any) -> Iterator[Any]:
    """An object's state, or if that is a dict and slots, the two."""
    parts = state if type(state) is tuple and len(state) == 2 else [state]
    return (part for part in parts if part is not None)


def is_dict(value: Any) -> bool:
    return type(value) is Node and value.maker is None


class Keys:
    """Gives a dict's keys as text."""

    def __init__(self, numpy: PickledNumpy) -> None:
        self._numpy = numpy
        self._parts = 0

    def _repr(self, key: Any) -> str:
        """Much as Python prints it. Raises `ValueError` if that would not tell it apart."""
        self._parts += 1
        kind = type(key)
        if self._parts > _KEY_PARTS or (kind in (str, bytes) and len(key) > _KEY_BYTES):
            raise ValueError
        if key is None or kind in (str, bytes, bool, float):
            return repr(key)
        if kind is int and key.bit_length() <= _INT_BITS:
            return repr(key)
        if kind is Global and len(key.module) + len(key.name) <= _KEY_BYTES:
            return ".".join(key)
        if kind is tuple:
            return f"({', '.join(map(self._repr, key))}{',' * (len(key) == 1)})"
        if kind is Node and (scalar := self._numpy.scalar(key)) is not None:
            return str(scalar[()])
        made = kind is Node and key.args and key.state is None and not key.pairs and not key.items
        if made and type(key.maker) is Global and len(key.maker.name) <= _KEY_BYTES:  # as an enum
            return f"{key.maker.name}({', '.join(map(self._repr, key.args))})"
        raise ValueError

    def text(self, key: Any) -> str | None:
        """None for a key that has none, such as a tensor."""
        if type(key) is str:
            return key
        if type(key) is bytes and len(key) <= _KEY_BYTES:
            return decoded(key)
        self._parts = 0
        try:
            return self._repr(key)
        except ValueError:
            return None

    def entries(self, node: Node) -> Iterator[tuple[str, Any]]:
        pairs = unwrapped(node).pairs if node.maker in _DICTS else node.pairs
        for place in range(0, len(pairs), 2):
            text = self.text(pairs[place])
            yield f"<key {place // 2}>" if text is None else text, pairs[place + 1]


class _NotPlainError(Exception):
    pass


class _TooMuchError(Exception):
    pass


class Values:
    """Gathers the plain values of a pickle, under names like those of its tensors.

    A list of plain values is one value. `tensors` are passed over, but for their attributes.

    Attributes:
        skipped: What is neither a tensor nor a plain value.
    """

    def __init__(
        self,
        root: Any,
        nbytes: int,
        tensors: Mapping[Any, Described],
        numpy: PickledNumpy,
        path: Path,
    ) -> None:
        self.metadata: dict[str, str] = {}
        self.skipped: list[str] = []
        self._tensors, self._numpy, self._keys = tensors, numpy, Keys(numpy)
        self._room = _FREE_TEXT + min(_TEXT_RATIO * nbytes, _MOST_TEXT + nbytes)
        self._open: set[int] = set()
        self._texts: dict[int, str | None] = {}  # by id; None for what is not plain
        try:
            self._walk(root, path)
        except _TooMuchError:
            self.skipped.append("the rest of its plain values, which repeat too many times")

    def _spend(self, count: int) -> None:
        self._room -= count
        if self._room < 0:
            raise _TooMuchError
        yield_gil()

    def _name(self, path: Path) -> str:
        self._spend(len(name := path_name(path)))
        return name

    def _entries(self, value: Any) -> list[tuple[str | None, Any]] | None:
        """Those of a dict of any class, or of a namespace; else None."""
        if type(value) is not Node or value.items:
            return None
        kind = class_of(value)
        if not (is_dict(value) or kind in (*_DICTS, *_NAMESPACES) or value.pairs):
            return None
        states = list(attribute_dicts(value.state))
        if (value.args and kind not in _DICTS) or not all(map(is_dict, states)):
            return None
        entries = []
        for node in value, *states:
            for place in range(0, len(node.pairs), 2):
                key = self._keys.text(node.pairs[place])
                self._spend(1 + len(key or ""))
                if node is value or key != "_metadata":  # the versions of a state dict's modules
                    entries.append((key, node.pairs[place + 1]))
        return entries

    def _scalar(self, value: Any) -> Any:
        kind = type(value)
        if value is None or kind in (str, bool, float):
            return value
        if kind is int and value.bit_length() <= _INT_BITS:
            return value
        if kind is Global and value.module == "torch":  # a dtype
            return ".".join(value)
        scalar = self._numpy.scalar(value) if kind is Node else None
        if scalar is not None and scalar.dtype.kind in "biufcU":
            return listed(scalar)
        raise _NotPlainError

    def _container_json(self, value: Any, depth: int) -> str | None:
        try:
            if type(value) in (list, tuple):
                return f"[{', '.join([self._json(item, depth + 1) for item in value])}]"
            if (entries := self._entries(value)) is None:
                return as_json(self._scalar(value))
            if all(key is not None for key, _ in entries):
                parts = [f"{as_json(key)}: {self._json(item, depth + 1)}" for key, item in entries]
                return f"{{{', '.join(parts)}}}"
        except _NotPlainError:
            pass
        return None

    def _json(self, value: Any, depth: int) -> str:
        text = None
        if type(value) not in (list, tuple, Node):
            text = as_json(self._scalar(value))
        elif id(value) in self._texts:
            text = self._texts[id(value)]
        elif depth <= MAX_DEPTH:
            text = self._texts[id(value)] = self._container_json(unwrapped(value), depth)
        if text is None:
            raise _NotPlainError
        self._spend(_STEP_COST + len(text))
        return text

    def _add(self, path: Path, text: str) -> None:
        self._spend(len(text))
        name = self._name(path)
        name = "/" * name.startswith(_OURS) + name
        if self.metadata.get(name) != text:
            self.metadata[free_name(name, self.metadata)] = text

    def _skip(self, path: Path, what: str) -> None:
        self.skipped.append(f"{quote(self._name(path))}, {what}" if path else what)

    def _parts(self, value: Any, path: Path) -> list[tuple[str | None, Any]]:
        """Keep a plain value, or give the parts of a container that is not kept whole."""
        if type(value) in (Node, Persistent) and value in self._tensors:
            states = filter(is_dict, attribute_dicts(self._tensors[value].attributes))
            return [entry for state in states for entry in self._entries(state) or ()]
        if entries := self._entries(value):
            return entries
        try:
            if entries is not None or type(value) in (list, tuple):
                if (text := self._json(value, 0)) not in ("[]", "{}") or path:
                    self._add(path, text)
            elif (plain := self._scalar(value)) is not None or path:
                self._add(path, plain if isinstance(plain, str) else as_json(plain))
        except _NotPlainError:
            if type(value) in (list, tuple):
                return [(str(place), item) for place, item in enumerate(value)]
            kind = class_of(value) if type(value) is Node else None
            if type(value) is Global:
                self._skip(path, f"the class or function {quote('.'.join(value))}")
            else:
                name = ".".join(kind) if kind else type(value).__name__
                self._skip(path, f"an object of the kind {quote(name)}")
        return []

    def _walk(self, value: Any, path: Path) -> None:
        self._spend(_STEP_COST)
        if id(value) in self._open or len(self._open) > MAX_DEPTH:
            self._skip(path, "a container that holds itself")
            return
        self._open.add(id(value))
        for place, (key, item) in enumerate(self._parts(unwrapped(value), path)):
            inner = path, "/", f"<key {place}>" if key is None else key
            if key is None:
                self._skip(inner, "whose key is an object")
            self._walk(item, inner)
        self._open.remove(id(value))
