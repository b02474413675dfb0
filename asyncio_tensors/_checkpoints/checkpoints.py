"""`Checkpoints`, and its blocking form."""

import errno
import math
import os
import threading
import weakref
from collections.abc import AsyncIterator, Iterable, Mapping
from contextlib import asynccontextmanager, suppress
from functools import partial
from typing import Any

from .._api import BlockingHandle, DeviceLike, Handle, Operation, ProactorPool
from .._core import EndOfTensors, FormatError, Layout, LimitError, Limits, prefixed, whole_number
from .._devices import Operand
from .._engine import Transfer
from .._files import Manifest, MissingShardError, StepFolder, Tile, Tiled, file_stems, warn
from .._io import Access
from .._runtime import (
    FifoLock,
    Future,
    all_done,
    block,
    block_on,
    pace,
    python_is_exiting,
    wait_detached,
)
from .restore import Restore
from .snapshot import Snapshot, room_for
from .state import Encoder


class _Save:
    """One step on its way. Of its arrays, each once, `later` fit the snapshot, and `now` do not."""

    def __init__(self, number: int, folder: StepFolder) -> None:
        self.number, self.folder = number, folder.step(number)
        [stem] = file_stems(1)
        self.files = f"{stem}.0.safetensors", f"{stem}.1.safetensors"
        self.later: dict[str, Operand] = {}
        self.now: dict[str, Operand] = {}

    async def plan(self, encoder: Encoder, state: Any, room: float) -> None:
        tensors: dict[str, Tiled] = {}
        tied: dict[object, Tiled] = {}
        for name, array in encoder.arrays.items():
            layout = Layout.of(array.dtype, array.shape)
            if array.nbytes and (memory := array.memory) not in tied:
                waits = room_for(array) > room
                (self.now if waits else self.later)[name] = array
                room -= 0 if waits else room_for(array)
                tile = Tile(self.files[waits], name, (0,) * len(array.shape), array.shape)
                tied[memory] = Tiled(layout, (tile,))
            tensors[name] = tied[memory] if array.nbytes else Tiled(layout, ())
            await pace()
        self.manifest = Manifest(tensors, state)

    async def write_now(self, transfer: Transfer) -> None:
        try:
            await self.folder.write(transfer, self.files[1], self.now)
        except BaseException:
            await self.discard(transfer)
            raise

    async def discard(self, transfer: Transfer) -> None:
        with suppress(OSError):
            await self.folder.remove_files(transfer.proactor, self.files)

    async def finish(self, transfer: Transfer) -> None:
        try:
            if self.later:
                await self.folder.write(transfer, self.files[0], self.later)
        except BaseException:
            await self.discard(transfer)
            raise
        await self.folder.commit(transfer, self.manifest)  # if this fails, it may have happened


def _report(writes: list[tuple[int, Future[None]]], process: int) -> None:
    for number, write in writes:
        if write.error is not None and process == os.getpid():
            warn(f"saving step {number} failed, and nothing waited for it: {write.error}")


class Checkpoints(Handle):
    """A folder of training states, which are saved in the background and verified on loading.

    Use it with `async with`; leaving it waits for the save in flight, as does Python's exit. Each
    step appears whole and durable, or not at all.

    Args:
        folder: A local folder, which need not exist, or a bucket's URL.
        keep: After each save, only this many of the steps up to that one are kept.
        snapshot_bytes: The most memory for the snapshot. `save` waits while the rest is written.
        storage_options, limits, pool: As for `load`.
    """

    _kind = "checkpoint folder"

    def __init__(
        self,
        folder: str | os.PathLike[str],
        *,
        keep: int | None = None,
        snapshot_bytes: int | None = None,
        storage_options: Mapping[str, Any] | None = None,
        limits: Limits | None = None,
        pool: ProactorPool | None = None,
    ) -> None:
        super().__init__(Operation("bytes_written", pool, limits, None))
        self._options = pool, limits, None
        self._folder = StepFolder(folder, Access(None, storage_options).copy())
        self._keep = None if keep is None else whole_number("keep", keep, least=1)
        self._room = math.inf
        if snapshot_bytes is not None:
            self._room = whole_number("snapshot_bytes", snapshot_bytes, least=0)
        self._snapshot = Snapshot()
        self._mutex = FifoLock()
        self._saving: set[Future[None]] = set()  # calls of `save`, which plan before they queue
        self._writes: list[tuple[int, Future[None]]] = []  # one at most
        weakref.finalize(self, _report, self._writes, os.getpid())

    async def _open(self) -> None:
        self._operation.pool.check_open()

    async def _begin_call(self) -> None:
        if self._scheduler is None and self._closed is None:
            await self.__aenter__()
        self._check_usable()

    async def _close(self, error: BaseException | None) -> None:
        try:
            async with self._after_saves():
                # A process that exits on purpose must not seem to have succeeded.
                await self._settle(raising=isinstance(error, Exception | SystemExit | None))
        finally:
            self._snapshot = Snapshot()

    @asynccontextmanager
    async def _after_saves(self) -> AsyncIterator[None]:
        await wait_detached(all_done(self._saving.copy()))
        async with self._mutex:
            yield

    async def _settle(self, *, raising: bool = True) -> None:
        """Wait for the save in flight. Its failure is raised once."""
        await wait_detached(all_done(write for _, write in self._writes))
        if self._writes and raising:
            number, write = self._writes.pop()
            if write.error is not None:
                write.error.add_note(f"while saving step {number} in {self._folder.label}")
                raise write.error

    async def _write(self, transfer: Transfer, save: _Save) -> None:
        await save.finish(transfer)
        spare = math.inf if self._keep is None else self._keep - 1
        for number, step, committed in reversed(await self._folder.steps(transfer.proactor)):
            if number > save.number or step.where == save.folder.where:
                continue
            # The same number may have another name, such as "step-7".
            if number == save.number or not committed or (spare := spare - 1) < 0:
                await step.remove(transfer.proactor)

    async def save(self, step: int, state: Any) -> None:
        """Take a snapshot of `state` and return; it is then written in the background.

        The state may be changed once this returns. A step that exists is replaced. One save is
        written at a time, so this first waits for the one before.

        Args:
            state: Any nesting of dicts (with str or int keys), lists and tuples, with NumPy, CuPy
                and torch arrays, None, bools, ints, floats, strings and bytes.

        Raises:
            TypeError: The state holds anything else. Nothing has been written.
            OSError: The save before this one failed, and this one has not begun. Call it again.
        """
        await self._begin_call()
        self._saving.add(call := Future[None]())
        try:
            await self._save(_Save(whole_number("step", step, least=0), self._folder), state)
        finally:
            self._saving.remove(call)
            call.finish(None)

    async def _save(self, save: _Save, state: Any) -> None:
        encoder = Encoder()
        await save.plan(encoder, await encoder.encode(state), self._room)
        async with self._mutex, Operation("bytes_written", *self._options) as operation:
            await self._settle()
            await operation.locate([*save.later.values(), *save.now.values()])
            save.later = await self._snapshot.take(operation, save.later)
            if save.now:
                await operation.run(self._folder.place, save.write_now)
                save.now = {}
            work = partial(self._operation.with_transfer, self._write, save)
            self._writes.append(
                (save.number, write := self._operation.start(save.folder.place, work))
            )
            try:  # the pool's threads are daemons, so this one holds up the exit
                threading.Thread(target=block, args=[all_done([write])], daemon=False).start()
                waits = python_is_exiting()
            except RuntimeError:
                waits = True
            if waits:
                await self._settle()

    async def wait(self) -> None:
        """Wait until every save so far is durable, or raise why one failed."""
        await self._begin_call()
        async with self._after_saves():
            await self._settle()

    async def _committed(self, operation: Operation) -> dict[int, StepFolder]:
        found = await operation.execute(
            self._folder.place, partial(self._folder.steps, operation.proactor)
        )
        return {number: step for number, step, committed in found if committed}

    async def steps(self) -> list[int]:
        """The steps that are committed, rising."""
        await self._begin_call()
        async with Operation("bytes_read", *self._options) as operation:
            return list(await self._committed(operation))

    async def load(
        self, step: int | None = None, *, out: Any = None, device: DeviceLike = None
    ) -> Any:
        """A step's state, verified, with the types that it had. A save in flight is waited for.

        Args:
            step: By default, the last.
            out: A state whose arrays are filled in place, and appear in the result. It may lack
                some of the step's; its plain values are ignored.
            device: Where new arrays go; by default, where each was when it was saved.

        Raises:
            FileNotFoundError: There is no such step.
            FormatError: The step is damaged. The message names the one before it.
            KeyError, ValueError: An array of `out` is not in the step, or does not match it.
            TypeError: `out` holds what `save` does not take, such as a module.
        """
        await self._begin_call()
        wanted = None if step is None else whole_number("step", step, least=0)
        async with Operation("bytes_read", *self._options) as operation:
            await (restore := Restore(operation, device)).prepare(out)
            async with self._after_saves():
                await self._settle(raising=False)
                steps = await self._committed(operation)
                if (number := max(steps, default=0) if wanted is None else wanted) not in steps:
                    what = f"no step {number}; its last is {max(steps)}" if steps else "no steps"
                    raise FileNotFoundError(errno.ENOENT, f"{self._folder.label} has {what}")
                try:
                    return await restore.run(steps[number])
                except (FormatError, LimitError, EndOfTensors, MissingShardError) as error:
                    raise _damaged(error, number, steps) from None


def _damaged(error: Exception, number: int, steps: Iterable[int]) -> Exception:
    before = max((each for each in steps if each < number), default=None)
    fault = "damaged or too large" if isinstance(error, LimitError) else "damaged"
    advice = "there is no step" if before is None else f"step {before} is the one"
    where = f"step {number} is {fault}, and {advice} before it"
    if isinstance(error, (FormatError, LimitError)):
        return prefixed(where, error)
    return FormatError(f"{where}: {error}")


class BlockingCheckpoints(BlockingHandle[Checkpoints]):
    """The blocking form of `asyncio_tensors.Checkpoints`. A signal handler may call `save`."""

    def __init__(
        self,
        folder: str | os.PathLike[str],
        *,
        keep: int | None = None,
        snapshot_bytes: int | None = None,
        storage_options: Mapping[str, Any] | None = None,
        limits: Limits | None = None,
        pool: ProactorPool | None = None,
    ) -> None:
        async def make() -> Checkpoints:
            return Checkpoints(
                folder,
                keep=keep,
                snapshot_bytes=snapshot_bytes,
                storage_options=storage_options,
                limits=limits,
                pool=pool,
            )

        super().__init__(block_on(make))

    def save(self, step: int, state: Any) -> None:
        """Take a snapshot of `state` and return; it is then written in the background."""
        block_on(self._handle.save, step, state)

    def wait(self) -> None:
        """Wait until every save so far is durable, or raise why one failed."""
        block_on(self._handle.wait)

    def steps(self) -> list[int]:
        """The steps that are committed, rising."""
        return block_on(self._handle.steps)

    def load(self, step: int | None = None, *, out: Any = None, device: DeviceLike = None) -> Any:
        """A step's state, verified, with the types that it had; by default, the last step's."""
        return block_on(partial(self._handle.load, step, out=out, device=device))
