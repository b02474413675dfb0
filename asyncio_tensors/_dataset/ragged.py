"""Rows of varying length. Where each starts and stops is gathered first, and then its values."""

from collections.abc import Sequence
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
from .local import LocalRows
from .table import Column, File, Indices, Segment

Reads: TypeAlias = dict[Segment, list[tuple[int, memoryview]]]
"""By tensor of values, offsets in its plain bytes, and the memory for what is there."""


class RaggedBatch:
    """One batch of one such column. Once its `values` have been read, call `result`.

    Attributes:
        firsts, counts: For each row, its first value's number in the column, and how many it has.
    """

    def __init__(self, column: Column, rows: Indices, spans: HostArray) -> None:
        assert column.value is not None
        self._column, size = column, column.value.nbytes
        starts, stops, lengths = spans[:, 0], spans[:, -1], np.diff(spans)
        which = np.searchsorted(column.starts, rows, "right") - 1
        falling = (spans[:, 1:] < spans[:, :-1]).any(axis=1)
        if (wrong := (starts < 0) | falling | (stops > column.value_counts[which])).any():
            raise self._damaged(column.segments[which[wrong.argmax()]], "its offsets are wrong")
        self.firsts, self.counts = column.value_starts[which] + starts, stops - starts
        shape = int(self.counts.sum()), *column.value.shape
        self.values = host_empty(shape, column.value.dtype)
        self._rows = Ragged(self.values, offsets_of(lengths.reshape(-1)))
        self._count, self._first = len(rows), column.segments[which[0]]
        self._which, self._starts, self._size = which, starts, size

    def reads(self, done: LocalRows) -> Reads:
        """What is left to read, apart from the values that are `done`."""
        which, starts, size = self._which, self._starts, self._size
        offsets, reads = offsets_of(self.counts), Reads()
        view = byte_view(self.values) if self.values.nbytes else view_of(b"")
        onward = (np.diff(starts) == self.counts[:-1]) & (which[1:] == which[:-1])
        edges = [0, *(np.flatnonzero(~onward) + 1).tolist(), len(which)]
        for low, high in pairwise(edges):
            part = view[offsets[low] * size : offsets[high] * size]
            source = self._column.segments[which[low]].values
            if part and isinstance(source, bytes):
                copy_bytes(part, view_of(source)[int(starts[low]) * size :][: len(part)])
            elif part and isinstance(source, Segment) and source not in done:
                reads.setdefault(source, []).append((int(starts[low]) * size, part))
            yield_gil()
        return reads

    def _damaged(self, segment: Segment, why: object) -> FormatError:
        name = quote(self._column.spec.name)
        return FormatError(f"{segment.file.label}: column {name} is damaged: {why}")

    def result(self) -> Array:
        if not is_text((spec := self._column.spec).dtype):
            return self._rows
        try:
            return decode_text(self._rows).reshape(self._count, *spec.shape)
        except ValueError as error:
            raise self._damaged(self._first, error) from None


def value_reads(
    batches: Sequence[RaggedBatch], done: LocalRows
) -> tuple[list[tuple[File, Ranges]], list[tuple[Segment, Ranges]]]:
    """All their reads, ascending: in each file, and in each tensor that must be decoded."""
    plain: dict[File, list[tuple[int, memoryview]]] = {}
    coded: Reads = {}
    for batch in batches:
        for segment, ranges in batch.reads(done).items():
            if segment.coded:
                coded.setdefault(segment, []).extend(ranges)
            else:
                moved = [(segment.offset + offset, view) for offset, view in ranges]
                plain.setdefault(segment.file, []).extend(moved)
    for ranges in (*plain.values(), *coded.values()):
        ranges.sort(key=lambda each: each[0])
    return list(plain.items()), list(coded.items())
