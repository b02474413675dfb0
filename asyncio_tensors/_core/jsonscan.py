"""JSON objects, a member at a time.

One `json.loads` of a large header holds the GIL for seconds, even on a worker.
"""

import codecs
import json
import re
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

from .errors import FormatError, quote
from .gil import yield_gil

_WINDOW = 256 << 10
_RUN_CHARS = 32 << 10
_MAX_DEPTH = 100
_SPACE = re.compile(r"[ \t\r\n]*")
_CHARACTERS = re.compile(r'(?:[^"\\]++|\\u[^"\\]{4}|\\[^u])*+')
_PAIRS = r'(?:[ \t\r\n]*+"{0}"[ \t\r\n]*+:[ \t\r\n]*+"{0}"[ \t\r\n]*+,)*+'
_PLAIN_PAIRS = re.compile(_PAIRS.format('[^"]*+'))  # several times faster on long strings
_ESCAPED_PAIRS = re.compile(_PAIRS.format(r'[^"\\]*+(?:\\.[^"\\]*+)*+'))
_NUMBERS = re.compile(r'[^"[\]{}]*,')
_ESCAPE_CHARS = len(r"\u0000")
_decode = json.JSONDecoder().raw_decode
_decode_pairs = json.JSONDecoder(object_pairs_hook=list).decode


def _check_depth(value: object) -> None:
    """What `json` can just decode is too deep for `repr` or `json.dumps` a few calls further on."""
    level: list[Any] = [value]
    for _ in range(_MAX_DEPTH):
        inner = (each.values() if type(each) is dict else each for each in level)
        level = [x for each in inner for x in each if type(x) in (dict, list)]
        if not level:
            return
    raise FormatError(f"the JSON is nested more than {_MAX_DEPTH} deep")


def member_pattern(pattern: str) -> re.Pattern[str]:
    """For `JsonScanner.members`. It must match one whole member with its comma, as valid JSON."""
    return re.compile(f"{pattern}|(?s:(.+))")  # the first text that is no such member ends the run


class JsonScanner:
    def __init__(self, data: memoryview, encoding: str = "utf-8") -> None:
        self._unread = data
        self._utf8 = codecs.getincrementaldecoder(encoding)()
        self._text = ""
        self._position = self._passed = self._whole_from = 0

    def _extend(self) -> bool:
        if not self._unread:
            return False
        yield_gil()
        rest = self._text[self._position :]
        piece, self._unread = self._unread[:_WINDOW], self._unread[_WINDOW:]
        try:
            self._text = rest + self._utf8.decode(bytes(piece), final=not self._unread)
        except UnicodeDecodeError as error:
            raise FormatError(f"the JSON is not UTF-8: {error.reason}") from None
        self._passed += self._position
        self._position = 0
        return True

    def peek(self) -> str:
        """The next character that is not white space, or "" at the end."""
        while True:
            char = self._text[self._position : self._position + 1]
            if char > " ":
                return char
            space = _SPACE.match(self._text, self._position)
            self._position = space.end() if space else self._position
            if self._position < len(self._text) or not self._extend():
                return self._text[self._position : self._position + 1]

    def _unexpected(self, expected: str) -> FormatError:
        found = quote(self._text[self._position : self._position + 40])
        return FormatError(f"the JSON is broken: expected {expected}, found {found}")

    def _take(self, choices: str) -> str:
        char = self.peek()
        if not char or char not in choices:
            raise self._unexpected(" or ".join(map(repr, choices)))
        self._position += 1
        return char

    def value(self) -> Any:
        """The next value. Only a string may be larger than a few hundred kilobytes."""
        first = self.peek()
        while True:
            try:
                value, end = _decode(self._text, self._position)
            except (ValueError, RecursionError):
                if first == '"':
                    return self._long_string()
                if len(self._text) - self._position > _WINDOW or not self._extend():
                    raise self._unexpected("a value") from None
            else:
                # A number may go on, even after "1." or "1e-", of which only the 1 was taken.
                if len(self._text) - end > 2 or not self._extend():
                    if end - self._position > 2 * _MAX_DEPTH and first in "[{":
                        _check_depth(value)
                    self._position = end
                    return value

    def tree(self) -> Any:
        """The next value, of any size, and as deep as Python's stack allows."""
        if (first := self.peek()) not in ("[", "{"):
            return self.value()
        if (start := self._passed + self._position) >= self._whole_from:
            try:
                value, self._position = _decode(self._text, self._position)
                return value
            except ValueError:  # what begins just inside it would be tried in vain too
                self._whole_from = start + _RUN_CHARS // 4
        if first == "{":
            return {key: self.tree() for key in self.keys()}
        items = []
        for _ in self.elements():
            if run := _NUMBERS.match(self._text, self._position, self._position + _RUN_CHARS):
                try:
                    items += _decode(f"[{run[0]}0]")[0][:-1]
                except ValueError:
                    raise self._unexpected("a list's values") from None
                self._position = run.end()
            items.append(self.tree())
        return items

    def _long_string(self) -> str:
        """A window at a time. It is gathered as UTF-8, since one emoji makes a `str` 4x larger."""
        gathered = bytearray()
        self._position += 1
        while True:
            match = _CHARACTERS.match(self._text, self._position)
            assert match is not None
            try:
                piece, end = _decode(f'"{match[0]}"')[0], match.end()
            except ValueError:
                raise self._unexpected("a string") from None
            ended, left = self._text.startswith('"', end), len(self._text) - end
            if not ended and "\ud800" <= piece[-1:] < "\udc00":  # its other half may follow
                piece, end = piece[:-1], end - _ESCAPE_CHARS
            gathered += piece.encode("utf-8", "surrogatepass")
            self._position = end + ended
            if ended:
                return gathered.decode("utf-8", "surrogatepass")
            if left >= _ESCAPE_CHARS or not self._extend():
                raise self._unexpected("the rest of a string")

    def elements(self, brackets: str = "[]") -> Iterator[None]:
        """Stops before each element of the next list, or each member of the next object."""
        opening, closing = brackets[0], brackets[1]
        self._take(opening)
        if self.peek() == closing:
            self._take(closing)
            return
        more = "," + closing
        while True:
            yield
            yield_gil()
            if self._take(more) == closing:
                return

    def key(self) -> str:
        if self.peek() != '"':
            raise self._unexpected("a name")
        key: str = self.value()
        self._take(":")
        return key

    def members(self, pattern: re.Pattern[str]) -> list[list[str]]:
        """Take the next run of members that match, many times faster than one by one.

        It gives a list for each group of the pattern, or none if the next member is another.
        """
        yield_gil()
        text = self._text[self._position : self._position + _RUN_CHARS]
        parts, step = pattern.split(text), pattern.groups + 1
        rest = len(parts) > 1 and parts[-2]
        stop = len(parts) - 1 - (step if rest else 0)
        self._position += len(text) - len(rest or "")
        return [parts[group:stop:step] for group in range(1, step - 1)] if stop else []

    def keys(self) -> Iterator[str]:
        """The keys of the next object. After each, call `value`, or run through `keys`."""
        for _ in self.elements("{}"):
            yield self.key()

    def strings(
        self, what: str | None, counted: Callable[[int], None]
    ) -> Iterator[tuple[str, str]]:
        """The members of the next object, whose values are strings that each give `what`.

        With None for `what`, any other value is given as its JSON text.

        Runs of them are first only counted, which is many times faster than decoding them, so
        that `counted` can refuse too many before they take time and memory.
        """
        runs: deque[str | tuple[str, str]] = deque()
        count = 0
        for _ in self.elements("{}"):
            span = self._position, self._position + _RUN_CHARS
            escaped = self._text.find("\\", *span) >= 0
            match = (_ESCAPED_PAIRS if escaped else _PLAIN_PAIRS).match(self._text, *span)
            if match and (run := match[0]):
                runs.append(run)
                self._position = match.end()
                quotes = run.count('"')
                if escaped:
                    quotes -= run.replace("\\\\", "").count('\\"')
                count += quotes // 4
            key, value = self.key(), self.value()
            if not isinstance(value, str) and what is None:
                value = json.dumps(value)
            elif not isinstance(value, str):
                raise FormatError(f"{what} {quote(key)} is {quote(value)}, not a string")
            runs.append((key, value))
            counted(count := count + 1)
        while runs:
            each = runs.popleft()
            try:
                pairs = _decode_pairs(f"{{{each[:-1]}}}") if isinstance(each, str) else [each]
            except json.JSONDecodeError as error:
                found = quote(error.doc[error.pos : error.pos + 40])
                raise FormatError(f"the JSON is broken: expected a string, found {found}") from None
            yield from pairs
            yield_gil()

    def skip(self) -> None:
        """Skip the next value, which may be a large object of small ones."""
        if self.peek() != "{":
            self.value()
            return
        for _ in self.keys():
            self.value()

    def end(self) -> None:
        if self.peek():
            raise self._unexpected("the end")
