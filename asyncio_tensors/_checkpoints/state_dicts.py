"""A bare state dict in `out` is refused, unless filling it restores its module or optimizer."""

from collections.abc import Mapping
from typing import Any

from .._core import listing, quote
from .._reading import Leaf, StatePath
from .state import children, described, is_module_state, kind_of, leaves

_WAY_ROUND = "give the object itself in `out`"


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
