"""Which file a checkpoint's folder is read through, locally or behind a URL."""

import errno
import os
import re
from collections.abc import Sequence
from contextlib import AsyncExitStack, suppress
from functools import partial
from pathlib import Path

from .._core import listing, quote_path
from .._formats import DCP_METADATA, INDEX_LIMIT, MANIFEST, refuse_distributed
from .._io import (
    BUCKETS,
    Access,
    Folder,
    Opener,
    Source,
    expand,
    first_bytes,
    folder_at,
    local_path,
    on_worker,
    open_hub_copy,
    open_remote,
    open_without_waiting,
    path_source,
    resolve_source,
    url_file_name,
    url_scheme,
)
from .._log import MARKER, holds_rows, lacks_marker, log_folder
from .._runtime import Place, Proactor
from .logs import RowsSource

INDEX_NAME = re.compile(r"(.*)\.safetensors\.index(\.[^./]+)?\.json", re.IGNORECASE | re.DOTALL)
"""Its stem, and its variant, such as `.fp16`."""

_INDEX, _SINGLE = "model.safetensors.index.json", "model.safetensors"
_TORCH_INDEX, _TORCH_SINGLE = "pytorch_model.bin.index.json", "pytorch_model.bin"
_TORCH_VARIANT = re.compile(r".*pytorch_model((\.[^.-]+)?\.bin|\.bin\.index(\.[^.]+)?\.json)")
_LATER_PART = re.compile(r"-(?!00001)\d{5}-of-\d{5}\.gguf$", re.IGNORECASE)
_FILE_SUFFIX = re.compile(
    r"\.(np[yz]|safetensors|json|h5|hdf5?|bin|pth?|ckpt|gguf)$", re.IGNORECASE
)
_SHARD = re.compile(r"-of-\d+")
_LISTS_SINGLE = re.compile(rb'["/]model\.safetensors"')


def shard_pattern(stem: str) -> re.Pattern[str]:
    """The names that a save gives the shards of `stem`, with or without a tag."""
    tag = r"\.random-((?P<generation>[0-9]{1,18})-)?[0-9a-f]{8}"
    return re.compile(re.escape(stem) + rf"({tag})?-\d{{5,}}-of-\d{{5,}}\.safetensors")


def indexes_among(names: Sequence[str]) -> list[str]:
    """The shard indexes among these names: those with no variant, or else the variants."""
    found = [match for match in map(INDEX_NAME.fullmatch, names) if match]
    return [match[0] for match in found if not match[2]] or [match[0] for match in found]


def _torch_entries(names: Sequence[str]) -> list[str]:
    """The usual names first; else the variants, such as `pytorch_model.fp16.bin`."""
    usual = [name for name in (_TORCH_SINGLE, _TORCH_INDEX) if name in names]
    return usual[:1] or list(filter(_TORCH_VARIANT.fullmatch, names))


def _gguf_entries(names: Sequence[str]) -> list[str]:
    return [n for n in names if n.lower().endswith(".gguf") and not _LATER_PART.search(n)]


def _entry_among(every: Sequence[str], folder: str, label: str) -> str:
    """A step's manifest wins. Then come safetensors, torch, GGUF, and torch's distributed form."""
    if MANIFEST in every:
        return MANIFEST
    names = sorted(name for name in every if not name.startswith("."))
    indexes = indexes_among(names)
    files = [name for name in names if name.lower().endswith(".safetensors")]
    whole = [name for name in files if not _SHARD.search(name)]
    plain = [name for name in indexes if name.lower().endswith(".index.json")]
    if _INDEX in plain or len(plain) == 1:
        return _INDEX if _INDEX in plain else plain[0]
    if not plain and _SINGLE in files:
        return _SINGLE
    if not plain and len(whole) == 1:
        own = shard_pattern(whole[0].rpartition(".")[0])  # an interrupted save may leave some
        if all(name in whole or own.fullmatch(name) for name in files):
            return whole[0]
    if len(indexes) == 1 and not whole:
        return indexes[0]
    if not indexes and not files:
        whole = files = _torch_entries(names) or _gguf_entries(names)
        if len(files) == 1:
            return files[0]
    if not (indexes or whole):
        if DCP_METADATA in every:
            return DCP_METADATA
        refuse_distributed(names, label)
    what = "it has no safetensors, pytorch_model.bin or GGUF checkpoint"
    if unmarked := lacks_marker(names, "it"):
        what = unmarked
    elif indexes or whole:
        what = f"give one of {listing(plain or indexes + whole if indexes else files)}"
    elif files:
        what = f"it has the shards {listing(files)}, but not their index"
    elif steps := [name for name in reversed(names) if re.fullmatch(r"step-[0-9]+", name)]:
        what = f"it is a run, so give the folder of one of its steps: {listing(steps)}"
    raise IsADirectoryError(errno.EISDIR, f"Is a directory; {what}", folder)


def local_entry(folder: str) -> str:
    """The file through which a local folder is read. This blocks."""
    names = os.listdir(folder)
    entry = _entry_among(names, folder, quote_path(folder))
    if _SINGLE in names and INDEX_NAME.fullmatch(entry):  # as in transformers, the single file wins
        with open(os.path.join(folder, entry), "rb", opener=open_without_waiting) as file:
            if not _LISTS_SINGLE.search(file.read(INDEX_LIMIT)):
                entry = _SINGLE
    return os.path.join(folder, entry)


def _open_path(path: str, proactor: Proactor) -> Source:
    try:
        return path_source(path, quote_path(path), proactor)
    except IsADirectoryError:
        path = expand(path)
    if holds_rows(path):
        return RowsSource(log_folder(Path(path), Access(None, None), proactor))
    path = local_entry(path)
    return path_source(path, quote_path(path), proactor)


async def _lists_single(index: Source) -> bool:
    data = await first_bytes(index, INDEX_LIMIT)
    return await index.proactor.offload(_LISTS_SINGLE.search, data) is not None


async def _open_in(folder: Folder, name: str, proactor: Proactor) -> tuple[str, Source]:
    return folder.at(name), await open_remote(folder.at(name), folder.access, proactor)


async def _other_entry(folder: Folder, proactor: Proactor) -> tuple[str, Source] | None:
    """The entry of a folder with neither of safetensors' usual names. Only buckets are listed."""
    if url_scheme(url := folder.where) in BUCKETS:
        try:
            if MARKER in (names := await folder.names(proactor)):
                return folder.at(MARKER), RowsSource(log_folder(url, folder.access, proactor))
            name = _entry_among(names, url, folder.label)
        except OSError:
            return None
        return await _open_in(folder, name, proactor)
    for name in (_TORCH_SINGLE, _TORCH_INDEX, MANIFEST, DCP_METADATA):
        with suppress(FileNotFoundError, PermissionError):
            return await _open_in(folder, name, proactor)
    return None


async def remote_entry(url: str, access: Access, proactor: Proactor) -> tuple[str, Source] | None:
    """The file's URL and its source, if the folder has one."""
    folder = folder_at(url, access)
    for name in (_SINGLE, _INDEX, _TORCH_SINGLE, _TORCH_INDEX):  # offline, nothing else would do
        if copy := await open_hub_copy(folder.at(name), access, proactor):
            return folder.at(name), copy
    found: dict[str, Source] = {}
    refusals = []
    async with AsyncExitStack() as unwanted:
        for name in (_INDEX, _SINGLE):
            try:
                found[name] = await open_remote(folder.at(name), access, proactor)
            except FileNotFoundError:
                continue
            except PermissionError as error:
                refusals.append(error)
                continue
            unwanted.push_async_callback(found[name].aclose)
        if len(found) == 1:
            [(name, source)] = found.items()
            unwanted.pop_all()
            return folder.at(name), source
        if found:
            # Shards that were saved later win, where the single file could not be removed.
            index_time, single_time = (each.modified or 0 for each in found.values())
            later = index_time > single_time > 0
            name = _INDEX if later or await _lists_single(found[_INDEX]) else _SINGLE
    if len(refusals) == 2:
        raise refusals[0]
    if not found:
        return await _other_entry(folder, proactor)
    return await _open_in(folder, name, proactor)


async def _open_url(url: str, access: Access, proactor: Proactor) -> Source:
    name = url_file_name(url)
    if name.endswith("/"):  # many servers would answer with a page that lists the folder
        entry = await remote_entry(url, access, proactor)
        return entry[1] if entry else await open_remote(url, access, proactor)
    try:
        return await open_remote(url, access, proactor)
    except IsADirectoryError:
        if entry := await remote_entry(url, access, proactor):
            return entry[1]
        raise
    except FileNotFoundError:
        with suppress(PermissionError):
            if not _FILE_SUFFIX.search(name) and (
                entry := await remote_entry(url, access, proactor)
            ):
                return entry[1]
        raise


def source_opener(given: object, access: Access) -> Opener[Source]:
    """How to open what the caller gave. A folder stands for the checkpoint or the rows in it."""
    if (path := local_path(given)) is not None:
        return on_worker(partial(_open_path, name := os.fsdecode(path)), name=name)
    if isinstance(given, str):
        return Opener(partial(_open_url, given, access), Place.POOL_LOOP, name=url_file_name(given))
    return resolve_source(given)
