"""Runs torch's `load_state_dict`, and sees each copy that it or a hook makes."""

from collections.abc import Callable, Mapping
from functools import cache
from typing import Any, NamedTuple

from .._core import Overflow, listing
from .._runtime import Cancelled, job_checkpoint
from .copies import checked_cast, copy_shard, same_bits
from .shards import local
from .weights import Weight, Weights, is_plain, plain_name

_COPIES = ("copy_", "module_load")
_FILLS = ("__setitem__", "fill_", "zero_", "constant_", "normal_", "uniform_", "kaiming_uniform_")


class IncompatibleKeys(NamedTuple):
    """What `load_model` could not match, as `load_state_dict` gives it.

    Attributes:
        missing_keys: The module's names that the source lacks.
        unexpected_keys: The source's names, as it spells them, that the module lacks or that
            cannot be read.
    """

    missing_keys: list[str]
    unexpected_keys: list[str]


def check_keys(label: str, missing: list[str], unexpected: list[str]) -> None:
    faults = [f"it lacks {listing(missing)}"] * bool(missing)
    faults += [f"the module lacks {listing(unexpected)}"] * bool(unexpected)
    if faults:
        raise KeyError(
            f"{label} does not fit the module: {'; '.join(faults)}. "
            "To map names, pass rename=; to load the rest, strict=False"
        )


def check_meta(label: str, left: list[Weight]) -> None:
    """Such weights would compute with no values, or with wrong ones."""
    if parameters := [each.label for each in left if each.is_parameter]:
        raise ValueError(
            f"{label} has no values for the parameters {listing(parameters)}, which are on the "
            "meta device. Build those layers on a real device, or assign those parameters first"
        )
    if left:
        raise ValueError(
            f"{label} has no values for the buffers {listing([each.label for each in left])}, "
            "which are on the meta device. Build the module with only its parameters there, as "
            "accelerate.init_empty_weights() does, or assign those buffers first"
        )


@cache
def function_mode(torch: Any) -> Any:
    """Within one, each torch function that its thread calls goes through its handler."""

    class Mode(torch.overrides.TorchFunctionMode):  # type: ignore[misc]
        def __init__(self, handler: Callable[..., Any]) -> None:
            super().__init__()
            self._handler = handler

        def __torch_function__(
            self, function: Any, types: Any, args: Any = (), kwargs: Any = None
        ) -> Any:
            return self._handler(function, args, kwargs or {})

    return Mode


class Finish:
    """One call of `load_state_dict`. It blocks.

    Args:
        sources: The source's names, by those in the state dict.
        blank: Weights that hold no right values until the load writes them, each with what to
            raise if it does not; None for those that were on `meta`.
    """

    def __init__(
        self,
        torch: Any,
        weights: Weights,
        label: str,
        sources: Mapping[str, str],
        blank: Mapping[Weight, Exception | None],
        overflow: Overflow,
    ) -> None:
        self._torch, self._weights, self._label = torch, weights, label
        self._sources, self._blank, self._overflow = sources, blank, overflow
        self._by_id = {id(p.tensor): w for w in weights.all for p in w.places.values()}
        self._by_storage = {self._storage(each.current): each for each in weights.all}
        self._unwritten = {self._storage(each.current): each for each in blank}
        self._held = [p.tensor for w in weights.all for p in w.places.values()]  # so ids are unique
        self._given: set[int] = set()
        self._loaded: dict[Weight, Any] = {}
        self._keys: Any = None
        self._error: Exception | None = None

    def _storage(self, tensor: Any) -> object:
        plain = is_plain(self._torch, tensor)
        return local(tensor).untyped_storage() if plain else id(tensor)

    def _call(self, function: Any, args: tuple[Any, ...], options: dict[str, Any]) -> Any:
        name = getattr(function, "__name__", "")
        if name in _COPIES or name in _FILLS:
            self._unwritten.pop(self._storage(args[0] if args else options.get("tensor")), None)
        if name not in _COPIES or len(args) < 2 or not isinstance(args[1], self._torch.Tensor):
            return function(*args, **options)
        target, source, *rest = args
        try:
            job_checkpoint()
            self._note_copy(target, source)
            if source is not target:
                source = self._converted(target, source)
                if local(target) is target or local(source) is not source:
                    return function(target, source, *rest, **options)
                copy_shard(self._torch, target, source, self._name(target) or "")
        except (ValueError, TypeError, Cancelled) as error:  # torch would keep only its text
            self._error = self._error or error
            raise
        return target if name == "copy_" else target.detach()

    def _name(self, target: Any) -> str | None:
        weight = self._by_id.get(id(target)) or self._by_storage.get(self._storage(target))
        return weight.label if weight else None

    def _converted(self, target: Any, source: Any) -> Any:
        if source.dtype == target.dtype or source.is_meta:
            return source
        name = self._name(target)
        return checked_cast(self._torch, source, target.dtype, self._overflow, self._label, name)

    def _note_copy(self, target: Any, source: Any) -> None:
        if (weight := self._by_id.get(id(target))) is None:
            return
        given = source if id(source) in self._given and source is not target else None
        earlier, self._loaded[weight] = self._loaded.get(weight), given
        if not (earlier is None or given is None or same_bits(self._torch, earlier, given)):
            raise ValueError(
                f"{self._label}: {listing(weight.names)} are tied in the module, "
                "but their stored values differ"
            )

    def _note_keys(self, _: Any, keys: Any) -> None:
        """The last of all hooks. One name of a tied weight will do for the others."""
        named, self._keys = self._weights.named, keys
        keys.missing_keys[:] = [
            name for name in keys.missing_keys if named.get(plain_name(name)) not in self._loaded
        ]

    def _spelled(self, keys: Any) -> IncompatibleKeys:
        missing, unexpected = (
            getattr(keys, "missing_keys", []),
            getattr(keys, "unexpected_keys", []),
        )
        return IncompatibleKeys(
            list(missing), [self._sources.get(plain_name(name), name) for name in unexpected]
        )

    def run(self, state: Mapping[str, Any], *, strict: bool) -> IncompatibleKeys:
        module = self._weights.module
        self._given = set(map(id, state.values()))
        module._load_state_dict_post_hooks[id(self)] = self._note_keys
        try:
            with function_mode(self._torch)(self._call):
                result = module.load_state_dict(state, **({} if strict else {"strict": False}))
        except RuntimeError as error:
            if self._error is not None:
                raise self._error from None
            if not str(error).startswith("Error(s) in loading state_dict"):
                raise
            if strict:
                check_keys(self._label, *self._spelled(self._keys))
            raise ValueError(f"{self._label} does not fit the module: {error}") from None
        finally:
            del module._load_state_dict_post_hooks[id(self)]
        if self._error is not None:
            raise self._error
        self._check_written()
        return self._spelled(result if hasattr(result, "missing_keys") else self._keys)

    def _check_written(self) -> None:
        if not self._unwritten:
            return
        module = self._weights.module  # in which a hook may have replaced weights, or whole layers
        kept = set(map(self._storage, [*module.parameters(), *module.buffers()]))
        left = [weight for storage, weight in self._unwritten.items() if storage in kept]
        for weight in left:
            if (error := self._blank[weight]) is not None:
                raise error
        check_meta(self._label, left)
