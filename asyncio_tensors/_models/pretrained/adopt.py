"""Runs `from_pretrained` on the tensors, and checks what it has loaded. It blocks."""

import os
import threading
from contextlib import ExitStack
from typing import Any

from ..._core import listing, quote
from ..._runtime import job_checkpoint
from ..finish import function_mode
from .settings import Settings
from .state import StateDict, Tensors
from .swaps import Swaps

_TRAINING_ONLY = ("masked_spec_embed", "num_batches_tracked")
"""No output of a model in evaluation mode depends on these, and published models lack them."""

_turn = threading.Lock()
"""A call replaces some functions, and then puts back what it found. Two calls at once would leave
each other's in place."""


def _after_fork() -> None:
    global _turn
    _turn = threading.Lock()


os.register_at_fork(after_in_child=_after_fork)


def _from_pretrained(torch: Any, settings: Settings, tensors: Tensors) -> Any:
    swaps, turn = Swaps(torch), ExitStack()

    def paced(function: Any, args: tuple[Any, ...], options: dict[str, Any]) -> Any:
        """Building a model is a long stretch of Python, in which only torch's calls can be seen."""
        if function is not torch.device:  # transformers would not leave the contexts before that
            job_checkpoint()
        return swaps.call(function, args, options)

    def take_turn() -> None:
        turn.enter_context(_turn)
        turn.enter_context(swaps.confined())

    def wait() -> None:  # nothing is swapped at this point, so a slow source holds up no other
        turn.close()
        tensors.wait()
        take_turn()

    options = settings.options | {"ignore_mismatched_sizes": True, "output_loading_info": True}
    with turn, function_mode(torch)(paced):
        take_turn()
        return settings.model_class.from_pretrained(
            None,
            config=settings.config,
            generation_config=settings.generation,
            state_dict=StateDict(tensors.slices(), wait),
            dtype=tensors.dtype,
            **options,
        )


def _check_shapes(label: str, mismatched: list[tuple[str, Any, Any]]) -> None:
    if mismatched:
        name, found, expected = mismatched[0]
        more = f", and {len(mismatched) - 1:,} more differ" * (len(mismatched) > 1)
        raise ValueError(
            f"{label}: tensor {quote(name)} is {tuple(found)}, expected {tuple(expected)}{more}. "
            "To initialise those anew, pass ignore_mismatched_sizes=True"
        )


def _check_names(label: str, model: Any, info: dict[str, Any]) -> None:
    if missing := sorted(n for n in info["missing_keys"] if not n.endswith(_TRAINING_ONLY)):
        unused = sorted(info["unexpected_keys"])
        instead = f"; the model has no use for {listing(unused)}" * bool(unused)
        raise KeyError(
            f"{label} does not fit {type(model).__name__}: it lacks {listing(missing)}{instead}. "
            "To initialise those anew, as for a head that is yet to be trained, pass strict=False"
        )


def adopt(torch: Any, settings: Settings, tensors: Tensors, name: str, strict: bool) -> Any:
    """What `from_pretrained` returns, all on the tensors' device, and called `name`."""
    try:
        model, info = _from_pretrained(torch, settings, tensors)
    finally:
        tensors.free()
    if not settings.options.get("ignore_mismatched_sizes"):
        _check_shapes(tensors.label, sorted(info["mismatched_keys"]))
    if strict:
        _check_names(tensors.label, model, info)
    model.name_or_path = model.config.name_or_path = name
    if tensors.device != "cpu":  # what was not loaded, such as a computed buffer, is on the host
        model.to(tensors.device)
        torch.cuda.current_stream(tensors.device).synchronize()
    return (model, info) if settings.options.get("output_loading_info") else model
