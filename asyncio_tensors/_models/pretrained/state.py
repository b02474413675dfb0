"""The state dict that `from_pretrained` takes, whose tensors may still be on their way.

Only the built model knows which dtype each tensor is to have: some layers stay in float32. So
matrices are read in the model's dtype, and one that then proves wrong is read again. Vectors and
scalars are small and often differ, so they are read as stored, and cast once that is known.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from ..._api import Archive, to_torch
from ..._core import FormatError, Overflow, quote, reasons
from ..._devices import Operand, operand
from ..._runtime import Cancelled, Future, all_done, block, block_on, host_empty, job_checkpoint
from ..copies import checked_cast
from ..threads import TorchThread


class _Slice:
    """As a slice of safetensors is to transformers, which calls `[...].to(device=, dtype=)`."""

    def __init__(self, take: Callable[[Any], Any]) -> None:
        self._take = take

    def __getitem__(self, _: object) -> "_Slice":
        return self

    def to(self, device: Any = None, dtype: Any = None) -> Any:
        return self._take(dtype)


class StateDict(dict[str, _Slice]):
    """Its `items`, which transformers asks for once the model is built, first calls `wait`."""

    def __init__(self, slices: dict[str, _Slice], wait: Callable[[], None]) -> None:
        super().__init__(slices)
        self._wait = wait

    def items(self) -> Any:
        self._wait()
        return super().items()


class Tensors:
    """A checkpoint's tensors, on their device. Making this, and taking one, block.

    Each is let go as it is taken, so that those which transformers joins or splits are freed.

    Attributes:
        dtype: The model's; by default, that of the first floating-point tensor.
        outs: What the caller is to fill, before it calls `arrive`.
    """

    def __init__(
        self,
        torch: Any,
        thread: TorchThread,
        archive: Archive,
        device: str,
        dtype: Any,
        overflow: Overflow,
    ) -> None:
        self._torch, self._thread, self._archive = torch, thread, archive
        self._overflow = overflow
        self._arrived: Future[None] = Future()
        self._takes: list[Future[None]] = []
        self.device, self.label = device, archive._opened().source.label
        if archive.unreadable:
            raise FormatError(f"{self.label}: tensor {reasons(archive.unreadable)}")
        self._stored = {name: self._stored_dtype(name) for name in archive.specs}
        order = sorted(self._stored) if archive.format == "safetensors" else self._stored
        floats = (t for t in map(self._stored.__getitem__, order) if t.is_floating_point)
        self.dtype = dtype or next((t for t in floats if t.itemsize > 1), torch.float32)
        self._tensors: dict[str, Any] = {}
        self.outs: dict[str, Operand] = {}
        for name, stored in self._stored.items():
            cast = stored.is_floating_point and len(archive.specs[name].shape) > 1
            tensor = self._tensors[name] = self._empty(name, self.dtype if cast else stored)
            self.outs[name] = operand(tensor, f"tensor {quote(name)}", writable=True, cast=True)
            job_checkpoint()

    def _stored_dtype(self, name: str) -> Any:
        stored = self._archive._tensors[name]
        self._archive._opened().check(stored)
        dtype = stored.layout.dtype.name if stored.packed is None else stored.packed.name
        if not isinstance(kind := getattr(self._torch, dtype, None), self._torch.dtype):
            raise TypeError(f"{self.label}: tensor {quote(name)} is {dtype}, unknown to torch")
        return kind

    def _empty(self, name: str, dtype: Any) -> Any:
        """The library's host memory fills faster than torch's."""
        shape = self._archive.specs[name].shape
        if self.device != "cpu":
            return self._torch.empty(shape, dtype=dtype, device=self.device)
        return to_torch(host_empty(shape, np.dtype(str(dtype).removeprefix("torch."))))

    def _converted(self, name: str, tensor: Any, dtype: Any) -> Any:
        if tensor.dtype == self._stored[name]:
            return checked_cast(self._torch, tensor, dtype, self._overflow, self.label, name)
        out = self._empty(name, dtype)
        return block_on(
            partial(self._archive.read, name, out=out, cast=True, overflow=self._overflow)
        )

    def _take(self, name: str, dtype: Any) -> Any:
        """On a thread of transformers'."""
        self.wait()
        taken: Future[None] = Future()
        self._takes.append(taken)
        try:
            if (tensor := self._tensors.pop(name, None)) is None:
                raise Cancelled
            if dtype in (None, tensor.dtype):
                return tensor
            return self._thread.run(self._converted, name, tensor, dtype)
        finally:
            taken.finish(None)

    def slices(self) -> dict[str, _Slice]:
        return {name: _Slice(partial(self._take, name)) for name in self._stored}

    def wait(self) -> None:
        block(self._arrived)

    def arrive(self) -> None:
        self.outs.clear()
        self._arrived.finish(None)

    def abandon(self) -> None:
        """Whoever waits for a tensor, or comes for one, gets `Cancelled`."""
        if not self._arrived.done:
            self._arrived.fail(Cancelled())

    def free(self) -> None:
        """Drop the rest, and wait for those being taken: after an error, transformers does not."""
        self.outs.clear()
        self._tensors.clear()
        block(all_done(self._takes))
