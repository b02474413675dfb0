"""What `assert_close` and golden files take, brought to the host."""

import sys
from dataclasses import dataclass
from typing import Any

import numpy as np

from .._api import to_device
from .._core import HostArray, Ragged, Shape, is_text, used
from .._devices import check_no_objects, is_instance, operand
from .._runtime import block_on


@dataclass(frozen=True)
class Sparse:
    """A sparse tensor of any layout. It may be far too large to be made dense.

    Attributes:
        indices: A row for each element that is not zero, with a column for each axis.
        values: Those elements.
    """

    shape: Shape
    indices: HostArray
    values: HostArray

    def dense(self) -> HostArray:
        array = np.zeros(self.shape, self.values.dtype)
        array[tuple(self.indices.T)] = self.values
        return array


def aligned(one: Sparse, other: Sparse) -> tuple[HostArray, HostArray, HostArray]:
    """The indices at which either is not zero, and the values of each there."""
    both = np.concatenate([one.indices, other.indices])
    indices, places = np.unique(both, axis=0, return_inverse=True)
    ones, others = (np.zeros(len(indices), each.values.dtype) for each in (one, other))
    ones[places[: len(one.values)]], others[places[len(one.values) :]] = one.values, other.values
    return indices, ones, others


def is_literal(value: object) -> bool:
    """Whether no array can stand for it. Random generators' states have integers of 128 bits."""
    if type(value) is int:
        return not -(1 << 63) <= value < 1 << 64
    return value is None or isinstance(value, str) or type(value) is bytes


def _array(given: Any, role: str) -> HostArray:
    if isinstance(given, np.ndarray) and is_text(given.dtype):
        return given
    if is_instance(given, "torch", "Tensor"):
        given = given.detach().resolve_conj().resolve_neg()
        if str(given.dtype) == "torch.float4_e2m1fn_x2":  # as the library's own arrays hold it
            given = given.view(sys.modules["torch"].uint8)
    check_no_objects(operand(given, role).dtype, role)
    if isinstance(given, (np.ndarray, np.generic, int, float, complex)):
        return np.asarray(given)
    array: HostArray = block_on(to_device, given, None)
    return array


def _sparse(tensor: Any, role: str) -> Sparse | HostArray:
    if not tensor.ndim:
        return _array(tensor.to_dense(), role)
    entries = (tensor if tensor.is_sparse else tensor.to_sparse_coo()).coalesce()
    blocks = _array(entries.values(), role)  # of a hybrid tensor, each is an array
    which, *within = kept = np.nonzero(blocks != 0)
    indices = np.stack([*_array(entries.indices(), role)[:, which], *within], axis=1)
    return Sparse(tuple(tensor.shape), indices, blocks[kept])


def on_host(given: Any, role: str) -> HostArray | Ragged | Sparse:
    """`role` is what errors call it. This blocks."""
    if isinstance(given, Sparse):
        return given
    if isinstance(given, Ragged):
        return Ragged(_array(used(given), role), given.offsets - given.offsets[0])
    if is_instance(given, "torch", "Tensor") and str(given.layout).startswith("torch.sparse"):
        return _sparse(given.detach(), role)
    return _array(given, role)
