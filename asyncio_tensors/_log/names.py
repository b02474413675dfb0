"""The names of a log's files."""

import os
import re
from collections.abc import Iterable

MARKER, VALUES, UNFINISHED, NEW = ".shards.json", "values", ".unfinished", ".new"
COMMIT_LOCK, BACKUP_LOCK = ".commit.lock", ".backup.lock"
_ROWS_SUFFIX = ".rows.npy"
_SHARD = re.compile(r"([0-9]{8,18})" + re.escape(_ROWS_SUFFIX))
_JOURNAL = re.compile(r"\.([0-9]{8,18})\.commits\.jsonl")

SALVAGE = (
    "Restore the log from a backup, or copy what is whole with "
    "`asyncio-tensors backup --allow-loss FOLDER NEW`"
)
"""The cure for a folder that is refused."""


def holds_rows(folder: str) -> bool:
    return os.path.isfile(os.path.join(folder, MARKER))


def is_row_shard(name: str) -> bool:
    return name.endswith(_ROWS_SUFFIX)


def shard_number(name: str) -> int | None:
    return int(match[1]) if (match := _SHARD.fullmatch(name)) else None


def rows_name(number: int) -> str:
    return f"{number:08}{_ROWS_SUFFIX}"


def journal_name(number: int) -> str:
    return f".{number:08}.commits.jsonl"


def values_name(number: int, column: int) -> str:
    return f"{VALUES}/{number:08}.{column}.npy"


def numbers_among(names: Iterable[str]) -> tuple[list[int], list[int]]:
    """The numbers of the shards and of the journals, rising."""
    listed = list(names)
    shards, journals = (
        sorted(int(match[1]) for match in map(pattern.fullmatch, listed) if match)
        for pattern in (_SHARD, _JOURNAL)
    )
    return shards, journals


def lacks_marker(names: Iterable[str], label: str) -> str | None:
    """What to say of a folder with these names and no marker, if it has a log's other files."""
    if not any(numbers_among(names)):
        return None
    return (
        f"{label} has a log's shards, but not its marker {MARKER!r}; copy the hidden files too, "
        "as `cp -a FOLDER NEW` and `asyncio-tensors backup FOLDER NEW` do"
    )
