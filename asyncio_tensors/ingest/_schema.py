"""A log's columns as one `ShardWriter` sees them: its arguments, and what the folder says."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from .._core import (
    Array,
    DType,
    MismatchError,
    Ragged,
    TensorSpec,
    as_variable,
    is_text,
    is_variable,
    is_variable_spec,
    quote,
    quote_path,
    used,
)
from .._formats import row_dtype
from .._log import LogWriter, repeated
from ._columns import SpecsLike, Tensors, by_name, check_names, common_count, fit_rows, row_spec
from ._faults import ColumnsError


class Columns(NamedTuple):
    """Those that batches are checked against, with the bytes of each default.

    Attributes:
        variable: The names of those whose rows vary in size.
    """

    specs: Mapping[str, TensorSpec]
    defaults: Mapping[str, bytes]
    row: DType
    variable: frozenset[str]

    @staticmethod
    def of(specs: Mapping[str, TensorSpec], defaults: Mapping[str, bytes]) -> "Columns":
        row = row_dtype(specs.values()) if specs else np.dtype([])
        variable = frozenset(name for name, spec in specs.items() if is_variable_spec(spec))
        return Columns(specs, defaults, row, variable)

    def take(self, specs: Mapping[str, TensorSpec]) -> bool:
        """Whether rows that have these columns can be stored."""
        return self.specs == {**{name: self.specs[name] for name in self.defaults}, **specs}

    def __str__(self) -> str:
        return ", ".join(f"{quote(s.name)}: {s.dtype} {s.shape}" for s in self.specs.values())


def _default_rows(name: str, value: Any) -> Array:
    """A default, as one row with an axis of rows."""
    if not is_variable(value):
        return np.asarray(value)[None]
    rows = as_variable(name, value)
    if len(rows := rows if isinstance(rows, Ragged) else rows.reshape(-1)) != 1:
        raise ValueError(f"the default of {quote(name)} must be one row")
    return rows


def _default_bytes(spec: TensorSpec, rows: Array) -> bytes:
    if is_text(spec.dtype) and not isinstance(rows, Ragged) and is_text(rows.dtype):
        return str(rows[0]).encode()
    with suppress(TypeError, ValueError):
        if not is_variable_spec(spec):
            values = np.broadcast_to(rows[0], spec.shape)
        else:
            values = used(rows) if isinstance(rows, Ragged) else rows[0]
        cast = values.astype(spec.dtype)
        exact = values.dtype.kind == "f" and cast.dtype.kind not in "biu"
        if cast.shape[1:] == spec.shape[1:] and (exact or np.array_equal(cast, values)):
            return cast.tobytes()
    raise ValueError(f"the default of {quote(spec.name)} does not fit {spec.dtype} {spec.shape}")


class Schema:
    """A batch is checked on the caller's loop, and again in its turn if `columns` has changed."""

    def __init__(self, path: str, specs: SpecsLike | None, defaults: Mapping[str, Any]) -> None:
        self._path, self._declared = path, {} if specs is None else by_name(specs)
        self._default_rows = {name: _default_rows(name, value) for name, value in defaults.items()}
        self.columns = Columns.of({}, {})
        self._known: object = None

    def _with_defaults(self, given: Mapping[str, TensorSpec], kept: Mapping[str, bytes]) -> Columns:
        """These columns, and those that have only a default."""
        specs = dict(given)
        for name, rows in self._default_rows.items():
            specs.setdefault(name, row_spec(name, rows))
        defaults = {n: _default_bytes(specs[n], rows) for n, rows in self._default_rows.items()}
        return Columns.of(specs, {**kept, **defaults})

    def check(self, specs: Mapping[str, TensorSpec], columns: Columns | None = None) -> None:
        """Raise if the folder could store no batch of these rows."""
        columns = columns or self.columns
        if columns.specs and not columns.take(specs):
            has = f"{quote_path(self._path)} has the columns {columns}"
            raise ValueError(f"{has}, but specs has {columns._replace(specs=specs)}")

    def settle(self, writer: LogWriter) -> None:
        """In a turn: take the folder's, which gets those that it lacks and that have a default.

        Another writer may have fixed them, or added one.
        """
        held, declared = writer.marker.columns, self._declared
        if held is self._known or not (held or declared):
            return
        added = {n: s for n, s in declared.items() if n in self._default_rows or not held}
        columns = self._with_defaults({**held, **added, **held}, writer.marker.defaults)
        self.check(declared or held, columns)
        writer.set_columns(columns.specs, columns.defaults)
        self._known = writer.marker.columns
        if columns != self.columns:
            self.columns = columns

    def fit(self, arrays: Tensors) -> tuple[Columns, int]:
        """Check a batch, give its columns the folder's forms, and count its rows."""
        if not arrays:
            raise MismatchError("the batch has no tensors")
        for name, array in arrays.items():
            if not isinstance(array, Ragged) and not array.ndim:
                raise MismatchError(f"tensor {quote(name)} has no axis of rows")
        columns, counts = self.columns, {}
        specs = columns.specs or {name: row_spec(name, array) for name, array in arrays.items()}
        try:
            check_names(specs, {*arrays, *columns.defaults} if columns.defaults else arrays)
            for name, array in arrays.items():
                arrays[name], counts[name] = fit_rows(specs[name], array)
        except MismatchError as error:
            raise ColumnsError(*error.args) from None
        rows = common_count(counts)
        if rows is None:
            raise MismatchError("the batch is one row; it needs a first axis that counts rows")
        if rows and not columns.specs:
            try:
                columns = self._with_defaults(specs, {})
            except ValueError as error:  # a default does not fit
                raise ColumnsError(*error.args) from None
        return columns, rows

    def fits(self, writer: LogWriter, own: Columns, arrays: Tensors) -> bool:
        """In a turn: whether a batch that was checked against `own` can still be stored."""
        if not writer.marker.columns:
            writer.set_columns(own.specs, {})
            self.settle(writer)
        return own is self.columns or self.columns.take({name: own.specs[name] for name in arrays})

    def completed(self, arrays: Tensors, rows: int) -> Tensors:
        """The batch, given the columns that it omits."""
        specs, defaults = self.columns[:2]
        for name in defaults.keys() - arrays.keys() if defaults else ():
            arrays[name] = repeated(specs[name], defaults[name], rows)
        return arrays
