"""The `device=` and `dtype=` of a call, in torch's terms."""

from typing import Any

import numpy.typing as npt

from .._api import DeviceChoice, DeviceLike, Operation
from .._core import Casts
from .._engine import Destination
from .._runtime import on_calling_thread
from .threads import TorchThread


def torch_dtype(torch: Any, dtype: npt.DTypeLike | None) -> Any:
    if (casts := Casts.exactly(dtype)) is None:
        return None
    kind = getattr(torch, str(casts.common), None)
    if not getattr(kind, "is_floating_point", False):
        raise TypeError(f"dtype must be one of torch's floating-point types, not {casts.common}")
    return kind


class TorchDevice:
    """A `device=` argument, with torch's settings as they are when this is made.

    Attributes:
        name: After `open`, what torch calls the device; None if none was given.
    """

    def __init__(self, torch: Any, device: DeviceLike) -> None:
        self.thread = on_calling_thread(TorchThread, torch)
        self.name: str | None = None
        if self.thread.gpu is not None and device in ("cuda", "auto"):
            device = f"cuda:{self.thread.gpu}"
        self._choice = DeviceChoice(device)

    async def open(self, operation: Operation) -> Destination:
        destination = await self._choice.open(operation)
        if (gpu := destination.backend.gpu) is not None:
            self.thread.select(gpu)
        if self._choice.given:
            self.name = "cpu" if gpu is None else f"cuda:{gpu}"
        return destination
