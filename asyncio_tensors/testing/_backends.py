"""Back ends: the protocol, the choice of them, and driving one without blocking the loop."""

import inspect
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Protocol, Self, TypeAlias, TypeVar

import anyio

from .._api import to_device
from .._core import Array, HostArray, TensorSpec, listing, quote
from .._devices import operand
from .._runtime import (
    Job,
    Workers,
    all_done,
    default_pool,
    wait_detached,
    wait_or_cancel,
    wait_shielded,
)
from ._child import ChildBackend
from ._runtimes import RUNTIMES, SUITED, model_suffix

T = TypeVar("T")

Model: TypeAlias = str | os.PathLike[str] | bytes


class Backend(Protocol):
    """Something that runs a model. A method reports failure by raising.

    Plain methods are called on one thread that is the back end's own. Async ones are awaited on
    the caller's loop.
    """

    def load(self, model: Any, /) -> object:
        """Read `model`, as the caller gave it. `ModuleNotFoundError` means "not installed"."""
        ...

    def prepare(self) -> object:
        """Get ready to run."""
        ...

    @property
    def input_specs(self) -> Sequence[TensorSpec]:
        """The inputs of the prepared model, with a size of 1 where it is dynamic."""
        ...

    def run(self, inputs: list[HostArray], /) -> object:
        """The outputs for `inputs`: an array, a list of arrays, or a mapping of names to arrays."""
        ...

    def close(self) -> object:
        """Release everything. It is called once, whichever stage failed."""
        ...


BackendLike: TypeAlias = str | Backend | type[Backend] | Callable[..., object]


async def off_loop(function: Callable[..., T], *args: object) -> T:
    return await wait_or_cancel(default_pool().choose().workers.submit(function, *args))


def said(error: Exception) -> str:
    return str(error) if type(error) is RuntimeError else f"{type(error).__name__}: {error}"


def _is_backend(given: object) -> bool:
    return all(hasattr(given, method) for method in ("load", "prepare", "run", "close"))


def _suffix(model: Model) -> str:
    if isinstance(model, bytes):
        return model_suffix(model)
    with open(model, "rb") as file:
        return model_suffix(file.read(8), os.fspath(model))


async def drivers(model: Any, backends: Iterable[BackendLike] | None) -> list["Driver"]:
    """One for each back end, with distinct names. None has started yet."""
    if isinstance(backends, str):
        raise TypeError(f"backends must be a list, such as [{quote(backends)}]")
    if backends is None and callable(model) and not _is_backend(model):
        backends = [model]
    chosen = None if backends is None else list(backends)
    if chosen is None or any(isinstance(each, str) for each in chosen):
        if not isinstance(model, (str, os.PathLike, bytes)):
            raise TypeError(f"a model is a path or bytes, not {type(model).__name__}")
        # This also keeps a mistyped path from passing as an expected failure to load.
        suffix = await off_loop(_suffix, model)
        chosen = list(SUITED[suffix]) if chosen is None else chosen
    elif isinstance(model, os.PathLike):
        await off_loop(os.stat, model)
    found: dict[str, Driver] = {}
    for each in chosen:
        driver = Driver(each)
        if driver.name in found:
            driver.name += f" #{len(found) + 1}"
        found[driver.name] = driver
    return list(found.values())


class Driver:
    """One use of one back end, within `async with`.

    Cancellation kills a real runtime. A plain call of the user's own cannot be stopped: it has
    private inputs, is left to finish, and is followed by `close`.
    """

    def __init__(self, given: BackendLike) -> None:
        if isinstance(given, str) and given not in RUNTIMES:
            raise ValueError(f"there is no back end {quote(given)}; there are {listing(RUNTIMES)}")
        if not (isinstance(given, str) or _is_backend(given) or callable(given)):
            raise TypeError(
                f"a back end is a name, a Backend or a callable, not {type(given).__name__}"
            )
        self.name: str = (
            given if isinstance(given, str) else getattr(given, "__name__", type(given).__name__)
        )
        self.is_function = not isinstance(given, str) and not _is_backend(given)
        self.stage = "start"
        self._given: Any = given
        self._backend: Any = None
        self._job: Job[Any] | None = None
        self._thread = Workers("asyncio_tensors-backend", default_pool().choose().node, 1)

    async def _call(self, function: Callable[..., Any], *args: object) -> Any:
        if inspect.iscoroutinefunction(function):
            return await function(*args)
        self._job = self._thread.submit(function, *args)
        result = await wait_detached(self._job)
        return await result if inspect.isawaitable(result) else result

    async def __aenter__(self) -> Self:
        return self

    async def set_up(self, model: object, *, prepare: bool = True) -> None:
        """What comes before the first run. If it raises, `stage` says where."""
        if self.is_function:
            return
        if isinstance(self._given, str):
            self._backend = ChildBackend(self._given)
            await self._call(self._backend.start)
        else:
            is_class = isinstance(self._given, type)
            self._backend = await self._call(self._given) if is_class else self._given
        self.stage = "load"
        await self._call(self._backend.load, model)
        if prepare:
            self.stage = "prepare"
            await self._call(self._backend.prepare)

    async def input_specs(self) -> list[TensorSpec]:
        return list(await self._call(getattr, self._backend, "input_specs"))

    async def ready(self, inputs: Iterable[Array]) -> list[HostArray]:
        """All that a run needs and whose failure is not the run's: gives the inputs to run on."""
        if isinstance(self._backend, ChildBackend):
            await self._call(self._backend.revive)
        return [await to_device(array, None) for array in inputs]

    async def run(self, inputs: list[HostArray]) -> object:
        if self.is_function:
            return await self._call(self._given, *inputs)
        return await self._call(self._backend.run, inputs)

    async def __aexit__(self, *_: object) -> None:
        backend, thread = self._backend, self._thread
        busy = self._job is not None and not self._job.done
        try:
            if isinstance(backend, ChildBackend):
                killed = default_pool().choose().waiters.submit(backend.kill)
                closed = thread.submit(backend.close)
                await wait_shielded(all_done([killed, closed]))
                closed.result()
            elif backend is not None and inspect.iscoroutinefunction(backend.close):
                with anyio.CancelScope(shield=True):
                    await backend.close()
            elif backend is not None:
                closed = thread.submit(backend.close)
                if not busy:
                    await wait_shielded(closed)
        finally:
            thread.submit(thread.close)


async def named_outputs(result: object) -> list[tuple[str | None, HostArray]]:
    """What a run gave, on the host."""
    pairs: Iterable[tuple[str | None, Array]]
    if isinstance(result, Mapping):
        pairs = result.items()
    else:
        pairs = [
            (None, each) for each in (result if isinstance(result, (list, tuple)) else [result])
        ]
    for _, array in pairs:
        operand(array, "an output")
    return [(name, await to_device(array, None)) for name, array in pairs]
