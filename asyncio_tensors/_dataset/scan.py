"""Reads files' headers, and joins what they hold into a dataset's columns."""

import math
import os
from collections.abc import Mapping, Sequence
from contextlib import aclosing
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np

from .._core import (
    TEXT,
    FormatError,
    Index,
    LibraryCodec,
    Region,
    StoredTensor,
    TensorSpec,
    Variable,
    c_strides,
    is_variable_spec,
    listing,
    no_tensor,
    quote,
    variables,
    yield_gil,
)
from .._engine import Cursor, Transfer, check_tensor
from .._files import (
    Alike,
    Format,
    RecordStream,
    is_row_shard,
    numbered,
    read_shard_index,
    warn_left_out,
)
from .._io import (
    Access,
    JoinedSource,
    sibling_url,
    url_file_name,
)
from .._runtime import map_bounded, pace, wait_detached
from .files import identify, opened
from .listing import find_files, is_url
from .log_shards import LogShards
from .table import Coded, Column, File, Segment

NAMELESS = "arr_0"


@dataclass
class ScannedFile:
    """One file, or one checkpoint, of a dataset.

    Attributes:
        columns: Each one's row, and its segments.
        errors: Why other tensors cannot be columns.
        stacked: Its rows are npy records.
        record: Its only npy record, as one row.
        partial: Its index, if that leaves tensors out.
        spent: Tensors that are the offsets of others, and no columns.
    """

    label: str
    columns: dict[str, tuple[TensorSpec, list[Segment]]] = field(default_factory=dict)
    errors: dict[str, Exception] = field(default_factory=dict)
    stacked: bool = False
    record: tuple[TensorSpec, list[Segment]] | None = None
    partial: Index | None = None
    spent: set[str] = field(default_factory=set)


def _has_plain_rows(tensor: StoredTensor) -> bool:
    """Whether each row is one run of bytes, after the row before, as an array holds it."""
    (dtype, shape, _, fortran), strides = tensor.layout, tensor.strides
    if tensor.swapped or strides is None:
        return not tensor.swapped and not (fortran and sum(size > 1 for size in shape) > 1)
    dense = c_strides(shape, dtype.itemsize)
    inner = zip(shape[1:], strides[1:], dense[1:], strict=True)
    return strides[0] >= dense[0] and all(size < 2 or a == b for size, a, b in inner)


def _segment(file: File, tensor: StoredTensor) -> Segment:
    """A tensor whose first axis runs over rows."""
    layout, codec, coded = tensor.layout, tensor.blob.codec, None
    if isinstance(codec, LibraryCodec):
        closed = tensor.blob._replace(codec=codec._replace(read=None))
        coded = Coded(tensor._replace(blob=closed), codec.rows)
    elif codec is not None or not _has_plain_rows(tensor):
        coded = Coded(tensor)
    rows = layout.shape[0]
    dense = layout.dtype.itemsize * math.prod(layout.shape[1:])
    stride = tensor.strides[0] if tensor.strides and rows and not coded else dense
    return Segment(file, tensor.start, stride, rows, coded=coded)


def _add(shard: ScannedFile, records: RecordStream, file: File, tensor: StoredTensor) -> None:
    layout = tensor.layout
    try:
        row = Region.of(slice(1), layout.shape) if layout.shape and not tensor.error else None
        check_tensor(records.source, records.transfer.limits, tensor, None, row)
        if tensor.packed is not None:
            raise FormatError(
                f"{shard.label}: tensor {quote(tensor.name)} is packed as {tensor.packed.name}, "
                "and cannot be a column"
            )
        if not layout.shape:
            raise FormatError(
                f"{shard.label}: tensor {quote(tensor.name)} is a scalar, and has no rows; "
                "choose columns with {name: source, ...}"
            )
    except FormatError as error:
        shard.errors[tensor.name] = error
    else:
        spec = TensorSpec(tensor.name, layout.dtype, layout.shape[1:])
        shard.columns[tensor.name] = spec, [_segment(file, tensor)]


def pair_up(shard: ScannedFile, name: str, how: Variable) -> None:
    """Make one column of varying length from a tensor of values and one of n + 1 offsets."""
    if name not in shard.columns or how.offsets not in shard.columns:
        return
    (spec, [values]), (edge, [offsets]) = shard.columns[name], shard.columns[how.offsets]
    if values.coded or offsets.coded or values.stride != spec.nbytes or not spec.nbytes:
        why = "its values and offsets must be stored uncompressed and in C order"
    elif (
        edge.dtype.kind not in "iu"
        or edge.shape
        or offsets.stride != edge.nbytes
        or not offsets.rows
    ):
        why = f"{quote(how.offsets)} must be integers, with one axis"
    elif how.text and (spec.dtype != np.uint8 or spec.shape):
        why = "text must be stored as uint8, with one axis"
    else:
        row = (
            TensorSpec(name, TEXT, ())
            if how.text
            else TensorSpec(name, spec.dtype, (None, *spec.shape))
        )
        spans = replace(offsets, rows=offsets.rows - 1, values=values, edge=edge.dtype)
        shard.columns[name] = row, [spans]
        shard.spent.add(how.offsets)
        return
    raise FormatError(f"{shard.label}: {quote(name)} cannot have rows of varying length: {why}")


def _as_rows(file: File, runs: list[Alike]) -> tuple[TensorSpec, list[Segment]]:
    segments = []
    for tensor, count, stride in runs:
        layout = tensor.layout._replace(shape=(1, *tensor.layout.shape))
        one = _segment(file, tensor._replace(layout=layout))
        if one.coded is None:
            segments.append(replace(one, stride=stride if count > 1 else one.stride, rows=count))
        else:
            offsets = range(tensor.start, tensor.start + count * stride, stride)
            segments += [_segment(file, StoredTensor.at(NAMELESS, layout, at)) for at in offsets]
    return TensorSpec(NAMELESS, *runs[0].first.layout[:2]), segments


async def _describe_records(shard: ScannedFile, records: RecordStream, file: File) -> None:
    """Records of one dtype and shape are rows. Otherwise each record is a column."""
    runs: list[Alike] = []
    while run := await records.skip_run():
        if runs and (runs[-1].first.layout, runs[-1].stride) == (run.first.layout, run.stride):
            runs[-1] = runs[-1]._replace(number=runs[-1].number + run.number)
        else:
            runs.append(run)
            records.check_count(len(runs))
    total, first = sum(run.number for run in runs), runs[0].first
    if total == 1:
        shard.record = _as_rows(file, runs)
    elif all(run.first.layout[:2] == first.layout[:2] for run in runs):
        records.check(first)
        shard.columns[NAMELESS], shard.stacked = _as_rows(file, runs), True
        return
    records.check_count(total)
    for tensor in numbered(runs):
        _add(shard, records, file, tensor)
        await pace()


async def describe(
    transfer: Transfer, access: Access, format: Format | None, logs: LogShards, where: str
) -> ScannedFile | None:
    """What one file holds; or None for a log's shard that retention has just removed."""
    if is_row_shard(url_file_name(where) if is_url(where) else where):
        try:
            if found := await logs.describe(where):
                return ScannedFile(*found)
        except FileNotFoundError:
            if await logs.was_removed(where):
                return None
            raise
    return await _describe_file(transfer, access, format, where)


async def _describe_file(
    transfer: Transfer, access: Access, format: Format | None, where: str
) -> ScannedFile:
    async with opened(transfer, where, access) as source:
        file, shard = await identify(transfer, where, source), ScannedFile(source.label)
        async with aclosing(RecordStream(transfer, source, format)) as records:
            await records.begin()
            shard.partial = records.index if records.index.left_out else None
            if records.repeats:
                await _describe_records(shard, records, file)
                return shard
            if not isinstance(records.source, JoinedSource):
                for tensor in records.index.tensors:
                    _add(shard, records, file, tensor)
                    await pace()
                for name, how in variables(records.index.metadata).items():
                    pair_up(shard, name, how)
                return shard
            if records.format is not None and not records.format.shardable:
                raise FormatError(f"{shard.label}: a split file cannot be a dataset")
            holders = await read_shard_index(transfer, Cursor(source, transfer.pool))
    # A checkpoint's files hold different columns of the same rows.
    parts: dict[str, ScannedFile] = {}
    for column, holder in holders.items():
        if holder not in parts:
            beside = os.path.join(os.path.dirname(where), holder)
            beside = sibling_url(where, holder) if is_url(where) else beside
            parts[holder] = await _describe_file(transfer, access, format, beside)
        if column in parts[holder].errors:
            shard.errors[column] = parts[holder].errors[column]
        elif column in parts[holder].columns:
            shard.columns[column] = parts[holder].columns[column]
        else:
            why = records.index.unreadable.get(column, "is no longer in its shard")
            shard.errors[column] = FormatError(f"{shard.label}: tensor {quote(column)} {why}")
    return shard


_OPEN_AT_ONCE = 8


def _rows(segments: Sequence[Segment]) -> int:
    return sum(segment.rows for segment in segments)


def _settle_records(shards: Sequence[ScannedFile]) -> None:
    """Among files that have a record to a row, a file of one record has one row."""
    stacked = next((shard.columns[NAMELESS][0] for shard in shards if shard.stacked), None)
    for shard in shards:
        if shard.record is not None and shard.record[0] == stacked:
            shard.columns, shard.errors = {NAMELESS: shard.record}, {}


def _join(name: str, shards: Sequence[ScannedFile], keys: Sequence[str]) -> Column:
    """The column that is called `keys[i]` in `shards[i]`."""
    segments: list[Segment] = []
    first = shards[0].columns[keys[0]][0]
    for shard, key in zip(shards, keys, strict=True):
        spec, own = shard.columns[key]
        if (spec.dtype, spec.shape) != (first.dtype, first.shape):
            raise FormatError(
                f"{shard.label}: the rows of {quote(key)} are {spec.dtype} {spec.shape}, but in "
                f"{shards[0].label} they are {first.dtype} {first.shape}; if these files are "
                "columns rather than shards, pass {name: file, ...}"
            )
        if own and segments and own[0].edge != segments[0].edge:
            raise FormatError(f"{shard.label}: the offsets of {quote(key)} have another dtype")
        segments += own
        yield_gil()
    return Column(TensorSpec(name, first.dtype, first.shape), segments)


def _all_columns(shards: Sequence[ScannedFile]) -> list[Column]:
    _settle_records(shards)
    for shard in shards:
        shard.columns = {n: each for n, each in shard.columns.items() if n not in shard.spent}
    names = shards[0].columns.keys()
    for shard in shards:
        for error in shard.errors.values():
            raise error
        if shard.partial is not None:
            warn_left_out(shard.label, shard.partial)
        if not shard.columns:
            raise FormatError(f"{shard.label} has no tensors")
        if shard.columns.keys() != names:
            raise FormatError(
                f"{shard.label} has the columns {listing(shard.columns)}, "
                f"but {shards[0].label} has {listing(names)}"
            )
        (first, count), *others = ((key, _rows(own)) for key, (_, own) in shard.columns.items())
        for name, rows in others:
            if rows != count:
                raise FormatError(
                    f"{shard.label}: column {quote(name)} has {rows:,} rows, "
                    f"but {quote(first)} has {count:,}; to choose columns, pass {{name: file, ...}}"
                )
        yield_gil()
    return [_join(name, shards, [name] * len(shards)) for name in names]


def _key_of(name: str, shard: ScannedFile) -> str:
    held = [*shard.columns, *shard.errors]
    left_out = shard.partial.left_out if shard.partial else {}
    if name not in held and (len(held) != 1 or name in left_out):
        raise KeyError(no_tensor(shard.label, [name], held, left_out))
    key = name if name in held else held[0]
    if key in shard.errors:
        raise shard.errors[key]
    return key


def _named_columns(sources: Mapping[str, Sequence[ScannedFile]]) -> list[Column]:
    columns: list[Column] = []
    for name, shards in sources.items():
        _settle_records(shards)
        columns.append(_join(name, shards, [_key_of(name, shard) for shard in shards]))
        if len(columns[-1]) != len(columns[0]):
            more = f" and {len(shards) - 1:,} more" if len(shards) > 1 else ""
            raise FormatError(
                f"column {quote(name)}, from {shards[0].label}{more}, has {len(columns[-1]):,} "
                f"rows, but {quote(columns[0].spec.name)} has {len(columns[0]):,}"
            )
    return columns


def _pair_all(shards: dict[str, list[ScannedFile]], ragged: Mapping[str, str], named: bool) -> None:
    """Where the sources are `named`, values and offsets may be two of them."""
    for name, offsets in ragged.items():
        if named and name not in shards:
            raise KeyError(f"ragged names {quote(name)}, but the columns are {listing(shards)}")
        values = shards[name if named else ""]
        edges = shards[offsets] if named and offsets in shards else values
        if len(edges) != len(values):
            raise FormatError(
                f"{quote(name)} has {len(values):,} files, but {quote(offsets)} has {len(edges):,}"
            )
        for place, (shard, other) in enumerate(zip(values, edges, strict=True)):
            columns = {} if named else dict(shard.columns)
            for key, holder in ((name, shard), (offsets, other)):
                if (found := _key_of(key, holder)) != key and edges is values:
                    raise KeyError(no_tensor(holder.label, [key], [found], {}))
                columns[key] = holder.columns[found]
            values[place] = replace(shard, columns=columns, spent=set(shard.spent))
            if not is_variable_spec(columns[name][0]):
                pair_up(values[place], name, Variable(offsets, text=False))
            yield_gil()
    for offsets in ragged.values() if named else ():
        shards.pop(offsets, None)


def _columns(
    shards: dict[str, list[ScannedFile]], ragged: Mapping[str, str], named: bool
) -> list[Column]:
    _pair_all(shards, ragged, named)
    return _named_columns(shards) if named else _all_columns(shards[""])


async def scan(
    transfer: Transfer,
    sources: Sequence[str] | dict[str, Sequence[str]],
    access: Access,
    format: Format | None,
    ragged: Mapping[str, str],
) -> list[Column]:
    proactor = transfer.proactor
    places = sources if isinstance(sources, dict) else {"": sources}
    files = {name: await find_files(each, access, proactor) for name, each in places.items()}
    distinct = list(dict.fromkeys(where for each in files.values() for where in each))
    work = partial(
        map_bounded,
        partial(describe, transfer, access, format, LogShards(transfer, access, format)),
        distinct,
    )
    if any(map(is_url, distinct)):
        described = await work(_OPEN_AT_ONCE)
    else:
        described = await proactor.on_lane(work, proactor.cores)
    found = dict(zip(distinct, described, strict=True))
    shards = {name: [s for where in each if (s := found[where])] for name, each in files.items()}
    if not all(shards.values()):
        raise FormatError("retention has removed all the shards during the scan")
    named = isinstance(sources, dict)
    return await wait_detached(proactor.waiters.submit(_columns, shards, ragged, named))
