"""Reads a pickle as inert data. Nothing that it names is imported, called or hashed."""

import codecs
import io
import pickletools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from .._core import FormatError, LimitError, Limits, TruncatedError, advising, quote, yield_gil

_MOST_OPCODES = 5_000_000
"""Enough for about 100,000 tensors. Where `max_header_bytes` is set, that is the only bound."""
_TEXT_STEP = 256 << 10
_BEFORE_BYTES = {"BINPUT", "LONG_BINPUT", "BINGET", "LONG_BINGET"}
"""What precedes the text that stands for bytes: the function that encodes it, through the memo."""


class Global(NamedTuple):
    """A class or function, by its name."""

    module: str
    name: str


@dataclass(slots=True, eq=False)
class Persistent:
    """A reference to something outside the pickle."""

    id: Any


@dataclass(slots=True, eq=False)
class Node:
    """What calling `maker` with `args` would give; or with no `maker`, a dict.

    Attributes:
        pairs: The keys and values that were set on it, in turn.
        items: What was appended or added to it.
        state: What it was built from afterwards; as a rule, its attributes.
    """

    maker: Any = None
    args: tuple[Any, ...] = ()
    pairs: list[Any] = field(default_factory=list)
    items: list[Any] = field(default_factory=list)
    state: Any = None


def is_small_int(value: Any) -> bool:
    """Whether it is safe to compare, print and hash. Longer ones could be made to collide."""
    return type(value) is int and value.bit_length() <= 64


_LITERALS = {
    "INT", "BININT", "BININT1", "BININT2", "LONG", "LONG1", "LONG4", "FLOAT", "BINFLOAT", "UNICODE",
    "BINUNICODE", "BINUNICODE8", "SHORT_BINUNICODE", "BINBYTES", "BINBYTES8", "SHORT_BINBYTES",
    "BYTEARRAY8", "NONE",
}  # fmt: skip


def _checked(value: Any, *kinds: type) -> Any:
    if type(value) not in kinds:
        raise ValueError(f"expected {kinds[0].__name__}, found {type(value).__name__}")
    return value


def _text_or_bytes(data: bytes) -> str | bytes:
    """A string of Python 2's, which torch takes as UTF-8."""
    try:
        return data.decode()
    except UnicodeDecodeError:
        return data


class _Machine:
    """pickle's stack machine, over inert values."""

    def __init__(self, resolve: Callable[[Any], Any]) -> None:
        self.stack: list[Any] = []
        self._resolve = resolve
        self._encoded: dict[int, tuple[str, bytes]] = {}
        self._outer: list[list[Any]] = []
        self._memo: dict[int, Any] = {}
        self.persistents: list[Any] = []
        self.has_sets = False

    def _pop(self, count: int) -> list[Any]:
        return [self.stack.pop() for _ in range(count)][::-1]

    def _since_mark(self) -> list[Any]:
        values, self.stack = self.stack, self._outer.pop()
        return values

    def _extend(self, values: list[Any]) -> None:
        target = _checked(self.stack[-1], list, Node)
        (target if type(target) is list else target.items).extend(values)

    def _set(self, values: list[Any]) -> None:
        if len(values) % 2:
            raise ValueError("a key has no value")
        _checked(self.stack[-1], Node).pairs.extend(values)

    def _push(self, value: Any) -> None:
        self.stack.append(value)

    def _call(self, maker: Any, args: tuple[Any, ...], keywords: list[Any]) -> Any:
        """Before protocol 3, bytes are a call that encodes text."""
        match maker:
            case Global("_codecs", "encode") if len(args) == 2 and args[1] == "latin1":
                if id(text := _checked(args[0], str)) not in self._encoded:
                    self._encoded[id(text)] = text, text.encode("latin-1")
                return self._encoded[id(text)][1]
            case Global("__builtin__", "bytes") if not args:
                return b""
        return Node(maker, args, items=keywords)

    def step(self, name: str, argument: Any) -> None:
        match name:
            case _ if name in _LITERALS:
                self._push(argument)
            case "BINPUT" | "LONG_BINPUT" | "PUT" | "MEMOIZE":
                place = len(self._memo) if argument is None else argument
                if not 0 <= place < 1 << 32:
                    raise ValueError("a memo's number is out of range")
                self._memo[place] = self.stack[-1]
            case "BINGET" | "LONG_BINGET" | "GET":
                self._push(self._memo[argument])
            case "MARK":
                self._outer.append(self.stack)
                self.stack = []
            case "TUPLE" | "FROZENSET":
                self.has_sets |= name == "FROZENSET"
                self._push(tuple(self._since_mark()))
            case "TUPLE1" | "TUPLE2" | "TUPLE3" | "EMPTY_TUPLE":
                self._push(tuple(self._pop(0 if name == "EMPTY_TUPLE" else int(name[-1]))))
            case "NEWTRUE" | "NEWFALSE":
                self._push(name == "NEWTRUE")
            case "REDUCE" | "NEWOBJ" | "NEWOBJ_EX":
                maker, args, *keywords = self._pop(3 if name == "NEWOBJ_EX" else 2)
                self._push(self._call(maker, _checked(args, tuple), keywords))
            case "BINPERSID" | "PERSID":
                self._push(self._resolve(self.stack.pop() if argument is None else argument))
                self.persistents.append(self.stack[-1])
            case "EMPTY_DICT":
                self._push(Node())
            case "SETITEM" | "SETITEMS":
                self._set(self._pop(2) if name == "SETITEM" else self._since_mark())
            case "EMPTY_LIST" | "EMPTY_SET":
                self.has_sets |= name == "EMPTY_SET"
                self._push([])
            case "APPEND" | "APPENDS" | "ADDITEMS":
                self._extend(self._pop(1) if name == "APPEND" else self._since_mark())
            case _:
                self._rare_step(name, argument)

    def _rare_step(self, name: str, argument: Any) -> None:
        match name:
            case "GLOBAL":
                self._push(Global(*argument.partition(" ")[::2]))
            case "STACK_GLOBAL":
                self._push(Global(*(_checked(each, str) for each in self._pop(2))))
            case "BUILD":
                state = self.stack.pop()
                _checked(self.stack[-1], Node).state = state
            case "STRING" | "BINSTRING" | "SHORT_BINSTRING":
                self._push(_text_or_bytes(argument.encode("latin-1")))
            case "LIST":
                self._push(self._since_mark())
            case "DICT":
                values = self._since_mark()
                self._push(Node())
                self._set(values)
            case "INST":
                self._push(Node(Global(*argument.partition(" ")[::2]), tuple(self._since_mark())))
            case "OBJ":
                maker, *args = self._since_mark()
                self._push(Node(maker, tuple(args)))
            case "EXT1" | "EXT2" | "EXT4":
                self._push(Global("copyreg", str(argument)))
            case "POP" if self.stack:
                self.stack.pop()
            case "POP" | "POP_MARK":
                self._since_mark()
            case "DUP":
                self._push(self.stack[-1])
            case "PROTO" | "FRAME" | "STOP" | "READONLY_BUFFER":
                pass
            case _:
                raise ValueError(f"{name} is not supported")


class Unpickled(NamedTuple):
    """A pickle's value, its persistent references, and the offset where it ends.

    If it `has_sets`, any list or tuple in its value may stand for one.
    """

    value: Any
    persistents: list[Any]
    end: int
    has_sets: bool


def _long_text(file: io.BytesIO, end: int) -> str:
    """In steps, which share the GIL. Such text is as a rule the bytes of a NumPy array."""
    decoder, pieces = codecs.getincrementaldecoder("utf-8")("surrogatepass"), []
    while left := end - file.tell():
        pieces.append(decoder.decode(file.read(min(left, _TEXT_STEP)), left <= _TEXT_STEP))
        yield_gil()
    return "".join(pieces)


def _opcodes(file: io.BytesIO, data: bytes) -> Iterator[tuple[str, Any]]:
    for opcode, argument, _ in pickletools.genops(file):
        yield opcode.name, argument
        if opcode.name in _BEFORE_BYTES and data.startswith(b"X", at := file.tell()):
            end = at + 5 + int.from_bytes(data[at + 1 : at + 5], "little")
            if at + _TEXT_STEP < end <= len(data):
                file.seek(at + 5)
                yield "BINUNICODE", _long_text(file, end)


def read_pickle(
    data: bytes, start: int, limits: Limits, resolve: Callable[[Any], Any] = Persistent
) -> Unpickled:
    """Parse the pickle at `start`. Raises `TruncatedError` if `data` ends first.

    `resolve` gives the value of a persistent reference.
    """
    file, machine = io.BytesIO(data), _Machine(resolve)
    most = _MOST_OPCODES if limits.max_header_bytes is None else len(data)
    file.seek(start)
    at, stepping = start, False
    try:
        for count, (name, argument) in enumerate(_opcodes(file, data)):
            stepping = True
            machine.step(name, argument)
            at, stepping = file.tell(), False
            if not count & 255:
                yield_gil()
                if count > most:
                    error = LimitError(f"its pickle has over {most:,} opcodes; to allow it, ")
                    raise advising(error, "limits", "pass limits=Limits(max_header_bytes=2**31)")
        stepping = True
        return Unpickled(machine.stack.pop(), machine.persistents, at, machine.has_sets)
    except (ValueError, LookupError, DeprecationWarning) as error:
        if not stepping and file.tell() == len(data):
            raise TruncatedError(f"its pickle is cut short, after {at:,} bytes") from None
        why = "it takes a value that is not there" if isinstance(error, LookupError) else error
        raise FormatError(f"its pickle is damaged at byte {at:,}: {quote(str(why))}") from None
