"""The subset of Python's literals that npy headers use.

`ast.literal_eval` would do, but it compiles its input under the GIL (a second for the largest
header), has no bound on nesting, and refuses the `2L` that Python 2 wrote.
"""

import ast
import re

from .._core import MAX_NESTING, MAX_RANK, FormatError, quote, yield_gil

_TOKEN = re.compile(
    r"""\s*+(?:
        (?P<field>\('(?P<name>[^'\\\n]*+)',\ ?'(?P<dtype>[^'\\\n]*+)'\))
      | (?P<mark>[][(){}:,])
      | (?P<string>[uUbB]?(?:'(?:[^'\\\n]++|\\.)*+'|"(?:[^"\\\n]++|\\.)*+"))
      | (?P<number>[-+]?[0-9]{1,30})[lL]?
      | (?P<word>True|False|None)
      | (?P<end>\0*+\s*+\Z)
    )""",
    re.VERBOSE,
)
_WORDS = {"True": True, "False": False, "None": None}
_MAX_DEPTH = 2 * MAX_NESTING + 2  # a list and a tuple for each level of a dtype


class _Reader:
    def __init__(self, text: str) -> None:
        self._text = text
        self._position = 0
        self.advance()

    def advance(self) -> None:
        self._start = self._position
        match = _TOKEN.match(self._text, self._position)
        if match is None or match.lastgroup is None:
            raise self.unexpected()
        self.kind, self._token = match.lastgroup, match[match.lastgroup]
        self._match, self._position = match, match.end()

    def unexpected(self) -> FormatError:
        found = quote(self._text[self._start : self._start + 24])
        return FormatError(f"the header is not a literal: {found} at character {self._start}")

    def _take(self, mark: str) -> bool:
        if self._token != mark:
            return False
        self.advance()
        return True

    def value(self, depth: int = 0) -> object:
        field = self.kind == "field"  # nearly all of a large header, so it is one token
        if depth + field > _MAX_DEPTH:
            raise FormatError(f"the header's dtype is nested more than {MAX_NESTING} deep")
        yield_gil()
        if field:
            pair = self._match.group("name", "dtype")
            self.advance()
            return pair
        if self._take("["):
            return self._items("]", depth)[0]
        if self._take("("):
            items, comma = self._items(")", depth)
            return items[0] if len(items) == 1 and not comma else tuple(items)
        if self._take("{"):
            items = self._items("}", depth)[0]
            return dict(zip(items[::2], items[1::2], strict=True))
        value = self._scalar()
        self.advance()
        return value

    def _scalar(self) -> object:
        token = self._token
        if self.kind == "number":
            return int(token)
        if self.kind == "word":
            return _WORDS[token]
        if self.kind != "string":
            raise self.unexpected()
        if token[0] in "'\"" and "\\" not in token:
            return token[1:-1]
        try:
            return ast.literal_eval(token)  # one string, for its escapes
        except (SyntaxError, ValueError):
            raise self.unexpected() from None

    def _items(self, closer: str, depth: int) -> tuple[list[object], bool]:
        items: list[object] = []
        comma = True
        while not self._take(closer):
            if not comma:
                raise self.unexpected()
            items.append(self.value(depth + 1))
            if closer == "}":
                if not isinstance(items[-1], str) or not self._take(":"):
                    raise self.unexpected()
                items.append(self.value(depth + 1))
            elif len(items) > MAX_RANK and type(items[-1]) is int:
                raise FormatError(f"a shape has too many axes; an array has at most {MAX_RANK}")
            comma = self._take(",")
        return items, comma


def parse_literal(text: str) -> object:
    reader = _Reader(text)
    value = reader.value()
    if reader.kind != "end":
        raise reader.unexpected()
    return value
