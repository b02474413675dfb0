"""The newest journal and its shard: committing to them, and taking over what other writers did.

Everything here blocks, and needs the log's lock. After an error, a head is not used again.

The count in a shard's header is the commit record. Rows, values and, in a synced journal, the line
are on the disk before it covers them, and it is before they are acknowledged. It lies in the file's
first 64 bytes, so the disk writes it whole or not at all. A new shard is committed by its name.
So only the last line can be of a commit that never ended. It is finished if its rows are whole, and
else taken back. Any other disagreement is damage or a careless copy, and is refused.
"""

import errno
import logging
import os
from collections.abc import Mapping, Sequence
from contextlib import suppress

import numpy as np

from .._core import (
    Array,
    DType,
    FormatError,
    HostArray,
    byte_view,
    encode_text,
    is_text,
    is_variable_spec,
    join_rows,
    quote_path,
    yield_gil,
)
from .._formats import MOST_HEADER_BYTES, row_dtype, rows_header, value_spec, values_header
from .._io import make_folder, sync_folder
from .._native import Call, Chain, crc32
from .._runtime import host_empty
from .file import File, remove
from .format import SEAL, Commit, Marker
from .journal import Journal
from .names import SALVAGE, UNFINISHED, VALUES, journal_name, rows_name, values_name
from .producers import Draft
from .shard import check_columns, parse_header

logger = logging.getLogger("asyncio_tensors.ingest")

_STEP_BYTES = 4 << 20
Lines = list[tuple[Commit, int]]
Added = list[tuple[File, HostArray]]


def refusal(path: str, what: str) -> FormatError:
    return FormatError(f"{quote_path(path)} {what}; nothing was changed. {SALVAGE}")


def header_of(shard: File) -> tuple[DType, int, int]:
    return parse_header(shard.read(0, MOST_HEADER_BYTES), quote_path(shard.path))


class Head:
    """Journal `number` of the folder, open for appending, with its shard if that has been begun.

    Attributes:
        journal: Its lines that are committed.
        rows, values: The shard's files; the latter by column.
    """

    _row: DType

    def __init__(self, folder: str, number: int, first_lines: bytes | None = None) -> None:
        """With `first_lines`, it makes the journal."""
        self._folder, self.journal = folder, Journal(number)
        self.number, self._rows_path = number, os.path.join(folder, rows_name(number))
        self.rows: File | None = None
        self.values: dict[str, File] = {}
        self._has_durable_names = False
        path = os.path.join(folder, journal_name(number))
        self.file = File(path, "r+") if first_lines is None else File.whole(path, first_lines)
        if first_lines is not None:
            self.journal.feed(first_lines)

    def close(self) -> None:
        for file in (self.file, *self._files):
            file.close()

    @property
    def _files(self) -> list[File]:
        return [] if self.rows is None else [self.rows, *self.values.values()]

    @property
    def end(self) -> int:
        """The offset of the next row."""
        assert self.journal.start is not None
        return self.journal.start.offset + self.journal.rows

    @property
    def nbytes(self) -> int:
        """The size of the shard's rows and values."""
        return sum(file.end for file in self._files)

    def checks(self) -> list[Call]:
        """These fail if a line has been added, or if the journal or the shard has lost its name."""
        rows = [] if self.rows is None else [Call.check(self.rows.fd, self.rows.path)]
        return [Call.check(self.file.fd, self.file.path, self.journal.size), *rows]

    def _open_values(self, marker: Marker, mode: str) -> None:
        for place, name in enumerate(self._row.names or ()):
            if is_variable_spec(marker.columns[name]):
                each = value_spec(marker.columns[name])
                path = os.path.join(self._folder, values_name(self.number, place))
                self.values[name] = File(path, mode, len(values_header(each)), each.nbytes)

    def _count_in_header(self, marker: Marker) -> int:
        """How many rows the shard says it has; 0 if it is not there."""
        if (rows := self.rows) is not None:
            return header_of(rows)[2]
        try:
            self.rows = rows = File(self._rows_path, "r+")
        except FileNotFoundError:
            return 0
        self._row, rows.start, count = header_of(rows)
        check_columns(quote_path(rows.path), self._row, marker)
        rows.itemsize = self._row.itemsize
        try:
            self._open_values(marker, "r+")
        except FileNotFoundError as error:
            raise refusal(error.filename, "is missing") from None
        sync_folder(self._folder)  # its writer may have died before that
        self._has_durable_names = True
        return count

    def _value_counts(self, rows: int) -> list[int]:
        """How many values each column of varying length has in the first `rows` rows."""
        assert self.rows is not None
        if not rows or not self.values:
            return [0] * len(self.values)
        size = self.rows.itemsize
        data = self.rows.read(self.rows.start + (rows - 1) * size, size).ljust(size, b"\xff")
        return [int(np.frombuffer(data, self._row)[name][0][1]) for name in self.values]

    def _crc_of(self, start: int, stop: int, *, rewrite: bool = False) -> int | None:
        """That of a commit of these rows, unless some of its bytes are not there.

        After a failed sync the disk may lack what can still be read, until that is written again.
        """
        crc, firsts, lasts = 0, self._value_counts(start), self._value_counts(stop)
        for file, first, last in zip(self._files, [start, *firsts], [stop, *lasts], strict=True):
            begin, end = (file.start + count * file.itemsize for count in (first, last))
            if not 0 <= first <= last or end > file.size():
                return None
            for at in range(begin, end, _STEP_BYTES):
                crc = crc32(data := file.read(at, min(_STEP_BYTES, end - at)), crc)
                if rewrite:
                    file.write(at, data)
        return crc

    def _finish_commits(self, lines: Lines, before: tuple[int, int], count: int) -> None:
        """Make the header's `count` cover these lines, or take back the last."""
        journal, (rows, size) = self.journal, before
        for commit, end in lines:
            if commit.rows > max(rows, count) and (
                self.rows is None or self._crc_of(rows, commit.rows, rewrite=True) != commit.crc32
            ):
                begun = self.rows is not None or journal.is_legacy
                begun = begun or os.path.exists(os.path.join(self._folder, UNFINISHED))
                if end != journal.size or journal.sealed or not begun or count > rows:
                    what = f"lacks rows that its journal has, from row {rows:,} on"
                    raise refusal(self._rows_path, "is missing" if self.rows is None else what)
                lines.pop()
                journal.back_to(rows, size)
                break
            rows, size = commit.rows, end
        if self.rows is not None and rows > count:
            logger.warning("%s: counting %d more rows", quote_path(self._rows_path), rows - count)
            self.file.write(before[1], self.file.read(before[1], size - before[1]))
            for file in (*self._files, self.file):
                file.sync()
            Chain([self.rows.counting(rows), Call.sync(self.rows.fd)]).run()

    def catch_up(self, marker: Marker, size: int, *, thorough: bool = False) -> list[Commit]:
        """The commits that others have added to a journal of `size` bytes.

        If `thorough`, nothing is taken on trust, and all that is there is made durable.
        """
        journal = self.journal
        if size == journal.size and not thorough:
            return []
        before = journal.rows, journal.size
        lines = journal.feed(self.file.read(journal.size))
        if (
            size < before[1]
            or journal.start is None
            or not journal.head_bytes
            or journal.names_beyond
            or (journal.sealed_beyond and not journal.is_legacy)
        ):
            raise refusal(self.file.path, journal.damage())
        if journal.sealed and (not thorough or self.number < marker.first_shard):
            self.file.sync()  # the next journal will rely on it
        else:
            self._reconcile(marker, lines, (before[0], before[1] or journal.head_bytes), size)
            if thorough:
                self._settle()
        return [commit for commit, _ in lines]

    def _reconcile(self, marker: Marker, lines: Lines, before: tuple[int, int], size: int) -> None:
        journal, count = self.journal, self._count_in_header(marker)
        if (rows := self.rows) is not None and rows.start + count * rows.itemsize > rows.size():
            raise refusal(self._rows_path, f"is cut short: its header counts {count:,} rows")
        if fault := journal.shortfall(count):
            raise refusal(self.file.path, fault)
        if before[0] and rows is None:
            raise refusal(self._rows_path, "is missing")
        self._finish_commits(lines, before, count)
        if rows is not None:
            rows.count = max(count, journal.rows)
            for file, own in zip(self._files[1:], self._value_counts(rows.count), strict=True):
                file.count = own
                if own < 0 or file.end > file.size():
                    raise refusal(file.path, f"lacks values: its shard counts {own:,}")
        if size > journal.size:
            logger.warning(
                "%s: removing a line that was never committed", quote_path(self.file.path)
            )
            self.file.cut(journal.size)
            self.file.sync()
        if count > journal.rows:  # a power cut took lines that were not synced
            self._add_line(Commit(count, self._crc_of(journal.rows, count) or 0, {}, {}).encode())

    def _add_line(self, line: bytes) -> None:
        self.file.write(self.journal.size, line)
        self.journal.feed(line)

    def _settle(self) -> None:
        """Write the counts again, which a failed sync may have lost, and drop what lies beyond."""
        for file in self._files:
            status = os.stat(file.path)
            Chain([file.counting(file.count)]).run()
            # A count of values comes from a row, so if that is damaged, cutting would lose them.
            if file is self.rows and (extra := status.st_size - file.end):
                logger.warning(
                    "%s: removing %d bytes that were never committed", quote_path(file.path), extra
                )
                file.cut(file.end)
            file.sync()
            with suppress(PermissionError):  # retention goes by the time of the last commit
                os.utime(file.path, ns=(status.st_atime_ns, status.st_mtime_ns))
        self.file.sync()

    def seal(self) -> None:
        """Close the shard. What a writer that was killed left beyond its rows goes first."""
        if any(file.size_by_name() not in (None, file.end) for file in self._files):
            self._settle()
        self.file.sync()  # so that a seal never follows a line that a power cut has taken
        self._add_line(SEAL)
        self.file.sync()

    def _make_shard(self, marker: Marker) -> None:
        """Its temporary name is durable before its line is, which proves the line uncommitted."""
        self._row = row_dtype(marker.columns.values())
        head = rows_header(self._row)
        path = os.path.join(self._folder, UNFINISHED)
        self.rows = File(path, "w+", len(head), self._row.itemsize)
        self.rows.write(0, head)
        if any(map(is_variable_spec, marker.columns.values())):
            make_folder(values := os.path.join(self._folder, VALUES), durable=True)
            self._open_values(marker, "w+")
            for name, file in self.values.items():
                file.write(0, values_header(value_spec(marker.columns[name])))
            sync_folder(values)
        self._has_durable_names = False

    def _arrays(self, marker: Marker, batches: Sequence[Mapping[str, Array]]) -> list[HostArray]:
        """What to append to each of `_files`."""
        first = next(iter(marker.columns))
        arrays = [rows := host_empty((sum(len(batch[first]) for batch in batches),), self._row)]
        for name, spec in marker.columns.items():
            own = [batch[name] for batch in batches]
            if name in self.values:
                ragged = join_rows(list(map(encode_text, own)) if is_text(spec.dtype) else own)
                edges, spans = ragged.offsets + self.values[name].count, rows[name]
                spans["start"], spans["stop"] = edges[:-1], edges[1:]
                arrays.append(np.ascontiguousarray(ragged.values))
            else:
                np.concatenate(own, out=rows[name].view(spec.dtype), casting="no")
            yield_gil()
        return arrays

    def _take_back(self, *, new: bool) -> None:
        """A line must be gone for good before its rows are, or later ones would seem to be its."""
        with suppress(OSError):
            self.file.cut(self.journal.size)
            self.file.sync()
            for file in self._files:
                if new:
                    remove(file.path)
                else:
                    file.cut(file.end)

    def _staging(self, added: Added, draft: Draft, *, new: bool) -> tuple[list[Call], Commit, int]:
        """The calls that put arrays and their line on the disk; that line, and its size."""
        journal, calls, crc = self.journal, [], 0
        assert journal.start is not None
        for file, array in added:
            view = byte_view(array) if array.nbytes else b""
            calls.append(Call.write(file.fd, file.end, view))
            crc = crc32(view, crc)
            if new or file is not self.rows:  # no reader goes by these counts yet
                calls.append(file.counting(file.count + len(array)))
        rows = journal.rows + (len(added[0][1]) if added else 0)
        line = Commit(rows, crc, draft.batches, draft.owners)
        calls.append(Call.write(self.file.fd, journal.size, data := line.encode()))
        calls += [Call.sync(file.fd) for file, _ in added]
        if new or journal.start.synced:
            calls.append(Call.sync(self.file.fd))
        return calls, line, len(data)

    def _run(self, chain: Chain) -> None:
        try:
            chain.run()
        except FileNotFoundError:
            message = "The shard was moved or removed during the commit"
            raise FileNotFoundError(errno.ENOENT, message, self._rows_path) from None

    def commit(self, marker: Marker, draft: Draft, unlock: Call) -> Commit:
        """Append the draft's rows, and a line with their count and CRC.

        The last call is `unlock`, unless it raises. But for a new shard, all are one chain.
        """
        batches, new = draft.rows, bool(draft.rows) and self.rows is None
        chain, staging = None, list[Call]()
        try:
            if new:
                self._make_shard(marker)
            if not self._has_durable_names:
                sync_folder(self._folder)
                self._has_durable_names = True
            arrays = self._arrays(marker, batches) if batches else []
            added = list(zip(self._files, arrays, strict=bool(batches)))
            staging, line, size = self._staging(added, draft, new=new)
            rows, ending = self.rows, [unlock]
            if rows is not None and added:  # after the staging, readers may see the rows
                counting = [] if new else [rows.counting(line.rows), Call.sync(rows.fd)]
                ending = [*counting, Call.check(rows.fd, self._rows_path), unlock]
            self._run(chain := Chain(staging if new else staging + ending))
        except BaseException:
            if chain is None or chain.done < len(staging):
                self._take_back(new=new)
            raise
        if rows is not None and new:
            os.rename(rows.path, self._rows_path)
            rows.path = self._rows_path
            sync_folder(self._folder)
            self._run(Chain(ending))
        for file, array in added:
            file.count += len(array)
        self.journal.add(line, size)
        return line
