"""A log as it is at one moment: its shards, checked to leave no row out. A writer may be at work.

The order of the reads makes that safe. A shard has all its rows before the next journal is begun, a
line is written before the header counts it, and the marker names a column before a shard has it and
drops a shard before its files go.
"""

from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import pairwise

from .._core import FormatError, TensorIOError
from .._runtime import map_bounded
from . import legacy
from .folder import LogFolder
from .format import Marker, Start
from .journal import start_in
from .names import SALVAGE, journal_name, lacks_marker, numbers_among
from .shard import OffsetError, Shard, check_columns, read_marker

_OPEN_AT_ONCE = 8
_LINE_BYTES = 4096


@dataclass
class View:
    """What `open_view` has found.

    Attributes:
        shards: Those that have rows, in order.
        last: The newest shard, with its journal read. It may have no rows, or they may be removed.
        faults: What is missing or damaged. Shards that cannot be trusted are left out.
    """

    folder: LogFolder
    marker: Marker
    shards: list[Shard] = field(default_factory=list)
    last: Shard | None = None
    faults: list[str] = field(default_factory=list)

    @property
    def first_offset(self) -> int:
        return self.shards[0].offset if self.shards else self.marker.first_offset

    def require_whole(self, way_round: str = SALVAGE) -> None:
        if self.faults:
            more = f"; and {len(self.faults) - 4:,} more" * (len(self.faults) > 4)
            raise FormatError(f"{'; '.join(self.faults[:4])}{more}. {way_round}")


async def start_of(folder: LogFolder, number: int) -> Start | None:
    """A journal's first line, if it has one."""
    with suppress(FileNotFoundError):
        data, size = await folder.read(journal_name(number), 0, _LINE_BYTES)
        if b"\n" not in data and size > len(data):
            data, _ = await folder.read(journal_name(number))
        return await folder.proactor.offload(start_in, data, number)
    return None


async def offset_of(folder: LogFolder, marker: Marker, number: int) -> int | None:
    """The offset of a shard's first row, if the shard has been begun."""
    if number in marker.inherited:
        return marker.inherited[number]
    return None if (start := await start_of(folder, number)) is None else start.offset


async def completed(folder: LogFolder, marker: Marker) -> Marker:
    """The marker with what an old version leaves to its shards."""
    if not legacy.lacks_offsets(marker):
        return marker
    shards = [Shard(folder, marker, n) for n in numbers_among(await folder.names())[0]]
    await map_bounded(Shard.read_header, shards, _OPEN_AT_ONCE)
    return legacy.with_offsets(marker, [(each.number, each.row, each.count) for each in shards])


async def marker_of(folder: LogFolder) -> Marker:
    try:
        return await completed(folder, await read_marker(folder))
    except FileNotFoundError:
        if unmarked := lacks_marker(await folder.names(), folder.label()):
            raise FormatError(unmarked) from None
        raise


class _Opening:
    def __init__(self, folder: LogFolder, marker: Marker, pin: bool) -> None:
        self.folder, self.marker, self._pin = folder, marker, pin
        self.faults: dict[int, str] = {}
        self.short: set[int] = set()  # shards whose only fault is the gap after them

    async def shard(self, number: int) -> Shard:
        """One that cannot be opened has no rows, and a fault."""
        folder, shard = self.folder, Shard(self.folder, self.marker, number)
        for name in (*self.marker.files(number), journal_name(number)) if self._pin else ():
            await folder.pin(name)
        try:
            await shard.open()
        except FileNotFoundError:
            self.faults[number] = f"{shard.label} is missing"
        except FormatError as error:
            self.faults[number], shard.count = str(error), 0
        return shard

    async def check_last(self, shard: Shard) -> None:
        """Its journal says how many rows it should have, give or take a commit in progress."""
        number, end = shard.number, self.marker.end
        if end == (number, self.marker.first_offset, 0):  # a backup that has only begun
            shard.offset, shard.count = self.marker.first_offset, 0
            self.faults.pop(number, None)
            return
        if number in self.marker.inherited:
            shard.offset = self.marker.inherited[number]
            return
        try:
            await shard.place_by_journal(None if end is None else end.journal_bytes)
        except FileNotFoundError:
            self.faults[number] = f"{self.folder.label(journal_name(number))} is missing"
            return
        if number < self.marker.first_shard:
            return
        shard.end_with_backup()
        if not (certain := shard.certain_rows) and not shard.size and shard.journal.start:
            self.faults.pop(number, None)  # it has not been begun
        elif fault := shard.journal_fault():
            self.faults.setdefault(number, fault)
        elif shard.count < certain:
            self.faults.pop(number, None)
            if (again := await self.shard(number)).count < certain:
                what = f"lacks rows that its journal has, from row {again.count:,} on"
                self.faults.setdefault(number, f"{shard.label} {what}")

    async def place(self, shards: list[Shard]) -> None:
        """Give each its offset. If the counts add up, no other journal needs to be read."""
        first, last = shards[0], shards[-1]
        find = partial(offset_of, self.folder, self.marker)
        known = first.number == self.marker.first_shard
        offset = self.marker.first_offset if known else await find(first.number)
        total = sum(each.count for each in shards[:-1])
        if offset is not None and offset + total == last.offset and not self.faults:
            for shard in shards[:-1]:
                shard.offset, offset = offset, offset + shard.count
            return
        offsets = await map_bounded(find, [each.number for each in shards], _OPEN_AT_ONCE)
        for shard, own in zip(shards[:-1], offsets, strict=False):
            shard.offset = own or 0
            if own is None:
                label = self.folder.label(journal_name(shard.number))
                self.faults.setdefault(shard.number, f"{label} is missing or damaged")
        for shard, after in pairwise(shards):
            whole = shard.number not in self.faults and after.number not in self.faults
            if whole and shard.end != after.offset:
                ends = f"{shard.label} ends at offset {shard.end:,}"
                self.faults[shard.number] = f"{ends}, but {after.label} begins at {after.offset:,}"
                if shard.end < after.offset:
                    with suppress(TensorIOError, FileNotFoundError):
                        await shard.know_commits()
                        self.short.add(shard.number)

    async def earlier(self, number: int, offset: int) -> list[Shard]:
        """A copy that was kept up to date without deleting has shards before the marker's first."""
        found: list[Shard] = []
        while number:
            # So has a log whose writer is removing them. Files that are found once they have been
            # pinned stay readable.
            shard = await self.shard(number := number - 1)
            own = await offset_of(self.folder, self.marker, number)
            if self.faults.pop(number, None) or own is None or own + shard.count != offset:
                break
            try:
                for name in shard.variable_names:
                    await shard.value_count(name)
            except OffsetError:
                break
            shard.offset = offset = own
            found.append(shard)
        return found[::-1]


async def open_shard(folder: LogFolder, number: int) -> Shard | None:
    """One shard, without a listing. None unless a marker beside it gives its columns."""
    try:
        marker = await read_marker(folder)
    except (FileNotFoundError, PermissionError):
        return None
    if legacy.lacks_offsets(marker):
        return None
    try:
        await (shard := Shard(folder, marker, number)).open()
    except FileNotFoundError as error:
        if number < (await read_marker(folder)).first_shard:
            raise FileNotFoundError(error.errno, f"retention has removed {shard.label}") from None
        raise
    if len(shard.names) > len(marker.columns):
        marker = shard.marker = await read_marker(folder)
    check_columns(shard.label, shard.row, marker)
    if (offset := await offset_of(folder, marker, number)) is None:
        raise FormatError(f"{folder.label(journal_name(number))} is missing or damaged. {SALVAGE}")
    shard.offset = offset
    shard.end_with_backup()
    return shard


async def open_view(folder: LogFolder, *, pin: bool = False, first: int | None = None) -> View:
    """The log's shards, or those from `first` on. With `pin`, retention cannot take them away."""
    while (view := await _try_view(folder, pin, first)) is None:
        pass
    return view


async def _try_view(folder: LogFolder, pin: bool, first: int | None) -> View | None:
    marker = await marker_of(folder)
    opening, view = _Opening(folder, marker, pin), View(folder, marker)
    listed, journals = numbers_among(await folder.names())
    suspect = legacy.left_unused_journal(marker, listed, journals)
    if suspect and not await start_of(folder, journals[-1]):
        journals.pop()
    newest = max([*listed, *journals, *marker.inherited], default=None)
    if (newest := newest if marker.end is None else marker.end.shard) is None:
        return view
    begin = marker.first_shard if first is None else min(max(first, marker.first_shard), newest)
    # A listing may miss a file that is named meanwhile, and one that is lost leaves no name.
    old = max(marker.inherited, default=-1)
    numbers = {begin, newest, *marker.inherited, *listed, *journals}
    numbers |= {number - 1 for number in numbers if number - 1 > old}
    wanted = sorted(number for number in numbers if begin <= number < newest)
    shards = await map_bounded(
        opening.shard, [*wanted, newest], 1 if folder.local else _OPEN_AT_ONCE
    )
    view.last = shards[-1]
    await opening.check_last(view.last)
    if newest >= marker.first_shard:
        await opening.place(shards)
        wants_earlier = begin == marker.first_shard and (first is None or first < begin)
        if wants_earlier and listed[:1] < [begin]:
            shards[:0] = await opening.earlier(begin, marker.first_offset)
    if not legacy.lacks_offsets(marker):
        view.marker = replace(await read_marker(folder), end=marker.end)
    kept = view.marker.first_shard
    if kept > max(newest, marker.first_shard):  # retention has taken all that was listed
        await folder.aclose()
        return None
    if kept > marker.first_shard or newest < kept:
        shards = [each for each in shards if each.number >= kept]
    view.faults = [fault for number, fault in sorted(opening.faults.items()) if number >= kept]
    unread = opening.faults.keys() - opening.short
    view.shards = [each for each in shards if each.count and each.number not in unread]
    for shard in (*shards, view.last):
        shard.marker = view.marker
    for shard in {each.row: each for each in view.shards}.values():
        check_columns(shard.label, shard.row, view.marker)
    return view
