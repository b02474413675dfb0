"""`BlockingProducer`: a `Producer` on a loop of the pool, where it works between calls too."""

from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress
from functools import partial
from typing import NoReturn

from .._api import BlockingHandle, Handle, Operation, constructor_twin
from .._core import Array
from .._runtime import Cancelled, Place, wait_shielded
from ._clients import check_numbering
from ._columns import on_host
from ._producer import Producer


class _OnPoolLoop(Handle):
    _kind = "producer"

    def __init__(self, producer: Producer) -> None:
        super().__init__(Operation("bytes_written", producer._pool, None, None))
        self.producer = producer

    async def _there(self, work: Callable[[], Awaitable[object]]) -> None:
        await self._operation.execute(Place.POOL_LOOP, work)

    async def _abandon(self) -> None:
        """An interruption may come just after it has opened, or before it has begun to close."""
        if self.producer._closed is None:
            close = partial(self.producer.__aexit__, None, Cancelled(), None)
            await wait_shielded(self._operation.proactor.spawn(close))

    async def _open(self) -> None:
        try:
            await self._there(self.producer.__aenter__)
        except BaseException:
            if self.producer._scheduler is not None:
                await self._abandon()
            raise

    async def _close(self, error: BaseException | None) -> None:
        try:
            if error is None:
                await self._there(self.producer.aclose)
        finally:
            with suppress(Cancelled):  # the pool has been closed, and that has ended it
                await self._abandon()

    async def send(self, batch: Mapping[str, Array], sequence: int | None) -> None:
        self._check_usable()
        check_numbering(numbered=sequence is not None)
        arrays = await on_host(batch, self.producer._pool)  # here, after the caller's stream
        await self._there(partial(self.producer.send, arrays, sequence=sequence))

    async def flush(self) -> None:
        self._check_usable()
        await self._there(self.producer.flush)


class BlockingProducer(BlockingHandle[_OnPoolLoop]):
    """The blocking form of `Producer`, with the same arguments. Use it with `with`.

    Any thread may call it. It sends, reconnects and takes acknowledgements between calls too. After
    a Ctrl-C in `send`, `sequence` tells whether the batch was queued.
    """

    @constructor_twin(Producer)
    def __init__(self, producer: Producer) -> None:
        producer._statement = "with"
        super().__init__(_OnPoolLoop(producer))

    def __reduce__(self) -> NoReturn:
        self._handle.producer.__reduce__()

    @property
    def sequence(self) -> int:
        """The next batch's number. On entry, it is one more than the last that the log has."""
        return self._handle.producer.sequence

    @property
    def acknowledged(self) -> int | None:
        """The highest number that is on the server's disk, or None. All before it are there too."""
        return self._handle.producer.acknowledged

    def send(self, batch: Mapping[str, Array], *, sequence: int | None = None) -> None:
        """The blocking form of `Producer.send`."""
        self._call(self._handle.send, batch, sequence)

    def flush(self) -> None:
        """Wait until all that was sent is stored."""
        self._call(self._handle.flush)
