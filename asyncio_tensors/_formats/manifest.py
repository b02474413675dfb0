"""The JSON file of a checkpoint's step. docs/specifications.md describes it.

Its first line has a checksum of its own, so that a folder's steps can be put in order without
reading the rest.
"""

import json
import math
import re
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import islice
from typing import Any, NamedTuple

import numpy as np

from .._core import (
    ChecksumError,
    DType,
    FormatError,
    JsonScanner,
    Layout,
    Limits,
    Shape,
    check_tensor_count,
    checked_layout,
    dtype_code,
    packed_dtype,
    packed_type,
    quote,
    view_of,
    yield_gil,
)
from .base import JSON_FAULTS
from .safetensors import PACKED_BITS
from .shards import checked_path

MANIFEST = "checkpoint.tensors.json"
LAST_COMMIT = 2**53 - 1
_FORMAT, _VERSION = "asyncio_tensors.checkpoint", 2
_VERSION_1 = b'{"format": "asyncio_tensors.checkpoint", "version": 1, '
_HEAD_CRC = b'"head_crc32"'
_LINE = re.compile(rb"[^\n]*\n?")
_TOKENS_PER_STEP = 512


class Tile(NamedTuple):
    """A box of a tensor, which is stored as the tensor `key` of a safetensors file."""

    file: str
    key: str
    start: Shape
    shape: Shape


class Tiled(NamedTuple):
    """A tensor, and the tiles that cover it. Tied tensors have the same tiles."""

    layout: Layout
    tiles: tuple[Tile, ...]


def fits_a_step(dtype: DType) -> bool:
    """Whether its values are plain bytes, and it has a name that brings it back."""
    if (packed := packed_type(dtype)) is not None:
        return packed in PACKED_BITS
    return not (dtype.hasobject or dtype.names is not None or dtype.shape or not dtype.itemsize)


def _entry(tensor: Tiled) -> dict[str, Any]:
    yield_gil()
    (dtype, shape, _, _), tiles = tensor
    entry = {"dtype": dtype_code(dtype), "shape": shape, "tiles": [t._asdict() for t in tiles]}
    return entry | {"packed": packed} if (packed := packed_type(dtype)) else entry


def _tiled(name: str, found: Any) -> Tiled:
    dtype = np.dtype(str(found["dtype"]))
    if "packed" in found:
        if dtype != np.uint8 or found["packed"] not in PACKED_BITS:
            raise ValueError(f"tensor {quote(name)} is {quote(found['packed'])} packed in {dtype}")
        dtype = packed_dtype(found["packed"])
    if not fits_a_step(dtype):
        raise ValueError(f"tensor {quote(name)} has the dtype {dtype}")
    layout, tiles = checked_layout(dtype, found["shape"]), []
    for each in found["tiles"]:
        yield_gil()
        start, shape = (checked_layout(dtype, each[key]).shape for key in ("start", "shape"))
        sizes = zip(start, shape, layout.shape, strict=True)
        if any(not size or first + size > whole for first, size, whole in sizes):
            raise ValueError(f"a tile of tensor {quote(name)} is empty, or lies outside it")
        tiles.append(Tile(checked_path(name, each["file"]), str(each["key"]), start, shape))
    distinct = {tile[:2]: math.prod(tile.shape) for tile in tiles}
    if len(distinct) < len(tiles) or sum(distinct.values()) != math.prod(layout.shape):
        raise ValueError(f"the tiles of tensor {quote(name)} do not cover it")
    return Tiled(layout, tuple(tiles))


def _dumps(value: Any) -> bytes:
    """As `json.dumps`, which would hold the GIL throughout."""
    tokens, parts = json.JSONEncoder().iterencode(value), []
    while text := "".join(islice(tokens, _TOKENS_PER_STEP)):
        parts.append(text.encode())
        yield_gil()
    return b"".join(parts)


def _loads(data: memoryview) -> Any:
    try:
        found = (scanner := JsonScanner(data)).tree()
        scanner.end()
    except FormatError as error:
        raise FormatError(f"the manifest is damaged: {error}") from None
    return found


@contextmanager
def _as_damage() -> Iterator[None]:
    try:
        yield
    except FormatError:
        raise
    except JSON_FAULTS as error:
        raise FormatError(f"the manifest is damaged: {quote(str(error))}") from None


def _version(found: Any) -> object:
    if found["format"] != _FORMAT:
        raise ValueError("its format is another")
    if (version := found["version"]) not in (1, _VERSION):
        raise FormatError(
            f"the step has version {quote(version)} of the format, "
            f"but this release knows only versions 1 and {_VERSION}"
        )
    return version


def _check_crc(stored: object, data: bytes | memoryview) -> None:
    if stored != zlib.crc32(data):
        raise ChecksumError("the manifest does not match its checksum")


def _head(line: bytes) -> Any:
    head = json.loads(line.removesuffix(b",") + b"}")
    _version(head)
    _check_crc(head["head_crc32"], line.rpartition(_HEAD_CRC)[0])
    if type(head["commit"]) is not int or not 0 < head["commit"] <= LAST_COMMIT:
        raise ValueError(f"its commit is {quote(head['commit'])}")
    return head


@dataclass(frozen=True, slots=True)
class Manifest:
    """What a step holds.

    Attributes:
        state: Its nesting and plain values, as JSON.
        dcp: What torch.distributed.checkpoint needs besides, as JSON, if that wrote it.
        commit: Higher than that of each step that was in its folder before. 0 in version 1.
        metrics: Numbers by name, as JSON.
        best: The run's rule for its best step, as JSON, if it records one.
        crc: Of its tensors and state, if it was parsed.
    """

    tensors: Mapping[str, Tiled]
    state: Any
    dcp: Any = None
    commit: int = 0
    metrics: Mapping[str, Any] = field(default_factory=dict)
    best: Any = None
    crc: int | None = field(default=None, compare=False)

    @property
    def files(self) -> set[str]:
        return {tile.file for each in self.tensors.values() for tile in each.tiles}

    def check(self) -> None:
        """Raise unless the tiles of each tensor cover it."""
        with _as_damage():
            for name, each in self.tensors.items():
                _tiled(name, _entry(each))

    def encode(self) -> bytes:
        tensors = {name: _entry(each) for name, each in self.tensors.items()}
        members = {"tensors": tensors, "state": self.state, "dcp": self.dcp}
        body = view_of(_dumps(members))[1:]
        head = {"format": _FORMAT, "version": _VERSION, "commit": self.commit}
        head |= {"metrics": self.metrics} | ({"best": self.best} if self.best else {})
        head["body_crc32"] = zlib.crc32(b"\n", zlib.crc32(body))
        line = json.dumps(head).encode()[:-1] + b", "
        return b"".join([line, b"%b: %d,\n" % (_HEAD_CRC, zlib.crc32(line)), body, b"\n"])

    @staticmethod
    def head_in(start: bytes) -> tuple[int, Mapping[str, Any], Any] | None:
        """`commit`, `metrics` and `best`, from a manifest's first bytes, if those tell."""
        if start.startswith(_VERSION_1):
            return 0, {}, None
        try:
            with _as_damage():
                head = _head(start.partition(b"\n")[0])
                return head["commit"], {**head["metrics"]}, head.get("best")
        except FormatError:
            return None

    @staticmethod
    def parse(data: memoryview, limits: Limits) -> "Manifest":
        with _as_damage():
            found = _loads(data)
            if _version(found) == 1:
                members = {key: found[key] for key in ("tensors", "state", "dcp")}
                _check_crc(crc := found["crc32"], _dumps(members))
                commit, metrics, best = 0, {}, None
            else:
                end = next(_LINE.finditer(data)).end()
                head = _head(bytes(data[:end]).removesuffix(b"\n"))
                _check_crc(crc := head["body_crc32"], data[end:])
                commit, metrics, best = head["commit"], {**head["metrics"]}, head.get("best")
            check_tensor_count(limits, len(found["tensors"]))
            tensors = {name: _tiled(name, each) for name, each in found["tensors"].items()}
            return Manifest(tensors, found["state"], found["dcp"], commit, metrics, best, crc)
