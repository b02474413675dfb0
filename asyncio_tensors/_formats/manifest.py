"""The JSON file of a checkpoint's step, in version 1. docs/checkpoints.md describes it."""

import json
import math
import zlib
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from .._core import (
    ChecksumError,
    DType,
    FormatError,
    Layout,
    Limits,
    Shape,
    check_tensor_count,
    checked_layout,
    dtype_code,
    quote,
)
from .base import JSON_FAULTS
from .shards import checked_path

MANIFEST = "checkpoint.tensors.json"
_FORMAT, _VERSION = "asyncio_tensors.checkpoint", 1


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
    return not (dtype.hasobject or dtype.names is not None or dtype.shape or not dtype.itemsize)


def _crc(body: Mapping[str, Any]) -> int:
    return zlib.crc32(json.dumps(body).encode())


def _tiled(name: str, found: Any) -> Tiled:
    if not fits_a_step(dtype := np.dtype(str(found["dtype"]))):
        raise ValueError(f"tensor {quote(name)} has the dtype {dtype}")
    layout, tiles = checked_layout(dtype, found["shape"]), []
    for each in found["tiles"]:
        start, shape = (checked_layout(dtype, each[key]).shape for key in ("start", "shape"))
        sizes = zip(start, shape, layout.shape, strict=True)
        if any(not size or first + size > whole for first, size, whole in sizes):
            raise ValueError(f"a tile of tensor {quote(name)} is empty, or lies outside it")
        tiles.append(Tile(checked_path(name, each["file"]), str(each["key"]), start, shape))
    distinct = {tile[:2]: math.prod(tile.shape) for tile in tiles}
    if len(distinct) < len(tiles) or sum(distinct.values()) != math.prod(layout.shape):
        raise ValueError(f"the tiles of tensor {quote(name)} do not cover it")
    return Tiled(layout, tuple(tiles))


@dataclass(frozen=True, slots=True)
class Manifest:
    """What a step holds.

    Attributes:
        state: Its nesting and plain values, as JSON.
        dcp: What torch.distributed.checkpoint needs besides, as JSON, if that wrote it.
    """

    tensors: Mapping[str, Tiled]
    state: Any
    dcp: Any = None

    @property
    def files(self) -> set[str]:
        return {tile.file for each in self.tensors.values() for tile in each.tiles}

    def encode(self) -> bytes:
        tensors = {
            name: {
                "dtype": dtype_code(dtype),
                "shape": shape,
                "tiles": [tile._asdict() for tile in tiles],
            }
            for name, ((dtype, shape, _, _), tiles) in self.tensors.items()
        }
        body = {"tensors": tensors, "state": self.state, "dcp": self.dcp}
        whole = {"format": _FORMAT, "version": _VERSION, "crc32": _crc(body), **body}
        return json.dumps(whole).encode() + b"\n"

    @staticmethod
    def parse(data: memoryview, limits: Limits) -> "Manifest":
        try:
            body = json.loads(bytes(data))
            if body.pop("format") != _FORMAT:
                raise ValueError("its format is another")
            if (version := body.pop("version")) != _VERSION:
                raise FormatError(
                    f"the step has version {quote(version)} of the format, "
                    f"but this release knows only version {_VERSION}"
                )
            if body.pop("crc32") != _crc(body):
                raise ChecksumError("the manifest does not match its checksum")
            check_tensor_count(limits, len(body["tensors"]))
            tensors = {name: _tiled(name, each) for name, each in body["tensors"].items()}
            return Manifest(tensors, body["state"], body["dcp"])
        except FormatError:
            raise
        except JSON_FAULTS as error:
            raise FormatError(f"the manifest is damaged: {quote(str(error))}") from None
