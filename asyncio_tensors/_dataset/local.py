"""The rows that lie plainly in local files, as tables for the core's gathers."""

import os
from collections.abc import Iterator, Sequence
from contextlib import suppress

from .._core import yield_gil
from .._native import RowColumn, RowFile, RowFiles, RowSegment
from .files import changed
from .table import Column, Committed, File, Segment, Stamp


def _row_file(file: File) -> RowFile:
    old = file.version
    yield_gil()
    if isinstance(old, Stamp):
        return RowFile(file.where, *old)
    assert isinstance(old, Committed)
    inode = 0
    with suppress(OSError):  # `LogRows` checks the bytes of the file that has this name now
        inode = os.stat(file.where).st_ino
    return RowFile(file.where, old.size, inode=(inode, 0))


class LocalRows:
    """A table for each column, with or without the rows that are in `logs`. This blocks.

    Attributes:
        files: Those that the tables refer to. None is opened yet.
        partial: The columns that have other rows too.
    """

    def __init__(self, columns: Sequence[Column], *, logs: bool) -> None:
        self.logs = logs
        self._numbers: dict[File, int] = {}
        self.tables = {
            column: RowColumn(column.width, self._segments(column)) for column in columns
        }
        self.partial = {c for c in columns if len(self.tables[c]) < len(c.segments)}
        files = list(self._numbers)
        self.files = RowFiles(
            map(_row_file, files), lambda number, how: changed(files[number], how)
        )

    def __contains__(self, segment: Segment) -> bool:
        return segment.file.local and not segment.coded and (self.logs or not segment.file.shard)

    def _segments(self, column: Column) -> Iterator[RowSegment]:
        for start, each in zip(column.starts.tolist(), column.segments, strict=False):
            if each in self:
                number = self._numbers.setdefault(each.file, len(self._numbers))
                offset = each.offset + each.first * each.stride
                yield RowSegment(start, start + each.rows, number, offset, each.stride)
            yield_gil()
