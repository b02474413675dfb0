"""Which dtype a call asks for each tensor, and what it asks for values out of its range."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from functools import cache
from typing import Any, Literal, TypeAlias, get_args

import numpy as np
import numpy.typing as npt

from .dtypes import DType, TensorSpec, check_name, is_extension, native
from .errors import no_tensor, quote

DTypes: TypeAlias = npt.DTypeLike | Mapping[str, npt.DTypeLike] | None
"""A `dtype=` argument: one dtype, or one for each name."""
Overflow: TypeAlias = Literal["error", "saturate", "allow"]
"""What a cast does with a value that is outside its target's range."""


def checked_overflow(overflow: Overflow) -> Overflow:
    if overflow not in get_args(Overflow):
        raise ValueError(f'overflow must be "error", "saturate" or "allow", not {quote(overflow)}')
    return overflow


@cache
def is_float(dtype: DType) -> bool:
    """Whether it is a real floating-point type, of NumPy or of ml_dtypes."""
    if not is_extension(dtype) or dtype.names is not None:
        return dtype.kind == "f"
    return "float" in dtype.type.__name__


def _is_number(dtype: DType) -> bool:
    return dtype.names is None and (dtype.kind in "biufc" or is_extension(dtype))


def is_complex(dtype: DType) -> bool:
    return dtype.kind == "c" or "complex" in dtype.type.__name__


@cache
def cast_fault(found: DType, wanted: DType) -> str | None:
    """Why values of one dtype cannot become the other, if they cannot."""
    if native(found) == native(wanted):
        return None
    if not (_is_number(found) and _is_number(wanted)):
        return "only numbers are cast"
    if is_complex(found) and not is_complex(wanted):
        return "the imaginary parts would be lost"
    return None if np.can_cast(found, wanted, "unsafe") else "NumPy has no such cast"


def _checked(given: Any) -> DType:
    if type(given).__module__ == "torch":
        given = str(given).removeprefix("torch.")
    if given is None:  # which NumPy would take for float64
        raise TypeError("a tensor's dtype cannot be None; leave its name out")
    dtype: DType = np.dtype(given)
    if not _is_number(dtype):
        raise TypeError(f"dtype must be a type of number, not {dtype}")
    return dtype


@dataclass(frozen=True, slots=True)
class Casts:
    """A checked `dtype=` argument.

    Attributes:
        common: The dtype for all tensors, unless they are given `by_name`.
        floats_only: `common` leaves integers, bools and all else as they are.
    """

    common: DType | None
    by_name: Mapping[str, DType]
    floats_only: bool

    @staticmethod
    def of(dtype: DTypes, *, floats_only: bool) -> "Casts | None":
        if dtype is None:
            return None
        if not isinstance(dtype, Mapping):
            return Casts(_checked(dtype), {}, floats_only)
        for name in dtype:
            check_name(name)
        return Casts(None, {name: _checked(each) for name, each in dtype.items()}, floats_only)

    @staticmethod
    def exactly(dtype: npt.DTypeLike | None) -> "Casts | None":
        """One dtype for every tensor, for a call that does not tell tensors apart by name."""
        if isinstance(dtype, Mapping):
            raise TypeError("this call takes one dtype, not a mapping")
        return Casts.of(dtype, floats_only=False)

    def dtype_of(self, name: str, found: DType, packed: str | None = None) -> DType:
        """The dtype that a tensor is to have. Raises if it cannot be given that."""
        wanted = self.by_name.get(name, self.common)
        if wanted is None:
            return found
        if packed is not None:
            raise TypeError(
                f"tensor {quote(name)} is packed as {packed}, and cannot be cast to {wanted}; "
                "to cast only the others, give their dtypes by name"
            )
        if self.floats_only and self.common is not None and not is_float(found):
            return found
        if fault := cast_fault(found, wanted):
            raise TypeError(f"tensor {quote(name)} is {found}, and cannot become {wanted}: {fault}")
        return wanted

    def spec_of(self, spec: TensorSpec) -> TensorSpec:
        return TensorSpec(spec.name, self.dtype_of(spec.name, spec.dtype), spec.shape)

    def check_names(self, present: Collection[str], label: str) -> None:
        """Raise if it names a tensor that is not there."""
        if unknown := [name for name in self.by_name if name not in present]:
            raise KeyError(no_tensor(label, unknown, present, {}))
