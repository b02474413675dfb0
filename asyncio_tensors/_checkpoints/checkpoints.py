"""`Checkpoints`, and its blocking form."""

import errno
import math
import os
from collections.abc import AsyncIterator, Iterable, Mapping
from contextlib import asynccontextmanager
from functools import partial
from itertools import takewhile
from typing import Any

from .._api import (
    BlockingHandle,
    DeviceLike,
    Handle,
    Operation,
    ProactorPool,
    constructor_twin,
    method_twin,
)
from .._core import (
    EndOfTensors,
    FormatError,
    Layout,
    LimitError,
    Limits,
    SourceChangedError,
    prefixed,
    whole_number,
)
from .._devices import Operand
from .._engine import Transfer
from .._formats import Manifest, Tile, Tiled
from .._io import Access, folder_at
from .._reading import MissingShardError
from .._runtime import FifoLock, Future, all_done, pace, wait_detached
from .background import Background
from .history import History
from .restore import Restore
from .snapshot import Snapshot, room_for
from .state import Encoder
from .steps import file_stem

_ATTEMPTS = 100
_DAMAGE = FormatError, LimitError, EndOfTensors, MissingShardError


class _Save:
    """One step on its way. Of its arrays, each once, `later` fit the snapshot, and `now` do not."""

    def __init__(self, number: int, history: History) -> None:
        self.number, self.folder, stem = number, history.step(number), file_stem()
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

    async def write(self, transfer: Transfer, file: str, arrays: Mapping[str, Operand]) -> None:
        try:
            if arrays:
                await self.folder.write(transfer, file, arrays)
        except BaseException:
            await self.folder.discard(transfer.proactor, self.files)
            raise


class Checkpoints(Handle):
    """A folder of training states, which are saved in the background and verified on loading.

    Use it with `async with`; leaving it waits for the save in flight, as does Python's exit. Each
    step appears whole and durable, or not at all. If a save fails and no call raises that, the
    process exits with a failing status.

    Args:
        folder: A local folder, which need not exist, or a bucket's URL.
        keep: After each save, only this many steps are kept: those that were committed last.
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
        self._folder = folder_at(folder, Access(None, storage_options).copy())
        self._history = History(self._folder)
        self._keep = None if keep is None else whole_number("keep", keep, least=1)
        self._room = math.inf
        if snapshot_bytes is not None:
            self._room = whole_number("snapshot_bytes", snapshot_bytes, least=0)
        self._snapshot = Snapshot()
        self._mutex = FifoLock()
        self._saving: set[Future[None]] = set()  # calls of `save`, which plan before they queue
        self._writing: Background | None = None

    async def _open(self) -> None:
        self._operation.pool.check_open()

    async def _begin_call(self) -> None:
        if self._scheduler is None and self._closed is None:
            self._ledger = None  # used without `with`, it needs no closing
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
        if (writing := self._writing) is not None:
            await wait_detached(all_done([writing.work]))
            if raising:
                self._writing = None
                writing.collect()

    async def _write(self, transfer: Transfer, save: _Save) -> None:
        await save.write(transfer, save.files[0], save.later)
        await self._history.commit(transfer, save.folder, save.manifest, self._keep)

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
            await self._save(_Save(whole_number("step", step, least=0), self._history), state)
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
                await operation.run(self._folder.place, save.write, save.files[1], save.now)
                save.now = {}
            work = partial(self._operation.with_transfer, self._write, save)
            what = f"saving step {save.number} in {self._folder.label}"
            self._writing = Background(self._operation.start(save.folder.place, work), what)
            if not self._writing.hold_exit():
                await self._settle()

    async def wait(self) -> None:
        """Wait until every save so far is durable, or raise why one failed."""
        await self._begin_call()
        async with self._after_saves():
            await self._settle()

    async def steps(self) -> list[int]:
        """The steps in the order of their commits, so the last is the one that `load` gives."""
        await self._begin_call()
        async with Operation("bytes_read", *self._options) as operation:
            return list(await operation.run(self._folder.place, self._history.steps))

    async def load(
        self, step: int | None = None, *, out: Any = None, device: DeviceLike = None
    ) -> Any:
        """A step's state, verified, with the types that it had. A save in flight is waited for.

        Args:
            step: By default, the one that was committed last. If that is removed or replaced
                meanwhile, the load begins again with the one that is then the last.
            out: A state whose arrays are filled in place, and appear in the result. It may lack
                some of the step's, but the state dict of a module or an optimizer must be one that
                filling restores. Other plain values are ignored.
            device: Where new arrays go; by default, where each was when it was saved.

        Raises:
            FileNotFoundError: There is no such step, or it was removed during the load.
            FormatError: The step is damaged. The message names the one before it.
            KeyError, ValueError: An array of `out` is not in the step, or does not match it;
                or a module's state dict lacks a key of the step's; or an optimizer's lacks its
                moments, or has other settings.
            TypeError: `out` holds what cannot be filled, such as a module, its extra state, or a
                copy of its weights that a hook made.
        """
        await self._begin_call()
        wanted = None if step is None else whole_number("step", step, least=0)
        async with Operation("bytes_read", *self._options) as operation:
            await (restore := Restore(operation, device)).prepare(out)
            async with self._after_saves():
                await self._settle(raising=False)
                return await self._load(operation, restore, wanted)

    async def _load(self, operation: Operation, restore: Restore, wanted: int | None) -> Any:
        """Another process's `keep` may remove the step meanwhile."""
        run, history = partial(operation.run, self._folder.place), self._history
        label = self._folder.label
        if wanted is not None and (name := await run(history.find, wanted)) is not None:
            steps = {wanted: name}
        else:
            steps = await run(history.steps)
        for _ in range(_ATTEMPTS):
            last = next(reversed(steps), None)
            if (number := last if wanted is None else wanted) not in steps:
                what = f"no step {number}; its last is {last}" if steps else "no steps"
                raise FileNotFoundError(errno.ENOENT, f"{label} has {what}")
            try:
                return await restore.run(history.named(steps[number]))
            except (*_DAMAGE, FileNotFoundError, SourceChangedError) as error:
                removed = number not in (steps := await run(history.steps))
                if wanted is None and (removed or isinstance(error, SourceChangedError)):
                    continue
                if removed:
                    why = f"step {number} was removed during the load, as by a save with `keep`"
                    raise FileNotFoundError(errno.ENOENT, f"{label}: {why}") from None
                if isinstance(error, _DAMAGE):
                    raise _damaged(error, number, steps) from None
                raise
        raise SourceChangedError(
            f"{label}: the last step was removed or replaced during each of {_ATTEMPTS} loads; "
            "save with a larger `keep`"
        )


def _damaged(error: Exception, number: int, steps: Iterable[int]) -> Exception:
    *_, before = None, *takewhile(number.__ne__, steps)
    fault = "damaged or too large" if isinstance(error, LimitError) else "damaged"
    advice = "there is no step" if before is None else f"step {before} is the one"
    where = f"step {number} is {fault}, and {advice} before it"
    if isinstance(error, (FormatError, LimitError)):
        return prefixed(where, error)
    return FormatError(f"{where}: {error}")


class BlockingCheckpoints(BlockingHandle[Checkpoints]):
    """The blocking form of `asyncio_tensors.Checkpoints`. A signal handler may call `save`."""

    @constructor_twin(Checkpoints)
    def __init__(self, checkpoints: Checkpoints) -> None:
        super().__init__(checkpoints)

    save = method_twin(Checkpoints.save)
    wait = method_twin(Checkpoints.wait)
    steps = method_twin(Checkpoints.steps)
    load = method_twin(Checkpoints.load)
