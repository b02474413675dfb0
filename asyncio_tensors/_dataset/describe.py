"""The columns that one file or checkpoint holds, from its headers."""

import math
from collections.abc import Mapping, Sequence
from contextlib import aclosing
from dataclasses import dataclass, field, replace
from operator import attrgetter

import numpy as np

from .._core import (
    TEXT,
    FormatError,
    LibraryCodec,
    Region,
    StoredTensor,
    TensorSpec,
    Variable,
    c_strides,
    quote,
    stored_shape_of_text,
    variables,
)
from .._engine import Cursor, Transfer, check_tensor
from .._formats import Format
from .._io import (
    Access,
    JoinedSource,
    folder_at,
)
from .._reading import Alike, RecordStream, numbered, read_shard_index
from .._runtime import pace
from .files import identify, opened
from .table import Coded, File, Segment, Unit

NAMELESS = "arr_0"


@dataclass
class ScannedFile:
    """One file, checkpoint or log of a dataset.

    Attributes:
        columns: Each one's row, and its segments.
        errors: Why other tensors cannot be columns.
        stacked: Its rows are npy records.
        record: Its only npy record, as one row.
        unreadable: Why some tensors cannot be read at all.
        omission: The error for a scan that wants all that it holds.
        stray: It has bytes that belong to no tensor, and may be more rows of any column.
        units: Its blobs that have checksums, by offset.
        spent: Tensors that are the offsets of others, and no columns.
        in_log: If it is a run of a log's rows: the folder, and the offsets of the run's ends.
    """

    label: str
    columns: dict[str, tuple[TensorSpec, list[Segment]]] = field(default_factory=dict)
    errors: dict[str, Exception] = field(default_factory=dict)
    stacked: bool = False
    record: tuple[TensorSpec, list[Segment]] | None = None
    unreadable: dict[str, str] = field(default_factory=dict)
    omission: FormatError | None = None
    stray: bool = False
    units: dict[int, Unit] = field(default_factory=dict)
    spent: set[str] = field(default_factory=set)
    in_log: tuple[str, int, int] | None = None


def _has_plain_rows(tensor: StoredTensor) -> bool:
    """Whether each row is one run of bytes, after the row before, as an array holds it."""
    (dtype, shape, _, fortran), strides = tensor.layout, tensor.strides
    if tensor.swapped or strides is None:
        return not tensor.swapped and not (fortran and sum(size > 1 for size in shape) > 1)
    dense = c_strides(shape, dtype.itemsize)
    inner = zip(shape[1:], strides[1:], dense[1:], strict=True)
    return strides[0] >= dense[0] and all(size < 2 or a == b for size, a, b in inner)


def _segment(file: File, tensor: StoredTensor, unit: Unit | None = None) -> Segment:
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
    offset = 0 if coded else tensor.start
    return Segment(file, offset, stride, rows, coded=coded, unit=unit, all_rows=rows)


def _add(shard: ScannedFile, records: RecordStream, file: File, tensor: StoredTensor) -> None:
    layout, blob, unit = tensor.layout, tensor.blob, None
    if tensor.error:
        return
    try:
        row = Region.of(slice(1), layout.shape) if layout.shape else None
        check_tensor(records.source, records.transfer.limits, tensor, None, row)
        if tensor.packed is not None:
            raise FormatError(
                f"{shard.label}: tensor {quote(tensor.name)} is packed as {tensor.packed.name}, "
                "and cannot be a column"
            )
        if not layout.shape:
            raise _scalar(shard, tensor.name)
    except FormatError as error:
        shard.errors[tensor.name] = error
        return
    if blob.checksum is not None and blob.size and not isinstance(blob.codec, LibraryCodec):
        unit = shard.units.setdefault(blob.offset, Unit(file, tensor))
    spec = TensorSpec(tensor.name, layout.dtype, layout.shape[1:])
    shard.columns[tensor.name] = spec, [_segment(file, tensor, unit)]


def _scalar(shard: ScannedFile, name: str) -> FormatError:
    return FormatError(
        f"{shard.label}: tensor {quote(name)} is a scalar, and has no rows; "
        "choose columns with {name: source, ...}"
    )


def pair_up(shard: ScannedFile, name: str, how: Variable, metadata: Mapping[str, str]) -> None:
    """Make one column of varying length from a tensor of values and one of n + 1 offsets."""
    (spec, own), (edge, edges) = shard.columns[name], shard.columns[how.offsets]
    if len(own) != 1 or len(edges) != 1:
        raise FormatError(f"{shard.label}: {quote(name)} and its offsets must each be in one piece")
    [values], [offsets] = own, edges
    count = offsets.rows - 1
    shape, stored_shape = stored_shape_of_text(name, metadata if how.text else {}, count)
    if values.stride != spec.nbytes or not spec.nbytes:
        why = "its values must lie end to end"
    elif (
        edge.dtype.kind not in "iu"
        or edge.shape
        or offsets.stride != edge.nbytes
        or not offsets.rows
    ):
        why = f"{quote(how.offsets)} must be integers, with one axis"
    elif how.text and (spec.dtype != np.uint8 or spec.shape):
        why = "text must be stored as uint8, with one axis"
    elif shape is None or (not count and any(shape)):  # no bytes would bound its other axes
        why = f"the shape {quote(stored_shape)} does not fit its {count:,} strings"
    elif not shape:
        raise _scalar(shard, name)
    else:
        rows, inner = shape[0], shape[1:]
        row = (
            TensorSpec(name, TEXT, inner)
            if how.text
            else TensorSpec(name, spec.dtype, (None, *spec.shape))
        )
        spans = replace(offsets, rows=rows, all_rows=rows, values=values, edge=edge.dtype)
        shard.columns[name] = row, [replace(spans, stride=offsets.stride * math.prod(inner))]
        shard.spent.add(how.offsets)
        return
    raise FormatError(f"{shard.label}: {quote(name)} cannot have rows of varying length: {why}")


async def _pair_marked(shard: ScannedFile, metadata: Mapping[str, str]) -> None:
    """Values that cannot be given their offsets are no column, and nor are those offsets."""
    for name, how in variables(metadata).items():
        if name in shard.columns or name in shard.errors or name in shard.unreadable:
            shard.spent.add(how.offsets)
        if name not in shard.columns:
            continue
        if how.offsets in shard.unreadable:
            shard.unreadable[name] = f"needs {quote(how.offsets)}, which cannot be read"
            del shard.columns[name]
            continue
        try:
            if how.offsets not in shard.columns:
                raise FormatError(
                    f"{shard.label}: the offsets of {quote(name)} are missing: expected the tensor "
                    f"{quote(how.offsets)}"
                )
            pair_up(shard, name, how, metadata)
        except FormatError as error:
            shard.errors[name] = error
            del shard.columns[name]
        await pace()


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
    transfer: Transfer, access: Access, format: Format | None, where: str, *, part: bool = False
) -> ScannedFile:
    """A `part` of a checkpoint may hold values whose offsets are in another."""
    async with opened(transfer, where, access) as source:
        file, shard = await identify(transfer, where, source), ScannedFile(source.label)
        async with aclosing(RecordStream(transfer, source, format)) as records:
            await records.begin()
            if records.repeats:
                await _describe_records(shard, records, file)
            index, manifest = records.index, records.manifest
            shard.unreadable = index.unreadable
            shard.omission, shard.stray = records.omission(), bool(records.stray)
            if records.repeats:
                return shard
            if not isinstance(records.source, JoinedSource):
                for tensor in index.tensors:
                    _add(shard, records, file, tensor)
                    await pace()
                await _pair_marked(shard, {} if part else index.metadata)
                return shard
            if records.format is not None and not records.format.shardable:
                raise FormatError(f"{shard.label}: a split file cannot be a dataset")
            if manifest is None:
                holders = await read_shard_index(transfer, Cursor(source, transfer.pool))
                pieces = {name: [(holder, name)] for name, holder in holders.items()}
            else:
                pieces = {
                    name: [tile[:2] for tile in sorted(each.tiles, key=attrgetter("start"))]
                    for name, each in manifest.tensors.items()
                }
    # A checkpoint's files hold different columns of the same rows, or each rank's rows of one.
    parts: dict[str, ScannedFile] = {}
    for tensor in index.tensors:
        if tensor.error:
            continue
        for holder in (holder for holder, _ in pieces.get(tensor.name, ()) if holder not in parts):
            beside = folder_at(where, access).split()[0].at(holder)
            parts[holder] = await describe(transfer, access, format, beside, part=True)
        _add_pieces(shard, tensor, [(parts[at], key) for at, key in pieces.get(tensor.name, ())])
        await pace()
    await _pair_marked(shard, index.metadata)
    return shard


def _add_pieces(
    shard: ScannedFile, tensor: StoredTensor, pieces: Sequence[tuple[ScannedFile, str]]
) -> None:
    """Add a checkpoint's tensor, given the files and the names of its runs of rows."""
    name, (dtype, shape, _, _), segments = tensor.name, tensor.layout, []
    for part, key in pieces:
        if key in part.errors:
            shard.errors[name] = part.errors[key]
            return
        spec, own = part.columns.get(key, (None, []))
        if spec is not None and (spec.dtype, spec.shape) == (dtype, shape[1:]):
            segments += own
    if shape[:1] == (sum(segment.rows for segment in segments),):
        shard.columns[name] = TensorSpec(name, dtype, shape[1:]), segments
    else:
        shard.errors[name] = FormatError(
            f"{shard.label}: the shards do not hold tensor {quote(name)} in whole rows of {dtype} "
            f"{shape[1:]}; convert the checkpoint to one file"
        )
