"""`ShardWriter`: its arguments and its life, and the checks of a batch on the caller's loop."""

import math
import os
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import anyio

from .._api import Handle, Operation, ProactorPool
from .._core import Array, MismatchError, whole_number
from .._io import Access, local_path
from .._log import LogWriter, Policy
from .._runtime import (
    Cancelled,
    Future,
    cancel_and_wait,
    spawn,
    wait_detached,
    wait_or_cancel,
    wait_shielded,
)
from ._access import Token
from ._backups import Backups, check_target
from ._bounds import seconds
from ._clients import check_numbering
from ._columns import SpecsLike, on_host, text_size
from ._commits import Committer, Entry
from ._faults import Counters, Stats
from ._schema import Schema

T = TypeVar("T")

_NAME_CHARACTERS = 255
_BACKUP_SECONDS = 600.0
"""With a backup, a shard is by default closed this soon, so that light traffic gets there too."""
_TIDY_SECONDS = 5.0


def check_producer(name: object) -> str:
    if not isinstance(name, str):
        raise TypeError(f"a producer's name must be a str, not {type(name).__name__}")
    if not 0 < len(name) <= _NAME_CHARACTERS:
        raise MismatchError(f"a producer's name must have 1 to {_NAME_CHARACTERS} characters")
    return name


def check_sequence(sequence: object) -> int:
    if (number := whole_number("sequence", sequence, least=-(2**63))) >> 63:
        raise MismatchError(f"a sequence number must be from 0 to 2**63 - 1, not {number}")
    return number


def _limit(name: str, value: float | None) -> float:
    return math.inf if value is None else seconds(name, value)


class ShardWriter(Handle):
    """A durable log of rows in `folder`, which `follow` and `Dataset.scan` read at any time.

    Use it with `async with`. Opening it makes the folder, or repairs it after a crash. Many writers
    may be open at once, in any processes of one host; give them all the same retention and backup.
    They take turns at each commit, so one that is suspended in a commit holds up the others, and
    one that is killed does not. If the open shard is deleted or moved, no row is acknowledged into
    it. The folder's first batch fixes its columns, which cannot have object or structured dtypes.

    Args:
        specs: Those of one row, to fix the columns before any batch does.
        defaults: A row's value for each column that a batch may omit. A column that the folder
            lacks is added, and its earlier rows then read as this value. A writer that does not
            know the column stores that too.
        max_shard_bytes: A batch that would take a file past this size begins the next one. So does
            the first after a writer has closed, or after 100,000 commits.
        max_shard_seconds: A file takes no more rows this long after its first; with a `backup`,
            600 by default.
        retain_bytes: The oldest shards are removed while the folder's files total more than this;
            the newest stays. A shard takes at most a quarter of it.
        retain_seconds: A shard is removed this long after its last row. It takes rows for at most a
            quarter of that.
        backup: A folder or a bucket's URL. Shards are copied there as they close, and retention
            removes only those that have arrived. Closing copies the rest, and raises if it cannot;
            if it is cancelled, it tries for ten seconds and logs what is left.
        storage_options, pool: As for `load`.

    Raises:
        FormatError: The folder is damaged, or is an inconsistent copy. Nothing has been changed.
    """

    _kind = "shard writer"

    def __init__(
        self,
        folder: str | os.PathLike[str],
        *,
        specs: SpecsLike | None = None,
        defaults: Mapping[str, Any] | None = None,
        max_shard_bytes: int = 1 << 30,
        max_shard_seconds: float | None = None,
        retain_bytes: int | None = None,
        retain_seconds: float | None = None,
        backup: str | os.PathLike[str] | None = None,
        storage_options: Mapping[str, Any] | None = None,
        pool: ProactorPool | None = None,
    ) -> None:
        super().__init__(Operation("bytes_written", pool, None, None))
        if (path := local_path(folder)) is None:
            raise ValueError("the folder must be a local path; a bucket can be its backup=")
        self._path = os.fsdecode(path)
        if max_shard_seconds is None and backup is not None:
            max_shard_seconds = _BACKUP_SECONDS
        self._policy = Policy(
            whole_number("max_shard_bytes", max_shard_bytes, least=1),
            _limit("max_shard_seconds", max_shard_seconds),
            math.inf
            if retain_bytes is None
            else whole_number("retain_bytes", retain_bytes, least=1),
            _limit("retain_seconds", retain_seconds),
        )
        self._access, self._backup = Access(None, storage_options), backup
        if backup is not None:
            check_target(backup)
        self._schema, self._pool = Schema(self._path, specs, defaults or {}), pool
        self._tokens: list[Token] = []  # those of its stores, which guard its metrics too
        # Each producer's calls of `append` in progress, and when each has been queued.
        self._appending: dict[str, dict[Entry, Future[None]]] = {}
        self._counters = Counters()
        self._backups: Backups | None = None
        self._tasks: list[Future[None]] = []

    def stats(self) -> Stats:
        """Its `Stats`, as they are now. Any thread may call this."""
        return self._counters.snapshot(**self._committer.gauges() if self._scheduler else {})

    @property
    def offset(self) -> int:
        """How many rows the folder had ever stored, when this writer last used it."""
        if self._scheduler is None:
            raise self._not_open()
        return self._committer.offset

    async def _release(self, *, give_up: bool) -> None:
        """With `give_up`, what is still on the lane does not wait for other writers."""
        if give_up:
            self._committer.writer.give_up()
        await wait_shielded(self._committer.lane.submit(self._committer.writer.close))

    async def _open(self) -> None:
        self._operation.pool.check_open()
        writer = LogWriter(self._path, self._policy, math.inf if self._backup is None else 0)
        threads = self._operation.proactor.waiters
        self._committer = Committer(writer, self._schema, self._counters, threads)
        try:
            await self._committer.ask(LogWriter.tidy)
        except BaseException:
            await self._release(give_up=True)
            raise
        if min(self._policy[1:]) < math.inf:
            period = min(self._policy.most_seconds / 2, _TIDY_SECONDS)
            self._tasks.append(spawn(self._tidy_for_ever, period))
        if self._backup is not None:
            self._backups = Backups(self._committer, self._backup, self._access, self._pool)
            self._tasks.append(self._backups.start())

    async def _tidy_for_ever(self, period: float) -> None:
        while True:
            await anyio.sleep(period)
            await wait_detached(self._committer.lane.submit(self._committer.tidy))

    async def _close(self, error: BaseException | None) -> None:
        closed, finished = self._committer.lane.submit(self._committer.close_shard), False
        try:
            await cancel_and_wait(self._tasks)
            if error is None or isinstance(error, Exception):
                await wait_detached(closed)
                if self._backups is not None:
                    await self._backups.finish()
                finished = True
        finally:
            try:
                if self._backups is not None and not self._backups.has_ended:
                    await self._backups.finish_briefly(closed)
            finally:
                await self._release(give_up=not finished)

    async def _fill(self, entry: Entry, batch: Mapping[str, Array]) -> None:
        self._check_usable()
        try:
            check_numbering(numbered=entry.producer is not None)
            arrays = await on_host(batch, self._pool)
            if (known := self._schema.columns.specs) and not arrays.keys() <= known.keys():
                await self._ask(lambda _: None)  # another writer may have added a column
            columns, rows = self._schema.fit(arrays)
        except (TypeError, ValueError):
            self._counters.add(refusals=1)
            raise
        nbytes = rows * columns.row.itemsize
        if rows and columns.variable:
            variable = {name: arrays[name] for name in columns.variable & arrays.keys()}
            nbytes += await text_size(variable, self._pool)
            nbytes += sum(each.nbytes for each in variable.values())
        entry.claim, entry.rows, entry.columns, entry.nbytes = [arrays], rows, columns, nbytes

    def _enqueue(self, entry: Entry) -> None:
        self._check_usable()
        self._committer.enqueue(entry)

    async def _store(self, entry: Entry, batch: Mapping[str, Array]) -> int | None:
        """Store one that keeps no order with others."""
        await self._fill(entry, batch)
        self._enqueue(entry)
        return await wait_or_cancel(entry)

    async def __call__(self, batch: Mapping[str, Array]) -> None:
        """Store `batch`, whole or not at all, and return once it is on the disk.

        The arrays' first axis counts rows. A call that is cancelled may still have stored them.

        Raises:
            ValueError: The columns are not the folder's.
            OSError: The disk is full, say. The writer can be used again. If the disk fails at the
                last step of a commit, the rows may be there.
        """
        await self._store(Entry(), batch)

    async def append(
        self,
        batch: Mapping[str, Array],
        *,
        producer: str | None = None,
        sequence: int | None = None,
    ) -> int | None:
        """Store `batch` as a call does, and return the offset of its first row.

        Args:
            producer, sequence: A name, and a number that is committed together with the rows. If
                these rows are stored under that number, nothing more is, and the result is None. So
                a batch whose fate is unknown can be appended again. Numbers may skip, and come in
                any order; that of a batch with no rows is not recorded. Calls that overlap are
                stored in the order in which they began; if one fails or is cancelled, those behind
                it raise too.

        Raises:
            ConflictError: The number was used for other rows, or too long ago to compare them.
        """
        if (producer is None) != (sequence is None):
            raise TypeError("producer and sequence go together")
        if producer is None:
            return await self._store(Entry(), batch)
        name, number = check_producer(producer), check_sequence(sequence)
        calls = self._appending.setdefault(name, {})
        before, turn = next(reversed(calls.items()), (None, None))
        queued = calls[entry := Entry(name, number, before)] = Future()
        try:
            await self._fill(entry, batch)
            if turn is not None and not turn.done:
                await wait_detached(turn)
            self._enqueue(entry)
            queued.finish(None)
            return await wait_or_cancel(entry)
        finally:
            if not queued.done:
                entry.fail(Cancelled())
                queued.finish(None)
            del calls[entry]
            if not calls:
                del self._appending[name]

    async def _ask(self, question: Callable[[LogWriter], T]) -> T:
        self._check_usable()
        return await self._committer.ask(question)

    async def last_sequence(self, producer: str) -> int | None:
        """The highest number stored for `producer`, or None. It waits for batches on their way."""
        name = check_producer(producer)
        return await self._ask(lambda writer: writer.producers[name].highest)

    async def _progress(self, producer: str) -> dict[str, object]:
        """For a client that resumes: its highest number, and the lower ones that are not stored."""
        name = check_producer(producer)

        def progress(writer: LogWriter) -> dict[str, object]:
            history = writer.producers[name]
            return {"sequence": history.highest} | ({"missing": g} if (g := history.gaps) else {})

        return await self._ask(progress)

    async def ready(self) -> bool:
        """Whether it is open and its disk works. After a failed commit, this tries the disk."""
        if self._scheduler is None or self._closed is not None:
            return False
        writer, lane = self._committer.writer, self._committer.lane
        return writer.failure is None or await wait_detached(lane.submit(writer.probe))
