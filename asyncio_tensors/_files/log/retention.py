"""Which of a log's closed shards are to go, by their size and age. Its calls block."""

import math
import os
import time
from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

from ..._core import is_variable_spec
from .format import Marker
from .names import journal_name, rows_name, values_name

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
        specs = enumerate(marker.columns.values())
        names = [
            rows_name(number),
            *(values_name(number, i) for i, s in specs if is_variable_spec(s)),
        ]
        return [os.path.join(self._folder, name) for name in names]

    def add(self, marker: Marker, number: int) -> None:
        """Note what is left of a shard that is later than all the others."""
        nbytes, modified = 0, None
        for path in self._paths(marker, number):
            with suppress(FileNotFoundError):
                status = os.stat(path)
                nbytes, modified = nbytes + status.st_size, max(modified or 0, status.st_mtime)
        with suppress(FileNotFoundError):
            nbytes += os.stat(os.path.join(self._folder, journal_name(number))).st_size
        self.nbytes += nbytes
        if modified is not None or number >= marker.first_shard:
            self.shards.append(Closed(number, nbytes, modified or 0))
        elif nbytes:
            self.journals.append(Closed(number, nbytes, 0))

    def remove(self, marker: Marker, numbers: Sequence[int]) -> None:
        """The latest goes first, so that a reader never takes what is left for the log's start."""
        for number in reversed(numbers):
            for path in self._paths(marker, number):
                with suppress(FileNotFoundError):
                    os.unlink(path)

    def forget_removed(self, marker: Marker) -> None:
        """After a writer has removed the shards before the marker's first, and some journals."""
        while self.journals:
            if os.path.exists(os.path.join(self._folder, journal_name(self.journals[0].number))):
                break
            self.nbytes -= self.journals.popleft().nbytes
        while self.shards and (oldest := self.shards[0]).number < marker.first_shard:
            if any(map(os.path.exists, self._paths(marker, oldest.number))):
                break
            self.nbytes -= self.shards.popleft().nbytes
            with suppress(FileNotFoundError):
                size = os.stat(os.path.join(self._folder, journal_name(oldest.number))).st_size
                self.journals.append(Closed(oldest.number, size, 0))
                self.nbytes += size

    def due(self, policy: Policy, others: int, before: float, *, keep_last: bool) -> Sequence[int]:
        """The shards to remove, of those `before` a number. The folder has `others` more bytes."""
        total, doomed = self.nbytes + others, []
        for number, nbytes, modified in self.shards:
            too_much = total > policy.nbytes and not (
                keep_last and number == self.shards[-1].number
            )
            gone = not modified and policy.nbytes < math.inf
            if number >= before or not (
                too_much or gone or time.time() - modified >= policy.seconds
            ):
                break
            total -= nbytes
            doomed.append(number)
        return doomed
