"""Which of the files in a folder or a glob are a dataset's shards.

A file that holds tensors is a shard, or part of a checkpoint that is one, or an error.
"""

import io
import re
from collections.abc import Sequence
from contextlib import aclosing
from functools import partial
from itertools import compress

from .._core import FormatError, LimitError, TruncatedError, listing, quote_path, yield_gil
from .._engine import Cursor, Transfer
from .._formats import MANIFEST, by_suffix
from .._io import Access, not_found, url_label
from .._log import MARKER, shard_number
from .._reading import RecordStream, read_shard_index
from .._runtime import map_bounded, pace, wait_detached
from .files import OPEN_AT_ONCE, opened
from .listing import Listed, is_url, logs_inside
from .log_shards import LogPart, with_logs

_INDEX = re.compile(r"(.*)\.(safetensors|bin)\.index(\.[^./]+)?\.json", re.IGNORECASE | re.DOTALL)
_NUMBERED = re.compile(r"(\.random-[-0-9a-f]+?)?-\d+-of-\d+(?=\.[^.]+$)")
"""What a shard's name has beyond that of its checkpoint."""
_MORE_SUFFIXES = (".pt", ".pth", ".ckpt", ".gguf")
_COMPRESSED = re.compile(r"\.(gz|bz2|xz|zst|lz4)$", re.IGNORECASE)
_NO_TENSORS = re.compile(
    r"\.(jsonl?|txt|md|rst|ya?ml|toml|[ct]sv|xml|html?|log|py|ipynb|sh|jpe?g|png|webp|gif|tiff?|wav"
    r"|flac|mp[34]|pdf|parquet|crc|md5|sha256)$",
    re.IGNORECASE,
)


def _has_format(name: str) -> bool:
    return by_suffix(name) is not None or name.lower().endswith(_MORE_SUFFIXES)


def _suffix(name: str) -> str:
    return "".join(name.lower().rpartition(".")[1:]) if "." in name else ""


async def _holds_tensors(transfer: Transfer, access: Access, where: str) -> bool:
    try:
        async with (
            opened(transfer, where, access, plain=True) as source,
            aclosing(RecordStream(transfer, source)) as records,
        ):
            return await records.peek() is not None or bool(records.index.left_out)
    except (TruncatedError, LimitError):
        return True
    except (FormatError, FileNotFoundError, IsADirectoryError, io.UnsupportedOperation):
        return False


async def _outside_checkpoints(transfer: Transfer, access: Access, found: Listed) -> list[str]:
    """The names, but not of the files that an index or a manifest stands for.

    Those include its variants, such as `.fp16`, and the shards that an earlier save has left.
    """
    steps = {name.removesuffix(MANIFEST) for name in found.names if name.endswith(MANIFEST)}
    matches = [match for name in found.names if (match := _INDEX.fullmatch(name))]
    plain = {match.group(1, 2) for match in matches if not match[3]}
    chosen = {match[0] for match in matches if not match[3] or match.group(1, 2) not in plain}
    listed, stems = set(), set()
    for match in matches:
        async with opened(transfer, found.folder + match[0], access, plain=True) as source:
            holders = await read_shard_index(transfer, Cursor(source, transfer.pool))
        folder = match[0][: match[0].rfind("/") + 1]
        listed |= {folder + name for name in holders.values()}
        stems.add(f"{match[1]}.{match[2]}")
    names = []
    for name in found.names if steps or matches else ():
        whole, count = _NUMBERED.subn("", name)
        if (folder := name[: name.rfind("/") + 1]) in steps:
            keep = name == folder + MANIFEST
        elif _INDEX.fullmatch(name):
            keep = name in chosen
        else:
            keep = name not in listed and not (count and whole in stems)
        names += [name] * keep
        await pace()
    return names if steps or matches else found.names


def _by_name(label: str, names: Sequence[str]) -> tuple[list[str], list[str]]:
    """The shards that their names show to be such, and the files that may hold tensors too."""
    shards: dict[str, str] = {}
    doubtful, every = [], set(names)
    for name in names:
        if (index := _INDEX.fullmatch(name)) or name == MANIFEST or _has_format(name):
            stem = index[1] if index else name.rpartition(".")[0]
            other = shards.setdefault(stem.removeprefix("pytorch_"), name)
            if (whole := _NUMBERED.sub("", name)) != name and whole in every:
                other = whole
            if other != name:
                raise FormatError(
                    f"{label} has both {listing([other, name])}, which may be the same rows; "
                    "give a glob or a list of the files to read"
                )
        elif not _NO_TENSORS.search(name):
            doubtful.append(name)
        yield_gil()
    return list(shards.values()), doubtful


async def _in_folder(
    transfer: Transfer, access: Access, folder: str, names: Sequence[str]
) -> list[str]:
    label = url_label(folder) if is_url(folder) else quote_path(folder)
    shards, doubtful = await wait_detached(transfer.proactor.waiters.submit(_by_name, label, names))
    holds = partial(_holds_tensors, transfer, access)
    held = await map_bounded(holds, (folder + name for name in doubtful), OPEN_AT_ONCE)
    others = list(compress(doubtful, held))
    if not shards and others:  # then those with the first one's suffix, damaged or not
        suffix, holders = _suffix(others[0]), set(others)
        shards = [n for n in doubtful if _suffix(n) == suffix and (n[0] != "_" or n in holders)]
        others = [name for name in others if _suffix(name) != suffix]
    others += [n for n in doubtful if _COMPRESSED.search(n) and _has_format(_COMPRESSED.sub("", n))]
    if not shards:
        if not others and (inside := await logs_inside(folder, access, transfer.proactor)):
            return inside.names
        hint = f", except {listing(others)}; decompress them first" if others else ""
        raise not_found(label, f"the folder has no tensor files{hint}")
    if others:
        raise FormatError(
            f"{label} has the shards {listing(shards)}, but there are tensors in {listing(others)} "
            "too; give a glob or a list of the files to read"
        )
    return shards


async def shards_among(transfer: Transfer, access: Access, found: Listed) -> list[str | LogPart]:
    """Their paths or URLs, or their logs, in the same order."""
    names = found.names
    if len(names) > 1:
        names = await _outside_checkpoints(transfer, access, found)
    if found.whole and not any(name == MARKER or shard_number(name) is not None for name in names):
        names = await _in_folder(transfer, access, found.folder, names)
    return await with_logs(transfer, access, found, [found.folder + name for name in names])
