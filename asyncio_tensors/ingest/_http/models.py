"""The handlers of an app by name, and the stores and batchers that are behind them."""

from collections.abc import Awaitable, Callable, Iterator, Mapping
from typing import Any, NamedTuple, TypeAlias

from ..._core import TensorSpec, listing
from .._access import Token
from .._batcher import Batcher
from .._columns import SpecsLike, by_name
from .._metrics import Metrics
from .._shards import ShardWriter
from .._store import Store, store

Handler: TypeAlias = Callable[[Any], Awaitable[Any]]
StoreLike: TypeAlias = Store | ShardWriter


class Model(NamedTuple):
    """A handler, with the `store` that it is or calls, and the `batcher` that it is a method of."""

    handler: Handler
    specs: dict[str, TensorSpec] | None
    store: Store | None
    batcher: Batcher | None

    def allows(self, token: bytes) -> bool:
        return self.store is None or self.store._token.allows(token)

    def check_columns(self) -> None:
        """Another handler may change the columns before it stores them."""
        if self.specs is not None and isinstance(self.handler, Store):
            self.handler._sink._schema.check(self.specs)

    async def is_ready(self) -> bool:
        sinks = _owner(self.handler), self.store and self.store._sink
        return all([await s.ready() for s in sinks if isinstance(s, (ShardWriter, Batcher))])


Models: TypeAlias = dict[str | None, Model]
"""Under None is the one that takes every name."""


def _owner(handler: Handler) -> object:
    return getattr(handler, "__self__", None)


def _model(handler: Handler, specs: SpecsLike | None, given: object) -> Model:
    if not callable(handler):
        raise TypeError(f"handler must be an async function, not {type(handler).__name__}")
    if given is not None and not isinstance(given, (Store, ShardWriter)):
        raise TypeError(f"store must be a Store or a ShardWriter, not {type(given).__name__}")
    owner = _owner(handler)
    if isinstance(owner, (Store, ShardWriter)) and handler.__name__ == "__call__":
        handler = owner
    handler = store(handler) if isinstance(handler, ShardWriter) else handler
    given = store(given) if isinstance(given, ShardWriter) else given
    return Model(
        handler,
        None if specs is None else by_name(specs),
        handler if isinstance(handler, Store) else given,
        owner if isinstance(owner, Batcher) else None,
    )


def _for_each(what: str, given: Any, names: Mapping[str, object]) -> Mapping[str, Any]:
    """An argument that is given once for all models, or by model."""
    if not isinstance(given, Mapping) or any(isinstance(s, TensorSpec) for s in given.values()):
        return dict.fromkeys(names, list(given) if isinstance(given, Iterator) else given)
    if unknown := [name for name in given if name not in names]:
        raise KeyError(f"{what} names {listing(unknown)}, but the models are {listing(names)}")
    return given


def models_of(handler: Handler | Mapping[str, Handler], specs: Any, stores: object) -> Models:
    if not isinstance(handler, Mapping):
        return {None: _model(handler, specs, stores)}
    if not handler or not all(isinstance(n, str) and n and "/" not in n for n in handler):
        raise ValueError("the models need names, which are not empty and have no slash")
    specs, each = _for_each("specs", specs, handler), _for_each("store", stores, handler)
    return {name: _model(handler[name], specs.get(name), each.get(name)) for name in handler}


def metrics_tokens(models: Models, metrics: object) -> list[Token]:
    """Those of the app's stores, and of the stores of each log that the metrics show."""
    tokens = [model.store._token for model in models.values() if model.store is not None]
    # A registry has no public way to list its collectors.
    for collector in [metrics, *getattr(metrics, "_collector_to_names", ())]:
        for service in list(collector._services.values()) if isinstance(collector, Metrics) else ():
            tokens += service._tokens if isinstance(service, ShardWriter) else []
    return [token for token in tokens if token]
