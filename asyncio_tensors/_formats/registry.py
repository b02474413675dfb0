"""The formats, and how one is chosen."""

from .._core import FormatError, quote
from .base import SNIFF_BYTES, Format
from .gguf import Gguf
from .hdf5 import Hdf5
from .megengine import MegEngine
from .npy import Npy
from .npz import Npz
from .safetensors import Safetensors
from .tars import Tar
from .torch import Torch

NPY = Npy()
SAFETENSORS = Safetensors()
_FORMATS: dict[str, Format] = {
    each.name: each for each in (NPY, Npz(), Torch(), Gguf(), Hdf5(), SAFETENSORS, MegEngine())
}
"""Data is of the first whose `signature` it matches. Those with a magic number come first."""
_TAR = Tar(_FORMATS.values())

_LOOKALIKES = {
    b"version ht": "a Git LFS pointer; fetch the real file with `git lfs pull`",
    b"/annex/": "a git-annex pointer; fetch the real file with `git annex get`",
    b"<": "an HTML or XML page, perhaps a server's error message",
    b"{": "JSON text",
    b"\x1f\x8b": "a gzip file; decompress it first",
    b"\x28\xb5\x2f\xfd": "a zstd file; decompress it first",
    b"\xfd7zXZ": "an xz file; decompress it first",
    b"././@PaxHe": "a tar archive, which is read only by itself, from a source that can seek",
    b"BZh": "a bzip2 file; decompress it first",
    **{
        bytes([0x80, protocol]): "a pickle, and not one of torch.save; pickles are never loaded"
        for protocol in range(2, 6)
    },
}


def by_name(name: str) -> Format:
    if not isinstance(name, str) or name not in _FORMATS:
        raise ValueError(f"unknown format {quote(name)}; the formats are {', '.join(_FORMATS)}")
    return _FORMATS[name]


def by_suffix(path: str) -> Format | None:
    return next((each for each in _FORMATS.values() if path.lower().endswith(each.suffixes)), None)


def supporting(option: str) -> str:
    return " or ".join(
        f'format="{name}"' for name, each in _FORMATS.items() if option in each.options
    )


def later_starts(nbytes: int, expected: Format | None) -> list[tuple[int, Format]]:
    """Where data of this size may yet show a format, if its first bytes show none."""
    formats = [*_FORMATS.values()] if expected is None else [expected]
    formats += [_TAR] * (_FORMATS[Torch.name] in formats)
    places = ((offset, each) for each in formats for offset in each.later_starts)
    return sorted((p for p in places if p[0] + SNIFF_BYTES <= nbytes), key=lambda p: p[0])


def by_content(head: bytes, expected: Format | None) -> Format:
    """The format of data that starts with `head`, or an error that says what the data is."""
    if expected is not None and expected.recognises(head):
        return expected
    found = next((each for each in _FORMATS.values() if each.recognises(head)), None)
    if found is not None:
        if expected is not None:
            raise FormatError(f"expected {expected.name}, found {found.name}")
        return found
    text = head.removeprefix(b"\xef\xbb\xbf").lstrip()
    for start, what in _LOOKALIKES.items():
        if head.startswith(start) or text.startswith(start):
            raise FormatError(f"not a tensor file: this is {what}")
    if expected is not None and expected.has_library:  # a block of the user's own may come first
        return expected
    known = expected.name if expected else "one of " + ", ".join(_FORMATS)
    raise FormatError(f"not a tensor file: expected {known}, found the bytes {quote(head)}")


def expected_format(name: str | None) -> Format | None:
    return None if name is None else by_name(name)
