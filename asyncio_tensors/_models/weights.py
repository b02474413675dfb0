"""A module's parameters and buffers, and which of them the user's code can reach in a load."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from .._runtime import job_checkpoint
from .shards import local

_HARMLESS = {
    "Module", "_NormBase", "_InstanceNorm", "ActivationWrapper", "FSDPParam", "FSDPParamGroup",
}  # fmt: skip
"""torch's own classes whose part in a load looks at no value."""


def plain_name(name: str) -> str:
    """As in a state dict, from which activation checkpointing hides its wrapper."""
    return name.replace("_checkpoint_wrapped_module.", "")


def _any_custom(functions: Iterable[Any]) -> bool:
    for each in functions:
        function = getattr(each, "hook", each)
        package = getattr(function, "__globals__", {}).get("__name__", "").partition(".")[0]
        if package != "torch" or function.__code__.co_qualname.partition(".")[0] not in _HARMLESS:
            return True
    return False


class _Scopes:
    """The paths of some modules, each with its last dot."""

    def __init__(self) -> None:
        self.prefixes: set[str] = set()
        self._longest = 0

    def add(self, prefix: str) -> None:
        self.prefixes.add(prefix)
        self._longest = max(self._longest, len(prefix))

    def __contains__(self, name: str) -> bool:
        ends = [place + 1 for place, letter in enumerate(name[: self._longest]) if letter == "."]
        return any(name[:end] in self.prefixes for end in (0, *ends))


class Place(NamedTuple):
    """Where a module holds a tensor. `table` is its parameters or its buffers."""

    owner: Any
    table: Any
    key: str

    @property
    def tensor(self) -> Any:
        return self.table[self.key] if self.key in self.table else None  # noqa: SIM401


@dataclass(eq=False)
class Weight:
    """A parameter or a buffer. A tied one has several places and names.

    Attributes:
        tensor: What it was when the load began.
        places: By the path of each.
        names: Those in a state dict. A buffer that is not persistent has none.
        hooked: Hooks decide what it gets, or may change it between two of its names.
        filled: It is not hooked, and the source has a tensor for it.
        new: What takes its place, if it is on `meta` or is to change its device or dtype.
    """

    tensor: Any
    places: dict[str, Place] = field(default_factory=dict)
    names: list[str] = field(default_factory=list)
    is_parameter: bool = False
    hooked: bool = False
    filled: bool = False
    new: Any = None

    @property
    def label(self) -> str:
        return next(iter(self.places))

    @property
    def current(self) -> Any:
        return self.places[self.label].tensor


def is_plain(torch: Any, tensor: Any) -> bool:
    """Whether a copy into it only sets its values, which a subclass need not do."""
    own = local(tensor)
    return type(own) in (torch.Tensor, torch.nn.Parameter) and own.layout == torch.strided


def _memory(torch: Any, tensor: Any) -> object:
    """Equal for tensors that are tied."""
    if not is_plain(torch, tensor) or not (own := local(tensor)).numel():
        return id(tensor)
    start = (own.untyped_storage()._cdata, own.storage_offset()) if own.is_meta else own.data_ptr()
    return own.device, start, own.shape, own.stride(), own.dtype


class Weights:
    """All of a module's. A hook is taken to touch only its own module, and those inside that.

    Attributes:
        named: By their names in a state dict.
        custom: Some of the user's code runs in a load, so only torch can tell which names fit.
    """

    def __init__(self, torch: Any, module: Any) -> None:
        self.module = module
        self.named: dict[str, Weight] = {}
        self._torch = torch
        self._by_memory: dict[object, Weight] = {}
        self._before, self._after = _Scopes(), _Scopes()
        if _any_custom([module.load_state_dict]):
            self._before.add("")
        for path, owner in module.named_modules(remove_duplicate=False):
            self._add(plain_name(f"{path}." if path else ""), owner)
            job_checkpoint()
        self.custom = bool(self._before.prefixes or self._after.prefixes)
        self.all = list(self._by_memory.values())
        for weight in self.all:
            scopes = (self._before, self._after) if len(weight.places) > 1 else (self._before,)
            weight.hooked = any(path in each for each in scopes for path in weight.places)

    def _add(self, prefix: str, owner: Any) -> None:
        if hasattr(type(owner), "_get_fsdp_state"):  # it holds whole weights after a forward pass
            owner.reshard()
        before = [owner._load_from_state_dict, *owner._load_state_dict_pre_hooks.values()]
        if _any_custom([*before, type(owner).set_extra_state]):
            self._before.add(prefix)
        if _any_custom(owner._load_state_dict_post_hooks.values()):
            self._after.add(prefix)
        for table in owner._parameters, owner._buffers:
            for key, tensor in table.items():
                if tensor is not None:
                    memory = _memory(self._torch, tensor)
                    weight = self._by_memory.setdefault(memory, Weight(tensor))
                    weight.places[prefix + key] = Place(owner, table, key)
                    weight.is_parameter |= table is owner._parameters
                    if table is owner._parameters or key not in owner._non_persistent_buffers_set:
                        weight.names.append(prefix + key)
                        self.named[prefix + key] = weight

    def takes(self, name: str) -> bool:
        """Whether a load may look at the value of this name in a state dict."""
        return name in self.named or name in self._before

    def replace(self, replacements: Iterable[tuple[Weight, Any]]) -> None:
        """Through `_apply`, as `Module.to` does: RNNs and FSDP must be told of new weights."""
        is_lazy = self._torch.nn.parameter.is_lazy
        changed: dict[int, tuple[Any, Any, list[Place]]] = {}
        for weight, new in replacements:
            for place in weight.places.values():
                if is_lazy(new):  # `_apply` would make an ordinary parameter of it
                    place.table[place.key] = new
                elif (old := place.tensor) is not None:
                    changed.setdefault(id(old), (old, new, []))[2].append(place)
        if not changed:
            return
        attributes = {key: dict(vars(old)) for key, (old, _, _) in changed.items()}
        self.module._apply(lambda old: changed[id(old)][1] if id(old) in changed else old)
        for key, (_, _, (first, *tied)) in changed.items():
            vars(tensor := first.tensor).update(attributes[key] | vars(tensor))
            for place in tied:
                setattr(place.owner, place.key, tensor)
