"""`save`."""

from collections.abc import Mapping
from typing import Any, TypeAlias

from .._core.dtypes import Array
from .._core.limits import Limits
from .._core.text import quote
from .._devices.operands import Operand, operand
from .._formats import NPY, SAFETENSORS, by_name, by_suffix
from .._formats.base import Format
from .._runtime.homes import current_home
from .._runtime.tasks import join
from .._streams.base import Sink
from .._streams.opener import Opener
from .._streams.remote import Access
from .._streams.resolve import resolve_target
from .._transfer.context import Transfer
from .._transfer.placement import await_producers
from .._transfer.saving import plan_file
from .._transfer.write import write_plan
from .call import Call
from .load import named_operands
from .pool import ProactorPool
from .progress import Progress

TargetLike: TypeAlias = object
"""A path, a writable buffer, a binary file, a socket, or a byte stream."""

_PLAN_INLINE_TENSORS = 32


def chosen_format(name: str | None, opener: Opener[Sink], *, named: bool) -> Format:
    if name is not None:
        return by_name(name)
    return by_suffix(opener.name) or (SAFETENSORS if named else NPY)


def checked_metadata(metadata: Mapping[str, str] | None) -> dict[str, str]:
    if metadata is not None and not isinstance(metadata, Mapping):
        raise TypeError(f"metadata must be a mapping, not {type(metadata).__name__}")
    for key, value in (metadata or {}).items():
        if not isinstance(key, str) or not isinstance(value, str):
            raise TypeError(f"metadata maps str to str, not {quote(key)} to {quote(value)}")
    return dict(metadata or {})


async def _write_file(
    transfer: Transfer,
    opener: Opener[Sink],
    format: Format,
    operands: Mapping[str, Operand],
    metadata: Mapping[str, str],
    opened: list[Sink],
) -> None:
    if len(operands) <= _PLAN_INLINE_TENSORS:
        plan = plan_file(format, operands, metadata)
    else:
        plan = await join(transfer.proactor.workers.submit(plan_file, format, operands, metadata))
    transfer.meter.expect(sum(each.span.nbytes for each in operands.values()))
    sink = await opener.open(transfer.proactor)
    opened.append(sink)
    await sink.reserve(plan.nbytes)
    await await_producers(transfer, list(operands.values()))
    await write_plan(transfer, sink, plan, transfer.meter.add)
    await sink.flush()


async def save(
    target: TargetLike,
    data: Array | Mapping[str, Array],
    *,
    metadata: Mapping[str, str] | None = None,
    durable: bool = False,
    storage_options: Mapping[str, Any] | None = None,
    format: str | None = None,
    limits: Limits | None = None,
    pool: ProactorPool | None = None,
    progress: Progress = None,
) -> None:
    """Write an array, or a mapping of names to arrays.

    The format is `format`, else that of the target's suffix, else npy for an array and
    safetensors for a mapping. A regular file is replaced in one step, so whatever fails, it is the
    old file or the new one. Do not change the arrays until this returns.

    Args:
        durable: Also wait until the file and its folder entry are on the disk.
    """
    opener = resolve_target(target, Access(None, storage_options), durable=durable)
    named = isinstance(data, Mapping)
    chosen, metadata = chosen_format(format, opener, named=named), checked_metadata(metadata)
    if named:
        operands = await named_operands(data, "data", writable=False)
    else:
        operands = {"arr_0": operand(data, "data")}
    if chosen.repeats and (not operands or any(n != f"arr_{i}" for i, n in enumerate(operands))):
        raise ValueError(
            f'{chosen.name} cannot store names; for a mapping, use format="safetensors"'
        )
    opened: list[Sink] = []
    async with Call("bytes_written", pool, limits, progress) as call:
        await call.locate(operands.values())
        try:
            work = call.bound(_write_file, opener, chosen, operands, metadata, opened)
            await call.run(work, tied=opener.tied)
            call.report()
            await current_home().checkpoint()  # the last moment at which the old file can be kept
            await opened[0].commit()
        finally:
            for sink in opened:
                await sink.aclose()
