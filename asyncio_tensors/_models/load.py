"""The call. Only `rename` and `progress` run on the caller's thread."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, TypeVar

import numpy.typing as npt

from .._api import (
    Archive,
    DeviceLike,
    Operation,
    ProactorPool,
    Progress,
    SourceLike,
    blocking_twin,
    open_archive,
)
from .._core import Limits, Overflow, require
from .._reading import read_saved_dicts
from .._runtime import on_calling_thread, pace, wait_or_cancel, wait_shielded
from .entries import Entries, Rename, renamed
from .finish import IncompatibleKeys
from .placement import TorchDevice, torch_dtype
from .plan import Plan

T = TypeVar("T")

_NAMES_PER_TURN = 1024


async def _renamed(rename: Rename, names: list[str]) -> dict[str, str | None]:
    result: dict[str, str | None] = {}
    for first in range(0, len(names), _NAMES_PER_TURN):
        result |= on_calling_thread(renamed, rename, names[first : first + _NAMES_PER_TURN])
        await pace()
    return result


async def _fill(archive: Archive, operation: Operation, plan: Plan) -> None:
    rounds, meter = plan.rounds(), operation.meter
    if len(rounds) > 1:
        meter.shared, meter.total = True, plan.nbytes
    for reads in rounds:
        outs = {each.name: each.out for each in reads}
        boxes = {each.name: each.box for each in reads if each.box is not None}
        await archive._fill(operation, outs, boxes)


async def load_model(
    module: Any,
    source: SourceLike,
    *,
    rename: Rename = None,
    strict: bool = True,
    device: DeviceLike = None,
    dtype: npt.DTypeLike | None = None,
    overflow: Overflow = "error",
    headers: Mapping[str, str] | None = None,
    storage_options: Mapping[str, Any] | None = None,
    format: str | None = None,
    limits: Limits | None = None,
    pool: ProactorPool | None = None,
    progress: Progress = None,
) -> IncompatibleKeys:
    """Load a torch module as `load_state_dict` does, reading straight into its weights.

    Weights on the `meta` device are allocated by torch, and replace those only once all is read.
    Tied weights stay tied, and the source needs only one of their names. A DTensor reads only this
    rank's shard. The source must be able to seek; the arguments that are not listed here are those
    of `load`.

    torch's `load_state_dict` finishes the load on another thread, with the caller's GPU, streams
    and autograd mode. Layers with no load hook are read before that, so a hook that looks outside
    its own layer may find them loaded. Extra state may be made of tensors, dicts, lists, tuples,
    numbers, strings, bytes and None, in a torch file or a step of `Checkpoints`; elsewhere it must
    be one tensor.

    Args:
        module: A `torch.nn.Module`.
        rename: Maps a name in the source to one in the module, or to None to skip that tensor. A
            mapping leaves other names as they are.
        strict: If false, missing, unexpected and unreadable names are returned, and the rest is
            loaded.
        device: Where the module is to be. By default weights stay, and `meta` ones go to the CPU.
            "cuda" and "auto" mean torch's current GPU.
        dtype: For the floating-point parameters, and such buffers as are loaded.

    Raises:
        KeyError: With `strict`, names are missing or unexpected.
        ValueError: A shape differs, tied weights disagree, a tensor is quantized, or a weight is on
            `meta` and the source lacks it. Or the source is a GGUF model whose weights llama.cpp
            has rearranged; Qwen2 and Qwen3, which it only renames, are loaded.
        FormatError: Extra state cannot be restored exactly; or with `strict`, a tensor cannot be
            read.
    """
    torch = require("torch", "torch", "load_model")
    if not isinstance(module, torch.nn.Module):
        raise TypeError(f"module must be a torch.nn.Module, not {type(module).__name__}")
    if not (rename is None or callable(rename) or isinstance(rename, Mapping)):
        raise TypeError(f"rename must be a mapping or a function, not {type(rename).__name__}")
    kind, target = torch_dtype(torch, dtype), TorchDevice(torch, device)
    thread, operation = target.thread, Operation("bytes_read", pool, limits, progress, overflow)
    waiters, plan = operation.proactor.waiters, None
    opening = partial(open_archive, source, headers=headers, storage_options=storage_options)

    async def in_torch(function: Callable[..., T], *args: Any, **options: Any) -> T:
        return await wait_or_cancel(waiters.submit(thread.run, partial(function, *args, **options)))

    try:
        async with operation:
            async with opening(format=format, limits=limits, pool=pool) as archive:
                destination = await target.open(operation)
                reading = partial(operation.with_transfer, read_saved_dicts, archive._opened())
                entries = await in_torch(Entries, archive, await archive._run(operation, reading))
                names = await _renamed(rename, entries.names)
                await in_torch(entries.choose, names, strict=strict)
                plan = await in_torch(Plan, torch, thread, module, entries, overflow)
                await in_torch(plan.check, strict=strict)
                await in_torch(plan.allocate, target.name, kind)
                outs = (each.out for each in plan.in_place)
                await operation.locate(outs, destination if target.name else None)
                await _fill(archive, operation, plan)
            return await in_torch(plan.finish, strict=strict)
    except BaseException:
        if plan is not None:
            await wait_shielded(waiters.submit(thread.run, plan.undo))
        raise


blocking_load_model = blocking_twin(load_model)
