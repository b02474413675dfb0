"""Golden data in the two HDF5 files of Samsung ONE's tools, as in docs/specifications.md."""

import os
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import SupportsIndex, TypeAlias

import numpy as np

from .._api import open_archive, save
from .._core import FormatError, HostArray, TensorSpec, listing, native, quote_path
from .._runtime import default_pool, wait_shielded
from ._backends import BackendLike, Driver, Model, drivers, named_outputs, off_loop, said
from ._models import Case
from ._random import Seed, random_tensor

Named: TypeAlias = list[tuple[str, HostArray]]
Shapes: TypeAlias = Mapping[str, Iterable[SupportsIndex]]

_SUFFIXES = (".input.h5", ".expected.h5")
_BOOLS = "bool"  # ONE stores a bool as uint8; this attribute lists the tensors that were


def _random_inputs(specs: list[TensorSpec], shapes: Shapes, seed: Seed) -> Named:
    names = [spec.name for spec in specs]
    if unknown := [name for name in shapes if name not in names]:
        raise ValueError(f"shapes names {listing(unknown)}, but the inputs are {listing(names)}")
    rng = np.random.default_rng(seed)
    specs = [TensorSpec(each.name, each.dtype, shapes.get(each.name, each.shape)) for each in specs]
    return [(spec.name, random_tensor(spec, seed=rng)) for spec in specs]


async def _record(driver: Driver, model: object, shapes: Shapes, seed: Seed) -> list[Named]:
    def failure(stage: str, error: Exception) -> RuntimeError:
        is_path = isinstance(model, (str, os.PathLike))
        label = quote_path(str(model)) if is_path else "the model"
        return RuntimeError(f"{driver.name} could not {stage} {label}: {said(error)}")

    try:
        await driver.set_up(model)
    except ModuleNotFoundError:
        raise
    except Exception as error:
        raise failure(driver.stage, error) from error
    inputs = await off_loop(_random_inputs, await driver.input_specs(), shapes, seed)
    copies = await driver.ready(array for _, array in inputs)
    try:
        result = await driver.run(copies)
    except Exception as error:
        raise failure("run", error) from error
    outputs = enumerate(await named_outputs(result))
    return [inputs, [(name or f"output_{index}", array) for index, (name, array) in outputs]]


async def _save(path: str, tensors: Named) -> None:
    arrays = {name: a.view(np.uint8) if a.dtype == bool else a for name, a in tensors}
    if len(arrays) < len(tensors):
        raise ValueError(f"the names {listing([name for name, _ in tensors])} are not distinct")
    bools = ",".join(str(index) for index, (_, a) in enumerate(tensors) if a.dtype == bool)
    await save(path, arrays, format="hdf5", layout="one", metadata={_BOOLS: bools} if bools else {})


def _publish(drafts: list[str], paths: list[str]) -> None:
    # If this is cut short, new inputs are left alone, never beside old outputs.
    _discard(paths[1:])
    for draft, path in zip(drafts, paths, strict=True):
        os.replace(draft, path)


def _discard(paths: list[str]) -> None:
    for path in paths:
        with suppress(FileNotFoundError):
            os.unlink(path)


def _paths(prefix: str | os.PathLike[str]) -> list[str]:
    return [os.path.expanduser(prefix) + suffix for suffix in _SUFFIXES]


async def write_golden(
    model: Model,
    prefix: str | os.PathLike[str] | None = None,
    *,
    seed: Seed = None,
    shapes: Shapes | None = None,
    backend: BackendLike | None = None,
) -> Case:
    """Run a model on random inputs, and write `PREFIX.input.h5` and `PREFIX.expected.h5`.

    Neither file is touched until both have been written in full. It needs the extra `hdf5`.

    Args:
        model: As for `check_model`.
        prefix: By default, the model's path less its suffix.
        seed: As for `random_tensor`. Inputs that are alike still get different values.
        shapes: By input name. A dynamic size that is not given is 1.
        backend: A name or a `Backend`; by default, the first installed one that reads the model.

    Returns:
        What was written.

    Raises:
        RuntimeError: The model does not load, prepare or run.
        ModuleNotFoundError: No back end for it is installed.
    """
    if prefix is None:
        if not isinstance(model, (str, os.PathLike)):
            raise TypeError("a model that is not a path needs a prefix")
        prefix = os.path.splitext(model)[0]
    paths = _paths(prefix)
    candidates = await drivers(model, None if backend is None else [backend])
    if candidates[0].is_function:
        raise TypeError("a callable does not tell its inputs; give a Backend with input_specs")
    missing = []
    for driver in candidates:
        try:
            async with driver:
                files = await _record(driver, model, shapes or {}, seed)
            break
        except ModuleNotFoundError as error:
            missing.append(str(error))
    else:
        raise ModuleNotFoundError("\n".join(missing))
    drafts = [f"{path}.{os.urandom(4).hex()}.tmp" for path in paths]
    workers = default_pool().choose().workers
    try:
        for draft, tensors in zip(drafts, files, strict=True):
            await _save(draft, tensors)
        await wait_shielded(workers.submit(_publish, drafts, paths))
    finally:
        await wait_shielded(workers.submit(_discard, drafts))
    return Case(*([array for _, array in tensors] for tensors in files))


def _restored(array: HostArray, is_bool: bool) -> HostArray:
    return array.astype(bool if is_bool else native(array.dtype), copy=False)


async def _read(path: str) -> list[HostArray]:
    async with open_archive(path, format="hdf5") as archive:
        numbers = [str(index) for index in range(len(archive.specs))]
        bools = set(filter(None, archive.metadata.get(_BOOLS, "").split(",")))
        if not bools.issubset(numbers):
            raise FormatError(f"{quote_path(path)} lists as bool a tensor that it does not hold")
        return [
            await off_loop(_restored, await archive.read(name), number in bools)
            for number, name in zip(numbers, archive.specs, strict=True)
        ]


async def read_golden(prefix: str | os.PathLike[str]) -> Case:
    """The `Case` in `PREFIX.input.h5` and `PREFIX.expected.h5`, from `write_golden` or from ONE.

    Samsung ONE's own files may have either byte order, and their bools come back as uint8.

    Args:
        prefix: The files' path, up to `.input.h5`.
    """
    inputs, outputs = [await _read(path) for path in _paths(prefix)]
    return Case(inputs, outputs)
