"""Opens whatever a URL names: a file, or a checkpoint's folder."""

import re
from contextlib import suppress

from .._runtime.proactor import Proactor
from . import remote
from .base import Source
from .named import FOLDER_ENTRIES
from .remote import Access

_FILE_SUFFIX = re.compile(r"\.(np[yz]|safetensors|json|h5|hdf5?|bin)$", re.IGNORECASE)


async def _open(url: str, access: Access, proactor: Proactor) -> Source:
    source = await remote.open_url(url, access, proactor)
    source.beside = lambda name, near: remote.open_url(remote.sibling(url, name), access, near)
    return source


async def _open_inside(url: str, access: Access, proactor: Proactor) -> Source | None:
    for name in FOLDER_ENTRIES:
        with suppress(FileNotFoundError, PermissionError):
            return await _open(remote.child(url, name), access, proactor)
    return None


async def url_source(url: str, access: Access, proactor: Proactor) -> Source:
    name = remote.file_name(url)
    if name.endswith("/"):  # many servers would answer with a page that lists the folder
        return await _open_inside(url, access, proactor) or await _open(url, access, proactor)
    try:
        return await _open(url, access, proactor)
    except (IsADirectoryError, FileNotFoundError) as error:
        is_file = isinstance(error, FileNotFoundError) and _FILE_SUFFIX.search(name)
        if is_file or (source := await _open_inside(url, access, proactor)) is None:
            raise
        return source
