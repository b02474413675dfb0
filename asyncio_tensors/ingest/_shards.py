"""`ShardWriter`. Batches that come while the disk is busy share the next commit."""

import errno
import os
from collections import deque
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import anyio
import numpy as np

from .._api import Handle, Operation, ProactorPool
from .._core import (
    Array,
    DType,
    FormatError,
    MismatchError,
    Ragged,
    TensorSpec,
    as_variable,
    is_text,
    is_variable,
    is_variable_spec,
    quote,
    quote_path,
    used,
    whole_number,
)
from .._files import LogWriter, Retention, repeated, row_dtype
from .._io import local_path
from .._runtime import (
    BatchedJob,
    Cancelled,
    Future,
    SerialExecutor,
    acquire,
    cancel_and_wait,
    current_loop,
    spawn,
    wait_detached,
    wait_or_cancel,
    wait_shielded,
)
from ._bounds import SpecsLike, Tensors, by_name, check_names, common_count, seconds
from ._columns import fit_rows, on_host, row_spec, text_size
from ._faults import ColumnsError, Counters, Stats, log

_GROUP_BYTES = 32 << 20
"""Bounds the copy that a commit makes, unless one batch alone is larger."""
_NAME_CHARACTERS = 255
_RETAINED_SHARDS = 4
"""Retention removes whole shards, so one may be only this part of `retain_bytes`."""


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


class Entry(BatchedJob[Tensors, int | None]):
    """One batch. Whoever pops `claim`, the committer or a cancellation, decides its fate.

    Attributes:
        after: Its producer's batch before it. If that is not stored, this one must not be, or
            the other would be taken for a duplicate when it comes again.
    """

    __slots__ = ("after", "nbytes", "producer", "rows", "sequence")

    def __init__(
        self, producer: str | None = None, sequence: int = 0, after: "Entry | None" = None
    ) -> None:
        super().__init__()
        self.producer, self.sequence, self.after = producer, sequence, after
        self.claim = []
        self.rows = self.nbytes = 0

    def take(self) -> Tensors | None:
        try:
            return self.claim.pop()
        except IndexError:
            return None


def _held_back() -> OSError:
    message = "An earlier batch of this producer was not stored; append both again, in order"
    return OSError(errno.ECANCELED, message)


def _default_rows(name: str, value: Any) -> Array:
    """A default, as one row with an axis of rows."""
    if not is_variable(value):
        return np.asarray(value)[None]
    rows = as_variable(name, value)
    if len(rows := rows if isinstance(rows, Ragged) else rows.reshape(-1)) != 1:
        raise ValueError(f"the default of {quote(name)} must be one row")
    return rows


def _default_bytes(spec: TensorSpec, rows: Array) -> bytes:
    if is_text(spec.dtype) and not isinstance(rows, Ragged) and is_text(rows.dtype):
        return str(rows[0]).encode()
    with suppress(TypeError, ValueError):
        if not is_variable_spec(spec):
            values = np.broadcast_to(rows[0], spec.shape)
        else:
            values = used(rows) if isinstance(rows, Ragged) else rows[0]
        cast = values.astype(spec.dtype)
        exact = values.dtype.kind == "f" and cast.dtype.kind not in "biu"
        if cast.shape[1:] == spec.shape[1:] and (exact or np.array_equal(cast, values)):
            return cast.tobytes()
    raise ValueError(f"the default of {quote(spec.name)} does not fit {spec.dtype} {spec.shape}")


class ShardWriter(Handle):
    """A durable log of rows in `folder`, which `follow` and `Dataset.scan` read at any time.

    Use it with `async with`. Opening it makes the folder or repairs it after a crash, and raises
    `BlockingIOError` if another writer has it. The folder's first batch fixes its columns.

    Args:
        specs: Those of one row, to fix the columns before any batch does.
        defaults: A row's value for each column that a batch may omit. A column that the folder
            lacks is added, and its earlier rows then read as this value.
        max_shard_bytes: A batch that would take a file past this size begins the next one.
        max_shard_seconds: A file takes no more rows this long after its first.
        retain_bytes: The oldest files are removed while the total is over this; the newest stays.
            It also limits `max_shard_bytes` to a quarter of itself.
        retain_seconds: A file is removed this long after its last row.
        pool: As for `load`.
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
        pool: ProactorPool | None = None,
    ) -> None:
        super().__init__(Operation("bytes_written", pool, None, None))
        self._path = os.fsdecode(local_path(folder) or folder)
        if "://" in self._path:
            raise ValueError("the folder must be local, not a URL")
        self._max_shard_bytes = whole_number("max_shard_bytes", max_shard_bytes, least=1)
        self._retention = Retention(
            None if max_shard_seconds is None else seconds("max_shard_seconds", max_shard_seconds),
            None if retain_bytes is None else whole_number("retain_bytes", retain_bytes, least=1),
            None if retain_seconds is None else seconds("retain_seconds", retain_seconds),
        )
        if (retained := self._retention.nbytes) is not None:
            self._max_shard_bytes = min(self._max_shard_bytes, retained // _RETAINED_SHARDS)
        self._declared = None if specs is None else by_name(specs)
        self._default_rows = {n: _default_rows(n, value) for n, value in (defaults or {}).items()}
        self._defaults: dict[str, bytes] = {}
        self._pool = pool
        self._lane = SerialExecutor(self._operation.proactor.waiters)
        self._entries: deque[Entry] = deque()
        # Each producer's calls of `append` in progress, and when each has been queued.
        self._appending: dict[str, dict[Entry, Future[None]]] = {}
        self._kicked = False
        self._counters = Counters()
        self._specs: dict[str, TensorSpec] = {}
        self._row: DType = np.dtype([])
        self._timers: list[Future[None]] = []

    def stats(self) -> Stats:
        """Its counters as they are now. Any thread may call this."""
        return self._counters.snapshot()

    @property
    def offset(self) -> int:
        """The next row's offset: how many rows the folder has ever stored."""
        if self._scheduler is None:
            raise self._not_open()
        return self._log.end

    def _fix_columns(self, given: Mapping[str, TensorSpec]) -> None:
        """These, and those that have only a default."""
        specs = dict(given)
        for name, rows in self._default_rows.items():
            specs.setdefault(name, row_spec(name, rows))
        defaults = {n: _default_bytes(specs[n], rows) for n, rows in self._default_rows.items()}
        self._row, self._specs, self._defaults = row_dtype(specs.values()), specs, defaults

    def _open_log(self) -> LogWriter:
        writer = LogWriter(os.path.expanduser(self._path), self._retention)
        try:
            declared = self._declared or {}
            if writer.columns or declared:
                added = {n: s for n, s in declared.items() if n in self._default_rows}
                self._fix_columns(
                    {**writer.columns, **(added if writer.columns else declared), **writer.columns}
                )
                if declared:
                    check_columns(self, declared)
                writer.set_columns(self._specs, self._defaults)
            writer.tidy()
        except BaseException:
            writer.close()
            raise
        return writer

    async def _open(self) -> None:
        self._operation.pool.check_open()
        job = self._lane.submit(self._open_log)
        self._log = await acquire(job, lambda log: wait_shielded(self._lane.submit(log.close)))
        if periods := [each for each in self._retention[::2] if each is not None]:
            self._timers.append(spawn(self._tidy_for_ever, min(min(periods) / 4, 60)))

    async def _tidy_for_ever(self, period: float) -> None:
        while True:
            await anyio.sleep(period)
            await wait_detached(self._lane.submit(self._tidy))

    def _tidy(self) -> None:
        try:
            self._log.tidy()
        except (OSError, FormatError) as error:
            log.error("cannot remove old shards of %s: %s", quote_path(self._path), error)

    async def _close(self, error: BaseException | None) -> None:
        try:
            await cancel_and_wait(self._timers)
        finally:
            self._lane.submit(self._commit_all)
            await wait_shielded(self._lane.submit(self._log.close))

    def _fitted(self, arrays: Tensors) -> int:
        """Check a batch, give its columns the folder's forms, and count its rows."""
        if not arrays:
            raise MismatchError("the batch has no tensors")
        for name, array in arrays.items():
            if not isinstance(array, Ragged) and not array.ndim:
                raise MismatchError(f"tensor {quote(name)} has no axis of rows")
        specs = self._specs or {name: row_spec(name, array) for name, array in arrays.items()}
        counts = {}
        try:
            check_names(specs, {*arrays, *self._defaults} if self._defaults else arrays)
            for name, array in arrays.items():
                arrays[name], counts[name] = fit_rows(specs[name], array)
        except MismatchError as error:
            raise ColumnsError(*error.args) from None
        rows = common_count(counts)
        if rows is None:
            raise MismatchError("the batch is one row; it needs a first axis that counts rows")
        if rows and not self._specs:
            try:
                self._fix_columns(specs)
            except ValueError as error:  # a default does not fit
                raise ColumnsError(*error.args) from None
        return rows

    async def _fill(self, entry: Entry, batch: Mapping[str, Array]) -> None:
        self._check_usable()
        try:
            arrays = await on_host(batch, self._pool)
            text = await text_size(arrays, self._pool)
            self._check_usable()
            rows = self._fitted(arrays)
        except (TypeError, ValueError):
            self._counters.add(refusals=1)
            raise
        variable = (each for name, each in arrays.items() if is_variable_spec(self._specs[name]))
        entry.claim, entry.rows = [arrays], rows
        entry.nbytes = rows and rows * self._row.itemsize + text + sum(a.nbytes for a in variable)

    def _enqueue(self, entry: Entry) -> None:
        self._counters.add(queue_depth=entry.rows)
        entry.on_done(lambda: self._counters.add(queue_depth=-entry.rows))
        self._entries.append(entry)
        if not self._kicked:  # after the tasks that are ready now, which may bring more
            self._kicked = True
            current_loop().soon(self._kick)

    async def __call__(self, batch: Mapping[str, Array]) -> None:
        """Store a batch, whole or not at all, and return once it is on the disk.

        The arrays' first axis counts rows. A call that is cancelled may still have stored them.

        Raises:
            ValueError: The columns are not the folder's.
            OSError: The disk is full, say. The writer can be used again.
        """
        await self._fill(entry := Entry(), batch)
        if entry.rows:
            self._enqueue(entry)
            await wait_or_cancel(entry)

    async def append(
        self,
        batch: Mapping[str, Array],
        *,
        producer: str | None = None,
        sequence: int | None = None,
    ) -> int | None:
        """Store a batch as a call does, and return the offset of its first row.

        Args:
            producer, sequence: A name, and a number that is committed together with the rows. If
                that producer has stored this number or a higher one, nothing is stored, and the
                result is None. So a batch whose fate is unknown can be appended again. Numbers must
                rise, and may skip; that of a batch with no rows is not recorded. Calls that
                overlap are stored in the order in which they began; if one fails or is cancelled,
                those behind it raise too.
        """
        if (producer is None) != (sequence is None):
            raise TypeError("producer and sequence go together")
        if producer is None:
            await self._fill(entry := Entry(), batch)
            self._enqueue(entry)
            return await wait_or_cancel(entry)
        name, number = check_producer(producer), check_sequence(sequence)
        calls = self._appending.setdefault(name, {})
        before, turn = next(reversed(calls.items()), (None, None))
        queued = calls[entry := Entry(name, number, before)] = Future()
        try:
            await self._fill(entry, batch)
            if turn is not None and not turn.done:
                await wait_detached(turn)
                self._check_usable()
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

    async def last_sequence(self, producer: str) -> int | None:
        """The highest number that it has stored, or None. Batches on their way are waited for."""
        self._check_usable()
        self._lane.submit(self._commit_all)
        return await wait_detached(
            self._lane.submit(self._log.last_sequence, check_producer(producer))
        )

    async def ready(self) -> bool:
        """Whether it is open and its disk works. After a failed commit, this tries the disk."""
        if self._scheduler is None or self._closed is not None:
            return False
        return self._log.failure is None or await wait_detached(self._lane.submit(self._log.probe))

    def _kick(self) -> None:
        if error := self._lane.submit(self._commit_kicked).error:  # no thread could be started
            self._kicked = False
            while self._entries:
                if (entry := self._entries.popleft()).take() is not None:
                    entry.fail(error)

    def _commit_kicked(self) -> None:
        self._kicked = False  # only now, so that at most one such job waits on the lane
        self._commit_all()

    def _commit_all(self) -> None:
        """Those that are queued now. Later ones get a new job, behind the lane's other work."""
        writer, entries = self._log, self._entries
        left = len(entries)
        while entries and left > 0:
            group: list[tuple[Entry, Tensors]] = []
            roll = writer.size > 0 and writer.size + entries[0].nbytes > self._max_shard_bytes
            room = min(_GROUP_BYTES, self._max_shard_bytes - (0 if roll else writer.size))
            while entries and (not group or entries[0].nbytes <= room):
                entry, left = entries.popleft(), left - 1
                arrays, before, entry.after = entry.take(), entry.after, None
                if arrays is None:
                    # Its canceller may not have said so yet.
                    entry.error = entry.error or Cancelled()
                elif before is not None and before.error is not None:
                    entry.fail(
                        _held_back() if isinstance(before.error, Cancelled) else before.error
                    )
                else:
                    group.append((entry, arrays))
                    room -= entry.nbytes
            if group:
                self._commit(group, roll)

    def _store(self, group: list[tuple[Entry, Tensors]], roll: bool) -> list[int | None]:
        """Each entry's offset."""
        writer, batches, rows, nbytes = self._log, [], 0, 0
        numbers: dict[str, int] = {}
        places: list[int | None] = []
        for entry, arrays in group:
            if (name := entry.producer) is not None:
                last = numbers[name] if name in numbers else writer.last_sequence(name)
                if last is not None and entry.sequence <= last:
                    places.append(None)
                    continue
            places.append(rows)
            if entry.rows:
                for column in self._defaults.keys() - arrays.keys():
                    arrays[column] = repeated(
                        self._specs[column], self._defaults[column], entry.rows
                    )
                batches.append(arrays)
                rows, nbytes = rows + entry.rows, nbytes + entry.nbytes
                if name is not None:
                    numbers[name] = entry.sequence
        offset = writer.end
        if batches:
            if roll:
                writer.finish_shard()
            offset = writer.commit(self._specs, batches, numbers)
            self._counters.took(len(batches) * len(self._specs), nbytes)
        return [None if place is None else offset + place for place in places]

    def _commit(self, group: list[tuple[Entry, Tensors]], roll: bool) -> None:
        nbytes = sum(entry.nbytes for entry, _ in group)
        self._counters.add(active=1, buffered_bytes=nbytes)
        failure = None
        offsets: list[int | None] = [None] * len(group)
        try:
            offsets = self._store(group, roll)
        except Exception as error:
            failure = error
            self._counters.add(failures=1)
            log.error("cannot commit to %s: %s", quote_path(self._path), error)
        if any(self._retention[1:]):
            self._tidy()
        self._counters.add(active=-1, buffered_bytes=-nbytes)
        for (entry, _), offset in zip(group, offsets, strict=True):
            if failure is None:
                entry.finish(offset)
            else:
                entry.fail(failure)


def check_columns(sink: object, specs: Mapping[str, TensorSpec]) -> None:
    """Raise if `sink` is a `ShardWriter` whose folder could store no batch of these rows."""
    if not isinstance(sink, ShardWriter) or not sink._specs:
        return
    if sink._specs != {**{name: sink._specs[name] for name in sink._defaults}, **specs}:
        held, given = (
            ", ".join(f"{quote(s.name)}: {s.dtype} {s.shape}" for s in each.values())
            for each in (sink._specs, specs)
        )
        raise ValueError(f"{quote_path(sink._path)} has the columns {held}, but specs has {given}")
