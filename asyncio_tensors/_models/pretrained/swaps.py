"""Confines to one thread what `from_pretrained` would swap for the whole process.

    torch's default dtype          others' new tensors would have the model's
    `tie_weights`                  others' new models would be left untied
    `torch.linspace`               it would ignore others' default device
    the functions of `nn.init`     they would skip others' loaded weights

torch has one default dtype for all threads, so that stays as it is, and the thread's torch calls
are given the dtype that they would have had. Functions are replaced by ones that do something else
on this thread alone. What a version of transformers lacks is left alone.
"""

import inspect
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial, wraps
from importlib import import_module
from typing import Any

from ..finish import function_mode

_ALWAYS_FLOAT = ("empty", "zeros", "ones", "eye", "rand", "randn", "linspace", "logspace")
_FLOAT_BY_VALUE = ("arange", "full", "tensor", "as_tensor")
_CASTS = ("float", "double", "half", "bfloat16", "to", "type", "view")


@contextmanager
def _on_this_thread(owner: Any, name: str, function: Callable[..., Any]) -> Iterator[None]:
    """Other threads get the function that was there, as does whoever keeps the replacement."""
    if (found := getattr(owner, name, None)) is None:
        yield
        return
    inherited, local = name not in vars(owner), threading.local()

    @wraps(found)
    def either(*args: Any, **options: Any) -> Any:
        return getattr(local, "function", found)(*args, **options)

    local.function = function
    setattr(owner, name, either)
    try:
        yield
    finally:
        del local.function
        if vars(owner).get(name) is either:  # else another thread has swapped it since
            if inherited:
                delattr(owner, name)
            else:
                setattr(owner, name, found)


def _linspace_on_host(function: Any, args: tuple[Any, ...], options: dict[str, Any]) -> Any:
    if getattr(function, "__name__", "") == "linspace":
        options = {"device": "cpu"} | options
    return function(*args, **options)


def _has_floats(values: Iterable[Any]) -> bool:
    """Whether any is a floating-point tensor or array, whose dtype a result would follow."""
    for value in values:
        if isinstance(value, (list, tuple)):
            if _has_floats(value):
                return True
        elif "float" in str(getattr(value, "dtype", "")):
            return True
    return False


class Swaps:
    """One thread's. Its torch calls must go through `call`, and `confined` needs the turn."""

    def __init__(self, torch: Any) -> None:
        self._torch, self._default = torch, torch.get_default_dtype
        self._model = import_module("transformers").PreTrainedModel
        self._init = import_module("transformers.initialization")
        self._dtype: Any = None  # this thread's default, if it is not the process's
        self._for_dtype = ExitStack()

    @contextmanager
    def confined(self) -> Iterator[None]:
        initialize = partial(self._initialize, inspect.unwrap(self._model.initialize_weights))
        untied = partial(_on_this_thread, self._model, "tie_weights", lambda *_, **__: None)
        on_host = partial(function_mode(self._torch), _linspace_on_host)
        with (
            _on_this_thread(self._torch, "set_default_dtype", self._set_dtype),
            _on_this_thread(self._init, "no_tie_weights", untied),
            _on_this_thread(self._init, "meta_device_safe_creation_ops", on_host),
            _on_this_thread(self._model, "initialize_weights", initialize),
            self._for_dtype,
        ):
            yield

    def _initialize(self, unguarded: Callable[..., Any], *args: Any, **options: Any) -> Any:
        with self._torch.no_grad(), ExitStack() as stack:
            for module in getattr(self._init, "TORCH_MODULES_TO_PATCH", ["torch.nn.init"]):
                for name in self._init.TORCH_INIT_FUNCTIONS:
                    guarded = getattr(self._init, name)
                    stack.enter_context(_on_this_thread(sys.modules.get(module), name, guarded))
            return unguarded(*args, **options)

    def _set_dtype(self, dtype: Any) -> None:
        self._for_dtype.close()
        self._dtype = None if dtype == self._default() else dtype
        if self._dtype is not None:  # no function mode sees these two
            torch, enter = self._torch, self._for_dtype.enter_context
            enter(_on_this_thread(torch, "get_default_dtype", lambda: dtype))
            enter(_on_this_thread(torch.Tensor, "__new__", self._new_tensor))

    def _new_tensor(self, kind: Any, *args: Any, **options: Any) -> Any:
        """`torch.Tensor(size)` or `torch.Tensor(values)`."""
        torch = self._torch
        if kind is not torch.Tensor or any(map(torch.is_tensor, args)):
            return super(torch.Tensor, kind).__new__(kind, *args, **options)
        return torch.empty(0, dtype=self._dtype, device="cpu").new(*args, **options)

    def call(self, function: Any, args: tuple[Any, ...], options: dict[str, Any]) -> Any:
        """A result has the default dtype if it is floating-point, and no argument says which."""
        torch, dtype, name = self._torch, self._dtype, getattr(function, "__name__", "")
        if dtype is None or options.get("dtype") is not None or name in _CASTS:
            return function(*args, **options)
        if name in _ALWAYS_FLOAT and options.get("out") is None:
            return function(*args, **options | {"dtype": dtype})
        result = function(*args, **options)
        given = *args, *options.values()
        if not torch.is_tensor(result) or result.dtype != self._default() or _has_floats(given):
            return result
        # It is worked out again, since rounding this result could give another.
        if name in _FLOAT_BY_VALUE or not any(map(torch.is_tensor, given)):
            return function(*args, **options | {"dtype": dtype})
        if function is torch.where and not options:  # a condition is not cast
            cast = partial(torch.as_tensor, dtype=dtype, device=result.device)
            return function(args[0], *map(cast, args[1:]))
        promoted = (
            each.to(dtype) if torch.is_tensor(each) and name != "where" else each for each in args
        )
        return function(*promoted, **options).to(dtype)
