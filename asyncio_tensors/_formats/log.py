"""The JSON files of a `ShardWriter`'s folder, in version 2. docs/log.md describes them."""

import base64
import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from .._core import (
    TEXT,
    FormatError,
    TensorSpec,
    dtype_code,
    is_text,
    is_variable_spec,
    quote,
)
from .base import JSON_FAULTS
from .rows import row_dtype, value_spec

_FORMAT, VERSION = "asyncio_tensors.shards", 2


def _count(value: Any) -> int:
    if type(value) is not int or not 0 <= value < 2**63:
        raise ValueError(f"expected a whole number, found {quote(value)}")
    return value


def _producers(value: Any) -> dict[str, int]:
    return {name: _count(sequence) for name, sequence in value.items()}


def _line(value: object) -> bytes:
    return json.dumps(value).encode() + b"\n"


@dataclass(frozen=True, slots=True)
class Marker:
    """What a folder says of itself.

    Attributes:
        defaults: For a column that was added later, the bytes of its row in shards that lack it.
        first_shard, first_offset: Where the log begins, once retention has removed shards.
        producers: Their last sequence numbers, for when no shard is left.
        inherited: The first offset of each shard that has no journal, by its number.
    """

    version: int = VERSION
    columns: Mapping[str, TensorSpec] = field(default_factory=dict)
    defaults: Mapping[str, bytes] = field(default_factory=dict)
    first_shard: int = 0
    first_offset: int = 0
    producers: Mapping[str, int] = field(default_factory=dict)
    inherited: Mapping[int, int] = field(default_factory=dict)

    def _column(self, spec: TensorSpec) -> dict[str, object]:
        dtype = spec.dtype
        code = "text" if is_text(dtype) else dtype_code(dtype)
        column: dict[str, object] = {"name": spec.name, "dtype": code, "shape": spec.shape}
        if spec.name in self.defaults:
            column["default"] = base64.b64encode(self.defaults[spec.name]).decode()
        return column

    def encode(self) -> bytes:
        return _line(
            {
                "format": _FORMAT,
                "version": VERSION,
                "columns": list(map(self._column, self.columns.values())),
                "first_shard": self.first_shard,
                "first_offset": self.first_offset,
                "producers": self.producers,
                "inherited": list(self.inherited.items()),
            }
        )

    @staticmethod
    def _of(found: Any) -> "Marker":
        columns, defaults = {}, {}
        for each in found["columns"]:
            dtype = TEXT if each["dtype"] == "text" else np.dtype(str(each["dtype"]))
            spec = columns[each["name"]] = TensorSpec(each["name"], dtype, each["shape"])
            if "default" in each:
                data = defaults[spec.name] = base64.b64decode(each["default"], validate=True)
                if (
                    len(data) % value_spec(spec).nbytes
                    if is_variable_spec(spec)
                    else len(data) != spec.nbytes
                ):
                    raise ValueError(f"the default of {quote(spec.name)} does not fit it")
        row_dtype(columns.values())
        return Marker(
            VERSION,
            columns,
            defaults,
            _count(found["first_shard"]),
            _count(found["first_offset"]),
            _producers(found["producers"]),
            {_count(number): _count(offset) for number, offset in found["inherited"]},
        )

    @staticmethod
    def parse(data: bytes, label: str) -> "Marker":
        try:
            found = json.loads(data)
        except JSON_FAULTS:
            found = None
        if not isinstance(found, dict) or found.get("format") != _FORMAT:
            raise FormatError(f"{label} is not the marker of a folder of shards")
        if (version := found.get("version")) not in (1, VERSION):
            raise FormatError(
                f"{label}: the folder has version {quote(version)} of the format, "
                f"but this release knows only versions 1 and {VERSION}"
            )
        try:
            return Marker(1) if version == 1 else Marker._of(found)
        except JSON_FAULTS as error:
            raise FormatError(f"{label} is damaged: {quote(str(error))}") from None


class Start(NamedTuple):
    """A journal's first line: its shard's first offset, and each producer's number before it."""

    offset: int
    producers: Mapping[str, int]

    def encode(self) -> bytes:
        return _line(self._asdict())

    @staticmethod
    def parse(line: bytes) -> "Start | None":
        """The start that a journal's first line gives; None unless the line is whole."""
        try:
            found = json.loads(line[: line.index(b"\n")])
            return Start(_count(found["offset"]), _producers(found["producers"]))
        except JSON_FAULTS:
            return None


class Commit(NamedTuple):
    """One of a journal's further lines.

    Attributes:
        rows: How many the shard has after it.
        crc32: Of the bytes of its rows, and then of its values in each column that has those.
        producers: The last sequence number of those that have a batch in it.
    """

    rows: int
    crc32: int
    producers: Mapping[str, int]

    def encode(self) -> bytes:
        return _line({key: value for key, value in self._asdict().items() if value != {}})


SEAL = _line({"sealed": True})
"""The last line, once the shard is closed."""


def commits(journal: bytes) -> Iterator[tuple[Commit | None, int]]:
    """Each line after the first but the seal, and where it ends. One that is not whole is None."""
    first, *lines = journal.splitlines(keepends=True) or [b""]
    end = len(first)
    for line in lines:
        end += len(line)
        if line != SEAL:
            try:
                found = json.loads(line[: line.index(b"\n")])
                numbers = _count(found["rows"]), _count(found["crc32"])
                commit = Commit(*numbers, _producers(found.get("producers", {})))
            except JSON_FAULTS:
                commit = None
            yield commit, end
