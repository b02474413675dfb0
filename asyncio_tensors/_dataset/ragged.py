"""Rows of varying length. Where each starts and stops is gathered first, and then its values."""

from collections.abc import Iterator, Sequence

import numpy as np

from .._core import Array, FormatError, HostArray, Ragged, decode_text, is_text, offsets_of, quote
from .._native import RowOrder
from .._runtime import host_empty
from .table import Column, Indices


class RaggedRows:
    """One such column of a read, given each batch's `spans`.

    Attributes:
        values: The column of its values.
        firsts: The number in that of each row's first value.
        order, blocks, bounds: Those of the gather that reads them.
    """

    def __init__(self, column: Column, rows: Indices, spans: Sequence[HostArray]) -> None:
        assert column.values is not None
        self._column, self.values = column, column.values
        edges, size = np.concatenate(spans).astype(np.int64, copy=False), len(spans[0])
        starts, stops, lengths = edges[:, 0], edges[:, -1], np.diff(edges)
        which = np.searchsorted(column.starts, rows, "right") - 1
        falling = (edges[:, 1:] < edges[:, :-1]).any(axis=1)
        if (wrong := (starts < 0) | falling | (stops > column.value_counts[which])).any():
            raise self._damaged(which[wrong.argmax()], "its offsets are wrong")
        self.firsts, self.bounds = column.value_starts[which] + starts, offsets_of(stops - starts)
        self.order = RowOrder(len(rows), size, range(0, len(rows), size), ids=self.firsts)
        offsets = [offsets_of(lengths[at : at + size].reshape(-1)) for at in self.order.starts]
        spec = self.values.spec
        self.blocks = [host_empty((int(each[-1]), *spec.shape), spec.dtype) for each in offsets]
        self._batches = zip(self.blocks, offsets, map(len, spans), which[::size], strict=True)

    def _damaged(self, segment: int, why: object) -> FormatError:
        label, name = self._column.segments[segment].file.label, quote(self._column.spec.name)
        return FormatError(f"{label}: column {name} is damaged: {why}")

    def results(self) -> Iterator[Array]:
        """That of each batch, once its values have been read."""
        spec = self._column.spec
        for values, offsets, count, segment in self._batches:
            rows = Ragged(values, offsets)
            try:
                yield decode_text(rows).reshape(count, *spec.shape) if is_text(spec.dtype) else rows
            except ValueError as error:
                raise self._damaged(segment, error) from None
