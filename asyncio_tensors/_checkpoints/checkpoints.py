"""`Checkpoints`, and its blocking form."""

import errno
import math
import os
from collections.abc import AsyncIterator, Iterable, Mapping
from contextlib import asynccontextmanager
from functools import partial
from itertools import takewhile
from typing import Any, Literal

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
    Overflow,
    SourceChangedError,
    listing,
    prefixed,
    quote,
    this_thread,
    whole_number,
)
from .._devices import Operand
from .._engine import Transfer
from .._formats import Manifest, Tile, Tiled
from .._io import Access, folder_at
from .._reading import MissingShardError
from .._runtime import (
    FifoLock,
    Future,
    LoopScheduler,
    all_done,
    current_scheduler,
    pace,
    wait_detached,
)
from .background import Background
from .history import History
from .metrics import checked_best, encode_metrics
from .restore import Restore
from .snapshot import Snapshot, room_for
from .state import Encoder
from .steps import Head, file_stem

_ATTEMPTS = 100
_DAMAGE = FormatError, LimitError, EndOfTensors, MissingShardError


class _Save:
    """One step on its way. Of its arrays, each once, `later` fit the snapshot, and `now` do not."""

    def __init__(self, number: int, history: History) -> None:
        self.number, self.folder, stem = number, history.step(number), file_stem()
        self.files = f"{stem}.0.safetensors", f"{stem}.1.safetensors"
        self.later: dict[str, Operand] = {}
        self.now: dict[str, Operand] = {}

    async def plan(self, operation: Operation, state: Any, metrics: object, room: float) -> None:
        encoder = Encoder(operation.proactor.waiters)
        state = await encoder.encode(state)
        numbers = {} if metrics is None else await encode_metrics(operation, encoder, metrics)
        await operation.locate(encoder.arrays.values())  # first, since some get their memory so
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
        self.manifest = Manifest(tensors, state, metrics=numbers)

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
    process exits with status 120, or 1 in a child of `multiprocessing`.

    If two processes save one step at once, it ends whole, as one of them saved it; the other save
    is replaced, or fails. If a step's folder is a symbolic link, as to another run's step, only the
    link is removed or replaced.

    Args:
        folder: A local folder, which need not exist, or a bucket's URL.
        keep: After each save, only this many steps are kept: those that were committed last. The
            remains of killed saves are removed too, and a step whose manifest cannot be read is
            left.
        best: The name of a metric. The step with its best value is kept as well, and is the one
            that `load("best")` gives. Of equal steps that is the first, and NaN is never best.
            While no step has that metric, all steps with other metrics are kept. The run records
            this rule, and goes on with it where `best` is left out.
        best_mode: Whether the "min" or the "max" of `best` is best.
        change_best: Replace the run's rule, from the next save on. Otherwise another `best` or
            `best_mode` than the run's is a `ValueError`, once a step has the run's metric.
        snapshot_bytes: The most memory for the snapshot. `save` waits while the rest is written.
            The memory is kept between saves, is pinned for GPU arrays, and is not inherited by
            forks.
        storage_options, limits, pool: As for `load`.
    """

    _kind = "checkpoint folder"

    def __init__(
        self,
        folder: str | os.PathLike[str],
        *,
        keep: int | None = None,
        best: str | None = None,
        best_mode: Literal["min", "max"] = "min",
        change_best: bool = False,
        snapshot_bytes: int | None = None,
        storage_options: Mapping[str, Any] | None = None,
        limits: Limits | None = None,
        pool: ProactorPool | None = None,
    ) -> None:
        super().__init__(Operation("bytes_written", pool, limits, None))
        self._options = pool, limits, None
        self._folder = folder_at(folder, Access(None, storage_options).copy())
        self._keep = None if keep is None else whole_number("keep", keep, least=1)
        rule = checked_best(best, best_mode, change_best)
        self._history = History(self._folder, rule, change_best)
        self._rule_is_checked, self._in_with = rule is None, True
        self._room = math.inf
        if snapshot_bytes is not None:
            self._room = whole_number("snapshot_bytes", snapshot_bytes, least=0)
        self._snapshot = Snapshot()
        self._mutex = FifoLock()
        # Calls of `save`, which plan before they queue; with the thread that each blocks.
        self._saving: dict[Future[None], int | None] = {}
        self._writing: Background | None = None

    async def _open(self) -> None:
        self._operation.pool.check_open()
        if self._in_with:  # before the hours of training that lead to the first save
            await self._check_rule()

    async def _check_rule(self) -> None:
        if not self._rule_is_checked:
            async with Operation("bytes_read", *self._options) as operation:
                await operation.run(self._folder.place, self._history.check_rule)
            self._rule_is_checked = True

    async def _begin_call(self) -> None:
        if self._scheduler is None and self._closed is None:
            self._ledger, self._in_with = None, False  # used without `with`, it needs no closing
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
        """A signal handler cannot wait for the call that it has interrupted."""
        calls = [call for call, own in self._saving.copy().items() if own != this_thread.caller]
        await wait_detached(all_done(calls))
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

    async def save(self, step: int, state: Any, metrics: Mapping[str, Any] | None = None) -> None:
        """Take a snapshot of `state` and return; it is then written in the background.

        The state may be changed once this returns. GPU arrays are copied after the work on their
        framework's current stream. One save is written at a time, so this first waits for the one
        before; cancelling a wait leaves that save running.

        Args:
            step: A number, from 0. A step that exists is replaced, and keeps its permissions.
                If the weights are unchanged, it also keeps the metrics that are not given anew.
                Weights are the floating-point arrays with an axis that both states have; if there
                are none, the whole state counts.
            state: Any nesting of dicts, lists, tuples, named tuples and dataclasses. It may hold
                NumPy, CuPy, torch and JAX arrays; objects with `state_dict`, such as modules and
                optimizers; and `Ragged`, enums, paths, dtypes, None, bools, ints, floats, strings
                and bytes. A key may be any of these that is no array, object or NaN, or a tuple of
                such keys. A dataclass is saved with all its attributes, except cached properties,
                and functions in fields that flax or JAX marks as static, which `out` supplies.
                Values that are not arrays may total `max_header_bytes`, by default 100 MB.
            metrics: Numbers by name, such as a validation loss. An array of one number will do.

        Raises:
            TypeError: The state holds anything else. Nothing has been written.
            OSError: The save before this one failed, and this one has not begun. Call it again.
        """
        await self._begin_call()
        save = _Save(whole_number("step", step, least=0), self._history)
        blocks = not isinstance(current_scheduler(), LoopScheduler)
        self._saving[call := Future[None]()] = this_thread.caller if blocks else None
        try:
            async with Operation("bytes_written", *self._options) as operation:
                await save.plan(operation, state, metrics, self._room)
                await self._save(operation, save)
        finally:
            del self._saving[call]
            call.finish(None)

    async def _save(self, operation: Operation, save: _Save) -> None:
        async with self._mutex:
            await self._settle()
            await self._check_rule()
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
        """The steps in the order of their commits, so the last is the one that `load` gives.

        Raises:
            FormatError: There are none, but there are folders `step-NUMBER` that the writer of
                torch.distributed.checkpoint has saved.
        """
        await self._begin_call()
        async with Operation("bytes_read", *self._options) as operation:
            return list(await operation.run(self._folder.place, self._history.steps))

    async def metrics(self) -> dict[int, dict[str, float]]:
        """Each step's metrics, in the order of `steps`. A save in flight is waited for.

        Raises:
            FormatError: A step's manifest cannot be read.
        """
        await self._begin_call()
        async with Operation("bytes_read", *self._options) as operation, self._after_saves():
            await self._settle(raising=False)
            return self._metrics_of(await operation.run(self._folder.place, self._history.listed))

    def _metrics_of(
        self, steps: Mapping[int, tuple[str, Head | None]]
    ) -> dict[int, dict[str, float]]:
        for number in (number for number, (_, head) in steps.items() if head is None):
            raise FormatError(
                f"{self._folder.label}: the manifest of step {number} cannot be read, so its "
                f"metrics are unknown; load({number}) says why, and remove({number}) removes it"
            )
        return {number: head.metrics for number, (_, head) in steps.items() if head}

    async def remove(self, step: int) -> None:
        """Remove `step` for good, even the last or the best. A crash leaves it whole or gone.

        A save in flight is waited for. If that has failed, this raises why, and removes nothing.

        Raises:
            FileNotFoundError: There is no such step.
        """
        await self._begin_call()
        number = whole_number("step", step, least=0)
        async with Operation("bytes_written", *self._options) as operation, self._after_saves():
            await self._settle()
            await operation.run(self._folder.place, self._history.remove, number)

    async def load(
        self,
        step: int | Literal["best"] | None = None,
        *,
        only: Iterable[Any] | None = None,
        out: Any = None,
        device: DeviceLike = None,
        overflow: Overflow = "error",
    ) -> Any:
        """A step's state, verified. A save in flight is waited for.

        Objects, named tuples, dataclasses, enums, paths, dtypes and JAX arrays come back as they
        were through `out`, and otherwise as the plain values that they hold. Nothing is imported: a
        class is taken from the value at that place in `out`, or from another of the same class
        there. Inside an object, a dataclass or a named tuple of `out`, every class needs such an
        example. A `Parameter` comes back as a plain tensor, and arrays in C order; `OrderedDict`
        and `Counter` keep their types, and a `Ragged` always comes back as a new one.

        Args:
            step: A number, "best", or by default the one that was committed last. If the best or
                the last is removed or replaced meanwhile, the load chooses again, up to 100 times.
            only: The keys of the state to read, if it is a dict. The rest of `out` is left alone.
            out: A state like the step's, or a part of one. Its arrays are filled in place, its
                objects are restored by `load_state_dict`, and both appear in the result. That
                method runs on another thread for modules and optimizers, whose tensors are read in
                place, and otherwise on the caller's. The other values of `out` are not changed:
                they show the types, and where JAX arrays go. A bare state dict of a module or an
                optimizer must be one that filling restores; `dict(state_dict)` skips that check. A
                copy that a hook has made and also keeps is not noticed.
            device: Where new arrays go; by default, where each was when it was saved.
            overflow: As for `load`, where a module of `out` has other dtypes than the step.

        Raises:
            FileNotFoundError: There is no such step, or it was removed during the load.
            FormatError: The step is damaged. The message names the one before it. `out` may be
                partly filled.
            KeyError, ValueError: An array, an object or a type of `out` is not in the step, or does
                not match it; or a module's state dict lacks a key of the step's; or an optimizer's
                lacks its moments, or has other settings. Nothing has been filled, but a module or
                an optimizer with hooks or its own way of loading is checked only as it loads.
            TypeError: `out` holds what cannot be filled, such as a state dict with extra state, or
                with a copy of a weight that a hook made.
        """
        await self._begin_call()
        if not isinstance(step, str):
            step = None if step is None else whole_number("step", step, least=0)
        elif step != "best":
            raise ValueError(f'step must be an integer or "best", not {quote(step)}')
        async with Operation("bytes_read", *self._options, overflow) as operation:
            await (restore := Restore(operation, device, only)).prepare(out)
            async with self._after_saves():
                await self._settle(raising=False)
                state = await self._load(operation, restore, step)
            await restore.finish()  # the user's code may make calls of its own
        return state

    async def _choose(self, transfer: Transfer, wanted: int | str | None) -> tuple[int, str]:
        """A step's number and its folder's name."""
        history = self._history
        if isinstance(wanted, int) and (name := await history.find(transfer, wanted)) is not None:
            return wanted, name
        steps = await history.listed(transfer)
        number = wanted if isinstance(wanted, int) else next(reversed(steps), None)
        if wanted == "best" and steps:
            metrics = self._metrics_of(steps)
            if (rule := history.agreed_rule([head for _, head in steps.values()])) is None:
                raise ValueError('load("best") needs the name of a metric: Checkpoints(best=...)')
            if (number := rule.among(metrics)) is None:
                names = dict.fromkeys(name for own in metrics.values() for name in own)
                raise FileNotFoundError(
                    errno.ENOENT,
                    f"{self._folder.label} has no step with a number for "
                    f"{quote(rule.metric)}; the metrics there are {listing(names)}",
                )
        if number is None or number not in steps:
            raise history.lacks(number, steps)
        return number, steps[number][0]

    async def _load(self, operation: Operation, restore: Restore, wanted: int | str | None) -> Any:
        """Another process's `keep` may remove the step meanwhile."""
        history, place, label = self._history, self._folder.place, self._folder.label
        for _ in range(_ATTEMPTS):
            number, name = await operation.run(place, self._choose, wanted)
            try:
                return await restore.run(history.named(name))
            except (*_DAMAGE, FileNotFoundError, SourceChangedError) as error:
                removed = number not in (steps := await operation.run(place, history.steps))
                if number != wanted and (removed or isinstance(error, SourceChangedError)):
                    continue
                if removed:
                    why = f"step {number} was removed during the load, as by a save with `keep`"
                    raise FileNotFoundError(errno.ENOENT, f"{label}: {why}") from None
                if isinstance(error, _DAMAGE):
                    raise _damaged(error, number, steps) from None
                raise
        raise SourceChangedError(
            f"{label}: the {wanted or 'last'} step was removed or replaced during each of "
            f"{_ATTEMPTS} loads; save with a larger `keep`"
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
    metrics = method_twin(Checkpoints.metrics)
    remove = method_twin(Checkpoints.remove)
    load = method_twin(Checkpoints.load)
