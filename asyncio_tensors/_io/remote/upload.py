"""A sink that becomes an object in a bucket when it is committed.

obstore leaves the parts of a cancelled upload behind, but aborts one whose iterator raises. So the
upload is never cancelled while there is hope: it is fed an error.
"""

import asyncio
from collections import deque
from collections.abc import AsyncIterator

import anyio

from ..._runtime import wait_shielded
from ..sinks import PieceSink
from .buckets import Bucket
from .session import Session

PART_BYTES = 8 << 20
_PARTS_AT_ONCE = 8
_MAX_PARTS = 10_000


class _AbortedError(Exception):
    pass


class UploadSink(PieceSink):
    """What fits one part is sent in one request, by `commit`."""

    private = True

    def __init__(self, session: Session, bucket: Bucket) -> None:
        super().__init__(self._offer, session.label, session.proactor)
        self._session = session
        self._bucket = bucket
        self._part_bytes = PART_BYTES
        self._pieces: deque[bytes] = deque()
        self._offered = asyncio.Event()
        self._taken = asyncio.Event()
        self._upload: asyncio.Future[object] | None = None
        self._ended = self._aborted = False

    async def reserve(self, nbytes: int) -> None:
        if self._upload is None:
            most = (self.written + nbytes) * 9 // 8  # headers may not have been counted
            self._part_bytes = max(self._part_bytes, most // _MAX_PARTS)
        elif self.written + nbytes > self._part_bytes * _MAX_PARTS:
            raise OSError(
                f"{self.label}: an upload whose size was not known at its start can hold "
                f"{self._part_bytes * _MAX_PARTS:,} bytes, not {self.written + nbytes:,}"
            )

    async def write(self, views: list[memoryview]) -> None:
        await self._session.run(super().write, views)

    async def _offer(self, piece: bytes) -> None:
        self._pieces.append(piece)
        if self._upload is None:
            if self.written <= PART_BYTES:
                return
            self._begin(self._feed(), chunk_size=self._part_bytes, max_concurrency=_PARTS_AT_ONCE)
        assert self._upload is not None
        self._offered.set()
        while self._pieces and not self._upload.done():
            self._taken.clear()
            await self._taken.wait()
        if self._upload.done():
            await self._outcome()

    def _begin(self, data: object, **settings: object) -> None:
        bucket = self._bucket
        with bucket.translated():
            put = bucket.obstore.put_async(bucket.store, bucket.key, data, **settings)
        self._upload = asyncio.ensure_future(put)
        self._upload.add_done_callback(self._on_done)

    def _on_done(self, upload: asyncio.Future[object]) -> None:
        if not upload.cancelled():
            upload.exception()  # or asyncio would log it, with all that it quotes
        self._taken.set()

    async def _feed(self) -> AsyncIterator[bytes]:
        while not self._aborted:
            if self._pieces:
                self._taken.set()
                yield self._pieces.popleft()
            elif self._ended:
                return
            else:
                self._offered.clear()
                await self._offered.wait()
        raise _AbortedError

    async def _outcome(self) -> None:
        assert self._upload is not None
        await asyncio.wait([self._upload])
        with self._bucket.translated():
            self._upload.result()

    async def commit(self) -> None:
        await wait_shielded(self._session.start(self._commit))

    async def _commit(self) -> None:
        if self._upload is None:
            whole = self.proactor.workers.submit(b"".join, self._pieces)
            self._begin(await wait_shielded(whole), use_multipart=False)
        self._ended = True
        self._offered.set()
        await self._outcome()

    async def abort(self) -> None:
        """On the session's loop: have the store drop the parts, if it answers in time."""
        self._aborted = True
        self._pieces.clear()
        self._offered.set()
        if self._upload is not None:
            with anyio.move_on_after(self._bucket.options.timeout):
                await asyncio.wait([self._upload])
            self._upload.cancel()

    async def aclose(self) -> None:
        await self._session.aclose()
