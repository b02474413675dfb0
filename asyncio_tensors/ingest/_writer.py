"""The library's writer over a wire."""

from functools import lru_cache, partial

import numpy as np

from .._api.call import Call
from .._api.pool import ProactorPool
from .._api.targets import Target
from .._api.writer import Writer
from .._core.dtypes import Array, DType, Shape
from .._core.spec import TensorSpec
from .._formats.base import Options
from .._formats.npy import npy_header
from .._streams.file_sinks import Writing
from .._streams.opener import at_once
from .._transfer.cursor import SMALL_BYTES
from ._wire import Wire, WireSink


@lru_cache(maxsize=256)
def _header(dtype: DType, shape: Shape) -> bytes:
    return npy_header(TensorSpec("", dtype, shape), fortran=False)


class WireWriter(Writer):
    """Most replies are small arrays, for which a plan would cost more than the sending."""

    def __init__(self, wire: Wire, pool: ProactorPool | None) -> None:
        opener = at_once(partial(WireSink, wire))
        target = Target(opener, "npy", Options(), Writing(), None, None, named=False)
        super().__init__(Call("bytes_written", pool, None, None), target, None)
        self._wire = wire

    async def write(self, array: Array, name: str | None = None) -> None:
        if (
            name is None
            and type(array) is np.ndarray
            and array.nbytes <= SMALL_BYTES
            and array.dtype.char in "?bBhHiIlLqQefdFD"
            and array.dtype.isbuiltin == 1
            and array.flags.c_contiguous
        ):
            self._check_usable()
            async with self._turns:
                await self._pacer.step()
                self._check_whole()
                record = _header(array.dtype, array.shape) + array.tobytes()
                if sent := self._wire.send_now(record):
                    if sent < len(record):
                        await self._send_rest(memoryview(record)[sent:])
                    self._count += 1
                    self._call.meter.add(array.nbytes)
                    return
        await super().write(array, name)

    async def _send_rest(self, rest: memoryview) -> None:
        try:
            await self._run(partial(self._wire.send, [rest]), "writing a tensor", small=True)
        except BaseException as error:
            self._told = isinstance(error, Exception)
            self._broken = "writing a tensor was interrupted part-way"
            raise
