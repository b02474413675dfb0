"""JSON objects, a member at a time.

One `json.loads` of a large header holds the GIL for seconds, even on a worker.
"""

import codecs
import json
import re
from collections.abc import Iterator
from typing import Any

from .._core.errors import FormatError
from .._core.text import quote
from .._runtime.pacing import Pacer

_WINDOW = 256 << 10
_SPACE = re.compile(r"[ \t\r\n]*")
_decode = json.JSONDecoder().raw_decode


class JsonScanner:
    def __init__(self, data: memoryview, encoding: str = "utf-8") -> None:
        self._unread = data
        self._utf8 = codecs.getincrementaldecoder(encoding)()
        self._text = ""
        self._position = 0
        self._pacer = Pacer()

    def _extend(self) -> bool:
        if not self._unread:
            return False
        self._pacer.breathe()
        rest = self._text[self._position :]
        size = max(_WINDOW, len(rest))
        piece, self._unread = self._unread[:size], self._unread[size:]
        try:
            self._text = rest + self._utf8.decode(bytes(piece), final=not self._unread)
        except UnicodeDecodeError as error:
            raise FormatError(f"the JSON is not UTF-8: {error.reason}") from None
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
        bounded = self.peek() != '"'
        while True:
            try:
                value, end = _decode(self._text, self._position)
            except (ValueError, RecursionError):
                large = bounded and len(self._text) - self._position > _WINDOW
                if large or not self._extend():
                    raise self._unexpected("a value") from None
            else:
                # A number may go on, even after "1." or "1e-", of which only the 1 was taken.
                if len(self._text) - end > 2 or not self._extend():
                    self._position = end
                    return value

    def keys(self) -> Iterator[str]:
        """The keys of the next object. After each, call `value`, or run through `keys`."""
        self._take("{")
        if self.peek() == "}":
            self._take("}")
            return
        while True:
            if self.peek() != '"':
                raise self._unexpected("a name")
            key = self.value()
            self._take(":")
            yield key
            self._pacer.breathe()
            if self._take(",}") == "}":
                return

    def skip(self) -> None:
        """Pass over the next value, which may be a large object of small ones."""
        if self.peek() != "{":
            self.value()
            return
        for _ in self.keys():
            self.value()

    def end(self) -> None:
        if self.peek():
            raise self._unexpected("the end")
