"""Describes headerless files, whose tensors the caller declares."""

from collections.abc import Sequence
from functools import partial

from .._core import FormatError, TensorSpec, check_tensor_bytes, check_tensor_count
from .._engine import Transfer
from .._io import Access
from .._log import MARKER
from .._reading import with_source_name
from .._runtime import map_bounded, wait_detached
from .files import OPEN_AT_ONCE, identify, opened
from .listing import absolute, find_files, is_pattern, is_url
from .table import Column, Segment


async def _segments(
    transfer: Transfer, access: Access, specs: Sequence[TensorSpec], header: int, where: str
) -> list[Segment]:
    """A file has all the samples of its first tensor, then all of its second, and so on."""
    if not is_url(where):
        where = await wait_detached(transfer.proactor.waiters.submit(absolute, where))
    async with opened(transfer, where, access, plain=True) as source:
        file, size = await identify(transfer, where, source), source.size or 0
    if size < header:
        raise FormatError(f"{file.label} has {size:,} bytes, fewer than a header of {header:,}")
    sample = sum(spec.nbytes for spec in specs)
    count, rest = divmod(size - header, sample)
    if rest:
        raise FormatError(
            f"{file.label} has {size - header:,} bytes{' after its header' * bool(header)}, which "
            f"is no whole number of samples of {sample:,} bytes: {count:,} samples, and {rest:,} "
            "bytes more"
        )
    segments, offset = [], header
    for spec in specs:
        with with_source_name(source):
            check_tensor_bytes(transfer.limits, spec.name, spec.nbytes, verified=True)
        segments.append(Segment(file, offset, spec.nbytes, count))
        offset += count * spec.nbytes
    return segments


async def scan_raw(
    transfer: Transfer,
    groups: Sequence[tuple[Sequence[str], Sequence[TensorSpec]]],
    access: Access,
    header: int,
) -> list[Column]:
    """The columns of raw files. Each group is the shards of some columns."""
    check_tensor_count(transfer.limits, sum(len(specs) for _, specs in groups))
    columns: list[Column] = []
    labels = []
    for places, specs in groups:
        files = []
        for where in places:
            if is_pattern(where):
                [found] = await find_files([where], access, transfer.proactor, logs=False)
                matched = [found.folder + name for name in found.names if not name.endswith(MARKER)]
                files += matched if matched and not found.whole else [where]
            else:
                files.append(where)
        describe = partial(_segments, transfer, access, specs, header)
        shards = await map_bounded(describe, files, OPEN_AT_ONCE)
        columns += map(Column, specs, zip(*shards, strict=True))
        labels.append(shards[0][0].file.label + f" and {len(files) - 1:,} more" * (len(files) > 1))
        if len(columns[-1]) != len(columns[0]):
            raise FormatError(
                f"{labels[-1]} has {len(columns[-1]):,} samples, "
                f"but {labels[0]} has {len(columns[0]):,}"
            )
    return columns
