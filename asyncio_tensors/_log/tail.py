"""Reads a local log from an offset on, while others write it. It never lists the folder."""

from bisect import bisect_right
from contextlib import suppress

from .._core import Array, FormatError
from . import legacy
from .folder import LogFolder
from .format import Marker
from .journal import parse_marker
from .names import MARKER
from .shard import OffsetError, Shard, no_row, removed
from .view import completed, offset_of
from .watch import FolderWatch


class Tail:
    """A position in a log. `offset` is the next row's; None means the oldest that is kept.

    After `next`, it needs `close`, which blocks.
    """

    def __init__(self, folder: LogFolder, offset: int | None) -> None:
        self.offset, self._folder = offset, folder
        self._marker, self._marker_bytes = Marker(), b""
        self._shard: Shard | None = None
        self._durable = 0
        self._watch = FolderWatch(folder.where)
        self.close = self._watch.close

    async def _refresh(self) -> bool:
        """Whether there is a log yet."""
        folder = self._folder
        try:
            data, _ = await folder.read(MARKER)
        except FileNotFoundError:
            if self._marker_bytes:
                raise
            return False
        if data != self._marker_bytes:
            marker = await completed(folder, parse_marker(data, folder.label(MARKER)))
            if self._marker.id not in (None, marker.id):
                raise OffsetError(f"{folder.label()} now holds another log")
            self._marker, self._marker_bytes = marker, data
        return True

    def _after(self, number: int) -> int:
        """The next shard's number. Those from version 1 may have gaps."""
        inherited = self._marker.inherited
        if number not in inherited or number + 1 in inherited:
            return number + 1
        return min((each for each in inherited if each > number), default=number + 1)

    async def _begins(self, number: int) -> int | None:
        end = self._marker.end
        beyond = end is not None and number > end.shard
        return None if beyond else await offset_of(self._folder, self._marker, number)

    async def _locate(self, offset: int) -> Shard:
        """The last shard that begins at or before `offset`, in a logarithmic number of steps."""
        marker = self._marker
        low, first, step = marker.first_shard, marker.first_offset, 1
        if shards := list(marker.inherited.items()):
            low, first = shards[max(0, bisect_right(shards, offset, key=lambda each: each[1]) - 1)]
        rising = True
        while step:
            found = (begins := await self._begins(low + step)) is not None and begins <= offset
            if found and begins is not None:
                low, first = low + step, begins
            rising = rising and found
            step = 2 * step if rising else step // 2
        return Shard(self._folder, marker, low, first)

    def _past_the_end(self, offset: int, end: int) -> OffsetError:
        what = f"{self._folder.label()} ends at offset {end:,}, before {offset:,}"
        return no_row(f"{what}; it is another log, or was restored from a backup", self._marker)

    async def _has_lost_rows(self, shard: Shard) -> bool:
        """Whether the newest shard lacks rows, beyond those of a commit in progress."""
        if await self._begins(self._after(shard.number) + 1) is not None:
            return await self._begins(self._after(shard.number)) is None
        if shard.count or self._marker.end is not None:
            return False
        with suppress(FileNotFoundError):
            await shard.read_journal()
        if not shard.certain_rows and shard.number not in self._marker.inherited:
            return False
        with suppress(FileNotFoundError):
            await shard.read_header()
            return False
        return True

    async def _find(self, offset: int) -> Shard | None:
        """The shard with that row, if it is there yet."""
        shard, marker = self._shard, self._marker
        if shard is None or shard.number < marker.first_shard:
            shard = await self._locate(offset)
        while offset >= shard.end:
            self._shard, shard.marker = shard, marker
            # In this order: a shard has all its rows before the next one is begun.
            later = await self._begins(after := self._after(shard.number))
            if later is not None and later <= offset:
                shard = Shard(self._folder, marker, after, later)
                continue
            with suppress(FileNotFoundError):
                await shard.open()
            shard.end_with_backup()
            if offset < (end := shard.end):
                break
            if later is not None or await self._has_lost_rows(shard):
                label = self._folder.label()
                raise FormatError(f"{label}: the shard with offset {offset:,} is missing")
            if offset > shard.end:
                raise self._past_the_end(offset, end)
            if end == shard.end:  # or it has got its first rows meanwhile
                return None
        self._shard = shard
        return shard

    async def poll(self, most: int) -> tuple[int, dict[str, Array]] | None:
        """Up to `most` rows of one shard, and the first one's offset; None if there is none yet."""
        if not await self._refresh():
            if self.offset:
                raise self._past_the_end(self.offset, 0)
            return None
        while True:
            marker = self._marker
            offset = marker.first_offset if self.offset is None else self.offset
            if offset < marker.first_offset:
                raise removed(self._folder.label(), offset, marker)
            try:
                if (shard := await self._find(offset)) is None:
                    if legacy.lacks_offsets(marker):
                        self._marker_bytes = b" "
                    return None
                await self._refresh()
                shard.marker = self._marker
                # A count is seen just before its writer syncs it, and a power cut could undo it.
                if shard.end > self._durable:
                    await self._folder.make_durable(shard.name, named=shard.offset < self._durable)
                    self._durable = shard.end
                start = offset - shard.offset
                batch = await shard.batch(start, stop := min(start + most, shard.count))
            except (FormatError, OffsetError):
                await self._refresh()
                if self._marker.first_shard == marker.first_shard:
                    raise
            else:
                self.offset = shard.offset + stop
                return offset, batch

    async def next(self, most: int) -> tuple[int, dict[str, Array]]:
        """As `poll`, but it waits for rows."""
        watch, proactor = self._watch, self._folder.proactor
        pause = 0.0
        while True:
            await proactor.offload(watch.arm)
            if (step := await self.poll(most)) is not None:
                return step
            pause = await proactor.on_loop(watch.wait, pause)
