"""Reads a log from an offset on, while another process may write it. It never lists the folder."""

import io
import os
from bisect import bisect_right
from contextlib import suppress

from ..._core import Array, FormatError, TensorIOError
from ..._formats import SEAL
from ..._io import sync_file, sync_folder
from .folder import MARKER, Log, Shard


class OffsetError(TensorIOError, IndexError):
    """Retention has removed the rows at an offset.

    Attributes:
        oldest: The offset of the oldest row that is kept.
    """

    oldest = 0


class Tail:
    """A position in a log. `offset` is the next row's; None means the oldest that is kept."""

    def __init__(self, path: str, offset: int | None) -> None:
        self.offset = offset
        self._log = Log(path)
        self._seen: object = None
        self._place: tuple[int, int] | None = None  # the current shard's number and first offset
        self._durable = 0

    def _refresh(self) -> bool:
        """Whether there is a log yet. A marker is always replaced, and never changed."""
        try:
            status = os.stat(self._log.at(MARKER))
        except FileNotFoundError:
            if self._seen is None:
                return False
            raise
        if (version := (status.st_ino, status.st_mtime_ns, status.st_size)) != self._seen:
            self._log.refresh()
            self._seen = version
        return True

    def _after(self, number: int) -> int:
        """The next shard's number. Those from version 1 may have gaps."""
        inherited = self._log.marker.inherited
        if number not in inherited or number + 1 in inherited:
            return number + 1
        return min((each for each in inherited if each > number), default=number + 1)

    def _begins(self, number: int, offset: int) -> bool:
        return (first := self._log.offset_of(number)) is not None and first <= offset

    def _locate(self, offset: int) -> tuple[int, int] | None:
        """The last shard that begins at or before `offset`, in a logarithmic number of steps."""
        marker = self._log.marker
        low = marker.first_shard
        if numbers := list(marker.inherited):
            low = numbers[max(0, bisect_right(list(marker.inherited.values()), offset) - 1)]
        step = 1
        while self._begins(low + step, offset):
            low, step = low + step, 2 * step
        while step := step // 2:
            low += step * self._begins(low + step, offset)
        first = self._log.offset_of(low)
        return None if first is None else (low, first)

    def _check_kept(self, offset: int) -> None:
        if offset < (oldest := self._log.marker.first_offset):
            error = OffsetError(
                f"{self._log.label}: the rows at offset {offset:,} have been removed; "
                f"the oldest offset that is kept is {oldest}"
            )
            error.oldest = oldest
            raise error

    def _missing(self, offset: int) -> FormatError:
        return FormatError(f"{self._log.label}: the shard with offset {offset:,} is missing")

    def _make_durable(self, shard: Shard, end: int) -> None:
        """A count is seen just before its writer has synced it, and a power cut could undo it."""
        if end > self._durable:
            with suppress(PermissionError), io.FileIO(shard.path) as file:
                sync_file(file.fileno(), times=False)
            if end - shard.count >= self._durable:
                sync_folder(self._log.path)
            self._durable = end

    def _read(self, offset: int, most: int) -> dict[str, Array] | None:
        log = self._log
        if self._place is None or self._place[0] < log.marker.first_shard:
            self._place = self._locate(offset)
        while self._place is not None:
            number, first = self._place
            # In this order: a shard has all its rows before the next one is begun.
            later = log.offset_of(after := self._after(number))
            if later is not None and later <= offset and os.path.exists(log.rows_path(after)):
                self._place = after, later
                continue
            shard = Shard(log, number)
            if offset < first + shard.count:
                self._refresh()
                self._make_durable(shard, first + shard.count)
                return shard.batch(offset - first, min(offset - first + most, shard.count))
            if later is not None and (later > offset or log.journal(after).endswith(SEAL)):
                if later > offset or not os.path.exists(log.rows_path(after)):
                    raise self._missing(offset)
                continue
            if log.marker.version == 1 and os.path.exists(log.rows_path(after)) and later is None:
                log.refresh()
                continue
            break
        return None

    def poll(self, most: int) -> tuple[int, dict[str, Array]] | None:
        """Up to `most` rows of one shard, and the first one's offset; None if there is none yet."""
        if not self._refresh():
            return None
        while True:
            marker = self._log.marker
            offset = marker.first_offset if self.offset is None else self.offset
            self._check_kept(offset)
            if marker.version == 1 and not marker.inherited:
                self._log.refresh()
            try:
                batch = self._read(offset, most)
            except FileNotFoundError:  # retention, or a shard that is yet to be committed
                self._refresh()
                if self._log.marker is not marker:
                    continue
                number, self._place = (self._place or (0, 0))[0], None
                log = self._log
                done = log.journal(number).endswith(SEAL) or number in marker.inherited
                if (done or log.offset_of(number + 1) is not None) and not os.path.exists(
                    log.rows_path(number)
                ):
                    raise self._missing(offset) from None
                return None
            if batch is None:
                return None
            self.offset = offset + len(next(iter(batch.values())))
            return offset, batch
