"""A batch's columns as callers give them, and whether they fit the specs of a row."""

from collections.abc import Collection, Iterable, Mapping
from typing import Any, TypeAlias

import numpy as np
from numpy.strings import str_len

from .._api import ProactorPool, inner_pool, to_device
from .._core import (
    TEXT,
    Array,
    DType,
    MismatchError,
    Ragged,
    Shape,
    TensorSpec,
    as_variable,
    check_name,
    is_quick,
    is_text,
    is_variable,
    is_variable_spec,
    listing,
    quote,
    used,
)
from .._devices import operand
from .._writing import checked_specs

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
    raise _not_rows(spec, f"{quote(str(dtype))[1:-1]} {shape}")


def common_count(counts: Mapping[str, int | None]) -> int | None:
    first, *others = counts.values()
    if others.count(first) < len(others):
        found = (f"{quote(n)} has {'no batch axis' if c is None else c}" for n, c in counts.items())
        raise MismatchError(f"the tensors differ in their number of rows: {', '.join(found)}")
    return first


async def on_host(tensors: Mapping[str, Any], pool: ProactorPool | None) -> dict[str, Array]:
    """A batch as NumPy arrays or `Ragged`s of them. Those that are so already are not copied."""
    if not isinstance(tensors, (dict, Mapping)):  # the first is much the quicker
        raise TypeError(f"a batch maps names to arrays; this is a {type(tensors).__name__}")
    arrays = dict(tensors)
    for name, given in arrays.items():
        if type(given) is np.ndarray and type(name) is str:
            continue
        check_name(name)
        value = given
        if isinstance(value, list) and not is_quick(value):
            value = await inner_pool(pool).choose().offload(as_variable, name, value)
        elif is_variable(value):
            value = as_variable(name, value)
        else:
            operand(value, f"batch[{quote(name)}]")  # for an error that gives the name
            value = await to_device(value, None, pool=pool)
        if isinstance(value, Ragged) and type(value.values) is not np.ndarray:
            values = await to_device(used(value), None, pool=pool)
            value = Ragged(values, value.offsets - value.offsets[0])
        arrays[name] = value
    return arrays


def _characters(texts: list[Array]) -> int:
    return sum(int(str_len(each).sum()) for each in texts)


async def text_size(arrays: Mapping[str, Array], pool: ProactorPool | None) -> int:
    """How many characters a batch's strings have. An array's `nbytes` leaves them out."""
    texts = [each for each in arrays.values() if type(each) is np.ndarray and is_text(each.dtype)]
    if not texts:
        return 0
    if all(map(is_quick, texts)):
        return _characters(texts)
    return await inner_pool(pool).choose().offload(_characters, texts)


def row_spec(name: str, rows: Array) -> TensorSpec:
    """The spec of one row of a host array or a `Ragged`."""
    if isinstance(rows, Ragged):
        return TensorSpec(name, rows.values.dtype, (None, *rows.values.shape[1:]))
    if not rows.ndim:
        raise MismatchError(f"tensor {quote(name)} has no axis of rows")
    return TensorSpec(name, TEXT if is_text(rows.dtype) else rows.dtype, rows.shape[1:])


def variable_rows(spec: TensorSpec, value: Array) -> tuple[Array, int | None]:
    """As a `Ragged` or as text with an axis of rows, and their number; None for one without it."""
    one = False
    if not isinstance(value, Ragged):
        if is_text(spec.dtype) and value.dtype.kind in "UT" and value.shape[1:] in ((), (1,)):
            return value.astype(TEXT, copy=False).reshape(-1), len(value) if value.ndim else None
        if spec.shape and value.ndim - len(spec.shape) in (0, 1):
            rows = value[None] if (one := value.ndim == len(spec.shape)) else value
            values = rows.reshape(rows.shape[0] * rows.shape[1], *rows.shape[2:])
            value = Ragged(values, np.arange(len(rows) + 1) * rows.shape[1])
    if isinstance(value, Ragged) and row_spec(spec.name, value) == spec:
        return value, None if one else len(value)
    raise wrong_rows(spec, value)


def fit_rows(spec: TensorSpec, value: Array) -> tuple[Array, int | None]:
    """As `variable_rows`, for any column. One of a fixed shape stays as it is."""
    if is_variable_spec(spec):
        return variable_rows(spec, value)
    if isinstance(value, Ragged):
        raise wrong_rows(spec, value)
    return value, count_rows(spec, value.dtype, value.shape)


def wrong_rows(spec: TensorSpec, value: Array) -> MismatchError:
    if isinstance(value, Ragged):
        found = f"rows of {value.values.dtype} {row_spec('', value).shape}"
    else:
        found = f"{value.dtype} {value.shape}"
    return _not_rows(spec, quote(found)[1:-1])


def _not_rows(spec: TensorSpec, found: str) -> MismatchError:
    expected = f"one or more rows of {spec.dtype} {spec.shape}"
    return MismatchError(f"tensor {quote(spec.name)} is {found}, but expected {expected}")
