"""A log's marker and the lines of its journals, in version 3, as in docs/specifications.md."""

import base64
import json
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from .._core import TEXT, FormatError, TensorSpec, dtype_code, is_text, is_variable_spec, quote
from .._formats import JSON_FAULTS, row_dtype, value_spec
from .names import rows_name, values_name

FORMAT, VERSION = "asyncio_tensors.shards", 3
SEAL = b'{"sealed": true}\n'
"""A journal's last line, once its shard is closed."""

CHECKED = b'{"check": "'
_BODY_AT = len(CHECKED + b'00000000", ')


def count_of(value: Any) -> int:
    if type(value) is not int or not 0 <= value < 2**63:
        raise ValueError(f"expected a whole number, found {quote(value)}")
    return value


def encode_line(value: Mapping[str, object]) -> bytes:
    """A JSON object whose first key has the CRC-32 of the rest of the line."""
    body = json.dumps(value).encode()[1:] + b"\n"
    return b'%b%08x", %b' % (CHECKED, zlib.crc32(body), body)


def parse_line(line: bytes) -> Any:
    """The reverse of `encode_line`. Raises one of `JSON_FAULTS` unless the line is whole."""
    if line[:_BODY_AT] != b'%b%08x", ' % (CHECKED, zlib.crc32(line[_BODY_AT:])):
        raise ValueError("the line fails its checksum")
    return json.loads(line)


class End(NamedTuple):
    """Where a backup ends. Anything beyond belongs to a copy that has not finished.

    Attributes:
        offset: That of the row after the last.
        journal_bytes: How much of the last shard's journal belongs to it.
    """

    shard: int
    offset: int
    journal_bytes: int


@dataclass(frozen=True, slots=True)
class Marker:
    """What a folder says of itself.

    Attributes:
        id: Random, and the same in every copy of the log.
        defaults: For a column that was added later, the bytes of its row in shards that lack it.
        first_shard, first_offset: Where the log begins, once retention has removed shards.
        inherited: The first offset of each shard that has no journal, by its number.
        producers: A snapshot of them, where an old version has no journal to hold it.
    """

    version: int = VERSION
    id: str | None = None
    columns: Mapping[str, TensorSpec] = field(default_factory=dict)
    defaults: Mapping[str, bytes] = field(default_factory=dict)
    first_shard: int = 0
    first_offset: int = 0
    inherited: Mapping[int, int] = field(default_factory=dict)
    end: End | None = None
    producers: Mapping[str, Any] = field(default_factory=dict)

    def files(self, number: int) -> list[str]:
        """The names of the files that a shard may have for its rows and values."""
        places = [i for i, spec in enumerate(self.columns.values()) if is_variable_spec(spec)]
        return [rows_name(number), *(values_name(number, place) for place in places)]

    def _column(self, spec: TensorSpec) -> dict[str, object]:
        dtype = spec.dtype
        code = "text" if is_text(dtype) else dtype_code(dtype)
        column: dict[str, object] = {"name": spec.name, "dtype": code, "shape": spec.shape}
        if spec.name in self.defaults:
            column["default"] = base64.b64encode(self.defaults[spec.name]).decode()
        return column

    def encode(self) -> bytes:
        return encode_line(
            {
                "format": FORMAT,
                "version": VERSION,
                "id": self.id,
                "columns": list(map(self._column, self.columns.values())),
                "first_shard": self.first_shard,
                "first_offset": self.first_offset,
                "inherited": list(self.inherited.items()),
                **({} if self.end is None else {"end": self.end._asdict()}),
            }
        )

    @staticmethod
    def of(found: Any) -> "Marker":
        """From its JSON. Raises one of `JSON_FAULTS`."""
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
        end = found.get("end")
        return Marker(
            found["version"],
            found.get("id") and str(found["id"]),
            columns,
            defaults,
            count_of(found["first_shard"]),
            count_of(found["first_offset"]),
            {count_of(number): count_of(offset) for number, offset in found["inherited"]},
            None if end is None else End(*(count_of(end[key]) for key in End._fields)),
        )


def marker_json(data: bytes, label: str) -> Any:
    try:
        found = json.loads(data)
    except JSON_FAULTS:
        found = None
    if not isinstance(found, dict) or found.get("format") != FORMAT:
        raise FormatError(f"{label} is not the marker of a folder of shards")
    return found


class Start(NamedTuple):
    """A journal's first line.

    Attributes:
        offset: That of its shard's first row.
        since: The latest journal, up to this one, whose second line is a snapshot of the producers.
        synced: Each line is on the disk before its rows are committed. Only such a journal may
            name producers.
        time: When it was begun, in seconds since 1970.
    """

    offset: int
    since: int
    synced: bool
    time: float

    @staticmethod
    def of(found: Any) -> "Start":
        offset, since = count_of(found["offset"]), count_of(found["since"])
        return Start(offset, since, bool(found["synced"]), float(found["time"]))


class Commit(NamedTuple):
    """One of a journal's further lines. One that only fences producers adds no rows.

    Attributes:
        rows: How many the shard has after it.
        crc32: Of the bytes of its rows, and then of its values in each column that has those.
        batches: For each producer, the first and last number that each batch uses, and its CRC-32.
        owners: The connection that now has each name; empty for none.
    """

    rows: int
    crc32: int
    batches: Mapping[str, Sequence[Sequence[Any]]]
    owners: Mapping[str, str]

    def encode(self) -> bytes:
        fields = zip(self._fields, self, strict=True)
        return encode_line({key: value for key, value in fields if value != {}})

    @staticmethod
    def of(found: Any) -> "Commit":
        batches = {
            name: [
                (count_of(first), count_of(last), count_of(crc) & 0xFFFFFFFF)
                for first, last, crc in own
            ]
            for name, own in found.get("batches", {}).items()
        }
        owners = {name: str(owner) for name, owner in found.get("owners", {}).items()}
        return Commit(count_of(found["rows"]), count_of(found["crc32"]), batches, owners)
