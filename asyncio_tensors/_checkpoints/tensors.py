"""torch's tensors as memory that the engine moves, and new ones that torch itself allocates."""

import sys
from collections import defaultdict
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import replace
from typing import Any
from weakref import WeakValueDictionary

import numpy as np

from .._core import DType, Layout, packed_dtype, packed_type, quote, yield_gil
from .._devices import Operand, is_instance, operand

_FLOAT4, _PACKED_FLOAT4 = "float4_e2m1fn_x2", packed_dtype("F4")
_ALLOCATED = WeakValueDictionary[int, Any]()


def operand_of(value: Any, role: str, *, writable: bool = False, cast: bool = False) -> Operand:
    """As `operand`, but torch's pairs of 4-bit floats are packed bytes."""
    if is_instance(value, "torch", "Tensor") and str(value.dtype) == f"torch.{_FLOAT4}":
        bare = operand(value.detach().view(sys.modules["torch"].uint8), role, writable=writable)
        return replace(bare, array=value, dtype=_PACKED_FLOAT4)
    return operand(value, role, writable=writable, cast=cast)


def copies_in(state: Mapping[Any, Any]) -> list[Any]:
    """The keys of a module's state dict whose memory no tensor outside it has, so no module.

    What an earlier load gave belongs to none, and may be filled again.
    """
    torch, holders, storages = sys.modules["torch"], defaultdict[Any, set[int]](set), {}
    for key, each in state.items():
        if isinstance(each, torch.nn.Parameter):  # with `keep_vars`, it has the module's very own
            return []
        if type(each) is torch.Tensor and each.layout == torch.strided and each.numel():
            base = each if each._base is None else each._base
            if id(each) not in _ALLOCATED and not isinstance(base, torch.nn.Parameter):
                storages[key] = each.untyped_storage()
                holders[storages[key]] |= {id(each), id(base)}
    uses = torch._C._storage_Use_Count  # which counts the Python object of the storage too
    return [key for key, own in storages.items() if uses(own._cdata) <= len(holders[own]) + 1]


def torch_dtype(torch: Any, dtype: DType) -> Any:
    """None if torch has no such type."""
    name = {None: dtype.name, "F4": _FLOAT4}.get(packed_type(dtype), "")
    kind = vars(torch).get(name)
    return kind if isinstance(kind, torch.dtype) and kind.itemsize == dtype.itemsize else None


def numpy_dtype(kind: Any) -> DType | None:
    """The reverse of `torch_dtype`."""
    if (name := str(kind).removeprefix("torch.")) == _FLOAT4:
        return _PACKED_FLOAT4
    try:
        dtype = np.dtype(name)
    except TypeError:
        return None
    return dtype if dtype.itemsize == kind.itemsize else None


def allocate(
    torch: Any, layouts: Mapping[str, Layout], stream: Any, *, pinned: bool
) -> dict[str, Operand]:
    """New tensors on the GPU of `stream`, or on the host with None. This blocks."""
    device, outs = "cpu" if stream is None else stream.device, {}
    with ExitStack() as stack:
        if stream is not None:
            torch.cuda.set_device(device)  # or leaving the stream would start the first GPU
            stack.enter_context(torch.cuda.stream(stream))
        for name, (dtype, shape, _, _) in layouts.items():
            if (kind := torch_dtype(torch, dtype)) is None:
                raise TypeError(f"tensor {quote(name)} has the dtype {dtype}, which torch lacks")
            tensor = torch.empty(shape, dtype=kind, device=device, pin_memory=pinned)
            _ALLOCATED[id(tensor)] = tensor
            outs[name] = operand_of(tensor, f"tensor {quote(name)}", writable=True)
            yield_gil()
    return outs
