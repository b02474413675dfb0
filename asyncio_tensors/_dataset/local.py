"""The rows that lie plainly in local files, as tables for the core's gathers."""

import os
from collections.abc import Iterable, Sequence
from contextlib import suppress
from itertools import pairwise

from .._core import yield_gil
from .._native import RowColumn, RowFile, RowFiles, RowSegment
from .files import changed
from .table import Column, Committed, File, Indices, Segment, Stamp


def _row_file(file: File) -> RowFile:
    old = file.version
    yield_gil()
    if isinstance(old, Stamp):
        return RowFile(file.where, old.size, old.mtime, old.inode, old.start, old.sample)
    assert isinstance(old, Committed)
    inode = 0
    with suppress(OSError):  # `LogRows` checks the bytes of the file that has this name now
        inode = os.stat(file.where).st_ino
    return RowFile(file.where, old.size, inode=(inode, 0))


def local_files(columns: Sequence[Column]) -> tuple[RowFiles, dict[File, int]]:
    """Their files, none of which is opened yet, and the number of each."""
    files = list(dict.fromkeys(s.file for each in columns for s in each.parts() if s.file.local))
    opened = RowFiles(map(_row_file, files), lambda number, how: changed(files[number], how))
    return opened, {file: number for number, file in enumerate(files)}


class LocalRows:
    """A table for each column, with or without the rows that are in `logs`. This blocks.

    Attributes:
        values: For the columns whose rows vary in length, the tables of their values.
        partial: The columns that have other rows too.
    """

    def __init__(self, columns: Sequence[Column], numbers: dict[File, int], *, logs: bool) -> None:
        self.logs, self._numbers = logs, numbers
        self.rows = {c: self._table(c.width, c.starts, c.segments) for c in columns}
        self.values = {
            c: self._table(c.value.nbytes, c.value_starts, (each.values for each in c.segments))
            for c in columns
            if c.value is not None
        }
        self.partial = {c for c in columns if len(self.rows[c]) < len(c.segments)}

    def __contains__(self, segment: Segment) -> bool:
        return segment.file.local and not segment.coded and (self.logs or not segment.file.shard)

    def _table(self, width: int, starts: Indices, segments: Iterable[object]) -> RowColumn:
        own = []
        for (start, stop), each in zip(pairwise(starts.tolist()), segments, strict=True):
            if isinstance(each, Segment) and each in self:
                offset = each.offset + each.first * each.stride
                own.append(RowSegment(start, stop, self._numbers[each.file], offset, each.stride))
            yield_gil()
        return RowColumn(width, own)
