"""The part of a damaged or carelessly copied log that a writer can go on from.

The journals decide, not the shards' headers. Each shard is cut at its first commit that is not
whole, which leaves a gap. At the log's end there need be none: it ends with its last whole commit,
and producers send the rest again. It must also end before any journal that builds on a damaged one.
"""

from contextlib import suppress
from dataclasses import replace

from .._core import FormatError, TensorIOError
from .._formats import JSON_FAULTS, row_columns
from . import legacy
from .folder import LogFolder
from .format import VERSION, Marker, marker_json, parse_line
from .head import logger
from .names import MARKER, numbers_among
from .shard import Shard, check_columns
from .view import View, completed, marker_of, start_of


def _is_later(marker: bytes) -> bool:
    with suppress(*JSON_FAULTS):
        return bool(parse_line(marker)["version"] > VERSION)
    return False


async def _marker(folder: LogFolder, shards: list[int]) -> Marker:
    """Its own. If that is damaged or lost, what its remains and the other files can tell."""
    try:
        return await marker_of(folder)
    except FormatError:
        data = (await folder.read(MARKER))[0] if MARKER in await folder.names() else b""
        if not shards or _is_later(data):
            raise
        if not (start := await start_of(folder, shards[0])):
            logger.warning("%s has no journals, so no producer is known", folder.label())
            return await completed(folder, legacy.BARE_SHARDS)
        await (newest := Shard(folder, Marker(), shards[-1])).read_header()
        with suppress(*JSON_FAULTS):
            marker = Marker.of(marker_json(data, MARKER))
            check_columns(newest.label, newest.row, marker)
            return replace(marker, first_shard=shards[0], first_offset=start.offset)
        if newest.variable_names:  # only a marker tells text from numbers
            raise
    return Marker(VERSION, None, row_columns(newest.row), {}, shards[0], start.offset)


async def _open(view: View, number: int) -> Shard:
    """With as many rows as its journal and its file both have."""
    shard = Shard(view.folder, view.marker, number, view.marker.inherited.get(number, 0))
    with suppress(FileNotFoundError, FormatError):
        await shard.read_header()
        check_columns(shard.label, shard.row, view.marker)
        room = (shard.size - shard.start) // max(1, shard.row.itemsize)
        shard.count = min(shard.count, room) if number in view.marker.inherited else room
    if number not in view.marker.inherited:
        with suppress(FileNotFoundError):
            await shard.place_by_journal()
        shard.count = max((end for end in shard.ends if end <= shard.count), default=0)
    return shard


async def _cut_at_damage(shard: Shard) -> None:
    whole = 0
    with suppress(TensorIOError):
        for end in [each for each in shard.ends if each <= shard.count]:
            await shard.verify(whole, end)
            whole = end
    shard.count = whole


def _can_end(last: Shard, before: dict[int, Shard], begin: int) -> bool:
    """Whether the journals that it builds on are whole, and it has rows or follows no gap."""
    since = last.journal.start.since if last.journal.start else last.number
    needed = range(max(since, begin), last.number)
    return all(number in before and before[number].journal.sealed for number in needed) and (
        bool(last.count) or last.number - 1 not in before or before[last.number - 1].is_closed
    )


def _report(view: View, start: int, dropped: bool) -> None:
    label, last = view.folder.label(), view.last
    ends = [start, *(each.end for each in view.shards)]
    for end, after in zip(ends, view.shards, strict=False):
        if end < after.offset:
            offsets = f"{end:,} to {after.offset - 1:,}"
            logger.warning("%s: the rows at offsets %s are lost", label, offsets)
    if last is not None and (dropped or last.count < last.journal.rows or last.journal_fault()):
        logger.warning(f"%s: any rows from offset {last.end:,} on are lost", label)


async def salvaged(folder: LogFolder, first: int | None) -> View:
    """It logs what is lost."""
    listed, journals = numbers_among(await folder.names())
    marker = await _marker(folder, listed)
    view, begin = View(folder, marker), max(marker.first_shard, first or 0)
    numbers = sorted({*listed, *journals})
    opened = [await _open(view, n) for n in numbers if n >= begin or n in journals[-1:]]
    shards = {s.number: s for s in opened if s.journal.head_bytes or s.number in marker.inherited}
    for number, shard in shards.items():
        if number not in marker.inherited and number >= marker.first_shard:
            await _cut_at_damage(shard)
    while len(shards) > 1 and not _can_end(shards[max(shards)], shards, begin):
        shards.popitem()
    view.last = shards[max(shards)] if shards else None
    view.shards = [each for each in shards.values() if each.number >= begin]
    start = view.first_offset if first else marker.first_offset
    _report(view, start, dropped=view.last not in opened[-1:])
    return view
