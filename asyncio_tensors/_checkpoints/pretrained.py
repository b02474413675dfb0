"""What a step records of a transformers model besides its weights, so that it can be exported.

In memory, transformers renames and joins some weights, and `save_pretrained` undoes that. Its own
code for that is run here on meta tensors, with copies turned into views. So each weight that it
would write is known as a view of one that the step holds, and an export needs no transformers.
"""

import json
import sys
from collections.abc import Mapping
from copy import copy
from typing import Any, TypeAlias
from weakref import WeakKeyDictionary

from .._core import Shape
from .._devices import is_instance
from .._runtime import Workers, wait_detached

_WRAPPED = ("_orig_mod", "module")  # by torch.compile, and by DistributedDataParallel

_Names: TypeAlias = dict[str, str | list[dict[str, Any]]]
"""For each weight that `save_pretrained` changes: its new name, or the views that it becomes."""

_traced: WeakKeyDictionary[Any, tuple[dict[str, Shape], _Names | None]] = WeakKeyDictionary()


def _files(model: Any) -> dict[str, str]:
    """None, if its settings are not JSON. They are no part of its state, which is still saved."""
    try:
        config = json.loads(model.config.to_json_string())
        files = {"config.json": json.dumps(config | {"architectures": [type(model).__name__]})}
        if generation := getattr(model, "generation_config", None):
            files["generation_config.json"] = generation.to_json_string()
    except TypeError:
        return {}
    return files


def _uncompiled(module: Any) -> Any:
    """A shallow copy, without the wrappers of `torch.compile`."""
    if module is None or not module._modules:
        return module
    if "_orig_mod" in module._modules:
        return _uncompiled(module._modules["_orig_mod"])
    made = object.__new__(type(module))
    inner = {name: _uncompiled(each) for name, each in module._modules.copy().items()}
    vars(made).update(vars(module), _modules=inner)
    return made


def _reverted(model: Any, weights: Mapping[str, Any]) -> Mapping[str, Any]:
    torch, modeling = sys.modules["torch"], sys.modules["transformers.modeling_utils"]
    if sys.modules["transformers"].__version__.startswith("4."):
        return {} if getattr(model, "_checkpoint_conversion_mapping", None) else weights

    def viewing(_: Any, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        copies = function in (torch.Tensor.contiguous, torch.Tensor.clone)
        return args[0] if copies else function(*args, **kwargs or {})

    mode = type("Viewing", (torch.overrides.TorchFunctionMode,), {"__torch_function__": viewing})
    with mode():
        return dict(modeling.revert_weight_conversion(_uncompiled(model), dict(weights)))


def _names(model: Any, shapes: Mapping[str, Shape]) -> _Names | None:
    """None, unless all that would be written are views, and cover the weights. This blocks."""
    torch = sys.modules["torch"]
    weights = {name: torch.empty(shape, device="meta") for name, shape in shapes.items()}
    try:
        written = _reverted(model, weights)
    except Exception:  # the step is still saved, and its export is refused
        return None
    views: dict[int, dict[str, Any]] = {id(each): {} for each in weights.values()}
    for name, view in written.items():
        if (base := id(view if view._base is None else view._base)) not in views:
            return None
        views[base][name] = view
    names: _Names = {}
    for name, weight in weights.items():
        own = views[id(weight)]
        if not own or weight._version or sum(v.numel() for v in own.values()) != weight.numel():
            return None
        if own[first := next(iter(own))] is not weight:
            names[name] = [
                {"name": new, "offset": v.storage_offset(), "shape": v.shape, "strides": v.stride()}
                for new, v in own.items()
            ]
        elif first != name:
            names[name] = first
    return names


async def pretrained_record(module: Any, state: Any, waiters: Workers) -> dict[str, Any]:
    """Further keys for the node of an object with this `state`: none, for any other object."""
    prefix = ""
    while is_instance(module, "torch.nn", "Module") and len(inner := module._modules) == 1:
        [name] = inner
        if name not in _WRAPPED:
            break
        module, prefix = inner[name], f"{prefix}{name}."
    if not is_instance(module, "transformers.modeling_utils", "PreTrainedModel"):
        return {}
    tied = copy(getattr(module, "all_tied_weights_keys", None))
    record = {"prefix": prefix, "files": _files(module), "tied": tied}
    shapes = {
        name.removeprefix(prefix).replace("_orig_mod.", ""): each.shape
        for name, each in state.items()
        if name.startswith(prefix) and is_instance(each, "torch", "Tensor")
    }
    if (traced := _traced.get(module)) is None or traced[0] != shapes:
        names = await wait_detached(waiters.submit(_names, module, shapes))
        traced = _traced[module] = shapes, names
    return {"pretrained": record | {"names": traced[1]}}
