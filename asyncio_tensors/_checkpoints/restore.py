"""Reads a step, and gives its state back with the types that it had."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

from .._api import DeviceChoice, DeviceLike, Operation, to_torch
from .._core import Array, SourceChangedError, listing, require
from .._devices import Operand
from .._engine import ON_HOST, Destination, Transfer
from .._formats import Manifest
from .._reading import (
    STATE_MAPPINGS,
    DictLoad,
    Leaf,
    RecordStream,
    StatePath,
    decode_state,
    with_records,
)
from .._runtime import on_calling_thread, pace, wait_detached, wait_or_cancel
from .steps import Step
from .template import Template
from .tensors import allocate
from .typed import plain_key

_HOST_ONLY = "jax"
"""As a leaf's device: the host, whatever `device` says, with no tie to an array of another."""


def _part(manifest: Manifest, label: str, only: Collection[Any]) -> Manifest:
    """It, with only those keys of its state."""
    node = manifest.state
    if not isinstance(state := decode_state(node), dict):
        raise TypeError(f"`only` lists keys of a dict, and {label} holds a {type(state).__name__}")
    if absent := [key for key in only if key not in state]:
        raise KeyError(f"{label} has no {listing(absent)}; its keys are {listing(state)}")
    while "type" in node:
        node = node["value"]
    [tag] = node.keys() & STATE_MAPPINGS.keys()
    pairs = [pair for key, pair in zip(state, node[tag], strict=True) if key in only]
    return replace(manifest, state={**node, tag: pairs})


class Restore:
    """One load. Call `prepare` at once, since it notes the caller's CUDA streams."""

    def __init__(
        self, operation: Operation, device: DeviceLike, only: Iterable[Any] | None
    ) -> None:
        if isinstance(only, str | bytes) or not isinstance(only, Iterable | None):
            raise TypeError(f"only must be a list of keys, not {type(only).__name__}")
        self._operation, self._choice = operation, DeviceChoice(device)
        self._only = None if only is None else dict.fromkeys(map(plain_key, only))
        self._template = Template()
        self._torch: Any = None
        self._destinations: dict[str, Destination] = {_HOST_ONLY: ON_HOST}
        self._streams: dict[int | None, Any] = {None: None}  # torch's, for each GPU

    async def prepare(self, out: Any) -> None:
        await self._operation.locate(await self._template.prepare(out, self._only))

    def _match(self, manifest: Manifest, label: str) -> tuple[Manifest, dict[StatePath, Leaf]]:
        if self._only is not None:
            manifest = _part(manifest, label, self._only)
        found = self._template.match(manifest, label)
        for path in self._template.on_host:
            found[path] = Leaf(found[path].tensor, device=_HOST_ONLY)
        return manifest, found

    async def finish(self) -> None:
        """After `run`, call each `load_state_dict`."""
        await self._template.restore_objects(self._operation.proactor.waiters)

    async def run(self, step: Step) -> Any:
        """The manifest is read first, since a CUDA stream is noted on the caller's thread."""
        operation = self._operation

        async def peek(transfer: Transfer) -> tuple[Manifest, dict[StatePath, Leaf]]:
            manifest = await step.read_manifest(transfer)
            return await transfer.proactor.offload(self._match, manifest, step.label)

        manifest, found = await operation.run(step.place, peek)
        new = [leaf for path, leaf in found.items() if path not in self._template.outs]
        for device in {leaf.device for leaf in new} - {_HOST_ONLY}:
            choice = self._choice if self._choice.given else DeviceChoice(device)
            self._destinations[device] = await choice.open(operation)
        if devices := {leaf.device for leaf in new if leaf.kind == "torch"}:
            needed = partial(require, "torch", "torch", "a state of torch tensors")
            self._torch = await wait_detached(operation.proactor.waiters.submit(needed))
            for gpu in {self._destinations[each].backend.gpu for each in devices} - {None}:
                self._streams[gpu] = await self._torch_stream(gpu)
        read = partial(self._read, manifest, found)
        names = None if self._only is None else {leaf.tensor for leaf in found.values()}
        opened = partial(with_records, names=names)
        array = await operation.run(step.place, opened, step.manifest, read)
        result = operation.proactor.waiters.submit(self._template.result, manifest, array)
        return await wait_or_cancel(result)

    async def _torch_stream(self, gpu: int | None) -> Any:
        """The caller's current stream. Starting torch's CUDA takes long, so a thread does that."""
        cuda = self._torch.cuda
        if not cuda.is_initialized():
            await wait_detached(self._operation.proactor.waiters.submit(cuda.init))
        return on_calling_thread(cuda.current_stream, gpu)

    async def _torch_outs(
        self, records: RecordStream, names: Collection[str], destination: Destination
    ) -> dict[str, Operand]:
        """torch allocates its own tensors: memory of CuPy's would be lost to it once freed."""
        layouts, backend = {}, destination.backend
        for stored in records.index.tensors:
            if stored.name in names:
                records.check(stored)
                layouts[stored.name] = stored.layout
            await pace()
        make = partial(allocate, self._torch, layouts, self._streams[backend.gpu])
        pinned = backend.pinned and self._torch.backends.cuda.is_built()
        outs = await wait_or_cancel(
            records.transfer.proactor.waiters.submit(partial(make, pinned=pinned))
        )
        await self._operation.locate(outs.values())
        return outs

    async def _read(
        self, manifest: Manifest, found: Mapping[StatePath, Leaf], records: RecordStream
    ) -> Callable[[StatePath, Leaf], Array]:
        given = self._template.outs
        await records.begin()
        now = records.manifest
        if now is None or (now.commit, now.crc) != (manifest.commit, manifest.crc):
            raise SourceChangedError(f"{records.source.label} was replaced during the read")
        # Each array is read once, under the first name that it has, and so comes back tied.
        firsts: dict[object, Leaf] = {}
        outs: dict[str, Operand] = {}
        wanted: defaultdict[Destination, dict[str, None]] = defaultdict(dict)
        for_torch: defaultdict[Destination, set[str]] = defaultdict(set)
        sources = {}
        for path in sorted(found, key=lambda at: (at not in given, found[at].kind == "torch")):
            leaf = found[path]
            tiles, out = manifest.tensors[leaf.tensor].tiles or leaf.tensor, given.get(path)
            if out is not None and firsts.setdefault((tiles, out.memory), leaf) is leaf:
                outs[leaf.tensor] = out
            if out is not None and out.any_dtype:  # a cast, which stands for no other array
                continue
            first = sources[path] = firsts.setdefault((tiles, leaf.device == _HOST_ONLY), leaf)
            if out is None and first is leaf and leaf.kind == "torch":
                for_torch[self._destinations[leaf.device]].add(leaf.tensor)
            elif out is None and first is leaf:
                wanted[self._destinations[leaf.device]][leaf.tensor] = None
            await pace()
        for destination, own in for_torch.items():
            outs |= await self._torch_outs(records, own, destination)
        arrays = await DictLoad(records, outs, outs, {}, ON_HOST).from_index(records.index)
        for destination, names in wanted.items():
            arrays |= await DictLoad(records, names, {}, {}, destination).from_index(records.index)
        await records.transfer.drain()
        typed: dict[tuple[str, str], Array] = {}

        def array(path: StatePath, _: Leaf) -> Array:
            if path in given:
                return given[path].array
            if (key := (sources[path].tensor, found[path].kind)) not in typed:
                typed[key] = _CONVERSIONS.get(key[1], lambda same: same)(arrays[key[0]])
            return typed[key]

        return array


_CONVERSIONS: dict[str, Callable[[Array], Array]] = {
    "torch": to_torch,
    "scalar": lambda array: array[()],
}
