"""Uploads: ranges of files or of memory to a device, through slots of the staging ring."""

import ctypes
import struct
from array import array
from collections.abc import Sequence
from typing import Any, NamedTuple

from .jobs import Job
from .library import INT, INT64, POINTER, declare
from .moves import Extent, Part, Table, read_parts

MOST_SEATS = 64

_new = declare(
    "at_upload_new",
    *(POINTER, POINTER, POINTER, INT64, POINTER, INT64, INT64),
    *(POINTER, INT64, INT64, INT64, POINTER),
)
_outcome = declare("at_upload_outcome", POINTER, POINTER)
_steps = declare("at_upload_steps", INT64, POINTER)
_OUTCOME = struct.Struct("5qP")


class Driver:
    """A device's table of C functions, as device.h describes it.

    With `in_python`, they are callbacks, which lanes stop calling once Python shuts down.
    """

    def __init__(
        self,
        copy: Any,
        record: Any = None,
        wait: Any = None,
        *,
        context: int = 0,
        select: Any = None,
        exchange_capture: Any = None,
        in_python: bool = False,
    ) -> None:
        usable = ctypes.pythonapi.Py_IsInitialized if in_python else None
        self._functions = select, exchange_capture, copy, record, wait, usable
        addresses = [ctypes.cast(each or 0, POINTER).value or 0 for each in self._functions]
        self.table = array("Q", [context, *addresses])


HOST_DRIVER = Driver(declare("at_copy_to_host", INT))


class DriverError(Exception):
    """One of a driver's functions gave this code."""

    def __init__(self, code: int) -> None:
        self.code = code


class Uploads(Table):
    """The table of an upload."""

    def add(
        self, source: Extent, target: int, granule: int, summed: bool, uncached: int = -1
    ) -> None:
        """Copy some bytes, which are not none, to a device's address, in whole granules.

        `uncached` is the source's file, opened with `O_DIRECT`.
        """
        fd, *origin = self._origin(source)
        self.rows.extend((fd, uncached, *origin, target, source.nbytes, granule, summed))
        self.count += 1


class Slots(NamedTuple):
    """What an upload holds.

    Attributes:
        rows: Each slot's address, stream and event. Seat n has rows n and n + `seats`.
        wanted: One C int, which is not 0 while somebody waits for a slot.
    """

    rows: Sequence[tuple[int, int, int]]
    nbytes: int
    seats: int
    wanted: "array[int]"


class Uploaded(NamedTuple):
    """How far a job got, its summed parts, and the seconds that its lanes spent."""

    nbytes: int
    parts: list[Part]
    filling: float
    waiting: float


class UploadJob(Job[Uploaded]):
    """Fills up to `steps` slots with what follows the table's first `skip` bytes.

    After an error or cancellation, its copies may still be running.
    """

    def __init__(self, driver: Driver, pieces: Uploads, skip: int, steps: int, slots: Slots):
        rows = array("Q", [number for row in slots.rows for number in row])
        self._kept = driver, pieces, slots, rows
        device, own, spans, held, wanted = (
            table.buffer_info()[0]
            for table in (driver.table, pieces.rows, pieces.spans, rows, slots.wanted)
        )
        what = own, pieces.count, spans, skip, steps
        where = held, len(slots.rows), slots.nbytes, slots.seats, wanted
        super().__init__(_new(device, *what, *where))
        self.steps: int = _steps(self.handle)

    def result(self) -> Uploaded:
        outcome = ctypes.string_at(_outcome(self.handle), _OUTCOME.size)
        code, filling, waiting, nbytes, count, address = _OUTCOME.unpack(outcome)
        if code:
            raise DriverError(code)
        parts = read_parts(address, count)
        self.check()
        return Uploaded(nbytes, parts, filling / 1e9, waiting / 1e9)
