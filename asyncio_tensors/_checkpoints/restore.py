"""Reads a step, and gives its state back with the types that it had."""

from collections import defaultdict
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from .._api import DeviceChoice, DeviceLike, Operation, to_torch
from .._core import Array, FormatError, SourceChangedError, require
from .._devices import Operand, operand
from .._engine import ON_HOST, Destination, Transfer
from .._files import DictLoad, Manifest, RecordStream, StepFolder, with_records
from .._runtime import pace, wait_detached
from .state import Leaf, Path, decode, described, kind_of, leaves

_PLAIN = type(None), int, float, str, bytes


class Restore:
    """One load. Call `prepare` at once, since it notes the caller's CUDA streams."""

    def __init__(self, operation: Operation, device: DeviceLike) -> None:
        self._operation, self._choice = operation, DeviceChoice(device)
        self._outs: dict[Path, Operand] = {}
        self._destinations: dict[str, Destination] = {}

    async def prepare(self, out: Any) -> None:
        on_gpu = False
        for path, value in leaves(out):
            if (kind := kind_of(value)) is None and not isinstance(value, _PLAIN):
                raise TypeError(
                    f"{described(path, 'out')} is a {type(value).__name__}, which cannot be "
                    "filled; give arrays in dicts, lists and tuples, such as a state_dict()"
                )
            if kind not in (None, "scalar"):
                self._outs[path] = operand(value, described(path, "out"), writable=True)
                on_gpu |= self._outs[path].span.gpu is not None
            if not on_gpu:
                await pace()
        await self._operation.locate(self._outs.values())

    async def _find_leaves(self, manifest: Manifest, label: str) -> dict[Path, Leaf]:
        found: dict[Path, Leaf] = {}
        await self._operation.proactor.offload(decode, manifest.state, found.__setitem__)
        if any(leaf.tensor not in manifest.tensors for leaf in found.values()):
            raise FormatError(f"{label}: the manifest's state has an array that it does not list")
        if absent := [described(path, "out") for path in self._outs if path not in found]:
            raise KeyError(f"{label} has no array for {', '.join(absent[:8])}")
        return found

    async def run(self, step: StepFolder) -> Any:
        """The manifest is read first, since a CUDA stream is noted on the caller's thread."""
        operation = self._operation

        async def peek(transfer: Transfer) -> tuple[Manifest, dict[Path, Leaf]]:
            async with step.open(transfer) as (_, manifest):
                return manifest, await self._find_leaves(manifest, step.label)

        manifest, found = await operation.run(step.place, peek)
        new = [leaf for path, leaf in found.items() if path not in self._outs]
        for device in {leaf.device for leaf in new}:
            choice = self._choice if self._choice.given else DeviceChoice(device)
            self._destinations[device] = await choice.open(operation)
        if any(leaf.kind == "torch" for leaf in new):
            needed = partial(require, "torch", "torch", "a state of torch tensors")
            await wait_detached(operation.proactor.waiters.submit(needed))
        read = partial(self._read, manifest, found)
        return await operation.run(step.place, with_records, step.manifest, read)

    async def _read(
        self, manifest: Manifest, found: Mapping[Path, Leaf], records: RecordStream
    ) -> Any:
        await records.begin()
        if records.manifest != manifest:
            raise SourceChangedError(f"{records.source.label} was replaced during the read")
        # Each array is read once, under the first name that it has, and so comes back tied.
        firsts: dict[object, Leaf] = {}
        outs: dict[str, Operand] = {}
        wanted: defaultdict[Destination, dict[str, None]] = defaultdict(dict)
        sources = {}
        for path, leaf in sorted(found.items(), key=lambda each: each[0] not in self._outs):
            tiles, out = manifest.tensors[leaf.tensor].tiles or leaf.tensor, self._outs.get(path)
            if out is not None and firsts.setdefault((tiles, out.memory), leaf) is leaf:
                outs[leaf.tensor] = out
            first = sources[path] = firsts.setdefault(tiles, leaf)
            if out is None and first is leaf:
                wanted[self._destinations[leaf.device]][leaf.tensor] = None
            await pace()
        arrays = await DictLoad(records, outs, outs, {}, ON_HOST).from_index(records.index)
        for destination, names in wanted.items():
            arrays |= await DictLoad(records, names, {}, {}, destination).from_index(records.index)
        await records.transfer.drain()
        typed: dict[tuple[str, str], Array] = {}

        def array(path: Path, leaf: Leaf) -> Array:
            if path in self._outs:
                return self._outs[path].array
            if (key := (sources[path].tensor, leaf.kind)) not in typed:
                typed[key] = _CONVERSIONS.get(leaf.kind, lambda same: same)(arrays[key[0]])
            return typed[key]

        return await records.transfer.proactor.offload(decode, manifest.state, array)


_CONVERSIONS: dict[str, Callable[[Array], Array]] = {
    "torch": to_torch,
    "scalar": lambda array: array[()],
}
