"""Gathers a reader's runs into one array, and can give them back if the call is cancelled."""

from .._core import Array, Layout
from .._engine import Destination
from .._reading import Run
from .._runtime import HUGE_PAGE
from .operation import Operation

_FIRST_BYTES = 64 << 20
"""How much is allocated at first, where the source cannot show that it has more."""


class Stack:
    """The result of `read_stack`, as it fills with up to `wanted` rows.

    `most` is how many the source could hold, if that is known.
    """

    def __init__(
        self,
        operation: Operation,
        destination: Destination,
        row: Layout,
        wanted: int,
        most: int | None,
    ) -> None:
        self._operation = operation
        self._destination = destination
        self._row = row
        self._wanted = wanted
        self._first = max(1, _FIRST_BYTES // max(1, row.nbytes)) if most is None else most
        self._array: Array = ()
        self._count = 0
        self._origins: list[tuple[Run, int]] = []

    @property
    def full(self) -> bool:
        return self._count == self._wanted

    async def _copy(self, target: Array, source: Array) -> None:
        own = self._destination.own
        await self._operation.copy(own(target), own(source))

    async def _resize(self, rows: int) -> None:
        layout = Layout(self._row.dtype, (rows, *self._row.shape), rows * self._row.nbytes)
        array = await self._operation.allocate(self._destination, layout)
        if self._count:
            await self._copy(array[: self._count], self._array[: self._count])
        self._array = array

    async def add(self, run: Run) -> int:
        """Copy what is wanted of `run`, and return how many rows that was."""
        count = min(run.count - run.taken, self._wanted - self._count)
        end = self._count + count
        if end > len(self._array):
            await self._resize(min(self._wanted, max(end, self._first, 2 * len(self._array))))
        await self._copy(self._array[self._count : end], run.rows(count))
        self._origins.append((run.without_values(count), self._count))
        self._count = end
        return count

    async def result(self) -> Array:
        unused = (len(self._array) - self._count) * self._row.nbytes
        if unused > HUGE_PAGE:  # which the result would keep alive
            await self._resize(self._count)
        return self._array if len(self._array) == self._count else self._array[: self._count]

    def give_back(self) -> list[Run]:
        """The rows so far, as runs again."""
        for run, start in self._origins:
            rows = self._array[start : start + run.count]
            run.block = rows[0, ...] if run.count == 1 else rows
            run.borrowed = self._array.nbytes > HUGE_PAGE
        return [run for run, _ in self._origins]
