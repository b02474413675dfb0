"""One of a log's writers. Any number of them, in any processes of one host, take turns.

In its turn a writer holds the folder's lock, and first catches up from the journals, so all of them
know the same offsets and producers. Nothing else is shared. After any error it forgets all that,
and its next turn begins by reading the folder as a new writer would.

Everything here blocks, and one thread at a time may use a writer.
"""

import errno
import math
import os
import secrets
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import replace
from typing import Any

from .._core import DType, FormatError, TensorSpec, quote_path
from .._formats import JSON_FAULTS
from .._io import make_folder, sync_folder
from .._native import Call
from . import legacy
from .file import File, remove
from .format import VERSION, Commit, Marker, Start, encode_line
from .head import Head, header_of, logger, refusal
from .journal import Journal, parse_marker, start_in
from .lock import FileLock
from .names import (
    COMMIT_LOCK,
    MARKER,
    NEW,
    UNFINISHED,
    journal_name,
    lacks_marker,
    numbers_among,
    rows_name,
)
from .producers import Draft, Producers
from .retention import Policy, Shelf

_MOST_COMMITS = 100_000
"""For one shard, so that its journal is quick to read."""
_SNAPSHOT_COST = 8
"""A snapshot is due once the lines since the last take this part of its size. That bounds both
its cost for each commit, and the journals that must outlive their shards."""
_PROBE_BYTES = 1 << 20
_NO_ROOM = errno.ENOSPC, errno.EDQUOT


class LogWriter:
    """Appends to a folder. Its methods need a `turn`, but for `close`, `probe` and `give_up`.

    Attributes:
        end: The offset of the next row, as of its last turn.
        open_shard: The first shard that is not closed.
        nbytes: The size of the log's files.
        failure: Why the last commit failed, if it did.
        arrived: Retention spares the shards from this one on.
    """

    def __init__(self, path: str, policy: Policy, arrived: float = math.inf) -> None:
        self.path = os.path.abspath(os.path.expanduser(path))
        self._policy, self.arrived = policy, arrived
        self.marker, self.producers = Marker(), Producers({})
        self.end = self.open_shard = self.nbytes = 0
        self.failure: Exception | None = None
        self._lock = FileLock(self._at(COMMIT_LOCK))
        self._marker_file: File | None = None  # open, so that no other file gets its inode
        self._head: Head | None = None
        self._shelf = Shelf(self.path)
        self._knows = self._was_open = False
        self._has_lock = self._found_unchanged = False  # in this turn
        self._since = self._snapshot_bytes = self._replay_bytes = 0
        self.give_up = self._lock.give_up

    def _at(self, name: str) -> str:
        return os.path.join(self.path, name)

    def _journal_path(self, number: int) -> str:
        return self._at(journal_name(number))

    def _forget(self) -> None:
        head, self._head, self._knows = self._head, None, False
        if head is not None:
            head.close()

    def close(self) -> None:
        """Release its files. The shard stays open, for the other writers."""
        self._forget()
        self._lock.close()
        if self._marker_file is not None:
            self._marker_file.close()

    @contextmanager
    def turn(self) -> Iterator[None]:
        if not self._was_open:
            make_folder(self.path, durable=True)
        self._found_unchanged, self._has_lock = self._lock.acquire_and_check(self._checks()), True
        try:
            if not self._found_unchanged:
                self._read_marker()
            if self.marker.version != VERSION:
                with legacy.without_old_writers(self.path):
                    self._load()
                    yield
            else:
                if self._knows and not self._found_unchanged:
                    self._catch_up()
                if not self._knows:
                    self._load()
                yield
            self._count()
        except BaseException:
            self._forget()
            raise
        finally:
            if self._has_lock:
                self._lock.release()

    def _checks(self) -> list[Call]:
        """If these pass, nothing has changed since its last turn. Empty if they cannot tell."""
        head, marker = self._head, self._marker_file
        if head is None or marker is None or not self._knows or self._has_stale_marker:
            return []
        return [Call.check(marker.fd, marker.path), *head.checks()]

    def _count(self) -> None:
        head, marker = self._head, self._marker_file
        own = 0 if head is None else head.nbytes + head.journal.size
        self.nbytes = self._shelf.nbytes + own + (0 if marker is None else marker.count)

    # Reading the folder

    def _read_marker(self) -> None:
        if self._marker_file is not None and self._marker_file.size_by_name() is not None:
            return
        try:
            file = File(self._at(MARKER))
        except FileNotFoundError:
            if self._was_open:
                message = "The folder or its marker was moved or removed; open a new ShardWriter"
                raise FileNotFoundError(errno.ENOENT, message, self.path) from None
            if unmarked := lacks_marker(os.listdir(self.path), quote_path(self.path)):
                raise FormatError(unmarked) from None
            self._mark(Marker())
            return
        with ExitStack() as on_error:
            on_error.callback(file.close)
            marker = parse_marker(data := file.read(), quote_path(file.path))
            if self._was_open and self.marker.id not in (None, marker.id):
                message = "The folder now holds another log; open a new ShardWriter"
                raise FileNotFoundError(errno.ENOENT, message, self.path)
            on_error.pop_all()
        self._hold(file, marker, len(data))
        self._shelf.forget_removed(marker)
        if marker.end is not None or self.open_shard < marker.first_shard:
            self._forget()  # a backup has added to it, or retention has overtaken this writer

    def _hold(self, file: File, marker: Marker, size: int) -> None:
        if self._marker_file is not None:
            self._marker_file.close()
        self._marker_file, self.marker, file.count = file, marker, size

    def _header_of(self, number: int) -> tuple[int, DType, int]:
        with closing(File(self._at(rows_name(number)))) as file:
            row, _, count = header_of(file)
        return number, row, count

    def _start_of(self, number: int) -> Start | None:
        with suppress(FileNotFoundError), open(self._journal_path(number), "rb") as file:
            return start_in(file.readline(), number)
        return None

    def _load(self) -> None:
        self._forget()
        try:
            self._read_folder()
        except FormatError:
            if self.marker.end is None:
                raise
            raise FormatError(
                f"{quote_path(self.path)} is a backup that is damaged, or whose last copy did not "
                "finish; nothing was changed. Restore it with `asyncio-tensors backup`"
            ) from None
        self._knows = self._was_open = True
        if self._has_stale_marker:
            with self._if_there_is_room():
                self._change_marker()

    @property
    def _has_stale_marker(self) -> bool:
        """Whether it is an old version's or a backup's, and must go before the next commit."""
        return self.marker.version != VERSION or self.marker.end is not None

    def _read_folder(self) -> None:
        shards, journals = numbers_among(os.listdir(self.path))
        if legacy.lacks_offsets(self.marker):
            self.marker = legacy.with_offsets(self.marker, list(map(self._header_of, shards)))
        marker = self.marker
        suspect = legacy.left_unused_journal(marker, shards, journals)
        if suspect and not self._start_of(journals[-1]):
            remove(self._journal_path(journals.pop()))
        self.producers, self._snapshot_bytes = Producers(marker.producers), 0
        self.end, self.open_shard = marker.first_offset, marker.first_shard
        if marker.inherited and (last := max(marker.inherited)) > max(journals, default=-1):
            self.end, self.open_shard = marker.inherited[last] + self._header_of(last)[2], last + 1
        elif journals and (marker.version == VERSION or journals[-1] >= marker.first_shard):
            self._replay(journals[-1])
        elif marker.version == VERSION and marker.first_offset:
            raise refusal(self._journal_path(marker.first_shard), "is missing")
        newest = self.open_shard - (self._head is None)
        if shards and shards[-1] > newest:
            raise refusal(self._journal_path(shards[-1]), "is missing")
        self._shelf = Shelf(self.path)
        for number in sorted({*shards, *journals}):
            if number < self.open_shard:
                self._shelf.add(marker, number)
        for name in (UNFINISHED, NEW):
            remove(self._at(name))
        sync_folder(self.path)

    def _replay(self, newest: int) -> None:
        """Learn the producers from the last snapshot and the commits after it."""
        if (start := self._start_of(newest)) is None:
            raise refusal(self._journal_path(newest), "is damaged at offset 0")
        for number in range(start.since, newest):
            journal, path = Journal(number), self._journal_path(number)
            try:
                with closing(File(path)) as file:
                    lines = journal.feed(data := file.read())
            except FileNotFoundError:
                raise refusal(path, "is missing") from None
            own, after = journal.start, self._start_of(number + 1)
            gap = own and after and own.synced and own.offset + journal.rows != after.offset
            if own is None or gap or journal.names_beyond:
                raise refusal(path, journal.damage())
            self._learn(journal, [commit for commit, _ in lines], fresh=number == start.since)
            self._replay_bytes += len(data)
        self._head = head = Head(self.path, newest)
        commits = head.catch_up(self.marker, head.file.size(), thorough=True)
        self._follow(head, commits, fresh=newest == start.since)

    def _learn(self, journal: Journal, commits: Sequence[Commit], *, fresh: bool = False) -> None:
        """With `fresh`, begin anew from the journal's snapshot."""
        try:
            if fresh:
                self.producers = Producers(journal.take_snapshot())
        except JSON_FAULTS:
            path = self._journal_path(journal.number)
            raise refusal(path, "is damaged in its second line") from None
        for commit in commits:
            self.producers.apply(commit)
        if journal.start is not None and journal.start.since == journal.number:
            self._since, self._snapshot_bytes = journal.number, journal.head_bytes
            self._replay_bytes = -journal.head_bytes

    def _follow(self, head: Head, commits: Sequence[Commit] = (), *, fresh: bool = False) -> None:
        """Take in what has been added to the head, by any writer. If that is its seal, leave it."""
        self._learn(head.journal, commits, fresh=fresh)
        self.end, self.open_shard = head.end, head.number + head.journal.sealed
        if head.journal.sealed:
            self._head = None
            head.close()
            self._replay_bytes += head.journal.size
            self._shelf.add(self.marker, head.number)

    def _catch_up(self) -> None:
        while self._head is not None or os.path.exists(self._journal_path(self.open_shard)):
            self._head = head = self._head or Head(self.path, self.open_shard)
            if (size := head.file.size_by_name()) is None:
                self._forget()
                return
            if size != head.journal.size:
                self._follow(head, head.catch_up(self.marker, size))
            if self._head is head:
                return

    # Changing it

    @contextmanager
    def _if_there_is_room(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            if error.errno not in _NO_ROOM:
                raise
            self.failure = error

    def _mark(self, marker: Marker) -> None:
        marker = replace(marker, version=VERSION, id=marker.id or secrets.token_hex(16), end=None)
        file = File.whole(self._at(MARKER), data := marker.encode())
        self._hold(file, marker, len(data))
        sync_folder(self.path)

    def _change_marker(self, **changes: Any) -> None:
        """One of an older version is replaced only once a journal says what it alone did."""
        if self.marker.version != VERSION and (self.end or self.producers):
            self._open_head(synced=False)
        self._mark(replace(self.marker, **changes))

    def _open_head(self, *, synced: bool) -> Head:
        """A journal that can take the next commit."""
        if (head := self._head) is not None and (start := head.journal.start) is not None:
            unsure = None if self._found_unchanged else head.rows
            if moved := unsure is not None and unsure.size_by_name() is None:
                label = quote_path(self._at(rows_name(head.number)))
                logger.warning("%s was moved or removed; beginning a new shard", label)
            unfit = head.journal.is_legacy or (synced and not start.synced)
            unfit = unfit or head.journal.lines >= _MOST_COMMITS
            if unfit and head.rows is None:  # a snapshot replaces whatever lines it has
                self._head = None
                head.close()
                self._snapshot_bytes = 0
            elif unfit or moved or self._is_old(start):
                self.finish_shard()
        if self._head is None:
            number, snapshot = self.open_shard, b""
            last = self._snapshot_bytes
            if not last or _SNAPSHOT_COST * self._replay_bytes >= last:
                snapshot = encode_line({"producers": self.producers.snapshot()})
            since = number if snapshot else self._since
            start = Start(self.end, since, synced or bool(self.producers), round(time.time(), 3))
            self._head = Head(self.path, number, encode_line(start._asdict()) + snapshot)
            self._learn(self._head.journal, ())
        return self._head

    def _is_old(self, start: Start) -> bool:
        return time.time() - start.time >= self._policy.most_seconds

    def finish_shard(self) -> None:
        """Close the open shard, if it has rows."""
        if self._head is not None and self._head.rows is not None:
            self._head.seal()
            self._follow(self._head)

    def set_columns(self, columns: Mapping[str, TensorSpec], defaults: Mapping[str, bytes]) -> None:
        """Fix the columns, or add those that it lacks. `defaults` are for the rows without them."""
        marker = self.marker
        if added := {name: spec for name, spec in columns.items() if name not in marker.columns}:
            self.finish_shard()
            own = {name: defaults[name] for name in added} if marker.columns else {}
            self._change_marker(
                columns={**marker.columns, **added}, defaults={**marker.defaults, **own}
            )

    def room(self, nbytes: int) -> float:
        """How many bytes the next commit may have. It closes a shard that `nbytes` do not fit."""
        policy, head = self._policy, self._head
        empty = min(policy.shard_bytes, policy.most_bytes_with_journal)
        if head is None or head.rows is None:
            return empty
        lines = head.journal.size - head.journal.head_bytes
        left = min(policy.shard_bytes, policy.most_bytes_with_journal - lines) - head.nbytes
        if nbytes > left:
            self.finish_shard()
            return empty
        return left

    def commit(self, draft: Draft) -> None:
        """Append its rows at `end`, and give up the lock: nothing else may follow in this turn.

        If this raises, the next turn tells whether they are stored.
        """
        if self._has_stale_marker:
            self._change_marker()
        head = self._open_head(synced=bool(draft.batches or draft.owners))
        line = head.commit(self.marker, draft, self._lock.releasing())
        self._has_lock = False
        self.producers.apply(line)
        self.end, self.failure = head.end, None

    @property
    def retains(self) -> bool:
        return min(self._policy.nbytes, self._policy.seconds) < math.inf

    def _due(self) -> Sequence[int]:
        keep_last = self._head is None or self._head.rows is None
        others = self.nbytes - self._shelf.nbytes
        return self._shelf.due(self._policy, others, self.arrived, keep_last=keep_last)

    @property
    def has_due_shards(self) -> bool:
        """As of its last turn."""
        return bool(self._due())

    def tidy(self) -> None:
        """Close a shard that is old, and remove what retention no longer keeps."""
        head = self._head
        if head and head.rows and head.journal.start and self._is_old(head.journal.start):
            with self._if_there_is_room():
                self.finish_shard()
            if self._head is head:  # its seal may be there all the same
                self._load()
        self._count()
        if not (doomed := self._due()):
            return
        marker, since, shelf = self.marker, self._since, self._shelf
        kept = len(doomed) < len(shelf.shards)
        first = shelf.shards[len(doomed)].number if kept else self.open_shard
        if first in marker.inherited:
            offset, since = marker.inherited[first], 0
        elif (start := self._start_of(first)) is not None:
            offset, since = start.offset, start.since
        elif first == self.open_shard:
            offset = self.end
        elif first < marker.first_shard:
            offset, since = marker.first_offset, 0
        else:
            raise refusal(self._journal_path(first), "is missing or damaged")
        inherited = {number: at for number, at in marker.inherited.items() if number >= first}
        # If the marker has no room, shards make it; but not the newest, which opening needs.
        for spent in [], [n for n in doomed if n < self.open_shard - (self._head is None)]:
            if first > self.marker.first_shard:
                shelf.remove(marker, spent)
                with self._if_there_is_room():
                    self._change_marker(first_shard=first, first_offset=offset, inherited=inherited)
        if first > self.marker.first_shard:
            return
        shelf.remove(marker, doomed)
        for number in [*(each.number for each in shelf.journals), *doomed]:
            if number < since:
                remove(self._journal_path(number))
        shelf.forget_removed(self.marker)

    def probe(self) -> bool:
        """Whether commits are likely to work. After a failure, this tries the disk."""
        if self.failure is not None:
            with suppress(OSError, FormatError), self.turn():
                File.whole(self._at(NEW), bytes(_PROBE_BYTES)).close()
                remove(self._at(NEW))
                self.failure = None
        return self.failure is None
