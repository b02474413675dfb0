"""Rows of varying length. Where each starts and stops is gathered first, and then its values."""

from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import TypeAlias

import numpy as np

from .._core import (
    Array,
    FormatError,
    HostArray,
    Ragged,
    Ranges,
    byte_view,
    copy_bytes,
    decode_text,
    is_text,
    offsets_of,
    quote,
    view_of,
    yield_gil,
)
from .._runtime import host_empty
from .table import Column, File, Indices, Segment

Reads: TypeAlias = dict[File, list[tuple[int, memoryview]]]


class RaggedBatch:
    """One batch of one such column. Making it plans its `reads`; after those, call `result`."""

    def __init__(self, column: Column, rows: Indices, spans: HostArray) -> None:
        assert column.value is not None
        self._column, size = column, column.value.nbytes
        starts, stops = spans.T
        which = np.searchsorted(column.starts, rows, "right") - 1
        if (wrong := (starts < 0) | (stops < starts) | (stops > column.value_counts[which])).any():
            raise self._damaged(column.segments[which[wrong.argmax()]], "its offsets are wrong")
        offsets = offsets_of(stops - starts)
        values = host_empty((int(offsets[-1]), *column.value.shape), column.value.dtype)
        self._rows, self._first = Ragged(values, offsets), column.segments[which[0]]
        self.reads: Reads = {}
        view = byte_view(values) if values.nbytes else view_of(b"")
        onward = (starts[1:] == stops[:-1]) & (which[1:] == which[:-1])
        edges = [0, *(np.flatnonzero(~onward) + 1).tolist(), len(rows)]
        for low, high in pairwise(edges):
            part = view[offsets[low] * size : offsets[high] * size]
            source = column.segments[which[low]].values
            if part and isinstance(source, Segment):
                offset = source.offset + int(starts[low]) * size
                self.reads.setdefault(source.file, []).append((offset, part))
            elif part and source is not None:
                copy_bytes(part, view_of(source)[int(starts[low]) * size :][: len(part)])
            yield_gil()

    def _damaged(self, segment: Segment, why: object) -> FormatError:
        name = quote(self._column.spec.name)
        return FormatError(f"{segment.file.label}: column {name} is damaged: {why}")

    def result(self) -> Array:
        try:
            return decode_text(self._rows) if is_text(self._column.spec.dtype) else self._rows
        except ValueError as error:
            raise self._damaged(self._first, error) from None


def by_file(batches: Sequence[RaggedBatch]) -> Iterator[tuple[File, Ranges]]:
    """All their reads, ascending in each file."""
    reads: Reads = {}
    for batch in batches:
        for file, ranges in batch.reads.items():
            reads.setdefault(file, []).extend(ranges)
    for file, ranges in reads.items():
        yield file, sorted(ranges, key=lambda each: each[0])
