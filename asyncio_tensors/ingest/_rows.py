"""Checks of tensors against the specs of one row."""

from collections.abc import Collection, Iterable, Mapping
from typing import TypeAlias

from .._core import Array, DType, MismatchError, Shape, TensorSpec, listing, quote
from .._files import checked_specs

SpecsLike: TypeAlias = Iterable[TensorSpec] | Mapping[str, TensorSpec]
Tensors: TypeAlias = dict[str, Array]


def by_name(specs: SpecsLike) -> dict[str, TensorSpec]:
    if not (result := checked_specs(specs)):
        raise ValueError("specs is empty")
    return result


def check_names(specs: Mapping[str, TensorSpec], names: Collection[str]) -> None:
    if len(names) != len(specs) or specs.keys() != set(names):
        raise MismatchError(f"expected the tensors {listing(specs)}, found {listing(names)}")


def count_rows(spec: TensorSpec, dtype: DType, shape: Shape) -> int | None:
    """The length of the batch axis, or None for one row that has no such axis."""
    if dtype == spec.dtype:
        if shape == spec.shape:
            return None
        if shape[1:] == spec.shape:
            return shape[0]
    raise MismatchError(
        f"tensor {quote(spec.name)} is {quote(str(dtype))[1:-1]} {shape}, but expected one or more "
        f"rows of {spec.dtype} {spec.shape}"
    )


def common_count(counts: Mapping[str, int | None]) -> int | None:
    first, *others = counts.values()
    if others.count(first) < len(others):
        found = (f"{quote(n)} has {'no batch axis' if c is None else c}" for n, c in counts.items())
        raise MismatchError(f"the tensors differ in their number of rows: {', '.join(found)}")
    return first
