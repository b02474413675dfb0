"""`ShardWriter`. Batches that come while the disk is busy share the next commit."""

import os
from collections import deque
from collections.abc import Mapping

import numpy as np

from .._api import Handle, Operation, ProactorPool, to_device
from .._core import (
    Array,
    DType,
    HostArray,
    MismatchError,
    TensorSpec,
    quote,
    quote_path,
    whole_number,
    yield_gil,
)
from .._devices import operand
from .._files import ShardFolder, row_columns, row_dtype
from .._io import local_path
from .._runtime import (
    BatchedJob,
    SerialExecutor,
    acquire,
    current_loop,
    host_empty,
    wait_or_cancel,
    wait_shielded,
)
from ._bounds import Tensors, check_names, common_count, count_rows
from ._faults import ColumnsError, Counters, Stats, log

_GROUP_BYTES = 32 << 20
"""Bounds the copy that a commit makes, unless one batch alone is larger."""


class _Entry(BatchedJob[Tensors, None]):
    """One batch. Whoever pops `claim`, the committer or a cancellation, decides its fate."""

    __slots__ = ("nbytes", "rows")

    def __init__(self, arrays: Tensors, rows: int, nbytes: int) -> None:
        super().__init__()
        self.claim = [arrays]
        self.rows = rows
        self.nbytes = nbytes

    def take(self) -> Tensors | None:
        try:
            return self.claim.pop()
        except IndexError:
            return None


class ShardWriter(Handle):
    """A sink that stores rows durably in `folder`, where `Dataset.scan` reads them at any time.

    Use it with `async with`. Opening it makes the folder or repairs it after a crash, and raises
    `BlockingIOError` if another writer has it. The folder's first batch fixes its columns.

    Args:
        max_shard_bytes: A batch that would take a file past this size begins the next one.
        pool: As for `load`.
    """

    _kind = "shard writer"

    def __init__(
        self,
        folder: str | os.PathLike[str],
        *,
        max_shard_bytes: int = 1 << 30,
        pool: ProactorPool | None = None,
    ) -> None:
        super().__init__(Operation("bytes_written", pool, None, None))
        self._path = os.fsdecode(local_path(folder) or folder)
        if "://" in self._path:
            raise ValueError("the folder must be local, not a URL")
        self._max_shard_bytes = whole_number("max_shard_bytes", max_shard_bytes, least=1)
        self._pool = pool
        self._lane = SerialExecutor(self._operation.proactor.waiters)
        self._entries: deque[_Entry] = deque()
        self._kicked = False
        self._counters = Counters()
        self._specs: dict[str, TensorSpec] = {}
        self._row: DType = np.dtype([])

    def stats(self) -> Stats:
        """Its counters as they are now. Any thread may call this."""
        return self._counters.snapshot()

    async def _open(self) -> None:
        self._operation.pool.check_open()
        job = self._lane.submit(lambda: ShardFolder(os.path.expanduser(self._path)))
        self._folder = await acquire(
            job, lambda folder: wait_shielded(self._lane.submit(folder.close))
        )
        if self._folder.row is not None:
            self._row, self._specs = self._folder.row, row_columns(self._folder.row)

    async def _close(self, error: BaseException | None) -> None:
        self._lane.submit(self._commit_all)
        await wait_shielded(self._lane.submit(self._folder.close))

    def _count_rows(self, arrays: Tensors) -> int:
        for name, array in arrays.items():
            if not isinstance(name, str):
                raise TypeError(f"a tensor's name must be a str, not {type(name).__name__}")
            if not array.ndim:
                raise MismatchError(f"tensor {quote(name)} has no axis of rows")
        if not arrays:
            raise MismatchError("the batch has no tensors")
        specs = self._specs or {n: TensorSpec(n, a.dtype, a.shape[1:]) for n, a in arrays.items()}
        try:
            check_names(specs, arrays)
            counts = {n: count_rows(specs[n], a.dtype, a.shape) for n, a in arrays.items()}
        except MismatchError as error:
            raise ColumnsError(*error.args) from None
        rows = common_count(counts)
        if rows is None:
            raise MismatchError("the batch is one row; it needs a first axis that counts rows")
        if rows and not self._specs:
            self._row, self._specs = row_dtype(specs.values()), specs
        return rows

    async def __call__(self, batch: Mapping[str, Array]) -> None:
        """Store a batch, whole or not at all, and return once it is on the disk.

        The arrays' first axis counts rows. A call that is cancelled may still have stored them.

        Raises:
            ValueError: The columns are not the folder's.
            OSError: The disk is full, say. The writer can be used again.
        """
        self._check_usable()
        if not isinstance(batch, Mapping):
            raise TypeError(f"a batch maps names to arrays; this is a {type(batch).__name__}")
        arrays = dict(batch)
        try:
            for name, array in arrays.items():
                if type(array) is not np.ndarray:
                    operand(array, f"batch[{quote(name)}]")  # for an error that gives the name
                    arrays[name] = await to_device(array, None, pool=self._pool)
                    self._check_usable()
            rows = self._count_rows(arrays)
        except (TypeError, ValueError):
            self._counters.add(refusals=1)
            raise
        if not rows:
            return
        entry = _Entry(arrays, rows, rows * self._row.itemsize)
        self._entries.append(entry)
        if not self._kicked:  # after the tasks that are ready now, which may bring more
            self._kicked = True
            current_loop().soon(self._kick)
        self._counters.add(queue_depth=rows)
        try:
            await wait_or_cancel(entry)
        finally:
            self._counters.add(queue_depth=-rows)

    def _kick(self) -> None:
        self._kicked = False
        if error := self._lane.submit(self._commit_all).error:  # no thread could be started
            while self._entries:
                if (entry := self._entries.popleft()).take() is not None:
                    entry.fail(error)

    def _commit_all(self) -> None:
        folder, entries = self._folder, self._entries
        while entries:
            group: list[tuple[_Entry, Tensors]] = []
            roll = folder.size > 0 and folder.size + entries[0].nbytes > self._max_shard_bytes
            room = min(_GROUP_BYTES, self._max_shard_bytes - (0 if roll else folder.size))
            while entries and (not group or entries[0].nbytes <= room):
                entry = entries.popleft()
                if (arrays := entry.take()) is not None:
                    group.append((entry, arrays))
                    room -= entry.nbytes
            if group:
                self._commit(group, roll)

    def _commit(self, group: list[tuple[_Entry, Tensors]], roll: bool) -> None:
        nbytes = sum(entry.nbytes for entry, _ in group)
        self._counters.add(active=1, buffered_bytes=nbytes)
        failure = None
        try:
            if roll:
                self._folder.finish_shard()
            self._folder.commit(self._packed(group))
        except Exception as error:
            failure = error
            self._counters.add(failures=1)
            log.error("cannot commit to %s: %s", quote_path(self._path), error)
        else:
            self._counters.took(len(group) * len(self._specs), nbytes)
        self._counters.add(active=-1, buffered_bytes=-nbytes)
        for entry, _ in group:
            if failure is None:
                entry.finish(None)
            else:
                entry.fail(failure)

    def _packed(self, group: list[tuple[_Entry, Tensors]]) -> HostArray:
        packed = host_empty((sum(entry.rows for entry, _ in group),), self._row)
        for name, spec in self._specs.items():
            parts = [arrays[name] for _, arrays in group]
            np.concatenate(parts, out=packed[name].view(spec.dtype), casting="no")
            yield_gil()
        return packed


def check_columns(sink: object, specs: Mapping[str, TensorSpec]) -> None:
    """Raise if `sink` is a `ShardWriter` whose folder could store no batch of these rows."""
    if isinstance(sink, ShardWriter) and sink._specs and sink._specs != specs:
        held, given = (
            ", ".join(f"{quote(s.name)}: {s.dtype} {s.shape}" for s in each.values())
            for each in (sink._specs, specs)
        )
        raise ValueError(f"{quote_path(sink._path)} has the columns {held}, but specs has {given}")
