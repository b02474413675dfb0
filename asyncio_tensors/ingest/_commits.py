"""Group commit: batches that come while the disk is busy share the next turn at the log."""

import errno
from bisect import bisect_left
from collections import deque
from collections.abc import Callable
from time import perf_counter
from typing import TypeVar

import numpy as np

from .._core import FormatError, Ragged, byte_view, encode_text, is_text, quote, quote_path, used
from .._log import Draft, LogWriter, Verdict
from .._native import crc32
from .._runtime import (
    Cancelled,
    Future,
    SerialExecutor,
    Wakeup,
    Workers,
    current_loop,
    wait_detached,
)
from ._columns import Tensors
from ._faults import ColumnsError, ConflictError, Counters, PeerGoneError, log
from ._schema import Columns, Schema

T = TypeVar("T")

_GROUP_BYTES = 32 << 20
"""Bounds the copy that a commit makes, unless one batch alone is larger."""
LATENCY_SECONDS = (0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 10)
"""The upper bounds of a histogram's buckets."""


class Entry(Future[int | None]):
    """One batch. Whoever pops `claim`, the committer or a cancellation, decides its fate.

    Its result is its first row's offset, or None for a duplicate.

    Attributes:
        after: Its producer's batch before it. If that is not stored, this one must not be, or a
            producer that resumes from its highest number would skip the other.
        connection: The one that it came on, which must still have the producer's name.
        columns: Those that it was checked against.
    """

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

    def judge(self, draft: Draft, arrays: Tensors, offset: int) -> tuple[Verdict, int | None]:
        """Whether it joins the draft, and its result if it does."""
        if self.producer is None or not self.rows:
            return Verdict.NEW, offset
        return draft.number(self.producer, self.sequence, _crc_of(arrays), self.connection), offset


class Greeting(Entry):
    """A connection's claim to a name. Its result is the highest number that is stored."""

    producer: str
    connection: str

    def __init__(self, producer: str, connection: str, *, resumed: bool) -> None:
        super().__init__(producer, connection=connection)
        self.claim, self.resumed = [{}], resumed

    def judge(self, draft: Draft, arrays: Tensors, offset: int) -> tuple[Verdict, int | None]:
        verdict = draft.claim(self.producer, self.connection, resumed=self.resumed)
        return verdict, draft.highest(self.producer)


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
        self, writer: LogWriter, schema: Schema, counters: Counters, threads: Workers
    ) -> None:
        self.writer, self._schema, self._counters = writer, schema, counters
        self.lane = SerialExecutor(threads)
        self.offset = self.nbytes = self.open_shard = 0
        self.closed_shard = Wakeup()
        self.latencies, self.latency = [0] * (len(LATENCY_SECONDS) + 1), 0.0
        self._entries: deque[Entry] = deque()
        self._kicked = self._committing = False
        # For one turn: the entries that await its outcome, how many it took, and their size.
        self._results: dict[Entry, int | None] = {}
        self._taken = self._nbytes = 0

    def _turn(self, work: Callable[[LogWriter], T]) -> T:
        writer = self.writer
        with writer.turn():
            self._schema.settle(writer)
            result = work(writer)
        grown = writer.open_shard > self.open_shard
        self.offset, self.nbytes, self.open_shard = writer.end, writer.nbytes, writer.open_shard
        if grown:
            self.closed_shard.fire()
        return result

    def _answer(self, question: Callable[[LogWriter], T]) -> T:
        self._commit_all()
        return self._turn(question)

    async def ask(self, question: Callable[[LogWriter], T]) -> T:
        """An answer about the log, once the batches that are queued are in it."""
        return await wait_detached(self.lane.submit(self._answer, question))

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
        self._commit_all()

    def _commit_all(self) -> None:
        """Those that are queued now. Later ones get a new job, behind the lane's other work."""
        left = len(self._entries)
        while left > 0:
            left -= self._commit(left)

    def _admit(self, entry: Entry, draft: Draft, offset: int) -> bool:
        """Whether its rows join the draft. A refusal is final, and any other result is noted."""
        arrays, before, entry.after = entry.take(), entry.after, None
        if arrays is None:
            entry.error = entry.error or Cancelled()  # its canceller may not have said so yet
            return False
        if before is not None and before.error is not None:
            entry.fail(_held_back() if isinstance(before.error, Cancelled) else before.error)
            return False
        self._results[entry], schema = None, self._schema
        if entry.rows and not schema.fits(self.writer, entry.columns, arrays):
            self._counters.add(refusals=1)
            return self._refuse(entry, ColumnsError(f"the log has the columns {schema.columns}"))
        verdict, result = entry.judge(draft, arrays, offset)
        if verdict is Verdict.DUPLICATE:
            self._counters.add(duplicates=1)
            return False
        if verdict is not Verdict.NEW:
            self._counters.add(conflicts=verdict is not Verdict.STALE)
            return self._refuse(entry, _refusal(verdict, entry.producer or "", entry.sequence))
        self._results[entry] = result
        if entry.rows:
            draft.rows.append(schema.completed(arrays, entry.rows))
        return bool(entry.rows)

    def _refuse(self, entry: Entry, error: Exception) -> bool:
        del self._results[entry]
        entry.fail(error)
        return False

    def _store(self, writer: LogWriter) -> None:
        """Take as many entries as fit one commit."""
        entries, draft = self._entries, Draft(writer.producers)
        room, offset = min(_GROUP_BYTES, writer.room(entries[0].nbytes)), writer.end
        while entries and (not self._taken or self._nbytes + entries[0].nbytes <= room):
            self._taken += 1
            if self._admit(entry := entries.popleft(), draft, offset):
                offset, self._nbytes = offset + entry.rows, self._nbytes + entry.nbytes
        if draft.rows or draft.owners:
            writer.commit(draft)
            self._counters.took(len(draft.rows) * len(writer.marker.columns), self._nbytes)

    def _commit(self, waiting: int) -> int:
        """One turn. Says how many entries it has settled."""
        self._taken = self._nbytes = 0
        began, failure = perf_counter(), None
        self._committing = True
        try:
            self._turn(self._store)
        except Exception as error:
            failure = self.writer.failure = error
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
            self._turn(LogWriter.tidy)
        except (OSError, FormatError) as error:
            log.error("cannot remove old shards of %s: %s", quote_path(self.writer.path), error)

    def close_shard(self) -> None:
        self._commit_all()
        if self.writer.failure is not None:
            return  # the next writer finds out what the disk holds
        try:
            self._answer(LogWriter.finish_shard)
        except (OSError, FormatError) as error:  # its rows are stored all the same
            log.error("cannot close the shard of %s: %s", quote_path(self.writer.path), error)
