"""`backup`, and the task that backs up a `ShardWriter`'s shards as they close."""

import os
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, TypeAlias

import anyio

from .._api import Operation, ProactorPool, Progress
from .._core import quote_path
from .._io import BUCKETS, Access, local_path, url_scheme
from .._log import copy_log
from .._runtime import Future, Place, wait_detached
from ._commits import Committer
from ._faults import log

Where: TypeAlias = str | os.PathLike[str]

_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 0.25, 30.0
_CANCELLED_SECONDS = 10.0


def check_target(target: Where) -> None:
    in_bucket = isinstance(target, str) and url_scheme(target) in BUCKETS
    if not in_bucket and local_path(target) is None:
        raise ValueError("a backup's target must be a folder, or an s3://, gs:// or az:// URL")


async def backup(
    source: Where,
    target: Where,
    *,
    storage_options: Mapping[str, Any] | None = None,
    allow_loss: bool = False,
    verify: bool | None = None,
    pool: ProactorPool | None = None,
    progress: Progress = None,
) -> int:
    """Copy a log, which may be in use, and return the offset at which the copy ends.

    It copies only what the target lacks, verifies that as it reads it, and removes nothing.
    Whatever fails, a target that was a whole log still is, with its producers' numbers. To restore,
    copy it back. Copies from or to a folder take turns; between two buckets, run one at a time.

    Args:
        source, target: Each a folder, or a bucket's URL.
        allow_loss: Copy what is whole of a damaged log, or go on after rows that retention has
            removed since the last backup. What is lost is logged.
        verify: Also read all that the target has, and replace its damaged shards by the source's.
            By default a restore does: a copy to a folder, either from a backup, or onto a log that
            a writer has opened since the last copy.
        storage_options, pool, progress: As for `load`.

    Raises:
        FormatError: What is to be copied is damaged, the target has rows that are not the source's,
            or damage is found in the target and cannot be repaired.
    """
    access = Access(None, storage_options)
    check_target(target)
    async with Operation("bytes_copied", pool, None, progress) as operation:
        arrived = await operation.run(
            Place.POOL_LOOP, copy_log, (source, target), access, allow_loss, False, verify
        )
    return arrived.offset


class Backups:
    """Keeps a target up to date with a writer's closed shards, and lets retention remove those.

    Attributes:
        offset: The target has the rows before it, as far as is known.
        failures: How many copies have failed.
        has_ended: The last copy has succeeded or failed.
    """

    def __init__(
        self, committer: Committer, target: Where, access: Access, pool: ProactorPool | None
    ) -> None:
        self._committer, self._target, self._access = committer, target, access
        self._operation = Operation("bytes_copied", pool, None, None)
        self.offset, self.failures = committer.writer.marker.first_offset, 0
        self.has_ended = False

    async def _copy(self, *, closed: bool) -> None:
        writer = self._committer.writer
        try:
            arrived = await self._operation.with_transfer(
                copy_log, (writer.path, self._target), self._access, False, closed, False
            )
        except Exception:
            self.failures += 1
            raise
        writer.arrived, self.offset = arrived
        self._committer.lane.submit(self._committer.tidy)

    async def _run(self) -> None:
        committer, pause = self._committer, _FIRST_PAUSE_SECONDS
        while True:
            closed_shard = committer.closed_shard.arm()
            try:
                await self._copy(closed=True)
            except Exception as error:
                log.error("cannot back up %s: %s", quote_path(committer.writer.path), error)
                await anyio.sleep(pause)
                pause = min(2 * pause, _LONGEST_PAUSE_SECONDS)
            else:
                pause = _FIRST_PAUSE_SECONDS
                await wait_detached(closed_shard)

    def start(self) -> Future[None]:
        return self._operation.start(Place.POOL_LOOP, self._run, background=True)

    async def finish(self) -> None:
        """Copy all that is left. Call this once its task has ended."""
        failures = self.failures
        try:
            await self._operation.execute(Place.POOL_LOOP, lambda: self._copy(closed=False))
        finally:
            self.has_ended = self.failures > failures or self.offset >= self._committer.offset

    async def finish_briefly(self, closed: Future[None]) -> None:
        """For a writer that is cancelled, which is how Ctrl-C ends a server."""
        try:
            with anyio.move_on_after(_CANCELLED_SECONDS, shield=True), suppress(Exception):
                await wait_detached(closed)
                await self.finish()
        finally:
            if (lag := self._committer.offset - self.offset) > 0:
                path = quote_path(self._committer.writer.path)
                log.error("%s is closed with %d rows that are not backed up", path, lag)
