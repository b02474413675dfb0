"""The files that a path, URL, folder or glob stands for."""

import errno
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from fnmatch import fnmatch, fnmatchcase
from pathlib import Path
from typing import NamedTuple

from .._core import quote_path, yield_gil
from .._formats import by_suffix
from .._io import (
    BUCKETS,
    Access,
    expand,
    list_url,
    local_path,
    not_found,
    open_remote,
    url_file_name,
    url_label,
    url_scheme,
)
from .._log import MARKER, holds_rows
from .._reading import local_entry, remote_entry
from .._runtime import Proactor, pace, wait_detached

_MAGIC = re.compile(r"[*?[]")
_NUMBER = re.compile(r"([0-9]+)")
_EITHER = {"model.safetensors.index.json", "model.safetensors"}
"""A folder with both has one checkpoint, which is read as `load_dict` reads it."""

_OLD_MODEL = re.compile(r"model(\.safetensors\.index\.json|.*-\d+-of-\d+\.safetensors)")


class Listed(NamedTuple):
    """The files `folder + name`, in natural order. A log's marker stands for the log.

    Attributes:
        whole: They are all that the folder has.
        pattern: What their last parts were matched with, unless the caller named them.
    """

    folder: str
    names: list[str]
    whole: bool = False
    pattern: str = ""


def is_url(where: str) -> bool:
    return local_path(where) is None


def is_pattern(where: str) -> bool:
    """Whether it may be a glob. Only a local folder or a bucket can be listed."""
    return bool(_MAGIC.search(where)) and (not is_url(where) or url_scheme(where) in BUCKETS)


def checked_place(given: object) -> str:
    if not isinstance(given, (str, os.PathLike)):
        raise TypeError(
            "a dataset opens its files again for each epoch, so it takes a path or URL, or a list "
            f"of them, not {type(given).__name__}"
        )
    return os.fsdecode(local_path(given) or given)


def absolute(path: str) -> str:
    """This may block."""
    path = expand(path)
    return path if os.path.isabs(path) else os.path.join(os.getcwd(), path)


def natural_order(names: Iterable[str]) -> list[str]:
    """Sorted with runs of digits as numbers, so that part-2 comes before part-10."""

    def key(name: str) -> str:
        yield_gil()
        return _NUMBER.sub(lambda digits: digits[0].zfill(32), name) + "\0" + name

    return sorted(names, key=key)


def _without_loser(names: list[str], entry: str) -> list[str]:
    """For a folder with `_EITHER`. If the single file is the entry, the old shards go too."""
    if entry.endswith(".json"):
        return [name for name in names if name != "model.safetensors"]
    return [name for name in names if not _OLD_MODEL.fullmatch(name)]


def _glob(path: str, pattern: Sequence[str]) -> Iterator[str]:
    """The files and logs that `glob` would give, but a folder that cannot be listed is an error."""
    if not pattern:
        with suppress(FileNotFoundError, NotADirectoryError):
            os.lstat(path)
            if not os.path.isdir(path):
                yield path
            elif holds_rows(path):
                yield os.path.join(path, MARKER)
        return
    part, rest = pattern[0], pattern[1:]
    names = [part]
    if _MAGIC.search(part):
        try:
            names = [
                n for n in os.listdir(path) if fnmatch(n, part) and (n[0] != "." or part[0] == ".")
            ]
        except OSError as error:
            if error.errno in (errno.ENOENT, errno.ENOTDIR, errno.ELOOP):
                return
            raise
    if part == "**":
        yield from _glob(path, rest or ["*"])
        names, rest = [n for n in names if os.path.isdir(os.path.join(path, n))], pattern
    for name in names:
        yield from _glob(os.path.join(path, name), rest)


def _local_files(given: str) -> Listed:
    path = absolute(given)
    if os.path.isdir(path):
        if holds_rows(path):
            return Listed(os.path.join(path, ""), [MARKER], True, "*")
        with os.scandir(path) as entries:
            names = [each.name for each in entries if each.name[0] != "." and not each.is_dir()]
        if _EITHER.issubset(names):
            names = _without_loser(names, local_entry(path))
        return Listed(os.path.join(path, ""), natural_order(names), True, "*")
    if os.path.lexists(path) or not _MAGIC.search(given):
        return Listed("", [path])
    folder, pattern = os.path.split(path)
    while not os.path.isdir(folder):  # a folder that exists is no pattern either
        folder, name = os.path.split(folder)
        pattern = os.path.join(name, pattern)
    files = natural_order(set(_glob(folder, Path(pattern).parts)))
    if not files:
        raise not_found(quote_path(path), "no file has that name or matches it")
    return Listed("", files, pattern=Path(pattern).name)


def _matches(parts: Sequence[str], pattern: Sequence[str]) -> bool:
    if not parts or not pattern:
        return not parts and not pattern
    if parts[0].startswith(".") and not pattern[0].startswith("."):
        return False
    if pattern[0] == "**":
        return _matches(parts, pattern[1:] or ["*"]) or _matches(parts[1:], pattern)
    return fnmatchcase(parts[0], pattern[0]) and _matches(parts[1:], pattern[1:])


def _choose_keys(urls: list[str], folder: str, pattern: str) -> list[str]:
    names = []
    for url in urls:
        name = url[len(folder) :]
        if not pattern and name == MARKER:
            return [MARKER]
        if name and _matches(
            name.removesuffix(f"/{MARKER}").split("/"), (pattern or "*").split("/")
        ):
            names.append(name)
        yield_gil()
    return natural_order(names)


async def _exists(url: str, access: Access, proactor: Proactor) -> bool:
    with suppress(FileNotFoundError, IsADirectoryError):
        await (await open_remote(url, access, proactor)).aclose()
        return True
    return False


async def _checkpoint_in(folder: str, access: Access, proactor: Proactor) -> list[str]:
    if (entry := await remote_entry(folder, access, proactor)) is None:
        return []
    await entry[1].aclose()
    return [entry[0]]


async def logs_inside(folder: str, access: Access, proactor: Proactor) -> Listed | None:
    """The logs that are a folder's subfolders, if it has any."""
    submit = proactor.waiters.submit
    if is_url(folder):
        paths = await list_url(folder, access, proactor)
    else:
        found = await wait_detached(submit(lambda: list(_glob(folder, ["*", MARKER]))))
        paths = [path.replace(os.sep, "/") for path in found]
    names = await wait_detached(submit(_choose_keys, paths, folder, "*"))
    markers = [name for name in names if name.endswith(f"/{MARKER}")]
    return Listed(folder, markers, pattern="*") if markers else None


async def _remote_files(url: str, access: Access, proactor: Proactor, logs: bool) -> Listed:
    listable = url_scheme(url) in BUCKETS
    magic = _MAGIC.search(url) if listable else None
    named = by_suffix(url_file_name(url)) and not magic
    if named or (not url.endswith("/") and await _exists(url, access, proactor)):
        return Listed("", [url])
    if not listable:
        if entry := await _checkpoint_in(url, access, proactor):
            return Listed("", entry)
        why = "there is no such file, and only buckets can be listed; give the URL of each file"
        raise not_found(url_label(url), why)
    readings = [(url.rstrip("/") + "/", "")]
    if magic:
        cut = url.rfind("/", 0, magic.start()) + 1
        readings.append((url[:cut], url[cut:]))
    for folder, pattern in readings:
        may_match_logs = logs and bool(pattern) and not by_suffix(pattern)
        deep = "/" in pattern or "**" in pattern or may_match_logs
        urls = await list_url(folder, access, proactor, deep=deep)
        names = await wait_detached(proactor.waiters.submit(_choose_keys, urls, folder, pattern))
        if not pattern and _EITHER.issubset(names):
            for where in await _checkpoint_in(folder, access, proactor):
                names = _without_loser(names, url_file_name(where))
        if names:
            return Listed(folder, names, not pattern, pattern.rpartition("/")[2] or "*")
    if logs and not magic and (inside := await logs_inside(readings[0][0], access, proactor)):
        return inside
    raise not_found(url_label(url), "no tensor file is there")


def _all_local(places: Sequence[str]) -> list[Listed | None]:
    return [None if is_url(where) else _local_files(where) for where in places]


async def find_files(
    places: Sequence[str], access: Access, proactor: Proactor, *, logs: bool = True
) -> list[Listed]:
    """What each place stands for, as absolute paths or URLs. Without `logs`, some may be missed."""
    listed = []
    local = await wait_detached(proactor.waiters.submit(_all_local, places))
    for where, found in zip(places, local, strict=True):
        listed.append(found or await _remote_files(where, access, proactor, logs))
        await pace()
    return listed
