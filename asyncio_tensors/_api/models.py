"""`load_model`: a file's tensors into a torch module."""

from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple, TypeAlias

import numpy.typing as npt

from .._core import Casts, Limits, listing, quote, require, yield_gil
from .._devices import Operand, operand
from .._runtime import on_calling_thread, pace, wait_or_cancel
from .archive import open_archive
from .devices import DeviceChoice, DeviceLike
from .loading import SourceLike
from .operation import Operation, Progress
from .pool import ProactorPool

Rename: TypeAlias = Mapping[str, str | None] | Callable[[str], str | None] | None


class IncompatibleKeys(NamedTuple):
    """What `load_model` could not match, as `load_state_dict` gives it.

    Attributes:
        missing_keys: The module's names that the source lacks.
        unexpected_keys: The source's names, as it spells them, that the module lacks.
    """

    missing_keys: list[str]
    unexpected_keys: list[str]


@dataclass(eq=False)
class _Weight:
    """One parameter or buffer of a module. A tied one has several names.

    Attributes:
        places: Each module that holds it, with its attribute there.
        expected: Its names in the state dict.
        sources: The source's tensors that fill it.
        new: What takes its place, if it is on `meta` or is to change its device or dtype.
    """

    tensor: Any
    is_buffer: bool
    places: list[tuple[Any, str]] = field(default_factory=list)
    expected: list[str] = field(default_factory=list)
    sources: list[str] = field(default_factory=list)
    new: Any = None

    @property
    def memory(self) -> object:
        """Equal for weights that are tied."""
        local = getattr(self.tensor, "_local_tensor", self.tensor)
        if local.is_meta or not local.numel():
            return self
        return local.device, local.data_ptr(), local.shape, local.stride(), local.dtype


def _weights(torch: Any, module: Any) -> dict[str, _Weight]:
    """By name. A buffer that is not persistent is there too, but is not expected."""
    by_id: dict[int, _Weight] = {}
    named = {}
    for prefix, owner in module.named_modules(remove_duplicate=False):
        for is_buffer, own in enumerate((owner._parameters, owner._buffers)):
            for key, tensor in own.items():
                if tensor is not None:
                    weight = by_id.setdefault(id(tensor), _Weight(tensor, bool(is_buffer)))
                    weight.places.append((owner, key))
                    named[f"{prefix}.{key}" if prefix else key] = weight
        yield_gil()
    for name, tensor in module.state_dict(keep_vars=True).items():  # hooks may change the names
        if id(tensor) in by_id:
            named[name] = by_id[id(tensor)]
            named[name].expected.append(name)
        elif isinstance(tensor, torch.Tensor):
            raise TypeError(
                f"the module computes {quote(name)} for its state dict, so that cannot be filled "
                "in place; use load_state_dict(to_torch(await load_dict(source)))"
            )
    return named


def _renamed(rename: Rename, names: list[str]) -> dict[str, str]:
    """The source's names, by those in the module."""
    sources: dict[str, str] = {}
    for name in names:
        own = rename(name) if callable(rename) else (rename or {}).get(name, name)
        if own is not None and not isinstance(own, str):
            raise TypeError(f"rename gives {quote(own)} for {quote(name)}, not a str or None")
        if own is not None and sources.setdefault(own, name) != name:
            raise ValueError(
                f"rename gives {quote(own)} for {quote(sources[own])} and {quote(name)}"
            )
    return sources


def _match(named: Mapping[str, _Weight], sources: Mapping[str, str]) -> IncompatibleKeys:
    for own, name in sources.items():
        if own in named:
            named[own].sources.append(name)
    weights = dict.fromkeys(named.values())
    filled = {each.memory for each in weights if each.sources}
    missing = [name for each in weights if each.memory not in filled for name in each.expected]
    return IncompatibleKeys(missing, [name for own, name in sources.items() if own not in named])


def _check_keys(label: str, keys: IncompatibleKeys) -> None:
    missing, unexpected = keys
    faults = [f"it lacks {listing(missing)}"] * bool(missing)
    faults += [f"the module lacks {listing(unexpected)}"] * bool(unexpected)
    if faults:
        raise KeyError(
            f"{label} does not fit the module: {'; '.join(faults)}. "
            "To map names, pass rename=; to load the rest, strict=False"
        )


def _check_buffers(label: str, named: Mapping[str, _Weight]) -> None:
    """One that is computed, as a rotary embedding's is, would else hold no values or wrong ones."""
    empty = [n for n, w in named.items() if w.is_buffer and w.tensor.is_meta and not w.sources]
    if empty:
        raise ValueError(
            f"{label} has no values for the buffers {listing(empty)}, which are on the meta "
            "device. Build the module with only its parameters there, as "
            "accelerate.init_empty_weights() does, or assign those buffers first"
        )


def _own_region(name: str, tensor: Any) -> tuple[slice, ...] | None:
    """The part of a DTensor that this rank holds."""
    if not hasattr(tensor, "placements"):
        return None
    if any(placement.is_partial() for placement in tensor.placements):
        raise ValueError(f"{quote(name)} is a DTensor of partial sums, which no file's part fills")
    utilities = require("torch.distributed.tensor._utils", "torch", "a DTensor")
    sizes, starts = utilities.compute_local_shape_and_global_offset(
        tensor.shape, tensor.device_mesh, tensor.placements
    )
    return tuple(slice(start, start + size) for start, size in zip(starts, sizes, strict=True))


def _allocate(torch: Any, weights: list[_Weight], device: Any, dtype: Any, stream: Any) -> None:
    """Make what is to replace weights. The module does not change yet."""
    made: dict[object, Any] = {}
    with ExitStack() as context:
        context.enter_context(torch.no_grad())
        if stream is not None:
            context.enter_context(torch.cuda.stream(stream))
        filled = {each.memory for each in weights if each.sources}
        for weight in weights:
            old, fills = weight.tensor, weight.memory in filled
            casts = dtype and old.is_floating_point() and (fills or not weight.is_buffer)
            home = old.device_mesh.device_type if hasattr(old, "device_mesh") else "cpu"
            wanted = {
                "device": device or (home if old.is_meta else old.device),
                "dtype": dtype if casts else old.dtype,
            }
            if old.is_meta and not fills:
                continue
            if (wanted["device"], wanted["dtype"]) != (old.device, old.dtype):
                if weight.memory not in made:
                    make = partial(torch.empty_like, old) if fills else old.detach().to
                    made[weight.memory] = make(**wanted)
                weight.new = made[weight.memory]
            yield_gil()


def _install(module: Any, weights: list[_Weight]) -> None:
    """Through `_apply`, as `Module.to` does, since RNNs and FSDP must be told of new weights."""
    changed = {id(each.tensor): each for each in weights if each.new is not None}
    attributes = {key: dict(vars(each.tensor)) for key, each in changed.items()}
    module._apply(lambda old: changed[id(old)].new if id(old) in changed else old)
    for key, weight in changed.items():
        (first, name), *tied = weight.places
        tensor = getattr(first, "_buffers" if weight.is_buffer else "_parameters")[name]
        vars(tensor).update(attributes[key] | vars(tensor))
        for owner, name in tied:
            setattr(owner, name, tensor)


def _outs(weights: list[_Weight]) -> dict[str, Operand]:
    outs = {}
    for weight in weights:
        tensor = weight.tensor if weight.new is None else weight.new
        for name in weight.sources:
            local = getattr(tensor, "_local_tensor", tensor)
            outs[name] = operand(local, f"the weight for {quote(name)}", writable=True, cast=True)
    return outs


def _torch_dtype(torch: Any, dtype: npt.DTypeLike | None) -> Any:
    if (casts := Casts.exactly(dtype)) is None:
        return None
    kind = getattr(torch, str(casts.common), None)
    if not getattr(kind, "is_floating_point", False):
        raise TypeError(f"dtype must be one of torch's floating-point types, not {casts.common}")
    return kind


async def load_model(
    module: Any,
    source: SourceLike,
    *,
    rename: Rename = None,
    strict: bool = True,
    device: DeviceLike = None,
    dtype: npt.DTypeLike | None = None,
    headers: Mapping[str, str] | None = None,
    storage_options: Mapping[str, Any] | None = None,
    format: str | None = None,
    limits: Limits | None = None,
    pool: ProactorPool | None = None,
    progress: Progress = None,
) -> IncompatibleKeys:
    """Fill a torch module's parameters and buffers in place, casting to their dtypes.

    Names and shapes are checked before anything is written. Weights on the `meta` device are
    allocated by torch, and replace those only once all is read. Tied weights stay tied, and the
    source needs only one of their names. A DTensor reads only this rank's shard. The source must be
    able to seek; the arguments that are not listed here are those of `load`.

    Args:
        rename: Maps a name in the source to one in the module, or to None to skip that tensor. A
            mapping leaves other names as they are.
        strict: If false, missing and unexpected names are returned, and the rest is loaded.
        device: Where the module is to be. By default weights stay, and `meta` ones go to the CPU.
        dtype: For the floating-point parameters, and such buffers as are loaded.

    Raises:
        KeyError: With `strict`, names are missing or unexpected.
        ValueError: A shape differs, or a buffer is on `meta` and the source lacks it.
    """
    torch = require("torch", "torch", "load_model")
    if not isinstance(module, torch.nn.Module):
        raise TypeError(f"module must be a torch.nn.Module, not {type(module).__name__}")
    if not (rename is None or callable(rename) or isinstance(rename, Mapping)):
        raise TypeError(f"rename must be a mapping or a function, not {type(rename).__name__}")
    kind, choice = _torch_dtype(torch, dtype), DeviceChoice(device)
    opening = partial(open_archive, source, headers=headers, storage_options=storage_options)
    async with (
        opening(format=format, limits=limits, pool=pool) as archive,
        Operation("bytes_read", pool, limits, progress) as operation,
    ):
        label, names = archive._opened().source.label, [*archive.specs, *archive.unreadable]
        named = on_calling_thread(_weights, torch, module)
        await pace()
        keys = _match(named, on_calling_thread(_renamed, rename, names))
        if strict:
            _check_keys(label, keys)
        _check_buffers(label, named)
        weights, regions, packed = list(dict.fromkeys(named.values())), {}, archive.packed
        for weight in weights:
            for name in weight.sources:
                if name in packed:
                    raise ValueError(f"{label}: tensor {quote(name)} is packed as {packed[name]}")
                shape = tuple(weight.tensor.shape)
                if name in archive.specs and archive.specs[name].shape != shape:
                    found = archive.specs[name].shape
                    raise ValueError(f"{label}: tensor {quote(name)} is {found}, expected {shape}")
                if (region := _own_region(name, weight.tensor)) is not None:
                    regions[name] = region
            await pace()
        destination = await choice.open(operation)
        gpu = destination.backend.gpu
        where = torch.device("cpu" if gpu is None else f"cuda:{gpu}") if choice.given else None
        stream = None if gpu is None else on_calling_thread(torch.cuda.current_stream, where)
        waiters = operation.proactor.waiters
        await wait_or_cancel(waiters.submit(_allocate, torch, weights, where, kind, stream))
        outs = _outs(weights)
        await operation.locate(outs.values(), destination if choice.given else None)
        await archive._fill(operation, outs, regions)
    if any(weight.new is not None for weight in weights):
        on_calling_thread(_install, module, weights)
    return keys
