"""Reads folders of versions 1 and 2 as version 3. No other module knows what they hold.

Version 1 has only shards. The lines of version 2 have no checksums, and give each producer's last
number alone; so all up to it count as used, and none can be told to be a duplicate.
"""

import errno
import json
import os
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import replace
from typing import Any

from .._core import DType, FormatError, quote
from .._formats import row_columns
from .format import VERSION, Commit, Marker, Start, count_of
from .lock import FileLock

BARE_SHARDS = Marker(1)
"""The marker of a folder that has only shards."""


def _snapshot(last_numbers: Any) -> dict[str, Any]:
    return {name: {"used": [[0, count_of(last)]]} for name, last in last_numbers.items()}


def marker_of(found: Any, label: str) -> Marker:
    if (version := found.get("version")) not in (1, 2):
        raise FormatError(
            f"{label}: the folder has version {quote(version)} of the format, "
            f"but this release knows only versions 1 to {VERSION}"
        )
    if "check" in found:
        raise ValueError("its version is not that of its layout")
    if version == 1:
        return BARE_SHARDS
    return replace(Marker.of(found), producers=_snapshot(found["producers"]))


def lacks_offsets(marker: Marker) -> bool:
    """Whether it needs `with_offsets` before it is used."""
    return marker.version == 1


def with_offsets(marker: Marker, shards: Sequence[tuple[int, DType, int]]) -> Marker:
    """The marker, completed from each shard's number, row and count of rows."""
    inherited, offset = {}, 0
    for number, _, count in shards:
        inherited[number], offset = offset, offset + count
    columns = row_columns(shards[0][1]) if shards else {}
    return replace(
        marker, columns=columns, inherited=inherited, first_shard=min(inherited, default=0)
    )


def left_unused_journal(marker: Marker, shards: Sequence[int], journals: Sequence[int]) -> bool:
    """Whether the last journal may have been made for a first commit that never came."""
    return marker.version == 2 and max(journals, default=-1) > max(shards, default=-1)


def start_of(line: bytes, number: int) -> tuple[Start, dict[str, Any]]:
    """A journal's start and its snapshot, which share a line. Not all its lines were synced."""
    found = json.loads(line)
    if set(found) != {"offset", "producers"}:
        raise ValueError("it is not the start of a journal")
    return Start(count_of(found["offset"]), number, False, 0.0), _snapshot(found["producers"])


def commit_of(line: bytes) -> Commit:
    found = json.loads(line)
    batches = {
        name: [(0, count_of(last), None)] for name, last in found.get("producers", {}).items()
    }
    return Commit(count_of(found["rows"]), count_of(found["crc32"]), batches, {})


@contextmanager
def without_old_writers(folder: str) -> Iterator[None]:
    """Their writers hold one lock for as long as they are open, and share nothing."""
    with closing(FileLock(os.path.join(folder, ".lock"))) as lock:
        try:
            lock.acquire(wait=False)
        except BlockingIOError:
            message = "A ShardWriter of an earlier release is writing to the folder; stop it first"
            raise BlockingIOError(errno.EAGAIN, message, folder) from None
        yield
