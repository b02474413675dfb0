"""Finds what is damaged in a log, by reading all of it, so that a copy can replace just that."""

from contextlib import suppress

from .._core import TensorIOError
from .._formats import JSON_FAULTS
from .folder import LogFolder
from .journal import Journal
from .names import journal_name
from .shard import Shard
from .view import View


def _is_whole(data: bytes, number: int) -> bool:
    (journal := Journal(number)).feed(data)
    with suppress(*JSON_FAULTS):
        journal.take_snapshot()
        return journal.is_legacy or (journal.sealed and journal.size == len(data))
    return False


async def journal_damage(folder: LogFolder, number: int) -> str | None:
    """What is wrong with a journal that is no longer written."""
    with suppress(FileNotFoundError):
        data, _ = await folder.read(journal_name(number))
        if await folder.proactor.offload(_is_whole, data, number):
            return None
    return f"{folder.label(journal_name(number))} is missing or damaged"


async def shard_damage(shard: Shard, *, is_newest: bool) -> str | None:
    """What is wrong with a shard that could be opened. The newest one's journal may be growing."""
    try:
        await shard.verify(0, shard.count)
    except TensorIOError as error:
        return str(error)
    if is_newest or shard.number in shard.marker.inherited:
        return None
    return await journal_damage(shard.folder, shard.number)


def bare_journals(view: View) -> range:
    """Those whose shards are removed, and which still say what producers have stored."""
    if view.last is None or (start := view.last.journal.start) is None:
        return range(0)
    return range(start.since, min(view.marker.first_shard, view.last.number))


async def whole_shards(view: View, known: frozenset[int] = frozenset()) -> frozenset[int]:
    """Verify all but the `known` shards. All that is wrong is added to the view's faults."""
    found = {
        shard.number: await shard_damage(shard, is_newest=shard is view.last)
        for shard in view.shards
        if shard.number not in known
    }
    bare = [await journal_damage(view.folder, number) for number in bare_journals(view)]
    view.faults += filter(None, [*found.values(), *bare])
    return known | {number for number, fault in found.items() if fault is None}
