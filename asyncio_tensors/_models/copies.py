"""Copies between torch's tensors, with the library's casts in place of torch's. They block."""

from typing import Any

from .._core import Overflow, cast_fault, quote
from .._devices import operand
from .._native import Cast
from .shards import local, pieces


def checked_cast(
    torch: Any, tensor: Any, dtype: Any, overflow: Overflow, label: str, name: str | None
) -> Any:
    """A copy in that dtype, on the same device. Errors give the `label` and the `name`."""
    what = f"{label}: {'a tensor' if name is None else f'tensor {quote(name)}'}"
    result = torch.empty_like(tensor, dtype=dtype)
    own = local(result)
    staged = own if own.is_cpu else torch.empty_like(own, device="cpu")
    source, target = operand(local(tensor).cpu().resolve_conj(), what), operand(staged, what)
    if fault := cast_fault(source.dtype, target.dtype):
        raise TypeError(f"{what} is {source.dtype}, and cannot become {target.dtype}: {fault}")
    cast = Cast(target.dtype, source.dtype, overflow, label, name)
    cast.on_host(target.span.elements(), source.span.elements())
    own.copy_(staged)
    return result


def copy_shard(torch: Any, target: Any, whole: Any, name: str) -> None:
    for box, view in pieces(torch, target, name):
        view.copy_(whole.expand(target.shape)[box])


def same_bits(torch: Any, one: Any, other: Any) -> bool:
    """NaN equals NaN."""
    return one is other or torch.equal(*(t.reshape(-1).view(torch.uint8) for t in (one, other)))
