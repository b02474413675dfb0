"""The part of a damaged or carelessly copied log that a writer can go on from.

The journals decide, not the shards' headers. A copy of a live log is ragged at its end, so shards
are dropped from there until one follows a shard that is whole, and that one is cut at its last
whole commit. Earlier shards are taken as they are, or left out if their files are too short.
"""

from contextlib import suppress

from ..._core import FormatError, TensorIOError
from . import legacy
from .folder import LogFolder
from .names import MARKER, numbers_among
from .shard import Shard, check_columns
from .view import View, completed, marker_of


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
            await shard.read_journal()
        shard.offset = shard.journal.start.offset if shard.journal.start else 0
        if number < view.marker.first_shard:
            shard.count = shard.journal.rows
        shard.count = max((end for end in shard.ends if end <= shard.count), default=0)
    return shard


async def _is_whole(shard: Shard) -> bool:
    """Whether it is closed, and its files are long enough."""
    if shard.number < shard.marker.first_shard:
        return True
    try:
        for name in shard.variable_names if shard.count else ():
            await shard.value_count(name)
    except TensorIOError:
        return False
    journal = shard.journal
    return shard.number in shard.marker.inherited or (
        journal.sealed and journal.rows == shard.count
    )


async def _cut_at_damage(shard: Shard) -> None:
    whole = 0
    with suppress(TensorIOError):
        for end in [each for each in shard.ends if each <= shard.count]:
            await shard.verify(whole, end)
            whole = end
    shard.count = whole


async def salvaged(folder: LogFolder, first: int | None) -> View:
    listed, journals = numbers_among(names := await folder.names())
    marker = await (marker_of(folder) if MARKER in names else completed(folder, legacy.BARE_SHARDS))
    view, begin = View(folder, marker), max(marker.first_shard, first or 0)
    numbers = {*marker.inherited} if MARKER not in names else {*listed, *journals}
    shards = [await _open(view, n) for n in sorted(numbers) if n >= begin or n in journals[-1:]]
    shards = [each for each in shards if each.journal.head_bytes or each.number in marker.inherited]
    whole = [await _is_whole(each) for each in shards]
    while len(shards) > 1 and not whole[len(shards) - 2]:
        shards.pop()
    for shard, is_whole in zip(shards, whole, strict=False):
        if shard.number not in marker.inherited and shard.number >= marker.first_shard:
            if shard is shards[-1]:
                await _cut_at_damage(shard)
            elif not is_whole:
                shard.count = 0
    view.last = shards[-1] if shards else None
    view.shards = [each for each in shards if each.number >= begin]
    return view
