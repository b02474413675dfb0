"""Flat buffers of bytes."""

import re
import sys
from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, TypeAlias

import numpy as np

from .dtypes import HostArray
from .views import view_of

if TYPE_CHECKING:
    from typing_extensions import Buffer as Buffer
elif sys.version_info >= (3, 12):
    from collections.abc import Buffer
else:
    Buffer = bytes | bytearray | memoryview

Ranges: TypeAlias = Sequence[tuple[int, memoryview]]
"""Offsets in a source, each with the buffer that the bytes there belong in."""

_BYTE = np.dtype(np.uint8)
_FIELD_NAMES = re.compile(r":[^:]*:")


def byte_view(buffer: Buffer | HostArray, *, writable: bool = False) -> memoryview:
    """A flat view of a contiguous buffer's bytes."""
    if isinstance(buffer, np.ndarray) and buffer.flags.c_contiguous and not buffer.dtype.hasobject:
        view = view_of(np.ndarray(buffer.nbytes, _BYTE, buffer))  # also for bfloat16 and dates
    else:
        view = view_of(buffer)
        if not view.c_contiguous:
            raise ValueError("the buffer is not contiguous")
        if "O" in view.format and "O" in _FIELD_NAMES.sub("", view.format):
            raise TypeError("the buffer holds Python objects")
        view = view.cast("B") if view.nbytes else view_of(b"" if view.readonly else bytearray())
    if writable and view.readonly:
        raise TypeError("the buffer is read-only")
    return view


def drop_bytes(views: list[memoryview], count: int) -> None:
    """Remove the first `count` bytes from a list of buffers."""
    done = 0
    while done < len(views) and count >= len(views[done]):
        count -= len(views[done])
        done += 1
    del views[:done]
    if count:
        views[0] = views[0][count:]


def regroup(views: Iterable[memoryview], size: int) -> Iterator[list[memoryview]]:
    """The same bytes in groups of `size`; the last may be smaller."""
    group, room = [], size
    for view in views:
        rest = view
        while rest:
            group.append(rest[:room])
            rest, room = rest[room:], room - len(group[-1])
            if not room:
                yield group
                group, room = [], size
    if group:
        yield group


def contiguous(ranges: Ranges) -> Iterator[tuple[int, list[memoryview], int]]:
    """Group ranges that follow one another: each group's offset, buffers and size."""
    start = end = 0
    views: list[memoryview] = []
    for offset, view in ranges:
        if offset != end and views:
            yield start, views, end - start
            views = []
        if not views:
            start = offset
        views.append(view)
        end = offset + len(view)
    if views:
        yield start, views, end - start
