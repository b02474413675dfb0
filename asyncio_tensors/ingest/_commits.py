"""Group commit: batches that come while the disk is busy share the next turn at the log."""

import errno
from bisect import bisect_left
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from time import perf_counter
from typing import NamedTuple, TypeVar

import numpy as np

from .._core import (
    DType,
    FormatError,
    Ragged,
    TensorSpec,
    byte_view,
    encode_text,
    is_text,
    is_variable_spec,
    quote,
    quote_path,
    used,
)
from .._files import Draft, LogWriter, Verdict, repeated, row_dtype
from .._native import crc32
from .._runtime import Cancelled, Future, SerialExecutor, Wakeup, current_loop
from ._bounds import Tensors
from ._faults import ColumnsError, ConflictError, Counters, PeerGoneError, log

T = TypeVar("T")

_GROUP_BYTES = 32 << 20
"""Bounds the copy that a commit makes, unless one batch alone is larger."""
LATENCY_SECONDS = (0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 10)
"""The upper bounds of a histogram's buckets."""


class Columns(NamedTuple):
    """Those that batches are checked against, with the bytes of each default.

    Attributes:
        variable: The names of those whose rows vary in size.
    """

    specs: Mapping[str, TensorSpec]
    defaults: Mapping[str, bytes]
    row: DType
    variable: frozenset[str]

    @staticmethod
    def of(specs: Mapping[str, TensorSpec], defaults: Mapping[str, bytes]) -> "Columns":
        row = row_dtype(specs.values()) if specs else np.dtype([])
        variable = frozenset(name for name, spec in specs.items() if is_variable_spec(spec))
        return Columns(specs, defaults, row, variable)

    def take(self, specs: Mapping[str, TensorSpec]) -> bool:
        """Whether rows that have these columns can be stored."""
        return self.specs == {**{name: self.specs[name] for name in self.defaults}, **specs}

    def __str__(self) -> str:
        return ", ".join(f"{quote(s.name)}: {s.dtype} {s.shape}" for s in self.specs.values())


class Entry(Future[int | None]):
    """One batch. Whoever pops `claim`, the committer or a cancellation, decides its fate.

    Its result is its first row's offset, or None for a duplicate.

    Attributes:
        after: Its producer's batch before it. If that is not stored, this one must not be, or a
            producer that resumes from its highest number would skip the other.
        connection: The one that it came on, which must still have the producer's name.
        columns: Those that it was checked against.
    """

    __slots__ = (
        "after",
        "claim",
        "columns",
        "connection",
        "nbytes",
        "producer",
        "rows",
        "sequence",
    )

    columns: Columns

    def __init__(
        self,
        producer: str | None = None,
        sequence: int = 0,
        after: "Entry | None" = None,
        connection: str | None = None,
    ) -> None:
        super().__init__()
        self.producer, self.sequence, self.after = producer, sequence, after
        self.connection = connection
        self.claim: list[Tensors] = []
        self.rows = self.nbytes = 0

    def take(self) -> Tensors | None:
        try:
            return self.claim.pop()
        except IndexError:
            return None

    def cancel(self) -> None:
        if self.take() is not None:
            self.fail(Cancelled())


class Greeting(Entry):
    """A connection's claim to a name. Its result is the highest number that is stored."""

    __slots__ = ("resumed",)

    def __init__(self, producer: str, connection: str, *, resumed: bool) -> None:
        super().__init__(producer, connection=connection)
        self.claim, self.resumed = [{}], resumed


def fenced(name: str) -> ConflictError:
    return ConflictError(f"a newer connection has taken the name {quote(name)}")


def _refusal(verdict: Verdict, name: str, number: int) -> Exception:
    if verdict is Verdict.FENCED:
        return fenced(name)
    if verdict is Verdict.STALE:
        return PeerGoneError("the producer has connected again")
    which = f"batch {number:,} of producer {quote(name)}"
    if verdict is Verdict.OTHER_ROWS:
        return ConflictError(f"{which} is stored with other rows; give each sender its own name")
    return ConflictError(
        f"{which} is not stored now, and it cannot be told whether it was before: its number is "
        "used or passed over, and is not among the last 1,024 that can be compared"
    )


def _held_back() -> OSError:
    message = "An earlier batch of this producer was not stored; append both again, in order"
    return OSError(errno.ECANCELED, message)


def _crc_of(batch: Tensors) -> int:
    """The same for the same rows, whatever their strides, and the order of the columns."""
    crc = 0
    for name in sorted(batch):
        column = batch[name]
        if type(column) is not Ragged and is_text(column.dtype):
            column = encode_text(column)
        if type(column) is Ragged:
            crc, column = crc32(byte_view(np.diff(column.offsets)), crc), used(column)
        crc = crc32(name.encode(errors="replace"), crc)
        if column.nbytes:
            crc = crc32(byte_view(np.ascontiguousarray(column)), crc)
    return crc


class Committer:
    """Owns a log's writer, and the one thread at a time that uses it.

    Attributes:
        offset, nbytes, open_shard: The log's, as of its last turn.
        closed_shard: Fired when `open_shard` has grown.
        latencies, latency: How many commits fell in each bucket, and their seconds in all.
    """

    def __init__(
        self,
        writer: LogWriter,
        lane: SerialExecutor,
        counters: Counters,
        settle: Callable[[LogWriter], Columns],
    ) -> None:
        self.writer, self.lane, self._counters, self._settle = writer, lane, counters, settle
        self.columns = Columns.of({}, {})
        self.offset = self.nbytes = self.open_shard = 0
        self.closed_shard = Wakeup()
        self.latencies, self.latency = [0] * (len(LATENCY_SECONDS) + 1), 0.0
        self._entries: deque[Entry] = deque()
        self._kicked = self._committing = False
        self._known: object = None
        # For one turn: the entries that await its outcome, how many it took, and their size.
        self._results: dict[Entry, int | None] = {}
        self._taken = self._nbytes = 0

    @contextmanager
    def turn(self) -> Iterator[LogWriter]:
        writer = self.writer
        with writer.turn():
            self._adopt_columns()
            yield writer
        grown = writer.open_shard > self.open_shard
        self.offset, self.nbytes, self.open_shard = writer.end, writer.nbytes, writer.open_shard
        if grown:
            self.closed_shard.fire()

    def _adopt_columns(self) -> None:
        """Another writer may have fixed them, or added one."""
        if self.writer.marker.columns is not self._known:
            columns = self._settle(self.writer)
            self._known = self.writer.marker.columns
            if columns != self.columns:
                self.columns = columns

    def ask(self, question: Callable[[LogWriter], T]) -> T:
        """On the lane: an answer about the log, once the batches that are queued are in it."""
        self.commit_all()
        with self.turn() as writer:
            return question(writer)

    def gauges(self) -> dict[str, int]:
        """Those of `Stats`, from any thread. Commits pay nothing for them."""
        taken, queued = self._results.copy(), self._entries.copy()
        return {
            "active": int(self._committing),
            "queue_depth": sum(entry.rows for entry in {*taken, *queued} if not entry.done),
            "buffered_bytes": self._nbytes * self._committing,
        }

    def enqueue(self, entry: Entry) -> None:
        """On the caller's loop."""
        self._entries.append(entry)
        if not self._kicked:  # after the tasks that are ready now, which may bring more
            self._kicked = True
            current_loop().soon(self._kick)

    def _kick(self) -> None:
        if error := self.lane.submit(self._commit_kicked).error:  # no thread could be started
            self._kicked = False
            self._fail(len(self._entries), error)

    def _fail(self, count: int, error: BaseException) -> None:
        for _ in range(count):
            if (entry := self._entries.popleft()).take() is not None:
                entry.fail(error)

    def _commit_kicked(self) -> None:
        self._kicked = False  # only now, so that at most one such job waits on the lane
        self.commit_all()

    def commit_all(self) -> None:
        """Those that are queued now. Later ones get a new job, behind the lane's other work."""
        left = len(self._entries)
        while left > 0:
            left -= self._commit(left)

    def _judge(self, entry: Entry, arrays: Tensors, draft: Draft) -> Verdict:
        name, number = entry.producer, entry.sequence
        if isinstance(entry, Greeting):
            assert name is not None
            assert entry.connection is not None
            return draft.claim(name, entry.connection, resumed=entry.resumed)
        if name is None or not entry.rows:
            return Verdict.NEW
        verdict = draft.judge(name, number, crc := _crc_of(arrays), entry.connection)
        if verdict is Verdict.NEW:
            draft.add(name, number, crc, entry.connection)
        return verdict

    def _fits(self, entry: Entry, arrays: Tensors) -> bool:
        """Whether the folder's columns are still those that it was checked against."""
        if not self.writer.marker.columns:
            self.writer.set_columns(entry.columns.specs, {})
            self._adopt_columns()
        own = entry.columns
        return own is self.columns or self.columns.take({name: own.specs[name] for name in arrays})

    def _admit(self, entry: Entry, draft: Draft, offset: int) -> Tensors | None:
        """Its rows, if they are to be stored. A refusal is final, and any other result is noted."""
        arrays, before, entry.after = entry.take(), entry.after, None
        if arrays is None:
            entry.error = entry.error or Cancelled()  # its canceller may not have said so yet
            return None
        if before is not None and before.error is not None:
            entry.fail(_held_back() if isinstance(before.error, Cancelled) else before.error)
            return None
        self._results[entry] = None
        if entry.rows and not self._fits(entry, arrays):
            refusal: Exception = ColumnsError(f"the log has the columns {self.columns}")
            self._counters.add(refusals=1)
        elif (verdict := self._judge(entry, arrays, draft)) is Verdict.DUPLICATE:
            self._counters.add(duplicates=1)
            return None
        elif verdict is Verdict.NEW:
            greeted = entry.producer if isinstance(entry, Greeting) else None
            self._results[entry] = offset if greeted is None else draft.highest(greeted)
            return arrays if entry.rows else None
        else:
            refusal = _refusal(verdict, entry.producer or "", entry.sequence)
            self._counters.add(conflicts=verdict is not Verdict.STALE)
        del self._results[entry]
        entry.fail(refusal)
        return None

    def _store(self, writer: LogWriter) -> None:
        """Take as many entries as fit one commit."""
        entries, draft, batches = self._entries, Draft(writer.producers), []
        room, offset = min(_GROUP_BYTES, writer.room(entries[0].nbytes)), writer.end
        while entries and (not self._taken or self._nbytes + entries[0].nbytes <= room):
            self._taken += 1
            if (arrays := self._admit(entry := entries.popleft(), draft, offset)) is not None:
                specs, defaults = self.columns[:2]
                for name in defaults.keys() - arrays.keys() if defaults else ():
                    arrays[name] = repeated(specs[name], defaults[name], entry.rows)
                batches.append(arrays)
                offset, self._nbytes = offset + entry.rows, self._nbytes + entry.nbytes
        if batches or draft.owners:
            writer.commit(batches, draft)
            self._counters.took(len(batches) * len(self.columns.specs), self._nbytes)

    def _commit(self, waiting: int) -> int:
        """One turn. Says how many entries it has settled."""
        self._taken = self._nbytes = 0
        began, failure = perf_counter(), None
        self._committing = True
        try:
            with self.turn() as writer:
                self._store(writer)
        except Exception as error:
            failure = error
            self.writer.failure = error
            self._counters.add(failures=1)
            log.error("cannot commit to %s: %s", quote_path(self.writer.path), error)
        seconds = perf_counter() - began
        self.latencies[bisect_left(LATENCY_SECONDS, seconds)] += 1
        self.latency += seconds
        if self.writer.retains and (failure is not None or self.writer.has_due_shards):
            self.tidy()
        self._committing = False
        results, self._results = self._results, {}
        for entry, result in results.items():
            if failure is None:
                entry.finish(result)
            else:
                entry.fail(failure)
        if failure is not None and not self._taken:
            self._fail(waiting, failure)
        return self._taken or waiting

    def tidy(self) -> None:
        try:
            with self.turn() as writer:
                writer.tidy()
        except (OSError, FormatError) as error:
            log.error("cannot remove old shards of %s: %s", quote_path(self.writer.path), error)
