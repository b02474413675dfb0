"""What a step records of a transformers model besides its weights, so that it can be exported."""

import json
from copy import copy
from typing import Any

from .._devices import is_instance

_WRAPPED = ("_orig_mod", "module")  # by torch.compile, and by DistributedDataParallel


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


def pretrained_record(module: Any) -> dict[str, Any]:
    """Further keys for its node in the manifest: none, for any other object."""
    prefix = ""
    while is_instance(module, "torch.nn", "Module") and len(inner := module._modules) == 1:
        [name] = inner
        if name not in _WRAPPED:
            break
        module, prefix = inner[name], f"{prefix}{name}."
    if not is_instance(module, "transformers.modeling_utils", "PreTrainedModel"):
        return {}
    tied = copy(getattr(module, "all_tied_weights_keys", None))
    return {"pretrained": {"prefix": prefix, "files": _files(module), "tied": tied}}
