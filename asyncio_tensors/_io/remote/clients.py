"""obstore's clients, shared by all that reach one bucket in the same way from one proactor.

A client holds connections and the credentials that it has fetched. It is shared for a short while
only, so that neither outlives its use by much, and not after its proactor has closed.
"""

import os
import threading
from collections.abc import Callable, Hashable, Mapping
from functools import partial
from typing import Any, NamedTuple

import anyio

from ..._runtime import Proactor

_SHARED_SECONDS = 60.0
_MOST_SHARED = 16
"""A caller may make a new credential provider, and so a new client, for every object."""
_BY_IDENTITY = object()


class _Shared(NamedTuple):
    client: Any
    settings: object  # so that the ids in its key stay theirs


_lock = threading.Lock()  # a forked child is refused before it comes here
_shared: dict[Hashable, _Shared] = {}


def _frozen(value: object) -> Hashable:
    if isinstance(value, Mapping):
        return frozenset((key, _frozen(item)) for key, item in value.items())
    if isinstance(value, (list, tuple)):
        return tuple(map(_frozen, value))
    try:
        hash(value)
    except TypeError:
        return _BY_IDENTITY, id(value)
    return value


def _drop(key: Hashable) -> None:
    _shared.pop(key, None)


def shared_client(proactor: Proactor, settings: object, make: Callable[[], Any]) -> Any:
    """This blocks. The environment counts among the settings, since obstore reads it."""
    key = proactor, _frozen(settings), _frozen(os.environ.copy())
    with _lock:
        if (shared := _shared.get(key)) is not None:
            return shared.client
        shared = _shared[key] = _Shared(make(), settings)
        for oldest in list(_shared.copy())[:-_MOST_SHARED]:
            _drop(oldest)
    proactor.spawn(partial(anyio.sleep, _SHARED_SECONDS)).on_done(partial(_drop, key))
    return shared.client


def stop_sharing(client: object) -> None:
    """After a refusal, so that the next call fetches its credentials afresh."""
    for key, shared in _shared.copy().items():
        if shared.client is client:
            _drop(key)
