"""Describes a dataset's files, and joins what they hold into its columns."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import pairwise

from .._core import (
    FormatError,
    TensorSpec,
    Variable,
    is_variable_spec,
    listing,
    no_tensor,
    quote,
    yield_gil,
)
from .._engine import Transfer
from .._formats import Format
from .._io import Access, not_found
from .._runtime import map_bounded, wait_detached
from .describe import NAMELESS, ScannedFile, describe, pair_up
from .files import OPEN_AT_ONCE
from .listing import find_files, is_url
from .log_shards import LogPart, describe_log, describe_shard
from .shards import shards_among
from .table import Column, Segment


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
        if shard.omission is not None:
            raise shard.omission
        for error in shard.errors.values():
            raise error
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
    if shard.stray and shard.omission is not None:
        raise shard.omission
    if name in shard.unreadable:
        raise FormatError(f"{shard.label}: tensor {quote(name)} {shard.unreadable[name]}")
    key, held = name, [*shard.columns, *shard.errors]
    if name not in held:
        held = [each for each in held if each not in shard.spent]
        if len(held) != 1 or shard.omission is not None:
            raise KeyError(no_tensor(shard.label, [name], held, shard.unreadable))
        [key] = held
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
                pair_up(values[place], name, Variable(offsets, text=False), {})
            yield_gil()
    for offsets in ragged.values() if named else ():
        shards.pop(offsets, None)


def _columns(
    shards: dict[str, list[ScannedFile]], ragged: Mapping[str, str], named: bool
) -> list[Column]:
    _pair_all(shards, ragged, named)
    return _named_columns(shards) if named else _all_columns(shards[""])


def _first_offset(shards: Sequence[ScannedFile]) -> tuple[str, int] | None:
    """The log and the offset at which they begin, if they are one run of its rows."""
    runs = [shard.in_log for shard in shards if shard.in_log]
    onward = all((a[0], a[2]) == b[:2] for a, b in pairwise(runs))
    return runs[0][:2] if onward and len(runs) == len(shards) else None


async def scan(
    transfer: Transfer,
    sources: Sequence[str] | dict[str, Sequence[str]],
    access: Access,
    format: Format | None,
    ragged: Mapping[str, str],
    skip_unreadable: bool,
) -> tuple[list[Column], int | None]:
    """The columns; and if they are a run of one log's rows, the offset of the first."""

    async def describe_any(where: str | LogPart) -> ScannedFile:
        if isinstance(where, LogPart):
            return await describe_log(transfer, access, format, where, whole=not skip_unreadable)
        shard = await describe_shard(transfer, access, format, where)
        return shard or await describe(transfer, access, format, where)

    proactor = transfer.proactor
    places = sources if isinstance(sources, dict) else {"": sources}
    files: dict[str, list[str | LogPart]] = {name: [] for name in places}
    for name, each in places.items():
        for listed in await find_files(each, access, proactor):
            files[name] += await shards_among(transfer, access, listed)
    distinct = list(dict.fromkeys(where for each in files.values() for where in each))
    work = partial(map_bounded, describe_any, distinct)
    if any(is_url(each.folder if isinstance(each, LogPart) else each) for each in distinct):
        described = await work(OPEN_AT_ONCE)
    else:
        described = await proactor.on_lane(work, proactor.cores)
    for shard in described if skip_unreadable else ():
        shard.omission = None
    found, shards = dict(zip(distinct, described, strict=True)), {}
    for name, own in files.items():  # a log has no columns until its first batch
        shards[name] = [found[at] for at in own if found[at].columns or isinstance(at, str)]
        if not shards[name]:
            raise not_found(found[own[0]].label, "the log has no rows yet")
    first, *others = set(map(_first_offset, shards.values()))
    named = isinstance(sources, dict)
    columns = await wait_detached(proactor.waiters.submit(_columns, shards, ragged, named))
    return columns, first[1] if first and not others else None
