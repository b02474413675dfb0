"""Verifies the checksums of the tensors that a pass takes its rows from.

A checksum covers a whole tensor, and a batch has a few rows of one. So each tensor is given a span
of the pass's positions, and is read front to back while the pass goes through that span. The batch
that ends the span waits for the result. Remote bytes that the batches have just fetched are not
fetched again.

In order, a local tensor of up to 32 MiB is checked before its first row. A shuffle checks 64 MiB
before its first batch, and local files up to a quarter of the memory. A result is remembered until
the file is written to. Ranks, shards and Ray's tasks divide the large tensors among them. Beyond
the first 64 MiB, a split, a selection or a mix checks the tensors of which it has at least a
quarter. `get` and indexing check a dataset of over 64 MiB once they have read as many rows as it
has; a `DataLoader`'s worker, once it has read half of its share.
"""

from bisect import bisect_left, bisect_right
from collections import deque
from collections.abc import Awaitable, Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, partial
from itertools import chain
from operator import attrgetter, itemgetter
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from .._core import yield_gil
from .._engine import BlobReader, Cursor, Digest, Transfer
from .._runtime import FifoLock, Future, map_bounded, pace, scratch, wait_detached
from .cold import warm_up_bytes
from .files import EpochFiles, exact_version
from .order import Schedule
from .passes import Pass
from .table import Column, File, Indices, Unit

Fetched: TypeAlias = dict[File, list[tuple[int, memoryview]]]

_LEAST_SHARE = 1 / 4
"""A pass that takes this much of a tensor's rows checks it, whatever that costs."""
_SPARE_BYTES = 64 << 20
"""How much a pass checks in any case."""
_PIECE_BYTES = 4 << 20
_AT_ONCE = 8
_STEP_BYTES = _AT_ONCE * _PIECE_BYTES
_STOP, _OFFSET = attrgetter("stop"), itemgetter(0)


class Use(NamedTuple):
    """Where a unit's rows come among a dataset's, if sorted, and which share of them those are."""

    unit: Unit
    start: int
    stop: int
    share: float


class Coverage:
    """A dataset's rows, and the units that they are in.

    Attributes:
        ids: The rows of the `columns` that it has selected, or None for all.
        owed: Units that the dataset's `shard`s divide among them, and that this one is to check.
        fronts: Unless it is `scattered`, at how many places it moves through its columns at once.
    """

    fronts = 1

    def __init__(
        self, columns: Sequence[Column], ids: Indices | None = None, owed: Sequence[Unit] = ()
    ) -> None:
        self.columns, self.ids, self.owed = columns, ids, owed
        self._uses: list[Use] | None = None

    def __len__(self) -> int:
        return len(self.columns[0] if self.ids is None else self.ids)

    def __reduce__(self) -> tuple[Any, ...]:
        return Coverage, (self.columns, self.ids, self.owed)

    @property
    def consecutive(self) -> bool:
        """Whether its rows are just those of its columns."""
        return self.ids is None

    @property
    def scattered(self) -> bool:
        """Whether it ever goes back in its files."""
        return self.ids is not None and bool((self.ids[1:] < self.ids[:-1]).any())

    def column_rows(self, numbers: Indices, turns: Indices | int = 0) -> Indices:
        """Where these rows are in the `columns`. A mix samples a long source anew at each turn."""
        return numbers if self.ids is None else self.ids[numbers]

    def cut(self, start: int, stop: int, owed: Sequence[Unit]) -> "Coverage":
        if self.ids is not None:
            return Coverage(self.columns, self.ids[start:stop], owed)
        return Coverage([column.cut(start, stop) for column in self.columns], None, owed)

    def _own_uses(self) -> Iterator[Use]:
        columns = [column for column in self.columns if column.checksummed]
        ids = None if self.ids is None or not columns else np.sort(self.ids)
        for column in columns:
            edges = (column.starts if ids is None else np.searchsorted(ids, column.starts)).tolist()
            for segment, start, stop in zip(column.segments, edges, edges[1:], strict=False):
                for each in (segment, segment.values) if start < stop else ():
                    if each and each.unit:
                        yield Use(each.unit, start, stop, (stop - start) / segment.all_rows)
                yield_gil()

    def uses(self) -> list[Use]:
        """One for each unit, by where they stop."""
        if self._uses is None:
            found: dict[Unit, Use] = {}
            for use in chain(self._own_uses(), (Use(each, 0, len(self), 1) for each in self.owed)):
                if (old := found.setdefault(use.unit, use)) is not use:
                    start, stop = min(old.start, use.start), max(old.stop, use.stop)
                    found[use.unit] = Use(use.unit, start, stop, old.share + use.share)
            self._uses = sorted(found.values(), key=_STOP)
        return self._uses

    def owed_by(self, start: int, stop: int) -> list[Unit]:
        """What the shard with these rows checks for all. Each unit so falls to one of them."""
        uses = self.uses()
        own = uses[bisect_right(uses, start, key=_STOP) : bisect_right(uses, stop, key=_STOP)]
        return [
            use.unit
            for use in own
            if use.unit in self.owed
            or (use.share >= _LEAST_SHARE and (use.start < start or self.ids is not None))
        ]


def _version(file: File) -> object:
    return exact_version(file.where) if file.local else file.version


@dataclass(slots=True)
class _Check:
    """A unit that is read while the pass goes from `start` to `stop`. `done` counts its bytes."""

    unit: Unit
    version: object
    start: int
    stop: int
    done: int = 0
    digest: Digest | None = None

    def goal(self, position: int) -> int:
        """A local file is read ahead of its rows. A remote one lags, since they may bring it."""
        size = self.unit.tensor.blob.size
        if position >= self.stop:
            return size
        if not self.unit.tensor.plain:  # it cannot be inflated in pieces
            return 0
        due = size * (position - self.start) // (self.stop - self.start)
        return min(size, due - due % _STEP_BYTES + _STEP_BYTES * self.unit.file.local)


def _plan(coverage: Coverage, schedule: Schedule, begin: int, scattered: bool) -> Iterator[_Check]:
    """The checks of one rank's pass from the position `begin`.

    Every rank checks what is cheap, and they divide the rest. A span ends at the same position
    for any number of ranks, so a resumed pass leaves out those that were over.
    """
    end, spare, warm = schedule.position(schedule.steps), _SPARE_BYTES, warm_up_bytes()
    version_of = cache(_version)
    for number, (unit, start, stop, share) in enumerate(coverage.uses() if begin < end else ()):
        size, version = unit.tensor.blob.size, version_of(unit.file)
        yield_gil()
        if unit.verified == version or (stop <= begin and not scattered):
            continue
        if size <= spare:
            spare, cheap = spare - size, True
        elif share < _LEAST_SHARE:
            continue
        elif cheap := unit.file.local and size <= warm:
            warm -= size
        elif number % schedule.world_size != schedule.rank or stop <= begin:
            continue
        else:
            start -= (schedule.world_size - 1) * (stop - start)
        if scattered and share >= 1 and not unit.tensor.plain:  # the decoder will see to it
            stop = end
        elif scattered and cheap:
            stop = begin + 1
        stop = min(stop, end)
        yield _Check(unit, version, min(max(start, begin), stop - 1), stop)


class Verifier:
    """One pass's checks. The constructor blocks; all the rest runs on one loop."""

    def __init__(
        self,
        coverage: Coverage,
        one: Pass,
        files: EpochFiles,
        inflated: Collection[Unit],
        *,
        scattered: bool,
    ) -> None:
        """`inflated` gains the units that the pass has verified by decoding them."""
        self._schedule = schedule = one.schedule
        self._files, self._inflated = files, inflated
        self._position = schedule.position(one.numbers.start)
        checks = sorted(
            _plan(coverage, schedule, self._position, scattered), key=attrgetter("start")
        )
        self.pending = bool(checks)
        self._waiting = deque(checks)
        self._begun: list[_Check] = []
        small = sum(check.unit.tensor.blob.size for check in checks) <= _SPARE_BYTES
        self._free_gets = 0 if small else schedule.steps - 1
        self._mutex = FifoLock()
        self._moved: Future[None] = Future()

    async def after_batches(self, transfer: Transfer, numbers: range, fetched: Fetched) -> None:
        """Check what is due once these batches, which have `fetched` that, have been read."""
        start, stop = map(self._schedule.position, (numbers.start, numbers.stop))
        while self.pending and self._position < start:
            await wait_detached(self._moved)
        if self.pending:
            await self._check_up_to(transfer, stop, fetched)

    async def before_get(self, transfer: Transfer, count: int = 1) -> None:
        """Check all, if that is little, or if as many batches are asked for as the epoch has."""
        self._free_gets -= count
        if self.pending and self._free_gets < 0:
            await self._check_up_to(transfer, self._schedule.rows, {})

    async def _check_up_to(self, transfer: Transfer, position: int, fetched: Fetched) -> None:
        async with self._mutex:
            while self._waiting and self._waiting[0].start < position:
                self._begun.append(self._waiting.popleft())
            for ranges in fetched.values():
                ranges.sort(key=_OFFSET)
            jobs: list[Callable[[], Awaitable[None]]] = []
            try:
                for check in self._begun:
                    jobs += self._jobs(transfer, check, check.goal(position), fetched)
                    await pace()
                await map_bounded(lambda job: job(), jobs, min(_AT_ONCE, self._files.most))
            except BaseException:
                for check in self._begun:  # some of their pieces are missing
                    check.done, check.digest = 0, None
                raise
            begun, self._begun = self._begun, []
            for check in begun:
                if check.done < check.unit.tensor.blob.size:
                    self._begun.append(check)
                else:
                    check.unit.verified = check.version
            self.pending = bool(self._begun or self._waiting)
            self._position = max(self._position, position)
            moved, self._moved = self._moved, Future()
            moved.finish(None)

    def _jobs(
        self,
        transfer: Transfer,
        check: _Check,
        goal: int,
        fetched: Mapping[File, Sequence[tuple[int, memoryview]]],
    ) -> Iterator[Callable[[], Awaitable[None]]]:
        """What takes `check.done` to `goal` at least."""
        unit, blob = check.unit, check.unit.tensor.blob
        if not unit.tensor.plain:
            if unit in self._inflated:
                check.done = blob.size
            elif goal:
                check.done = blob.size
                yield partial(self._inflate, transfer, unit)
            return
        assert blob.checksum is not None
        digest = check.digest or Digest(unit.file.label, unit.tensor.name, blob.checksum, blob.size)
        check.digest, ranges, pieces = digest, fetched.get(unit.file, ()), []
        first = max(0, bisect_left(ranges, blob.offset + check.done, key=_OFFSET) - 1)
        for offset, view in ranges[
            first : bisect_left(ranges, blob.offset + blob.size, key=_OFFSET)
        ]:
            skip = blob.offset + check.done - offset
            if 0 <= skip < len(view) and check.done < blob.size:
                pieces.append((check.done, piece := view[skip:][: blob.size - check.done]))
                check.done += len(piece)
        if pieces:
            yield partial(transfer.proactor.offload, _add_all, digest, pieces)
        while (start := check.done) < goal:
            check.done = min(goal, start + _PIECE_BYTES)
            yield partial(self._read, transfer, unit, digest, start, check.done)

    async def _read(
        self, transfer: Transfer, unit: Unit, digest: Digest, start: int, stop: int
    ) -> None:
        async with self._files.open(unit.file) as opened:
            piece = scratch(stop - start)
            await opened.source.read_ranges([(unit.tensor.blob.offset + start, piece)], 0)
        await transfer.proactor.offload(digest.add, start, piece)

    async def _inflate(self, transfer: Transfer, unit: Unit) -> None:
        async with self._files.open(unit.file) as opened:
            cursor = Cursor(opened.source, transfer.pool)
            await BlobReader(cursor, unit.tensor, transfer.pool).verify()


def _add_all(digest: Digest, pieces: Sequence[tuple[int, memoryview]]) -> None:
    for start, view in pieces:
        digest.add(start, view)
        yield_gil()
