"""Joins what files hold into a dataset's columns."""

from collections import deque
from collections.abc import Mapping, Sequence

from ..._core.errors import FormatError
from ..._core.limits import check_tensor_bytes, check_tensor_count
from ..._core.spec import TensorSpec
from ..._core.text import listing, quote
from ..._formats.base import Format
from ..._runtime.pacing import Pacer
from ..._runtime.tasks import together, wait
from ..._streams.remote import Access
from ..._transfer.context import Transfer
from ..._transfer.headers import blame
from ..._transfer.rows.table import Column, Segment
from .describe import NAMELESS, Shard, describe, identify, opened
from .listing import absolute, find_files, is_url

_OPEN_AT_ONCE = 8


def _rows(segments: Sequence[Segment]) -> int:
    return sum(segment.rows for segment in segments)


def _settle_records(shards: Sequence[Shard]) -> None:
    """Among files that have a record to a row, a file of one record has one row."""
    stacked = next((shard.columns[NAMELESS][0] for shard in shards if shard.stacked), None)
    for shard in shards:
        if shard.record is not None and shard.record[0] == stacked:
            shard.columns, shard.refusals = {NAMELESS: shard.record}, {}


def _join(name: str, shards: Sequence[Shard], keys: Sequence[str]) -> Column:
    """The column that is called `keys[i]` in `shards[i]`."""
    segments, pacer = [], Pacer()
    first = shards[0].columns[keys[0]][0]
    for shard, key in zip(shards, keys, strict=True):
        spec, own = shard.columns[key]
        if (spec.dtype, spec.shape) != (first.dtype, first.shape):
            raise FormatError(
                f"{shard.label}: the rows of {quote(key)} are {spec.dtype} {spec.shape}, but in "
                f"{shards[0].label} they are {first.dtype} {first.shape}; if these files are "
                "columns rather than shards, pass {name: file, ...}"
            )
        segments += own
        pacer.breathe()
    return Column(TensorSpec(name, first.dtype, first.shape), segments)


def _all_columns(shards: Sequence[Shard]) -> list[Column]:
    _settle_records(shards)
    names, pacer = shards[0].columns.keys(), Pacer()
    for shard in shards:
        for refusal in shard.refusals.values():
            raise refusal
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
        pacer.breathe()
    return [_join(name, shards, [name] * len(shards)) for name in names]


def _key_of(name: str, shard: Shard) -> str:
    held = [*shard.columns, *shard.refusals]
    if name not in held and len(held) != 1:
        raise KeyError(f"{shard.label} has no tensor {quote(name)}; it has {listing(held)}")
    key = name if name in held else held[0]
    if key in shard.refusals:
        raise shard.refusals[key]
    return key


def _named_columns(sources: Mapping[str, Sequence[Shard]]) -> list[Column]:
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


async def scan(
    transfer: Transfer,
    sources: Sequence[str] | dict[str, Sequence[str]],
    access: Access,
    format: Format | None,
) -> list[Column]:
    proactor = transfer.proactor
    places = sources if isinstance(sources, dict) else {"": sources}
    files = {name: await find_files(each, access, proactor) for name, each in places.items()}
    waiting = deque(dict.fromkeys(where for each in files.values() for where in each))
    found: dict[str, Shard] = {}

    async def work() -> None:
        while waiting:
            where = waiting.popleft()
            found[where] = await describe(transfer, where, access, format)

    await together([work] * min(len(waiting), _OPEN_AT_ONCE))
    shards = {name: [found[where] for where in each] for name, each in files.items()}
    if isinstance(sources, dict):
        return await wait(proactor.waiters.submit(_named_columns, shards))
    return await wait(proactor.waiters.submit(_all_columns, shards[""]))


async def scan_raw(
    transfer: Transfer, files: Sequence[tuple[str, Sequence[TensorSpec]]], access: Access
) -> list[Column]:
    """Each file has all the samples of its first tensor, then all of its second, and so on."""
    columns: list[Column] = []
    for where, specs in files:
        if not is_url(where):
            where = await wait(transfer.proactor.waiters.submit(absolute, where))
        async with opened(transfer, where, access, plain=True) as source:
            file, size = await identify(transfer, where, source), source.size or 0
        sample = sum(spec.nbytes for spec in specs)
        count, rest = divmod(size, sample)
        if rest:
            raise FormatError(
                f"{file.label} has {size:,} bytes, which is no whole number of samples of "
                f"{sample:,} bytes: {count:,} samples, and {rest:,} bytes more"
            )
        if not columns:
            first = file
        elif count != len(columns[0]):
            raise FormatError(
                f"{file.label} has {count:,} samples, but {first.label} has {len(columns[0]):,}"
            )
        offset = 0
        for spec in specs:
            with blame(source):
                check_tensor_count(transfer.limits, len(columns) + 1)
                check_tensor_bytes(transfer.limits, spec.name, spec.nbytes, verified=True)
            columns.append(Column(spec, [Segment(file, offset, spec.nbytes, count)]))
            offset += count * spec.nbytes
    return columns
