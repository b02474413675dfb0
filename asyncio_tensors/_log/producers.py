"""What a log remembers of its producers, and how it judges a batch by that.

For each name: the numbers that are used, the CRCs of its last batches, and the connection that has
the name. All of it is bounded, and follows from a snapshot and the commits after it.
"""

import base64
from array import array
from bisect import bisect_left, bisect_right
from collections.abc import Mapping
from enum import Enum, auto
from itertools import pairwise
from typing import Any

import numpy as np

from .._core import Array, yield_gil
from .format import Commit, count_of

MOST_BATCHES = MOST_RANGES = 1024


class Verdict(Enum):
    NEW = auto()
    DUPLICATE = auto()
    OTHER_ROWS = auto()
    """Its number was stored with other rows."""
    UNKNOWN = auto()
    """Its number may be used, by rows that can no longer be compared."""
    FENCED = auto()
    """Another producer has taken the name."""
    STALE = auto()
    """A later connection of the same producer has."""


class History:
    """One producer. Where it has too many ranges, the lowest gap counts as used.

    Attributes:
        firsts, lasts: The ranges of numbers that are used, rising.
        numbers, crcs: Its last batches, in the order in which they were stored.
        owner: The connection that has the name; empty for none, and None if none ever had.
    """

    __slots__ = ("crcs", "firsts", "lasts", "numbers", "owner")

    def __init__(self) -> None:
        self.firsts, self.lasts, self.numbers = array("q"), array("q"), array("q")
        self.crcs = array("I")
        self.owner: str | None = None

    @property
    def highest(self) -> int | None:
        return self.lasts[-1] if self.lasts else None

    @property
    def gaps(self) -> list[tuple[int, int]]:
        """The ranges of numbers that are free, below its highest."""
        pairs = zip([-1, *self.lasts], self.firsts, strict=False)
        return [(a + 1, b - 1) for a, b in pairs if b]

    def judge(self, number: int, crc: int) -> Verdict:
        place = bisect_left(self.lasts, number)
        if place == len(self.lasts) or number < self.firsts[place]:
            return Verdict.NEW
        if number not in self.numbers:
            return Verdict.UNKNOWN
        same = self.crcs[self.numbers.index(number)] == crc
        return Verdict.DUPLICATE if same else Verdict.OTHER_ROWS

    def add(self, first: int, last: int, crc: int | None) -> None:
        firsts, lasts = self.firsts, self.lasts
        if crc is not None:
            self.numbers.append(last)
            self.crcs.append(crc)
            if len(self.crcs) > MOST_BATCHES:
                del self.numbers[0], self.crcs[0]
        low, high = bisect_left(lasts, first - 1), bisect_right(firsts, last + 1)
        if low < high:  # the ranges that it touches
            first, last = min(first, firsts[low]), max(last, lasts[high - 1])
        firsts[low:high], lasts[low:high] = array("q", [first]), array("q", [last])
        if len(firsts) > MOST_RANGES:
            del firsts[1], lasts[0]

    def encode(self) -> dict[str, Any]:
        """Its recent batches are in runs of consecutive numbers: the first, and their CRCs."""
        numbers, crcs = self.numbers, np.asarray(self.crcs, "<u4").tobytes()
        breaks = [i for i, (a, b) in enumerate(pairwise(numbers), 1) if b != a + 1]
        runs = pairwise([0, *breaks, len(numbers)] if numbers else ())
        return {
            "used": list(zip(self.firsts, self.lasts, strict=True)),
            "recent": [
                (numbers[a], base64.b64encode(crcs[4 * a : 4 * b]).decode()) for a, b in runs
            ],
            **({} if self.owner is None else {"owner": self.owner}),
        }

    @staticmethod
    def of(found: Any) -> "History":
        history = History()
        for first, last in found["used"]:
            history.add(count_of(first), count_of(last), None)
        for first, text in found.get("recent", ()):
            crcs = np.frombuffer(base64.b64decode(text), "<u4").tolist()
            history.crcs.extend(crcs)
            history.numbers.extend(range(first, first + len(crcs)))
        history.owner = None if "owner" not in found else str(found["owner"])
        return history


_NOBODY = History()


class Producers(dict[str, History]):
    """All of them, as of some commit."""

    def __init__(self, snapshot: Mapping[str, Any]) -> None:
        for name, found in snapshot.items():
            self[name] = History.of(found)
            yield_gil()

    def __missing__(self, name: str) -> History:
        return _NOBODY

    def _own(self, name: str) -> History:
        return self.get(name) or self.setdefault(name, History())

    def apply(self, commit: Commit) -> None:
        for name, batches in commit.batches.items():
            history = self._own(name)
            for first, last, crc in batches:
                history.add(first, last, crc)
        for name, owner in commit.owners.items():
            self._own(name).owner = owner

    def snapshot(self) -> dict[str, Any]:
        found = {}
        for name, history in self.items():
            found[name] = history.encode()
            yield_gil()
        return found


def _instance(connection: str) -> str:
    return connection.rpartition("/")[0]


class Draft:
    """The next commit. Each request is judged after those before it.

    A connection is named `INSTANCE/RANDOM`, where the instance is one run of a producer.

    Attributes:
        rows: The batches to append, which have all the columns.
        batches, owners: As in a `Commit`.
    """

    def __init__(self, producers: Producers) -> None:
        self._producers = producers
        self._crcs: dict[tuple[str, int], int] = {}
        self._highest: dict[str, int] = {}
        self._ordered: set[str] = set()  # the names that have a batch of a connection here
        self.rows: list[Mapping[str, Array]] = []
        self.batches: dict[str, list[tuple[int, int, int]]] = {}
        self.owners: dict[str, str] = {}

    def _owner(self, name: str) -> str | None:
        return self.owners.get(name, self._producers[name].owner)

    def highest(self, name: str) -> int | None:
        return self._highest.get(name, self._producers[name].highest)

    def claim(self, name: str, connection: str, *, resumed: bool) -> Verdict:
        """Give a name to a connection. One that is `resumed` cannot take it back from another."""
        owner = self._owner(name)
        if resumed and owner is not None and _instance(owner) != _instance(connection):
            return Verdict.FENCED
        self.owners[name] = connection
        return Verdict.NEW

    def number(self, name: str, number: int, crc: int, connection: str | None) -> Verdict:
        """Take a batch if it is new. A connection's may hold several: it uses all to `number`."""
        owner, highest, first = self._owner(name), self.highest(name), number
        if connection is not None and owner != connection:
            same = _instance(owner or "") == _instance(connection)
            return Verdict.STALE if same else Verdict.FENCED
        if (known := self._crcs.get((name, number))) is not None:
            return Verdict.DUPLICATE if known == crc else Verdict.OTHER_ROWS
        if (verdict := self._producers[name].judge(number, crc)) is not Verdict.NEW:
            return verdict
        ordered = connection is not None or name in self._ordered
        if ordered and highest is not None and number <= highest:
            return Verdict.UNKNOWN
        if connection is not None:
            first = 0 if highest is None else highest + 1
            self._ordered.add(name)
        elif owner:  # it would take this number for one of its own
            self.owners[name] = ""
        self.batches.setdefault(name, []).append((first, number, crc))
        self._crcs[name, number], self._highest[name] = crc, max(number, highest or 0)
        return Verdict.NEW
