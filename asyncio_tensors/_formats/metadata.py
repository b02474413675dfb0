"""A file's plain values as metadata, which is text: a string as it is, and all else as JSON."""

import json
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

import numpy as np

from .._core import HostArray, yield_gil

_VALUES_PER_STEP = 1024


def decoded(data: bytes | bytearray) -> str:
    """Bytes that are not UTF-8 become escapes, so that none is lost."""
    return data.decode(errors="backslashreplace")


def _as_string(value: object) -> str:
    return decoded(value) if isinstance(value, bytes) else str(value)


as_json: Callable[[Any], str] = json.JSONEncoder(ensure_ascii=False, default=_as_string).encode


def listed(array: HostArray) -> Any:
    """An array as Python's values. A float has the fewest digits that tell it from its like."""
    if (names := array.dtype.names) is not None:
        if array.ndim:
            return [listed(array[row, ...]) for row in range(len(array))]
        return {name: listed(array[name]) for name in names}
    if array.dtype.kind == "c":
        return listed(np.stack([array.real, array.imag], -1))
    if array.dtype.kind == "f" and array.itemsize < 8:
        with np.errstate(invalid="ignore"):
            array = array.astype(str).astype(float)
    return array.tolist()


def array_json(array: HostArray) -> str:
    """Nested lists, made in steps that are short enough to share the GIL."""
    yield_gil()
    if array.size <= _VALUES_PER_STEP:
        return as_json(listed(array)) if array.size else "[]"
    step = _VALUES_PER_STEP * len(array) // array.size
    parts = (
        array_json(array[row : row + step])[1:-1] if step else array_json(array[row])
        for row in range(0, len(array), step or 1)
    )
    return f"[{', '.join(parts)}]"


def free_name(name: str, taken: Collection[str]) -> str:
    """`name`, with a number after it if it is taken."""
    while name in taken:
        name += f"#{len(taken)}"
    return name


class LazyMetadata(Mapping[str, str]):
    """Metadata in which a value may be a function, which gives its text when that is asked for."""

    def __init__(self, entries: dict[str, str | Callable[[], str]]) -> None:
        self._entries = entries

    def __getitem__(self, key: str) -> str:
        if not isinstance(value := self._entries[key], str):
            value = self._entries[key] = value()
        return value

    def __contains__(self, key: object) -> bool:
        return key in self._entries

    def __iter__(self) -> Iterator[str]:
        return iter(self._entries)

    def __len__(self) -> int:
        return len(self._entries)

    def __repr__(self) -> str:
        return repr(dict(self))
