"""The `out` of a load: the arrays to fill, the objects to restore, and examples of types.

It is walked once, matched against a step before anything is written, and then guides the making of
the result. A module's or an optimizer's own tensors are filled in place where they all fit, so its
`load_state_dict` is given what its `state_dict` gave, and has nothing left to copy.
"""

import sys
from collections.abc import Callable, Collection, Container
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from .._core import FormatError, Ragged, quote
from .._devices import Operand, is_instance
from .._formats import Manifest
from .._models import TorchThread
from .._reading import KEY, Leaf, StatePath, decode_state, rebuild_state
from .._runtime import Workers, on_calling_thread, pace, wait_or_cancel
from .state import Walk, check_depth, described, is_module_state, kind_of, leaves, state_of
from .state_dicts import check_copies, check_object, check_root, check_state_dicts, is_extra_state
from .tensors import copies_in
from .typed import (
    PLAIN_TYPES,
    Typed,
    as_typed,
    class_label,
    is_jax,
    is_jax_key,
    is_stateful,
    jax_array,
    maker,
    plain_key,
    usual_example,
)

_LEAVE_OUT = "to get the plain values, leave it out of `out`"
_TORCH_OBJECTS = ("torch.nn", "Module"), ("torch.optim", "Optimizer")


def _within(path: StatePath, places: Container[StatePath]) -> bool:
    return any(path[:length] in places for length in range(len(path) + 1))


def _type_of(node: Any) -> str | None:
    match node:
        case {"type": str(kind), "value": _}:
            return kind
    return None


@dataclass
class _Object:
    """One that `load_state_dict` restores.

    Attributes:
        thread: For a module or an optimizer, whose `load_state_dict` copies and waits for GPUs.
        tensors: Of those two only. Another object's arrays may not be its own to overwrite.
        state: The plain values and the arrays of its own state dict.
    """

    given: Any
    thread: TorchThread | None = None
    tensors: dict[StatePath, Operand] = field(default_factory=dict)
    state: Any = None

    def fillable(self, manifest: Manifest, path: StatePath, state: Any) -> dict[StatePath, Operand]:
        """None of its tensors, if the stored `state` is one that a load hook may have to adapt."""
        layouts = {
            place: manifest.tensors[each.tensor].layout
            for place, each in leaves(state, path)
            if isinstance(each, Leaf) and not any(map(is_extra_state, place))
        }
        shapes = {place: each.shape for place, each in self.tensors.items()}
        if shapes != {place: each.shape for place, each in layouts.items()} or (
            is_module_state(state) and state._metadata != getattr(self.state, "_metadata", None)
        ):
            return {}
        return {
            place: replace(each, any_dtype=each.dtype != layouts[place].dtype)
            for place, each in self.tensors.items()
        }

    async def restore(self, waiters: Workers, state: Any) -> None:
        if (thread := self.thread) is None:
            on_calling_thread(self.given.load_state_dict, state)
            return

        def load() -> None:
            with thread.autograd():
                self.given.load_state_dict(state)

        await wait_or_cancel(waiters.submit(thread.run, load))


class Template:
    """Call `prepare` at once, since it notes the caller's CUDA streams. `match` may be repeated.

    Attributes:
        outs: After `match`, the arrays that are to be filled.
        on_host: After `match`, the places whose arrays must be on the host: JAX's, and offsets.
    """

    def __init__(self) -> None:
        self.outs: dict[StatePath, Operand] = {}
        self.on_host: set[StatePath] = set()
        self._walk = Walk()
        self._plain: Any = None
        self._arrays: dict[StatePath, Operand] = {}
        self._copies: dict[StatePath, list[Any]] = {}
        self._objects: dict[StatePath, _Object] = {}
        self._jax: dict[StatePath, Any] = {}
        self._examples: dict[tuple[StatePath | str, str], Any] = {}  # by place or class, and type
        self._whole: set[StatePath] = set()  # objects and records: all in them gets its type back
        self._makers: dict[int, Callable[[Any], Any]] = {}  # by the id of a node of the manifest
        self._states: dict[StatePath, Any] = {}  # for the objects, the innermost first

    async def prepare(self, out: Any, only: Collection[Any] | None) -> list[Operand]:
        """Gives all the arrays that may be filled."""
        if only is not None and out is not None:
            if not isinstance(out, dict):
                raise TypeError(f"with `only`, out must be a dict, not {type(out).__name__}")
            out = {key: each for key, each in out.items() if plain_key(key) in only}
        self._plain = await self._visit(out, (), None)
        own = (each for owner in self._objects.values() for each in owner.tensors.values())
        return [*self._arrays.values(), *own]

    def _note_example(self, path: StatePath, value: Any, typed: Typed) -> None:
        for found_by in path, typed.about["class"]:
            self._examples.setdefault((found_by, typed.about["type"]), value)
        if typed.about["type"] in ("dataclass", "named_tuple"):
            self._whole.add(path)

    def _note_array(self, value: Any, kind: str, path: StatePath, owner: _Object | None) -> None:
        if owner is not None and (
            owner.thread is None
            or kind != "torch"
            or any(map(is_extra_state, path))
            or sys.modules["torch"].nn.parameter.is_lazy(value)
        ):
            return
        arrays = self._arrays if owner is None else owner.tensors
        arrays[path] = self._walk.operand(value, kind, described(path, "out"), writable=True)

    async def _note_object(self, value: Any, path: StatePath) -> None:
        where = described(path, "out")
        if not hasattr(value, "load_state_dict"):
            name = type(value).__name__
            raise TypeError(f"{where}, of type {name}, has no load_state_dict; {_LEAVE_OUT}")
        self._objects[path] = owner = _Object(value)
        self._whole.add(path)
        if any(is_instance(value, *each) for each in _TORCH_OBJECTS):
            owner.thread = on_calling_thread(TorchThread, sys.modules["torch"])
        owner.state = await self._visit(state_of(value, where), path, owner)

    async def _visit_dict(self, value: Any, path: StatePath, owner: _Object | None) -> Any:
        plain, note = type(value)(), partial(self._note_example, (*path, KEY))
        if is_module_state(value):
            plain._metadata = value._metadata
            if owner is None and "torch" in sys.modules:  # before an operand shares its memory
                self._copies[path] = copies_in(value)
        for given, each in dict(value).items():
            key = plain_key(given, note)
            plain[key] = await self._visit(each, (*path, key), owner)
        return plain

    async def _visit(self, value: Any, path: StatePath, owner: _Object | None) -> Any:
        """Notes what it holds, and gives its plain values and the arrays that are filled."""
        if self._walk.turn_is_due():
            await pace()
        check_depth(path, "out")
        if type(value) in (list, tuple):
            items = [await self._visit(each, (*path, i), owner) for i, each in enumerate(value)]
            return type(value)(items)
        if type(value) in PLAIN_TYPES:
            return await self._visit_dict(value, path, owner) if isinstance(value, dict) else value
        if is_jax(value):
            self._jax[path] = value
        elif kind := kind_of(value):
            if kind != "scalar":
                self._note_array(value, kind, path, owner)
            return value
        elif is_stateful(value):
            await self._note_object(value, path)
        elif isinstance(value, Ragged):  # the step's rows have lengths of their own
            return None
        elif typed := as_typed(value):
            self._note_example(path, value, typed)
            return await self._visit(typed.value, path, owner)
        elif owner is None and isinstance(value, dict | list | tuple):  # with attributes of its own
            return await self._visit(
                dict(value) if isinstance(value, dict) else [*value], path, None
            )
        elif owner is None:
            raise TypeError(
                f"{described(path, 'out')} is of type {type(value).__name__}, which cannot be "
                "filled; give arrays, or objects with state_dict and load_state_dict, in dicts, "
                "lists, tuples and dataclasses"
            )
        return None

    def match(self, manifest: Manifest, label: str) -> dict[StatePath, Leaf]:
        """The step's arrays, once it is seen that `out` can take them. This blocks."""
        found: dict[StatePath, Leaf] = {}
        stored = decode_state(manifest.state, found.setdefault)
        if any(leaf.tensor not in manifest.tensors for leaf in found.values()):
            raise FormatError(f"{label}: the manifest's state has an array that it does not list")
        check_state_dicts(label, self._plain, stored)
        check_copies(self._copies)
        needed = [*self._arrays, *(path for path in self._jax if not _within(path, self._objects))]
        if absent := [described(path, "out") for path in needed if path not in found]:
            raise KeyError(f"{label} has no array for {', '.join(absent[:8])}")
        self.outs, self.on_host, self._makers, self._states = dict(self._arrays), set(), {}, {}
        if (root := self._objects.get(())) is not None:
            check_root(label, root.state, stored)
        may_have_ragged = any(path[-1:] == ("offsets",) for path in found)
        if self._objects or self._jax or self._examples or may_have_ragged:
            plan = partial(self._plan, manifest, label)
            rebuild_state(manifest.state, lambda _, leaf: leaf, plan)
        if absent := [described(path, "out") for path in self._objects if path not in self._states]:
            raise KeyError(f"{label} has no state for {', '.join(absent[:8])}")
        return found

    def _plan(self, manifest: Manifest, label: str, path: StatePath, node: Any, plain: Any) -> Any:
        own = node
        if (owner := self._objects.get(path)) is not None:
            if manifest.dcp is not None and any(type(each) is bytes for _, each in leaves(plain)):
                why = f"torch pickled a part of {described(path)}, which only dcp.load undoes"
                raise TypeError(f"{label}: {why}")
            check_object(label, manifest, path, owner.given, owner.state, plain)
            self.outs |= owner.fillable(manifest, path, plain)
            self._states[path] = None
        if _type_of(own) == "stateful" and (owner or not _within(path, self._whole)):
            own = own["value"]
        try:
            if isinstance(plain, Leaf):
                make = self._array_maker(manifest, path, own, plain)
            else:
                make = self._maker(path, own, plain) if _type_of(own) else None
        except (ValueError, TypeError) as error:
            where = described(tuple(key for key in path if key is not KEY), "out")
            raise ValueError(f"{label} does not fit {where}: {error}; {_LEAVE_OUT}") from None
        if make is not None:
            self._makers[id(node)] = make
        return plain

    def _array_maker(
        self, manifest: Manifest, path: StatePath, node: Any, leaf: Leaf
    ) -> Callable[[Any], Any] | None:
        """An object's arrays may have grown, so only the others must match."""
        example, free = self._jax.get(path), _within(path, self._objects)
        if example is None or free:
            wanted = _type_of(node) == "jax" and _within(path, self._whole) and "jax" in sys.modules
            if not wanted or path in self.outs:
                return None
        if example is not None:
            dtype, shape, _, _ = manifest.tensors[leaf.tensor].layout
            if is_jax_key(example) or "prng" in node:
                fits = is_jax_key(example) and "prng" in node and example.shape == shape[:-1]
            else:
                fits = (example.dtype, example.shape) == (dtype, shape)
            if not fits and not free:
                stored = f"the random key {shape[:-1]}" if "prng" in node else f"{dtype} {shape}"
                raise ValueError(
                    f"it is {example.dtype} {example.shape}, and the step has {stored}"
                )
            example = example if fits else None
        self.on_host.add(path)
        return partial(jax_array, example, node)

    def _maker(self, path: StatePath, node: Any, plain: Any) -> Callable[[Any], Any] | None:
        """The example at its place counts, unless another is of the very class that was stored.

        Another's static functions would not be this one's.
        """
        kind, stored = node["type"], str(node.get("class"))
        match kind, plain:
            case "ragged", {"values": Leaf(), "offsets": Leaf()}:
                self.on_host.add((*path, "offsets"))
                return lambda parts: Ragged(parts["values"], parts["offsets"])
        example = self._examples.get((path, kind))
        if "static" not in node and (example is None or class_label(example) != stored):
            example = self._examples.get((stored, kind), example)
        if example is None and not _within(path, self._whole):
            return None
        if example is None and (example := usual_example(node)) is None:
            raise ValueError(f"`out` has no example of the class {quote(stored)}, which is there")
        return maker(example, node, plain)

    def _made(self, path: StatePath, node: Any, plain: Any) -> Any:
        make = self._makers.get(id(node))
        value = plain if make is None else make(plain)
        if (owner := self._objects.get(path)) is None:
            return value
        self._states[path] = value
        return owner.given

    def result(self, manifest: Manifest, array: Callable[[StatePath, Leaf], Any]) -> Any:
        """The state that was last matched, with what `array` gives. This blocks."""
        return rebuild_state(
            manifest.state, array, self._made if self._makers or self._objects else None
        )

    async def restore_objects(self, waiters: Workers) -> None:
        """After `result`, give each its state."""
        for path in list(self._states):
            try:
                await self._objects[path].restore(waiters, self._states.pop(path))
            except Exception as error:
                error.add_note(f"while restoring {described(path, 'out')}")
                raise
            await pace()
