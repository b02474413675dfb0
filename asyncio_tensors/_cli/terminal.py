"""Everything that is printed. Outside text cannot reach a terminal as anything but text."""

import io
import os
import stat
import sys
from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import Any, TextIO

from .._core import quote
from .._io import open_without_waiting

PROGRAM = "asyncio-tensors"
_WIDEST_COLUMN = 100


def _escaped(line: str) -> str:
    """Controls, bidi marks and lone surrogates are all unprintable."""
    if line.isprintable():
        return line
    return "".join(each if each.isprintable() else repr(each)[1:-1] for each in line)


def _write(stream: TextIO | None, lines: Iterable[str]) -> None:
    if stream is not None:  # it was closed when the process began
        encoding = stream.encoding or "ascii"
        for line in lines:
            stream.write(
                _escaped(line).encode(encoding, "backslashreplace").decode(encoding) + "\n"
            )
        stream.flush()


def show(lines: Iterable[str]) -> None:
    """Print results."""
    _write(sys.stdout, lines)


def tell(kind: str, message: str) -> None:
    """Print an error or a warning, as one line."""
    with suppress(OSError):  # there is nowhere left to say so
        _write(sys.stderr, [f"{PROGRAM}: {kind}: {message}"])


def wants_progress() -> bool:
    return sys.stderr is not None and sys.stderr.isatty()


def name(text: str) -> str:
    """A name as it is, or in quotes if it could be taken for another."""
    plain = text and text.isprintable() and text == text.strip() and not set(text) & set("\\'\"")
    return text if plain else repr(text)


def size(nbytes: float) -> str:
    for unit in ("B", "KiB", "MiB", "GiB", "TiB"):
        if nbytes < 1024 or unit == "TiB":
            break
        nbytes /= 1024
    return f"{nbytes:.0f} B" if unit == "B" else f"{nbytes:,.1f} {unit}"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def table(rows: Sequence[Sequence[str]]) -> Iterable[str]:
    """A rare long cell does not widen its column."""
    widths = [
        max((len(cell) for cell in column if len(cell) <= _WIDEST_COLUMN), default=0)
        for column in zip(*rows, strict=True)
    ]
    return ("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def _is_terminal(path: str, flags: int) -> bool:
    with suppress(OSError, ValueError):
        if stat.S_ISCHR(os.stat(path).st_mode):
            fd = open_without_waiting(path, flags | os.O_NOCTTY)
            with io.FileIO(fd, "w" if flags else "r") as file:
                return file.isatty()
    return False


def endpoint(given: str, *, writing: bool) -> Any:
    """The source or target that an argument names. It must not be a terminal."""
    if given == "-":
        stream: Any = sys.stdout if writing else sys.stdin
        label = "standard output" if writing else "standard input"
        if stream is None:
            raise OSError(f"{label} is closed")
        if not stream.isatty():  # a buffer's lock could be left with a thread that is blocked
            return getattr(stream.buffer, "raw", stream.buffer)
    elif _is_terminal(given, os.O_WRONLY if writing else os.O_RDONLY):
        label = quote(given)
    else:
        return given
    raise ValueError(f"{label} is a terminal, and tensors are binary; use a pipe or a file")
