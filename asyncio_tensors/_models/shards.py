"""The part of a DTensor that this rank holds."""

from itertools import pairwise, product
from typing import Any, TypeAlias

from .._core import quote

Box: TypeAlias = tuple[slice, ...]


def local(tensor: Any) -> Any:
    """A DTensor's shard. Any other tensor is its own."""
    return getattr(tensor, "_local_tensor", tensor)


def _runs(positions: Any) -> list[tuple[slice, slice]]:
    """Each stretch of consecutive positions, and where it is among them."""
    breaks = ((positions.diff() != 1).nonzero().flatten() + 1).tolist()
    return [
        (slice(int(positions[start]), int(positions[stop - 1]) + 1), slice(start, stop))
        for start, stop in pairwise([0, *breaks, len(positions)])
        if start < stop
    ]


def pieces(torch: Any, tensor: Any, name: str) -> list[tuple[Box | None, Any]]:
    """Each box of the whole that is held here, with the view that holds it. None is all of it.

    The placements themselves split each axis, since some give a rank several stretches of one.
    """
    if (shard := local(tensor)) is tensor:
        return [(None, tensor)]
    mesh, rank = tensor.device_mesh, tensor.ndim
    if any(placement.is_partial() for placement in tensor.placements):
        raise ValueError(f"{quote(name)} is a DTensor of partial sums, which no file's part fills")
    if (coordinate := mesh.get_coordinate()) is None:
        return []
    axes = [torch.arange(size, device="cpu") for size in tensor.shape]
    for number, placement in enumerate(tensor.placements):
        if hasattr(placement, "dim"):
            axis = placement.dim % rank
            line = axes[axis].reshape([len(axes[axis]) if n == axis else 1 for n in range(rank)])
            parts, _ = placement._split_tensor(line, mesh.size(number), with_padding=False)
            axes[axis] = parts[coordinate[number]].flatten()
    if tuple(map(len, axes)) != shard.shape:
        raise ValueError(
            f"{quote(name)} is a DTensor whose shard is {tuple(shard.shape)}, but its placements "
            f"{tensor.placements} give {tuple(map(len, axes))}"
        )
    return [
        (tuple(whole for whole, _ in box), shard.detach()[tuple(own for _, own in box)])
        for box in product(*map(_runs, axes))
    ]
