"""Shuffled rows from mapped files: one NumPy call for many rows, and no system call for any.

Touching a page past the end of a file kills the process, so sizes are checked before every read.
All of this blocks.
"""

import mmap
import os
import threading
from collections.abc import Collection, Sequence
from contextlib import ExitStack, suppress
from itertools import repeat
from time import perf_counter

import numpy as np

from .._core import Exposed, address_of, blocked_since, yield_gil
from .cold import announce
from .files import changed, check_unchanged, reopen_store
from .picks import RowBuffer, Rows
from .table import Column, File, Indices

_PIECE_BYTES = 256 << 10  # stays in the core's cache between its two copies


class _Mapping:
    def __init__(self, file: File, cleanup: ExitStack) -> None:
        self._file = file
        self._store = reopen_store(file)
        cleanup.callback(self._store.close)
        self.fd = self._store.file.fileno()
        # Retention may remove a log's shard, and the mapping still has its rows.
        self._named = file.shard is None and os.fstat(self.fd).st_nlink > 0
        self.memory = mmap.mmap(self.fd, file.version.size or 0, access=mmap.ACCESS_READ)
        cleanup.callback(self._unmap)
        self.address = address_of(np.frombuffer(self.memory, np.uint8))

    def check(self) -> None:
        if not check_unchanged(self._file, self._store).st_nlink and self._named:
            raise changed(self._file, "it was removed or replaced")
        yield_gil()

    def _unmap(self) -> None:
        with suppress(BufferError):  # a traceback holds a view, and the mapping will go with it
            self.memory.close()


class _MappedColumn:
    def __init__(self, column: Column, mappings: Sequence[_Mapping]) -> None:
        """There is a mapping for each segment."""
        self._column = column
        self._mappings = mappings
        self._strides = np.array([each.stride for each in column.segments], np.int64)
        self._offsets = np.array(
            [each.offset + each.first * each.stride for each in column.segments], np.int64
        )
        self._addresses = np.array([each.address for each in mappings], np.int64)

    def _locate(self, rows: Indices) -> tuple[Indices, Indices]:
        """Each row's segment, and its offset in that one's file."""
        which = np.searchsorted(self._column.starts, rows, "right") - 1
        within = rows - self._column.starts[which]
        return which, self._offsets[which] + within * self._strides[which]

    def touched(self, rows: Indices) -> Sequence[_Mapping]:
        if len(self._mappings) <= 4:
            return self._mappings
        used = np.flatnonzero(np.bincount(self._locate(rows)[0]))
        return [self._mappings[index] for index in used.tolist()]

    def announce(self, rows: Indices) -> None:
        which, offsets = self._locate(np.sort(rows))
        for index in np.flatnonzero(np.bincount(which)).tolist():
            starts = offsets[which == index].tolist()
            announce(self._mappings[index].fd, zip(starts, repeat(self._column.width)))

    def copy(self, rows: Indices, target: RowBuffer) -> None:
        column, size = self._column, target.size
        if len(self._mappings) == 1 and self._strides[0] == column.width:
            shape, memory = (len(column), column.width), self._mappings[0].memory
            table: Rows = np.frombuffer(
                memory, np.uint8, shape[0] * shape[1], int(self._offsets[0])
            ).reshape(shape)
            for index, block in enumerate(target.blocks):  # any other mode copies twice
                began = perf_counter()
                table.take(rows[index * size : (index + 1) * size], 0, block, "clip")
                blocked_since(began)
            return
        # One view of all the mappings, in which a row may begin at any byte. Only the addresses
        # of real rows are ever looked up in it.
        which, offsets = self._locate(rows)
        addresses = self._addresses[which] + offsets
        lowest = int(addresses.min())
        addresses -= lowest
        shape = (int(addresses.max()) + 1, column.width)
        step = max(1, _PIECE_BYTES // column.width)
        everything = np.asarray(Exposed(self._mappings, lowest, shape, (1, 1), "|u1"))
        try:
            for index, block in enumerate(target.blocks):
                wanted = addresses[index * size : (index + 1) * size]
                for row in range(0, len(block), step):
                    block[row : row + step] = everything[wanted[row : row + step]]
        finally:
            del everything  # whatever prints a traceback's variables must not read it


class MappedColumns:
    """Columns whose rows all lie plainly in local files. Any number of threads may read."""

    def __init__(self, columns: Collection[Column]) -> None:
        files = dict.fromkeys(each.file for column in columns for each in column.segments)
        # Two threads of quick system calls would pass the GIL between them, and starve the loop.
        self._announcing = threading.Lock()
        with ExitStack() as cleanup:
            mappings = {file: _Mapping(file, cleanup) for file in files}
            self._columns = {
                column: _MappedColumn(column, [mappings[each.file] for each in column.segments])
                for column in columns
            }
            self._cleanup = cleanup.pop_all()

    def __contains__(self, column: Column) -> bool:
        return column in self._columns

    def read(self, rows: Indices, targets: dict[Column, RowBuffer], *, cold: bool) -> None:
        touched = {each for column in self._columns.values() for each in column.touched(rows)}
        for mapping in touched:
            mapping.check()
        if cold:
            with self._announcing:
                for mapped in self._columns.values():
                    mapped.announce(rows)
        for column, mapped in self._columns.items():
            mapped.copy(rows, targets[column])
        for mapping in touched:
            mapping.check()

    def close(self) -> None:
        self._cleanup.close()
