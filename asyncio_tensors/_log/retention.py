"""Which of a log's closed shards are to go, by their size and age. Its calls block."""

import math
import os
import time
from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

from .file import remove
from .format import Marker
from .names import journal_name

_RETAINED_SHARDS = 4
"""Retention removes whole shards, so one may take only this part of the size or the time."""


class Policy(NamedTuple):
    """When shards are closed and removed. Infinity is no limit."""

    shard_bytes: float
    shard_seconds: float
    nbytes: float
    seconds: float

    @property
    def most_seconds(self) -> float:
        """For one shard."""
        return min(self.shard_seconds, self.seconds / _RETAINED_SHARDS)

    @property
    def most_bytes_with_journal(self) -> float:
        return self.nbytes / _RETAINED_SHARDS


class Closed(NamedTuple):
    number: int
    nbytes: int
    modified: float


class Shelf:
    """The closed shards of a folder, oldest first, and the journals that have outlived theirs.

    Attributes:
        nbytes: The size of all those files.
    """

    def __init__(self, folder: str) -> None:
        self._folder = folder
        self.shards: deque[Closed] = deque()
        self.journals: deque[Closed] = deque()
        self.nbytes = 0

    def _paths(self, marker: Marker, number: int) -> list[str]:
        """Those of a shard's rows and values."""
        return [os.path.join(self._folder, name) for name in marker.files(number)]

    def _journal_bytes(self, number: int) -> int | None:
        with suppress(FileNotFoundError):
            return os.stat(os.path.join(self._folder, journal_name(number))).st_size
        return None

    def add(self, marker: Marker, number: int) -> None:
        """Note what is left of a shard that is later than all the others."""
        nbytes, modified = self._journal_bytes(number) or 0, None
        for path in self._paths(marker, number):
            with suppress(FileNotFoundError):
                status = os.stat(path)
                nbytes, modified = nbytes + status.st_size, max(modified or 0, status.st_mtime)
        self.nbytes += nbytes
        if modified is not None or number >= marker.first_shard:
            self.shards.append(Closed(number, nbytes, modified or 0))
        elif nbytes:
            self.journals.append(Closed(number, nbytes, 0))

    def remove(self, marker: Marker, numbers: Sequence[int]) -> None:
        """The latest goes first, so that a reader never takes what is left for the log's start."""
        for number in reversed(numbers):
            for path in self._paths(marker, number):
                remove(path)

    def forget_removed(self, marker: Marker) -> None:
        """After a writer has removed the shards before the marker's first, and some journals."""
        while self.journals and self._journal_bytes(self.journals[0].number) is None:
            self.nbytes -= self.journals.popleft().nbytes
        while self.shards and (number := self.shards[0].number) < marker.first_shard:
            if any(map(os.path.exists, self._paths(marker, number))):
                break
            self.nbytes -= self.shards.popleft().nbytes
            if (size := self._journal_bytes(number)) is not None:
                self.journals.append(Closed(number, size, 0))
                self.nbytes += size

    def due(self, policy: Policy, others: int, before: float, *, keep_last: bool) -> Sequence[int]:
        """The shards to remove, of those `before` a number. The folder has `others` more bytes."""
        total, doomed = self.nbytes + others, []
        for number, nbytes, modified in self.shards:
            spared = keep_last and number == self.shards[-1].number
            gone = not modified and policy.nbytes < math.inf
            old = time.time() - modified >= policy.seconds
            if number >= before or not (old or gone or (total > policy.nbytes and not spared)):
                break
            total -= nbytes
            doomed.append(number)
        return doomed
