"""Checks that the modules and optimizers of `out` fit a step, before anything is filled.

A bare state dict is refused, unless filling it restores its module or optimizer.
"""

import sys
from collections.abc import Mapping
from typing import Any

from .._core import listing, quote
from .._devices import is_instance
from .._formats import Manifest
from .._reading import Leaf, StatePath
from .state import children, described, is_module_state, kind_of, leaves

_WAY_ROUND = "give the object itself in `out`"
_HOOKS = "_load_state_dict_pre_hooks", "_load_state_dict_post_hooks", "_state_dict_hooks"
_METHODS = "_load_from_state_dict", "_save_to_state_dict", "state_dict"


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
                f"restore {described(place)} of {label}; for load_state_dict, {_WAY_ROUND}"
            )


def check_state_dicts(label: str, out: Any, stored: Any, path: StatePath = ()) -> None:
    """Filling a module's or an optimizer's state dict must do all that `load_state_dict` would."""
    if isinstance(out, dict) and (is_module_state(out) or is_module_state(stored)):
        where = described(path, "out")
        for key, value in children(out):
            if is_extra_state(key) or kind_of(value) is None:
                raise TypeError(
                    f"{where} is a module's state dict, and its {quote(key)} is a copy, so filling "
                    f"it would not restore the module; for load_state_dict, {_WAY_ROUND}"
                )
        if lacking := [str(key) for key, _ in children(stored) if key not in out]:
            raise KeyError(
                f"{where} is a module's state dict, and lacks {listing(lacking)}, which {label} "
                "has; to load only some, leave it out of `out`, and pass that part of the result "
                "to load_state_dict with strict=False"
            )
        return
    if isinstance(out, dict) and "state" in out and "param_groups" in out:
        _check_optimizer(label, out, stored, path)
    for key, value in children(out):
        if isinstance(value, (dict, list, tuple)):
            check_state_dicts(label, value, _child(stored, key), (*path, key))


def is_extra_state(key: object) -> bool:
    return str(key).rpartition(".")[2] == "_extra_state"


def check_copies(copies: Mapping[StatePath, list[Any]]) -> None:
    for path in filter(copies.get, copies):
        raise TypeError(
            f"{described(path, 'out')} is a module's state dict with copies of "
            f"{listing(list(map(str, copies[path])))}, as a state dict hook makes, so filling it "
            f"would not restore the module; for load_state_dict, {_WAY_ROUND}. To fill the "
            "copies, give dict() of it"
        )


def check_root(label: str, own: Any, stored: Any) -> None:
    """`out` is an object whose state dict is `own`; the step may hold that under a key."""
    if isinstance(own, dict) and isinstance(stored, dict) and own.keys().isdisjoint(stored):
        for key, each in children(stored):
            if isinstance(each, dict) and not own.keys().isdisjoint(each):
                raise KeyError(
                    f"{label} holds a dict of {listing(stored)}, and `out` is one object; "
                    f"pass it under its key, as in out={{{quote(key)}: ...}}"
                )


def _overrides(value: Any, base: type, method: str) -> bool:
    return getattr(getattr(value, method), "__func__", None) is not getattr(base, method)


def _may_adapt(module: Any, key: str) -> bool:
    """Whether a module on the way to that key has hooks, or loads in a way of its own."""
    base = sys.modules["torch"].nn.Module
    for name in key.split("."):
        if any(getattr(module, each) for each in _HOOKS):
            return True
        if any(_overrides(module, base, each) for each in _METHODS):
            return True
        if (module := module._modules.get(name)) is None:
            break
    return False


def _check_module(misfit: str, manifest: Manifest, module: Any, own: Any, stored: Any) -> None:
    for whose, keys, others in ("the module", own, stored), ("the step", stored, own):
        if only := [k for k in keys if k not in others and not _may_adapt(module, str(k))]:
            raise KeyError(f"{misfit}: only {whose} has {listing(only)}")
    for key, leaf in children(stored):
        if isinstance(leaf, Leaf) and kind_of(own.get(key)) and not is_extra_state(key):
            shape = manifest.tensors[leaf.tensor].layout.shape
            if _may_adapt(module, str(key)):  # first, since a lazy weight has no shape
                continue
            if (has := tuple(own[key].shape)) != shape and (has, shape) != ((), (1,)):
                raise ValueError(f"{misfit}: {quote(key)} is {has}, and the step has {shape}")


def _group_sizes(state: Any) -> list[int] | None:
    match state:
        case {"param_groups": list(groups)} if all(isinstance(each, dict) for each in groups):
            return [len(each.get("params", ())) for each in groups]
    return None


def check_object(
    label: str, manifest: Manifest, path: StatePath, given: Any, own: Any, stored: Any
) -> None:
    """Raise now if torch's `load_state_dict` is sure to, when other parts of `out` are filled."""
    misfit, torch = f"{label} does not fit {described(path, 'out')}", sys.modules.get("torch")
    if torch is None or not isinstance(own, dict) or not isinstance(stored, dict):
        return
    if is_instance(given, "torch.nn", "Module"):
        if not _overrides(given, torch.nn.Module, "load_state_dict"):
            _check_module(misfit, manifest, given, own, stored)
    elif is_instance(given, "torch.optim", "Optimizer"):
        adapts = _overrides(given, torch.optim.Optimizer, "load_state_dict")
        if adapts or given._optimizer_load_state_dict_pre_hooks:
            return
        if (has := _group_sizes(own)) != (sizes := _group_sizes(stored)):
            raise ValueError(f"{misfit}: its groups have {has} parameters, and the step's {sizes}")
