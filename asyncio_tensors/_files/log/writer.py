"""Commits to a log, recovers it, and removes its old shards.

The count in a shard's header is the commit record. Rows, values and producers' numbers are synced
before it covers them, and it is synced before they are acknowledged. It lies in the file's first
64 bytes, so the disk writes it whole or not at all. A new shard is committed by its name instead.
"""

import errno
import io
import logging
import os
import time
from collections import deque
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from itertools import islice
from typing import NamedTuple

import numpy as np

from ..._core import (
    Array,
    FormatError,
    TensorSpec,
    byte_view,
    encode_text,
    fast_zlib,
    is_text,
    is_variable_spec,
    join_rows,
    quote_path,
    view_of,
    yield_gil,
)
from ..._formats import (
    COUNT_AT,
    SEAL,
    VERSION,
    Commit,
    Marker,
    Start,
    commits,
    count_field,
    is_span_field,
    row_dtype,
    rows_header,
    value_spec,
    values_header,
)
from ..._io import has_name, lock_exclusively, make_folder, sync_file, sync_folder, unlock, write_at
from ..._runtime import host_empty
from .folder import MARKER, VALUES, Log, Shard, values_name
from .source import crc_of

_log = logging.getLogger("asyncio_tensors.ingest")

_LOCK, _UNFINISHED = ".lock", ".unfinished"
_MOST_COMMITS = 100_000
"""For one shard, so that its journal is quick to read."""
_PROBE_BYTES = 1 << 20


class Retention(NamedTuple):
    """When shards are closed and removed. None is no limit."""

    shard_seconds: float | None = None
    nbytes: int | None = None
    seconds: float | None = None


def _sync(file: io.FileIO) -> None:
    sync_file(file.fileno(), times=False)


def _write(file: io.FileIO, offset: int, *parts: bytes | memoryview) -> None:
    write_at(file.fileno(), [view_of(part) for part in parts], offset)


def _remove(path: str) -> None:
    with suppress(FileNotFoundError):
        os.unlink(path)


class _Appended:
    """A file that grows by commits. `size` and `count` are what is committed."""

    def __init__(self, path: str, head: bytes) -> None:
        self.file = io.FileIO(path, "w")
        self.size = self.count = 0
        self.head = head

    def write(self, data: bytes | memoryview) -> int:
        """After what is committed. Says how many bytes that was."""
        head = b"" if self.size else self.head
        _write(self.file, self.size, head, data)
        return len(head) + len(data)

    def write_count(self, more: int) -> None:
        _write(self.file, COUNT_AT, count_field(self.count + more))


class _OpenShard:
    def __init__(self, log: Log, number: int, start: Start) -> None:
        self.number, self.began = number, time.monotonic()
        self.committed_at = self.began
        specs = list(log.marker.columns.values())
        self.row = row_dtype(specs)
        self.values: dict[str, _Appended] = {}
        with ExitStack() as files:

            def opened(path: str, head: bytes) -> _Appended:
                files.enter_context((result := _Appended(path, head)).file)
                return result

            self.rows = opened(log.at(_UNFINISHED), rows_header(self.row))
            self.journal = opened(log.journal_path(number), start.encode())
            for place, spec in enumerate(specs):
                if is_variable_spec(spec):
                    make_folder(log.at(VALUES), durable=True)
                    path = log.at(values_name(number, place))
                    self.values[spec.name] = opened(path, values_header(value_spec(spec)))
            self.close = files.pop_all().close

    @property
    def size(self) -> int:
        return self.rows.size + sum(each.size for each in self.values.values())


class LogWriter:
    """Holds the folder's lock, and appends to its newest shard. One thread at a time may use it.

    Attributes:
        end: The offset of the next row.
        failure: Why the last commit failed, if it did.
    """

    def __init__(self, path: str, retention: Retention) -> None:
        self._log, self._retention = Log(path), retention
        self._shard: _OpenShard | None = None
        self._in_doubt = False
        self.failure: OSError | None = None
        make_folder(self._log.path, durable=True)
        self._lock = io.FileIO(self._log.at(_LOCK), "a")
        try:
            self._take_lock()
            self._recover()
        except BaseException:
            self._lock.close()
            raise

    @property
    def columns(self) -> Mapping[str, TensorSpec]:
        return self._log.marker.columns

    @property
    def size(self) -> int:
        """The committed size of the shard that is open, or 0 if none is."""
        return 0 if self._shard is None else self._shard.size

    def _take_lock(self) -> None:
        try:
            lock_exclusively(self._lock.fileno(), self._log.path, required=True)
        except BlockingIOError:
            message = "Another ShardWriter is writing to the folder"
            raise BlockingIOError(errno.EAGAIN, message, self._log.path) from None

    def _mark(self, marker: Marker) -> None:
        log = self._log
        try:
            with io.FileIO(log.at(_UNFINISHED), "w") as file:
                _write(file, 0, marker.encode())
                _sync(file)
            os.replace(log.at(_UNFINISHED), log.at(MARKER))
        finally:
            _remove(log.at(_UNFINISHED))
        self._in_doubt, doubted = True, self._in_doubt
        sync_folder(log.path)
        log.marker, self._in_doubt = replace(marker, version=VERSION), doubted

    def _recover(self) -> None:
        """Take the state from the disk, and make what is there durable."""
        log, fresh = self._log, False
        self._in_doubt = True
        try:
            log.refresh()
        except FileNotFoundError:
            log.marker, fresh = Marker(), True
        listed, journals = log.listing()
        shards = [number for number in listed if number >= log.marker.first_shard]
        if shards and log.offset_of(shards[-1]) is None:
            if os.path.exists(log.journal_path(shards[-1])):
                raise FormatError(f"{quote_path(log.journal_path(shards[-1]))} is damaged")
            _log.warning("%s has no journals, so producers' numbers are unknown", log.label)
            log.adopt(shards)
            fresh = True
        elif shards and not log.marker.columns:
            log.adopt(shards[-1:])
            log.marker, fresh = replace(log.marker, inherited={}), True
        marker = log.marker
        self.end, self._producers = marker.first_offset, dict(marker.producers)
        self._number = marker.first_shard
        self._recover_newest(shards, [each for each in journals if each >= marker.first_shard])
        _remove(log.at(_UNFINISHED))
        if fresh or marker.version != VERSION:
            self._mark(marker)
        sync_folder(log.path)
        for number in {*listed, *journals}:
            if number < marker.first_shard:
                self._remove_shard(number)
        self._kept: deque[tuple[int, int, float]] = deque()
        self._kept_bytes = 0
        if self._retention.nbytes is not None or self._retention.seconds is not None:
            for number in shards:
                self._keep(number)
        self._in_doubt = False

    def _recover_newest(self, shards: Sequence[int], journals: Sequence[int]) -> None:
        """A journal with no shard is that of one which was never committed, or was moved away."""
        log = self._log
        for number in reversed(journals):
            if shards and number <= shards[-1]:
                break
            journal = log.journal(number)
            found = [commit for commit, _ in commits(journal) if commit]
            if not journal.endswith(SEAL):
                del found[-1:]
            if found and (start := Start.parse(journal)):
                self._resume(number, start, found, found[-1].rows)
                return
            self._remove_shard(number)
        if shards:
            self._repair(Shard(log, shards[-1]))

    def _resume(self, number: int, start: Start, found: Sequence[Commit], rows: int) -> None:
        self._number, self.end = number + 1, start.offset + rows
        self._producers = dict(start.producers)
        for commit in found:
            self._producers.update(commit.producers)

    def _settle(self, path: str, size: int, count: int, *, cut: bool) -> None:
        """The count is written again, since after a failed sync the disk may lack it."""
        with io.FileIO(path, "r+") as file:
            status = os.fstat(file.fileno())
            if (extra := status.st_size - size) < 0:
                raise FormatError(f"{quote_path(path)} is cut short: expected {size:,} bytes")
            _write(file, COUNT_AT, count_field(count))
            if extra and cut:
                _log.warning(
                    "%s: removing %d bytes that were never committed", quote_path(path), extra
                )
                file.truncate(size)
            _sync(file)
        with suppress(PermissionError):  # retention goes by the time of the last commit
            os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))

    def _repair(self, shard: Shard) -> None:
        log, number = self._log, shard.number
        if number in log.marker.inherited:
            start = Start(log.marker.inherited[number], self._producers)
            self._resume(number, start, (), shard.count)
        else:
            self._repair_journal(shard)
        self._settle(shard.path, shard.end, shard.count, cut=True)
        for name in shard.names:
            if is_span_field(shard.row[name]):
                each, count = shard.value_spec(name), shard.value_count(name, shard.count)
                size = len(values_header(each)) + count * each.nbytes
                # That count comes from a row, so if the row is damaged, cutting would lose values.
                self._settle(shard.values_path(name), size, count, cut=False)

    def _repair_journal(self, shard: Shard) -> None:
        """Make the journal agree with its shard, and seal it.

        Only lines that name producers were synced, so those after the last such may be lost.
        """
        journal, path = self._log.journal(shard.number), self._log.journal_path(shard.number)
        start, whole = Start.parse(journal), True
        found: list[Commit] = []
        assert start is not None
        end = journal.index(b"\n") + 1
        for commit, stop in commits(journal):
            if commit is None or commit.rows > shard.count:
                whole = False
            elif whole:
                found.append(commit)
                end = stop
            elif commit.producers:
                raise FormatError(f"{quote_path(path)} is damaged at offset {end:,}")
        covered, tail = found[-1].rows if found else 0, SEAL
        if covered < shard.count:
            tail = Commit(shard.count, crc_of(shard, covered, shard.count), {}).encode() + SEAL
        with io.FileIO(path, "r+") as file:
            if journal[end:] != tail:
                file.truncate(end)
                _sync(file)
            _write(file, 0, journal[:end], tail)  # all of it, as in `_settle`
            _sync(file)
        self._resume(shard.number, start, found, shard.count)

    def _ensure_certain(self) -> None:
        if self._shard is None and not has_name(self._lock.fileno(), self._log.at(_LOCK)):
            message = "The folder or its lock was moved or removed; open a new ShardWriter"
            raise FileNotFoundError(errno.ENOENT, message, self._log.path)
        if self._in_doubt:
            self._drop_shard()
            self._recover()

    def last_sequence(self, producer: str) -> int | None:
        if self._in_doubt:
            self._ensure_certain()
        return self._producers.get(producer)

    def set_columns(self, columns: Mapping[str, TensorSpec], defaults: Mapping[str, bytes]) -> None:
        """Fix the columns, or add some.

        They begin with those that it has. `defaults` are for the rows that lack the others.
        """
        self._ensure_certain()
        marker = self._log.marker
        if list(columns) != list(marker.columns):
            self.finish_shard()
            added = (
                {name: defaults[name] for name in columns if name not in marker.columns}
                if marker.columns
                else {}
            )
            self._mark(
                replace(marker, columns=dict(columns), defaults={**marker.defaults, **added})
            )

    def commit(
        self,
        columns: Mapping[str, TensorSpec],
        batches: Sequence[Mapping[str, Array]],
        producers: Mapping[str, int],
    ) -> int:
        """Append batches, and give the first row's offset. The first commit fixes the `columns`.

        If this raises, they are not stored; or `last_sequence` will tell whether they are.
        """
        try:
            if not self.columns:
                self.set_columns(columns, {})
            offset = self._commit(batches, producers)
        except OSError as error:
            self.failure = error
            raise
        self.failure = None
        return offset

    def _commit(self, batches: Sequence[Mapping[str, Array]], producers: Mapping[str, int]) -> int:
        log, most = self._log, self._retention.shard_seconds or np.inf
        if (shard := self._shard) is not None and not self._in_doubt:
            if not has_name(shard.rows.file.fileno(), path := log.rows_path(shard.number)):
                _log.warning("%s was moved or removed; beginning a new shard", quote_path(path))
                self.finish_shard()
            elif shard.journal.count >= _MOST_COMMITS or time.monotonic() - shard.began >= most:
                self.finish_shard()
        self._ensure_certain()
        written = None
        try:
            if self._shard is None:
                self._shard = _OpenShard(log, self._number, Start(self.end, self._producers))
            shard, new = self._shard, not self._shard.rows.size
            written = self._append(shard, batches, producers)
            for each in written:
                if new or producers or each is not shard.journal:
                    _sync(each.file)
            if new and shard.values:
                sync_folder(log.at(VALUES))
            if new:
                sync_folder(log.path)
        except BaseException:
            self._roll_back(sync_failed=written is not None)
            raise
        self._in_doubt = True  # from here on readers may see the rows, so they cannot be taken back
        count = written[shard.rows][1]
        if new:
            os.rename(log.at(_UNFINISHED), log.rows_path(shard.number))
            sync_folder(log.path)
        else:
            shard.rows.write_count(count)
            _sync(shard.rows.file)
        for each, (nbytes, more) in written.items():
            each.size, each.count = each.size + nbytes, each.count + more
        self._producers.update(producers)
        self._number, self.end, self._in_doubt = shard.number + 1, self.end + count, False
        shard.committed_at = time.monotonic()
        if not has_name(shard.rows.file.fileno(), path := log.rows_path(shard.number)):
            message = "The shard was moved or removed during the commit"
            raise FileNotFoundError(errno.ENOENT, message, path)
        return self.end - count

    def _append(
        self,
        shard: _OpenShard,
        batches: Sequence[Mapping[str, Array]],
        producers: Mapping[str, int],
    ) -> dict[_Appended, tuple[int, int]]:
        """Write all but the commit record. Says how much each file grew, and by how many."""
        first = next(iter(self.columns))
        rows = host_empty((sum(len(batch[first]) for batch in batches),), shard.row)
        parts = {shard.rows: rows}
        for name, spec in self.columns.items():
            own = [batch[name] for batch in batches]
            if name in shard.values:
                ragged = join_rows(list(map(encode_text, own)) if is_text(spec.dtype) else own)
                edges, spans = ragged.offsets + shard.values[name].count, rows[name]
                spans["start"], spans["stop"] = edges[:-1], edges[1:]
                parts[shard.values[name]] = np.ascontiguousarray(ragged.values)
            else:
                np.concatenate(own, out=rows[name].view(spec.dtype), casting="no")
            yield_gil()
        written, crc, new = {}, 0, not shard.rows.size
        for each, array in parts.items():
            view = byte_view(array) if array.nbytes else b""
            written[each], crc = (each.write(view), len(array)), fast_zlib().crc32(view, crc)
            if new or each is not shard.rows:  # no reader goes by these counts yet
                each.write_count(len(array))
        line = Commit(shard.rows.count + len(rows), crc, producers).encode()
        written[shard.journal] = shard.journal.write(line), 1
        return written

    def _roll_back(self, *, sync_failed: bool) -> None:
        """A line that is taken back must be gone for good, or later rows would seem to be its."""
        self._in_doubt = True
        with suppress(OSError):
            if (shard := self._shard) is None or not shard.rows.size:
                self._drop_shard()
                _remove(self._log.at(_UNFINISHED))
                self._remove_shard(self._number)
            else:
                for each in (shard.rows, shard.journal, *shard.values.values()):
                    each.file.truncate(each.size)
                if sync_failed:
                    self._drop_shard()
                    return  # recovery seals it, before the next commit
                for each in shard.values.values():
                    each.write_count(0)
                _sync(shard.journal.file)
            self._in_doubt = False

    def _drop_shard(self) -> None:
        shard, self._shard = self._shard, None
        if shard is not None:
            shard.close()

    def finish_shard(self) -> None:
        if (shard := self._shard) is not None and not self._in_doubt:
            with suppress(OSError):  # at worst, its last commits have no checksums
                shard.journal.write(SEAL)
                _sync(shard.journal.file)
            if self._retention.nbytes is not None or self._retention.seconds is not None:
                self._keep(shard.number)
        self._drop_shard()

    def _paths(self, number: int) -> list[str]:
        """The paths of a shard's rows and values."""
        log, specs = self._log, self.columns.values()
        values = [values_name(number, i) for i, spec in enumerate(specs) if is_variable_spec(spec)]
        return [log.rows_path(number), *map(log.at, values)]

    def _keep(self, number: int) -> None:
        """Note a closed shard's size, and the time of its last commit, for retention."""
        nbytes, modified = 0, 0.0
        for path in self._paths(number):
            with suppress(FileNotFoundError):
                status = os.stat(path)
                nbytes, modified = nbytes + status.st_size, max(modified, status.st_mtime)
        self._kept.append((number, nbytes, modified))
        self._kept_bytes += nbytes

    def _remove_shard(self, number: int) -> None:
        for path in (*self._paths(number), self._log.journal_path(number)):
            _remove(path)

    def tidy(self) -> None:
        """Close a shard that is old, and remove what retention no longer keeps."""
        self._ensure_certain()
        log, (shard_seconds, most, seconds) = self._log, self._retention
        if (shard := self._shard) is not None:
            age, idle = time.monotonic() - shard.began, time.monotonic() - shard.committed_at
            if age >= (shard_seconds or np.inf) or idle >= (seconds or np.inf):
                self.finish_shard()
        total, doomed = self.size + self._kept_bytes, 0
        for _, nbytes, modified in self._kept:
            newest = self._shard is None and doomed == len(self._kept) - 1
            too_much = most is not None and total > most and not newest
            if not too_much and time.time() - modified < (seconds or np.inf):
                break
            total, doomed = total - nbytes, doomed + 1
        if not doomed:
            return
        producers: dict[str, int] = {}
        if doomed < len(self._kept) or self._shard is not None:
            first = self._kept[doomed][0] if doomed < len(self._kept) else self._number - 1
            offset = log.offset_of(first)
        else:
            first, offset, producers = self._number, self.end, dict(self._producers)
        if offset is None:
            raise FormatError(f"{quote_path(log.journal_path(first))} is missing or damaged")
        inherited = {number: at for number, at in log.marker.inherited.items() if number >= first}
        marker = replace(
            log.marker,
            first_shard=first,
            first_offset=offset,
            producers=producers,
            inherited=inherited,
        )
        try:
            self._mark(marker)
        except OSError as error:
            if error.errno not in (errno.ENOSPC, errno.EDQUOT):
                raise
            # The marker needs room too. Their journals stay, as for shards that were moved away.
            for number, _, _ in islice(self._kept, doomed):
                for path in self._paths(number):
                    _remove(path)
            self._mark(marker)
        self._kept_bytes = total - self.size
        for number in [self._kept.popleft()[0] for _ in range(doomed)]:
            self._remove_shard(number)

    def probe(self) -> bool:
        """Whether commits are likely to work. After a failure, this tries the disk."""
        if self.failure is not None:
            with suppress(OSError, FormatError):
                self._ensure_certain()
                try:
                    with io.FileIO(self._log.at(_UNFINISHED), "w") as file:
                        _write(file, 0, bytes(_PROBE_BYTES))
                        _sync(file)
                finally:
                    _remove(self._log.at(_UNFINISHED))
                self.failure = None
        return self.failure is None

    def close(self) -> None:
        with self._lock:
            self.finish_shard()
            unlock(self._lock.fileno())
