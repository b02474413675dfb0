"""Keeps `convert` from destroying its own source."""

import os
from argparse import Namespace
from collections.abc import Sequence

from .._formats import row_shards
from .._streams import remote
from .._streams.base import Source
from .._streams.file_sinks import Writing
from .._streams.folders import resolve_folder
from .._streams.paths import expand
from .._streams.resolve import local_path
from .contents import Contents, descriptor


def _of_source(source: Source) -> object:
    """What tells a file from others, whatever it is called."""
    fd = descriptor(source)
    return source.label if fd is None else _of_status(os.fstat(fd))


def _of_status(status: os.stat_result) -> object:
    return status.st_dev, status.st_ino


def _of_place(place: str) -> object:
    if local_path(place) is None:
        return remote.label(place)
    try:
        return _of_status(os.stat(expand(place)))
    except (OSError, ValueError):
        return object()


def _replaced(options: Namespace) -> set[object]:
    """The files through which whatever is at the target is read."""
    if options.shard_size is None:
        return {_of_place("/dev/stdout" if options.target == "-" else options.target)}
    folder = resolve_folder(options.target, remote.Access(None, None), Writing())
    names = (folder.index_name, f"{folder.stem}.safetensors")
    return {_of_place(folder.place_of(name)) for name in names}


def _is_a_part(options: Namespace, contents: Contents, replaced: set[object]) -> bool:
    if contents.kind == "rows":
        folder, name = os.path.split(os.path.realpath(expand(options.target)))
        return name.endswith(row_shards.SUFFIX) and _of_place(folder) == _of_place(options.source)
    if options.shard_size is not None or contents.files == [contents.records.opened]:
        return False
    return not replaced.isdisjoint(map(_of_source, [contents.records.opened, *contents.files]))


def check_target(options: Namespace, contents: Contents, losses: Sequence[str]) -> None:
    """`losses` are those that a new file would only get a warning for."""
    replaced = _replaced(options)
    if _is_a_part(options, contents, replaced):
        raise ValueError("the target is one of the source's own files; write another file")
    if contents.kind != "rows" and _of_source(contents.records.opened) in replaced:
        if contents.format.has_library:
            losses = [*losses, "its links, chunks and compression would be lost"]
        if losses:
            raise ValueError(f"the target is the source, and {losses[0]}; write another file")
