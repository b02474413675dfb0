"""Copies a log, or what a copy lacks of it, between folders and buckets.

A log's files only grow, so a copy is a prefix of it. Each shard's files go first, and then the
target's marker says where it now ends. So a whole target stays whole at every moment, and what an
interrupted copy left beyond that end is ignored. Nothing is ever removed from it.

The rows that the target has already are read only by a copy that verifies it. A damaged shard is
replaced only by one that is verified and has all its rows.
"""

import os
from bisect import bisect_right
from collections.abc import AsyncIterator, Sequence, Set
from contextlib import AsyncExitStack, suppress
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import anyio

from .._core import ChecksumError, FormatError, byte_view
from .._engine import Transfer
from .._formats import COUNT_AT, count_field, values_header
from .._io import Access, make_folder
from .damage import bare_journals, journal_damage, shard_damage, whole_shards
from .folder import LogFolder, log_folder
from .format import SEAL, End, Marker, Start, encode_line
from .head import logger
from .lock import FileLock
from .names import BACKUP_LOCK, COMMIT_LOCK, MARKER, journal_name, numbers_among
from .salvage import salvaged
from .shard import ReadItems, Shard, steps
from .view import View, offset_of, open_view, start_of

_LOCK_POLL_SECONDS = 0.05
_ALLOW = "To copy what is whole, pass --allow-loss, or allow_loss=True"


class Arrived(NamedTuple):
    """How much of a log its copy has: the shards before one, and the rows before an offset."""

    shard: int
    offset: int


async def _just(data: bytes) -> AsyncIterator[bytes]:
    yield data


def _journal_bytes(shard: Shard) -> int:
    """The size of the lines of its commits, and of those after them if no commit is in progress."""
    if shard.journal.rows <= shard.count:
        return shard.journal.size
    kept = bisect_right(shard.ends, shard.count)
    return shard.line_ends[kept - 1] if kept else shard.journal.head_bytes


class _Copy:
    def __init__(
        self, transfer: Transfer, source: LogFolder, target: LogFolder, lossy: bool
    ) -> None:
        self._transfer, self._source, self._target, self._lossy = transfer, source, target, lossy

    def _refusal(self, why: str, more: str = "") -> FormatError:
        return FormatError(f"{self._target.label()} {why} {self._source.label()}{more}")

    async def _held(self) -> View | None:
        """The target's newest shard."""
        try:
            view = await open_view(self._target, first=2**63)
        except FileNotFoundError:
            return None
        view.require_whole("Copy to a new folder")
        last = view.last
        return view if last and (last.count or last.number != view.marker.first_shard) else None

    async def _is_prefix(self, last: Shard, own: Shard) -> bool:
        """Whether the target's newest shard is the start of the source's `own`."""
        if own.offset != last.offset or own.count < last.count:
            return False
        if not last.count:  # a journal with no rows may have been replaced
            return True
        if last.number in last.marker.inherited:
            rows = [await each.raw_rows(last.count - 1, last.count) for each in (last, own)]
            return rows[0].tobytes() == rows[1].tobytes()
        name, size = journal_name(last.number), _journal_bytes(last)
        lines = [(await each.folder.read(name, 0, size))[0] for each in (own, last)]
        return lines[0] == lines[1]

    async def _follows(self, held: View, last: Shard, view: View) -> bool:
        """Whether the source goes on where the target ends, and not after rows that are lost."""
        marker, end = view.marker, last.end
        if None not in (held.marker.id, marker.id) and held.marker.id != marker.id:
            raise self._refusal("holds another log than")
        if marker.first_shard <= last.number:
            own = {s.number: s for s in (view.last, *view.shards) if s}.get(last.number)
            if own is not None and await self._is_prefix(last, own):
                return True
        elif marker.first_offset > end:
            return False
        elif (marker.first_shard, marker.first_offset) == (last.number + 1, end):
            return True
        own_end = view.last.end if view.last else marker.first_offset
        raise self._refusal(
            f"ends at offset {end:,}, and has rows that are not in",
            f", which ends at {own_end:,}. Restore from the target, or copy to a new one",
        )

    async def _file(
        self, header: bytes, count: int, size: int, read: ReadItems
    ) -> AsyncIterator[bytes | memoryview]:
        """One with `count` rows or values of this size, whatever its header says by now."""
        field = count_field(count)
        yield header[:COUNT_AT] + field + header[COUNT_AT + len(field) :]
        for start, stop in steps(0, count if size else 0, size):
            try:
                items = await read(start, stop)
            except ChecksumError as error:
                raise ChecksumError(f"{error}. {_ALLOW}") from None
            self._transfer.meter.add(items.nbytes)
            yield byte_view(items)

    async def _copy_journal(self, number: int, most: int | None = None) -> None:
        data, _ = await self._source.read(journal_name(number), 0, most)
        await self._target.put(journal_name(number), _just(data))

    async def _mark(self, marker: Marker) -> None:
        await self._target.put(MARKER, _just(marker.encode()))

    async def _copy_rows(self, shard: Shard) -> None:
        header, _ = await shard.folder.read(shard.name, 0, shard.start)
        read = shard.raw_rows if self._lossy else shard.rows  # which verifies the values too
        put = self._target.put
        await put(shard.name, self._file(header, shard.count, shard.row.itemsize, read))
        for name in shard.variable_names:
            each, count = shard.value_spec(name), await shard.value_count(name)
            pieces = self._file(
                values_header(each), count, each.nbytes, partial(shard.values, name)
            )
            await put(shard.values_name(name), pieces)

    async def _begin(self, view: View, shards: list[Shard]) -> Marker:
        """Make the target a log with no rows, which begins where these shards do."""
        first = view.shards[0].number if view.shards else view.marker.first_shard
        end = End(first, view.first_offset, 0)
        marker = replace(view.marker, first_shard=first, first_offset=end.offset, end=end)
        await self._mark(marker)
        if not shards and (end.offset or marker.producers):  # an old version's, with no shard left
            start = Start(end.offset, first, True, 0.0)
            data = encode_line(start._asdict()) + encode_line({"producers": marker.producers})
            await self._target.put(journal_name(first), _just(data))
            await self._mark(replace(marker, end=end._replace(journal_bytes=len(data))))
        return marker

    async def _close_own(self, last: Shard) -> None:
        """Close the target's newest shard, which has all its rows and is gone from the source."""
        await self._copy_rows(last)  # without any that an interrupted copy has added
        try:
            await self._copy_journal(last.number)
        except FileNotFoundError:
            name = journal_name(last.number)
            data, _ = await self._target.read(name, 0, _journal_bytes(last))
            await self._target.put(name, _just(data + SEAL))

    async def _resume(self, held: View, last: Shard, view: View, verify: bool | None) -> Marker:
        """The target's next marker."""
        end, kept = last.end, held.marker
        if not await self._follows(held, last, view):
            what = (
                f"{self._target.label()} ends at offset {end:,}, and retention has removed the "
                f"next rows from {self._source.label()}, which begins at {view.first_offset:,}"
            )
            if not self._lossy:
                raise FormatError(f"{what}. {_ALLOW}")
            logger.warning("%s", what)
        if verify is None:  # a restore is any copy to a folder but one from a log to its backup
            verify = self._target.local and (view.marker.end is not None or kept.end is None)
        if verify:
            await self._repair(last)
        if kept.end is None:  # a writer has opened it since
            await self._mark(replace(kept, end=End(last.number, end, _journal_bytes(last))))
        is_gone = view.last and last.number < view.marker.first_shard <= view.last.number
        if is_gone and not last.is_closed:
            await self._close_own(last)
        lost = set(await self._source.names()) - set(await self._target.names())
        shared = range(max(kept.first_shard, view.marker.first_shard), last.number)
        await self._refill({n for own in numbers_among(lost) for n in own if n in shared}, last)
        return replace(
            view.marker,
            first_shard=kept.first_shard,
            first_offset=kept.first_offset,
            inherited={**kept.inherited, **view.marker.inherited},
        )

    async def _can_replace(self, own: Shard, last: Shard) -> bool:
        """Whether the source's shard is whole, and has every row that the target's may have."""
        if is_newest := own.number == last.number:
            has_all = own.count >= last.journal.rows
        else:  # one that was salvaged stops short of the next
            after = await offset_of(self._source, own.marker, own.number + 1)
            has_all = own.end in (after, *own.marker.inherited.values())
        return has_all and not await shard_damage(own, is_newest=is_newest)

    async def _refill(self, numbers: Set[int], last: Shard) -> None:
        """Copy these shards again, where that is safe. `last` is the target's newest."""
        if not numbers:
            return
        for own in (await open_view(self._source, pin=True, first=min(numbers))).shards:
            if own.number in numbers and await self._can_replace(own, last):
                if own.number == last.number:  # its journal has been compared with the source's
                    own.count = last.count
                await self._copy_rows(own)
                if own.number not in (last.number, *own.marker.inherited):
                    await self._copy_journal(own.number)

    async def _repair(self, last: Shard) -> None:
        """Verify all of the target, and replace what is damaged. Raises if any is left."""
        source, target = self._source, self._target
        whole = await whole_shards(view := await open_view(target))
        if not view.faults:
            return
        kept = range(view.marker.first_shard, last.number + bool(last.count))
        listed, _ = numbers_among(await source.names())
        await self._refill({n for n in listed if n in kept} - whole, last)
        for number in bare_journals(view):
            if await journal_damage(target, number) and not await journal_damage(source, number):
                await self._copy_journal(number)
        await whole_shards(after := await open_view(target), whole)
        for fault in view.faults:
            if fault not in after.faults:
                logger.warning("repaired from %s: %s", source.label(), fault)
        if not self._lossy:
            after.require_whole(f"{source.label()} has no whole copy of that. {_ALLOW}")
        for fault in after.faults:
            logger.warning("%s", fault)

    async def run(self, *, closed_only: bool, verify: bool | None) -> Arrived:
        held = await self._held()
        last = None if held is None else held.last
        first = None if last is None else last.number
        if self._lossy:
            view = await salvaged(self._source, first)
        else:
            view = await open_view(self._source, pin=True, first=first)
            view.require_whole(_ALLOW)
        with_rows = {each for each in view.shards if each.count}
        shards = list(dict.fromkeys(filter(None, [*view.shards, view.last])))
        if held is None or last is None:
            marker, arrived = await self._begin(view, shards), Arrived(0, view.first_offset)
        else:
            marker = await self._resume(held, last, view, verify)
            arrived = Arrived(last.number + last.is_closed, last.end)
            begin = max(arrived.shard, view.marker.first_shard)
            shards = [each for each in shards if each.number >= begin]
        if shards and (start := await start_of(self._source, shards[0].number)):
            for number in range(max(start.since, arrived.shard), shards[0].number):
                with suppress(*[FileNotFoundError] * self._lossy):
                    await self._copy_journal(number)  # it says what producers stored
        for shard in shards:
            if shard.count:
                await shard.know_commits()
            if closed_only and not shard.is_closed:
                break
            if shard is view.last:  # or a power cut could leave the source behind its copy
                await self._source.make_durable(shard.name, journal_name(shard.number))
            size = _journal_bytes(shard) if shard is view.last else shard.journal.size
            end = End(shard.number, shard.end, size)
            if last is None or end != (last.number, arrived.offset, _journal_bytes(last)):
                if shard in with_rows:
                    await self._copy_rows(shard)
                if size:
                    await self._copy_journal(shard.number, size)
                if shard is view.last or shard.is_closed:  # a gap cannot be the end
                    await self._mark(replace(marker, end=end))
            arrived = Arrived(shard.number + shard.is_closed, end.offset)
        return arrived


async def _take_turn(source: LogFolder, target: LogFolder, stack: AsyncExitStack) -> None:
    """One host's copies to a target take turns, with each other and with a writer there."""
    offload = source.proactor.offload
    if target.local:
        await offload(lambda: make_folder(target.where, durable=True))
    elif not source.local:
        return None
    lock = FileLock(target.at(COMMIT_LOCK) if target.local else source.at(BACKUP_LOCK))
    stack.push_async_callback(source.proactor.offload_shielded, lock.close)
    while True:
        try:
            return await offload(lambda: lock.acquire(wait=False))
        except BlockingIOError:
            await anyio.sleep(_LOCK_POLL_SECONDS)
        except OSError:
            if target.local:
                raise
            return None  # a source that cannot be written has no writer that backs it up


async def copy_log(
    transfer: Transfer,
    places: Sequence[object],
    access: Access,
    allow_loss: bool,
    closed: bool,
    verify: bool | None,
) -> Arrived:
    """Bring the second of two places up to date, with `closed` shards only or all. Needs a loop."""
    source, target = (log_folder(each, access, transfer.proactor) for each in places)
    same = source.where == target.where
    if source.local and target.local:
        real = [await source.proactor.offload(os.path.realpath, f.where) for f in (source, target)]
        same = real[0] == real[1]
    if same:
        raise ValueError(f"{source.label()} cannot be copied onto itself")
    if not any(numbers_among(names := await source.names())) and MARKER not in names:
        raise FileNotFoundError(f"{source.label()} holds no log")
    async with AsyncExitStack() as stack:
        stack.push_async_callback(source.aclose)
        await _take_turn(source, target, stack)
        return await _Copy(transfer, source, target, allow_loss).run(
            closed_only=closed, verify=verify
        )
