"""Parses a log's marker, and its journals as they grow, of any version. It does no I/O."""

from contextlib import suppress
from typing import Any

from .._core import FormatError, quote, yield_gil
from .._formats import JSON_FAULTS
from . import legacy
from .format import CHECKED, SEAL, VERSION, Commit, Marker, Start, marker_json, parse_line
from .names import SALVAGE


def parse_marker(data: bytes, label: str) -> Marker:
    found = marker_json(data, label)
    try:
        if found.get("version") == VERSION:
            return Marker.of(parse_line(data))
        return legacy.marker_of(found, label)
    except FormatError:
        raise
    except JSON_FAULTS as error:
        raise FormatError(f"{label} is damaged: {quote(str(error))}. {SALVAGE}") from None


class Journal:
    """The lines of a journal so far, up to the first that is not whole.

    Attributes:
        start: None until its first line has come.
        head_bytes: The size of that line and of its snapshot; 0 until they have come.
        size, rows: The size of the lines that it has taken, and the shard's rows after them.
        names_beyond, sealed_beyond: A line that names producers, or the seal, follows one that is
            not whole. Those are synced, so the fault is damage and no power cut.
    """

    def __init__(self, number: int) -> None:
        self.number = number
        self.start: Start | None = None
        self.head_bytes = self.size = self.rows = self.lines = 0
        self.sealed = self.names_beyond = self.sealed_beyond = self.is_legacy = False
        self._snapshot: Any = None

    def take_snapshot(self) -> Any:
        """The producers before it, if it has them, once. Raises one of `JSON_FAULTS`."""
        found, self._snapshot = self._snapshot, None
        return parse_line(found)["producers"] if isinstance(found, bytes) else found

    def damage(self) -> str:
        return f"is damaged at offset {self.size:,}"

    def shortfall(self, count: int) -> str | None:
        """What is wrong if its shard counted this many rows. Only unsynced lines can be lost."""
        if count <= self.rows or not (self.sealed or (self.start and self.start.synced)):
            return None
        what = f"has {self.rows:,} rows of its shard's {count:,}"
        return f"{what}: it is damaged, or was copied while in use"

    def _begin(self, data: bytes) -> None:
        first = data[: data.index(b"\n") + 1]
        self.is_legacy = not first.startswith(CHECKED)
        if self.is_legacy:
            self.start, self._snapshot = legacy.start_of(first, self.number)
            self.head_bytes = len(first)
            return
        self.start, end = Start.of(parse_line(first)), len(first)
        if self.start.since == self.number:
            end = data.index(b"\n", end) + 1
            self._snapshot = data[len(first) : end]
        self.head_bytes = end

    def _commit(self, line: bytes) -> Commit | None:
        with suppress(*JSON_FAULTS):
            commit = legacy.commit_of(line) if self.is_legacy else Commit.of(parse_line(line))
            if line.endswith(b"\n") and commit.rows >= self.rows:
                return commit
        return None

    def add(self, commit: Commit, size: int) -> None:
        """Count a line of this size."""
        self.size, self.rows, self.lines = self.size + size, commit.rows, self.lines + 1

    def back_to(self, rows: int, size: int) -> None:
        """Forget the lines after the one that ends at `size`."""
        self.rows, self.size = rows, size
        self.sealed = self.names_beyond = self.sealed_beyond = False

    def feed(self, data: bytes) -> list[tuple[Commit, int]]:
        """Take the bytes from `size` on. Gives their commits, each with where its line ends."""
        if not self.head_bytes:
            with suppress(*JSON_FAULTS):
                self._begin(data)
            data, self.size = data[self.head_bytes :], self.head_bytes
            if not self.head_bytes:
                return []
        found, lines = [], iter(data.splitlines(keepends=True))
        for line in lines:
            if line == SEAL and not self.sealed:
                self.sealed, self.size = True, self.size + len(line)
            elif self.sealed or (commit := self._commit(line)) is None:
                rest = list(lines)
                self.sealed_beyond = SEAL in rest
                later = filter(None, map(self._commit, rest))
                self.names_beyond = any(each.batches or each.owners for each in later)
                break
            else:
                self.add(commit, len(line))
                found.append((commit, self.size))
            yield_gil()
        return found


def start_in(data: bytes, number: int) -> Start | None:
    """The first line of a journal that begins with these bytes, if that is whole."""
    (journal := Journal(number)).feed(data[: data.find(b"\n") + 1])
    return journal.start
