"""The rows that one read wants of a segment that is remote, coded or a log's, and where they go."""

from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import TypeAlias

import numpy as np
import numpy.typing as npt

from .._core import Ranges, view_of, yield_gil
from .._runtime import host_empty
from .table import Column, Indices, Segment

Rows: TypeAlias = npt.NDArray[np.uint8]
"""Bytes, with one row of the dataset to each row of the array."""

_NEAR_BYTES = 2048
"""Rows that begin this close together cost less to read in one piece than one by one."""


class RowBuffer:
    """One column of a read, in blocks. Only the last may be shorter than the first."""

    def __init__(self, blocks: Sequence[Rows]) -> None:
        self.blocks = blocks
        self.size, self.width = blocks[0].shape
        self.views = [view_of(block.reshape(-1)) for block in blocks]

    def runs(self, start: int, stop: int) -> Iterator[tuple[int, int, int]]:
        """Cut places where blocks end: each part's block, first row in that, and length."""
        while start < stop:
            block, row = divmod(start, self.size)
            count = min(self.size - row, stop - start)
            yield block, row, count
            start += count

    def put(self, places: Indices, source: Rows, rows: Indices) -> None:
        if _consecutive(places) and _consecutive(rows):
            at = int(rows[0])
            for block, row, count in self.runs(int(places[0]), int(places[-1]) + 1):
                self.blocks[block][row : row + count] = source[at : at + count]
                at += count
            return
        order = np.argsort(places)
        places, rows = places[order], rows[order]
        cuts = np.searchsorted(places, np.arange(len(self.blocks) + 1) * self.size).tolist()
        for block, (low, high) in enumerate(pairwise(cuts)):
            if low < high:
                self.blocks[block][places[low:high] - block * self.size] = source[rows[low:high]]


def _consecutive(numbers: Indices) -> bool:
    if numbers[-1] - numbers[0] != len(numbers) - 1:
        return False
    return len(numbers) < 3 or bool((np.diff(numbers) == 1).all())


class Pick:
    """`rows` of the segment's tensor, which do not fall, go to `places` in `target`."""

    def __init__(self, segment: Segment, rows: Indices, places: Indices, target: RowBuffer) -> None:
        self.segment = segment
        self.rows = rows
        self.places = places
        self.target = target
        self._block: Rows | None = None

    def ranges(self) -> Ranges:
        """What to read, for a segment that is not coded. Call `finish` afterwards."""
        target, stride, width = self.target, self.segment.stride, self.target.width
        count, low, high = len(self.rows), int(self.rows[0]), int(self.rows[-1]) + 1
        offset = self.segment.offset + low * stride
        ranges = []
        if stride == width and _consecutive(self.rows) and _consecutive(self.places):
            start = int(self.places[0])
            for block, row, run in target.runs(start, start + count):
                ranges.append((offset, target.views[block][row * width : (row + run) * width]))
                offset += run * width
        elif count > 4 and (high - low) * stride <= count * _NEAR_BYTES:
            span = host_empty(((high - low - 1) * stride + width,))
            self._block = np.ndarray((high - low, width), np.uint8, span, strides=(stride, 1))
            ranges.append((offset, view_of(span)))
        else:
            for number, place in zip(self.rows.tolist(), self.places.tolist(), strict=True):
                block, row = divmod(place, target.size)
                view = target.views[block][row * width : (row + 1) * width]
                ranges.append((offset + (number - low) * stride, view))
                yield_gil()
        return ranges

    def finish(self) -> None:
        block, self._block = self._block, None
        if block is not None:
            self.target.put(self.places, block, self.rows - self.rows[0])


def picks(column: Column, rows: Indices, target: RowBuffer) -> Iterator[Pick]:
    places = np.argsort(rows, kind="stable")
    rows = rows[places]
    cuts = np.searchsorted(rows, column.starts)
    for index in np.flatnonzero(np.diff(cuts)).tolist():
        segment, part = column.segments[index], slice(cuts[index], cuts[index + 1])
        yield Pick(
            segment, rows[part] + (segment.first - column.starts[index]), places[part], target
        )
        yield_gil()
