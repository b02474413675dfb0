"""Reads a step, and gives its state back with the types that it had."""

from collections import defaultdict
from collections.abc import Callable, Collection, Mapping
from functools import partial, reduce
from operator import getitem
from typing import Any

from .._api import DeviceChoice, DeviceLike, Operation, to_torch
from .._core import Array, FormatError, SourceChangedError, listing, quote, require
from .._devices import Operand
from .._engine import ON_HOST, Destination, Transfer
from .._formats import Manifest
from .._reading import DictLoad, Leaf, RecordStream, StatePath, decode_state, with_records
from .._runtime import on_calling_thread, pace, wait_detached, wait_or_cancel
from .state import Walk, children, described, is_module_state, kind_of, leaves
from .steps import Step
from .tensors import allocate, copies_in

_PLAIN = type(None), int, float, str, bytes
_WAY_ROUND = "leave it out of `out`, and pass that part of the result to load_state_dict"


def _child(node: Any, key: Any) -> Any:
    if type(node) in (list, tuple):
        return node[key] if type(key) is int and 0 <= key < len(node) else None
    return node.get(key) if isinstance(node, dict) else None


def _check_optimizer(label: str, out: Any, stored: Any, path: StatePath) -> None:
    """It has no moments before its first step, and its plain values are copies."""
    given = dict(leaves(out, path))
    for place, value in leaves(stored, path):
        kind = kind_of(own := given.get(place))
        filled = isinstance(value, Leaf) and kind not in (None, "scalar")
        if not filled and (kind or own != value):
            raise ValueError(
                f"{described(path, 'out')} is an optimizer's state dict, and filling it would not "
                f"restore {described(place)} of {label}; {_WAY_ROUND}"
            )


def _check_modules(label: str, out: Any, stored: Any, path: StatePath = ()) -> None:
    """Filling a module's or an optimizer's state dict must do all that `load_state_dict` would."""
    if isinstance(out, dict) and (is_module_state(out) or is_module_state(stored)):
        where = described(path, "out")
        for key, value in children(out):
            if str(key).rpartition(".")[2] == "_extra_state" or kind_of(value) is None:
                raise TypeError(
                    f"{where} is a module's state dict, and its {quote(key)} is a copy, so filling "
                    f"it would not restore the module; {_WAY_ROUND}"
                )
        if lacking := [str(key) for key, _ in children(stored) if key not in out]:
            raise KeyError(
                f"{where} is a module's state dict, and lacks {listing(lacking)}, which {label} "
                f"has; to load only some, {_WAY_ROUND} with strict=False"
            )
        return
    if isinstance(out, dict) and "state" in out and "param_groups" in out:
        _check_optimizer(label, out, stored, path)
    for key, value in children(out):
        if isinstance(value, (dict, list, tuple)):
            _check_modules(label, value, _child(stored, key), (*path, key))


class Restore:
    """One load. Call `prepare` at once, since it notes the caller's CUDA streams."""

    def __init__(self, operation: Operation, device: DeviceLike) -> None:
        self._operation, self._choice = operation, DeviceChoice(device)
        self._outs: dict[StatePath, Operand] = {}
        self._out: Any = None
        self._copies: dict[StatePath, list[Any]] = {}
        self._torch: Any = None
        self._destinations: dict[str, Destination] = {}
        self._streams: dict[int | None, Any] = {None: None}  # torch's, for each GPU

    async def prepare(self, out: Any) -> None:
        self._out, walk = out, Walk()
        for path, value in leaves(out):
            if (kind := kind_of(value)) is None and not isinstance(value, _PLAIN):
                raise TypeError(
                    f"{described(path, 'out')} is a {type(value).__name__}, which cannot be "
                    "filled; give arrays in dicts, lists and tuples, such as a state_dict()"
                )
            if kind == "torch" and (above := path[:-1]) not in self._copies:
                state = reduce(getitem, above, out)  # before an operand shares its memory
                self._copies[above] = copies_in(state) if is_module_state(state) else []
            if kind is not None and kind != "scalar":
                self._outs[path] = walk.operand(value, kind, described(path, "out"), writable=True)
            if walk.turn_is_due():
                await pace()
        await self._operation.locate(self._outs.values())

    async def _find_leaves(self, manifest: Manifest, label: str) -> dict[StatePath, Leaf]:
        found: dict[StatePath, Leaf] = {}
        offload = self._operation.proactor.offload
        stored = await offload(decode_state, manifest.state, found.setdefault)
        if any(leaf.tensor not in manifest.tensors for leaf in found.values()):
            raise FormatError(f"{label}: the manifest's state has an array that it does not list")
        await offload(_check_modules, label, self._out, stored)
        for path in filter(self._copies.get, self._copies):
            raise TypeError(
                f"{described(path, 'out')} is a module's state dict with copies of "
                f"{listing(list(map(str, self._copies[path])))}, as a state dict hook makes, so "
                f"filling it would not restore the module; {_WAY_ROUND}. To fill the copies, give "
                "dict() of it"
            )
        if absent := [described(path, "out") for path in self._outs if path not in found]:
            raise KeyError(f"{label} has no array for {', '.join(absent[:8])}")
        return found

    async def run(self, step: Step) -> Any:
        """The manifest is read first, since a CUDA stream is noted on the caller's thread."""
        operation = self._operation

        async def peek(transfer: Transfer) -> tuple[Manifest, dict[StatePath, Leaf]]:
            manifest = await step.read_manifest(transfer)
            return manifest, await self._find_leaves(manifest, step.label)

        manifest, found = await operation.run(step.place, peek)
        new = [leaf for path, leaf in found.items() if path not in self._outs]
        for device in {leaf.device for leaf in new}:
            choice = self._choice if self._choice.given else DeviceChoice(device)
            self._destinations[device] = await choice.open(operation)
        if devices := {leaf.device for leaf in new if leaf.kind == "torch"}:
            needed = partial(require, "torch", "torch", "a state of torch tensors")
            self._torch = await wait_detached(operation.proactor.waiters.submit(needed))
            for gpu in {self._destinations[each].backend.gpu for each in devices} - {None}:
                self._streams[gpu] = await self._torch_stream(gpu)
        read = partial(self._read, manifest, found)
        return await operation.run(step.place, with_records, step.manifest, read)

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
    ) -> Any:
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
        for path in sorted(found, key=lambda at: (at not in self._outs, found[at].kind == "torch")):
            leaf = found[path]
            tiles, out = manifest.tensors[leaf.tensor].tiles or leaf.tensor, self._outs.get(path)
            if out is not None and firsts.setdefault((tiles, out.memory), leaf) is leaf:
                outs[leaf.tensor] = out
            first = sources[path] = firsts.setdefault(tiles, leaf)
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

        def array(path: StatePath, leaf: Leaf) -> Array:
            if path in self._outs:
                return self._outs[path].array
            if (key := (sources[path].tensor, leaf.kind)) not in typed:
                typed[key] = _CONVERSIONS.get(leaf.kind, lambda same: same)(arrays[key[0]])
            return typed[key]

        return await records.transfer.proactor.offload(decode_state, manifest.state, array)


_CONVERSIONS: dict[str, Callable[[Array], Array]] = {
    "torch": to_torch,
    "scalar": lambda array: array[()],
}
