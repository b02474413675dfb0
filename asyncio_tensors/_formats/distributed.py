"""The folder that torch.distributed.checkpoint's own writer makes.

Its `.metadata` is a pickle that cuts each tensor into chunks, and gives each chunk and each other
value a range of a file. As a rule, that range is a whole torch file. With the safetensors
serialization, a file's chunks are instead one safetensors file, after its other values.
"""

import math
import re
import secrets
import zlib
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from .._core import (
    NOTHING,
    FormatError,
    Index,
    Layout,
    Limits,
    Shape,
    check_header_bytes,
    check_tensor_count,
    checked_layout,
    prefixed,
    quote,
    yield_gil,
)
from .base import Format, Parser, Want
from .manifest import Tile, Tiled
from .pickled_values import MAX_DEPTH
from .pickles import Global, Node, is_small_int, read_pickle
from .shards import INDEX_LIMIT, checked_path
from .torch import checkpoint_index
from .torch_index import TORCH
from .torch_tensors import dtype_named, sizes
from .zips import TAIL_BYTES, ZIP_SIGNATURE, read_directory

DCP_METADATA = ".metadata"
_OF_A_RANK = re.compile(r"__\d+\.metadata")
_UNCONSOLIDATED = re.compile(r"shard-\d+-model-\d+-of-\d+\.safetensors")
_MOST_FIELDS, _FIELD_CHARACTERS = 16, 64
_LEAST_CHUNK_BYTES = 16
"""Each takes more of a pickle than this, unless the memo repeats it."""
_HEAD_BYTES = 4096


def refuse_distributed(names: Collection[str], label: str) -> None:
    """Raise if a folder has these names, which are those of such a checkpoint with no metadata."""
    if any(map(_OF_A_RANK.fullmatch, names)):
        why = (
            "was saved with use_collectives=False, so that each rank has metadata of its own; "
            "load it on the same ranks with FileSystemReader, and save it with collectives"
        )
    elif any(name.endswith(".distcp") for name in names):
        why = f"has no {DCP_METADATA}: its save did not finish, or a copy left out that hidden file"
    elif any(map(_UNCONSOLIDATED.fullmatch, names)):
        why = (
            "has the parts of HuggingFaceStorageWriter(save_distributed=True); save with "
            "enable_consolidation=True, or load it with HuggingFaceStorageReader"
        )
    else:
        return
    raise FormatError(f"{label} is a checkpoint of torch.distributed.checkpoint, but {why}")


class Place(NamedTuple):
    """Where in its file a chunk or a value is."""

    offset: int
    nbytes: int
    key: str | None = None
    """Its name in the safetensors file that starts at `offset`, if it is in one."""


class Item(NamedTuple):
    """A tensor, or another value.

    Attributes:
        name: Its keys and positions in the nested state, joined as in a torch file.
        tensor: Its chunks that are not empty are the tiles. Another value has one tile.
        kind: torch's name for its dtype. None for another value.
        error: Why it cannot be read, as far as the metadata shows.
    """

    name: str
    tensor: Tiled
    kind: str | None = None
    error: str | None = None

    @property
    def is_plain(self) -> bool:
        """Whether it is a tensor of a dtype that NumPy has."""
        return self.kind is not None and dtype_named(self.kind) is not None


@dataclass(slots=True)
class DcpMetadata:
    """What a `.metadata` says.

    Attributes:
        items: By torch's own flat names.
        paths: Where each was in the nested state, if the planner says so.
        least: How many bytes each file must have.
        sections: Where the safetensors start, in each file that has them.
    """

    crc: int
    version: str | None = None
    items: dict[str, Item] = field(default_factory=dict)
    paths: dict[str, tuple[str | int, ...]] | None = None
    places: dict[Tile, Place] = field(default_factory=dict)
    least: dict[str, int] = field(default_factory=dict)
    sections: dict[str, int] = field(default_factory=dict)

    @staticmethod
    def parse(data: memoryview, limits: Limits) -> "DcpMetadata":
        try:
            root = read_pickle(bytes(data), 0, limits).value
            return _Walk(DcpMetadata(zlib.crc32(data)), len(data), limits).run(root)
        except FormatError as error:
            raise prefixed("not valid metadata of torch.distributed.checkpoint", error) from None


def _pairs(value: Any, what: str) -> Iterator[tuple[Any, Any]]:
    if type(value) is not Node:
        raise FormatError(f"its {what} is not a dict")
    for place in range(0, len(value.pairs), 2):
        yield_gil()
        yield value.pairs[place], value.pairs[place + 1]


def _is_a(value: Any, kind: str) -> bool:
    return type(value) is Node and type(value.maker) is Global and value.maker.name == kind


def _fields(value: Any, kind: str) -> dict[str, Any]:
    if not _is_a(value, kind) or type(value.state) is not Node:
        raise FormatError(f"expected an object of the class {kind}")
    pairs = value.state.pairs[: 2 * _MOST_FIELDS]
    named = zip(pairs[::2], pairs[1::2], strict=True)
    return {key: item for key, item in named if type(key) is str and len(key) <= _FIELD_CHARACTERS}


def _covers(shape: Shape, tiles: Sequence[Tile]) -> bool:
    """Whether each position is in exactly one tile, and no tile reaches outside.

    Give each edge a random coordinate. Volumes then add up for every such choice if they cover it,
    and else for about one in 2**64. That takes linear time, which comparing them in pairs does not.
    """
    edges = defaultdict[tuple[int, int], int](lambda: secrets.randbits(70))

    def volume(start: Shape, own: Shape) -> int:
        yield_gil()
        sides = enumerate(zip(start, own, strict=True))
        return math.prod(edges[axis, at + size] - edges[axis, at] for axis, (at, size) in sides)

    return sum(volume(*tile[2:]) for tile in tiles) == volume((0,) * len(shape), shape)


class _Walk:
    """The memo can repeat any part of a pickle, so all that is made from one is counted."""

    def __init__(self, found: DcpMetadata, nbytes: int, limits: Limits) -> None:
        self._found, self._limits = found, limits
        self._chunks_left, self._characters = nbytes // _LEAST_CHUNK_BYTES, 0
        self._stored: dict[str, dict[str, Any]] = defaultdict(dict)
        self._files: dict[str, str] = {}
        self._totals = Counter[str]()

    def _spend(self, characters: int) -> None:
        self._characters += characters
        check_header_bytes(self._limits, self._characters, INDEX_LIMIT, "the names have")

    def _text(self, value: Any, what: str) -> str:
        if type(value) is not str:
            raise FormatError(f"{what} is not a string")
        self._spend(len(value))
        return value

    def _paths(self, planner_data: Any, described: Collection[str]) -> dict[str, Any] | None:
        paths = {}
        for fqn, path in _pairs(planner_data, "paths") if type(planner_data) is Node else ():
            if type(fqn) is str and type(path) is tuple and 0 < len(path) <= MAX_DEPTH:
                if not all(type(key) is str or is_small_int(key) for key in path):
                    return None
                self._spend(len(fqn) + sum(1 + len(str(key)) for key in path))
                paths[fqn] = path
        return paths if all(fqn in paths for fqn in described) else None

    def run(self, root: Any) -> DcpMetadata:
        found, fields, described = self._found, _fields(root, "Metadata"), {}
        for fqn, about in _pairs(fields.get("state_dict_metadata"), "state_dict_metadata"):
            described[self._text(fqn, "a name")] = about
            check_tensor_count(self._limits, len(described))
        for index, info in _pairs(fields.get("storage_data"), "storage_data"):
            own = _fields(index, "MetadataIndex")
            start = None if own.get("offset") is None else sizes(own["offset"])
            self._stored[self._text(own.get("fqn"), "a name")][str(start)] = info
        found.version = fields["version"] if type(fields.get("version")) is str else None
        found.paths = paths = self._paths(fields.get("planner_data"), described)
        names = ["/".join(map(str, paths[fqn])) for fqn in described] if paths else []
        names = names if len(set(names)) == len(described) else list(described)
        for name, (fqn, about) in zip(names, described.items(), strict=True):
            try:
                found.items[fqn] = self._item(name, fqn, about)
            except FormatError as error:
                raise prefixed(quote(name), error) from None
            yield_gil()
        return found

    def _tile(
        self, name: str, fqn: str, start: Shape | None, layout: Layout
    ) -> tuple[Tile, str | None]:
        """A chunk, or with no `start` a value; and the extension that it went through, if any."""
        if (info := self._stored[fqn].pop(str(start), None)) is None:
            raise FormatError(
                "it is in no file" if start is None else f"its chunk at {start} is in no file"
            )
        found, fields = self._found, _fields(info, "_StorageInfo")
        if (path := self._text(fields.get("relative_path"), "its file")) not in self._files:
            self._files[path] = checked_path(name, path)
        file, (offset, nbytes) = self._files[path], sizes([*map(fields.get, ("offset", "length"))])
        extension = None
        if used := fields.get("transform_descriptors"):
            extension = self._text(
                used[0] if type(used) in (list, tuple) else used, "its extension"
            )
        bare = start is not None and extension is None and nbytes == layout.nbytes
        if bare and found.sections.setdefault(file, offset) != offset:
            raise FormatError(f"its chunk at {start} has no room for a header")
        self._spend(len(key := name if start is None else f"{name}@{list(start)}"))
        tile = Tile(file, key, start or (), layout.shape)
        if tile in found.places:
            raise FormatError(f"the name {quote(key)} comes twice")
        found.places[tile] = Place(offset, nbytes, fqn if bare else None)
        self._totals[file] += nbytes  # so a small file cannot stand for many large ranges
        found.least[file] = max(found.least.get(file, 0), offset + nbytes, self._totals[file])
        return tile, extension

    def _item(self, name: str, fqn: str, about: Any) -> Item:
        if _is_a(about, "BytesStorageMetadata"):
            tile, extension = self._tile(name, fqn, None, NOTHING)
            return Item(name, Tiled(NOTHING, (tile,)), None, extension and _through(extension))
        fields = _fields(about, "TensorStorageMetadata")
        match fields.get("properties"), fields.get("chunks"):
            case Node(state=tuple([Global("torch", kind), *_])), list(chunks):
                dtype = dtype_named(kind) or np.dtype(np.uint8)
            case _:
                raise FormatError("its dtype or its chunks are not described")
        self._chunks_left -= len(chunks)
        if self._chunks_left < 0:
            raise FormatError("the pickle refers to the same chunks too many times")
        layout, tiles, error = checked_layout(dtype, sizes(fields.get("size"))), [], None
        for chunk in chunks:
            box = _fields(chunk, "ChunkStorageMetadata")
            start, shape = sizes(box.get("offsets")), sizes(box.get("sizes"))
            if not len(start) == len(shape) == len(layout.shape):
                raise FormatError(f"it has {len(layout.shape)} axes, and a chunk that has not")
            if all(shape):
                tile, extension = self._tile(name, fqn, start, checked_layout(dtype, shape))
                tiles.append(tile)
                error = error or (extension and _through(extension))
            yield_gil()
        bare = [tile.file for tile in tiles if self._found.places[tile].key is not None]
        if len(set(bare)) < len(bare):
            error = "has several chunks in one safetensors file, of which torch kept only one"
        if not _covers(layout.shape, tiles):
            error = f"is {layout.shape}, but its chunks do not cover that exactly"
        return Item(name, Tiled(layout, tuple(sorted(tiles, key=lambda t: t.start))), kind, error)


def _through(extension: str) -> str:
    return (
        f"was saved through the extension {quote(extension)}, which only torch's own "
        "FileSystemReader undoes"
    )


class SavedRange(Format):
    """Parses the torch file in a range of another file. Its value gets the name `root`.

    Its two ends are asked for at once. They hold all of a chunk's header, so that takes one trip.
    """

    name = TORCH
    needs_seeking = True

    def __init__(self, root: str, nbytes: int) -> None:
        self._root, self._nbytes = root, nbytes

    def _parse(self, start: int, end: int, limits: Limits) -> Parser:
        if not ZIP_SIGNATURE.match((yield start, min(4, end - start))):
            raise FormatError("expected a file of torch.save, as the metadata says, but found none")
        members, stop = yield from read_directory(start, end, limits)
        if stop != end:
            raise FormatError(f"expected {end - start:,} bytes, found a file of {stop - start:,}")
        return (yield from checkpoint_index(members, end, limits, (None, "/", self._root)))

    def parse(self, start: int, size: int | None, limits: Limits) -> Parser:
        ends, end = [(start, self._nbytes)], start + self._nbytes
        if self._nbytes > _HEAD_BYTES + TAIL_BYTES:
            ends = [(start, _HEAD_BYTES), (end - TAIL_BYTES, TAIL_BYTES)]
        held = list(zip(ends, map(bytes, (yield ends)), strict=True))

        def known(want: Want) -> bytes | None:
            for (first, nbytes), data in held:
                if 0 <= (at := want[0] - first) <= nbytes - want[1]:
                    return data[at : at + want[1]]
            return None

        parser = self._parse(start, end, limits)
        reply: Any = None
        while True:
            try:
                wanted = parser.send(reply)
            except StopIteration as stop:
                index: Index = stop.value
                return index
            found = list(map(known, wanted if isinstance(wanted, list) else [wanted]))
            if None in found:
                reply = yield wanted
            else:
                reply = found if isinstance(wanted, list) else found[0]
